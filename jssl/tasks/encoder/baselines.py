"""The k-NN scores that an encoder must beat to have been worth training: that of raw pixels, and a teacher's."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from jssl.evals import knn
from jssl.evals.features import Predictor
from jssl.evals.knn_sets import LabelledSets
from jssl.evals.paired import PerImage
from jssl.task import Evaluation
from jssl.tasks.encoder.config import EncoderConfig
from jssl.weights import ModelSpec

_LARGEST_SIDE = 32
_MOST_VALUES = 2**29  # Of all images together: 2 GiB.


class Score(NamedTuple):
    value: float
    results: PerImage


Baseline = Callable[[LabelledSets, Evaluation], Score]
Known = dict[tuple[str, str], Score]  # Scores by set and baseline. They outlive a task, which may be built twice.


def score(predictor: Predictor, spec: ModelSpec, config: EncoderConfig, sets: LabelledSets, run: Evaluation) -> Score:
    scores, results = knn.evaluate_each(predictor, sets, spec, config.evaluation, config.data.workers, run)
    return Score(scores[sets.metric_prefix + sets.metric], results)


def pixels(spec: ModelSpec, config: EncoderConfig, sets: LabelledSets, run: Evaluation) -> Score:
    """The encoder's own normalised input, shrunk if it is large."""

    def flat(_weights: object, raw_BHWC: jax.Array) -> jax.Array:
        return spec.pixels.normalize(raw_BHWC).reshape(len(raw_BHWC), -1)

    room = _MOST_VALUES // ((len(sets.train.indices) + len(sets.val.indices)) * spec.pixels.channels)
    side = max(min(spec.crop_size, _LARGEST_SIDE, math.isqrt(room)), 1)
    return score(Predictor(flat, lambda state: {}, "float32"), at_size(spec, side), config, sets, run)


def at_size(spec: ModelSpec, side: int) -> ModelSpec:
    """With a test transform that shows the same part of an image at another size."""
    return dataclasses.replace(spec, crop_size=side, resize_size=round(side * spec.resize_size / spec.crop_size))
