"""The rules of `gemm` and `ragged_dot`."""

import functools

from jaxkern.dispatch.gemm_skinny import decide_skinny
from jaxkern.dispatch.gemm_sm90 import decide_dense
from jaxkern.dispatch.gemm_sm100 import decide_pair
from jaxkern.dispatch.gemm_triton import decide_triton
from jaxkern.dispatch.rules import Rule, Rules
from jaxkern.plan.gemm_cost import FORMS
from jaxkern.plan.problem import GemmProblem

_RULES: tuple[Rule[GemmProblem], ...] = (
    Rule("sm90_skinny", "cuda", decide_skinny),
    *(Rule(f"sm90_{form}", "cuda", functools.partial(decide_dense, form=form)) for form in FORMS),
    Rule("sm100_pair", "cuda", decide_pair),
    Rule("triton", "triton", decide_triton),
)
GEMM_RULES = Rules("gemm", *_RULES)
RAGGED_DOT_RULES = Rules("ragged_dot", *_RULES)
