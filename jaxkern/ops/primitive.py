"""Makes a JAX primitive of an operation, given its reference and its dispatch rules.

A bare custom call would be invisible to `vmap`, `grad` and `shard_map`, and would have to be planned before its
shapes are final. A primitive carries the problem through all transformations and is dispatched only at lowering.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern.dispatch.rules import Decision, P, Request, Rules, describe_reasons
from jaxkern.ops import jax_internals
from jaxkern.ops.options import Options, current_options
from jaxkern.plan.problem import Array
from jaxkern.plan.target import Target
from jaxkern.runtime.call import run_plan
from jaxkern.runtime.device import target_for


@dataclass(frozen=True)
class Call:
    """The static part of one use of an operation."""

    operand_names: tuple[str, ...]
    settings: tuple[tuple[str, Any], ...]
    implementation: str | None
    options: Options

    def keywords(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.operand_names, operands, strict=True), **dict(self.settings))


def describe(aval: Any) -> Array:
    return Array(tuple(aval.shape), aval.dtype.name, aval.dtype.itemsize)


class Operation(Generic[P]):
    """Operands follow the batch convention of `jaxkern.plan.problem`.

    Args:
        rules: Choose the kernel.
        reference: Takes the operands and settings by keyword, and returns the list of results. It is the
            specification: it gives the results their types, runs where no kernel does, and supplies derivatives.
        problem: Takes the same keywords, with each operand described as an `Array`.
        fallback_cost: What it costs to run the reference on a GPU, if that deserves a warning.
    """

    by_primitive: "dict[Primitive, Operation[Any]]" = {}  # noqa: RUF012

    def __init__(
        self,
        rules: Rules[P],
        reference: Callable[..., list[jax.Array]],
        problem: Callable[..., P],
        fallback_cost: str | None = None,
    ) -> None:
        self.name = rules.operation
        self._rules, self._reference, self._problem, self._fallback_cost = rules, reference, problem, fallback_cost
        self._warned: set[str] = set()

        self._primitive = primitive = Primitive(f"jaxkern_{self.name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(jax_internals.apply_primitive, primitive))
        primitive.def_abstract_eval(functools.lru_cache(maxsize=4096)(self._result_types))
        ad.primitive_jvps[primitive] = self._jvp
        batching.fancy_primitive_batchers[primitive] = self._vmap
        mlir.register_lowering(primitive, functools.partial(self._lower, None))
        mlir.register_lowering(primitive, functools.partial(self._lower, "cuda"), platform="cuda")
        self.by_primitive[primitive] = self

    def __call__(
        self, operands: dict[str, jax.Array | None], implementation: str | None, **settings: Any
    ) -> Sequence[jax.Array]:
        present = {name: operand for name, operand in operands.items() if operand is not None}
        call = Call(tuple(present), tuple(settings.items()), implementation, current_options())
        results: Sequence[jax.Array] = self._primitive.bind(*jax_internals.vary_together([*present.values()]), call=call)
        return results

    def problem(self, avals: Sequence[Any], call: Call) -> P:
        return self._problem(**call.keywords([describe(aval) for aval in avals]))

    def decide(self, avals: Sequence[Any], call: Call, target: Target) -> Decision:
        return self._rules.choose(self.problem(avals, call), target, Request(call.implementation, call.options.strict))

    def _run_reference(self, call: Call, *operands: jax.Array) -> list[jax.Array]:
        return self._reference(**call.keywords(operands))

    def _result_types(self, *avals: Any, call: Call) -> list[Any]:
        return list(jax.make_jaxpr(functools.partial(self._run_reference, call))(*avals).out_avals)

    def _lower(self, platform: str | None, ctx: Any, *operands: Any, call: Call) -> Any:
        others = (name for name in ctx.platforms or ctx.module_context.platforms if name != "cuda")
        target = target_for(platform or next(others), call.options.target)
        decision = self.decide(ctx.avals_in, call, target)
        if decision.plan:
            return mlir.lower_fun(functools.partial(run_plan, decision.plan))(ctx, *operands)
        if decision.is_fallback and target.is_cuda and call.implementation is None:
            self._warn_once(describe_reasons(decision.declined))
        return mlir.lower_fun(functools.partial(self._run_reference, call))(ctx, *operands)

    def _warn_once(self, reasons: str) -> None:
        if self._fallback_cost and reasons not in self._warned:
            self._warned.add(reasons)
            warnings.warn(f"jaxkern.{self.name} falls back to XLA, where {self._fallback_cost}:{reasons}", stacklevel=1)

    def _vmap(
        self, axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
    ) -> tuple[Sequence[jax.Array], list[int | None]]:
        if all(axis is None for axis in axes):
            results = self._primitive.bind(*operands, call=call)
            return results, [None] * len(results)
        batched = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
        results = self._primitive.bind(*batched, call=call)
        return results, [0] * len(results)

    def _jvp(self, operands: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
        """The results come from the kernel, and their tangents from the reference."""
        varied = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

        def reference(*values: jax.Array) -> list[jax.Array]:
            replaced = dict(zip(varied, values, strict=True))
            return self._run_reference(call, *(replaced.get(index, x) for index, x in enumerate(operands)))

        _, result_tangents = jax.jvp(reference, [operands[i] for i in varied], [tangents[i] for i in varied])
        return self._primitive.bind(*operands, call=call), result_tangents
