"""The labelled sets on which a training run is scored by k-NN."""

import logging
from typing import NamedTuple

import numpy as np

from jssl import data
from jssl.config.run import EvaluationConfig, EvaluationSet
from jssl.errors import require
from jssl.evals import accuracy, sets, splits
from jssl.evals.sets import Labelled, fixed_sample

logger = logging.getLogger(__name__)

MOST_UNASKED = 10_000  # The images of `data.path` that a score takes if nobody has asked for one.


class LabelledSets(NamedTuple):
    metric_prefix: str
    train: Labelled
    val: Labelled

    @property
    def metric(self) -> str:
        return f"knn_{accuracy.MAP if self.train.several else accuracy.TOP1}"


def open_sets(
    config: EvaluationConfig,
    data_config: data.DataConfig,
    training: data.Dataset,
    seed: int = 0,
    wants_verdict: bool = False,
) -> dict[str, LabelledSets]:
    """The run's k-NN evaluators by name: `knn`, and those of `evaluation.sets`.

    If no labelled images are named, a run that `wants_verdict` takes the labels of its own images, if it has any.
    """
    multi_label = data_config.multi_label

    def opened(path: str, key: str, like: data.Dataset) -> tuple[data.Dataset, str]:
        return (
            (data.open_dataset(data_config, path, key=key, like=like.pixels), key) if path else (training, "data.path")
        )

    def open_pair(paths: EvaluationConfig | EvaluationSet, section: str) -> tuple[Labelled, Labelled]:
        train_key, val_key = f"{section}.train_path", f"{section}.val_path"
        require(paths.train_path or paths.val_path, f"{section} names no images. Set {val_key}.")
        if paths.val_path and (paths.train_path or sets.has_labels(training)):
            train = opened(paths.train_path, train_key, training)
            return sets.pair(train, opened(paths.val_path, val_key, train[0]), multi_label)
        path, key = (paths.val_path, val_key) if paths.val_path else (paths.train_path, train_key)
        return Labelled.as_found(*opened(path, key, training), multi_label).split(seed)

    def checked(prefix: str, train: Labelled, val: Labelled) -> LabelledSets:
        train, val = train.at_most(config.max_images), val.at_most(config.max_images)
        sets.note_absent_classes(val)
        splits.warn_of_overlap(train, val)
        return LabelledSets(prefix, train, val)

    require("knn" not in config.sets, "The name knn is that of evaluation.val_path. Rename evaluation.sets.knn.")
    found = {}
    if config.val_path or config.train_path:
        found["knn"] = checked("", *open_pair(config, "evaluation"))
    elif wants_verdict and config.period and (own := _of_own_images(training, multi_label, config.max_images, seed)):
        found["knn"] = checked("", *own)
    return found | {
        name: checked(f"{name}/", *open_pair(x, f"evaluation.sets.{name}")) for name, x in config.sets.items()
    }


def _of_own_images(
    training: data.Dataset, multi_label: bool | None, max_images: int | None, seed: int
) -> tuple[Labelled, Labelled] | None:
    """None unless its labels look like classes: they were not named for a score, and may be anything."""
    if training.labels is None and (multi_label is False or not training.has_several_labels):
        return None
    images = Labelled.as_found(training, "data.path", multi_label).at_most(max(MOST_UNASKED, 2 * (max_images or 0)))
    labels = images.labels[images.indices]
    sizes = np.bincount(labels[labels >= 0])
    if np.count_nonzero(sizes > 1) < 2 or 2 * np.count_nonzero(sizes) > len(labels):
        logger.info("data.path has too few classes, or too few images of each, to score the run on.")
        return None
    if column := _learned_label(images):
        logger.info(
            "The run learns from the column %a, so its labels cannot judge it. Set evaluation.val_path.", column
        )
        return None
    logger.info(
        "data.path has labels, so the run is scored on up to %s of its images, which it also trains on without their "
        "labels. evaluation.val_path names others, and evaluation.period=0 turns scoring off.",
        f"{len(images.indices):,}",
    )
    return images.split(seed)


def _learned_label(images: Labelled) -> str | None:
    """A column that a guide or a term of the loss reads, and that the labels come from too."""
    some = fixed_sample(images.indices[images.labels[images.indices] >= 0], 100)
    for name, column in images.dataset.carried.items():
        if name in images.classes or all(images.classes[images.labels[i]] in column[i] for i in some):
            return name
    return None
