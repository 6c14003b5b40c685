"""The rule of Hopper's GEMM for few rows."""

from jaxkern.dispatch.gemm_sm90 import check_support, dense_tiles
from jaxkern.dispatch.rules import Request, Verdict
from jaxkern.plan import gemm_skinny_cost
from jaxkern.plan.gemm_cost import dram_cycles, estimate_cycles
from jaxkern.plan.gemm_operands import fold_batch
from jaxkern.plan.gemm_skinny_sm90 import MAX_COLUMNS, MAX_ROWS, plan_skinny
from jaxkern.plan.hopper import row_padding
from jaxkern.plan.plan import Declined
from jaxkern.plan.problem import GemmProblem
from jaxkern.plan.target import Target

_VECTOR_SLACK = 1.25  # XLA multiplies a vector by a matrix within about this factor of the time that memory takes.


def _streams_its_matrix(problem: GemmProblem, cycles: float) -> bool:
    """Whether the skinny kernel spends its time on reading B, once and at the speed of memory."""
    memory, start = gemm_skinny_cost.WEIGHTS.dram_share * dram_cycles(problem), gemm_skinny_cost.WEIGHTS.start
    is_copied = row_padding(problem.b) > 0
    return problem.n > 1 and not is_copied and start <= memory and cycles <= _VECTOR_SLACK * (start + memory)


def decide_skinny(problem: GemmProblem, target: Target, request: Request) -> Verdict:
    if declined := check_support(problem, target):
        return declined
    folded = fold_batch(problem)
    if folded.m > MAX_ROWS:
        return Declined(f"takes up to {MAX_ROWS} rows, not {folded.m}")
    if folded.n > MAX_COLUMNS * target.sm_count:
        return Declined("has a CTA for each tile, and B is so wide that they would need more than one wave")
    tile, cycles = gemm_skinny_cost.best_tile(problem, target, invariant=request.batch_invariant)
    if min(folded.m, folded.n) == 1 and not request.insists_on_kernel and not _streams_its_matrix(folded, cycles):
        return Declined("XLA is faster for a matrix times a vector, unless a large B can stream in as it lies")
    dense = next(iter(dense_tiles(problem, target, request).values()))
    if estimate_cycles(folded, target, dense) < cycles:
        return Declined(f"its best is {tile}, but {dense} is estimated faster")
    return plan_skinny(problem, target, tile)
