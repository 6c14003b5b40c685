"""Runs a call on slices of larger arrays, as loops over layers and updates of caches do.

XLA may then hand a kernel a part of a buffer: at an odd address, or with a result on top of an operand.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

STEPS = 3


@dataclass(frozen=True)
class Placement:
    """Each float operand and each result lies among NaN in a donated buffer.

    Attributes:
        kind: What `start` counts: "elements" of a flat buffer, "rows" of the first axis, or "steps" of a stack. A loop
            makes the call on every step, of which only that one holds numbers.
        is_traced: The start is known only on the device. That of a loop always is.
        overwrites: A result takes the place of an operand of its shape and type, if there is one: of the "first" or
            the "last" such by name. Otherwise it has a buffer of its own.
    """

    kind: str
    start: int
    is_traced: bool = False
    overwrites: str | None = None

    @classmethod
    def drawn(cls, draw, overwrites=(None, "first", "last")):
        kind = draw.pick("elements", "rows", "steps")
        start = draw.pick(*range(STEPS)) if kind == "steps" else draw.pick(0, 1, 1, 3, 8)
        return cls(kind, start, draw.chance(0.5), draw.pick(*overwrites))

    def run(self, function, arrays):
        """What `function(arrays)` gives, on the host."""
        operands, structure = jax.tree.flatten(arrays)
        results, result_structure = jax.tree.flatten(jax.eval_shape(function, arrays))
        buffers = {index: self._among_nan(x) for index, x in enumerate(operands) if _is_placed(x)}
        others = {index: x for index, x in enumerate(operands) if index not in buffers}
        homes = self._homes(results, {index: operands[index] for index in buffers}, len(operands))
        for home, x in zip(homes, results, strict=True):
            if home not in buffers:
                buffers[home] = self._among_nan(np.full(x.shape, np.nan, x.dtype))

        def program(buffers, others, start):
            def step(start, buffers):
                leaves = [
                    others[i] if i in others else self._read(buffers[i], x, start) for i, x in enumerate(operands)
                ]
                found = zip(homes, jax.tree.leaves(function(structure.unflatten(leaves))), strict=True)
                return buffers | {home: self._written(buffers[home], x, start) for home, x in found}

            if self.kind == "steps":
                return jax.lax.fori_loop(0, STEPS, step, buffers)
            return step(start if self.is_traced else self.start, buffers)

        donated = jax.tree.map(jnp.array, buffers)
        after = jax.device_get(jax.jit(program, donate_argnums=0)(donated, others, self.start))
        for index in buffers.keys() - set(homes):
            assert after[index].tobytes() == buffers[index].tobytes(), "an operand has changed"
        return result_structure.unflatten([self._taken(after[home], x) for home, x in zip(homes, results, strict=True)])

    def _homes(self, results, operands, first_spare):
        """The index of each result's buffer."""
        free = sorted(operands, reverse=self.overwrites == "last") if self.overwrites else []
        homes = []
        for spare, x in enumerate(results, first_spare):
            homes.append(next((i for i in free if (operands[i].shape, operands[i].dtype) == (x.shape, x.dtype)), spare))
            free = [i for i in free if i != homes[-1]]
        return homes

    def _shape(self, x):
        """Of the slice that holds `x`."""
        return {"elements": (math.prod(x.shape),), "rows": x.shape or (1,), "steps": (1, *x.shape)}[self.kind]

    def _among_nan(self, x):
        rows, *others = self._shape(x)
        buffer = np.full((STEPS if self.kind == "steps" else self.start + rows + 2, *others), np.nan, x.dtype)
        buffer[self.start : self.start + rows] = x.reshape(rows, *others)
        return buffer

    def _read(self, buffer, like, start):
        return jax.lax.dynamic_slice_in_dim(buffer, start, self._shape(like)[0]).reshape(like.shape)

    def _written(self, buffer, x, start):
        return jax.lax.dynamic_update_slice_in_dim(buffer, x.reshape(self._shape(x)), start, axis=0)

    def _taken(self, buffer, like):
        before, inside, after = np.split(buffer, [self.start, self.start + self._shape(like)[0]])
        if self.kind != "steps":
            assert all(np.isnan(x.astype(np.float32)).all() for x in (before, after)), "a write strayed from its slice"
        return inside.reshape(like.shape)


def _is_placed(x):
    return isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)
