"""Forward attention: jaxkern's CUDA kernels against cuDNN."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import jaxkern
from bench.case import Case, sampled_rows


@dataclass(frozen=True)
class Attention:
    """Self-attention. When `padded`, the live lengths are drawn once, uniformly from 1 to `length`."""

    batch: int
    length: int
    heads: int
    kv_heads: int
    head_size: int
    causal: bool = False
    padded: bool = False
    dtype: str = "bfloat16"
    model: str = ""

    def case(self) -> Case:
        pairs = int(np.square(self._live_lengths(), dtype=np.int64).sum())
        return Case(
            name=self.name,
            flops=4 * self.heads * self.head_size * pairs // (2 if self.causal else 1),
            make_inputs=self.make_inputs,
            sample=lambda result, *_: self._blank_padding(result[:, sampled_rows(self.length)]),
            reference=self.reference,
            jax_contenders={
                "jaxkern": functools.partial(self.attend, jaxkern.attention, "cuda"),
                "cuDNN": functools.partial(self.attend, jax.nn.dot_product_attention, "cudnn"),
            },
        )

    @property
    def name(self) -> str:
        shape = f"B={self.batch} T={self.length} N={self.heads} K={self.kv_heads} H={self.head_size}"
        details = [self.causal and "causal", self.padded and "padded", self.dtype != "bfloat16" and self.dtype]
        name = ", ".join([shape, *(detail for detail in details if detail)])
        return f"{name} ({self.model})" if self.model else name

    def make_inputs(self, key: jax.Array) -> tuple[jax.Array, ...]:
        """Query, key and value; when padded, the lengths too, so that no contender has them as constants."""
        shapes = [(self.batch, self.length, n, self.head_size) for n in (self.heads, self.kv_heads, self.kv_heads)]
        keys = jax.random.split(key, len(shapes))
        qkv = tuple(jax.random.normal(key, shape).astype(self.dtype) for key, shape in zip(keys, shapes, strict=True))
        return (*qkv, jnp.asarray(self._live_lengths())) if self.padded else qkv

    def attend(self, function: Callable[..., jax.Array], implementation: str | None, *inputs: jax.Array) -> jax.Array:
        lengths = inputs[3] if self.padded else None
        return function(
            *inputs[:3],
            is_causal=self.causal,
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
            implementation=implementation,
        )

    def reference(self, *inputs: jax.Array) -> jax.Array:
        query, key, value = (x.astype(jnp.float32) for x in inputs[:3])
        key, value = (jnp.repeat(x, self.heads // self.kv_heads, axis=2) for x in (key, value))
        rows, columns = sampled_rows(self.length), jnp.arange(self.length)
        visible = columns[None, None, None, :] < self._live_lengths()[:, None, None, None]
        if self.causal:
            visible &= columns[None, None, None, :] <= rows[None, None, :, None]
        scores = jnp.einsum("btnh,bsnh->bnts", query[:, rows], key, precision="highest") * self.head_size**-0.5
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        return self._blank_padding(jnp.einsum("bnts,bsnh->btnh", weights, value, precision="highest"))

    def _live_lengths(self) -> NDArray[np.int32]:
        shortest = 1 if self.padded else self.length
        return np.random.default_rng(0).integers(shortest, self.length, self.batch, dtype=np.int32, endpoint=True)

    def _blank_padding(self, rows: jax.Array) -> jax.Array:
        """Contenders differ in what they leave in the rows past a sequence's end."""
        live = sampled_rows(self.length)[None, :] < self._live_lengths()[:, None]
        return jnp.where(live[:, :, None, None], rows, 0)


FORWARD = (
    Attention(16, 1024, 32, 32, 64, causal=True),
    Attention(4, 4096, 32, 32, 64),
    Attention(16, 1024, 16, 16, 128, causal=True),
    Attention(4, 4096, 16, 16, 128),
    Attention(4, 4096, 32, 8, 128, causal=True),
    Attention(1, 16384, 16, 16, 128, causal=True),
    Attention(4, 4096, 8, 8, 256, causal=True),
)

MODELS = (
    Attention(128, 256, 12, 12, 32, padded=True, model="MiniLM"),
    Attention(64, 512, 12, 12, 64, padded=True, model="BERT"),
    Attention(128, 197, 12, 12, 64, model="ViT-B/16"),
    Attention(8, 1500, 20, 20, 64, dtype="float16", model="Whisper large encoder"),
    Attention(8, 1024, 12, 12, 64, causal=True, model="GPT-2"),
    Attention(2, 4096, 32, 32, 96, causal=True, model="Phi-3 mini"),
    Attention(8, 2048, 28, 4, 128, causal=True, padded=True, model="Qwen2 7B"),
    Attention(2, 2048, 8, 1, 256, causal=True, model="Gemma 2B"),
)
