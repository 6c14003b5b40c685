"""The rules of `attention`."""

import math

from jaxkern.dispatch.hopper import check_hopper
from jaxkern.dispatch.rules import Request, Rule, Rules, Verdict
from jaxkern.plan.arithmetic import ceil_div
from jaxkern.plan.attention_cost import best_tile
from jaxkern.plan.attention_sm90 import plan_attention
from jaxkern.plan.hopper import MAX_MMA_COLUMNS, MMA_ROWS, TMA_ALIGNMENT
from jaxkern.plan.plan import Declined
from jaxkern.plan.problem import MAX_AXIS, AttentionBackwardProblem, AttentionProblem
from jaxkern.plan.target import Target

_POSITION_MARGIN = 1024  # Tiles and key blocks reach past the ends of their axes.


def _sm90_forward(problem: AttentionProblem, target: Target, request: Request) -> Verdict:
    if declined := check_hopper(target, problem.query.dtype, problem.algorithm):
        return declined
    multiple = TMA_ALIGNMENT // problem.query.itemsize
    for size in (problem.head_size, problem.value_size):
        if size % multiple or not 0 < size <= MAX_MMA_COLUMNS:
            return Declined(f"takes head sizes that are multiples of {multiple} up to {MAX_MMA_COLUMNS}, not {size}")
    if problem.queries + problem.keys + _POSITION_MARGIN > MAX_AXIS:
        return Declined(f"keeps positions in 32 bits, and T + S is {problem.queries + problem.keys}")
    if (tiles := math.prod(problem.batch) * problem.heads * ceil_div(problem.queries, MMA_ROWS)) > MAX_AXIS:
        return Declined(f"counts tiles in 32 bits, and there could be {tiles}")
    return plan_attention(problem, target, best_tile(problem, target))


ATTENTION_RULES: Rules[AttentionProblem] = Rules("attention", Rule("sm90_forward", "cuda", _sm90_forward))
ATTENTION_BACKWARD_RULES: Rules[AttentionBackwardProblem] = Rules("attention_backward")
