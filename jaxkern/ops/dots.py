"""Products in plain XLA that sum in float32 or wider, in the form that each platform's compiler does best."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern.ops.arrays import widen


def summed_in(wide: Any, multiply: Callable[..., jax.Array], a: jax.Array, b: jax.Array, out_dtype: Any) -> jax.Array:
    """`multiply(a, b)`, summed in `wide` and rounded once. `multiply` also takes a `preferred_element_type`."""

    def in_two_steps(a: jax.Array, b: jax.Array) -> jax.Array:
        return multiply(a, b, preferred_element_type=wide).astype(out_dtype)

    def on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
        """There XLA sums bf16 in float32 for only some orders of axes, which a neighbouring transpose can change."""
        return in_two_steps(widen(a), widen(b)) if a.dtype == jnp.bfloat16 else in_two_steps(a, b)

    def on_gpu(a: jax.Array, b: jax.Array) -> jax.Array:
        """There 16-bit products always sum in float32. Asked for that type, cuBLAS would leave rounding to a launch."""
        return multiply(a, b, preferred_element_type=out_dtype) if a.dtype == out_dtype else in_two_steps(a, b)

    if a.dtype not in (jnp.bfloat16, jnp.float16):
        return in_two_steps(a, b)
    result: jax.Array = jax.lax.platform_dependent(a, b, cpu=on_cpu, cuda=on_gpu, default=in_two_steps)
    return result
