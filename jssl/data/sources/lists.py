"""A text, CSV or JSONL list of paths with optional labels, as programs and spreadsheets save it."""

import collections
import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jssl import files
from jssl.data.config import DataConfig
from jssl.data.sources import tables
from jssl.data.sources.base import label_text
from jssl.data.sources.folder import IMAGES, FileSource, Media, count_note, locate, suffix
from jssl.data.sources.index import Cells, Index, IndexBuilder, cached_index
from jssl.data.sources.list_layout import Layout, find_layout
from jssl.data.sources.rows import (
    HEAD_LINES,
    JSON_SUFFIXES,
    WORDS,
    as_on_disk,
    cell_at,
    filled,
    find_file,
    is_file,
    split_rows,
)
from jssl.errors import UsageError, require

LIST_SUFFIXES = ("csv", "tsv", "txt", "lst", "list", *JSON_SUFFIXES)

_WATCHED_ROWS = 1000  # Of those that name no file: its disk may be mounted later.
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([\s,.'’]\d{3})+")


class ListedFiles(FileSource):
    """The cells of all columns have an index of their own, which is made when the first of them is asked for."""

    def __init__(self, index: Index, path: Path, media: Media) -> None:
        super().__init__(index, path.parent, "list")
        self._path, self._media = path, media

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self._layout.columns)

    @property
    def mask_columns(self) -> tuple[str, ...]:
        return tuple(self._layout.columns[i] for i in self._layout.masks)

    def column(self, name: str) -> Sequence[str]:
        return Cells(self._cells, self.columns.index(name), len(self.columns))

    def path_of(self, cell: str) -> str:
        return locate(self.root, find_file(self._path.parent, cell) or cell)

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout(**self.index.facts["extra"]["layout"])

    @functools.cached_property
    def _cells(self) -> Index:
        width = len(self.columns)

        def build(builder: IndexBuilder) -> None:
            builder.watch(self._path)
            for name, _, cells in _entries(self._path, self._layout, self._media, []):
                for column in range(width if _is_listed(self._path.parent, name, self._media) else 0):
                    builder.add(cell_at(cells, column))

        index = cached_index(("cells", self.index.folder), build)
        require(len(index) == width * len(self), f"{self._path} has changed since it was opened. Start again.")
        return index


def open_list(path: Path, config: DataConfig, media: Media = IMAGES) -> FileSource:
    """Relative paths start at the list's own folder."""
    index = cached_index(
        ("list", path, config.label_column, media.noun), functools.partial(_build, path, config, media)
    )
    return ListedFiles(index, path, media)


def _build(path: Path, config: DataConfig, media: Media, builder: IndexBuilder) -> None:
    builder.watch(path)
    ignored: collections.Counter[str] = collections.Counter()
    mention = re.compile(rf"\.({'|'.join(media.suffixes)})\b", re.IGNORECASE)
    unclosed: list[str] = []
    lost: list[list[str]] = []
    previous: tuple[str, str | None] = ("", None)
    relabelled = ""
    try:
        with files.open_text(path) as file:
            layout = find_layout(list(itertools.islice(filled(file), HEAD_LINES)), path, config, media, builder.notes)
        layout = _confirmed(layout, path, config, media, builder.notes)
        builder.extra["layout"] = dataclasses.asdict(layout)
        for name, row, cells in _entries(path, layout, media, unclosed):
            if _is_listed(path.parent, name, media):
                label = None if layout.label is None else cell_at(row, layout.label)
                builder.add(name, label, labels=_label_list(layout, label, cells))
                if name == previous[0] and label != previous[1]:
                    relabelled = relabelled or name
                previous = name, label
                if layout.pixel_size is not None:
                    builder.extra.setdefault("pixel_sizes", {})[name] = cell_at(cells, layout.pixel_size)
            elif row != layout.header:
                if not ignored:
                    builder.notes.append(f"the first row that names no {media.noun} is {ascii(row)[:200]}")
                if name and ignored.total() < _WATCHED_ROWS:
                    builder.watch(locate(path.parent, name))
                if any(map(mention.search, row)):
                    lost.append(row)
                ignored[f"rows that name no {media.noun}"] += 1
    except csv.Error as error:
        raise UsageError(
            f"{path} cannot be read as a list after {len(builder)} entries: {error}. Check its quotes."
        ) from error
    builder.rename(class_names)
    builder.notes += count_note(ignored)
    if unclosed:
        builder.warnings.append(
            f"{len(unclosed):,} rows of {path} open a quote and never close it, such as {ascii(unclosed[0])[:200]}. "
            "They are read without that quote."
        )
    if relabelled:
        builder.warnings.append(
            f"{path} lists images again with another label, such as {relabelled[:200]!a}. Each row counts as an image "
            "of its own. For several labels an image, give it one row and join them, as in a|b."
        )
    if lost:
        builder.warnings.append(
            f"{len(lost):,} rows of {path} are left out, since column {layout.path + 1} names no {media.noun} there, "
            f"such as {ascii(lost[0])[:200]}. Check their quotes and separators."
        )


def _confirmed(layout: Layout, path: Path, config: DataConfig, media: Media, notes: list[str]) -> Layout:
    """Without its 0/1 columns, if later rows show that they are none."""
    if len(flags := layout.labels or []) < 2:
        return layout
    entries = (cells for name, _, cells in _entries(path, layout, media, []) if _is_listed(path.parent, name, media))
    rows = ([cell_at(cells, column) for column in flags] for cells in entries)
    if tables.confirm_flags([layout.columns[column] for column in flags], rows, config.label_column, path, notes):
        return layout
    return dataclasses.replace(layout, labels=[])


def _entries(
    path: Path, layout: Layout, media: Media, unclosed: list[str]
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each row's file, its cells under `layout.split`, and its cells under `layout.columns`."""
    with files.open_text(path) as file:
        lines, again = itertools.tee(filled(file)) if layout.by_words else (filled(file), None)
        words = split_rows(again or (), WORDS, path.parent, media, [])
        rows = itertools.zip_longest(split_rows(lines, layout.split, path.parent, media, unclosed), words)
        for row, cells in itertools.islice(rows, layout.first_row, None):
            name = cell_at(row, layout.path)
            if layout.backslashes:
                name = name.replace("\\", "/")
            if layout.leading_slash:
                name = name.lstrip("/")
            yield name if name.isascii() else as_on_disk(path.parent, name), row, cells or row


def _is_listed(root: Path, name: str, media: Media) -> bool:
    return suffix(name) in media.suffixes or is_file(root, name)


def _label_list(layout: Layout, label: str | None, cells: list[str]) -> Sequence[str] | None:
    """None if `label` says it all."""
    if layout.labels is None:
        return tables.BLANK if label == "" else None
    own = [cell_at(cells, column) for column in layout.labels]
    if len(own) > 1:
        return tables.flagged([layout.columns[column] for column in layout.labels], own, layout.writes_no)
    return own or tables.UNKNOWN


def class_names(cells: list[str]) -> list[str | None]:
    """`1,000` and `1.000` are a thousand among whole numbers such as `999`, but one among decimals such as `0.000`."""
    plain = [cell for cell in cells if not _THOUSANDS.fullmatch(cell)]
    if any(cell.isdecimal() for cell in plain) and all(cell.isdecimal() or _label(cell) is None for cell in plain):
        cells = [re.sub(r"\D", "", cell) if _THOUSANDS.fullmatch(cell) else cell for cell in cells]
    return list(map(_label, cells))


def _label(cell: str) -> str | None:
    """A spreadsheet's `1.20E+01` is the class 12, and so is 12 in other digits."""
    if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d\d", cell):
        return label_text(float(cell.replace(",", ".")))
    if cell.isdecimal():
        cell = "".join(str(int(digit)) for digit in cell)
    return None if cell in tables.MISSING else label_text(cell)
