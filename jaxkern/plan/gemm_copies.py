"""The copies that make any product one that `gemm_sm90.cu` takes."""

from jaxkern.plan.gemm_groups import MIN_WINDOWED_ROWS, is_windowed
from jaxkern.plan.gemm_rewrites import Rewritten
from jaxkern.plan.gemm_scales import blocks_are_whole_steps
from jaxkern.plan.problem import FP8_TYPES, GemmProblem


def wide_type(problem: GemmProblem) -> str:
    """That of the operand which is not fp8, if there is one."""
    return next((dtype for dtype in problem.element_types if dtype not in FP8_TYPES), "bfloat16")


def for_hopper(problem: GemmProblem) -> Rewritten:
    copies = Rewritten(problem)
    is_all_fp8 = all(dtype in FP8_TYPES for dtype in problem.element_types)
    if is_all_fp8 and blocks_are_whole_steps(problem) and not is_windowed(problem):
        return copies.k_major("a").k_major("b").with_float32_scales()
    copies = copies.dequantized("a", wide_type(problem)).dequantized("b", wide_type(problem))
    if is_windowed(problem):
        return copies.with_rows("a", MIN_WINDOWED_ROWS).with_rows("b", MIN_WINDOWED_ROWS)
    return copies
