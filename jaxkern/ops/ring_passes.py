"""The forward and backward passes of ring attention.

Every array has a leading axis of chunks: one, or an early and a late one if the attention is causal. A device first
attends to its own keys. Then, at each step, it takes the keys that its neighbour has just used. No transfer depends on
a kernel of the same step, so XLA can overlap them.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxkern.ops.aliases import Keywords, Results
from jaxkern.ops.arrays import widen
from jaxkern.ops.attention_primitive import ATTENTION, BACKWARD
from jaxkern.ops.attention_reference import Gradient
from jaxkern.ops.attention_segments import narrow_ids
from jaxkern.ops.checkpointing import RING_RESULTS
from jaxkern.ops.merge import merge_attention
from jaxkern.ops.primitive import Policy

Tree = TypeVar("Tree")
Index: TypeAlias = jax.Array | int
Blocks: TypeAlias = Sequence[tuple[Index, Index]]  # Pairs of a chunk of queries and a chunk of keys that they all see.

_WANTED = (Gradient("d_query"), Gradient("d_key"), Gradient("d_value"))


@dataclass(frozen=True)
class Ring:
    """The static part of a call."""

    axes: tuple[Hashable, ...]
    devices: int
    scale: float
    is_causal: bool
    softcap: float | None
    precision: Any
    policy: Policy


class Queries(NamedTuple):
    query: jax.Array
    id_words: Sequence[jax.Array]


class Keys(NamedTuple):
    """All that travels. There are `lengths` if a chunk ends in padding."""

    key: jax.Array
    value: jax.Array
    id_words: Sequence[jax.Array]
    lengths: jax.Array | None = None


def first_chunk(ring: Ring, device: jax.Array) -> jax.Array:
    """The place of a device's early chunk in the sequence. Its late chunk is as far from the end."""
    return jnp.minimum(2 * device, 2 * (ring.devices - device) - 1)


def sent(ring: Ring, tree: Tree, destinations: Sequence[int]) -> Tree:
    """`ppermute`, with the devices numbered as the sequence is. It numbers them in the order of the mesh's axes."""
    names = sorted(ring.axes, key=[*jax.sharding.get_abstract_mesh().axis_names, *ring.axes].index)
    numbers = np.arange(ring.devices).reshape([jax.lax.axis_size(name) for name in names])
    numbers = numbers.transpose([names.index(name) for name in ring.axes]).ravel()
    pairs = list(zip(numbers.tolist(), numbers[list(destinations)].tolist(), strict=True))
    received: Tree = jax.lax.ppermute(tree, tuple(names), pairs)
    return received


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def around_ring(ring: Ring, device: jax.Array, queries: Queries, keys: Keys) -> jax.Array:
    """The output for these queries. Differentiated as it is written, it would save the keys of every device."""
    return _forward(ring, device, queries, keys)[0]


def _forward(ring: Ring, device: jax.Array, queries: Queries, keys: Keys) -> tuple[jax.Array, Any]:
    def attend(queries: Queries, keys: Keys, is_causal: bool) -> tuple[jax.Array, jax.Array]:
        output, residual = ATTENTION(ring.policy, **_keywords(ring, queries, keys, is_causal), return_residual=True)
        return widen(output), residual

    def step(sums: tuple[jax.Array, jax.Array], keys: Keys, blocks: Blocks) -> tuple[jax.Array, jax.Array]:
        for row, column in blocks:
            part = attend(_chunk(queries, row), _chunk(keys, column), False)
            sums = _with_chunk(sums, row, merge_attention(*zip(_chunk(sums, row), part, strict=True)))
        return sums

    own = step(attend(queries, keys, ring.is_causal), keys, _own_blocks(ring))
    output, residual = _visit_others(ring, device, keys, step, own)
    # A checkpoint policy that saves these needs neither the blocks' outputs nor a second forward pass.
    output, residual = checkpoint_name((output.astype(queries.query.dtype), residual), RING_RESULTS)
    return output, (device, queries, keys, output, residual)


def _backward(ring: Ring, saved: Any, d_output: jax.Array) -> tuple[None, Queries, Keys]:
    """Given the final output and residual, the kernel finds a block's share of each gradient.

    Those of the keys and values follow them around the ring, a step behind, and take one more step to get home.
    """
    device, queries, keys, output, residual = saved
    rows = queries, {"output": output, "residual": residual, "d_output": d_output}

    def shares(queries: Queries, results: Keywords, keys: Keys, is_causal: bool) -> tuple[jax.Array, Results]:
        keywords = _keywords(ring, queries, keys, is_causal) | results
        d_query, *d_keys = map(widen, BACKWARD(ring.policy, **keywords, wanted=_WANTED, has_all_keys=False))
        return d_query, d_keys

    def add_blocks(sums: tuple[jax.Array, Results], keys: Keys, blocks: Blocks) -> tuple[jax.Array, Results]:
        d_query, d_keys = sums
        for row, column in blocks:
            of_query, of_keys = shares(*_chunk(rows, row), _chunk(keys, column), False)
            d_query, d_keys = _add_to_chunk(d_query, row, of_query), _add_to_chunk(d_keys, column, of_keys)
        return d_query, d_keys

    def step(sums: tuple[jax.Array, Results], keys: Keys, blocks: Blocks) -> tuple[jax.Array, Results]:
        return add_blocks((sums[0], _passed_on(ring, sums[1])), keys, blocks)

    own = add_blocks(shares(*rows, keys, ring.is_causal), keys, _own_blocks(ring))
    d_query, d_keys = _visit_others(ring, device, keys, step, own)
    d_key, d_value = _passed_on(ring, [x.astype(output.dtype) for x in d_keys])
    of_queries, of_keys = jax.tree.map(lambda _: None, (queries, keys))
    return None, of_queries._replace(query=d_query.astype(output.dtype)), of_keys._replace(key=d_key, value=d_value)


around_ring.defvjp(_forward, _backward)


def _own_blocks(ring: Ring) -> Blocks:
    """What is left of a device's own keys once each chunk has attended to itself."""
    return [(1, 0)] if ring.is_causal else []


def _blocks(ring: Ring, device: jax.Array, source: jax.Array) -> Blocks:
    """The late queries see the early keys. Of the two early chunks and the two late ones, just one pair is in order.

    So every device has two whole blocks at every step. An index picks the second, since a branch would make a GPU wait
    for its host.
    """
    if not ring.is_causal:
        return [(0, 0)]
    chunk = (first_chunk(ring, source) > first_chunk(ring, device)).astype(jnp.int32)
    return [(1, 0), (chunk, chunk)]


def _visit_others(
    ring: Ring, device: jax.Array, keys: Keys, step: Callable[[Tree, Keys, Blocks], Tree], sums: Tree
) -> Tree:
    """Applies `step` to the keys of each other device. Unrolled, XLA would be free to fetch all of them at once."""

    def blocks(distance: Index) -> Blocks:
        return _blocks(ring, device, (device - distance) % ring.devices)

    def advance(state: tuple[Tree, Keys], distance: jax.Array) -> tuple[tuple[Tree, Keys], None]:
        sums, keys = state
        next_keys = _passed_on(ring, keys)
        return (step(sums, keys, blocks(distance)), next_keys), None

    keys, last = _passed_on(ring, keys), ring.devices - 1
    if last > 1:
        (sums, keys), _ = jax.lax.scan(advance, (sums, keys), jnp.arange(1, last, dtype=jnp.int32))
    return step(sums, keys, blocks(last))


def _keywords(ring: Ring, queries: Queries, keys: Keys, is_causal: bool) -> Keywords:
    words = list(zip(queries.id_words, keys.id_words, strict=True))
    query_segments, key_segments = narrow_ids(words) if words else (None, None)
    return {
        "query": queries.query,
        "key": keys.key,
        "value": keys.value,
        "key_lengths": keys.lengths,
        "query_segments": query_segments,
        "key_segments": key_segments,
        "scale": ring.scale,
        "is_causal": is_causal,
        "q_offset": 0,
        "window": None,
        "softcap": ring.softcap,
        "dropout_rate": 0.0,
        "precision": ring.precision,
    }


def _passed_on(ring: Ring, tree: Tree) -> Tree:
    return sent(ring, tree, [*range(1, ring.devices), 0])


def _chunk(tree: Tree, index: Index) -> Tree:
    chunk: Tree = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), tree)
    return chunk


def _with_chunk(tree: Tree, index: Index, chunk: Tree) -> Tree:
    updated: Tree = jax.tree.map(lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, index, 0), tree, chunk)
    return updated


def _add_to_chunk(tree: Tree, index: Index, terms: Tree) -> Tree:
    return _with_chunk(tree, index, jax.tree.map(jnp.add, _chunk(tree, index), terms))
