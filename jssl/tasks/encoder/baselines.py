"""The k-NN scores that an encoder must beat to have been worth training: that of raw pixels, and a teacher's."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping

import jax

from jssl.evals import knn
from jssl.evals.features import Predictor
from jssl.report.verdict import METRIC
from jssl.task import Evaluation, Evaluator, Metrics, Task, TrainState, metric_prefix
from jssl.tasks.encoder.config import EncoderConfig
from jssl.tasks.encoder.images import Images
from jssl.weights import ModelSpec

logger = logging.getLogger(__name__)

_LARGEST_SIDE = 32
_MOST_VALUES = 2**29  # Of all images together: 2 GiB.

Baseline = Callable[[knn.LabelledSets, Evaluation], float]
Known = dict[tuple[str, str], float]  # Scores by set and baseline. They outlive a task, which may be built twice.


def score(
    predictor: Predictor, spec: ModelSpec, config: EncoderConfig, sets: knn.LabelledSets, run: Evaluation
) -> float:
    scores = knn.evaluate(predictor, sets, spec, config.evaluation, config.data.workers, run)
    return float(scores[sets.metric_prefix + METRIC])


def pixels(spec: ModelSpec, config: EncoderConfig, sets: knn.LabelledSets, run: Evaluation) -> float:
    """The encoder's own normalised input, shrunk if it is large."""

    def flat(_weights: object, raw_BHWC: jax.Array) -> jax.Array:
        return spec.pixels.normalize(raw_BHWC).reshape(len(raw_BHWC), -1)

    room = _MOST_VALUES // ((len(sets.train.indices) + len(sets.val.indices)) * spec.pixels.channels)
    side = max(min(spec.crop_size, _LARGEST_SIDE, math.isqrt(room)), 1)
    return score(Predictor(flat, lambda state: {}, "float32"), at_size(spec, side), config, sets, run)


def at_size(spec: ModelSpec, side: int) -> ModelSpec:
    """With a test transform that shows the same part of an image at another size."""
    return dataclasses.replace(spec, crop_size=side, resize_size=round(side * spec.resize_size / spec.crop_size))


def added(
    task: Task,
    specs: Mapping[str, ModelSpec],
    images: Images,
    config: EncoderConfig,
    known: Known,
    teacher: Baseline | None = None,
) -> Task:
    """The task, with `knn_top1_pixels` and any `knn_top1_teacher` in each row of k-NN scores."""
    baselines: dict[str, Baseline] = {"pixels": functools.partial(pixels, next(iter(specs.values())), config)}
    baselines |= {"teacher": teacher} if teacher else {}

    def of_sets(name: str, run: Evaluation) -> Metrics:
        sets = images.knn_sets[name]
        for kind, baseline in baselines.items():
            if (name, kind) not in known:
                logger.info("Scoring the %s on %s, as a baseline.", kind, sets.val.key)
                known[name, kind] = baseline(sets, run)
        return {f"{sets.metric_prefix}{METRIC}_{kind}": known[name, kind] for kind in baselines}

    def evaluate(prefix: str, name: str, run: Evaluation) -> Metrics:
        scores = task.evaluators[prefix + name](run)
        return scores | {prefix + key: value for key, value in of_sets(name, run).items()}

    def prepare(run: Evaluation) -> TrainState:
        run = run._replace(state=task.hooks.prepare(run))
        # Now, so that they are not timed as a part of every evaluation.
        for name in images.knn_sets if config.train.hours and config.evaluation.period else ():
            of_sets(name, run)
        return run.state

    evaluators: dict[str, Evaluator] = {
        prefix + name: functools.partial(evaluate, prefix, name)
        for prefix in (metric_prefix(unit, specs) for unit in specs)
        for name in images.knn_sets
    }
    hooks = dataclasses.replace(task.hooks, prepare=prepare)
    return dataclasses.replace(task, evaluators={**task.evaluators, **evaluators}, hooks=hooks)
