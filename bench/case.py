"""One problem given to several contenders: compiled ahead, checked against float32, then timed."""

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from bench.results import Row, failed
from bench.timing import Clock, Contender, Timing, compare, input_set_count

# Rounding to bf16 costs up to 0.004, and contenders round two or three times. A missed tile or mask costs about 1.
TOLERANCE = 0.02
SAMPLED_ROWS = 48

Arrays: TypeAlias = jax.Array | tuple[jax.Array, ...]


@dataclass(frozen=True)
class Case:
    """A problem and the ways to solve it.

    Attributes:
        flops: The useful operations of one call.
        make_inputs: From a random key, the arguments of every contender.
        jax_contenders: The first is the subject, against which the others are rated. Each is traced in a worker
            thread, so one that needs a context manager enters it itself.
        torch_contenders: These see the same memory, as tensors.
        sample: From a result and the inputs, some rows of the result, in one array or several.
        reference: From the inputs, those rows computed in float32.
        other_references: Likewise, for each contender that computes another function than the subject does.
        torch_arguments: From the tensors, what the PyTorch contenders are called with. It is not timed.
        torch_result: Brings a tensor that one of them returns to the subject's layout. It is not timed either.
    """

    name: str
    flops: float
    make_inputs: Callable[[jax.Array], tuple[jax.Array, ...]]
    sample: Callable[..., Arrays]
    reference: Callable[..., Arrays]
    jax_contenders: Mapping[str, Callable[..., Arrays]]
    torch_contenders: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    other_references: Mapping[str, Callable[..., Arrays]] = field(default_factory=dict)
    torch_arguments: Callable[..., Sequence[Any]] = lambda *tensors: tensors
    torch_result: Callable[[Any], Any] = lambda tensor: tensor


def sampled_rows(length: int) -> NDArray[np.int32]:
    """Indices spread over an axis, the first and last among them."""
    return np.linspace(0, length - 1, min(length, SAMPLED_ROWS)).round().astype(np.int32)


def worst_row_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The largest error of any element, relative to the largest value in its row. NaN if there is one."""
    exact = np.asarray(expected, np.float32)
    scale = np.maximum(np.abs(exact).max(axis=-1, keepdims=True), np.finfo(np.float32).eps)
    return float((np.abs(np.asarray(actual, np.float32) - exact) / scale).max())


def worst_error(actual: Arrays, expected: Arrays) -> float:
    """The worst row of any of the arrays."""
    errors = jax.tree.leaves(jax.tree.map(worst_row_error, actual, expected))
    return float(np.max(errors))  # Python's `max` can skip a NaN.


def measure(cases: Sequence[Case], clock: Clock | None = None, *, sustained: bool, **rounds: Any) -> Iterator[Row]:
    """A row for each case. One that fails says why, and costs the others nothing. The keywords are `compare`'s."""
    race = functools.partial(compare, clock=clock, sustained=sustained, **rounds)
    # Leaving the pool waits for it, which keeps XLA's autotuner off the card while anything is timed.
    with ThreadPoolExecutor() as pool:

        @functools.cache  # Cases may have programs in common.
        def start(function: Callable[..., Any], *types: Any, **flags: bool) -> Future[jax.stages.Compiled]:
            return pool.submit(lambda: jax.jit(function).lower(*types).compile(flags or None))

        programs = [_Programs(case, start) for case in cases]
    for case, compiled in zip(cases, programs, strict=True):
        try:
            row = _measure_one(case, compiled, race)
        except Exception as error:
            row = failed(case.name, error)
        yield row


class _Programs:
    """Everything that a case runs through XLA, compiling in the background."""

    def __init__(self, case: Case, start: Callable[..., Future[jax.stages.Compiled]]) -> None:
        key = jax.eval_shape(jax.random.key, 0)
        inputs = jax.eval_shape(case.make_inputs, key)
        self.input_bytes: int = sum(math.prod(x.shape) * x.dtype.itemsize for x in inputs)
        self.contenders = {name: start(function, *inputs) for name, function in case.jax_contenders.items()}
        self.make_inputs = start(case.make_inputs, key)
        # The reference is not timed, so it is not worth autotuning Triton kernels for it.
        self.references = {
            name: start(case.other_references.get(name, case.reference), *inputs, xla_gpu_enable_triton_gemm=False)
            for name in (*case.jax_contenders, *case.torch_contenders)
        }


def _measure_one(case: Case, programs: _Programs, race: Callable[..., Mapping[str, Timing]]) -> Row:
    make_inputs = programs.make_inputs.result()
    seeds = range(input_set_count(programs.input_bytes))
    input_sets = jax.block_until_ready([make_inputs(jax.random.key(seed)) for seed in seeds])
    contenders = {name: Contender(program.result(), input_sets) for name, program in programs.contenders.items()}
    for name, function in case.torch_contenders.items():
        contenders[name] = _torch_contender(function, case.torch_arguments, input_sets)

    sample = jax.jit(case.sample)
    errors = {}
    for name, contender in contenders.items():
        expected = programs.references[name].result()(*input_sets[0])
        errors[name] = worst_error(sample(_result(contender, case.torch_result), *input_sets[0]), expected)
    if wrong := {name: error for name, error in errors.items() if not error <= TOLERANCE}:
        raise ArithmeticError(f"errors over {TOLERANCE} against float32: {wrong}")

    timings = race(contenders)
    return Row(
        name=case.name,
        flops=case.flops,
        errors={name: round(error, 5) for name, error in errors.items()},
        busy_us={name: round(timing.busy * 1e6, 2) for name, timing in timings.items()},
        sustained_us={name: round(timing.sustained * 1e6, 2) for name, timing in timings.items() if timing.sustained},
    )


def _torch_contender(
    function: Callable[..., Any], arguments: Callable[..., Sequence[Any]], input_sets: Sequence[Sequence[jax.Array]]
) -> Contender:
    torch = importlib.import_module("torch")
    tensor_sets = [[torch.from_dlpack(x) for x in inputs] for inputs in input_sets]
    synchronize = torch.cuda.synchronize if tensor_sets[0][0].is_cuda else torch.cpu.synchronize
    return Contender(function, [arguments(*tensors) for tensors in tensor_sets], wait=lambda _: synchronize())


def _result(contender: Contender, torch_result: Callable[[Any], Any]) -> Any:
    result = contender.call(*contender.input_sets[0])
    result = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else torch_result(x), result)
    contender.wait(result)
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.dlpack.from_dlpack(x), result)
