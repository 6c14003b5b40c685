"""The Triton product with groups, a gate and fp8 operands, against float64."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern.plan.gemm_triton import TritonTile, plan_gemm
from jaxkern.plan.gemm_triton_fp8 import multiplies_fp8, rewritten_for_triton
from jaxkern.plan.target import NAMED_TARGETS
from jaxkern.runtime.call import run_plan
from tests import oracle
from tests.conftest import has_hopper
from tests.kernels.forcing import filled
from tests.kernels.triton_products import E4M3, E5M2, E8M0, block_scaled, fp8, gated, ragged
from tests.plan.problems import array, gemm

pytestmark = pytest.mark.triton

MOST = 2**31 - 1
FP8_CORE_ERROR = 2.0**-10  # They align a step's terms to the largest, and keep 14 bits.
TF32_ERROR = 2.0**-9
SMALL, SHORT = TritonTile(64, 64, 64, 4, 3), TritonTile(16, 64, 64, 4, 3)
DEEP, SHALLOW = replace(SMALL, depth=128), replace(SMALL, depth=32)


def draw(problem, **given):
    operands = {}
    for seed, (name, x) in enumerate(problem.operands.items()):
        if x.dtype == "int32":
            operands[name] = np.array(given[name], np.int32).reshape(x.shape)
        elif name.endswith("scales"):
            operands[name] = np.exp2(np.random.default_rng(seed).uniform(-3, 1, x.shape)).astype(jnp.dtype(x.dtype))
        else:
            operands[name] = filled(x, seed, problem.k**-0.25)
    return operands


def run(name, problem, tile, operands):
    target = replace(NAMED_TARGETS[name], sm_count=3)
    rewritten = rewritten_for_triton(problem, target)
    plan = rewritten.around(plan_gemm(rewritten.problem, target, tile))
    return jax.device_get(jax.jit(functools.partial(run_plan, plan, interpret=not has_hopper()))(*operands.values()))


def matrices(problem, operands, name):
    """Dequantized, and laid out as the product reads them."""
    side, x = "a" if name == "a" else "b", oracle.widen(operands[name])
    if block := getattr(problem, f"{side}_block"):
        rows, columns = (np.arange(extent) // edge for extent, edge in zip(x.shape[-2:], block, strict=True))
        x = x * oracle.widen(operands[f"{name}_scales"])[..., rows[:, None], columns]
    return x.mT if getattr(problem, f"transpose_{side}") else x


def multiply(problem, operands, a, b):
    if not problem.ragged:
        return a @ b
    out, extent = np.zeros(problem.out.shape), getattr(problem, problem.ragged)
    for index in np.ndindex(problem.batch):

        def own(x, index=index):
            return x[tuple(i % size for i, size in zip(index, x.shape, strict=False))]

        start = min(max(int(own(operands["first_row"])), 0), extent) if problem.first_row else 0
        for group, size in enumerate(own(operands["group_sizes"]).tolist()):
            span = slice(start, start := min(start + max(size, 0), extent))
            if problem.ragged == "m":
                out[index][span] = own(a)[span] @ own(b)[group]
            else:
                out[index][group] = own(a)[:, span] @ own(b)[span]
    return out


def check(name, problem, tile, operands, error=0.0):
    """`error` is relative to the sum of the terms' magnitudes. An element that has no terms must be exactly zero."""
    error += oracle.float32_sum_error(problem.k, 1) + FP8_CORE_ERROR * multiplies_fp8(problem, NAMED_TARGETS[name])
    error += TF32_ERROR * ("float32" in problem.element_types and not problem.full_precision)

    def product(right, addend=0):
        a, b = matrices(problem, operands, "a"), matrices(problem, operands, right)
        magnitude = multiply(problem, operands, np.abs(a), np.abs(b)) + np.abs(addend)
        return multiply(problem, operands, a, b) + addend, error * magnitude

    saved = [product("b", oracle.widen(operands.get("bias", 0)))] + ([product("gate")] if problem.gate else [])
    out, slack = oracle.ACTIVATIONS[problem.activation](saved[-1][0]), oracle.STEEPEST_ACTIVATION * saved[-1][1]
    if problem.gate:
        out, slack = out * saved[0][0], slack * np.abs(saved[0][0]) + (np.abs(out) + slack) * saved[0][1]
    expected = [(out + oracle.widen(operands.get("residual", 0)), slack), *saved * problem.return_preactivation]
    dtype = jnp.dtype(problem.out.dtype)
    for actual, (exact, bound) in zip(run(name, problem, tile, operands), expected, strict=True):
        rounding = oracle.one_rounding(np.abs(exact) + bound, dtype) * (bound > 0)
        oracle.assert_within(actual, exact, bound + rounding, dtype)


SAVED = {"return_preactivation": True}
DENSE = {
    "gate, persistent and in pieces": (
        "h100",
        gated(gemm(300, 136, 72, bias=True, residual=True, **SAVED), "gelu"),
        TritonTile(128, 128, 64, 8, 3, 1, True),
    ),
    "gate, tf32 by copies": ("h100", gated(gemm(70, 75, 40, dtype="float32")), SHALLOW),
    "gate, pointers": ("a100", gated(gemm(20, 75, 65, "TT", batches=((2,), (2,)), **SAVED), None), SHORT),
    "plain fp8 of two types": ("l40s", fp8(fp8(gemm(70, 72, 300, "NT"), "a", E5M2), "b"), DEEP),
    "block scales": ("h100", block_scaled(gemm(70, 200, 300, "NT", bias=True, out="float32")), DEEP),
    "block scales, gated": ("h100", gated(block_scaled(gemm(70, 72, 272, "NT", **SAVED), (1, 128))), DEEP),
    "block scales, widened": ("a100", block_scaled(gemm(70, 136, 300, batches=((2,), (1,)))), SMALL),
    "block scales, k split": ("h100", block_scaled(gemm(9, 72, 600, "NT")), replace(SHORT, depth=128, parts=3)),
    "e8m0 for each 32": (
        "h100",
        fp8(fp8(gemm(70, 72, 100, "NT"), "a", E4M3, (1, 32), E8M0), "b", E5M2, (1, 32), E8M0),
        SHALLOW,
    ),
    "scales of rows and of a tensor": (
        "h100",
        fp8(fp8(gemm(70, 72, 144, "TN"), "a", E4M3, (144, 1)), "b", E5M2, (144, 72)),
        SMALL,
    ),
    "blocks that straddle tiles": (
        "l40s",
        fp8(fp8(gemm(70, 136, 200, "TT"), "a", E4M3, (64, 3)), "b", E4M3, (48, 200)),
        SMALL,
    ),
    "scaled weights": ("h100", fp8(gemm(5, 200, 300, "NT"), "b", E4M3, (128, 128)), SHORT),
    "scaled weights, many rows": ("h100", fp8(gemm(70, 80, 144, dtype="float16"), "b", E5M2, (128, 1)), SMALL),
    "scaled activations, float32": (
        "a100",
        fp8(gemm(20, 40, 70, dtype="float32", full_precision=True), "a", E4M3, (1, 32)),
        replace(SHORT, depth=16),
    ),
    "scales mapped alone": (
        "h100",
        replace(
            fp8(gemm(9, 72, 144, "NT", batches=((1,), (1,))), "b", E4M3, (1, 128)),
            b_scales=array(2, 72, 2, dtype="float32"),
            out=array(2, 9, 72),
        ),
        SHORT,
    ),
}


@pytest.mark.parametrize(("name", "problem", "tile"), DENSE.values(), ids=DENSE)
def test_gates_and_scales_give_the_product(name, problem, tile):
    check(name, problem, tile, draw(problem))


@pytest.mark.smoke
def test_a_gated_and_scaled_ragged_product_runs_in_every_release():
    problem = gated(block_scaled(ragged(gemm(40, 32, 144, "NT"), "m", 3)))
    check("h100", problem, replace(SHORT, depth=128), draw(problem, group_sizes=[17, 0, 20]))


def test_blocks_that_suit_no_step_are_dequantized_first():
    problem = fp8(fp8(gemm(20, 40, 100, "NT"), "a", E4M3, (1, 24)), "b", E4M3, (1, 64))
    assert rewritten_for_triton(problem, NAMED_TARGETS["a100"]).notes == ("a dequantized to bfloat16 first",)
    check("a100", problem, SHORT, draw(problem), error=2.0**-8)


@pytest.mark.parametrize(("name", "wide"), [("a100", "bfloat16"), ("h100", "float16")])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_value_is_widened_exactly(name, wide, dtype):
    problem = fp8(gemm(1, 256, 1, dtype=wide, out="float32"), "b", dtype)
    values = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype))[None]
    (result,) = run(name, problem, SHORT, {"a": np.ones((1, 1), jnp.dtype(wide)), "b": values})
    np.testing.assert_array_equal(result, values.astype(np.float32))


def test_every_e8m0_scale_has_its_value():
    problem = fp8(gemm(1, 256, 1, out="float32"), "b", E4M3, (1, 1), E8M0)
    scales = np.arange(256, dtype=np.uint8).view(jnp.dtype(E8M0))[None]
    operands = {"a": np.full((1, 1), 1.5, jnp.bfloat16), "b": np.ones((1, 256), jnp.dtype(E4M3)), "b_scales": scales}
    (result,) = run("a100", problem, SHORT, operands)
    first = 0 if has_hopper() else 1  # 2^-127 is subnormal, and XLA's threads on a CPU flush those.
    np.testing.assert_array_equal(result[:, first:], 1.5 * oracle.widen(scales)[:, first:])


# Sizes and the first row, for an axis of 150.
GROUPS = {
    "uneven": ([0, 70, 1, 0, 64, 15], 0),
    "rows before and after": ([3, 0, 66, 0, 0, 9], 21),
    "all empty": ([0] * 6, 7),
    "too many": ([100, -5, MOST, MOST, MOST, 9], -MOST),
    "past the end": ([4] * 6, MOST),
}
RAGGED = {
    "m": ("h100", ragged(gemm(150, 72, 40), "m", 6, first_row=True), SMALL),
    "m, gated": ("a100", gated(ragged(gemm(150, 43, 40, "NT", **SAVED), "m", 6, first_row=True)), SHALLOW),
    "m, block scales": (
        "h100",
        fp8(
            fp8(ragged(gemm(150, 40, 144, "NT"), "m", 6, first_row=True), "a", E4M3, (128, 128)), "b", E4M3, (128, 128)
        ),
        DEEP,
    ),
    "k": ("h100", ragged(gemm(72, 43, 150, "TN"), "k", 6, first_row=True), SMALL),
    "k, scaled": ("a100", fp8(ragged(gemm(48, 40, 150, "TN"), "k", 6, first_row=True), "a", E4M3, (150, 1)), SHALLOW),
}


@pytest.mark.parametrize(("name", "problem", "tile"), RAGGED.values(), ids=RAGGED)
def test_groups_may_be_empty_partial_or_out_of_range(name, problem, tile):
    for sizes, first_row in GROUPS.values():
        check(name, problem, tile, draw(problem, group_sizes=sizes, first_row=first_row))


@pytest.mark.parametrize(("axis", "layout"), [("m", "NN"), ("k", "TN")])
def test_groups_follow_the_batch(axis, layout):
    problem = ragged(gemm(40, 24, 40, layout, dtype="float32", batches=((2, 1), (1, 2))), axis, 2, first_row=True)
    problem = replace(problem, group_sizes=array(1, 2, 2, dtype="int32"), first_row=array(2, 1, dtype="int32"))
    check("h100", problem, SHALLOW, draw(problem, group_sizes=[[9, 20], [33, 0]], first_row=[0, 5]))


def test_a_thousand_groups_are_counted_across_chunks():
    problem, sizes = ragged(gemm(40, 8, 8), "m", 1100), np.zeros(1100, np.int32)
    sizes[[0, 511, 512, 1023, 1099]] = 3, 17, 1, 2, 16
    check("a100", problem, SHORT, draw(problem, group_sizes=sizes))


@pytest.mark.parametrize("name", ["a100", "h100"])
def test_aligned_fp8_groups_along_k_read_nothing_after_the_last(name):
    problem = block_scaled(ragged(gemm(40, 72, 512, "NT", out="float32"), "k", 3), (1, 128))
    operands = draw(problem, group_sizes=[256, 0, 128])
    for operand, unused in {"a": 128, "b": 128, "a_scales": 1, "b_scales": 1}.items():
        operands[operand][:, -unused:] = np.nan
    check(name, problem, SMALL if name == "a100" else DEEP, operands)


def test_nan_outside_a_group_along_k_stays_outside():
    name, problem, tile = RAGGED["k"]
    operands = draw(problem, group_sizes=[0, 70, 1, 0, 30, 15], first_row=9)
    (clean,) = run(name, problem, tile, operands)
    for operand in "ab":
        operands[operand][np.r_[:9, 79, 125:150]] = np.nan
    (result,) = run(name, problem, tile, operands)
    assert np.isnan(result[2].astype(np.float32)).all()
    oracle.assert_same_bits(np.delete(result, 2, 0), np.delete(clean, 2, 0))
