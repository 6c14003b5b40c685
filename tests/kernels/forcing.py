"""Runs plans that dispatch would seldom choose.

A target with a few SMs gives each CTA several tiles of a small problem, so that rings wrap and state is carried from
tile to tile while the oracle stays cheap.
"""

import functools
import operator
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxkern.runtime.call import run_plan
from tests import oracle
from tests.conftest import has_hopper
from tests.plan.problems import H100, constants


def with_sms(count):
    return replace(H100, sm_count=count)


def filled(array, seed, std=1.0):
    """Normal values for one of a problem's arrays, which may be absent."""
    return array and oracle.normal(array.shape, jnp.dtype(array.dtype), seed=seed, std=std)


def run(plan, *operands):
    """Absent operands are left out of the call. Without a GPU, Triton's kernels are interpreted."""
    call = jax.jit(functools.partial(run_plan, plan, interpret=not has_hopper()))
    return jax.device_get(call(*(x for x in operands if x is not None)))


def assert_takes_path(launch, path):
    """`path` gives constants of the kernel by their dotted names."""
    taken = {name: operator.attrgetter(name)(constants(launch)) for name in path}
    assert taken == path, f"the plan has {taken}, and the case is for {path}"
