"""Gives random operands the structure of a trained model's. NaN stays where it is."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

import jaxkern

# With no other option, every query that sees a key sees the first.
_KEEP_THE_FIRST_KEY = {"query", "key", "value", "is_causal", "q_offset", "query_seq_lengths", "key_value_seq_lengths"}


def _changed(x, change):
    if isinstance(x, jaxkern.Paged):
        return replace(x, pages=_changed(x.pages, change))
    return change(x.astype(np.float32)).astype(x.dtype)


def with_offset_channels(draw, x, offset):
    return _changed(x, lambda x: x + offset * np.isin(np.arange(x.shape[-1]), draw.rng.integers(x.shape[-1], size=4)))


def with_outliers(draw, x):
    return _changed(x, lambda x: np.where(draw.rng.random(x.shape, np.float32) < 0.002, 16 * x, x))


def activations(draw, x):
    """The left operand of a product. Its results stay within fp16, even under a gate."""
    x = with_outliers(draw, x) if draw.chance(0.25) else x
    return with_offset_channels(draw, x, 8) if draw.chance(0.25) else x


def attention_call(draw, call):
    """Peaked rows, offset channels, outliers and additive masks, each in some of the calls."""
    query, key, value = call["query"], call["key"], call["value"]
    if draw.chance(0.2):
        query = _changed(query, lambda x: 8 * x)
    if draw.chance(0.2):
        key, value = with_offset_channels(draw, key, 30), with_offset_channels(draw, value, 5)
    if draw.chance(0.2):
        query, key, value = (with_outliers(draw, x) for x in (query, key, value))
    changes = {"query": query, "key": key, "value": value}
    # The first key stays: in a row that is all hidden, the oracle's tolerance would excuse anything.
    if call.keys() <= _KEEP_THE_FIRST_KEY and draw.chance(0.4):
        keys = key.table.shape[-1] * key.pages.shape[1] if isinstance(key, jaxkern.Paged) else key.shape[1]
        is_hidden = (np.arange(keys) > 0) & (draw.rng.random((len(query), 1, 1, keys)) < draw.pick(0.3, 0.95))
        dtype = draw.pick(query.dtype, np.float32)
        lowest = float(jnp.finfo(dtype).min)
        changes["bias"] = np.where(is_hidden, draw.pick(lowest, max(lowest, -1e9)), 0).astype(dtype)
    return call | changes
