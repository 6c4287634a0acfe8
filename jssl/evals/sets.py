"""The images of a data set that a score uses, with their labels or masks. N images, C classes."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from jssl import data
from jssl.data.dense import MaskedDataset
from jssl.data.groups import groups_of
from jssl.data.identity import part_fingerprint
from jssl.data.labels import LabelSets
from jssl.errors import require

logger = logging.getLogger(__name__)

# Each kind of draw has random numbers of its own. Stored runs depend on these values.
TUNING_DRAW = 1
FEW_SHOT_DRAW = 2
VALIDATION_DRAW = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Subset:
    key: str  # The setting that names the images, for messages.
    dataset: data.Dataset
    indices: np.ndarray  # The images in use, in increasing order.

    @property
    def strata(self) -> np.ndarray:
        """Gives a number for each of `indices`. A draw takes the same fraction of the images with each number."""
        return np.zeros(len(self.indices), np.int32)

    @property
    def groups(self) -> np.ndarray:
        """Gives a number for each of `indices`: of its patient, slide, scene, video or copies, or else of itself."""
        return groups_of(self.dataset).numbers[self.indices]

    @property
    def group_noun(self) -> str:
        """Names the groups, in the plural. It is "images" if nothing but copies belong together."""
        return groups_of(self.dataset).noun

    @property
    def fingerprint(self) -> str:
        """Covers the data set, and which of its images are in use. Runs with the first rules stored only the former."""
        if self.dataset.has_old_splits or len(self.indices) == len(self.dataset):
            return self.dataset.fingerprint
        return part_fingerprint(self.dataset.fingerprint, self.indices)

    def only(self, indices: np.ndarray) -> Self:
        return dataclasses.replace(self, indices=indices)

    def without(self, indices: np.ndarray) -> Self:
        return self.only(np.setdiff1d(self.indices, indices))

    def at_most(self, max_images: int | None) -> Self:
        return self.only(fixed_sample(self.indices, max_images))


@dataclasses.dataclass(frozen=True, eq=False)
class Masked(Subset):
    """Images with masks or depths."""

    dataset: MaskedDataset

    @classmethod
    def of(cls, dataset: MaskedDataset, key: str) -> "Masked":
        return cls(key, dataset, np.arange(len(dataset)))

    def renumbered(self) -> "Masked":
        """Gives the same images as a data set that holds no others."""
        return self.of(self.dataset.take(self.indices), self.key)


@dataclasses.dataclass(frozen=True, eq=False)
class Labelled(Subset):
    """Images with one class each, or with several.

    With one, a class that the classifier lacks has a negative label of its own: its images count, and are never right.
    With several, `labels` has each image's rarest class, by which draws are stratified.
    """

    classes: Sequence[str]
    labels: np.ndarray  # Of all images of the data set, as positions in `classes`.
    several: LabelSets | None = None  # All labels, if an image may have several.

    @classmethod
    def of(cls, dataset: data.Dataset, key: str) -> "Labelled":
        """Takes the images that have exactly one label."""
        if dataset.has_several_labels:
            reason = f"{key} has several labels an image, but this task, or data.multi_label=False, takes one"
            require(dataset.labels is not None, f"{reason}. Give it one column of classes.")
            require(
                dataset.config.multi_label is False or dataset.config.has_old_reading,
                f"{key} has images with several labels, but they are to be scored with one. data.multi_label=False "
                "leaves those out. To make a|b one class, write a_b.",
            )
            logger.warning("%s, so such images count as unlabelled. To make a|b one class, write a_b.", reason)
        require(dataset.labels is not None, _no_labels(key))
        assert dataset.labels is not None
        return cls(key, dataset, _labelled_indices(dataset, dataset.labels, key), dataset.classes, dataset.labels)

    @classmethod
    def of_several(cls, dataset: data.Dataset, key: str, label_sets: LabelSets) -> "Labelled":
        """Takes the images that have been labelled, if only as showing no class."""
        require(label_sets.classes, _no_labels(key))
        indices = _labelled_indices(dataset, label_sets.codes, key)
        rarest = label_sets.rarest()
        if n_blank := np.count_nonzero(rarest[indices] < 0):
            message = "%s: %d images show no class, and are negatives for all. To leave one out, give it the label NA."
            logger.info(message, key, n_blank)
        return cls(key, dataset, indices, label_sets.classes, rarest, label_sets)

    @classmethod
    def as_found(cls, dataset: data.Dataset, key: str, multi_label: bool | None) -> "Labelled":
        """Takes several labels an image if `multi_label` says so or, where that is None, if the set has them."""
        takes_several = dataset.has_several_labels if multi_label is None else multi_label
        if takes_several:
            return cls.of_several(dataset, key, dataset.label_sets())
        if multi_label is None and (joined := next((name for name in dataset.classes if "|" in name), None)):
            message = "%s: labels such as %a are taken for one class each. Set data.multi_label to True or False."
            logger.warning(message, key, joined)
        return cls.of(dataset, key)

    @property
    def strata(self) -> np.ndarray:
        return self.labels[self.indices]

    def label_alike(self, dataset: data.Dataset, key: str) -> "Labelled":
        """Gives another set, labelled as this one is and with its classes."""
        if self.several is None:
            return self.of(dataset, key).matched(self.classes, self.key)
        label_sets = dataset.label_sets().split_like(self.classes)
        return self.of_several(dataset, key, label_sets).matched(self.classes, self.key)

    def matched(self, classes: Sequence[str], owner: str) -> "Labelled":
        """Numbers the labels by the `classes` of another set, which messages call `owner`. Classes match by name."""
        position = {name: number for number, name in enumerate(classes)}
        unknown = [name for name in self.classes if name not in position]
        require(
            len(unknown) < len(self.classes),
            f"{owner} and {self.key} share no class name: the first has such as {list(classes[:3])}, the second such "
            f"as {unknown[:3]}. Name the classes alike in both.",
        )
        if unknown:
            result = "They are left out of the mean" if self.several else "Their images count as wrong"
            logger.warning(
                "%s: %d classes, such as %a, are not in %s. %s.", self.key, len(unknown), unknown[0], owner, result
            )
        # The last entry serves the label -1, of images without one.
        table = np.array([*(position.get(name, -2 - i) for i, name in enumerate(self.classes)), -1], np.int32)
        several = self.several and self.several.among(classes)
        return dataclasses.replace(self, classes=classes, labels=table[self.labels], several=several)

    def truth(self, indices: np.ndarray) -> np.ndarray:
        """Gives [N] labels or, with several an image, [N, C] booleans."""
        return self.several.multi_hot(indices) if self.several else self.labels[indices]

    def check_classes_shown(self) -> None:
        """Names the classes of a validation set that have no positive, since their average precision is undefined."""
        if not self.several:
            return
        absent = np.setdiff1d(np.arange(len(self.classes)), self.several.positions(self.indices))
        require(len(absent) < len(self.classes), f"No image of {self.key} shows a class. Name a larger set.")
        if len(absent):
            message = "%s: no image shows %d of the classes, such as %a. They are left out of the mean."
            logger.info(message, self.key, len(absent), self.classes[absent[0]])

    def tries(self, size: float | None, count: int, seed: int) -> list[np.ndarray]:
        """Draws the training images of each few-shot try: `size` of each class or, below 1, that fraction of it.

        A `size` of None gives one try, with all images.
        """
        if size is None:
            return [self.indices]

        def how_many(members: int) -> int:
            return int(size) if size >= 1 else max(int(round(size * members, 6)), 1)  # 0.29 * 100 is just under 29.

        images = self.indices
        classes = self.strata
        if self.several and size >= 1:  # An image is drawn for each of its classes, and showing none is a class too.
            positions = self.several.positions(images)
            rows, columns = np.nonzero(positions < len(self.classes))
            images = np.append(images[rows], images[classes < 0])
            classes = np.append(positions[rows, columns], classes[classes < 0])
        draws = (stratified_draw(images, classes, how_many, seed, FEW_SHOT_DRAW, number) for number in range(count))
        return list(map(np.unique, draws))


def has_labels(dataset: data.Dataset) -> bool:
    return dataset.labels is not None or dataset.has_several_labels


def fixed_sample(indices: np.ndarray, most: int | None) -> np.ndarray:
    """Draws the same indices in every run, and gives them in order."""
    return np.sort(np.random.default_rng(0).permutation(indices)[:most]) if most else indices


def stratified_draw(indices: np.ndarray, strata: np.ndarray, how_many: Callable[[int], int], *seeds: int) -> np.ndarray:
    """Draws from each stratum as many as its size calls for. `strata` has a number for each of `indices`."""
    shuffled = np.random.default_rng(seeds).permutation(len(indices))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    groups = np.split(indices[by_stratum], np.flatnonzero(np.diff(strata[by_stratum])) + 1)
    return np.sort(np.concatenate([members[: how_many(len(members))] for members in groups]))


def _labelled_indices(dataset: data.Dataset, labels: np.ndarray, key: str) -> np.ndarray:
    indices = np.flatnonzero(labels >= 0)
    if n_unlabelled := len(dataset) - len(indices):
        first = dataset.name(int(labels.argmin()))
        logger.warning("%s: left out %d without a label, such as %a.", key, n_unlabelled, first)
    return indices


def _no_labels(key: str) -> str:
    return (
        f"{key} has no labels. Put the files in one folder for each class, or list them as `path label`. If a list "
        "has more columns, name the right one with data.label_column."
    )
