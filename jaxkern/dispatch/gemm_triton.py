"""The rule of `gemm` on any GPU."""

from jaxkern.dispatch.rules import Request, Verdict
from jaxkern.dispatch.triton_support import check_triton
from jaxkern.plan.gemm_operands import fold_batch
from jaxkern.plan.gemm_triton import count_tiles, plan_gemm
from jaxkern.plan.gemm_triton_cost import best_tile
from jaxkern.plan.plan import Declined
from jaxkern.plan.problem import MAX_AXIS, GemmProblem
from jaxkern.plan.target import Target
from jaxkern.plan.triton_launch import ELEMENT_TYPES


def decide_triton(problem: GemmProblem, target: Target, request: Request) -> Verdict:
    if problem.ragged or problem.gate or problem.has_fp8:
        return Declined("takes no groups, gate or fp8")
    if declined := check_triton(target, problem.a.dtype, problem.algorithm):
        return declined
    for name, array in (("result", problem.out), ("bias", problem.bias), ("residual", problem.residual)):
        if array and array.dtype not in ELEMENT_TYPES:
            return Declined(f"takes a {name} of {', '.join(ELEMENT_TYPES)}, not {array.dtype}")
    if not request.insists_on_kernel:
        # On Hopper, tf32 products only draw level with cuBLAS. No other GPU has been timed.
        return Declined(f"has not been measured faster than XLA for {problem.a.dtype} on {target.arch}")
    tile = best_tile(problem, target, invariant=request.batch_invariant)
    if (tiles := count_tiles(fold_batch(problem), tile)) + target.sm_count > MAX_AXIS:
        return Declined(f"counts tiles in 32 bits, and there would be {tiles}")
    return plan_gemm(problem, target, tile)
