"""Uncompressed tar shards. As in WebDataset, members that share a name but for their extensions are one sample."""

import collections
import json
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jssl.data.labels import BLANK, cell_text, label_text
from jssl.data.pixels.decode import SUFFIXES
from jssl.data.sources.base import read_file
from jssl.data.sources.folder import count_note, is_hidden, suffix
from jssl.data.sources.index import Index, IndexBuilder, ShardedSource, cached_index
from jssl.errors import UsageError, require

_BESIDE = "masks and arrays beside an image"
_LARGEST_LABEL = 2**20
_MOST_PADDING = 2**20
_SIDE_IMAGES = {"mask", "seg", "label", "labels", "depth", "thumb"}  # As in 0001.mask.png beside 0001.jpg.

_WrittenLabel = str | list[str]


class LabelMembers(NamedTuple):
    """Where a sample's label is, besides in its .cls member."""

    extension: str | None  # Of a member that holds it in the place of .cls.
    choose_key: Callable[[Iterable[str]], str | None]  # Picks it among the keys of a .json member.


class TarSource(ShardedSource):
    """An entry's place is its shard, its offset and its size."""

    kind = "tar"

    def record(self, index: int) -> bytes:
        shard, offset, size = self.index.place(index)
        return read_file(self.shard(shard), offset, size)


class TarContents(NamedTuple):
    has_labels: bool  # Whether any sample has one label.
    has_masks: bool
    top_folders: set[str]  # With "" if an image lies in none.


def index_tars(builder: IndexBuilder, paths: Sequence[Path], label_members: LabelMembers) -> TarContents:
    """Adds each sample's image, with the label that its other members give it."""
    ignored: collections.Counter[str] = collections.Counter()
    builder.extra["shards"] = list(map(os.fspath, paths))
    has_labels = False
    top_folders = set()
    for shard, path in enumerate(paths):
        builder.watch(path)
        for name, member, label in samples_in(path, label_members, builder, ignored):
            place = shard, member.offset_data, member.size
            if isinstance(label, list):
                builder.add(name, None, place, label)
            else:
                builder.add(name, label, place)
                has_labels |= label is not None
            top_folders.add(name.partition("/")[0] if "/" in name else "")
    builder.notes += count_note(ignored)
    return TarContents(has_labels, _BESIDE in ignored, top_folders)


def finished_tars(index: Index, has_old_reading: bool) -> TarSource:
    """Refuses the index of an unfinished download, unless a stored run began on it."""
    unfilled = index.extra.get("unfilled")
    require(
        has_old_reading or not unfilled,
        f"{unfilled} has a long run of zeros in the place of members, as an unfinished download does. Copy it again "
        "or, if it is whole, pack its files into a new tar.",
    )
    return TarSource(index)


def open_members(paths: Sequence[Path], has_old_reading: bool) -> TarSource:
    """Every picture and array, also those beside an image. Each name starts with its shard's, if there are several."""

    def build(builder: IndexBuilder) -> None:
        builder.extra["shards"] = list(map(os.fspath, paths))
        root = os.path.commonpath([path.parent for path in paths])
        for shard, path in enumerate(paths):
            builder.watch(path)
            prefix = f"{path.relative_to(root).with_suffix('')}/" if len(paths) > 1 else ""
            for number, part in enumerate(_parts(_members(path, builder))):
                found = {_name(member.name): member for member in part}
                for name, member in sorted(found.items()):
                    content = found.get(_name(member.linkname), member) if member.islnk() else member
                    if content.isfile() and suffix(name) in SUFFIXES and not any(map(is_hidden, name.split("/"))):
                        joined = f"{number + 1}/" if number else ""
                        builder.add(prefix + joined + name, None, (shard, content.offset_data, content.size))

    return finished_tars(cached_index(("members", *paths), build), has_old_reading)


def _members(path: Path, builder: IndexBuilder) -> list[tarfile.TarInfo]:
    """All members of a tar. tarfile takes a damaged header, or a cut, for the archive's end. So what follows an end
    must be zeros, or another archive that `cat` has joined on."""
    members: list[tarfile.TarInfo] = []
    with path.open("rb") as file:
        while True:
            start = file.tell()
            try:
                with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
                    members += archive.getmembers()
                if start and archive.offset == start:
                    raise tarfile.ReadError("a damaged header")
            except tarfile.TarError as error:
                cause = f"{error} at byte {start:,}, after {len(members):,} members" if start else error
                raise UsageError(
                    f"{path} is not a whole, uncompressed tar file ({cause}). Unpack it, or copy it again."
                ) from error
            file.seek(archive.offset)
            zeros, more = _skip_zeros(file)
            # Two blocks of zeros end an archive. Many more are what a download leaves of a file that it never filled.
            if not 2 * tarfile.BLOCKSIZE <= zeros <= _MOST_PADDING and (zeros or not more):
                builder.warnings.append(
                    f"{path} has no proper end after its {len(members):,} members, so it may have been cut short or "
                    "damaged. Compare it with the original."
                )
            if zeros > _MOST_PADDING:
                builder.extra.setdefault("unfilled", os.fspath(path))
            if not more:
                return members


def _skip_zeros(file: BinaryIO) -> tuple[int, bool]:
    """Moves to the next block that holds anything. Returns the bytes passed, and whether there is such a block."""
    start = file.tell()
    rest = b""
    while not rest and (chunk := file.read(2**16)):
        rest = chunk.lstrip(b"\0")
    zeros = (file.tell() - len(rest) - start) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
    file.seek(start + zeros)
    return zeros, bool(rest)


def samples_in(
    path: Path, label_members: LabelMembers, builder: IndexBuilder, ignored: collections.Counter[str]
) -> Iterator[tuple[str, tarfile.TarInfo, _WrittenLabel | None]]:
    """Each image's name, its member and its label. A name that is met again gets a number."""
    met: collections.Counter[str] = collections.Counter()
    for part in _parts(_members(path, builder)):
        for name, member, label in _samples(path, part, label_members, ignored):
            met[name] += 1
            yield name if met[name] == 1 else f"{name} ({met[name]})", member, label
    if repeated := [name for name, count in met.items() if count > 1]:
        builder.warnings.append(
            f"{path} holds {len(repeated):,} names more than once, such as {repeated[0][:200]!r}. Each is read as an "
            "image of its own, as in shards that were joined. If the later ones replace the earlier, unpack it."
        )


def _name(path: str) -> str:
    return path.removeprefix("./").lstrip("/")


def _parts(members: list[tarfile.TarInfo]) -> list[list[tarfile.TarInfo]]:
    """The shards that were joined into one tar, if names of images repeat. Each ends before a name that it has
    already."""
    images = [_name(member.name) for member in members if member.isfile() and suffix(member.name) in SUFFIXES]
    if len(set(images)) == len(images):
        return [members]
    parts: list[dict[str, tarfile.TarInfo]] = [{}]
    for member in members:
        if _name(member.name) in parts[-1] and member.isfile():
            parts.append({})
        parts[-1].setdefault(_name(member.name), member)
    return [list(part.values()) for part in parts]


def _samples(
    path: Path, members: list[tarfile.TarInfo], label_members: LabelMembers, ignored: collections.Counter[str]
) -> Iterator[tuple[str, tarfile.TarInfo, _WrittenLabel | None]]:
    images: dict[str, tarfile.TarInfo] = {}
    labels: dict[str, _WrittenLabel] = {}
    for member in members:
        name = _name(member.name)
        if member.isdir():
            continue
        if member.islnk() and (target := images.get(_name(member.linkname))):
            member = target
        if not member.isfile() or member.issparse() or any(map(is_hidden, name.split("/"))):
            ignored["hidden or special members"] += 1
        elif suffix(name) in SUFFIXES:
            images[name] = member
        elif suffix(name) in ("cls", "json", label_members.extension) and member.size <= _LARGEST_LABEL:
            if label := _label(read_file(path, member.offset_data, member.size), suffix(name), label_members):
                labels[name.rpartition(".")[0]] = label
        else:
            ignored[f".{suffix(name)[:20]} members"] += 1
    # 1.input.jpg has the label of 1.output.cls, unless dots are part of the names, as in scan.07.png and scan.07.cls.
    stems = {stem for name in images for stem in _stems(name)[:-1]}
    dotted = {_key(stem) for stem in labels if stem in stems}
    by_key = {_key(stem): label for stem, label in labels.items() if _key(stem) not in dotted}
    pictures = {_key(name) for name in images if not _is_side_image(name)}
    for name in sorted(images, key=lambda name: name.split("/")):
        if _is_side_image(name) and _key(name) in pictures:
            ignored[_BESIDE] += 1
        else:
            yield name, images[name], by_key.get(_key(name)) or next(filter(None, map(labels.get, _stems(name))), None)


def _stems(name: str) -> list[str]:
    """The name, and then the name without ever more of its extensions."""
    key = _key(name)
    endings = name[len(key) :].split(".")
    return [key + ".".join(endings[:count]) for count in range(len(endings), 0, -1)]


def _key(name: str) -> str:
    """The name of a member's sample, which has no extension."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _is_side_image(name: str) -> bool:
    return suffix(name) == "npy" or bool(_SIDE_IMAGES & set(name.removeprefix(_key(name)).lower().split(".")))


def _label(content: bytes, ending: str, label_members: LabelMembers) -> _WrittenLabel | None:
    if ending != "json":
        return label_text(content) if label_members.extension in (None, ending) else None
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    value = fields.get(label_members.choose_key(fields))
    return list(map(cell_text, value or BLANK)) if isinstance(value, list) else label_text(value)
