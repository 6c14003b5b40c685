"""The skinny suites time the kernels that they are named for."""

import jax
import pytest

import jaxkern
from bench.case import option_case
from bench.gemm import SKINNY, Gemm


def only_call(case, contender):
    types = jax.eval_shape(case.make_inputs, jax.random.key(0))
    (call,) = jaxkern.explain(case.jax_contenders[contender], *types, target="h100").calls
    return call


@pytest.mark.parametrize("shape", SKINNY, ids=lambda shape: shape.name)
def test_every_shape_takes_the_skinny_kernel(shape):
    assert only_call(shape.case(), "jaxkern").rule == "sm90_skinny"


def test_only_the_default_side_of_the_invariant_suite_splits_k():
    case = option_case(Gemm(8, 1024, 16384, "NN").case(), "batch_invariant")
    invariant, default = (only_call(case, side).kernels[0].ptx for side in case.jax_contenders)
    assert "st.async" in default
    assert "st.async" not in invariant
