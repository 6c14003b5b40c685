"""What attention and its derivatives compute, in plain XLA.

Operands follow the batch convention of `jaxkern.plan.problem`. Padding is zeroed before any product, since even a
weight of 0 would let NaN through. In einsums, `t` counts queries, `s` keys, `k` key heads and `g` the query heads that
share one. The derivatives take the forward results as operands, and are themselves differentiable.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.ops.arrays import accumulator_type, widen, with_rank
from jaxkern.plan.arithmetic import ceil_div

_BLOCK_QUERIES = 256

_SCORES = "...tkgh,...skh->...kgts"
_OVER_KEYS = "...kgts,...skh->...tkgh"
_OVER_QUERIES = "...kgts,...tkgh->...skh"

_Arrays: TypeAlias = dict[str, jax.Array]


def keep_live(array: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Zeroes the rows of `[..., rows, heads, size]` that lie beyond the lengths."""
    if lengths is None:
        return array
    positions = with_rank(jnp.arange(array.shape[-3], dtype=jnp.int32), lengths.ndim + 1)
    return jnp.where((positions < lengths[..., None])[..., None, None], array, 0)


@dataclass(frozen=True, kw_only=True)
class _Scoring:
    """How queries score keys, and which of them they see."""

    query_lengths: jax.Array | None = None
    key_lengths: jax.Array | None = None
    q_offsets: jax.Array | None = None
    scale: float
    is_causal: bool
    q_offset: int
    precision: Any

    def product(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        """Rounds `left` to the type of `right`, as a kernel does, and accumulates in float32 or wider."""
        wide, left = accumulator_type(right.dtype), left.astype(right.dtype)
        return jnp.einsum(subscripts, left, right, precision=self.precision, preferred_element_type=wide)

    def scores(self, query: jax.Array, key: jax.Array, first_query: jax.Array | int = 0) -> jax.Array:
        """`[..., k, g, t, s]`, and `-inf` where a query does not see a key."""
        rank = key.ndim - 1
        rows = with_rank(first_query + jnp.arange(query.shape[-4], dtype=jnp.int32)[:, None], rank)
        columns = with_rank(jnp.arange(key.shape[-3], dtype=jnp.int32), rank)
        visible = jnp.ones((1,) * rank, bool)
        for positions, lengths in ((rows, self.query_lengths), (columns, self.key_lengths)):
            if lengths is not None:
                visible &= positions < lengths[..., None, None]
        if self.is_causal:
            visible &= columns - rows <= (self.q_offset if self.q_offsets is None else self.q_offsets[..., None, None])
        return jnp.where(visible[..., None, None, :, :], self.scale * self.product(_SCORES, query, key), -jnp.inf)

    def weights(self, block: _Arrays, key: jax.Array, first_query: jax.Array | int) -> jax.Array:
        return jnp.exp(self.scores(block["query"], key, first_query) - _by_head(block["residual"]))


def _grouped(array: jax.Array, kv_heads: int) -> jax.Array:
    """From `[..., t, heads, size]` to `[..., t, k, g, size]`."""
    return array.reshape(*array.shape[:-2], kv_heads, array.shape[-2] // kv_heads, array.shape[-1])


def _ungrouped(array: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    rows, kv_heads, group, size = array.shape[-4:]
    return jnp.broadcast_to(array, (*batch, *array.shape[-4:])).reshape(*batch, rows, kv_heads * group, size)


def _by_head(array: jax.Array) -> jax.Array:
    """From `[..., t, k, g, 1]` to `[..., k, g, t, 1]`, beside the scores."""
    return jnp.moveaxis(array, -4, -2)


def _by_query(array: jax.Array) -> jax.Array:
    return jnp.moveaxis(array, -2, -4)


def forward(
    *, query: jax.Array, key: jax.Array, value: jax.Array, return_residual: bool, **settings: Any
) -> list[jax.Array]:
    scoring = _Scoring(**settings)
    key, value = keep_live(key, scoring.key_lengths), keep_live(value, scoring.key_lengths)
    scores = scoring.scores(_grouped(keep_live(query, scoring.query_lengths), key.shape[-2]), key)
    top = scores.max(axis=-1, keepdims=True, initial=-jnp.inf)
    sees_key = top != -jnp.inf
    top = jnp.where(sees_key, top, 0)
    weights = jnp.exp(scores - top)
    total = jnp.where(sees_key, weights.sum(axis=-1, keepdims=True), 1)
    output = jnp.where(_by_query(sees_key), scoring.product(_OVER_KEYS, weights, value) / _by_query(total), 0)
    residual = _by_query(jnp.where(sees_key, top + jnp.log(total), -jnp.inf))

    batch = _batch(scoring, query, key, value)
    results = [_ungrouped(output, batch).astype(query.dtype), _ungrouped(residual, batch)[..., 0]]
    return results[: 1 + return_residual]


def tangent(
    *,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    output: jax.Array,
    residual: jax.Array,
    d_query: jax.Array | None = None,
    d_key: jax.Array | None = None,
    d_value: jax.Array | None = None,
    return_residual: bool,
    **settings: Any,
) -> list[jax.Array]:
    """The tangents of `forward`'s results. An absent tangent is zero."""
    scoring = _Scoring(**settings)
    batch = _batch(scoring, query, key, value, output, residual[..., None], d_query, d_key, d_value)
    rows = _rows_that_see_keys(residual, key.shape[-2], query=query, output=output, d_query=d_query)
    key, value = keep_live(key, scoring.key_lengths), keep_live(value, scoring.key_lengths)
    d_key, d_value = (x if x is None else keep_live(x, scoring.key_lengths) for x in (d_key, d_value))

    def step(block: _Arrays, first_query: jax.Array | int) -> tuple[_Arrays, _Arrays]:
        weights = scoring.weights(block, key, first_query)
        d_output, d_residual = jnp.zeros_like(widen(block["output"])), jnp.zeros_like(block["residual"])
        pairs = ((block.get("d_query"), key), (block["query"], d_key))
        if terms := [scoring.product(_SCORES, x, y) for x, y in pairs if x is not None and y is not None]:
            d_scores = scoring.scale * functools.reduce(jnp.add, terms)
            mean = (weights * d_scores).sum(axis=-1, keepdims=True)
            d_output, d_residual = scoring.product(_OVER_KEYS, weights * (d_scores - mean), value), _by_query(mean)
        if d_value is not None:
            d_output += scoring.product(_OVER_KEYS, weights, d_value)
        return {"d_output": d_output.astype(query.dtype), "d_residual": d_residual}, {}

    found = _over_query_blocks(step, rows)
    results = [_ungrouped(found["d_output"], batch), _ungrouped(found["d_residual"], batch)[..., 0]]
    return results[: 1 + return_residual]


def backward(
    *,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    output: jax.Array,
    residual: jax.Array,
    d_output: jax.Array,
    d_residual: jax.Array | None = None,
    wanted: tuple[bool, bool, bool],
    **settings: Any,
) -> list[jax.Array]:
    """The cotangents of query, key and value that are `wanted`, each with the whole batch."""
    scoring = _Scoring(**settings)
    d_residual = None if d_residual is None else d_residual[..., None]
    batch = _batch(scoring, query, key, value, output, residual[..., None], d_output, d_residual)
    rows = _rows_that_see_keys(
        residual, key.shape[-2], query=query, output=output, d_output=d_output, d_residual=d_residual
    )
    key, value = keep_live(key, scoring.key_lengths), keep_live(value, scoring.key_lengths)

    def step(block: _Arrays, first_query: jax.Array | int) -> tuple[_Arrays, _Arrays]:
        weights = scoring.weights(block, key, first_query)
        row_term = (widen(block["d_output"]) * widen(block["output"])).sum(axis=-1, keepdims=True)
        row_term -= block.get("d_residual", 0)
        d_scores = weights * (scoring.product(_SCORES, block["d_output"], value) - _by_head(row_term))
        d_query = scoring.scale * scoring.product(_OVER_KEYS, d_scores, key)
        return {"d_query": d_query.astype(query.dtype)}, {
            "d_key": scoring.scale * scoring.product(_OVER_QUERIES, d_scores, block["query"]),
            "d_value": scoring.product(_OVER_QUERIES, weights, block["d_output"]),
        }

    found = _over_query_blocks(step, rows)
    by_key = (jnp.broadcast_to(x, (*batch, *x.shape[-3:])) for x in (found["d_key"], found["d_value"]))
    return [x.astype(query.dtype) for x in itertools.compress([_ungrouped(found["d_query"], batch), *by_key], wanted)]


def _batch(scoring: _Scoring, *tensors: jax.Array | None) -> tuple[int, ...]:
    per_sequence = (x.shape for x in (scoring.query_lengths, scoring.key_lengths, scoring.q_offsets) if x is not None)
    return np.broadcast_shapes(*per_sequence, *(x.shape[:-3] for x in tensors if x is not None))


def _rows_that_see_keys(residual: jax.Array, kv_heads: int, **arrays: jax.Array | None) -> _Arrays:
    """These arrays and the residual, grouped, with zeros for each query that sees no key."""
    sees_key = residual[..., None] != -jnp.inf
    arrays["residual"] = residual[..., None]
    return {name: _grouped(jnp.where(sees_key, x, 0), kv_heads) for name, x in arrays.items() if x is not None}


def _over_query_blocks(step: Callable[[_Arrays, jax.Array | int], tuple[_Arrays, _Arrays]], rows: _Arrays) -> _Arrays:
    """Keeps memory linear by applying `step` to a block of queries at a time.

    It takes a block of `rows` and the index of its first query. Its first results are joined, and its second summed.
    """
    queries = rows["query"].shape[-4]
    if queries <= _BLOCK_QUERIES:
        joined, sums = step(rows, 0)
        return joined | sums
    # The blocks are whole, and the queries left over take a step of their own, which also starts the sums.
    blocks = ceil_div(queries, _BLOCK_QUERIES) - 1
    start = queries - blocks * _BLOCK_QUERIES
    step = jax.checkpoint(step, prevent_cse=False)  # Or differentiating this would save the weights of every block.
    head, sums = step({name: x[..., :start, :, :, :] for name, x in rows.items()}, 0)

    def stack(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(
            x[..., start:, :, :, :].reshape(*x.shape[:-4], blocks, _BLOCK_QUERIES, *x.shape[-3:]), -5, 0
        )

    def join(first: jax.Array, stacked: jax.Array) -> jax.Array:
        rest = jnp.moveaxis(stacked, 0, -5).reshape(*first.shape[:-4], queries - start, *first.shape[-3:])
        return jnp.concatenate([first, rest], axis=-4)

    def advance(sums: _Arrays, inputs: tuple[_Arrays, jax.Array]) -> tuple[_Arrays, _Arrays]:
        joined, terms = step(*inputs)
        return jax.tree.map(jnp.add, sums, terms), joined

    first_queries = jnp.arange(start, queries, _BLOCK_QUERIES, dtype=jnp.int32)
    sums, tail = jax.lax.scan(advance, sums, (jax.tree.map(stack, rows), first_queries))
    return {name: join(head[name], tail[name]) for name in head} | sums
