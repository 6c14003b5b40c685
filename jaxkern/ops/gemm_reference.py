"""What `gemm` computes, in plain XLA. Operands follow the batch convention of `jaxkern.plan.problem`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern.ops.arrays import accumulator_type

ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


def gemm(
    *,
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
    transpose_a: bool,
    transpose_b: bool,
    activation: str | None,
    return_preactivation: bool,
    out_dtype: Any,
    precision: Any,
) -> list[jax.Array]:
    wide = accumulator_type(a.dtype, out_dtype)
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    summed = a.dtype if a.dtype == jnp.bool_ else wide  # A product of booleans is logical, not a count.
    if not jnp.issubdtype(a.dtype, jnp.floating) or not jnp.issubdtype(summed, jnp.floating):
        a, b = a.astype(summed), b.astype(summed)
    preactivation = jnp.matmul(a, b, precision=precision, preferred_element_type=summed).astype(wide)
    if bias is not None:
        preactivation += bias.astype(wide)
    result = preactivation if activation is None else ACTIVATIONS[activation](preactivation)
    if residual is not None:
        result += residual.astype(wide)
    results = [result, jnp.broadcast_to(preactivation, result.shape)] if return_preactivation else [result]
    return [x.astype(out_dtype) for x in results]
