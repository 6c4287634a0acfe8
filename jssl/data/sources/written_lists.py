"""A list of labels in one cell, as JSON, Python, NumPy, R or Label Studio writes it."""

import contextlib
import json
import re

_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_LIST = re.compile(
    r"""\{"choices": ?\[(.*)\]\}|\[([^][]*|\s*["'].*)\]|\{([^{}:]*|\s*'[^:]*)\}|c\((.*)\)|\((\s*["'].*|)\)"""
    r"|set\(\)|(?:character|integer|numeric)\(0\)",
    re.DOTALL,
)
_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)|np\.(True|False)_")  # How NumPy 2 prints the items of a Python list.
_NUMBERS = re.compile(r"(?:[-\d.\s]|True|False|nan)*")


def items(cell: str) -> list[str] | None:
    """None if the cell is no list."""
    if not (found := _LIST.fullmatch(cell)):
        return None
    inside = "".join(filter(None, found.groups())).strip()
    if re.match(r"""(np\.str_\()?["']""", inside) and (quoted := _QUOTED.findall(inside)):
        return list(map(_unquoted, quoted))
    inside = _SCALAR.sub(r"\1\2", inside)
    parts = inside.split() if _NUMBERS.fullmatch(inside) else re.split("[,;|]", inside)
    return list(filter(None, map(str.strip, parts)))


def _unquoted(text: str) -> str:
    with contextlib.suppress(ValueError):
        return json.loads(text).strip()
    return text[1:-1].strip()
