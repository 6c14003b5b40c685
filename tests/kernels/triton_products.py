"""Short ways to write down the gated, scaled and ragged problems of the Triton product."""

from dataclasses import replace

from jaxkern.plan.arithmetic import ceil_div
from tests.plan.problems import array, gemm

E4M3, E5M2, E8M0 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"


def ragged(problem, axis, groups, *, first_row=False):
    def grouped(x):
        return replace(x, shape=(*x.shape[:-2], groups, *x.shape[-2:]))

    return replace(
        problem,
        **({"b": grouped(problem.b)} if axis == "m" else {"out": grouped(problem.out)}),
        ragged=axis,
        group_sizes=array(*problem.batch, groups, dtype="int32"),
        first_row=array(*problem.batch, dtype="int32") if first_row else None,
    )


def fp8(problem, side, dtype=E4M3, block=None, scales="float32"):
    """`block` covers the operand as it is stored."""
    *batch, rows, columns = getattr(problem, side).shape
    changes = {side: array(*batch, rows, columns, dtype=dtype), f"{side}_block": block}
    if block:
        changes[f"{side}_scales"] = array(*batch, ceil_div(rows, block[0]), ceil_div(columns, block[1]), dtype=scales)
    return replace(problem, **changes)


def block_scaled(problem, b_block=(128, 128)):
    return fp8(fp8(problem, "a", block=(1, 128)), "b", block=b_block)


def gated(problem, activation="silu"):
    return replace(problem, gate=problem.b, gate_scales=problem.b_scales, activation=activation)


FAMILIES = {
    "experts": ragged(gemm(16384, 1024, 2048), "m", 64, first_row=True),
    "gated experts, few rows": gated(ragged(gemm(256, 1024, 2048, return_preactivation=True), "m", 64)),
    "weight gradients": ragged(gemm(2048, 1024, 16384, "TN"), "k", 64),
    "gated": gated(gemm(8192, 3072, 1024, return_preactivation=True)),
    "block scales": block_scaled(gemm(4096, 7168, 2048, "NT")),
    "scaled weights": fp8(gemm(16, 7168, 2048, "NT"), "b", block=(128, 128)),
}
