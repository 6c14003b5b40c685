"""Every JAX name that is private, or that differs between the supported versions."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import core, dispatch
from jax._src.interpreters import partial_eval

apply_primitive = dispatch.apply_primitive


def live_jaxpr(closed: Any) -> Any:
    """A traced program without the equations that no result depends on, as it would be lowered."""
    return partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))[0]


def default_matmul_precision() -> Any:
    return jax.config.jax_default_matmul_precision


def vary_together(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Under `shard_map`, makes every array vary over the same mesh axes, as JAX's own operations do."""
    return core.auto_insert_reshard(*arrays)
