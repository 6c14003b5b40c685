"""Run an operation under `jax.jit` and compare it with the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from tests import oracle

each_16_bit_type = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16], ids=["bf16", "fp16"])
each_layout = pytest.mark.parametrize(
    "layout",
    [{"transpose_a": a, "transpose_b": b} for a in (False, True) for b in (False, True)],
    ids=["NN", "NT", "TN", "TT"],
)


def int32(*values):
    return np.array(values, np.int32)


def spec(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def lower_for_cuda(function, *arguments):
    """The StableHLO that a GPU would be given. Without a GPU, `jaxkern.options` must name a target."""
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def count_launches(stablehlo):
    return stablehlo.count("custom_call @jaxkern")


def jitted(operation, *operands, **options):
    """Call `operation` with its arrays traced and its other options static, so new values compile nothing."""
    static = [name for name, option in options.items() if not isinstance(option, np.ndarray | jax.Array)]
    return jax.jit(operation, static_argnames=static)(*operands, **options)


def check_gemm(implementation, a, b, *, precision=None, **options):
    result = jitted(jaxkern.gemm, a, b, precision=precision, implementation=implementation, **options)
    oracle.assert_gemm_close(result, a, b, **options)
    return np.asarray(result)


def check_attention(implementation, query, key, value, *, return_residual=True, precision=None, **options):
    """The residual is checked unless refused: its tolerance is tight enough to show one key too many or too few."""
    settings = {"return_residual": return_residual, "precision": precision, "implementation": implementation}
    result = jitted(jaxkern.attention, query, key, value, **settings, **options)
    assert isinstance(result, tuple) == return_residual
    oracle.assert_attention_close(result, query, key, value, **options)
    return jax.device_get(result)


def check_attention_gradients(implementation, query, key, value, **options):
    """Pull a random cotangent back from the output, and return the three gradients."""
    d_output = oracle.normal((*query.shape[:-1], value.shape[-1]), query.dtype, seed=99)
    output, gradients = jitted(_pull_back, query, key, value, d_output, implementation=implementation, **options)
    oracle.assert_attention_close(output, query, key, value, **options)
    oracle.assert_attention_gradients_close(gradients, query, key, value, d_output, **options)
    return jax.device_get(gradients)


def _pull_back(query, key, value, d_output, **options):
    output, pull_back = jax.vjp(lambda *operands: jaxkern.attention(*operands, **options), query, key, value)
    return output, pull_back(d_output)
