"""What a list says of its images beyond one label, for each image of a data set: other columns, and several labels.

A source may be a selection from the one that lists the files, or their windows. `listing` finds that one.
"""

import bisect
import functools
import hashlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jssl.data import label_sets as several
from jssl.data.label_sets import LabelSets, SingleLabels
from jssl.data.sources import tables
from jssl.data.sources.base import Source, find_column
from jssl.data.sources.layouts import Arranged
from jssl.data.windows import WindowSource
from jssl.errors import require

if TYPE_CHECKING:
    from jssl.data.dataset import Dataset


def listing(source: Source) -> Source:
    if isinstance(source, WindowSource):
        return listing(source.images)
    return listing(source.inner) if isinstance(source, Arranged) else source


def _rows(source: Source, images: Any) -> Any:
    """Where an image, or an array of them, stands in the `listing`."""
    if isinstance(source, WindowSource):
        files = np.searchsorted(source.starts, images, "right") - 1
        own = np.array([file.image for file in source.files])[files] if np.ndim(files) else source.files[files].image
        return _rows(source.images, own)
    if isinstance(source, Arranged):
        return _rows(source.inner, source.index.arrays["places"].reshape(len(source), -1)[images, 0])
    return images


class Column:
    """The text that each image has in a column: empty if its source lacks it. A pickled copy maps the same files."""

    def __init__(self, sources: Sequence[Source], names: Sequence[str | None]) -> None:
        """`names` has what each source's listing calls it."""
        self._sources = sources
        self._cells = [listing(x).column(name) if name else None for x, name in zip(sources, names, strict=True)]
        self._starts = [0, *itertools.accumulate(map(len, sources))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> str:
        which = self._which(index)
        if (cells := self._cells[which]) is None:
            return ""
        return cells[int(_rows(self._sources[which], index - self._starts[which]))]

    def __iter__(self) -> Iterator[str]:
        values, codes = self.distinct()
        return map(values.__getitem__, codes)

    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The texts that images have, and each image's position among them."""
        met: dict[str, int] = {}
        parts = []
        for source, cells in zip(self._sources, self._cells, strict=True):
            codes = np.fromiter((met.setdefault(x, len(met)) for x in ([""] if cells is None else cells)), np.int32)
            parts.append(codes.repeat(len(source)) if cells is None else codes[_rows(source, np.arange(len(source)))])
        used, positions = np.unique(np.concatenate(parts), return_inverse=True)  # A file may have no windows.
        return list(map(list(met).__getitem__, used)), positions.astype(np.int32)

    @functools.cached_property
    def digest(self) -> str:
        values, codes = self.distinct()
        return hashlib.sha256(ascii(values).encode() + codes.tobytes()).hexdigest()[:32]

    def _which(self, index: int) -> int:
        if not 0 <= index < len(self):
            raise IndexError(f"There is no image {index} among {len(self)}.")
        return bisect.bisect_right(self._starts, index) - 1


def named(sources: Sequence[Source], wanted: str) -> Column:
    offered = [listing(source).columns for source in sources]
    names = [find_column(own, wanted) for own in offered]
    known = ", ".join(dict.fromkeys(itertools.chain(*offered)))
    require(known, f"There is no column {wanted!r}: these images have none. Name a .csv list of them that has it.")
    require(any(names), f"There is no column {wanted!r}, only: {known}.")
    return Column(sources, names)


_found: weakref.WeakKeyDictionary[Source, LabelSets | None] = weakref.WeakKeyDictionary()


def _beyond_index(source: Source) -> LabelSets | None:
    """None if `source.labels` is the whole truth, as it is for most sources."""
    if source not in _found:
        _found[source] = _read(source, False) if several.says_more(listing(source)) else None
    return _found[source]


def _read(source: Source, is_certain: bool) -> LabelSets:
    return several.read(listing(source), is_certain).only(_rows(source, np.arange(len(source))))


def label_sets(source: Source, is_certain: bool) -> LabelSets:
    if not is_certain and (found := _beyond_index(source)):
        return found
    listed = listing(source)
    if several.says_more(listed) or set(source.classes) <= set(listed.classes):
        return _read(source, is_certain)
    return several.read(source, is_certain)  # Its classes are the folders below those of the splits.


def has_several_labels(source: Source) -> bool:
    found = _beyond_index(source)
    return bool(found and found.is_several)


def label_digest(sources: Sequence[Source]) -> str:
    """Of the labels that the sources' identities leave out. Empty if there are none."""
    found = [label_sets(source, False) for source in sources if several.has_lists(listing(source))]
    parts = (ascii(sets.sets).encode() + sets.codes.tobytes() for sets in found)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16] if found else ""


def single_labels(source: Source) -> SingleLabels:
    found = _beyond_index(source) if several.has_lists(listing(source)) else None
    return found.singles() if found and not found.is_several else SingleLabels(source.classes, source.labels)


def describe_labels(sources: Sequence[Source], multi_label: bool | None) -> str:
    if multi_label is not False and any(map(has_several_labels, sources)):
        classes = {name for source in sources for name in label_sets(source, bool(multi_label)).classes}
        return f"in {len(classes):,} classes, with several labels an image,"
    classes = {name for source in sources for name in single_labels(source).classes}
    return f"in {len(classes):,} classes" if classes else "without labels"


class Packed:
    """What `jssl pack` keeps of a data set beside each image's name and label."""

    def __init__(self, dataset: "Dataset") -> None:
        listed = [listing(source) for source in dataset.sources]
        masks = {name for source in listed for name in source.mask_columns}
        self._columns = {name: dataset.column(name) for name in dataset.columns if name not in masks}
        self._sets = dataset.label_sets() if dataset.has_several_labels else None

    def entries(self, images: Sequence[int]) -> dict[str, Any]:
        """For the file beside a shard of these images, from which `records` reads them back."""
        entries: dict[str, Any] = {}
        if sets := self._sets:
            entries["label_sets"] = [sets.sets[x] if x >= 0 else tables.UNKNOWN for x in sets.codes[list(images)]]
        if self._columns:
            entries["columns"] = {name: [column[i] for i in images] for name, column in self._columns.items()}
        return entries
