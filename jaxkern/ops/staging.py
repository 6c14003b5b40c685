"""Runs the array work of a public function, once its arguments have been checked."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def staged(
    result_specs: Callable[..., Any],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates a function whose positional arguments are arrays, and whose keyword arguments are static.

    An eager call becomes one dispatch, and a traced one is inlined. Explicit mesh axes are automatic inside, so no rule
    or reference has to type a sharding. `result_specs` takes the same arguments and says how the results are sharded.
    """

    def decorate(body: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(body)
        def run(*arrays: Any, **settings: Any) -> Any:
            meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
            mesh = next((mesh for mesh in (jax.sharding.get_abstract_mesh(), *meshes) if mesh.explicit_axes), None)
            if mesh is None:
                return body(*arrays, **settings)
            shardings = jax.tree.map(functools.partial(NamedSharding, mesh), result_specs(*arrays, **settings))
            if mesh.manual_axes:  # What `auto_axes` saves for a gradient loses its type in `shard_map`, so replicate.
                whole = jax.sharding.reshard(arrays, NamedSharding(mesh, PartitionSpec()))
                return jax.sharding.reshard(body(*whole, **settings), shardings)
            return jax.sharding.auto_axes(
                functools.partial(body, **settings), axes=mesh.explicit_axes, out_sharding=shardings
            )(*arrays)

        static = [name for name, it in inspect.signature(body).parameters.items() if it.kind is it.KEYWORD_ONLY]
        return jax.jit(run, static_argnames=static, inline=True)

    return decorate


def mesh_axes(array: jax.Array) -> Sequence[Any]:
    """For each axis of the array, the explicit mesh axes that it is split over, or `None`."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def first_uses(axes: Iterable[Any]) -> PartitionSpec:
    """A mesh axis can split only one axis of an array. Later axes that name it again are left whole."""
    kept, taken = [], set[Any]()
    for entry in axes:
        names = set(jax.tree.leaves(entry))
        kept.append(entry if taken.isdisjoint(names) else None)
        taken |= names
    return PartitionSpec(*kept)
