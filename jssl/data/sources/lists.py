"""A text or CSV list of paths with optional labels, as programs write it or as spreadsheets save it."""

import collections
import csv
import dataclasses
import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from jssl import files
from jssl.data.config import DataConfig
from jssl.data.sources.base import choose_label, label_text
from jssl.data.sources.folder import IMAGES, FileSource, Media, count_note, locate, suffix
from jssl.data.sources.index import IndexBuilder, cached_index
from jssl.errors import UsageError, require

LIST_SUFFIXES = ("csv", "tsv", "txt", "lst", "list")

_WHOLE_LINE, _SPACE, _COLONS = "line", "space", "::"  # Ways to split a line, beside the delimiters of CSV.
_DELIMITERS = (",", ";", "\t", "|")
_SPLITS = (*_DELIMITERS, _WHOLE_LINE, _COLONS, _SPACE)
_HEAD_LINES = 200
_WATCHED_ROWS = 1000  # Of those that name no file: its disk may be mounted later.
_PATH_HEADER = re.compile(r"(image|img|video|clip|file)?[ _-]?(file)?[ _-]?(path|name)?s?", re.IGNORECASE)
_PIXEL_SIZE_HEADER = re.compile(r"pixel[ _-]?size|mpp", re.IGNORECASE)
_MASK = re.compile(r"(?<![a-z])(mask|label|seg|segmentation|gt|annotation)s?(?![a-z])", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([\s,.'’]\d{3})+")
_NO_LABEL = {"#N/A", "N/A", "n/a", "NA", "NaN", "nan", "NULL", "null", "-"}
_PADDING = " \t\r\n\ufeff\u00a0\u200b\x1a"


@dataclasses.dataclass(frozen=True)
class _Layout:
    split: str
    path: int  # Columns.
    label: int | None
    pixel_size: int | None
    header: list[str]
    first_row: int
    backslashes: bool  # They separate folders, as on Windows.


def open_list(path: Path, config: DataConfig, media: Media = IMAGES) -> FileSource:
    """Relative paths start at the list's own folder."""
    index = cached_index(
        ("list", path, config.label_column, media.noun), functools.partial(_build, path, config, media)
    )
    return FileSource(index, path.parent, "list")


def _build(path: Path, config: DataConfig, media: Media, builder: IndexBuilder) -> None:
    builder.watch(path)
    ignored: collections.Counter[str] = collections.Counter()
    mention = re.compile(rf"\.({'|'.join(media.suffixes)})\b", re.IGNORECASE)
    unclosed: list[str] = []
    lost: list[list[str]] = []
    try:
        with files.open_text(path) as file:
            head = list(itertools.islice(_filled(file), _HEAD_LINES))
            layout = _find_layout(head, path, config, media, builder.notes)
            file.seek(0)
            rows = _rows(_filled(file), layout.split, path.parent, media, unclosed)
            for row in itertools.islice(rows, layout.first_row, None):
                name = _cell(row, layout.path)
                if layout.backslashes:
                    name = name.replace("\\", "/")
                if not name.isascii():
                    name = _as_on_disk(path.parent, name)
                if suffix(name) in media.suffixes or _is_file(path.parent, name):
                    builder.add(name, None if layout.label is None else _cell(row, layout.label))
                    if layout.pixel_size is not None:
                        builder.extra.setdefault("pixel_sizes", {})[name] = _cell(row, layout.pixel_size)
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
    builder.rename(_class_names)
    builder.notes += count_note(ignored)
    if unclosed:
        builder.warnings.append(
            f"{len(unclosed):,} rows of {path} open a quote and never close it, such as {ascii(unclosed[0])[:200]}. "
            "They are read without that quote."
        )
    if lost:
        builder.warnings.append(
            f"{len(lost):,} rows of {path} are left out, since column {layout.path + 1} names no {media.noun} there, "
            f"such as {ascii(lost[0])[:200]}. Check their quotes and separators."
        )


def _filled(lines: Iterable[str], also: str = "") -> Iterator[str]:
    blank = f"{_PADDING},;|{also}"
    return (line for line in lines if line.strip(blank))


def _rows(lines: Iterable[str], split: str, root: Path, media: Media, unclosed: list[str]) -> Iterator[list[str]]:
    if split in _DELIMITERS:
        records = _records(lines, split, root, unclosed)
        return csv.reader(_filled(records, '"'), delimiter=split, skipinitialspace=True)
    lines = _filled(lines, '"')
    if split == _WHOLE_LINE:
        return ([line] for line in lines)
    if split == _COLONS:
        return ([cell.strip(_PADDING + '"') for cell in line.rsplit(_COLONS, 1)] for line in lines)
    endings = "|".join(media.suffixes)
    pattern = re.compile(rf'(?:["“](.*?)["”]|(.*\.(?:{endings})))(?:\s+(.*))?', re.IGNORECASE)
    return (_split_after_path(line, pattern) for line in lines)


def _records(lines: Iterable[str], delimiter: str, root: Path, unclosed: list[str]) -> Iterator[str]:
    """Joins the lines of a quoted cell. A quote that would swallow a line naming a file is a stray, and is removed."""
    end, quoted = re.escape(delimiter), '(?:[^"]|"")*+'
    opens = re.compile(rf'((?:(?: *"{quoted}"|(?! *"))[^{end}]*+{end})*+ *)"({quoted})')
    closes = re.compile(rf'({quoted})"\s*?(?:{end}|$)')
    opened: re.Match[str] | None = None
    held: list[str] = []

    def without_quote(opened: re.Match[str]) -> list[str]:
        unclosed.append(opened[0].strip())
        return [opened[1] + opened[2], *held]

    for line in lines:
        if opened:
            closing = closes.match(line)
            cells = (closing[1] if closing else line).replace("\\", "/").split(delimiter)
            opens_another = not closing and '"' in line.replace('""', "")
            if opens_another or any(_is_file(root, cell.strip(_PADDING + '"')) for cell in cells):
                yield from without_quote(opened)
            elif closing:
                line = "".join((opened[0], *held, line))
            else:
                held.append(line)
                continue
        opened, held = opens.fullmatch(line) if '"' in line else None, []
        if not opened:
            yield line
    if opened:
        yield from without_quote(opened)


def _split_after_path(line: str, pattern: re.Pattern[str]) -> list[str]:
    """Both the path and the label may hold spaces. The path ends at its closing quote, or else at its suffix."""
    line = line.strip(_PADDING).rstrip(",;")
    if cell := re.fullmatch(r'"((?:[^"]|"")*)"', line):  # A spreadsheet has taken the whole line for one cell.
        line = cell[1].replace('""', '"')
    if not (match := pattern.fullmatch(line)):
        return line.rsplit(maxsplit=1)
    rest = (match[3] or "").strip('"“”')
    has_columns = re.fullmatch(r"[-\d.\s]+([,;].*)?", rest)
    return [match[1] or match[2] or "", *(re.split(r"[\s,;]+", rest) if has_columns else [rest])]


def _class_names(cells: list[str]) -> list[str | None]:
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
    return None if cell in _NO_LABEL else label_text(cell)


def _cell(row: list[str], column: int) -> str:
    return row[column].strip(_PADDING) if column < len(row) else ""


def _is_file(root: Path, name: str) -> bool:
    return os.path.isfile(locate(root, name))  # noqa: PTH113


def _as_on_disk(root: Path, name: str) -> str:
    """Accents have two spellings in Unicode, and a list made on another system may have the other one."""
    spellings = list(dict.fromkeys((name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))))
    return next((x for x in spellings if _is_file(root, x)), name) if len(spellings) > 1 else name


def _find_layout(lines: list[str], path: Path, config: DataConfig, media: Media, notes: list[str]) -> _Layout:
    """The files on disk settle it: the split and column that name most of them are the right ones."""

    @functools.cache
    def exists(cell: str) -> bool:
        return any(_is_file(path.parent, _as_on_disk(path.parent, x)) for x in {cell, cell.replace("\\", "/")})

    tables = {split: list(_rows(lines, split, path.parent, media, [])) for split in _SPLITS}
    scores = {}
    for split, rows in tables.items():
        for column in range(min(max(map(len, rows), default=0), 64)):
            cells = [_cell(row, column) for row in rows]
            named = [cell for cell in cells if suffix(cell) in media.suffixes]
            scores[split, column] = (sum(map(exists, cells)), len(named), -sum(bool(_MASK.search(x)) for x in named))
    require(any(map(any, scores.values())), f"{path} lists no {media.noun} files. Put one path on each line.")
    split, column = max(scores, key=scores.__getitem__)
    rows = tables[split]
    cells = [_cell(row, column) for row in rows]
    first = next((i for i, cell in enumerate(cells) if exists(cell) or suffix(cell) in media.suffixes), len(cells) - 1)
    require(
        scores[split, column][0],
        f"None of the first rows of {path} names a file that exists, for example {cells[first][:200]!r}. "
        f"Paths must be absolute, or start at {path.parent}.",
    )
    header = _find_header(rows[:first], column)
    names = [_cell(header, i) for i in range(len(header))]
    data = [row for row, cell in zip(rows, cells, strict=True) if exists(cell) or suffix(cell) in media.suffixes]
    others = sorted({i for row in data for i in range(len(row)) if i != column and _cell(row, i)})
    unnumbered = [i for i in others if i > column or not _counts_rows([_cell(row, i) for row in data])]
    pixel_size = next((i for i, name in enumerate(names) if _PIXEL_SIZE_HEADER.fullmatch(name)), None)
    label = None
    if config.label_column and config.label_column.isdecimal() and config.label_column not in names:
        label = int(config.label_column) - 1
        require(
            label in others, f"data.label_column is {config.label_column}, but {path} has no labels in that column."
        )
    elif config.label_column and not header:
        raise UsageError(f"{path} has no header row, so give data.label_column as a number, counting from 1.")
    elif (chosen := choose_label(names, config.label_column, path)) is not None:
        label = names.index(chosen)
    elif len(unnumbered) == 1 and unnumbered != [pixel_size]:
        label = unnumbered[0]
    elif others:
        notes.append("it is not clear that any column holds labels; data.label_column names one")
    if label is not None:
        notes.append(f"paths are in column {column + 1}, labels in column {label + 1} {_cell(header, label)}".strip())
    if also := [i + 1 for i in others if all(exists(_cell(row, i)) for row in data[:8])]:
        notes.append(f"column {also[0]} names files too, but only those of column {column + 1} are read")
    backslashes = any("\\" in cell and not _is_file(path.parent, cell) for cell in cells[first:])
    return _Layout(split, column, label, pixel_size, header, first, backslashes)


def _find_header(rows: list[list[str]], column: int) -> list[str]:
    """Among the rows above the data, which may also hold titles and units: the one that names the paths' column."""
    filled = [row for row in rows if _cell(row, column)]
    named = [row for row in filled if _PATH_HEADER.fullmatch(_cell(row, column))]
    return max(reversed(named or filled), key=lambda row: sum(bool(cell.strip()) for cell in row), default=[])


def _counts_rows(cells: list[str]) -> bool:
    """Whether a column is the running number that pandas and spreadsheets put in front."""
    return any(cells == [str(start + i) for i in range(len(cells))] for start in (0, 1))
