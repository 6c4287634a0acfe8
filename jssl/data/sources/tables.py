"""What the columns of a list or of a Parquet file mean, beyond the image and its one label."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from jssl.data.sources.base import find_column
from jssl.errors import require

MISSING = frozenset({"#N/A", "N/A", "n/a", "NA", "NaN", "nan", "NULL", "null", "-"})
UNKNOWN = ("NA",)  # The label list of an image that nobody has labelled. An empty list says that it shows no class.
BLANK = ("",)  # That of an empty cell: no class if other images have several, and otherwise unknown.
MASK_HEADER = re.compile(
    r"(?:(?:gt|label|seg)[ _-]?)?(?:mask|segmentation|seg|annotation|depth)s?(?:[ _-]?(?:map|file|path|name|image)s?)*",
    re.IGNORECASE,
)

_MANY_FLAGS = 4  # Among this many classes, "train" is a vehicle, as in VOC and COCO.
_YES = re.compile(r"1([.,]0+)?|true|yes", re.IGNORECASE)
_NO = re.compile(r"(0|-1)([.,]0+)?|false|no", re.IGNORECASE)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_BOOKKEEPING = re.compile(
    r"(is[ _-]?)?(split|set|subset|k?fold|train(ing)?|val(id|idation)?|test)|index|(\w+[ _-])?id|width|height|x|y"
    r"|focal.*|pixel[ _-]?size|mpp",
    re.IGNORECASE,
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


def require_flags(head: Head, where: object) -> None:
    for name, cells in head.items():
        other = next((cell for cell in cells if not _is_flag(cell)), None)
        require(
            other is None,
            f"data.label_column lists several columns, so each must hold 0 or 1, but {name!r} in {where} holds "
            f"{other!r}. Leave it out, or name it alone.",
        )


def find_flags(head: Head) -> list[str]:
    """The 0/1 columns that stand for a class each. A few beside a column of classes are more likely metadata."""
    flags = [name for name, cells in head.items() if all(map(_is_flag, cells)) and not _BOOKKEEPING.fullmatch(name)]
    if len(flags) >= _MANY_FLAGS and find_column(list(head), "val") is find_column(list(head), "test") is None:
        flags += [name for name, cells in head.items() if name.lower() == "train" and all(map(_is_flag, cells))]
    marked = [name for name in flags if any(cell and cell not in MISSING for cell in head[name])]
    rivals = [name for name in class_columns(head) if name not in flags and len(set(head[name])) < len(head[name])]
    return flags if len(marked) > max(2 * len(rivals), 1) else []


def flags_note(flags: Sequence[str]) -> str:
    shown = ", ".join(flags[:20]) + " and more" * (len(flags) > 20)
    return f"each of these 0/1 columns is a class, unless data.label_column lists others: {shown}"


def class_columns(head: Head) -> list[str]:
    """The columns that could hold classes, unlike measurements and captions."""

    def could(cells: Sequence[str]) -> bool:
        recur = len(set(cells)) <= max(0.9 * len(cells), 20)
        return any(cells) and recur and not any(map(_FRACTION.fullmatch, cells))

    return [name for name, cells in head.items() if could(cells) and not _BOOKKEEPING.fullmatch(name)]


def has_noes(cells: Iterable[str]) -> bool:
    return any(map(_NO.fullmatch, cells))


def flagged(names: Sequence[str], cells: Sequence[str], writes_no: bool) -> Sequence[str]:
    """The classes that a row marks. An empty row has no labels yet if its table `writes_no` for an absent class."""
    if all(cell in MISSING or (writes_no and not cell) for cell in cells):
        return UNKNOWN
    return [name for name, cell in zip(names, cells, strict=True) if cell != "0" and _YES.fullmatch(cell)]


def _is_flag(cell: str) -> bool:
    return not cell or cell in MISSING or bool(_YES.fullmatch(cell) or _NO.fullmatch(cell))
