"""Attention's scores and weights in plain XLA: every mask and modifier, in the order in which they apply.

Scores are `[..., k, g, t, s]`: `t` counts queries, `s` keys, `k` key heads and `g` the query heads that share one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.ops.arrays import accumulator_type, with_rank
from jaxkern.ops.attention_dropout import is_kept
from jaxkern.plan.problem import ATTENTION_RANKS

QUERIES_BY_KEYS = "...tkgh,...skh->...kgts"


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """The operands and settings of `AttentionProblem` that say how queries score keys, and which of them they see."""

    query_lengths: jax.Array | None = None
    key_lengths: jax.Array | None = None
    q_offsets: jax.Array | None = None
    bias: jax.Array | None = None
    mask: jax.Array | None = None
    query_segments: jax.Array | None = None
    key_segments: jax.Array | None = None
    sinks: jax.Array | None = None
    alibi_slopes: jax.Array | None = None
    dropout_seeds: jax.Array | None = None
    scale: float
    is_causal: bool
    q_offset: int
    window: tuple[int, int] | None
    softcap: float | None
    dropout_rate: float
    precision: Any

    @property
    def keep_rate(self) -> float:
        return 1 - self.dropout_rate

    def batch(self, *tensors: jax.Array | None) -> tuple[int, ...]:
        """That of these operands and of `tensors`, which have three axes of their own."""
        own = ((getattr(self, name, None), rank) for name, rank in ATTENTION_RANKS.items())
        ranked = (*own, *((x, 3) for x in tensors))
        return np.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in ranked if x is not None))

    def product(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        """Rounds `left` to the type of `right`, as a kernel does, and accumulates in float32 or wider."""
        wide, left = accumulator_type(right.dtype), left.astype(right.dtype)
        return jnp.einsum(subscripts, left, right, precision=self.precision, preferred_element_type=wide)


class Softmax(NamedTuple):
    """The weights are `terms / total`, and the residual is `top + log(total)` wherever `top` is not `-inf`."""

    terms: jax.Array
    total: jax.Array
    top: jax.Array


@dataclass(frozen=True)
class ScoreBlock:
    """The queries `[..., t, k, g, h]`, of which the first has the index `first_query`, against all of the keys."""

    scoring: Scoring
    query: jax.Array
    key: jax.Array
    first_query: jax.Array | int = 0

    @cached_property
    def scores(self) -> jax.Array:
        """`-inf` where a query does not see a key, whatever the bias holds there."""
        scoring = self.scoring
        scores = self._products if scoring.softcap is None else scoring.softcap * self._capped
        scores = reduce(jnp.add, self.addends(scoring.bias, scoring.alibi_slopes), scores)
        return jnp.where(reduce(jnp.logical_and, self._restrictions(), jnp.asarray(True)), scores, -jnp.inf)

    @cached_property
    def distances(self) -> jax.Array:
        """From each query's position to each key. Both `j - i` and the offset fit int32, so this fits uint32."""
        lead, offset = self._columns - self._rows, self._offset
        return jnp.maximum(lead, offset).astype(jnp.uint32) - jnp.minimum(lead, offset).astype(jnp.uint32)

    def addends(self, bias: jax.Array | None, slopes: jax.Array | None) -> Iterator[jax.Array]:
        """What a bias and ALiBi's slopes add to the scores. It is linear in them, so it serves their tangents too."""
        wide = accumulator_type(self.key.dtype)
        if bias is not None:
            yield self._cut(bias).astype(wide)
        if slopes is not None:
            yield -self._cut(slopes[..., None, None]) * self.distances.astype(wide)

    def through_cap(self, change: jax.Array) -> jax.Array:
        """Takes a tangent or a cotangent through the soft cap."""
        return change if self.scoring.softcap is None else change * (1 - self._capped**2)

    def where_seen(self, array: jax.Array) -> jax.Array:
        return jnp.where(self.scores != -jnp.inf, array, 0)

    def where_kept(self, array: jax.Array) -> jax.Array:
        """Applies dropout, but for its division, which follows the product with the values so as not to overflow."""
        return array if self._kept is None else jnp.where(self._kept, array, 0)

    def softmax(self) -> Softmax:
        top = self.scores.max(axis=-1, keepdims=True, initial=-jnp.inf)
        sinks = None if self.scoring.sinks is None else self._cut(self.scoring.sinks[..., None, None])
        top = jax.lax.stop_gradient(top if sinks is None else jnp.maximum(top, sinks))
        shift = jnp.where(top != -jnp.inf, top, 0)
        terms = jnp.exp(self.scores - shift)
        total = terms.sum(axis=-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks - shift))
        return Softmax(terms, jnp.where(top != -jnp.inf, total, 1), top)

    def weights(self, residual: jax.Array) -> jax.Array:
        """Before dropout, given the `[..., k, g, t, 1]` residual of the forward pass."""
        if self.scoring.bias is None and self.scoring.alibi_slopes is None:
            return jnp.exp(self.scores - residual)
        # These can shift a whole row so far, by -1e9 say, that its residual is too coarse to normalise it.
        terms, total, _ = self.softmax()
        return terms / total

    @cached_property
    def _products(self) -> jax.Array:
        return self.scoring.scale * self.scoring.product(QUERIES_BY_KEYS, self.query, self.key)

    @cached_property
    def _capped(self) -> jax.Array:
        """The scores over the soft cap."""
        assert self.scoring.softcap is not None
        return jnp.tanh(self._products / self.scoring.softcap)

    @cached_property
    def _kept(self) -> jax.Array | None:
        if self.scoring.dropout_seeds is None:
            return None
        seeds = self._cut(self.scoring.dropout_seeds[..., None, :])[..., None, :]
        return is_kept(seeds, self._rows, self._columns, self.scoring.dropout_rate)

    @cached_property
    def _rows(self) -> jax.Array:
        return with_rank(self.first_query + jnp.arange(self.query.shape[-4], dtype=jnp.int32)[:, None], self.query.ndim)

    @cached_property
    def _columns(self) -> jax.Array:
        return with_rank(jnp.arange(self.key.shape[-3], dtype=jnp.int32), self.query.ndim)

    @cached_property
    def _offset(self) -> jax.Array | int:
        return self.scoring.q_offset if self.scoring.q_offsets is None else _per_sequence(self.scoring.q_offsets)

    def _restrictions(self) -> Iterator[jax.Array]:
        scoring = self.scoring
        for indices, lengths in ((self._rows, scoring.query_lengths), (self._columns, scoring.key_lengths)):
            if lengths is not None:
                yield indices < _per_sequence(lengths)
        is_past = self._columns - self._rows <= self._offset
        if scoring.is_causal:
            yield is_past
        if scoring.window is not None:
            left, right = (np.uint32(min(side, 2**32 - 1)) for side in scoring.window)
            yield self.distances <= jnp.where(is_past, left, right)
        if scoring.query_segments is not None and scoring.key_segments is not None:
            of_queries, of_keys = scoring.query_segments[..., None, :, None], scoring.key_segments[..., None, None, :]
            yield self._cut(of_queries) == self._cut(of_keys)
        if scoring.mask is not None:
            yield self._cut(scoring.mask)

    def _cut(self, array: jax.Array) -> jax.Array:
        """From `[..., N, T, S]` to this block's `[..., k, g, t, s]`. An axis of size 1 stays so."""
        queries, kv_heads, group = self.query.shape[-4:-1]
        if array.shape[-2] not in (1, queries):
            array = jax.lax.dynamic_slice_in_dim(array, self.first_query, queries, axis=array.ndim - 2)
        heads = (1, 1) if array.shape[-3] == 1 else (kv_heads, group)
        return array.reshape(*array.shape[:-3], *heads, *array.shape[-2:])


def _per_sequence(array: jax.Array) -> jax.Array:
    return array[..., None, None, None, None]
