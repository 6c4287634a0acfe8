"""Many classifiers as one trainable unit: their losses, and an AdamW with each one's own schedules.

K heads, B samples, N tokens, D width, C classes. The heads are stacked like a network's blocks, and run one
after another, each forward and backward at once. So a device holds only one head's activations.

The unit also has a `tally`: each head's correct answers in this epoch, then the number of samples. It travels as a
gradient, which gets it summed over devices and micro-batches, and saved with the weights.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jssl import sharding, trees
from jssl.models.attentive import AttentiveClassifier
from jssl.optim import Flat, OptimConfig, Rates
from jssl.task import Metrics
from jssl.tasks.legacy import Optimizer
from jssl.tasks.probe.config import HeadConfig
from jssl.trees import Tree

UNIT, TALLY = "probe", "tally"
_BETAS, _EPS = (0.9, 0.999), 1e-8


def initial_params(classifier: AttentiveClassifier, key: jax.Array, count: int, width: int) -> Tree:
    heads = jax.vmap(lambda head: classifier.initial_params(jax.random.fold_in(key, head), width))(jnp.arange(count))
    return {"heads": {trees.STACK: heads}, TALLY: jnp.zeros(count + 1)}


def _logits(classifier: AttentiveClassifier, head: Tree, tokens_BND: jax.Array) -> jax.Array:
    logits: Any = classifier.apply({"params": sharding.whole(head)}, tokens_BND)
    return logits


def probabilities(classifier: AttentiveClassifier, params: Tree, tokens_BND: jax.Array) -> jax.Array:
    """[K, B, C]."""
    return jax.lax.map(lambda head: jax.nn.softmax(_logits(classifier, head, tokens_BND)), params["heads"][trees.STACK])


def count_correct(scores_BC: jax.Array, labels_B: jax.Array) -> jax.Array:
    """A label of -1 is never met, and neither is any label by scores that are not finite."""
    return ((scores_BC.argmax(-1) == labels_B) & jnp.isfinite(scores_BC).all(-1)).sum()


def training_accuracy(tally: Any) -> Any:
    """Each head's, in percent."""
    return 100 * tally[:-1] / tally[-1].clip(1)


def loss(
    classifier: AttentiveClassifier,
    params: Tree,
    tokens_BND: jax.Array,
    labels_B: jax.Array,
    weights_B: jax.Array,
    micro_batches: int,
) -> tuple[jax.Array, Metrics]:
    """The heads' mean loss, through which each head gets the gradient of its own. Padding has the label -1.

    A head that has diverged gets no gradient and is left out of the mean, so that the others go on.
    """

    def own_loss(head: Tree) -> tuple[jax.Array, jax.Array]:
        logits = _logits(classifier, head, tokens_BND)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels_B.clip(0))
        return (losses * weights_B).mean(), count_correct(logits, labels_B)

    def train(head: Tree) -> tuple[jax.Array, jax.Array, jax.Array, Tree]:
        (value, correct), grads = jax.value_and_grad(own_loss, has_aux=True)(head)
        sound = jnp.stack([jnp.isfinite(x).all() for x in (value, *jax.tree.leaves(grads))]).all()
        return sound, jnp.where(sound, value, 0), correct, jax.tree.map(lambda grad: jnp.where(sound, grad, 0), grads)

    given = jax.lax.stop_gradient(params)
    sound_K, losses_K, correct_K, grads = jax.lax.map(train, given["heads"][trees.STACK])
    tally = jnp.append(correct_K, (labels_B >= 0).sum()).astype(jnp.float32) * micro_batches  # The step averages.
    so_far = training_accuracy(given[TALLY])
    metrics = {"train_top1": so_far.max(), "train_top1_mean": so_far.mean(), "train_top1_min": so_far.min()}
    total = _with_gradient(losses_K.sum() / sound_K.sum(), params, {"heads": {trees.STACK: grads}, TALLY: tally})
    return total, metrics | {"diverged_heads": (~sound_K).sum()}


@jax.custom_vjp
def _with_gradient(value: jax.Array, params: Tree, grads: Tree) -> jax.Array:
    return value


_with_gradient.defvjp(
    lambda value, _params, grads: (value, grads),
    lambda grads, scale: (None, jax.tree.map(lambda grad: (grad * scale).astype(grad.dtype), grads), None),
)


class SweepOptimizer(Optimizer):
    """AdamW without clipping, which decays every parameter. The log's `lr` and `wd` are the largest of any head."""

    def __init__(self, params: Tree, heads: Sequence[HeadConfig], epoch_steps: int, total_steps: int) -> None:
        self._heads = {key: np.array([head.completed()[key] for head in heads]) for key in heads[0].completed()}
        self._epoch_steps, self._total, self._adam = epoch_steps, total_steps, optax.scale_by_adam(*_BETAS)
        rates = Rates(
            lambda step: self.lr(step).max(),
            lambda step: self.weight_decay(step).max(),
            max(head.lr for head in heads),
            1.0,
            total_steps,
        )
        super().__init__(params, OptimConfig(clip_grad=None), rates, lambda path: (1.0, float(path != TALLY)), {})
        self.tx = optax.GradientTransformationExtraArgs(lambda x: {"adam": self._adam.init(_heads(x))}, self._update)

    def lr(self, step: jax.Array) -> jax.Array:
        """[K]. Updates count from 1, so `start_lr` itself is never used, and the last update has `final_lr`."""
        start, peak, final = (self._heads[key] for key in ("start_lr", "lr", "final_lr"))
        update, warmup = step + 1, np.floor(self._heads["warmup"] * self._epoch_steps)
        rising = start + (peak - start) * update / np.maximum(warmup, 1)
        falling = _cosine(peak, final, (update - warmup) / np.maximum(self._total - warmup, 1))
        return jnp.where(update < warmup, rising, jnp.maximum(falling, final))

    def weight_decay(self, step: jax.Array) -> jax.Array:
        return _cosine(self._heads["weight_decay"], self._heads["final_weight_decay"], (step + 1) / self._total)

    def norms(self, grads: Flat) -> dict[str, jax.Array]:
        return super().norms(_heads(grads))

    def _update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Flat, Any]:
        moments: Any = self._adam.update(_heads(updates), state["adam"])[1]
        # Optax takes 1 - beta**count in float32, which would make the first updates wrong in their fifth digit.
        first, second = (-jnp.expm1(moments.count * math.log(beta)) for beta in _BETAS)
        step, changes = extra["step"], {}
        rates = self.lr(step), self.weight_decay(step)
        for path, mean in moments.mu.items():
            direction = mean / first / (jnp.sqrt(moments.nu[path] / second) + _EPS)
            lr, decay = (rate.reshape(-1, *[1] * (direction.ndim - 1)) for rate in rates)
            changes[path] = -lr * (direction + decay * params[path])
        changes[TALLY] = jnp.rint(updates[TALLY]) - jnp.where(step % self._epoch_steps == 0, params[TALLY], 0)
        return changes, {"adam": moments}


def _heads(flat: Any) -> Flat:
    return {path: value for path, value in flat.items() if path != TALLY}


def _cosine(first: np.ndarray, last: np.ndarray, progress: jax.Array) -> jax.Array:
    return (1 + jnp.cos(jnp.pi * progress)) / 2 * (first - last) + last
