"""The primitives behind `attention`, and the rules that tie them together.

Differentiating the forward operation binds the tangent operation, which is linear. Forward mode runs that, in XLA.
Reverse mode only transposes it, and its transpose is the backward operation, which has kernels.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern.dispatch.attention import ATTENTION_BACKWARD_RULES, ATTENTION_RULES
from jaxkern.dispatch.rules import Rules
from jaxkern.ops import attention_reference
from jaxkern.ops.arguments import named_algorithm
from jaxkern.ops.arrays import sum_to
from jaxkern.ops.primitive import Keywords, Operation, Policy, Results, Tangents
from jaxkern.plan.problem import Array, AttentionBackwardProblem, AttentionProblem

_FORWARD_RANKS = {"query": 3, "key": 3, "value": 3, "query_lengths": 0, "key_lengths": 0, "q_offsets": 0}
_SAVED_RANKS = _FORWARD_RANKS | {"output": 3, "residual": 2}
_D_OPERANDS = {"d_query": 3, "d_key": 3, "d_value": 3}
_D_RESULTS = {"d_output": 3, "d_residual": 2}


def _forward_problem(*, precision: Any, **fields: Any) -> AttentionProblem:
    return AttentionProblem(**fields, algorithm=named_algorithm(precision))


def _tangent_problem(**keywords: Any) -> AttentionProblem:
    return _forward_problem(**_without(keywords, "output", "residual", *_D_OPERANDS))


def _backward_problem(
    *,
    output: Array,
    residual: Array,
    d_output: Array,
    d_residual: Array | None = None,
    wanted: tuple[bool, bool, bool],
    **keywords: Any,
) -> AttentionBackwardProblem:
    forward = _forward_problem(**keywords, return_residual=True)
    return AttentionBackwardProblem(forward, output, residual, d_output, d_residual, wanted)


def _without(keywords: Keywords, *names: str) -> Keywords:
    return {name: value for name, value in keywords.items() if name not in names}


ATTENTION = Operation(
    ATTENTION_RULES,
    _FORWARD_RANKS,
    attention_reference.forward,
    _forward_problem,
    fallback_cost="its memory grows with T x S",
)
_TANGENT = Operation(
    Rules[AttentionProblem]("attention_tangent"),
    _SAVED_RANKS | _D_OPERANDS,
    attention_reference.tangent,
    _tangent_problem,
    always_xla=True,
)
_BACKWARD = Operation(
    ATTENTION_BACKWARD_RULES, _SAVED_RANKS | _D_RESULTS, attention_reference.backward, _backward_problem
)


def _forward_jvp(policy: Policy, keywords: Keywords, tangents: Mapping[str, jax.Array]) -> tuple[Results, Tangents]:
    output, residual = ATTENTION(policy, **keywords | {"return_residual": True})
    d_operands = {f"d_{name}": tangent for name, tangent in tangents.items()}
    d_results = _TANGENT(policy, **keywords, output=output, residual=residual, **d_operands)
    return [output, residual][: len(d_results)], d_results


def _transpose_tangent(
    policy: Policy, keywords: Keywords, linear: Mapping[str, Any], cotangents: Tangents
) -> dict[str, jax.Array]:
    d_results = dict(zip(_D_RESULTS, cotangents, strict=False))
    if d_results["d_output"] is None:
        d_results["d_output"] = jnp.zeros_like(keywords["output"])
        linear = _without(dict(linear), "d_value")  # The residual does not depend on the values.
    if not linear:
        return {}
    wanted = tuple(name in linear for name in _D_OPERANDS)
    gradients = _BACKWARD(policy, **_without(keywords, "return_residual", *_D_OPERANDS), **d_results, wanted=wanted)
    return _summed(dict(zip(itertools.compress(_D_OPERANDS, wanted), gradients, strict=True)), linear)


def _transpose_backward(
    policy: Policy, keywords: Keywords, linear: Mapping[str, Any], cotangents: Tangents
) -> dict[str, jax.Array]:
    if not linear.keys() <= _D_RESULTS.keys():
        raise TypeError(f"the gradient of attention is not linear in {' and '.join(linear)}")
    d_operands = dict(zip(itertools.compress(_D_OPERANDS, keywords["wanted"]), cotangents, strict=True))
    saved = _without(keywords, "wanted", *_D_RESULTS)
    d_results = _TANGENT(policy, **saved, **d_operands, return_residual="d_residual" in linear)
    return _summed(dict(zip(_D_RESULTS, d_results, strict=False)), linear)


def _summed(cotangents: Mapping[str, jax.Array], linear: Mapping[str, Any]) -> dict[str, jax.Array]:
    return {name: sum_to(cotangents[name], aval.shape, aval.dtype) for name, aval in linear.items()}


def _prune_residual(keywords: Keywords, used: Sequence[bool]) -> tuple[Keywords, Sequence[bool]]:
    return {"return_residual": used[1]}, [True, used[1]]


def _prune_gradients(keywords: Keywords, used: Sequence[bool]) -> tuple[Keywords, Sequence[bool]]:
    remaining = iter(used)
    return {"wanted": tuple(wanted and next(remaining) for wanted in keywords["wanted"])}, used


ATTENTION.define_jvp(_forward_jvp)
ATTENTION.define_pruning(_prune_residual)
_TANGENT.define_transpose(_transpose_tangent)
_TANGENT.define_pruning(_prune_residual)
_BACKWARD.define_transpose(_transpose_backward)
_BACKWARD.define_pruning(_prune_gradients)
