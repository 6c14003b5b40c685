"""The two answers that a planner can give."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxkern.plan.arena import Arena
from jaxkern.plan.launch import Launch, Step
from jaxkern.plan.problem import Array


@dataclass(frozen=True)
class Plan:
    """One custom call. Its buffers are numbered in this order: the operands, `tables`, `results`, `scratch`.

    `tables` are constant int32 arrays. `paddings` gives, for an operand's index, the zeros that are appended to its last
    axis before the call. `arenas` has one entry for each launch.
    """

    summary: str
    steps: tuple[Step, ...]
    arenas: tuple[Arena, ...]
    results: tuple[Array, ...]
    scratch: tuple[Array, ...] = ()
    tables: tuple[tuple[int, ...], ...] = ()
    paddings: Mapping[int, int] = field(default_factory=dict)

    @property
    def launches(self) -> tuple[Launch, ...]:
        return tuple(step for step in self.steps if isinstance(step, Launch))


@dataclass(frozen=True)
class Declined:
    reason: str


def overflow(arena: Arena, limit: int) -> Declined | None:
    if arena.size <= limit:
        return None
    return Declined(f"needs {arena.size} bytes of shared memory, and a CTA has {limit}:\n{arena}")
