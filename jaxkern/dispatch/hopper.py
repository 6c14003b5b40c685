"""What every Hopper kernel needs."""

from jaxkern.plan.hopper import ELEMENT_TYPES
from jaxkern.plan.plan import Declined
from jaxkern.plan.target import Target


def check_hopper(target: Target, dtype: str, algorithm: object) -> Declined | None:
    if target.arch != "sm_90":
        return Declined(f"needs an sm_90 GPU, and {target.name} is {target.arch}")
    if dtype not in ELEMENT_TYPES:
        return Declined(f"takes {' or '.join(ELEMENT_TYPES)} operands, not {dtype}")
    if algorithm is not None:
        return Declined(f"has one algorithm, and precision names {algorithm}")
    return None
