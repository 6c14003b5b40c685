"""`jaxkern.attention`."""

import math
from typing import Any, Literal, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxkern.ops.arguments import as_array, as_flag, as_precision, check_implementation
from jaxkern.ops.arrays import accumulator_type, with_rank
from jaxkern.ops.attention_primitive import ATTENTION
from jaxkern.ops.attention_reference import keep_live
from jaxkern.ops.primitive import Policy
from jaxkern.ops.staging import mesh_axes, staged

# Kernels multiply by the scale in float32, after taking the maximum of the scores.
_KERNEL_SCALES = (2.0**-100, 2.0**100)

_Integers: TypeAlias = jax.Array | np.ndarray[Any, Any]


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    scale: ArrayLike | None = ...,
    is_causal: bool = ...,
    query_seq_lengths: ArrayLike | None = ...,
    key_value_seq_lengths: ArrayLike | None = ...,
    implementation: str | None = ...,
    return_residual: Literal[False] = ...,
    q_offset: ArrayLike | Literal["end"] = ...,
    precision: jax.lax.PrecisionLike = ...,
) -> jax.Array: ...


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    scale: ArrayLike | None = ...,
    is_causal: bool = ...,
    query_seq_lengths: ArrayLike | None = ...,
    key_value_seq_lengths: ArrayLike | None = ...,
    implementation: str | None = ...,
    return_residual: Literal[True],
    q_offset: ArrayLike | Literal["end"] = ...,
    precision: jax.lax.PrecisionLike = ...,
) -> tuple[jax.Array, jax.Array]: ...


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    q_offset: ArrayLike | Literal["end"] = 0,
    precision: jax.lax.PrecisionLike = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Computes `softmax(scale * query @ key^T) @ value` for each head, over the keys that each query sees.

    A query that sees no key gives zeros, and a residual of `-inf`. Nothing beyond the live lengths reaches a result or
    a gradient, even NaN.

    Args:
        query: `[B, T, N, H]`. `B` may be absent from all three operands, which share one dtype.
        key: `[B, S, K, H]`, where `K` divides `N`.
        value: `[B, S, K, Hv]`.
        scale: By default `1 / sqrt(H)`. A JAX array is folded into `query`.
        is_causal: Query `i` sees the keys `j <= i + q_offset`.
        query_seq_lengths: `[B]` integers, clamped to `[0, T]`. Later queries see no key.
        key_value_seq_lengths: `[B]` integers, clamped to `[0, S]`. Later keys are not seen.
        implementation: "cuda" or "xla" runs or raises, for the gradients too. By default, dispatch chooses. Forward
            mode and higher derivatives use XLA under any name, a block of queries at a time.
        return_residual: Also returns the log of the softmax's denominator, `[B, T, N]` in float32. It is
            differentiable.
        q_offset: The key position of the first query: an integer, an integer array (`[]` or `[B]`), or "end", which
            puts the last live query on the last live key.
        precision: As for `jnp.matmul`.

    Returns:
        `[B, T, N, Hv]`, or that and the residual.
    """
    check_implementation(implementation)
    is_causal, return_residual = as_flag("is_causal", is_causal), as_flag("return_residual", return_residual)
    query, key, value = as_array("query", query), as_array("key", key), as_array("value", value)
    _check_operands(query, key, value)
    batch, queries, keys = query.shape[:-3], query.shape[-3], key.shape[-3]
    factor, scale = _split_scale(scale, query.shape[-1])
    query_lengths = _as_lengths("query_seq_lengths", query_seq_lengths, batch)
    key_lengths = _as_lengths("key_value_seq_lengths", key_value_seq_lengths, batch)

    offsets = None
    offset: int | Literal["end"] = 0
    if isinstance(q_offset, str):
        if q_offset != "end":
            raise ValueError(f"q_offset must be an integer, an integer array or 'end', got {q_offset!r}")
        offset = "end"
    elif isinstance(q_offset, int | np.integer) and not isinstance(q_offset, bool):
        offset = min(max(int(q_offset), -queries), keys)
    else:
        offsets = _as_per_sequence("q_offset", q_offset, batch, allow_scalar=True)
    if not is_causal:  # Nothing else depends on positions.
        offset, offsets = 0, None

    results = _attention(
        query,
        key,
        value,
        factor,
        (query_lengths, key_lengths, offsets),
        scale=scale,
        is_causal=is_causal,
        q_offset=offset,
        return_residual=return_residual,
        precision=as_precision(precision),
        policy=Policy(implementation),
    )
    return (results[0], results[1]) if return_residual else results[0]


def _result_specs(query: jax.Array, *_: Any, return_residual: bool, **__: Any) -> list[PartitionSpec]:
    """The results are sharded like the queries and their heads."""
    return [PartitionSpec(*mesh_axes(query)[:-1])] * (1 + return_residual)


@staged(_result_specs)
def _attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    factor: jax.Array | float | None,
    per_sequence: tuple[_Integers | None, ...],
    *,
    scale: float,
    is_causal: bool,
    q_offset: int | Literal["end"],
    return_residual: bool,
    precision: Any,
    policy: Policy,
) -> list[jax.Array]:
    def narrow(array: jax.Array) -> jax.Array:
        return with_rank(_saturated(array), 1) if query.ndim == 4 else _saturated(array).reshape(())

    query_lengths, key_lengths, offsets = jax.tree.map(narrow, per_sequence)
    if q_offset == "end":
        distance = _live(key_lengths, key.shape[-3]) - _live(query_lengths, query.shape[-3])
        q_offset, offsets = (distance, None) if isinstance(distance, int) else (0, distance)
    if factor is not None:
        # The factor's gradient is a sum over all queries, which their padding must not reach.
        wide = accumulator_type(query.dtype)
        query = (keep_live(query, query_lengths).astype(wide) * jnp.asarray(factor, wide)).astype(query.dtype)
    results = ATTENTION(
        policy,
        query=query,
        key=key,
        value=value,
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        q_offsets=offsets,
        scale=scale,
        is_causal=is_causal,
        q_offset=q_offset,
        return_residual=return_residual,
        precision=precision,
    )
    return list(results)


def _check_operands(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    if query.ndim not in (3, 4):
        raise ValueError(f"query must be [B, T, N, H] or [T, N, H], got shape {query.shape}")
    if not jnp.issubdtype(query.dtype, jnp.floating) or query.dtype.itemsize < 2:
        raise TypeError(f"query must be of a floating-point dtype of 16 bits or more, got {query.dtype}")
    for name, operand in (("key", key), ("value", value)):
        if operand.ndim != query.ndim or operand.shape[:-3] != query.shape[:-3]:
            raise ValueError(f"{name} must have the rank and batch size of query {query.shape}, got {operand.shape}")
        if operand.dtype != query.dtype:
            raise TypeError(f"{name} must have the dtype of query, {query.dtype}, got {operand.dtype}")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key must have the head size of query, {query.shape[-1]}, got shape {key.shape}")
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(f"value must have the length and heads of key {key.shape}, got shape {value.shape}")
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2]:
        raise ValueError(f"the heads of key must divide the {query.shape[-2]} heads of query, got {key.shape[-2]}")


def _split_scale(scale: Any, head_size: int) -> tuple[jax.Array | float | None, float]:
    """A factor to fold into the query, if one is needed, and the static, positive scale that kernels take."""
    if scale is None:
        return None, 1 / math.sqrt(max(1, head_size))
    array = np.asarray(scale) if isinstance(scale, np.ndarray | np.generic | int | float) else as_array("scale", scale)
    if array.shape != ():
        raise ValueError(f"scale must be a scalar, got shape {array.shape}")
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"scale must be a real number, got dtype {array.dtype}")
    if isinstance(array, jax.Array):
        return array, 1.0
    number = float(array)
    if not math.isfinite(number):
        raise ValueError(f"scale must be finite, got {number}")
    if _KERNEL_SCALES[0] <= abs(number) <= _KERNEL_SCALES[1]:
        return None if number > 0 else -1.0, abs(number)
    return number, 1.0


def _as_per_sequence(name: str, value: Any, batch: tuple[int, ...], allow_scalar: bool = False) -> _Integers:
    array = np.asarray(value) if isinstance(value, np.ndarray | np.generic | int) else as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got dtype {array.dtype}")
    # As in jax.nn, one sequence without a batch axis may have lengths of shape [1].
    if array.shape not in (batch, batch or (1,), () if allow_scalar else batch):
        raise ValueError(f"{name} must have shape {'() or ' * allow_scalar}[B] = {batch}, got {array.shape}")
    return array if isinstance(array, jax.Array) else _saturated(array)  # On the host, before JAX can wrap them.


def _as_lengths(name: str, value: Any, batch: tuple[int, ...]) -> _Integers | None:
    return None if value is None else _as_per_sequence(name, value, batch)


def _saturated(array: Any) -> Any:
    """As int32. Wider values saturate, so that they clamp as they should rather than wrap."""
    if not np.can_cast(array.dtype, np.int32):
        own, limits = np.iinfo(array.dtype), np.iinfo(np.int32)
        array = array.clip(array.dtype.type(max(own.min, limits.min)), array.dtype.type(limits.max))
    return array.astype(np.int32)


def _live(lengths: jax.Array | None, size: int) -> jax.Array | int:
    return size if lengths is None else lengths.clip(0, size)
