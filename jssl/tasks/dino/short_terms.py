"""Terms without prototypes or a moving teacher, which learn within a few thousand steps. They use only what `api`
gives any user's term.

G groups of B images, C = 2B global crops, P patches, D width, K values that describe a cell.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jssl.api import Backbone, LossTerm, StudentPass, TeacherPass, WholeBatch
from jssl.losses.koleo import unit
from jssl.task import Metrics
from jssl.tasks.dino import hog
from jssl.tasks.dino.config import DinoConfig
from jssl.tasks.dino.short_config import ContrastiveConfig
from jssl.trees import Tree

HOG_COMPONENTS = 256  # The most principal components of a crop's description that CLS predicts.
_HIDDEN, _PROJECTED = 512, 128


def short_terms(config: DinoConfig, backbone: Backbone, teacher_width: int | None) -> dict[str, LossTerm]:
    terms, distillation = {}, config.distillation
    for tokens, weight in ("cls", distillation.cls_loss_weight), ("patches", distillation.patch_loss_weight):
        if weight and teacher_width:
            terms[f"{tokens}_regression"] = _regression(tokens, backbone.width, teacher_width, weight)
    if config.hog.loss_weight:
        terms["hog"] = _hog(backbone, config.hog.loss_weight)
    if config.contrastive.loss_weight:
        terms["contrastive"] = _contrastive(backbone.width, config.contrastive)
    return terms


def _linear(key: jax.Array, inputs: int, outputs: int, gain: float = 0.1) -> Tree:
    return {"kernel": jax.random.normal(key, (inputs, outputs)) * gain / math.sqrt(inputs), "bias": jnp.zeros(outputs)}


def _project(params: Tree, x: jax.Array) -> jax.Array:
    y = (x @ params["kernel"].astype(x.dtype)).astype(jnp.float32)
    return y + _like(params["bias"], y)


def _like(row: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(row.astype(jnp.float32), x.shape)


@functools.cache  # Students whose terms have the same functions share their results.
def _teacher_tokens(tokens: str) -> Callable[[TeacherPass], jax.Array]:
    return lambda teacher: getattr(teacher.features, tokens)


def _moments(batch: WholeBatch) -> Tree:
    x_GND = batch.targets.astype(jnp.float32).reshape(len(batch.targets), -1, batch.targets.shape[-1])
    mean_D = batch.mean(x_GND.mean(1))
    return {"mean": mean_D, "variance": batch.mean(jnp.square(x_GND - _like(mean_D, x_GND)).mean(1))}


def _regression(tokens: str, width: int, teacher_width: int, weight: float) -> LossTerm:
    """The student's tokens predict the teacher's through a linear map. The targets are standardised over the batch, so
    the loss is the share of their variance that is left unexplained, whatever the teacher's scale and outliers."""

    def loss(student: StudentPass) -> tuple[jax.Array, Metrics]:
        predicted, found = _project(student.params, getattr(student.global_features, tokens)), student.statistics
        scale_D = jax.lax.rsqrt(found["variance"] + 1e-3 * found["variance"].mean() + 1e-12)
        value = jnp.square(predicted - (student.targets - _like(found["mean"], predicted)) * _like(scale_D, predicted))
        return value.mean(), {f"{tokens}_regression_loss": value.mean()}

    init = functools.partial(_linear, inputs=width, outputs=teacher_width)
    return LossTerm(loss=loss, weight=weight, init=init, targets=_teacher_tokens(tokens), statistics=_moments)


def _hog(backbone: Backbone, weight: float) -> LossTerm:
    """Each patch predicts its own gradient histogram and colour, and CLS those of the whole crop. The state, which
    `warm_start` fits to the data, standardises the first and partly whitens the second."""
    values = hog.DIRECTIONS + backbone.channels
    of_crop = hog.CELLS**2 * values
    components = min(of_crop, HOG_COMPONENTS)

    def init(key: jax.Array) -> Tree:
        keys = jax.random.split(key)
        return {"cls": _linear(keys[0], backbone.width, components), "patch": _linear(keys[1], backbone.width, values)}

    def loss(student: StudentPass) -> tuple[jax.Array, Metrics]:
        fine_NPK, coarse = hog.describe(jax.lax.collapse(student.crops["global_crops"], 0, 2), backbone.patch_size)
        state, features, errors = student.state, student.global_features, {}
        for name, tokens, described in ("cls", features.cls, coarse), ("patch", features.patches, fine_NPK):
            predicted = _project(student.params[name], tokens)
            target = _project(state[name], described.reshape(*tokens.shape[:-1], -1))
            errors[f"hog_{name}_loss"] = jnp.square(predicted - target).mean()
        return errors["hog_cls_loss"] + errors["hog_patch_loss"], errors

    def identity(inputs: int, outputs: int) -> Tree:
        return {"kernel": np.eye(inputs, outputs, dtype=np.float32), "bias": np.zeros(outputs, np.float32)}

    state = {"cls": identity(of_crop, components), "patch": identity(values, values)}
    return LossTerm(loss=loss, weight=weight, init=init, state=state)


def _contrastive(width: int, config: ContrastiveConfig) -> LossTerm:
    """Each global crop picks the other crop of its image from its group (Chen et al., "SimCLR", 2020, equation 1)."""

    def init(key: jax.Array) -> Tree:
        keys = jax.random.split(key)
        return {"fc1": _linear(keys[0], width, _HIDDEN, 1), "fc2": _linear(keys[1], _HIDDEN, _PROJECTED, 1)}

    def loss(student: StudentPass) -> tuple[jax.Array, Metrics]:
        cls_GCD = student.global_features.cls
        hidden = jax.nn.standardize(_project(student.params["fc1"], cls_GCD), axis=1)
        z_GCE = unit(_project(student.params["fc2"], jax.nn.relu(hidden).astype(cls_GCD.dtype)), 1e-6)
        crops = z_GCE.shape[1]
        logits_GCC = jnp.where(np.eye(crops, dtype=bool)[None], -jnp.inf, z_GCE @ z_GCE.mT / config.temperature)
        paired_GC = (z_GCE * jnp.roll(z_GCE, crops // 2, axis=1)).sum(-1) / config.temperature
        value = (jax.nn.logsumexp(logits_GCC, -1) - paired_GC).mean()
        return value, {"contrastive_loss": value}

    return LossTerm(loss=loss, weight=config.loss_weight, init=init)
