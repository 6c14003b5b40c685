"""`jaxkern.gemm`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkern.dispatch.gemm import GEMM_RULES
from jaxkern.ops import reference
from jaxkern.ops.arguments import as_array, as_flag, as_precision, check_implementation, named_algorithm, with_rank
from jaxkern.ops.primitive import Operation
from jaxkern.plan.problem import Array, GemmProblem


def _problem(
    *,
    a: Array,
    b: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    transpose_a: bool,
    transpose_b: bool,
    activation: str | None,
    out_dtype: np.dtype[Any],
    precision: Any,
) -> GemmProblem:
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in (a, b, bias, residual) if x))
    shape = (*batch, a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1])
    out = Array(shape, out_dtype.name, out_dtype.itemsize)
    return GemmProblem(a, b, bias, residual, out, transpose_a, transpose_b, activation, named_algorithm(precision))


_GEMM = Operation(GEMM_RULES, reference.gemm, _problem)


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: ArrayLike | None = None,
    activation: str | Callable[[jax.Array], jax.Array] | None = None,
    residual: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """Computes `activation(a @ b + bias) + residual` in float32 or wider, and rounds once.

    Shapes, broadcasting and type promotion are those of `jnp.matmul`.

    Args:
        a: `[..., m, k]`, or `[..., k, m]` with `transpose_a`, or `[k]`.
        b: `[..., k, n]`, or `[..., n, k]` with `transpose_b`, or `[k]`.
        transpose_a: Reads `a` transposed, with no copy.
        transpose_b: Reads `b` transposed, with no copy.
        bias: `[n]`. It does not change the result's type.
        activation: "relu", "gelu" (the tanh form), "gelu_exact", "silu", or a function. `jax.nn.relu`, `gelu` and
            `silu` are fused like their names. Any other function is applied after the kernel.
        residual: Broadcasts to the result, and does not change its type.
        out_dtype: The result's type. By default, that of `jnp.matmul(a, b)`.
        precision: As for `jnp.matmul`.
        implementation: "cuda" or "xla" runs or raises. By default, dispatch chooses.
    """
    check_implementation(implementation)
    transpose_a, transpose_b = as_flag("transpose_a", transpose_a), as_flag("transpose_b", transpose_b)
    a, b = as_array("a", a), as_array("b", b)
    batch, rows, columns = _result_axes(a, b, transpose_a, transpose_b)
    shape, matrix_shape = (*batch, *rows, *columns), (*batch, *(rows or (1,)), *(columns or (1,)))
    dtype = jnp.result_type(a, b)
    out_dtype = dtype if out_dtype is None else _as_out_dtype(out_dtype)
    wide = reference.accumulator_type(dtype, out_dtype)

    fused, function = _split_activation(activation)
    if fused not in (None, "relu") and not jnp.issubdtype(wide, jnp.floating):
        raise TypeError(f"activation {fused!r} needs a floating-point result, got {out_dtype}")
    if bias is not None:
        bias = _as_addend("bias", bias, wide)
        if bias.shape != matrix_shape[-1:]:
            raise ValueError(f"bias must have shape [n] = {matrix_shape[-1:]}, got {bias.shape}")
        bias = with_rank(bias, len(matrix_shape))
    if residual is not None:
        residual = _as_addend("residual", residual, wide)
        if residual.ndim > len(shape) or any(r not in (1, s) for r, s in zip(residual.shape[::-1], shape[::-1], strict=False)):
            raise ValueError(f"residual must broadcast to the result's shape {shape}, got {residual.shape}")
        residual = jnp.expand_dims(with_rank(residual, len(shape)), [-2] * (not rows) + [-1] * (not columns))

    # A vector lies along the contraction, whichever way it is read. As one row, it is laid out as kernels want it.
    (result,) = _GEMM(
        {
            "a": with_rank(a.astype(dtype), len(matrix_shape)),
            "b": with_rank(b.astype(dtype), len(matrix_shape)),
            "bias": bias,
            "residual": None if function else residual,
        },
        implementation,
        transpose_a=transpose_a and a.ndim > 1,
        transpose_b=transpose_b or b.ndim == 1,
        activation=fused,
        out_dtype=wide if function else out_dtype,
        precision=as_precision(precision),
    )
    if function is None:
        return result.reshape(shape)
    result = function(result.reshape(shape))
    if jnp.shape(result) != shape:
        raise ValueError(f"activation must keep the shape {shape}, but returned {jnp.shape(result)}")
    if residual is not None:
        result = result.astype(wide) + jnp.broadcast_to(residual, matrix_shape).reshape(shape).astype(wide)
    return result.astype(out_dtype)


def _result_axes(a: jax.Array, b: jax.Array, transpose_a: bool, transpose_b: bool) -> tuple[tuple[int, ...], ...]:
    """The result's batch axes, rows and columns. A vector contributes no axis."""
    for name, operand in (("a", a), ("b", b)):
        if operand.ndim == 0:
            raise ValueError(f"{name} must have at least 1 axis, got shape ()")
    *rows, a_depth = a.shape[-2:][:: -1 if transpose_a else 1]
    b_depth, *columns = b.shape[-2:][:: -1 if transpose_b else 1]
    if a_depth != b_depth:
        raise ValueError(
            f"a and b must agree on the contracted size, got {a_depth} and {b_depth} from shapes {a.shape} and "
            f"{b.shape} with {transpose_a=} and {transpose_b=}"
        )
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a and b must broadcast, got shapes {a.shape} and {b.shape}") from None
    return batch, tuple(rows), tuple(columns)


def _as_out_dtype(out_dtype: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = jax.dtypes.canonicalize_dtype(out_dtype)
        if jnp.issubdtype(dtype, jnp.number):
            return dtype
    except TypeError:
        pass
    raise TypeError(f"out_dtype must be a numeric dtype, got {out_dtype!r}")


def _as_addend(name: str, value: ArrayLike, wide: np.dtype[Any]) -> jax.Array:
    """Leaves it in its own type where kernels read that, so that no conversion runs before them."""
    array = as_array(name, value)
    for kind in (jnp.complexfloating, jnp.inexact):
        if jnp.issubdtype(array.dtype, kind) and not jnp.issubdtype(wide, kind):
            raise TypeError(f"{name} must be of a type that a {wide} sum can hold, got {array.dtype}")
    return array if array.dtype in (jnp.bfloat16, jnp.float16) else array.astype(wide)


def _split_activation(activation: Any) -> tuple[str | None, Callable[[jax.Array], jax.Array] | None]:
    """The name of an activation that kernels fuse, or else the function to apply after them."""
    for name, function in reference.ACTIVATIONS.items():
        if activation is function or (isinstance(activation, str) and activation == name):
            return name, None
    if activation is None or callable(activation):
        return None, activation
    error = ValueError if isinstance(activation, str) else TypeError
    raise error(f"activation must be None, a function or one of {tuple(reference.ACTIVATIONS)}, got {activation!r}")
