"""Expands `*`, `**`, `[0-9]`, `{000..127}` and `{a,b}`. A name that exists as it is written is never a pattern."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jssl.data.sources.folder import is_work_folder, was_written_by_run
from jssl.errors import require

_MOST_PATHS = 1_000_000
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}")


def expand(pattern: Path) -> list[Path]:
    """The matches of an absolute pattern, sorted within each choice of its braces."""
    root = next(folder for folder in pattern.parents if os.path.isdir(folder))  # noqa: PTH112
    parts = pattern.relative_to(root).parts
    choices = {choice: _sorted_matches(root, Path(choice).parts) for choice in _expand_braces("/".join(parts))}
    if len(choices) > 1 and not any(choices.values()) and (literal := _sorted_matches(root, parts)):
        return literal
    for choice, matches in choices.items():
        fault = "matches nothing" if glob.has_magic(choice) else "does not exist"
        require(matches, f"{root / choice} {fault}. Correct the path.")
    return [path for matches in choices.values() for path in matches]


def _expand_braces(pattern: str) -> list[str]:
    """As shells and WebDataset read them."""
    if not (match := _BRACES.search(pattern)):
        return [pattern]
    tails = _expand_braces(pattern[match.end() :])
    numbers = range(int(match[1]), int(match[2]) + 1) if match[1] else range(match[3].count(",") + 1)
    require(
        0 < (numbers.stop - numbers.start) * len(tails) <= _MOST_PATHS,
        f"{match[0]} must name 1 to {_MOST_PATHS:,} files.",
    )
    choices = [str(number).zfill(len(match[1])) for number in numbers] if match[1] else match[3].split(",")
    return [pattern[: match.start()] + choice + tail for choice in choices for tail in tails]


def _sorted_matches(root: Path, parts: Sequence[str]) -> list[Path]:
    return sorted(set(_matches(root, parts)), key=str)


def _matches(path: Path, parts: Sequence[str]) -> Iterator[Path]:
    if not parts:
        yield path
    elif parts[0] == "**":
        yield from _matches(path, parts[1:])
        for child in _children(path, "*"):
            if os.path.isdir(child):  # noqa: PTH112
                if not path.resolve().is_relative_to(child.resolve()):  # Not a link to a parent.
                    yield from _matches(child, parts)
            elif len(parts) == 1:
                yield child
    elif os.path.lexists(child := path / parts[0]):
        yield from _matches(child.resolve() if parts[0] == ".." else child, parts[1:])
    else:
        for child in _children(path, parts[0]) or _children(path, parts[0].replace("[", "[[]")):
            yield from _matches(child, parts[1:])


def _children(folder: Path, pattern: str) -> list[Path]:
    """No wildcard matches a work folder, or what a run has written into one that holds data too."""
    names = glob.glob(pattern, root_dir=folder)  # noqa: PTH207
    if names and is_work_folder(folder):
        names = [name for name in names if not was_written_by_run(name)]
    return [path for name in names if not is_work_folder(path := folder / name)]
