"""The reference trainer's `ImageNet:split=...:root=...` and `ImageNet22k:root=...` strings and layouts."""

import collections
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jssl.data.config import DataConfig
from jssl.data.sources.base import Source, read_file
from jssl.data.sources.folder import FileSource, open_reachable
from jssl.data.sources.index import IndexBuilder, cached_index
from jssl.data.sources.tar import LabelMembers, finished_tars, samples_in
from jssl.errors import UsageError, require

DATASET_STRING = re.compile(r"(ImageNet|ImageNet22k|ADE20K|CocoCaptions|NYU)(:.*)?")

_BLOCK = 512
_DAMAGED_IN_22K = "n06470073_47249.JPEG"


def open_imagenet(text: str, config: DataConfig) -> Source:
    """Uses the reference's index under `extra` if it is there, and otherwise looks at the files."""
    name, *pairs = text.split(":")
    require(name.startswith("ImageNet"), f"{name} is not read by name. Give the folder that holds its images.")
    options = dict(pair.partition("=")[::2] for pair in pairs)
    form = "ImageNet:split=TRAIN:root=FOLDER" if name == "ImageNet" else "ImageNet22k:root=FOLDER"
    require(
        options.get("root") and set(options) <= {"root", "extra", "split"},
        f"{text} must have the form {form}, with an optional :extra=FOLDER.",
    )
    root = Path(options["root"]).expanduser().absolute()
    extra = Path(options.get("extra") or root).expanduser().absolute()
    require(root.is_dir(), f"{root} is not a folder. Correct root= in {text}.")
    if name == "ImageNet22k":
        index = cached_index((name, root, extra), lambda b: _index_22k(root, extra / "entries.npy", b))
        return finished_tars(index, config.has_old_reading)
    split = options.get("split", "").upper()
    require(split in ("TRAIN", "VAL", "TEST"), f"{text} needs split=TRAIN, VAL or TEST.")
    folder = root / split.lower()
    entries = extra / f"entries-{split}.npy"
    require(folder.is_dir(), f"{folder} is not a folder. Correct root= in {text}.")
    if not entries.is_file():
        return open_reachable(folder, config)
    return FileSource(cached_index((name, entries), lambda b: _index_1k(entries, split, b)), folder, name)


def _index_1k(entries: Path, split: str, builder: IndexBuilder) -> None:
    builder.watch(entries)
    for number, wnid in _columns(entries, "actual_index", "class_id"):
        if split == "TEST":
            builder.add(f"ILSVRC2012_test_{number:08d}.JPEG")
        else:
            file = f"{wnid}_{number}.JPEG" if split == "TRAIN" else f"ILSVRC2012_val_{number:08d}.JPEG"
            builder.add(f"{wnid}/{file}", wnid)


def _index_22k(root: Path, entries: Path, builder: IndexBuilder) -> None:
    builder.watch(root)
    builder.watch(entries)
    paths = sorted(path for path in root.glob("*.tar") if not path.name.startswith("."))
    builder.extra["shards"] = list(map(os.fspath, paths))
    for path in paths:
        builder.watch(path)
    if entries.is_file():
        shards = {path.stem: shard for shard, path in enumerate(paths)}
        last_headers: dict[str, int] = {}
        for wnid, name, start, end in _columns(entries, "class_id", "filename", "start_offset", "end_offset"):
            if wnid not in shards:
                raise UsageError(f"{entries} names {wnid}.tar, which is not in {root}. Copy it, or leave out extra=.")
            builder.add(name, wnid, (shards[wnid], start + _BLOCK, max(end - start - _BLOCK, 0)))
            last_headers[wnid] = max(start, last_headers.get(wnid, 0))
        for wnid, start in last_headers.items():  # The tars are not scanned, but a download fills this part last.
            if not any(read_file(paths[shards[wnid]], start, _BLOCK)):
                builder.extra.setdefault("unfilled", os.fspath(paths[shards[wnid]]))
        return
    no_labels = LabelMembers(None, lambda _: None)  # The name of its tar is each image's class.
    for shard, path in enumerate(paths):
        for name, member, _ in samples_in(path, no_labels, builder, collections.Counter()):
            if name != _DAMAGED_IN_22K:
                builder.add(name, path.stem, (shard, member.offset_data, member.size))


def _columns(path: Path, *names: str) -> Iterator[tuple[Any, ...]]:
    try:
        table = np.lib.format.open_memmap(path, mode="r")[list(names)]
    except (ValueError, KeyError, IndexError, EOFError) as error:
        raise UsageError(f"{path} is not the reference's index ({error}). Leave out extra= to do without.") from error
    for start in range(0, len(table), 2**16):
        yield from table[start : start + 2**16].tolist()
