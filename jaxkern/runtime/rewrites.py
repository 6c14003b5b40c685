"""The copies of its operands that a plan asks XLA for."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern.plan.plan import Dequantize, PadRows, Rewrite, Transpose


def dequantize(values: jax.Array, scales: jax.Array, block: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    """Multiplies in float32 or wider, and rounds once. The leading axes of `values` and `scales` broadcast."""
    wide = dtype if jnp.dtype(dtype).itemsize > 4 else jnp.float32
    factors = scales.astype(wide)
    for axis, edge in zip((-2, -1), block, strict=True):
        if factors.shape[axis] > 1:
            factors = jax.lax.slice_in_dim(jnp.repeat(factors, edge, axis), 0, values.shape[axis], axis=axis)
    return (values.astype(wide) * factors).astype(dtype)


def rewrite(operands: Sequence[jax.Array], rewrites: Sequence[Rewrite]) -> list[jax.Array]:
    arrays = list(operands)
    for step in rewrites:
        array = arrays[step.operand]
        match step:
            case Transpose():
                arrays[step.operand] = array.mT
            case PadRows(rows=rows):
                arrays[step.operand] = jnp.pad(array, [*[(0, 0)] * (array.ndim - 2), (0, rows), (0, 0)])
            case Dequantize(dtype=dtype, scales=int(scales), block=tuple(block)):
                arrays[step.operand] = dequantize(array, arrays[scales], block, dtype)
                del arrays[scales]
            case Dequantize(dtype=dtype):
                arrays[step.operand] = array.astype(dtype)
    return arrays
