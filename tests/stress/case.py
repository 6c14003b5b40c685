"""What the stress tests share: a call with its check, and the seeded choices that make one."""

import functools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from tests.stress.placement import Placement


@dataclass(frozen=True)
class Case:
    """`operation(**arguments)` gives what `verify` holds against float64. `options` are those of `jaxkern.options`.

    Operands and expectations are NumPy's work, so that a case costs XLA one small compilation.
    """

    operation: Callable
    arguments: dict
    verify: Callable
    implementation: str | None = "cuda"
    options: dict = field(default_factory=dict)
    placement: Placement | None = None

    @property
    def arrays(self):
        return {name: x for name, x in self.arguments.items() if any(map(_is_array, jax.tree.leaves(x)))}

    def function(self, implementation):
        """It takes `arrays`. The other arguments are static."""
        return lambda arrays: self.operation(**self.arguments | arrays, implementation=implementation)

    def explain(self):
        """Raises if an H100 has no plan under this case's implementation."""
        with jaxkern.options(**{"target": "h100"} | self.options):
            return jaxkern.explain(self.function(self.implementation), self.arrays)

    def run(self, choose, *, calls=1):
        """Verifies the last call. `choose` maps the case's implementation to the one that runs."""
        function = jax.jit(self.function(choose(self.implementation)))
        with jaxkern.options(**self.options):
            for _ in range(calls):
                results = self.placement.run(function, self.arrays) if self.placement else function(self.arrays)
        self.verify(jax.device_get(results))

    def __str__(self):
        arguments = ", ".join(f"{name}={describe(x)}" for name, x in self.arguments.items())
        call = f"{self.operation.__name__}({arguments}, implementation={self.implementation!r})"
        return f"{call} under {self.options}" + (f" in {self.placement}" if self.placement else "")


def _is_array(x):
    return isinstance(x, np.ndarray | jax.Array)


def describe(x):
    """Arrays by type and shape, but a few integers by value."""

    def of_leaf(leaf):
        if not _is_array(leaf):
            return getattr(leaf, "__name__", leaf)
        return leaf.tolist() if leaf.dtype == np.int32 and leaf.size <= 16 else f"{leaf.dtype}{list(leaf.shape)}"

    return str(jax.tree.map(of_leaf, x)).replace("'", "")


class Chooser:
    """Choices that depend only on a name."""

    def __init__(self, name):
        self.seed = zlib.crc32(name.encode()) >> 1
        self.rng = np.random.default_rng(self.seed)

    def aside(self, subject):
        """Choices that leave this one's alone, so that they change no case's shapes."""
        return Chooser(f"{self.seed} {subject}")

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def between(self, low, high):
        """Evenly on a logarithmic scale, with both ends."""
        return min(high, round(math.exp(self.rng.uniform(math.log(low), math.log(max(low, high))))))

    def size(self, low, high, multiple=1):
        """A third lie on the edge of a tile, or one step to either side of it."""
        size = self.between(low, max(low, high))
        if size >= 64 and self.chance(1 / 3):
            size = size // 64 * 64 + multiple * self.pick(-1, 0, 0, 1)
        return size + -size % multiple

    def row(self, low, high, multiple=8):
        """The length of a row in memory. Most are whole 16 bytes, since the others go through a padded copy."""
        return self.size(low, high, 1 if self.chance(0.1) else multiple)

    @functools.cached_property
    def dtype(self):
        return self.pick(jnp.bfloat16, jnp.float16)

    @functools.cached_property
    def dispatch(self):
        """The last fields of a `Case`. Few take Triton, whose kernels take several times as long to compile."""
        implementation = "triton" if self.chance(0.02) else self.pick("cuda", None)
        chances = {"strict": 0.75 * (implementation is None), "batch_invariant": 0.1, "deterministic": 0.1}
        return implementation, {name: True for name, probability in chances.items() if self.chance(probability)}

    @property
    def is_triton(self):
        return self.dispatch[0] == "triton"
