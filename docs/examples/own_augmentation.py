"""Two more augmentations, one in NumPy and one in JAX. The work folder's batch.png shows what they do.

jssl train --config=own_augmentation.py
"""

import jax
import numpy as np
from ml_collections import ConfigDict

import jssl


def cutout(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """In the data workers, on one crop's raw `[H, W, C]` pixels: half of the crops lose a square."""
    if rng.random() < 0.5:
        side = len(crop) // 4
        top, left = rng.integers(len(crop) - side + 1, size=2)
        crop[top : top + side, left : left + side] = 0
    return crop


def noise(crop: jax.Array, key: jax.Array) -> jax.Array:
    """Inside the step, on one normalised float32 crop: noise of up to 0.3 standard deviations."""
    level_key, noise_key = jax.random.split(key)
    return crop + jax.random.uniform(level_key, maxval=0.3) * jax.random.normal(noise_key, crop.shape)


def get_config() -> ConfigDict:
    config = jssl.base_config("quickstart")
    config.crops.host_augmentation = f"{__file__}:cutout"
    config.crops.device_augmentation = f"{__file__}:noise"
    return config
