"""Resizes a grid of features as PyTorch does. `jax.image.resize` has another bicubic kernel and another border."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

Method = Literal["bicubic", "bilinear"]


def _kernel(x: np.ndarray, method: Method, a: float) -> np.ndarray:
    x = np.abs(x)
    if method == "bilinear":
        return np.maximum(1 - x, 0)
    return np.select([x <= 1, x < 2], [(a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4)])


def _matrix(n_in: int, n_out: int, method: Method, antialias: bool, offset: float) -> np.ndarray:
    ratio = n_in / (n_out + offset)
    centres = (np.arange(n_out)[:, None] + 0.5) * ratio - 0.5
    if antialias:  # Taps outside the grid are dropped.
        weights = _kernel((np.arange(n_in) - centres) / max(ratio, 1), method, -0.5)
        return weights / weights.sum(1, keepdims=True)
    taps = np.arange(-2, n_in + 2)  # Taps outside the grid read its border.
    return _kernel(taps - centres, method, -0.75) @ np.eye(n_in)[taps.clip(0, n_in - 1)]


def resize_grid(
    x_HWD: jax.Array, size: tuple[int, int], method: Method, antialias: bool, offset: float = 0.0
) -> jax.Array:
    """Resizes the two axes before the last; any axes may lead. Samples are spaced as if `size` were `offset` larger."""
    if x_HWD.shape[-3:-1] == size:
        return x_HWD
    rows, columns = (
        jnp.asarray(_matrix(n_in, n_out, method, antialias, offset), jnp.float32)
        for n_in, n_out in zip(x_HWD.shape[-3:-1], size, strict=True)
    )
    return jnp.einsum("yh,...hwd,xw->...yxd", rows, x_HWD, columns).astype(x_HWD.dtype)
