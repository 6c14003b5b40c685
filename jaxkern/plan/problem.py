"""What is to be computed, in static shapes.

All operands of a problem have the same number of leading batch axes. Along each, an operand has the full size, or
size 1 to be broadcast. That one convention serves `jnp.matmul`'s broadcasting and `vmap` alike, and copies nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

MAX_AXIS = 2**31 - 1


@dataclass(frozen=True)
class Array:
    """A dense row-major array."""

    shape: tuple[int, ...]
    dtype: str
    itemsize: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))


def broadcast_terms(own: Sequence[int], full: Sequence[int]) -> tuple[int, ...]:
    """Flat (divisor, size, stride) triples that turn an index into the batch `full` into one into the batch `own`.

    That index is the sum of `index // divisor % size * stride`. Neighbouring axes that are not broadcast share a term.
    """
    terms: list[int] = []
    divisor = stride = 1
    for own_size, full_size in zip(reversed(own), reversed(full), strict=True):
        if own_size > 1:
            if terms and terms[-3] * terms[-2] == divisor:
                terms[-2] *= own_size
            else:
                terms += [divisor, own_size, stride]
        divisor *= full_size
        stride *= own_size
    return tuple(terms)


@dataclass(frozen=True)
class GemmProblem:
    """`out = activation(a @ b + bias) + residual`. The last two axes of `bias` and `residual` may be broadcast too.

    With `return_preactivation`, `a @ b + bias` is a second result, of the same type.
    """

    a: Array
    b: Array
    bias: Array | None
    residual: Array | None
    out: Array
    transpose_a: bool = False
    transpose_b: bool = False
    activation: str | None = None
    algorithm: Any = None  # A dot algorithm that `precision` asked for by name.
    return_preactivation: bool = False

    @property
    def batch(self) -> tuple[int, ...]:
        return self.out.shape[:-2]

    @property
    def m(self) -> int:
        return self.out.shape[-2]

    @property
    def n(self) -> int:
        return self.out.shape[-1]

    @property
    def k(self) -> int:
        return self.a.shape[-2 if self.transpose_a else -1]

    @property
    def layout(self) -> str:
        return "".join("t" if transposed else "n" for transposed in (self.transpose_a, self.transpose_b))

    @property
    def epilogue(self) -> tuple[str, ...]:
        """The names of its stages, in order."""
        stages = {"bias": self.bias, "saved": self.return_preactivation, str(self.activation): self.activation}
        return tuple(name for name, present in {**stages, "residual": self.residual}.items() if present)

    @property
    def is_empty(self) -> bool:
        return self.out.size == 0 or self.k == 0

    def __str__(self) -> str:
        batch = f"{math.prod(self.batch)} of " if math.prod(self.batch) != 1 else ""
        product = f"{batch}{self.m} x {self.n} x {self.k} {self.layout.upper()} {self.a.dtype}"
        return ", ".join([product, *self.epilogue])


@dataclass(frozen=True)
class AttentionProblem:
    """Queries `[..., T, N, H]` on keys `[..., S, K, H]` and values `[..., S, K, Hv]`, with a positive `scale`.

    The lengths and offsets have batch axes only. `q_offset` holds for every sequence when there are no `q_offsets`.
    """

    query: Array
    key: Array
    value: Array
    query_lengths: Array | None = None
    key_lengths: Array | None = None
    q_offsets: Array | None = None
    scale: float = 1.0
    is_causal: bool = False
    q_offset: int = 0
    return_residual: bool = False
    algorithm: Any = None

    @property
    def sequence_arrays(self) -> tuple[Array | None, ...]:
        return (self.query_lengths, self.key_lengths, self.q_offsets)

    @property
    def batch(self) -> tuple[int, ...]:
        tensors = (array.shape[:-3] for array in (self.query, self.key, self.value))
        return _broadcast(*tensors, *(array.shape for array in self.sequence_arrays if array))

    @property
    def queries(self) -> int:
        return self.query.shape[-3]

    @property
    def keys(self) -> int:
        return self.key.shape[-3]

    @property
    def heads(self) -> int:
        return self.query.shape[-2]

    @property
    def kv_heads(self) -> int:
        return self.key.shape[-2]

    @property
    def head_size(self) -> int:
        return self.query.shape[-1]

    @property
    def value_size(self) -> int:
        return self.value.shape[-1]

    @property
    def out(self) -> Array:
        return Array((*self.batch, self.queries, self.heads, self.value_size), self.query.dtype, self.query.itemsize)

    @property
    def residual(self) -> Array:
        return Array((*self.batch, self.queries, self.heads), "float32", 4)

    @property
    def is_empty(self) -> bool:
        return self.residual.size == 0 or self.keys == 0

    def __str__(self) -> str:
        sizes = f"B={math.prod(self.batch)} T={self.queries} S={self.keys} N={self.heads} K={self.kv_heads}"
        head = f"H={self.head_size}" + (f"/{self.value_size}" if self.value_size != self.head_size else "")
        lengths = "lengths" if self.query_lengths or self.key_lengths else ""
        return ", ".join(filter(None, [f"{sizes} {head} {self.query.dtype}", "causal" * self.is_causal, lengths]))


@dataclass(frozen=True)
class AttentionBackwardProblem:
    """The gradients of `forward`, for those of query, key and value that are `wanted`, in that order.

    The operands are the forward ones, then `output`, `residual`, `d_output` and, if there is one, `d_residual`. Every
    gradient has the whole batch: summing over the axes along which its operand was broadcast is left to the caller.
    """

    forward: AttentionProblem
    output: Array
    residual: Array
    d_output: Array
    d_residual: Array | None = None
    wanted: tuple[bool, bool, bool] = (True, True, True)

    @property
    def batch(self) -> tuple[int, ...]:
        outputs = (array.shape[:-3] for array in (self.output, self.d_output))
        residuals = (array.shape[:-2] for array in (self.residual, self.d_residual) if array)
        return _broadcast(self.forward.batch, *outputs, *residuals)

    @property
    def gradients(self) -> tuple[Array, ...]:
        """Those of all three operands, wanted or not."""
        operands = (self.forward.query, self.forward.key, self.forward.value)
        return tuple(replace(operand, shape=(*self.batch, *operand.shape[-3:])) for operand in operands)

    @property
    def is_empty(self) -> bool:
        return self.forward.is_empty or 0 in self.batch

    def __str__(self) -> str:
        names = (name for name, wanted in zip(("dQ", "dK", "dV"), self.wanted, strict=True) if wanted)
        return f"{self.forward}, for {' '.join(names)}"
