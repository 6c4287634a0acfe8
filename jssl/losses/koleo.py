"""KoLeo (Sablayrolles et al., "Spreading vectors for similarity search", 2019): pushes features apart."""

import jax
import jax.numpy as jnp


def unit(x: jax.Array, eps: float) -> jax.Array:
    """x / max(‖x‖, eps) in float32, with a finite gradient at 0."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), eps**2))


def koleo(x_BD: jax.Array, neighbours: int = 1) -> jax.Array:
    """Minus the mean log distance within one set. Gradients reach the neighbours too."""
    x = unit(x_BD, 1e-8)
    similarity = jnp.where(jnp.eye(len(x), dtype=bool), -1, jnp.matmul(x, x.T, precision="highest"))
    nearest_BN = jax.lax.top_k(jax.lax.stop_gradient(similarity), neighbours)[1]
    return -jnp.log(jnp.linalg.norm(x[:, None] - x[nearest_BN] + 1e-8, axis=-1) + 1e-8).mean()


def feature_spread(cls_GCD: jax.Array) -> jax.Array:
    """For each group, one minus the mean cosine between the first views of different images. 0 is a collapse."""
    x_GBD = unit(jnp.split(cls_GCD, 2, axis=1)[0], 1e-8)
    return jnp.square(x_GBD - x_GBD.mean(1, keepdims=True)).sum((1, 2)) / max(x_GBD.shape[1] - 1, 1)
