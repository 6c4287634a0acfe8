"""Holds the student's CLS tokens near those of the Gram teacher, as NVIDIA's TAO does when it adapts DINOv3. The terms
use only what `api` gives any user's term."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jssl.api import LossTerm, StudentPass
from jssl.losses.koleo import unit
from jssl.task import Metrics
from jssl.tasks.dino.gram_config import GramConfig

Measure = Callable[[jax.Array, jax.Array], jax.Array]


def cls_anchors(config: GramConfig) -> dict[str, LossTerm]:
    wanted = {
        "cls_distance": (_distance, config.cls_distance_weight),
        "cls_direction": (_direction, config.cls_direction_weight),
    }
    return {name: _term(name, *own) for name, own in wanted.items() if config.use_loss and own[1]}


def _distance(student: jax.Array, anchor: jax.Array) -> jax.Array:
    return jnp.square(student.astype(jnp.float32) - anchor.astype(jnp.float32)).mean()


def _direction(student: jax.Array, anchor: jax.Array) -> jax.Array:
    return 1 - (unit(student, 1e-8) * unit(anchor, 1e-8)).sum(-1).mean()


def _term(name: str, measure: Measure, weight: float) -> LossTerm:
    def loss(student: StudentPass) -> tuple[jax.Array, Metrics]:
        assert student.anchor
        value = measure(student.global_features.cls, student.anchor.cls)
        return value, {f"{name}_loss": value}

    return LossTerm(loss=loss, weight=weight, needs_anchor=True, _all_patches=False)
