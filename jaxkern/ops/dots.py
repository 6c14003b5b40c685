"""Products in plain XLA that sum in float32 or wider, in the form that each platform's compiler does best."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern.ops.arrays import widen

# Holds while a reference is lowered for a GPU that takes each sum whole. On a mesh, XLA would add up rounded parts.
on_one_gpu = jax.make_user_context(False)


def summed_in(wide: Any, multiply: Callable[..., jax.Array], a: jax.Array, b: jax.Array, out_dtype: Any) -> jax.Array:
    """`multiply(a, b)`, summed in `wide` and rounded once. `multiply` also takes a `preferred_element_type`."""

    def plain(a: jax.Array, b: jax.Array) -> jax.Array:
        return multiply(a, b, preferred_element_type=wide)

    if on_one_gpu.value and a.dtype == out_dtype and a.dtype in (jnp.bfloat16, jnp.float16):
        # A GPU sums these in float32 anyway. Asked for that type, cuBLAS would leave the rounding to another launch.
        return multiply(a, b, preferred_element_type=out_dtype)
    if on_one_gpu.value or a.dtype != jnp.bfloat16:
        return plain(a, b).astype(out_dtype)
    # On a CPU, XLA sums bf16 in float32 for only some orders of axes, which a neighbouring transpose can change.
    total: jax.Array = jax.lax.platform_dependent(a, b, cpu=lambda a, b: plain(widen(a), widen(b)), default=plain)
    return total.astype(out_dtype)
