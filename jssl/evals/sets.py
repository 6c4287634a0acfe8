"""Labelled sets, and the parts of them that are held out or kept for few-shot learning."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import numpy as np

from jssl import data
from jssl.errors import require

logger = logging.getLogger(__name__)

UNKNOWN = -1  # The label of an image whose class the classifier lacks. It counts, and is never right.
_HOLD_OUT, _FEW_SHOT = 1, 2  # Keep the random numbers of the two apart.


@dataclasses.dataclass(frozen=True, eq=False)
class Labelled:
    key: str  # The setting that names it.
    dataset: data.Dataset
    indices: np.ndarray  # The images in use, in order.
    classes: Sequence[str]
    labels: np.ndarray  # Of all images, as positions in `classes`.

    @classmethod
    def of(cls, dataset: data.Dataset, key: str, max_images: int | None = None) -> "Labelled":
        """All images that have a label, or a fixed sample of them."""
        require(
            dataset.labels is not None,
            f"{key} has no labels. Put the files in one folder for each class, or list them as `path label`. If a "
            "list has more columns, name the right one with data.label_column.",
        )
        assert dataset.labels is not None
        indices = np.flatnonzero(dataset.labels >= 0)
        if unlabelled := len(dataset) - len(indices):
            first = dataset.name(int(dataset.labels.argmin()))
            logger.warning("%s: left out %d without a label, such as %a.", key, unlabelled, first)
        return cls(key, dataset, fixed_sample(indices, max_images), dataset.classes, dataset.labels)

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
            message = "%s: %d classes, such as %a, are not in %s. Their images count as wrong."
            logger.warning(message, self.key, len(unknown), unknown[0], owner)
        table = np.array([*(position.get(name, UNKNOWN) for name in self.classes), UNKNOWN], np.int32)
        return dataclasses.replace(self, classes=classes, labels=table[self.labels])

    def only(self, indices: np.ndarray) -> "Labelled":
        return dataclasses.replace(self, indices=indices)

    def hold_out(self, share: float, seed: int) -> tuple["Labelled", "Labelled"]:
        """The rest, and a share of each class: at least one image, unless the class has no other."""
        held = self._of_each_class(lambda count: max(int(share * count), 1) if count > 1 else 0, seed, _HOLD_OUT)
        return self.only(np.setdiff1d(self.indices, held)), self.only(held)

    def tries(self, size: float | None, count: int, seed: int) -> list[np.ndarray]:
        """The training images of each try: `size` of each class or, below 1, that share. None keeps all."""
        if size is None:
            return [self.indices]

        def kept(members: int) -> int:
            return int(size) if size >= 1 else max(int(round(size * members, 6)), 1)  # 0.29 * 100 is just under 29.

        return [self._of_each_class(kept, seed, _FEW_SHOT, number) for number in range(count)]

    def _of_each_class(self, how_many: Callable[[int], int], *seeds: int) -> np.ndarray:
        shuffled = np.random.default_rng(seeds).permutation(self.indices)
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        classes = np.split(by_class, np.flatnonzero(np.diff(self.labels[by_class])) + 1)
        return np.sort(np.concatenate([members[: how_many(len(members))] for members in classes]))


def fixed_sample(indices: np.ndarray, most: int | None) -> np.ndarray:
    """The same ones in every run, in order."""
    return np.sort(np.random.default_rng(0).permutation(indices)[:most]) if most else indices
