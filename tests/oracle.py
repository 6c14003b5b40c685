"""What `gemm` and `attention` should return, in NumPy float64, and how far from it a result may be.

Nothing here comes from jaxkern. Each `assert_*` takes a result and then the arguments that produced it. The tolerances
follow from the arithmetic that the interface promises, so no test picks its own. A NaN is within no tolerance.
"""

import math

import jax.numpy as jnp
import numpy as np
from scipy import special

FLOAT32_EPS = float(np.finfo(np.float32).eps)

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_exact": lambda x: x * special.ndtr(x),
    "silu": lambda x: x * special.expit(x),
    "tanh": np.tanh,  # jaxkern has no such name: this stands for a function of the caller's.
}
STEEPEST_ACTIVATION = 1.13  # GELU's largest slope.


def normal(shape, dtype=jnp.bfloat16, *, seed=0, std=1.0):
    """A NumPy array of seeded normal values, rounded to `dtype`."""
    return np.asarray(std * np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


def gemm_operands(m, n, k, dtype=jnp.bfloat16, *, transpose_a=False, transpose_b=False, batches=((), ()), seed=0):
    """`a` and `b` as stored. Their product has unit variance, so it lies where the activations bend."""
    a_shape = (*batches[0], *((k, m) if transpose_a else (m, k)))
    b_shape = (*batches[1], *((n, k) if transpose_b else (k, n)))
    return normal(a_shape, dtype, seed=(seed, 1)), normal(b_shape, dtype, seed=(seed, 2), std=max(k, 1) ** -0.5)


def attention_operands(
    q_len, kv_len, dtype=jnp.bfloat16, *, batch=2, heads=2, kv_heads=None, head_size=64, value_size=None, seed=0
):
    """`query`, `key` and `value`. Scores spread widely enough that each output rests on a few keys, not on the mean."""
    kv_heads, value_size = kv_heads or heads, value_size or head_size
    return (
        normal((batch, q_len, heads, head_size), dtype, seed=(seed, 1), std=2.0),
        normal((batch, kv_len, kv_heads, head_size), dtype, seed=(seed, 2)),
        normal((batch, kv_len, kv_heads, value_size), dtype, seed=(seed, 3)),
    )


def widen(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def one_rounding(magnitude, dtype):
    """The most that rounding a number of this magnitude to `dtype` can change it."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    info = jnp.finfo(dtype)
    return float(info.eps) / 2 * np.maximum(magnitude, float(info.tiny))


def float32_sum_error(terms, magnitude):
    """The error of adding `terms` numbers in float32, in any order, when their absolute values sum to `magnitude`.

    Errors of mixed sign grow as a square root. The constant covers the few operations that follow the sum.
    """
    return (math.sqrt(terms) + 4) * FLOAT32_EPS * magnitude


def assert_within(actual, exact, tolerance, dtype, name="result"):
    """`actual` has the shape of `exact` and the given type, and no element is further from it than `tolerance`."""
    assert actual.shape == exact.shape, f"{name} has shape {actual.shape}, expected {exact.shape}"
    assert actual.dtype == dtype, f"{name} has type {actual.dtype}, expected {jnp.dtype(dtype)}"
    actual = widen(actual)
    with np.errstate(invalid="ignore"):
        right = (actual == exact) | (np.abs(actual - exact) <= tolerance)
    if not right.all():
        wrong = np.argwhere(~right)
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{name} is wrong in {len(wrong)} of {right.size} elements ({np.isnan(actual).sum()} NaN), between indices "
            f"{wrong.min(0).tolist()} and {wrong.max(0).tolist()}. At {first} it is {actual[first]:.7g}, expected "
            f"{exact[first]:.7g} within {np.broadcast_to(tolerance, exact.shape)[first]:.2g}"
        )


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert not np.isnan(actual.astype(np.float32)).any()
    bits = f"uint{8 * actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def _matrices(a, b, transpose_a, transpose_b):
    return widen(a).mT if transpose_a else widen(a), widen(b).mT if transpose_b else widen(b)


def gemm(a, b, *, transpose_a=False, transpose_b=False, bias=None, activation=None, residual=None):
    """`activation(a @ b + bias) + residual`, with no rounding."""
    a, b = _matrices(a, b, transpose_a, transpose_b)
    result = ACTIVATIONS[activation](a @ b + (0 if bias is None else widen(bias)))
    return np.asarray(result + (0 if residual is None else widen(residual)))


def assert_gemm_close(actual, a, b, *, out_dtype=None, **options):
    """Every element is within float32's error of accumulation and one rounding to the result's type."""
    exact = gemm(a, b, **options)
    dtype = jnp.result_type(a.dtype, b.dtype) if out_dtype is None else out_dtype
    a, b = _matrices(a, b, options.get("transpose_a"), options.get("transpose_b"))
    addends = [np.abs(widen(options[name])) for name in ("bias", "residual") if options.get(name) is not None]
    accumulation = STEEPEST_ACTIVATION * float32_sum_error(a.shape[-1], np.abs(a) @ np.abs(b) + sum(addends))
    assert_within(actual, exact, accumulation + one_rounding(np.abs(exact) + accumulation, dtype), dtype)


class Attention:
    """One attention problem, worked with every matrix written out. Inside, arrays are `[B, N, rows, columns]`.

    `output` and `gradients` are exact. Given a type they are the plain formula instead: each matrix that enters a
    product, and each result, is rounded to that type.
    """

    def __init__(
        self,
        query,
        key,
        value,
        *,
        scale=None,
        is_causal=False,
        query_seq_lengths=None,
        key_value_seq_lengths=None,
        q_offset=0,
    ):
        self.batched = query.ndim == 4
        query, key, value = (self._inward(x) for x in (query, key, value))
        (batch, heads, q_len, head_size), (_, self.kv_heads, kv_len, _) = query.shape, key.shape
        self.scale = head_size**-0.5 if scale is None else float(scale)

        def per_sequence(x):
            return np.broadcast_to(np.asarray(x, np.int64), (batch,)).reshape(batch, 1, 1, 1)

        live_queries = per_sequence(q_len if query_seq_lengths is None else query_seq_lengths).clip(0, q_len)
        live_keys = per_sequence(kv_len if key_value_seq_lengths is None else key_value_seq_lengths).clip(0, kv_len)
        offset = live_keys - live_queries if isinstance(q_offset, str) else per_sequence(q_offset)
        i, j = np.arange(q_len)[:, None], np.arange(kv_len)
        visible = (i < live_queries) & (j < live_keys)
        if is_causal:
            visible &= j - i <= offset

        self.query = np.where(i < live_queries, query, 0)
        self.key, self.value = (
            np.where(j[:, None] < live_keys, x, 0).repeat(heads // self.kv_heads, axis=1) for x in (key, value)
        )
        scores = np.where(visible, self.scale * self.query @ self.key.mT, -np.inf)
        self.sees_a_key = visible.any(-1, keepdims=True)
        peak = np.where(self.sees_a_key, scores.max(-1, keepdims=True, initial=-np.inf), 0)
        weights = np.exp(scores - peak)
        total = np.where(self.sees_a_key, weights.sum(-1, keepdims=True), 1)
        self.weights = weights / total
        self.log_total = peak + np.log(total)

    def output(self, dtype=np.float64):
        return self._outward(_round(_round(self.weights, dtype) @ self.value, dtype))

    def residual(self):
        return self._outward(np.where(self.sees_a_key, self.log_total, -np.inf))[..., 0]

    def gradients(self, d_output, d_residual=None, dtype=np.float64):
        """The cotangents of `query`, `key` and `value`."""
        d_output = self._inward(d_output)
        d_weights = _round(d_output @ self.value.mT, dtype)
        d_total = 0 if d_residual is None else self._inward(np.asarray(d_residual)[..., None])
        d_scores = self.weights * (d_weights - (self.weights * d_weights).sum(-1, keepdims=True) + d_total)
        d_scores = self.scale * _round(d_scores, dtype)
        d_query = d_scores @ self.key
        d_key = self._sum_groups(d_scores.mT @ self.query)
        d_value = self._sum_groups(_round(self.weights, dtype).mT @ d_output)
        return tuple(self._outward(_round(x, dtype)) for x in (d_query, d_key, d_value))

    def float32_error(self):
        """For each query, what float32 costs its scores and their log-sum-exp, and so the weights in proportion."""
        head_size, kv_len = self.query.shape[-1], self.key.shape[-2]
        largest_score = abs(self.scale) * (np.abs(self.query) @ np.abs(self.key).mT).max(-1, keepdims=True, initial=0)
        error = float32_sum_error(head_size, largest_score + np.abs(self.log_total)) + float32_sum_error(kv_len, 1)
        return self._outward(error)[..., 0]

    def _sum_groups(self, x):
        batch, heads, rows, columns = x.shape
        return x.reshape(batch, self.kv_heads, heads // self.kv_heads, rows, columns).sum(2)

    def _inward(self, x):
        return (widen(x) if self.batched else widen(x)[None]).swapaxes(1, 2)

    def _outward(self, x):
        return x.swapaxes(1, 2) if self.batched else x.swapaxes(1, 2)[0]


def _round(x, dtype):
    return x if dtype == np.float64 else x.astype(dtype).astype(np.float64)


def _assert_near_plain(actual, exact, plain, float32_error, dtype, name):
    """At most twice the plain formula's largest error, plus one rounding, since the plain formula may be exact.

    The float32 term matters only for float32 inputs: it is lost beside the roundings of a 16-bit type.
    """
    largest = np.abs(exact).max(initial=0)
    tolerance = 2 * np.abs(plain - exact).max(initial=0) + one_rounding(largest, dtype) + float32_error
    assert_within(actual, exact, tolerance, dtype, name)


def assert_attention_close(actual, query, key, value, **options):
    """`actual` is an output, or an output and its residual, which must be right to float32's precision."""
    output, residual = actual if isinstance(actual, tuple) else (actual, None)
    problem = Attention(query, key, value, **options)
    exact, float32_error = problem.output(), problem.float32_error()
    in_output = float32_error.max(initial=0) * np.abs(problem.value).max(initial=0)
    _assert_near_plain(output, exact, problem.output(query.dtype), in_output, query.dtype, "output")
    assert not widen(output)[np.isneginf(problem.residual())].any(), "a query that sees no key must give exact zeros"
    if residual is not None:
        assert_within(residual, problem.residual(), float32_error, np.float32, "residual")


def assert_attention_gradients_close(actual, query, key, value, d_output, d_residual=None, **options):
    """`actual` holds the cotangents of `query`, `key` and `value`, which meet the same bound as an output."""
    problem = Attention(query, key, value, **options)
    exact, plain = problem.gradients(d_output, d_residual), problem.gradients(d_output, d_residual, query.dtype)
    float32_error = problem.float32_error().max(initial=0) * max(np.abs(x).max(initial=0) for x in exact)
    for name, *versions in zip(("d_query", "d_key", "d_value"), actual, exact, plain, strict=True):
        _assert_near_plain(*versions, float32_error, query.dtype, name)


def directional_derivative(function, primals, tangents, step=1e-6):
    """A central difference of a NumPy function, in float64."""

    def at(distance):
        return function(*(widen(x) + distance * widen(dx) for x, dx in zip(primals, tangents, strict=True)))

    return (at(step) - at(-step)) / (2 * step)
