"""SIGReg (Balestriero and LeCun, "LeJEPA", 2025), as FINO uses it: the Epps-Pulley statistic without its factor N.

N rows, E width, M directions, K knots.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jssl.losses.koleo import unit


class Sigreg:
    """Compares the characteristic function of the rows' projections with that of a standard normal."""

    def __init__(self, range_max: float, n_knots: int) -> None:
        # Every term is even in t, and 0 at t = 0, so each positive knot stands for two.
        knots, step = np.linspace(-range_max, range_max, n_knots, retstep=True)
        self.t_K = knots[(n_knots + 1) // 2 :].astype(np.float32)
        self.normal_K = np.exp(-np.square(self.t_K) / 2)
        self.weight_K = (step * np.where(self.t_K == self.t_K[-1], 1, 2) * self.normal_K).astype(np.float32)

    def means(self, z_NE: jax.Array, draws_EM: jax.Array) -> jax.Array:
        """[2, M, K]: the mean cosines and sines along the directions of these normal draws."""
        u_NM = jnp.matmul(z_NE.astype(jnp.float32), unit(draws_EM.T, 1e-12).T, precision="highest")
        angles_NMK = u_NM[..., None] * self.t_K[None, None]
        return jnp.stack([jnp.cos(angles_NMK).mean(0), jnp.sin(angles_NMK).mean(0)])

    def loss(self, means_2MK: jax.Array) -> jax.Array:
        cos_MK, sin_MK = means_2MK
        return ((jnp.square(cos_MK - self.normal_K[None]) + jnp.square(sin_MK)) * self.weight_K[None]).sum(1).mean()
