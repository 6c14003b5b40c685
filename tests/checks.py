"""Run an operation under `jax.jit` and compare it with the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from tests import oracle

DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks", "alibi_slopes")

each_16_bit_type = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16], ids=["bf16", "fp16"])
each_layout = pytest.mark.parametrize(
    "layout",
    [{"transpose_a": a, "transpose_b": b} for a in (False, True) for b in (False, True)],
    ids=["NN", "NT", "TN", "TT"],
)


def few_in_xla(names, cases, in_xla):
    """Parametrizes over `implementation` too: the kernels take every case, and the reference those of `in_xla`."""

    def parameters(implementation, chosen, **marks):
        values = (case if isinstance(case, tuple) and "," in names else (case,) for case in chosen)
        return [pytest.param(implementation, *x, **marks, id="-".join(map(str, (implementation, *x)))) for x in values]

    everything = parameters("xla", in_xla) + parameters("cuda", cases, marks=pytest.mark.gpu)
    everything += parameters("triton", cases, marks=pytest.mark.triton)
    return pytest.mark.parametrize(f"implementation, {names}", everything, indirect=["implementation"])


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
    static = [name for name, option in options.items() if not _holds_arrays(option)]
    return jax.jit(operation, static_argnames=static)(*operands, **options)


def _holds_arrays(option):
    return any(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(option))


def check_gemm(implementation, a, b, *, precision=None, **options):
    result = jitted(jaxkern.gemm, a, b, precision=precision, implementation=implementation, **options)
    oracle.assert_gemm_close(result, a, b, **options)
    return np.asarray(result)


def check_attention(implementation, query, key, value, *, return_residual=True, precision=None, **options):
    """The residual is checked unless refused: its tolerance is tight enough to show one key too many or too few."""
    settings = {"return_residual": return_residual, "precision": precision, "implementation": implementation}
    result = jitted(jaxkern.attention, query, key, value, **settings, **options)
    assert isinstance(result, tuple) == return_residual
    oracle.assert_attention_close(result, query, key, value, **for_oracle(query, key, **options))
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


def cotangents(query, value, *, of_residual=True):
    """Random ones for the output and the residual."""
    d_output = oracle.normal((*query.shape[:-1], value.shape[-1]), query.dtype, seed=98)
    return d_output, oracle.normal(query.shape[:-1], np.float32, seed=99) if of_residual else None


def both_passes(query, key, value, d_output, d_residual, *, wanted=DIFFERENTIABLE, **options):
    """Attention's results, and by name the gradients of the `wanted` arguments that are given."""
    arguments = {"query": query, "key": key, "value": value, "return_residual": d_residual is not None, **options}
    varied = {name: arguments[name] for name in wanted if arguments.get(name) is not None}
    results, pull_back = jax.vjp(lambda varied: jaxkern.attention(**arguments | varied), varied)
    return results, *pull_back(d_output if d_residual is None else (d_output, d_residual))


def assert_both_passes_close(actual, query, key, value, d_output, d_residual, **options):
    (results, gradients), options = actual, for_oracle(query, key, **options)
    oracle.assert_attention_close(results, query, key, value, **options)
    oracle.assert_attention_gradients_close(gradients, query, key, value, d_output, d_residual, **options)


def check_both_passes(
    implementation, query, key, value, *, return_residual=True, wanted=DIFFERENTIABLE, precision=None, **options
):
    """Check the output, the residual and every gradient, and return them as `both_passes` does."""
    arrays = query, key, value, *cotangents(query, value, of_residual=return_residual)
    settings = {"wanted": wanted, "precision": precision, "implementation": implementation}
    actual = jax.device_get(jitted(both_passes, *arrays, **settings, **options))
    assert_both_passes_close(actual, *arrays, **options)
    return actual


def for_oracle(query, key, *, dropout_key=None, broadcast_dropout=False, **options):
    """The options with dropout's pattern in place of its key. The interface does not say which pattern a key gives."""
    if not options.get("dropout_rate"):
        return options
    *batch, q_len, heads, _ = query.shape
    dropout = {"dropout_rate": options["dropout_rate"], "broadcast_dropout": broadcast_dropout}
    with jax.default_device(jax.devices("cpu")[0]):
        weights = attention_weights((*batch, heads, q_len, key.shape[-3]), dropout_key=dropout_key, **dropout)
    return options | {"kept": weights != 0}


def attention_weights(shape, implementation="xla", **options):
    """The `[B, N, T, S]` weights for equal scores. They are the output when V is the identity, 256 keys at a time."""
    *batch, heads, q_len, kv_len = shape
    dtype = np.float32 if implementation == "xla" else jnp.bfloat16
    query, key = (np.zeros((*batch, length, heads, 8), dtype) for length in (q_len, kv_len))
    parts = []
    for first in range(0, kv_len, 256):
        value = np.broadcast_to(np.eye(kv_len, 256, -first, dtype)[:, None], (*key.shape[:-1], 256))
        parts.append(jitted(jaxkern.attention, query, key, value, implementation=implementation, **options))
    return oracle.widen(np.concatenate(parts, -1)[..., :kv_len]).swapaxes(-2, -3)
