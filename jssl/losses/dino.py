"""Averages cross-entropies into the DINO and iBOT terms. R images, C crops, P patches, M masked patches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def global_term(losses_R22: jax.Array, ignore_diagonal: bool) -> jax.Array:
    """The mean over images and pairs of (student's global view, teacher's view)."""
    pairs = 1 - np.eye(2) * ignore_diagonal
    return (losses_R22.mean(0) * pairs).sum() / pairs.sum()


class MaskedPatches(NamedTuple):
    """The masked patches of one group, in row-major order."""

    index_M: jax.Array  # Into the group's C·P patches.
    weight_M: jax.Array  # The iBOT term is the weighted sum: every crop counts equally, masked or not. 0 for padding.


def masked_patches(masks_CP: jax.Array, count: int) -> MaskedPatches:
    weights = (masks_CP / jnp.maximum(masks_CP.sum(1, keepdims=True), 1) / len(masks_CP)).reshape(-1)
    # A stable sort puts the masked patches first, and pads with distinct unmasked ones.
    index = jnp.argsort(~masks_CP.reshape(-1), stable=True)[:count]
    return MaskedPatches(index, weights[index])
