"""Lets fp16 kernels multiply a float32 cotangent, whose values may lie far outside fp16's range.

Under the setting `in_float16`, a product takes float32 operands beside fp16 or fp8 ones. XLA multiplies them as they
are, in tf32 on a GPU. fp16 has the same 10 bits of mantissa, so a kernel does as well once the range fits: each row of
`a`, or column of `b`, is divided by a power of two, which the float32 result then gets back. That is done at lowering,
so the product stays linear for every transformation, and each shard finds its own powers.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.ops import gemm_reference
from jaxkern.ops.aliases import Keywords, Results
from jaxkern.ops.arrays import with_rank
from jaxkern.ops.groups import group_edges
from jaxkern.plan.problem import Array

_FLOAT32 = np.dtype(np.float32)
_EXPONENT_BITS = 0x7F800000
_LEAST_POWER = 2.0**-100  # Keeps the divisors normal. Smaller values reach no fp16 result.
_HIGHEST_BINADE = 2.0**14  # Twice this could round up to infinity.


def cotangent_type(cotangent: jax.Array, operand_type: Any) -> Any:
    """What a cotangent is rounded to before it meets operands of this type. bf16 has the range of float32."""
    return _FLOAT32 if operand_type == np.float16 and cotangent.dtype != np.float16 else operand_type


def range_settings(operand_type: Any, *factors: jax.Array) -> Keywords:
    """Those of a gradient's product, where the forward one multiplied `operand_type`."""
    return {"in_float16": True} if operand_type == np.float16 and any(x.dtype == _FLOAT32 for x in factors) else {}


def as_kernel_sees(a: Array, b: Array) -> tuple[Array, Array, np.dtype[Any]]:
    """The operands and the result's type."""
    a, b = (replace(x, dtype="float16", itemsize=2) if x.dtype == "float32" else x for x in (a, b))
    return a, b, _FLOAT32


def rescaled_product(bind: Callable[..., Results], keywords: Keywords) -> Results:
    """Takes the keywords of a product with `in_float16`, and binds one without."""
    bare = {name: x for name, x in keywords.items() if name not in ("in_float16", "residual")}
    divisors = []
    for side in ("a", "b"):
        if keywords[side].dtype == _FLOAT32:
            bare[side], divisor = _narrowed(keywords, side)
            divisors.append(divisor.mT if keywords[f"transpose_{side}"] else divisor)
    (total,) = bind(**bare | {"out_dtype": _FLOAT32})
    for divisor in divisors:
        total *= divisor[..., None, :, :] if keywords.get("ragged") == "k" else divisor
    return gemm_reference.epilogue(keywords, total)


def _narrowed(keywords: Keywords, side: str) -> tuple[jax.Array, jax.Array]:
    """An operand in fp16, and what it was divided by."""
    depth = _depth_axis(keywords, side)
    x = keywords[side] * jnp.expand_dims(_counts(keywords, "b" if side == "a" else "a"), -3 - depth).astype(_FLOAT32)
    axes = (*range(-2 - keywords.get("folded_axes", 0), -2), depth)
    largest = jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(axes, keepdims=True)
    has_groups = side == "b" and keywords.get("ragged") == "m"
    largest = largest.max(-3) if has_groups else largest
    power = jax.lax.bitcast_convert_type(jax.lax.bitcast_convert_type(largest, np.int32) & _EXPONENT_BITS, _FLOAT32)
    divisor = jnp.maximum(power, _LEAST_POWER) / _HIGHEST_BINADE
    return (x / (divisor[..., None, :, :] if has_groups else divisor)).astype(np.float16), divisor


def _counts(keywords: Keywords, other: str) -> jax.Array:
    """Whether each index of the contraction adds anything, judged by the other operand and the groups.

    One that does not must have no say in the divisor. A padded row of zeros that is normalised has a huge cotangent.
    """
    ragged = keywords.get("ragged")
    counts: jax.Array = (keywords[other] != 0).any(-3 - _depth_axis(keywords, other))
    if ragged == "m":
        return counts.any(-2) if other == "b" else counts[..., None, :]
    if ragged == "k":
        rows = counts.shape[-1]
        edges = group_edges(keywords["group_sizes"], keywords.get("first_row"), rows)
        row = with_rank(jnp.arange(rows, dtype=jnp.int32), edges.ndim)
        counts &= (edges[..., :1] <= row) & (row < edges[..., -1:])
    return counts


def _depth_axis(keywords: Keywords, side: str) -> int:
    """-1 or -2. The matrix's other axis is -3 minus this."""
    return -2 if keywords[f"transpose_{side}"] == (side == "a") else -1
