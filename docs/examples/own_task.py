"""Another method altogether: SimCLR (Chen et al., 2020, equation 1), with negatives from each image's group.

jssl train --config=own_task.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

import jssl


def simclr(backbone: jssl.Backbone, temperature: float = 0.2) -> jssl.Method:
    projector = nn.Sequential([nn.Dense(256), nn.gelu, nn.Dense(64)])

    def init(key: jax.Array) -> dict:
        return {"projector": projector.init(key, jnp.zeros((1, backbone.width)))["params"]}

    def loss(params: dict, average: dict, crops: dict, keys: jax.Array) -> tuple[jax.Array, dict]:
        cls = backbone(params["backbone"], crops["global_crops"], keys=keys).cls  # [groups, 2 · images, width]
        z = projector.apply({"params": params["projector"]}, cls).astype(jnp.float32)
        z /= jnp.linalg.norm(z, axis=-1, keepdims=True)
        groups, count, _ = z.shape
        logits = jnp.where(jnp.eye(count, dtype=bool), -1e9, z @ z.mT / temperature)
        other_view = jnp.broadcast_to((jnp.arange(count) + count // 2) % count, (groups, count))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, other_view)
        return losses.mean(), {"pairs_found": (logits.argmax(-1) == other_view).mean()}

    return jssl.Method(loss=loss, init=init)


def get_config() -> ConfigDict:
    config = jssl.base_config("custom")
    config.custom_task.function = f"{__file__}:simclr"
    config.data.path = "sample:fashion-mnist/train"
    config.student.update(embed_dim=96, depth=3, num_heads=3, patch_size=7, drop_path_rate=0.0)
    config.crops.update(global_crops_size=28, global_crops_scale=(0.5, 1.0), solarize_probability=(0, 0, 0))
    config.train.update(steps=1000, batch_size=64)
    config.optim.lr = 1e-3
    config.evaluation.update(period="20%", val_path="sample:fashion-mnist/test", resize_size=28)
    return config
