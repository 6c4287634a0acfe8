"""A loss term with a head of its own: the student's CLS token must tell how bright its crop is, against the batch.

jssl train --config=own_loss.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

import jssl


def brightness(backbone: jssl.Backbone, hidden: int = 64) -> jssl.LossTerm:
    head = nn.Sequential([nn.Dense(hidden), nn.gelu, nn.Dense(1)])

    def init(key: jax.Array) -> dict:
        return head.init(key, jnp.zeros((1, backbone.width)))["params"]

    def targets(teacher: jssl.TeacherPass) -> jax.Array:
        return teacher.crops["global_crops"].mean((2, 3, 4))  # [groups, crops]

    def statistics(batch: jssl.WholeBatch) -> jax.Array:
        return batch.mean(batch.targets).mean()  # Over all devices and micro-batches.

    def loss(student: jssl.StudentPass) -> tuple[jax.Array, dict]:
        guess = head.apply({"params": student.params}, student.global_features.cls)[..., 0]
        error = guess.astype(jnp.float32) - (student.targets - student.state)
        return jnp.square(error).mean(), {"centre": student.state}

    def update(centre: jax.Array, batch_mean: jax.Array) -> jax.Array:
        return 0.9 * centre + 0.1 * batch_mean

    return jssl.LossTerm(loss=loss, init=init, targets=targets, statistics=statistics, state=0.0, update=update)


def get_config() -> ConfigDict:
    config = jssl.base_config("quickstart")
    config.losses.brightness = {"function": f"{__file__}:brightness", "weight": 0.5, "options": {"hidden": 32}}
    return config
