"""Scores every head on the validation set, on all devices, counting each sample once.

K heads, B samples on a device, V views, S segments, F frames, C classes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jssl import data
from jssl.evals import frozen
from jssl.evals.features import Predictor, require_readable
from jssl.evals.sets import Labelled
from jssl.models.attentive import AttentiveClassifier
from jssl.predict import gather
from jssl.task import Evaluation
from jssl.tasks.probe import sweep
from jssl.tasks.probe.config import ProbeConfig
from jssl.tasks.probe.encoders import Tokens
from jssl.tasks.probe.reading import Clips
from jssl.trees import Tree


class Counts(NamedTuple):
    correct_K: np.ndarray
    scored: int
    unreadable: int


def predictor(pixels: data.PixelInfo, tokens: Tokens, classifier: AttentiveClassifier) -> Predictor:
    """Gives [B, K] classes, by the mean of the views' probabilities. A head that has diverged gives NaN."""

    def classify(weights: Tree, clips_BVSFHWC: jax.Array, frames_BSF: jax.Array) -> jax.Array:
        params, encoder = weights

        def of_view(clips_BSFHWC: jax.Array) -> jax.Array:
            return sweep.probabilities(classifier, params, tokens(encoder, pixels.normalize(clips_BSFHWC), frames_BSF))

        mean_KBC = jax.lax.map(of_view, clips_BVSFHWC.swapaxes(0, 1)).mean(0)
        return jnp.where(jnp.isfinite(mean_KBC).all(-1), mean_KBC.argmax(-1), jnp.nan).T

    return Predictor(classify, lambda state: (state.params[sweep.UNIT], frozen.params_of(state)), tokens.compute.dtype)


def count(heads: Predictor, clips: Clips, val: Labelled, config: ProbeConfig, run: Evaluation) -> Counts:
    batches = heads.over(run, clips, val.indices, batch_size=config.evaluation.batch_size, workers=config.data.workers)
    with jax.default_matmul_precision(config.compute_precision.for_jax):
        right_NK = gather(np.concatenate([batch.outputs == val.labels[batch.indices, None] for batch in batches]))
    require_readable(val, len(right_NK), config.data.max_unreadable)
    return Counts(right_NK.sum(0), len(right_NK), len(val.indices) - len(right_NK))
