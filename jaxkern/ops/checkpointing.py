"""`jaxkern.saveable`."""

from typing import Any

import jax

from jaxkern.ops.primitive import Composite, Operation

RING_RESULTS = "ring_attention"  # Their checkpoint name.
_OTHER_RESULTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_saveable, jax.checkpoint_policies.save_only_these_names(RING_RESULTS)
)


def saveable(primitive: Any, *args: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint`: `dots_saveable`, which also saves the results of jaxkern's operations.

    Those include what their gradients need, so the backward pass runs no forward kernel again.
    """
    is_ours = primitive in Operation.by_primitive or primitive in Composite.by_primitive
    return is_ours or _OTHER_RESULTS(primitive, *args, **params)
