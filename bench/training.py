"""Forward and backward passes together. Each contender returns its output and every gradient, so none is dead code."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern
from bench.attention import FORWARD, Attention, Peer, exact_attention
from bench.case import Arrays, Case, sampled_rows
from bench.gemm import Gemm

REFERENCE_BLOCK = 512  # The queries whose scores the reference holds at once.


def step(forward: Callable[..., Any], *inputs: jax.Array) -> tuple[jax.Array, ...]:
    """The output, then the gradient of each operand. The last input is the output's cotangent."""
    output, pull_back = jax.vjp(forward, *inputs[:-1])
    return output, *pull_back(inputs[-1])


def map_queries(attend: Callable[[jax.Array, jax.Array], jax.Array], query: jax.Array) -> jax.Array:
    """`attend(position, heads)` for each row of a `[T, N, H]` query, a block at a time in both passes."""
    one_row = jax.checkpoint(lambda row: attend(*row))  # Or the backward pass would keep the weights of all blocks.
    rows = jnp.arange(len(query)), query
    output: jax.Array = jax.lax.map(one_row, rows, batch_size=min(REFERENCE_BLOCK, len(query)))
    return output


@dataclass(frozen=True)
class AttentionStep:
    """The output is checked in every head, and the gradients in the last key head's group of the last sequence."""

    forward: Attention

    def __post_init__(self) -> None:
        if self.forward.padded:
            raise ValueError("the reference for gradients takes no lengths")

    def case(self, peer: Peer | None = "cuDNN") -> Case:
        forward = self.forward.case(peer)
        return Case(
            name=self.name,
            flops=3.5 * forward.flops,
            make_inputs=self.make_inputs,
            sample=lambda result, *_: self.checked(_sampled(result[0], axis=1), *self.last_group(*result)),
            reference=self.reference,
            jax_contenders={name: functools.partial(step, f) for name, f in forward.jax_contenders.items()},
        )

    def deterministic_case(self) -> Case:
        case = self.case()
        default = case.jax_contenders["jaxkern"]

        def deterministic(*inputs: jax.Array) -> Arrays:
            with jaxkern.options(deterministic=True):
                return default(*inputs)

        return replace(case, jax_contenders={"deterministic": deterministic, "default": default})

    @property
    def name(self) -> str:
        return self.forward.name

    def make_inputs(self, key: jax.Array) -> tuple[jax.Array, ...]:
        operands_key, cotangent_key = jax.random.split(key)
        cotangent = jax.random.normal(cotangent_key, self.forward.output_shape).astype(self.forward.dtype)
        return *self.forward.make_inputs(operands_key), cotangent

    def reference(self, *inputs: jax.Array) -> Arrays:
        group = step(self._attend_in_blocks, *(x.astype(jnp.float32) for x in self.last_group(*inputs)))
        return self.checked(self.forward.reference(*inputs[:3]), *group)

    def last_group(self, *arrays: jax.Array) -> list[jax.Array]:
        """Of the last sequence, the heads that go with the last key head."""
        return [x[-1, :, -(x.shape[2] // self.forward.kv_heads) :] for x in arrays]

    def _attend_in_blocks(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        def attend(position: jax.Array, heads: jax.Array) -> jax.Array:
            return exact_attention(heads[None, None], key[None], value[None], self.forward.sees(position))[0, 0]

        return map_queries(attend, query)

    def checked(self, output_rows: jax.Array, *group: jax.Array) -> Arrays:
        """Rows of dQ and dK are differences that can cancel: the first causal query's dQ is exactly zero.

        Rounding errs in proportion to the terms, not to what is left of them. On unit normal inputs, those terms are as
        large as the same token's output (for dQ) or dV (for dK), which do not cancel. So each pair counts as one row.
        """
        output, d_query, d_key, d_value = map(_sampled, group)
        return output_rows, d_value, jnp.concatenate([d_query, output], -1), jnp.concatenate([d_key, d_value], -1)


@dataclass(frozen=True)
class DenseStep:
    """`gelu(x @ w + bias)` for `x` of `[m, k]` and `w` of `[k, n]`. Its gradients are two more products as large."""

    m: int
    n: int
    k: int

    def case(self) -> Case:
        return Case(
            name=self.name,
            flops=3 * self.forward.case().flops,
            make_inputs=self.make_inputs,
            sample=lambda result, *_: self.checked(*result),
            reference=self.reference,
            jax_contenders={name: functools.partial(step, f) for name, f in self.forward.case().jax_contenders.items()},
        )

    @property
    def name(self) -> str:
        return f"{self.m} x {self.n} x {self.k}"

    @property
    def forward(self) -> Gemm:
        return Gemm(self.m, self.n, self.k, "NN", epilogue="bias + gelu")

    def make_inputs(self, key: jax.Array) -> tuple[jax.Array, ...]:
        operands_key, cotangent_key = jax.random.split(key)
        cotangent = jax.random.normal(cotangent_key, (self.m, self.n)).astype(self.forward.dtype)
        return *self.forward.make_inputs(operands_key), cotangent

    def reference(self, *inputs: jax.Array) -> Arrays:
        with jax.default_matmul_precision("highest"):
            return self.checked(*step(self.forward.xla, *(x.astype(jnp.float32) for x in inputs)))

    def checked(self, output: jax.Array, d_x: jax.Array, d_w: jax.Array, d_bias: jax.Array) -> Arrays:
        return *map(_sampled, (output, d_x, d_w)), d_bias


def _sampled(x: jax.Array, axis: int = 0) -> jax.Array:
    return jnp.take(x, sampled_rows(x.shape[axis]), axis)


ATTENTION = tuple(map(AttentionStep, FORWARD))

DENSE = (DenseStep(8192, 4096, 1024), DenseStep(8192, 1024, 4096), DenseStep(16384, 3072, 768))
