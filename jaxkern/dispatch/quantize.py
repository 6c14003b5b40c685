"""The rules of `quantize`."""

from jaxkern.dispatch.rules import Rules
from jaxkern.plan.quantize import QuantizeProblem

QUANTIZE_RULES: Rules[QuantizeProblem] = Rules("quantize")
