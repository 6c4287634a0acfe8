"""Splits the lines of a list into cells, and finds the files that cells name."""

import csv
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from jssl.data.sources.folder import Media, locate
from jssl.data.sources.tables import UNKNOWN, cell_text

# Ways to split a line, beside the delimiters of CSV. SPACE splits after the path, and WORDS at every space.
_WHOLE_LINE, _COLONS, SPACE, WORDS = "line", "::", "space", "words"
_DELIMITERS = (",", ";", "\t", "|")
SPLITS = (*_DELIMITERS, _WHOLE_LINE, _COLONS, SPACE, WORDS)
JSON, JSON_SUFFIXES = "json", ("jsonl", "ndjson")
HEAD_LINES = 200  # They settle how a list is read.
_PADDING = " \t\r\n\ufeff\u00a0\u200b\x1a"


def filled(lines: Iterable[str], also: str = "") -> Iterator[str]:
    blank = f"{_PADDING},;|{also}"
    return (line for line in lines if line.strip(blank))


def split_rows(lines: Iterable[str], split: str, root: Path, media: Media, unclosed: list[str]) -> Iterator[list[str]]:
    if split == JSON:
        return _json_rows(lines)
    if split in _DELIMITERS:
        records = _records(lines, split, root, unclosed)
        return csv.reader(filled(records, '"'), delimiter=split, skipinitialspace=True)
    lines = filled(lines, '"')
    if split == _WHOLE_LINE:
        return ([line] for line in lines)
    if split == WORDS:
        return (line.strip(_PADDING).split() for line in lines)
    if split == _COLONS:
        return ([cell.strip(_PADDING + '"') for cell in line.rsplit(_COLONS, 1)] for line in lines)
    endings = "|".join(media.suffixes)
    pattern = re.compile(rf'(?:["“](.*?)["”]|(.*\.(?:{endings})))(?:\s+(.*))?', re.IGNORECASE)
    return (_split_after_path(line, pattern) for line in lines)


def _json_rows(lines: Iterable[str]) -> Iterator[list[str]]:
    """An object on each line. The keys of the first ones make the header. Raises csv.Error."""

    def parse(line: str) -> dict[str, object]:
        try:
            return {**json.loads(line)}
        except (ValueError, TypeError) as error:
            raise csv.Error(f"the line {line.strip()[:200]!a} is no JSON object") from error

    objects = map(parse, lines)
    head = list(itertools.islice(objects, HEAD_LINES))
    yield (keys := list(dict.fromkeys(itertools.chain(*head))))
    for own in itertools.chain(head, objects):
        yield [UNKNOWN[0] if own.get(key) is None else cell_text(own[key]) for key in keys]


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
            if opens_another or any(is_file(root, cell.strip(_PADDING + '"')) for cell in cells):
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


def cell_at(row: list[str], column: int) -> str:
    return row[column].strip(_PADDING) if column < len(row) else ""


def is_file(root: Path, name: str) -> bool:
    return os.path.isfile(locate(root, name))  # noqa: PTH113


def as_on_disk(root: Path, name: str) -> str:
    """Accents have two spellings in Unicode, and a list made on another system may have the other one."""
    spellings = list(dict.fromkeys((name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))))
    return next((x for x in spellings if is_file(root, x)), name) if len(spellings) > 1 else name


def find_file(root: Path, cell: str) -> str | None:
    """The spelling under which a cell's file exists. Backslashes may separate folders, and a leading slash may stand
    for `root`, as in the lists of NYU Depth."""
    forward = cell.replace("\\", "/")
    spellings = (as_on_disk(root, name) for name in dict.fromkeys((cell, forward, forward.lstrip("/"))))
    return next((name for name in spellings if is_file(root, name)), None)
