"""What each operation computes, in plain XLA. Operands follow the batch convention of `jaxkern.plan.problem`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


def accumulator_type(dtype: Any, out_dtype: Any) -> Any:
    """At least float32 for floats. Integers are summed in the wider of their own type and the result's."""
    with jax.numpy_dtype_promotion("standard"):
        widened = [jnp.float32 if jnp.issubdtype(t, jnp.floating) and t.itemsize < 4 else t for t in (dtype, out_dtype)]
        return jnp.result_type(*widened)


def gemm(
    *,
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
    transpose_a: bool,
    transpose_b: bool,
    activation: str | None,
    out_dtype: Any,
    precision: Any,
) -> list[jax.Array]:
    wide = accumulator_type(a.dtype, out_dtype)
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    if not jnp.issubdtype(a.dtype, jnp.floating) or not jnp.issubdtype(wide, jnp.floating):
        a, b = a.astype(wide), b.astype(wide)
    result = jnp.matmul(a, b, precision=precision, preferred_element_type=wide)
    if bias is not None:
        result += bias.astype(wide)
    if activation is not None:
        result = ACTIVATIONS[activation](result)
    if residual is not None:
        result += residual.astype(wide)
    return [result.astype(out_dtype)]


def attention(
    *,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    query_lengths: jax.Array | None = None,
    key_lengths: jax.Array | None = None,
    q_offsets: jax.Array | None = None,
    scale: float,
    is_causal: bool,
    q_offset: int,
    return_residual: bool,
    precision: Any,
) -> list[jax.Array]:
    *batch, queries, heads, head_size = query.shape
    keys, kv_heads, _ = key.shape[-3:]
    wide = accumulator_type(query.dtype, query.dtype)
    einsum = functools.partial(jnp.einsum, precision=precision, preferred_element_type=wide)

    def positions(size: int) -> jax.Array:
        return jnp.arange(size, dtype=jnp.int32).reshape(*[1] * len(batch), size)

    # Padding is zeroed before any product, since even a weight of 0 would let NaN through, in gradients too.
    visible = jnp.ones((*[1] * len(batch), 1, 1), bool)
    if query_lengths is not None:
        live = positions(queries) < query_lengths[..., None]
        query = jnp.where(live[..., None, None], query, 0)
        visible &= live[..., :, None]
    if key_lengths is not None:
        live = positions(keys) < key_lengths[..., None]
        key, value = (jnp.where(live[..., None, None], x, 0) for x in (key, value))
        visible &= live[..., None, :]
    if is_causal:
        lead = positions(keys)[..., None, :] - positions(queries)[..., :, None]
        visible &= lead <= (q_offset if q_offsets is None else q_offsets[..., None, None])
    visible = visible[..., None, None, :, :]

    grouped = query.reshape(*query.shape[:-2], kv_heads, heads // kv_heads, head_size)
    scores = jnp.where(visible, scale * einsum("...tkgh,...skh->...kgts", grouped, key), -jnp.inf)
    top = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True, initial=-jnp.inf))
    sees_key = top != -jnp.inf
    top = jnp.where(sees_key, top, 0)
    weights = jnp.exp(scores - top)
    total = jnp.where(sees_key, weights.sum(axis=-1, keepdims=True), 1)
    output = jnp.where(sees_key, einsum("...kgts,...skh->...kgth", weights.astype(value.dtype), value) / total, 0)
    residual = jnp.where(sees_key, top + jnp.log(total), -jnp.inf)

    def by_query(x: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(x, (*output.shape[:-1], x.shape[-1]))
        return jnp.moveaxis(x, -2, -4).reshape(*x.shape[:-4], queries, heads, x.shape[-1])

    results = [by_query(output).astype(query.dtype)]
    return [*results, by_query(residual)[..., 0]] if return_residual else results
