"""Settings that hold for every operation traced inside a block."""

import contextlib
import dataclasses
import enum
from collections.abc import Iterator

import jax

from jaxkern.plan.target import NAMED_TARGETS


@dataclasses.dataclass(frozen=True)
class Options:
    target: str | None = None
    strict: bool = False
    deterministic: bool = False


class _Default(enum.Enum):
    INHERITED = enum.auto()

    def __repr__(self) -> str:
        return "<inherited>"


_context = jax.make_user_context(Options())


def current_options() -> Options:
    value: Options = _context.value
    return value


def options(
    target: str | _Default | None = _Default.INHERITED,
    strict: bool | _Default = _Default.INHERITED,
    deterministic: bool | _Default = _Default.INHERITED,
) -> contextlib.AbstractContextManager[None]:
    """Sets options for a `with` block. They are part of `jax.jit`'s cache key, and private to the thread.

    Blocks nest: what one does not name, it inherits. Outside all blocks, `target` is `None` and the others are `False`.
    The options that hold for a call hold for its gradients too, even if they are taken after the block has ended.

    Args:
        target: Plans for a GPU that need not be present: "a100", "l40s", "h100", "h200" or "b200". It changes only
            what is lowered for CUDA. `None` means the GPU that is present.
        strict: On a GPU, takes one of jaxkern's kernels even where XLA would be faster, and raises where there is none.
        deterministic: The same inputs give the same bits on every run, in results and in gradients.
    """
    if target not in (_Default.INHERITED, None, *NAMED_TARGETS):
        raise ValueError(f"target must be None or one of {', '.join(map(repr, NAMED_TARGETS))}, got {target!r}")
    for name, flag in (("strict", strict), ("deterministic", deterministic)):
        if not isinstance(flag, bool | _Default):
            raise TypeError(f"{name} must be a bool, got {flag!r}")

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        outer = current_options()
        inner = Options(
            outer.target if target is _Default.INHERITED else target,
            outer.strict if strict is _Default.INHERITED else strict,
            outer.deterministic if deterministic is _Default.INHERITED else deterministic,
        )
        with _context(inner):
            yield

    return block()
