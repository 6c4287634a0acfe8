"""The index of a source: built once, kept in the cache folder, and memory-mapped by every process that reads it.

Any number of processes on any hosts may fill the cache at once. Locks only spare them the same work: on many cluster
file systems a lock excludes nobody on another host.
"""

import array
import contextlib
import dataclasses
import errno
import fcntl
import functools
import hashlib
import itertools
import json
import logging
import os
import shutil
import tempfile
import time
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jssl import files
from jssl.data.identity import index_identity
from jssl.data.labels import LabelSets, LabelTable, sorted_classes
from jssl.data.sources.base import Source, without_cached
from jssl.errors import UsageError

log = logging.getLogger(__name__)

_VERSION = 10  # Part of every cache folder's name: a new form of index or a new rule of discovery starts afresh.

_REPORT_SECONDS = 15
_GRACE_SECONDS = 30 * 86400  # A job that is still running may start workers on an older index.


class IndexBuilder:
    """Collects entries in flat arrays, at about 12 bytes each and their names."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []  # Logged whenever the index is opened.
        self.extra: dict[str, Any] = {}  # What the source wants to find again. It must suit JSON.
        self.stamps: dict[str, list[int]] = {}
        self.forbidden: list[str] = []
        self._names = bytearray()
        self._ends = array.array("q", [0])
        self._labels = array.array("i")
        self._places = array.array("q")
        self._classes: dict[str | None, int] = {None: 0}
        self._renamed: list[str | None] = []
        self._lists: dict[tuple[str, ...], int] = {}
        self._list_codes = array.array("i")  # Up to the last entry that has a list.
        self._reported = time.monotonic()

    def __len__(self) -> int:
        return len(self._labels)

    def watch(self, path: str | Path) -> None:
        """The index is stale once this file or folder changes. Call it before reading."""
        self.stamps[os.fspath(path)] = _stamp(path)

    def watch_failed(self, path: str | Path, error: OSError | None = None) -> None:
        """The index is stale once this path, which is missing or gave `error`, may have become readable."""
        if error is None or error.errno in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
            self.watch(path)
        elif isinstance(error, PermissionError):  # Joining a group changes nothing about the file.
            self.watch(path)
            self.forbidden.append(os.fspath(path))
        else:
            self.stamps[os.fspath(path)] = [-1]  # A fault that may pass: no stamp equals this one.

    def add(
        self, name: str, label: str | None = None, place: Sequence[int] = (), labels: Sequence[str] | None = None
    ) -> None:
        """Adds an entry. `place` says where its bytes are, in as many numbers as the source needs. `labels` overrules
        `label`, except in the index's identity."""
        if labels is not None:
            self._list_codes.extend(itertools.repeat(-1, len(self) - len(self._list_codes)))
            self._list_codes.append(self._lists.setdefault(tuple(labels), len(self._lists)))
        self._names += name.encode("utf-8", "surrogateescape")
        self._ends.append(len(self._names))
        self._labels.append(self._classes.setdefault(label or None, len(self._classes)))
        self._places.extend(place)
        if len(self._labels) % 4096 == 0 and time.monotonic() > self._reported + _REPORT_SECONDS:
            self._reported = time.monotonic()
            log.info("Indexing: %s entries so far", f"{len(self):,}")

    def relabel(self, label_of: Callable[[str], str | None]) -> None:
        """Replaces every label by one that follows from the entry's name."""
        for i in range(len(self)):
            label = label_of(self._names[self._ends[i] : self._ends[i + 1]].decode("utf-8", "surrogateescape"))
            self._labels[i] = self._classes.setdefault(label or None, len(self._classes))

    def rename(self, class_of: Callable[[list[str]], list[str | None]]) -> None:
        """Turns all labels into class names at once, for a source in which they explain each other. Call it last."""
        self._renamed = [None, *class_of(list(filter(None, self._classes)))]

    def save(self, home: Path) -> "Index":
        """Writes the index into a folder of `home` that is named after its contents."""
        # macOS spells accented names in another normal form than the lists that name them.
        met = [name and unicodedata.normalize("NFC", name) for name in self._renamed or self._classes]
        classes = sorted_classes({name for name in met if name})
        position = {name: i for i, name in enumerate(classes)}
        self._note_near_duplicates(classes)
        renumbering = np.array([position[name] if name else -1 for name in met], np.int32)
        arrays: dict[str, np.ndarray] = {
            "names": np.frombuffer(self._names, np.uint8),
            "ends": np.frombuffer(self._ends, np.int64),
            "labels": renumbering[np.frombuffer(self._labels, np.int32)],
            "places": np.frombuffer(self._places, np.int64),
        }
        facts: dict[str, object] = {
            "identity": index_identity(classes, *arrays.values()),
            "classes": classes,
            "notes": self.notes,
            "warnings": self.warnings,
            "extra": self.extra,
        }
        if self._lists:
            codes = np.frombuffer(self._list_codes, np.int32)
            codes = np.pad(codes, (0, len(self) - len(codes)), constant_values=-1)
            table = LabelTable.of(classes, arrays["labels"]).with_lists(list(self._lists), codes)
            arrays["lists"] = table.label_sets.codes
            facts["lists"] = table.label_sets.sets
            facts["has_lists"] = table.has_lists
            facts["lists_digest"] = hashlib.sha256(arrays["lists"].data).hexdigest()
        facts["checksum"] = _checksum(arrays)
        text = json.dumps(facts)

        def fill(folder: Path) -> None:
            for key, values in arrays.items():
                np.save(folder / f"{key}.npy", values)
            (folder / "facts.json").write_text(text)

        # A damaged copy is passed over and not mended, since others may be doing the same.
        folders = (home / f"{_text_digest(text)}-{n}" for n in itertools.count())
        folder = next(folder for folder in folders if not folder.exists() or Index(folder).is_whole())
        write_once(folder, fill)
        return Index(folder)

    def _note_near_duplicates(self, classes: Sequence[str]) -> None:
        spellings: dict[str, str] = {}
        for name in classes:
            other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().strip(" ."), name)
            if other != name:
                self.notes.append(f"{other!r} and {name!r} are separate classes; rename one if they should not be")
                return


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for _, values in sorted(arrays.items()):
        checksum = zlib.crc32(ascii((values.dtype.str, values.shape)).encode(), checksum)
        checksum = zlib.crc32(values.data, checksum)
    return checksum


class Index:
    """The names, labels and places of a source's entries, in the files of one cache folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __getstate__(self) -> dict[str, Any]:
        return without_cached(self)

    def __len__(self) -> int:
        return len(self.arrays["labels"])

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        keys = ["names", "ends", "labels", "places"]
        if "lists" in self.facts:
            keys.append("lists")
        return {key: np.asarray(np.load(self._existing(f"{key}.npy"), mmap_mode="r")) for key in keys}

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        return json.loads(self._existing("facts.json").read_text())

    @property
    def extra(self) -> dict[str, Any]:
        """What the source or its discovery put into `IndexBuilder.extra`."""
        return self.facts["extra"]

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.facts["classes"])

    @property
    def labels(self) -> np.ndarray:
        return self.arrays["labels"]

    def table(self) -> LabelTable:
        table = LabelTable.of(self.classes, self.labels)
        if "lists" not in self.facts:
            return table
        label_sets = LabelSets(table.classes, list(map(tuple, self.facts["lists"])), self.arrays["lists"], False)
        return dataclasses.replace(table, label_sets=label_sets, has_lists=self.facts["has_lists"])

    def is_whole(self) -> bool:
        """Reads every file. The facts hold the arrays' checksum, and the folder's name that of the facts."""
        try:
            has_own_facts = self.folder.name.startswith(_text_digest(self._existing("facts.json").read_text()))
            return has_own_facts and self.facts["checksum"] == _checksum(self.arrays)
        except Exception:  # NumPy's parser of headers raises errors of many types.
            return False

    def name(self, index: int) -> str:
        start, stop = self.arrays["ends"][index : index + 2]
        return self.arrays["names"][start:stop].tobytes().decode("utf-8", "surrogateescape")

    def names(self, first: int = 0, step: int = 1) -> Iterator[str]:
        text = self.arrays["names"].data
        ends = self.arrays["ends"].data
        bounds = zip(ends[first::step], ends[first + 1 :: step], strict=False)
        return (str(text[start:stop], "utf-8", "surrogateescape") for start, stop in bounds)

    def place(self, index: int) -> list[int]:
        return self.arrays["places"].reshape(len(self), -1)[index].tolist()

    def _existing(self, name: str) -> Path:
        if not (path := self.folder / name).exists():
            raise UsageError(f"The data index {self.folder} was deleted while in use. Start again to rebuild it.")
        return path


class IndexColumn(Sequence[str]):
    """One column of a table whose cells are the names of an index, row by row."""

    def __init__(self, table: Index, column: int = 0, width: int = 1) -> None:
        self._table = table
        self._column = column
        self._width = width

    def __len__(self) -> int:
        return len(self._table) // self._width

    def __getitem__(self, row: int) -> str:  # type: ignore[override]
        return self._table.name(range(len(self))[row] * self._width + self._column)

    def __iter__(self) -> Iterator[str]:
        return self._table.names(self._column, self._width)


class IndexedSource(Source):
    """A source with an image for each entry of an index."""

    def __init__(self, index: Index) -> None:
        self.index = index

    def __len__(self) -> int:
        return len(self.index)

    @functools.cached_property
    def table(self) -> LabelTable:
        return self.index.table()

    def indexed_names(self) -> Iterator[str]:
        return self.index.names()

    @property
    def identity(self) -> str:
        return self.index.facts["identity"]

    @property
    def notes(self) -> list[str]:
        return self.index.facts["notes"]


class ShardedSource(IndexedSource):
    """Entries inside the files `extra["shards"]`. The first number of an entry's place says in which."""

    def shard(self, number: int) -> str:
        return self.index.extra["shards"][number]

    def name(self, index: int) -> str:
        return f"{self.shard(self.index.place(index)[0])}:{self.index.name(index)}"

    def listed_name(self, index: int) -> str:
        return f"{self.shard(self.index.place(index)[0])}:{self.entry(index)}"

    def entry(self, index: int) -> str:
        """A name that no other image of its shard has."""
        return self.index.name(index)


def cached_index(key: Sequence[object], build: Callable[[IndexBuilder], None]) -> Index:
    """The index that `build` makes, from the cache unless something that it watched has changed since."""
    with cache_entry(key) as home:
        previous = ""
        index = None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            current = json.loads((home / "current.json").read_text())
            previous = current["folder"]
            unchanged = all(_stamp(path) == stamp for path, stamp in current["stamps"].items())
            if unchanged and not any(os.access(path, os.R_OK) for path in current["forbidden"]):
                index = Index(home / previous)
        if index is None or not index.is_whole():
            index = _rebuild(home, build, previous)
    for warning in index.facts["warnings"]:
        log.warning("%s", warning)
    return index


def _rebuild(home: Path, build: Callable[[IndexBuilder], None], previous: str) -> Index:
    builder = IndexBuilder()
    build(builder)
    try:
        index = builder.save(home)
        current = {"folder": index.folder.name, "stamps": builder.stamps, "forbidden": builder.forbidden}
        files.write_text(home / "current.json", json.dumps(current))
    except OSError as error:
        raise UsageError(
            f"Cannot write the data index to {home}: {error}. Set JSSL_CACHE to a folder with room."
        ) from error
    for old in home.iterdir():
        with contextlib.suppress(OSError):  # Not a folder, or another process has just renamed or removed it.
            if old.name not in (index.folder.name, previous) and old.stat().st_mtime < time.time() - _GRACE_SECONDS:
                shutil.rmtree(old)
    return index


def _stamp(path: str | Path) -> list[int]:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@contextlib.contextmanager
def cache_entry(key: Sequence[object]) -> Iterator[Path]:
    """A folder of the cache, locked so that of many processes one fills it and the others wait."""
    name = hashlib.sha256(ascii((_VERSION, *map(str, key))).encode()).hexdigest()[:24]
    home = files.cache_dir().absolute() / "data" / name
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock = (home / "lock").open("w")
    except OSError as error:
        log.warning("Cannot keep data indexes in %s (%s). Set JSSL_CACHE to a writable folder.", home.parent, error)
        (home := Path(_scratch().name) / name).mkdir(exist_ok=True)
        lock = (home / "lock").open("w")
    with lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield home


def write_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """Makes `folder` with the files that `fill` writes, unless it exists. Of several writers the first wins: on NFS,
    replacing a file would kill the processes that have mapped it on other hosts."""
    if folder.is_dir() and any(folder.iterdir()):
        return
    try:
        with files.atomic(folder) as partial:
            partial.mkdir()
            fill(partial)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="jssl-index-")
