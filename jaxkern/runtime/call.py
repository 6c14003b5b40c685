"""A plan as JAX operations."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.compile.compiler import compile_kernel
from jaxkern.plan.launch import Launch, Step
from jaxkern.plan.plan import Plan
from jaxkern.runtime import attributes, launcher


@functools.lru_cache(maxsize=1024)
def _attributes(steps: tuple[Step, ...]) -> Mapping[str, Any]:
    kernels = [step.kernel for step in steps if isinstance(step, Launch)]
    return attributes.encode(steps, {kernel: compile_kernel(kernel).cubin for kernel in kernels})


def run_plan(plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
    """Compiles the plan's kernels, unless they are cached, and calls the launcher with them."""
    launcher.require()
    padded = [
        jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, plan.paddings[index])]) if index in plan.paddings else x
        for index, x in enumerate(operands)
    ]
    tables = [np.array(table, np.int32) for table in plan.tables]
    buffers = [jax.ShapeDtypeStruct(array.shape, jnp.dtype(array.dtype)) for array in (*plan.results, *plan.scratch)]
    results = jax.ffi.ffi_call(launcher.TARGET, buffers)(*padded, *tables, **_attributes(plan.steps))
    return results[: len(plan.results)]
