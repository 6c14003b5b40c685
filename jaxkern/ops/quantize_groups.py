"""Cuts ragged groups of rows into the spans of `QuantizeProblem`."""

import jax
import jax.numpy as jnp

from jaxkern.plan.problem import MAX_AXIS
from jaxkern.plan.quantize import SPAN_ROWS, most_spans


def group_spans(group_sizes: jax.Array, first_row: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """The spans `[..., S, 3]`, and the size `[..., G]` of each group once it is padded to whole spans.

    The groups' spans come first. Those of the rows before and after the groups follow, and then empty ones.
    """
    batch, groups = jnp.broadcast_shapes(group_sizes.shape[:-1], first_row.shape), group_sizes.shape[-1]
    steps = jnp.broadcast_to(first_row, batch)[..., None], jnp.broadcast_to(group_sizes, (*batch, groups))
    edges = _clamped_sums(jnp.concatenate(steps, axis=-1), rows)
    starts = jnp.concatenate([edges, jnp.zeros_like(steps[0])], axis=-1)
    ends = jnp.concatenate([edges[..., 1:], jnp.full_like(steps[0], rows), edges[..., :1]], axis=-1)

    counts = -((starts - ends) // SPAN_ROWS)
    span = jax.lax.broadcasted_iota(jnp.int32, (*batch, most_spans(rows, groups + 2), groups + 2), len(batch))
    within = span - (jnp.cumsum(counts, axis=-1) - counts)[..., None, :]
    first = starts[..., None, :] + within * SPAN_ROWS
    is_grouped = jax.lax.broadcasted_iota(jnp.int32, span.shape, span.ndim - 1) < groups
    fields = jnp.stack([first, jnp.minimum(ends[..., None, :] - first, SPAN_ROWS), is_grouped.astype(jnp.int32)], -2)
    is_owner = (within >= 0) & (within < counts[..., None, :])
    return jnp.where(is_owner[..., None, :], fields, 0).sum(-1, dtype=jnp.int32), counts[..., :groups] * SPAN_ROWS


def _clamped_sums(steps: jax.Array, limit: int) -> jax.Array:
    steps = jnp.clip(steps, 0, limit)
    if steps.shape[-1] * limit <= MAX_AXIS:
        return jnp.minimum(jnp.cumsum(steps, axis=-1), limit)
    sums: jax.Array = jax.lax.associative_scan(lambda a, b: a + jnp.minimum(b, limit - a), steps, axis=-1)
    return sums
