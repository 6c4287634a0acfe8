"""Many classifiers as one trainable unit: their losses, and an AdamW with each one's own schedules.

K heads, B samples, N tokens, D width, C classes. The heads are stacked like a network's blocks, and run one
after another, each forward and backward at once. So a device holds only one head's activations.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jssl import optim, schedules, sharding, trees
from jssl.models.attentive import AttentiveClassifier
from jssl.tasks.probe.config import HeadConfig
from jssl.trees import Tree

UNIT = "probe"
_BETAS, _EPS = (0.9, 0.999), 1e-8


class Outcome(NamedTuple):
    correct_K: jax.Array  # Counts.
    diverged_K: jax.Array


def initial_params(classifier: AttentiveClassifier, key: jax.Array, count: int, width: int) -> Tree:
    heads = jax.vmap(lambda head: classifier.initial_params(jax.random.fold_in(key, head), width))(jnp.arange(count))
    return {"heads": {trees.STACK: heads}}


def _logits(classifier: AttentiveClassifier, head: Tree, tokens_BND: jax.Array) -> jax.Array:
    logits: Any = classifier.apply({"params": sharding.gather(head)}, tokens_BND)
    return logits


def probabilities(classifier: AttentiveClassifier, params: Tree, tokens_BND: jax.Array) -> jax.Array:
    """[K, B, C]."""
    return jax.lax.map(lambda head: jax.nn.softmax(_logits(classifier, head, tokens_BND)), params["heads"][trees.STACK])


def _count_correct(scores_BC: jax.Array, labels_B: jax.Array) -> jax.Array:
    """A label of -1 is never met, and neither is any label by scores that are not finite."""
    return ((scores_BC.argmax(-1) == labels_B) & jnp.isfinite(scores_BC).all(-1)).sum()


def loss(
    classifier: AttentiveClassifier, params: Tree, tokens_BND: jax.Array, labels_B: jax.Array, weights_B: jax.Array
) -> tuple[jax.Array, Outcome]:
    """The heads' mean loss, through which each head gets the gradient of its own. Padding has the label -1.

    A head that has diverged gets no gradient and is left out of the mean, so that the others go on.
    """

    def own_loss(head: Tree) -> tuple[jax.Array, jax.Array]:
        logits = _logits(classifier, head, tokens_BND)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels_B.clip(0))
        return (losses * weights_B).mean(), _count_correct(logits, labels_B)

    def train(head: Tree) -> tuple[jax.Array, jax.Array, jax.Array, Tree]:
        (value, correct), grads = jax.value_and_grad(own_loss, has_aux=True)(head)
        sound = jnp.stack([jnp.isfinite(x).all() for x in (value, *jax.tree.leaves(grads))]).all()
        return sound, jnp.where(sound, value, 0), correct, jax.tree.map(lambda grad: jnp.where(sound, grad, 0), grads)

    sound_K, losses_K, correct_K, grads = jax.lax.map(train, jax.lax.stop_gradient(params["heads"][trees.STACK]))
    total = _with_gradient(losses_K.sum() / sound_K.sum(), params, {"heads": {trees.STACK: grads}})
    return total, Outcome(correct_K, ~sound_K)


@jax.custom_vjp
def _with_gradient(value: jax.Array, params: Tree, grads: Tree) -> jax.Array:
    return value


_with_gradient.defvjp(
    lambda value, _params, grads: (value, grads),
    lambda grads, scale: (None, jax.tree.map(lambda grad: (grad * scale).astype(grad.dtype), grads), None),
)


def rates(
    heads: Sequence[HeadConfig], epoch_steps: int, total_steps: int, step: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each head's learning rate and weight decay. Updates count from 1, so `start_lr` itself is never used, and the
    last update has the final values."""

    def of_head(head: HeadConfig) -> tuple[jax.Array, jax.Array]:
        update, warmup, decays = step + 1, math.floor(head.warmup * epoch_steps), head.completed()
        length = max(total_steps - warmup, 1) + 1
        lr = schedules.WarmupCosine(head.start_lr, head.lr, head.final_lr, warmup, length, is_v1=False)(update)
        first, last = decays["weight_decay"], decays["final_weight_decay"]
        decay = schedules.WarmupCosine(first, first, last, 0, total_steps + 1, is_v1=False)(update)
        return jnp.where(update < warmup, lr, jnp.maximum(lr, head.final_lr)), decay

    lr_K, decay_K = jnp.array(list(map(of_head, heads))).T
    return lr_K, decay_K


def optimizer(params: Tree, heads: Sequence[HeadConfig], epoch_steps: int, total_steps: int) -> optim.Optimizer:
    """AdamW without clipping, which decays every parameter. The log's `lr` and `wd` are the largest of any head."""
    at = functools.partial(rates, heads, epoch_steps, total_steps)

    def descend(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[optim.Flat, Any]:
        changes, rates_K = {}, at(extra["step"])
        for path, direction in updates.items():
            lr, decay = (rate.reshape(-1, *[1] * (direction.ndim - 1)) for rate in rates_K)
            changes[path] = -lr * (direction + decay * params[path])
        return changes, state

    def scheduled(step: jax.Array) -> optim.Flat:
        lr_K, decay_K = at(step)
        return {"lr": lr_K.max(), "wd": decay_K.max()}

    tx = optax.named_chain(
        ("adam", _scale_by_adam()), ("rates", optax.GradientTransformationExtraArgs(optax.init_empty_state, descend))
    )
    return optim.Optimizer(tx, scheduled, optim.uniform_layers(params, max(head.lr for head in heads), decays=True))


def _scale_by_adam() -> optax.GradientTransformation:
    """Optax's own takes 1 - beta**count in float32, which makes the first updates wrong in their fifth digit."""
    adam = optax.scale_by_adam(*_BETAS)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[optim.Flat, Any]:
        _, state = adam.update(updates, state)
        first, second = (-jnp.expm1(state.count * math.log(beta)) for beta in _BETAS)
        return jax.tree.map(lambda mu, nu: mu / first / (jnp.sqrt(nu / second) + _EPS), state.mu, state.nu), state

    return optax.GradientTransformation(adam.init, update)
