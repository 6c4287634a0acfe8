"""Image or video files in nested folders, or those that a pattern matches.

The folder directly under the root names a file's class. In patterns, `*`, `**`, `[0-9]`, `{000..127}` and `{a,b}` are
expanded, but a name that exists as it is written is never a pattern.
"""

import collections
import functools
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jssl.data.config import DataConfig
from jssl.data.pixels.decode import SNIFFED_BYTES, SUFFIXES, sniff
from jssl.data.sources.base import read_file
from jssl.data.sources.index import Index, IndexBuilder, IndexedSource, cached_index
from jssl.data.unreadable import is_tolerable
from jssl.errors import UsageError, require
from jssl.folder_names import is_work_folder, was_written_by_run

# Files that hold many images, and are sources in their own right.
CONTAINERS = {
    "tar": r".*\.tar",
    "table": r".*\.(parquet|arrow)",
    "records": r".*\.array_?record(-\d+-of-\d+)?",
    "hdf5": r".*\.(h5|hdf5)",
    "idx": r".*images[-._]idx[34][-._]ubyte(\.gz)?",
    "cifar": r"(data_batch_\d+|test_batch|train|test)\.bin",
}
_CONTAINER = re.compile("|".join(CONTAINERS.values()), re.IGNORECASE)

METADATA_FILES = "metadata.csv", "metadata.jsonl", "metadata.parquet"  # As Hugging Face's hub names them.

_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
# Never opened to see whether they are misnamed images: there may be one beside every image, or they are overviews.
_SIDECARS = {"txt", "json", "xml", "csv", "cls", "md", "xmp", "aux", "ovr", "msk", "tfw", "prj", "thm", "db"}

_MOST_PATHS = 1_000_000
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}")

VIDEO_SUFFIXES = frozenset(
    {"mp4", "m4v", "mov", "avi", "mkv", "webm", "mpg", "mpeg", "ts", "mts", "m2ts", "wmv", "flv", "ogv", "3gp", "gif"}
)
STILL_SUFFIXES = SUFFIXES - VIDEO_SUFFIXES


class Media(NamedTuple):
    """The kind of file that a folder or a list is searched for."""

    noun: str
    suffixes: frozenset[str]


IMAGES = Media("image", SUFFIXES)


class FileSource(IndexedSource):
    """Files named by their paths from `root`."""

    are_files = True

    def __init__(self, index: Index, root: Path, kind: str) -> None:
        super().__init__(index)
        self.root = os.fspath(root)
        self.kind = kind

    def name(self, index: int) -> str:
        return locate(self.root, self.index.name(index))

    def record(self, index: int) -> bytes:
        return read_file(self.name(index))


def open_folder(root: Path, media: Media = IMAGES) -> FileSource:
    index = cached_index(("folder", root, media.noun), lambda builder: _Scan(root, builder, media).run())
    return FileSource(index, root, "folder")


def open_reachable(path: Path, config: DataConfig, media: Media = IMAGES) -> FileSource:
    found = open_folder(path, media)
    require_reachable([found], config, media)
    return found


def require_reachable(
    folders: Sequence[FileSource], config: DataConfig, media: Media = IMAGES, asked: Sequence[bool] | None = None
) -> None:
    """What lies behind broken links and closed folders counts as unreadable, as it would in a list.

    The folders are one set. If only some of their files are asked for, `asked` says of each whether it was found.
    """
    extras = [folder.index.extra for folder in folders]
    missed = sum(extra["n_missed"] for extra in extras)
    total = missed + sum(map(len, folders))
    if asked is not None:
        missed, total = min(missed, asked.count(False)), len(asked)
    first = next((extra["first_missed"] for extra in extras if extra["n_missed"]), None)
    require(
        config.has_old_reading or is_tolerable(missed, total, config.max_unreadable),
        f"about {missed:,} of {total:,} {media.noun}s are behind broken links or in folders that cannot be listed, "
        f"such as {first}. That is more than data.max_unreadable={config.max_unreadable:g} allows. Mount their disk, "
        "check their permissions, or name the others in a list.",
    )


def open_images(paths: Sequence[Path]) -> FileSource:
    """Single files, or those that a pattern matches. They are labelled as if their common folder held nothing else."""
    root = Path(os.path.commonpath([path.parent for path in paths]))

    def build(builder: IndexBuilder) -> None:
        for path in paths:
            parts = as_indexed(str(path.relative_to(root))).split("/")
            builder.add("/".join(parts), parts[0] if len(parts) > 1 else None)

    return FileSource(cached_index(("files", *paths), build), root, "files")


def open_path_array(path: Path) -> FileSource:
    """The videos that a .npy array of paths names."""
    return FileSource(cached_index(("paths", path), functools.partial(_index_path_array, path)), path.parent, "list")


def _index_path_array(path: Path, builder: IndexBuilder) -> None:
    """Adds each path of an array. As in V-JEPA 2, every label is 0."""
    builder.watch(path)
    advice = "Save it with numpy.save(file, numpy.array(paths, str))."
    try:
        names = np.lib.format.open_memmap(path, mode="r")  # Which refuses pickled objects.
    except (ValueError, EOFError) as error:
        raise UsageError(f"{path} cannot be read as an array of paths ({error}). {advice}") from error
    require(names.ndim == 1 and names.dtype.kind in "US", f"{path} is not a flat array of paths. {advice}")
    for name in names.tolist():
        builder.add(name if isinstance(name, str) else name.decode("utf-8", "surrogateescape"), "0")


def locate(root: str | Path, name: str) -> str:
    """The path of a name in an index. An index spells names in UTF-8, so that it is the same whatever each host's
    locale."""
    return os.path.join(root, os.fsdecode(name.encode("utf-8", "surrogateescape")))  # noqa: PTH118


def as_indexed(name: str) -> str:
    return os.fsencode(name).decode("utf-8", "surrogateescape")


def suffix(name: str) -> str:
    _, dot, tail = name.rpartition(".")
    return tail.lower() if dot and "/" not in tail else ""


def container_kind(name: str) -> str | None:
    """The key in `CONTAINERS` of a file with this name, if it has one."""
    return next((kind for kind, pattern in CONTAINERS.items() if re.fullmatch(pattern, name.lower())), None)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def count_note(ignored: collections.Counter[str]) -> list[str]:
    """A note for the log on what was ignored, or none if nothing was."""
    shown = [f"{count:,} {what}" for what, count in ignored.most_common(8)]
    if len(ignored) > len(shown):
        shown[-1] += " and others"
    return [f"ignored {', '.join(shown)}"] if shown else []


class _Scan:
    """Walks a folder in sorted order, so that every host finds the same. It opens only files of unknown type."""

    def __init__(self, root: Path, builder: IndexBuilder, media: Media) -> None:
        self._root = root
        self._builder = builder
        self._media = media
        self._real_root = root.resolve()
        self._ignored: collections.Counter[str] = collections.Counter()
        self._seen: set[tuple[int, int]] = set()
        self._shards: list[str] = []
        self._metadata: list[str] = []
        self._unopened: list[str] = []  # Files that are wanted by their names.
        self._unlisted: list[Path] = []
        self._counts = collections.defaultdict[Path, list[int]](list)  # Of the wanted files of each one's subfolders.

    def run(self) -> None:
        # Linked folders come last, so that a link to a folder that is there anyway never takes over its class.
        folders = [""]
        links = collections.deque[str]()
        while folders or links:
            if folders:
                folders += reversed(self._list(folders.pop(), links))
            elif self._real_root.is_relative_to((self._root / (link := links.popleft())).resolve()):
                self._ignored["links to a parent folder"] += 1
            else:
                folders.append(link)
        if broken := self._ignored["broken links"]:
            self._builder.warnings.append(f"{self._root} holds {broken:,} broken links. Is a disk not mounted?")
        self._builder.notes += count_note(self._ignored)
        self._builder.extra.update(shards=self._shards, metadata=self._metadata)
        # A folder that cannot be listed is taken to hold as many as those beside it, if any of them holds some.
        closed = [folder for folder in self._unlisted if self._counts[folder.parent]]
        n_missed = len(self._unopened) + sum(int(np.mean(self._counts[folder.parent])) for folder in closed)
        self._builder.extra.update(n_missed=n_missed, first_missed=next(map(str, [*closed, *self._unopened]), None))

    def _list(self, prefix: str, links: collections.deque[str]) -> list[str]:
        """Adds the files of one folder, and returns its subfolders."""
        folder = self._root / prefix
        has_run = is_work_folder(folder)
        if has_run and prefix:
            self._ignored["work folders of jssl"] += 1
            return []
        self._builder.watch(folder)
        try:
            status = folder.stat()
            if (status.st_dev, status.st_ino) in self._seen and folder.resolve() != self._real_root / prefix:
                self._ignored["links to a folder that is already included"] += 1
                return []
            self._seen.add((status.st_dev, status.st_ino))
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: os.fsencode(entry.name))
        except OSError as error:
            if not prefix:
                raise
            self._builder.watch_failed(folder, error)
            self._builder.warnings.append(f"The folder {folder} is left out: {error.strerror}.")
            self._unlisted.append(folder)
            return []
        n_before = len(self._builder)
        label = as_indexed(prefix.partition("/")[0])
        subfolders: list[str] = []
        for entry in entries:
            kind = "hidden files and folders" if is_hidden(entry.name) else self._classify(entry)
            if has_run and was_written_by_run(entry.name):
                self._ignored["outputs of the run in this folder"] += 1
            elif kind == "wanted":
                self._builder.add(as_indexed(prefix + entry.name), label)
            elif kind == "folder":
                (links if entry.is_symlink() else subfolders).append(f"{prefix}{entry.name}/")
            else:
                if entry.name in METADATA_FILES:
                    self._metadata.append(prefix + entry.name)
                else:
                    self._ignored[kind] += 1
                if not is_hidden(entry.name) and _CONTAINER.fullmatch(entry.name):
                    self._shards.append(prefix + entry.name)
        if count := len(self._builder) - n_before:
            self._counts[folder.parent].append(count)
        return subfolders

    def _classify(self, entry: os.DirEntry[str]) -> str:
        """Either "wanted", "folder" or the reason for ignoring the entry."""
        ending = suffix(entry.name)
        try:
            if entry.is_dir():
                return "folder"
            if not entry.is_file():
                entry.stat()  # Raises why a link is broken.
                return "special files"
            if ending in self._media.suffixes:
                return "wanted"
            is_sidecar = ending in _SIDECARS or entry.name == "DICOMDIR"
            if self._media == IMAGES and not is_sidecar and sniff(read_file(entry.path, 0, SNIFFED_BYTES)):
                return "wanted"
        except OSError as error:
            self._builder.watch_failed(entry.path, error)
            if ending in self._media.suffixes:
                self._unopened.append(entry.path)
            return "broken links" if entry.is_symlink() else "files that cannot be opened"
        return f".{ending[:20]} files" if ending else "files without an extension"


def expand_pattern(pattern: Path) -> list[Path]:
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
    """Expands braces as shells and WebDataset do."""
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
    """The entries of a folder that a wildcard matches. Work folders and a run's own files are never among them."""
    names = glob.glob(pattern, root_dir=folder)  # noqa: PTH207
    if names and is_work_folder(folder):
        names = [name for name in names if not was_written_by_run(name)]
    return [path for name in names if not is_work_folder(path := folder / name)]
