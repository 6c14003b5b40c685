"""The copies that make any product one that `gemm_sm90.cu` takes."""

from jaxkern.plan.gemm_groups import MIN_WINDOWED_ROWS, is_windowed
from jaxkern.plan.gemm_rewrites import Rewritten
from jaxkern.plan.gemm_scales import blocks_are_whole_steps
from jaxkern.plan.problem import GemmProblem


def for_hopper(problem: GemmProblem) -> Rewritten:
    copies = Rewritten(problem)
    if not problem.wide_type and blocks_are_whole_steps(problem) and not is_windowed(problem):
        return copies.k_major("a").k_major("b").with_float32_scales()
    dtype = problem.wide_type or "bfloat16"
    copies = copies.dequantized("a", dtype).dequantized("b", dtype)
    if is_windowed(problem):
        return copies.with_rows("a", MIN_WINDOWED_ROWS).with_rows("b", MIN_WINDOWED_ROWS)
    return copies
