"""Counts right answers, over features that are split over all devices.

B blocks of R rows, D width, C classes.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jssl import sharding
from jssl.evals.sets import UNKNOWN
from jssl.predict import gather

TOP = (1, 5)
ROWS = P(sharding.AXES)
_BLOCK = {"cpu": 512, "gpu": 16_384}  # Rows that fit a core's cache, and enough to fill a GPU.


class Rows(NamedTuple):
    """Labelled features. The blocks are split over the devices."""

    x_BRD: jax.Array
    labels_BR: jax.Array
    used_BR: jax.Array  # False for padding.


def shard_rows(mesh: Mesh, x_ND: np.ndarray, labels_N: np.ndarray) -> Rows:
    """Puts each process's rows on its own devices."""
    used = np.ones(len(x_ND), bool)
    return Rows(*(shard_array(mesh, array) for array in (x_ND, labels_N.astype(np.int32), used)))


def shard_array(mesh: Mesh, array: np.ndarray) -> jax.Array:
    devices = mesh.local_devices
    share = max(math.ceil(gather(np.array([len(array)], np.int32)).max() / len(devices)), 1)
    blocks = math.ceil(share / _BLOCK.get(devices[0].platform, _BLOCK["gpu"]))
    size, rest = math.ceil(share / blocks), array.shape[1:]

    def part(number: int) -> np.ndarray:
        own = array[number * share : (number + 1) * share]
        return np.pad(own, [(0, blocks * size - len(own))] + [(0, 0)] * len(rest)).reshape(blocks, size, *rest)

    parts = [jax.device_put(part(number), device).block_until_ready() for number, device in enumerate(devices)]
    return jax.make_array_from_single_device_arrays((mesh.size * blocks, size, *rest), sharding.by_device(mesh), parts)


def hits(scores_RC: Any, labels_R: Any) -> Any:
    """[R, len(TOP)]: whether the label is among the best classes. A tie goes to the first class. For NumPy or JAX."""
    xp = scores_RC.__array_namespace__()
    own = xp.take_along_axis(scores_RC, xp.maximum(labels_R, 0)[:, None], 1)
    earlier = xp.arange(scores_RC.shape[1]) < labels_R[:, None]
    rank = ((scores_RC > own) | ((scores_RC == own) & earlier)).sum(1, keepdims=True)
    return (rank < xp.asarray(TOP)) & (labels_R[:, None] != UNKNOWN) & xp.isfinite(own)


@functools.partial(jax.jit, static_argnums=0)
def _count(mesh: Mesh, rows: Rows, weight_DC: jax.Array, bias_C: jax.Array) -> tuple[jax.Array, jax.Array]:
    def on_device(rows: Rows, weight_DC: jax.Array, bias_C: jax.Array) -> tuple[jax.Array, jax.Array]:
        layers = weight_DC.reshape(-1, *weight_DC.shape[-2:]), bias_C.reshape(-1, bias_C.shape[-1])

        def in_block(block: Rows) -> jax.Array:
            x_RD = block.x_BRD[:, -weight_DC.shape[-2] :].astype(weight_DC.dtype)

            def of_classifier(layer: tuple[jax.Array, jax.Array]) -> jax.Array:
                right = hits(jnp.matmul(x_RD, layer[0], precision="highest") + layer[1], block.labels_BR)
                return (right & block.used_BR[:, None]).sum(0)

            return jax.lax.map(of_classifier, layers)

        return jax.lax.psum((jax.lax.map(in_block, rows).sum(0), rows.used_BR.sum()), sharding.AXES)

    run = jax.shard_map(on_device, mesh=mesh, in_specs=(ROWS, P(), P()), out_specs=P(), check_vma=False)
    return run(rows, weight_DC, bias_C)


def linear_accuracy(mesh: Mesh, rows: Rows, weight_DC: jax.Array, bias_C: jax.Array) -> np.ndarray:
    """[..., len(TOP)] percentages, for weights with any leading axes. Narrower ones take the features' last columns."""
    right, total = jax.device_get(_count(mesh, rows, weight_DC, bias_C))
    return 100 * right.astype(np.int64).reshape(*bias_C.shape[:-1], -1) / int(total)
