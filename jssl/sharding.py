"""The (replica, fsdp) mesh, where each array lives on it, and how weights are gathered.

Matrices (leaves named `kernel`) are split over `fsdp` and repeated over `replica`; every other leaf is small and is
repeated everywhere. Batches are split over both axes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import struct
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jssl import trees
from jssl.trees import Tree

REPLICA, FSDP = AXES = ("replica", "fsdp")


def make_mesh(devices: Sequence[Any], fsdp: int) -> Mesh:
    return Mesh(np.array(devices).reshape(-1, fsdp), AXES, axis_types=(AxisType.Auto,) * 2)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P())


def by_device(mesh: Mesh, axis: int = 0) -> NamedSharding:
    """Splits `axis` over all devices."""
    return NamedSharding(mesh, P(*[None] * axis, AXES))


def local_positions(mesh: Mesh) -> list[int]:
    """The positions of this process's devices in the mesh's row-major order."""
    return [i for i, device in enumerate(mesh.devices.flat) if device.process_index == jax.process_index()]


def path_of(keys: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".")


def is_kernel(path: str) -> bool:
    return path.rpartition(".")[2] == "kernel"


def _spec(path: str, shape: tuple[int, ...], ways: int) -> P:
    if ways > 1 and is_kernel(path):
        # The first axis that divides, so that a gather needs no transpose. Never the axis of stacked blocks.
        for axis in range(trees.is_stacked(path), len(shape)):
            if shape[axis] % ways == 0:
                return P(*[None] * axis, FSDP)
    return P()


def specs(tree: Tree, mesh: Mesh) -> Tree:
    return jax.tree.map_with_path(lambda keys, leaf: _spec(path_of(keys), leaf.shape, mesh.shape[FSDP]), tree)


def with_shardings(tree: Tree, mesh: Mesh) -> Tree:
    """The shapes of `tree`, each carrying its place on the mesh."""
    return jax.tree.map(
        lambda leaf, spec: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec)),
        tree,
        specs(tree, mesh),
    )


def shardings_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def split_axis(spec: P, ndim: int) -> int | None:
    """The axis split over `fsdp`, counted from the end so that it also holds for one block of a stack."""
    return tuple(spec).index(FSDP) - ndim if FSDP in tuple(spec) else None


@struct.dataclass
class Shard:
    """One device's part of a matrix, inside `shard_map`. `gather` turns it into the matrix."""

    value: jax.Array
    axis: int | None = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False)
    reduce_dtype: Any = struct.field(pytree_node=False)
    # More axes that the backward pass of `gather` sums over, so that this overlaps with the earlier blocks' work.
    sum_over: tuple[str, ...] = struct.field(pytree_node=False, default=())


def is_shard(node: Any) -> bool:
    return isinstance(node, Shard)


def is_local(tree: Tree) -> bool:
    """Whether `gather` needs no collective, forward or backward."""
    return not any(is_shard(x) and (x.axis is not None or x.sum_over) for x in jax.tree.leaves(tree, is_leaf=is_shard))


def as_shards(tree: Tree, tree_specs: Tree, dtype: Any, reduce_dtype: Any) -> Tree:
    def wrap(keys: Sequence[Any], leaf: jax.Array, spec: P) -> Any:
        return Shard(leaf, split_axis(spec, leaf.ndim), dtype, reduce_dtype) if is_kernel(path_of(keys)) else leaf

    return jax.tree.map_with_path(wrap, tree, tree_specs)


def gather(tree: Tree) -> Tree:
    """Gathers every Shard in the compute dtype. Its gradient is summed over `fsdp` in the reduction dtype."""
    return jax.tree.map(
        lambda x: _gather(x.value, x.axis, x.dtype, x.reduce_dtype, x.sum_over) if is_shard(x) else x,
        tree,
        is_leaf=is_shard,
    )


def sum_before(activations: Tree, weights: Tree) -> tuple[Tree, Tree]:
    """Returns both unchanged. The backward pass does not go on past these activations until the gradients of these
    Shards are summed. Left to itself, the compiler puts off every sum between nodes until the pass has ended."""
    return (activations, weights) if is_local(weights) else _join_gradients(activations, weights)


@jax.custom_vjp
def _join_gradients(activations: Tree, weights: Tree) -> tuple[Tree, Tree]:
    return activations, weights


_join_gradients.defvjp(lambda *both: (both, None), lambda _, grads: jax.lax.optimization_barrier(grads))


def scatter_sum(gradient: jax.Array, axis: int | None, reduce_dtype: Any) -> jax.Array:
    """This device's float32 part of a gradient's sum over `fsdp`. A matrix that is not split is left unsummed."""
    if axis is not None:
        dimension = gradient.ndim + axis
        gradient = jax.lax.psum_scatter(gradient.astype(reduce_dtype), FSDP, scatter_dimension=dimension, tiled=True)
    return gradient.astype(np.float32)


def all_sum(gradient: jax.Array, axes: tuple[str, ...], reduce_dtype: Any) -> jax.Array:
    return jax.lax.psum(gradient.astype(reduce_dtype), axes).astype(np.float32) if axes else gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4))
def _gather(value: jax.Array, axis: int | None, dtype: Any, reduce_dtype: Any, sum_over: tuple[str, ...]) -> jax.Array:
    value = value.astype(dtype)
    return value if axis is None else jax.lax.all_gather(value, FSDP, axis=value.ndim + axis, tiled=True)


def _gather_backward(
    axis: int | None, _dtype: Any, reduce_dtype: Any, sum_over: tuple[str, ...], _saved: None, gradient: jax.Array
) -> tuple[jax.Array]:
    return (all_sum(scatter_sum(gradient, axis, reduce_dtype), sum_over, reduce_dtype),)


_gather.defvjp(lambda value, *static: (_gather(value, *static), None), _gather_backward)
