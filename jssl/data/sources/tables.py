"""What the columns of a list or of a Parquet file mean, beyond the image and its one label."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from jssl.data.sources.base import find_column
from jssl.data.sources.pairing import words
from jssl.errors import require

MISSING = frozenset({"#N/A", "N/A", "n/a", "NA", "NaN", "nan", "NULL", "null", "-"})
UNKNOWN = ("NA",)  # The label list of an image that nobody has labelled. An empty list says that it shows no class.
BLANK = ("",)  # That of an empty cell: no class if other images have several, and otherwise unknown.
MASK_HEADER = re.compile(
    r"(?:(?:gt|label|seg)[ _-]?)?(?:mask|segmentation|seg|annotation|depth)s?(?:[ _-]?(?:map|file|path|name|image)s?)*",
    re.IGNORECASE,
)

_MANY_FLAGS = 4  # Among this many classes, "train" is a vehicle, as in VOC and COCO.
# Spreadsheets save truth values in their own language.
_YES = re.compile(r"1([.,]0*)?|true|yes|wahr|vrai|verdadero|vero", re.IGNORECASE)
_NO = re.compile(r"(0|-1)([.,]0*)?|false|no|falsch|faux|falso", re.IGNORECASE)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_BOOKKEEPING = re.compile(
    r"(is[ _-]?)?(split|set|subset|k?fold|train(ing)?|val(id|idation)?|test)|usage|index|x|y"
    r"|(\w+[ _-])?(id|width|height)|focal.*|pixel[ _-]?size|mpp",
    re.IGNORECASE,
)
_SPLIT_HEADER = re.compile(r"split|subset|k?fold", re.IGNORECASE)
_CAPTION_HEADER = re.compile(r"captions?|text|prompt|description", re.IGNORECASE)
# The last word of a header. Such values recur as classes do, but say where and how an image was taken.
_METADATA = re.compile(
    r"u?id|idx|size|bytes|channels|bands|format|date|datetime|time|timestamp|year|month|day|hour|age|count|frame|lat"
    r"|latitude|lon|longitude|site|hospital|patient|subject|camera|sensor|scanner|source|batch|plate|annotator|licen[cs]e"
)

Head = Mapping[str, Sequence[str]]  # The first cells of each column that holds neither images nor masks.


def cell_text(value: object) -> str:
    """A value as a list would spell it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    if isinstance(value, list | tuple):
        return json.dumps(value, default=cell_text, ensure_ascii=False)
    return "" if value is None else str(value).strip()


def named_flags(names: Sequence[str], wanted: str | None, where: object) -> list[str]:
    """The 0/1 columns that `data.label_column` lists, if it lists several."""
    if not wanted or "," not in wanted or find_column(names, wanted):
        return []
    found = {part: find_column(names, part) for part in map(str.strip, wanted.split(",")) if part}
    for part, name in found.items():
        require(name, f"data.label_column lists {part!r}, but {where} has only: {', '.join(names)}.")
    return list(filter(None, found.values()))


def confirm_flags(
    names: Sequence[str], rows: Iterable[Sequence[str]], wanted: str | None, where: object, notes: list[str]
) -> bool:
    """Whether these columns hold 0 or 1 in all `rows`: in a sorted table, the first rows of any column may."""
    known: set[str] = set()
    for row in rows:
        for name, cell in () if known.issuperset(row) else zip(names, row, strict=True):
            if not is_flag(cell):
                require(
                    not wanted,
                    f"data.label_column lists several columns, so each must hold 0 or 1, but {name!r} in {where} "
                    f"holds {cell[:200]!r}. Leave it out, or name it alone.",
                )
                notes.append(
                    f"{name!r} also holds {cell[:200]!r}, so it is not clear that the 0/1 columns are classes; "
                    "data.label_column names one column, or lists several"
                )
                return False
            known.add(cell)
    shown = ", ".join(names[:20]) + " and more" * (len(names) > 20)
    notes.append(f"each of these 0/1 columns is a class, unless data.label_column lists others: {shown}")
    return True


def find_flags(head: Head) -> list[str]:
    """The 0/1 columns that stand for a class each. A few beside a column of classes are more likely metadata."""
    flags = [name for name, cells in head.items() if all(map(is_flag, cells)) and not _BOOKKEEPING.fullmatch(name)]
    if len(flags) >= _MANY_FLAGS and find_column(list(head), "val") is find_column(list(head), "test") is None:
        flags += [name for name, cells in head.items() if name.lower() == "train" and all(map(is_flag, cells))]
    marked = [name for name in flags if any(cell and cell not in MISSING for cell in head[name])]
    rivals = [name for name in _class_columns(head) if name not in flags and len(set(head[name])) < len(head[name])]
    return flags if len(marked) > max(2 * len(rivals), 1) else []


def find_classes(head: Head) -> str | None:
    """The only column that could hold classes, unless its header says that it does not."""
    found = _class_columns(head)
    return found[0] if len(found) == 1 and not _METADATA.fullmatch("".join(words(found[0])[-1:])) else None


def is_no_label(name: str, cells: Sequence[str]) -> bool:
    """Whether a column holds splits or captions, which are no classes even if there is no other."""
    return bool(_SPLIT_HEADER.fullmatch(name) or (_CAPTION_HEADER.fullmatch(name) and not _recur(cells)))


def _class_columns(head: Head) -> list[str]:
    """The columns that could hold classes, unlike measurements and captions."""

    def could(cells: Sequence[str]) -> bool:
        return any(cells) and _recur(cells) and not any(map(_FRACTION.fullmatch, cells))

    return [name for name, cells in head.items() if could(cells) and not _BOOKKEEPING.fullmatch(name)]


def _recur(cells: Sequence[str]) -> bool:
    return len(set(cells)) <= max(0.9 * len(cells), 20)


def split_column(names: Sequence[str]) -> str | None:
    """The one that says whether an image is for training, validation or testing."""
    return next((name for name in names if name.strip().lower() in ("split", "subset", "set")), None)


def has_noes(cells: Iterable[str]) -> bool:
    return any(map(_NO.fullmatch, cells))


def flagged(names: Sequence[str], cells: Sequence[str], writes_no: bool) -> Sequence[str]:
    """The classes that a row marks. An empty row has no labels yet if its table `writes_no` for an absent class."""
    if all(cell in MISSING or (writes_no and not cell) for cell in cells):
        return UNKNOWN
    return [name for name, cell in zip(names, cells, strict=True) if cell != "0" and _YES.fullmatch(cell)]


def is_flag(cell: str) -> bool:
    return not cell or cell in MISSING or bool(_YES.fullmatch(cell) or _NO.fullmatch(cell))
