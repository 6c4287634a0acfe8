"""Labelled sets, and the parts of them that are held out or kept for few-shot learning. C classes."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from jssl import data
from jssl.data.label_sets import LabelSets
from jssl.errors import require
from jssl.evals import splits

logger = logging.getLogger(__name__)

_HOLD_OUT, _FEW_SHOT = 1, 2  # Keep the random numbers of the two apart.


@dataclasses.dataclass(frozen=True, eq=False)
class Labelled:
    """With one label an image, a class that the classifier lacks has a negative label of its own: its images count,
    and are never right. With several, `labels` has each image's rarest class, by which shares are drawn."""

    key: str  # The setting that names it.
    dataset: data.Dataset
    indices: np.ndarray  # The images in use, in order.
    classes: Sequence[str]
    labels: np.ndarray  # Of all images, as positions in `classes`.
    several: LabelSets | None = None  # All labels, if an image may have several.

    @classmethod
    def of(cls, dataset: data.Dataset, key: str, max_images: int | None = None) -> "Labelled":
        """All images that have one label, or a fixed sample of them."""
        if dataset.has_several_labels:
            reason = f"{key} has several labels an image, but this task, or data.multi_label=False, takes one"
            require(dataset.labels is not None, f"{reason}. Give it one column of classes.")
            logger.warning("%s, so such images count as unlabelled. To make a|b one class, write a_b.", reason)
        require(dataset.labels is not None, _no_labels(key))
        assert dataset.labels is not None
        indices = _labelled(dataset, dataset.labels, key)
        return cls(key, dataset, fixed_sample(indices, max_images), dataset.classes, dataset.labels)

    @classmethod
    def of_several(cls, dataset: data.Dataset, key: str, sets: LabelSets, max_images: int | None) -> "Labelled":
        """All images that have been labelled, if only as showing no class, or a fixed sample of them."""
        require(sets.classes, _no_labels(key))
        indices, rarest = _labelled(dataset, sets.codes, key), sets.rarest()
        if blank := np.count_nonzero(rarest[indices] < 0):
            message = "%s: %d images show no class, and are negatives for all. To leave one out, give it the label NA."
            logger.info(message, key, blank)
        return cls(key, dataset, fixed_sample(indices, max_images), sets.classes, rarest, sets)

    @classmethod
    def as_found(cls, dataset: data.Dataset, key: str, multi_label: bool | None) -> "Labelled":
        if dataset.has_several_labels if multi_label is None else multi_label:
            return cls.of_several(dataset, key, dataset.label_sets(bool(multi_label)), None)
        if multi_label is None and (joined := next((name for name in dataset.classes if "|" in name), None)):
            message = "%s: labels such as %a are taken for one class each. Set data.multi_label to True or False."
            logger.warning(message, key, joined)
        return cls.of(dataset, key)

    def scoring(self, dataset: data.Dataset, key: str, multi_label: bool | None) -> "Labelled":
        """Another set, labelled as this one is and with its classes."""
        if self.several is None:
            return self.of(dataset, key).matched(self.classes, self.key)
        sets = dataset.label_sets(bool(multi_label)).split_like(self.classes)
        return self.of_several(dataset, key, sets, None).matched(self.classes, self.key)

    def matched(self, classes: Sequence[str], owner: str) -> "Labelled":
        """With labels among the `classes` of another set, which messages call `owner`. Classes match by name."""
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
        table = np.array([*(position.get(name, -2 - i) for i, name in enumerate(self.classes)), -1], np.int32)
        several = self.several and self.several.among(classes)
        return dataclasses.replace(self, classes=classes, labels=table[self.labels], several=several)

    def truth(self, indices: np.ndarray) -> np.ndarray:
        """[N] labels or, with several an image, [N, C] marks."""
        return self.several.marks(indices) if self.several else self.labels[indices]

    def only(self, indices: np.ndarray) -> "Labelled":
        return dataclasses.replace(self, indices=indices)

    def at_most(self, max_images: int | None) -> "Labelled":
        return self.only(fixed_sample(self.indices, max_images))

    def split(self, seed: int) -> tuple["Labelled", "Labelled"]:
        """A training set and a validation set, where there is only this one."""
        listed = splits.as_listed(self.dataset, self.indices, self.key)
        rest, held = listed or splits.hold_out(self.dataset, self.indices, self.key, seed, self.labels[self.indices])
        return self.only(rest), dataclasses.replace(self, indices=held, key=f"{self.key} (held out)")

    def hold_out(self, share: float, seed: int) -> tuple["Labelled", "Labelled"]:
        """The rest, and a share of each class: at least one image, unless the class has no other."""
        held = splits.of_each(self.indices, self.labels[self.indices], splits.share_of(share), seed, _HOLD_OUT)
        return self.only(np.setdiff1d(self.indices, held)), self.only(held)

    def tries(self, size: float | None, count: int, seed: int) -> list[np.ndarray]:
        """The training images of each try: `size` of each class or, below 1, that share. None keeps all."""
        if size is None:
            return [self.indices]

        def kept(members: int) -> int:
            return int(size) if size >= 1 else max(int(round(size * members, 6)), 1)  # 0.29 * 100 is just under 29.

        images, classes = self.indices, self.labels[self.indices]
        if self.several and size >= 1:  # An image is drawn for each of its classes, and showing none is a class too.
            positions = self.several.positions(images)
            rows, columns = np.nonzero(positions < len(self.classes))
            images = np.append(images[rows], images[classes < 0])
            classes = np.append(positions[rows, columns], classes[classes < 0])
        return [np.unique(splits.of_each(images, classes, kept, seed, _FEW_SHOT, number)) for number in range(count)]


def has_labels(dataset: data.Dataset) -> bool:
    return dataset.labels is not None or dataset.has_several_labels


def pair(
    train: tuple[data.Dataset, str], val: tuple[data.Dataset, str], multi_label: bool | None
) -> tuple[Labelled, Labelled]:
    """Two sets with their keys. If either has several labels an image, both are taken so."""
    if multi_label is None and val[0].has_several_labels and not train[0].has_several_labels:
        first = Labelled.of_several(*train, train[0].label_sets().split_like(val[0].label_sets().classes), None)
    else:
        first = Labelled.as_found(*train, multi_label)
    return first, first.scoring(*val, multi_label)


def note_absent_classes(val: Labelled) -> None:
    """Average precision is not defined for a class without a positive."""
    if val.several:
        absent = np.setdiff1d(np.arange(len(val.classes)), val.several.positions(val.indices))
        require(len(absent) < len(val.classes), f"No image of {val.key} shows a class. Name a larger set.")
        if len(absent):
            message = "%s: no image shows %d of the classes, such as %a. They are left out of the mean."
            logger.info(message, val.key, len(absent), val.classes[absent[0]])


def fixed_sample(indices: np.ndarray, most: int | None) -> np.ndarray:
    """The same ones in every run, in order."""
    return np.sort(np.random.default_rng(0).permutation(indices)[:most]) if most else indices


def _labelled(dataset: data.Dataset, labels: np.ndarray, key: str) -> np.ndarray:
    indices = np.flatnonzero(labels >= 0)
    if unlabelled := len(dataset) - len(indices):
        first = dataset.name(int(labels.argmin()))
        logger.warning("%s: left out %d without a label, such as %a.", key, unlabelled, first)
    return indices


def _no_labels(key: str) -> str:
    return (
        f"{key} has no labels. Put the files in one folder for each class, or list them as `path label`. If a list "
        "has more columns, name the right one with data.label_column."
    )
