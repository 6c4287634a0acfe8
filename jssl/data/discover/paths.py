"""From a path to its sources: recognises what kind of data it names, and asks the other modules for the layout."""

import contextlib
import dataclasses
import logging
import re
from pathlib import Path
from typing import Literal, cast

from jssl.data.config import FOLDER_LABELS, DataConfig
from jssl.data.discover.arrays import array_path, is_stack, open_array, without_label_files
from jssl.data.discover.file_names import select_files
from jssl.data.discover.hub import are_illustrations, gives_labels, open_metadata, shards_in
from jssl.data.discover.labels import has_several_labels, joined_by_spaces
from jssl.data.discover.layout import Discovered, Layout
from jssl.data.discover.lists import open_list
from jssl.data.discover.references import open_referenced
from jssl.data.discover.shards import open_records, open_tables, open_tars, table_lists_files
from jssl.data.discover.splits import held_out_shards
from jssl.data.pixels.decode import SNIFFED_BYTES, SUFFIXES, sniff
from jssl.data.sources.base import Source, read_file
from jssl.data.sources.described import DescribedFiles
from jssl.data.sources.folder import (
    IMAGES,
    STILL_SUFFIXES,
    VIDEO_SUFFIXES,
    FileSource,
    Media,
    container_kind,
    expand_pattern,
    open_folder,
    open_images,
    open_path_array,
    open_reachable,
    require_reachable,
    suffix,
)
from jssl.data.sources.imagenet import DATASET_STRING, open_imagenet
from jssl.data.sources.index import IndexedSource
from jssl.data.sources.lists import LIST_SUFFIXES, ListedFiles
from jssl.data.sources.records import PACK_MANIFEST, packed_shards
from jssl.data.sources.table_files import is_table
from jssl.data.sources.user_source import UserSource, names_user_source
from jssl.errors import UsageError, require
from jssl.user_code import UserCode

log = logging.getLogger(__name__)

_SAMPLES = {
    f"sample:fashion-mnist/{split}": Path(__file__).parents[1] / f"samples/fashion-mnist/{split}-images-idx3-ubyte.gz"
    for split in ("train", "test")
}
_ADVICE = {
    r"t?gz|t?bz2|t?xz|zst|zip|7z|rar": "is compressed, which rules out random access. Unpack it",
    r"npz": "is an archive of arrays, which cannot be mapped. Save the images with numpy.save",
    r"xlsx?|ods": "is a workbook. Save the list as CSV",
    r"tfrecords?(-\d+-of-\d+)?": "is a TFRecord file, which has no random access. Prepare it as ArrayRecord",
    r"pkl|pickle|pt|pth": "is a pickle, which could run code. Save the images as files or with numpy.save",
}

Shards = Literal["training", "scored", "all"]  # Which of them a folder gives, if it has shards of several splits.


def discover(text: str, config: DataConfig, shards: Shards = "training") -> list[Discovered]:
    """What one path names. That is one source, except where each of several files is a source of its own."""
    if names_user_source(text):
        return [_open_user_source(text)]
    opened = _open(text, config, shards)
    found = [item for item in opened if len(item.source)]
    require(found, f"{text} holds no images. Name a folder with images in it, at any depth, or a list or shards.")
    return found


def discover_videos(text: str, config: DataConfig) -> list[Discovered]:
    """The videos that a path names. A list may name stills too. In a folder they tend to be thumbnails."""
    if names_user_source(text):
        return [_open_user_source(text)]
    path = local_path(text)
    require(path.exists(), f"{path} does not exist. Correct the path.")
    ending = suffix(path.name) if path.is_file() else None
    as_videos = dataclasses.replace(config, drop_masks=False, channels=1)  # They are neither masks nor bands.
    if path.is_dir():
        videos = Media("video", VIDEO_SUFFIXES)
        source = open_reachable(path, config, videos)
        if len(source):
            return _described(source, as_videos, videos)
    elif ending in VIDEO_SUFFIXES:
        source = open_images([path])
    elif ending == "npy":
        source = open_path_array(path)
    else:
        require(ending not in ("xls", "xlsx", "ods"), f"{path} is a workbook. Save the list as CSV.")
        require(
            ending in LIST_SUFFIXES or is_table(path),
            f"{path} is no folder and no list. Name a folder with a subfolder for each class, or a .csv or .txt file "
            "with a path and a label on each line.",
        )
        source = open_list(path, config, Media("video", VIDEO_SUFFIXES | STILL_SUFFIXES))
    require(len(source), f"{text} holds no videos. For images, use --config=probe_image.")
    return [_selected(source, as_videos)]


def local_path(text: str) -> Path:
    require(not re.match(r"\w+://", text), f"{text} is not a local path. Mount or copy the data, and name that folder.")
    return Path(text).expanduser().absolute()


def _open(text: str, config: DataConfig, wanted: Shards) -> list[Discovered]:
    path = local_path(text)
    if path.is_dir():
        return _open_folders([path], config, wanted)
    if path.exists():
        return _open_files([path], config)
    if text.startswith("sample:"):
        require(text in _SAMPLES, f"{text} is not bundled. The samples are {' and '.join(_SAMPLES)}.")
        return _open_files([_SAMPLES[text]], config)
    if DATASET_STRING.fullmatch(text):
        return [_with_labels(open_imagenet(text, config), Layout())]
    file, inner = array_path(text)
    if inner and file.is_file():
        return [_with_labels(*open_array(file, "hdf5", config, inner))]
    paths = expand_pattern(path)
    if all(path.is_dir() for path in paths):
        return _open_folders(paths, config, wanted)
    return _open_files([path for path in paths if not path.is_dir()], config)


def _open_folders(paths: list[Path], config: DataConfig, wanted: Shards) -> list[Discovered]:
    unpacked = {path: open_folder(path) for path in paths if not (path / PACK_MANIFEST).is_file()}
    require_reachable(list(unpacked.values()), config)
    found = []
    for path in paths:
        if path in unpacked:
            found += _open_folder(path, unpacked[path], config, wanted)
        else:
            found.append(_selected(open_records(packed_shards(path), config), config))
    return found


def _open_folder(path: Path, images: FileSource, config: DataConfig, wanted: Shards) -> list[Discovered]:
    """A folder stands for its images, or for its shards if it has more of those."""
    shards = shards_in(images, config)
    if len(shards) <= len(images) and (config.has_old_reading or not are_illustrations(images, shards)):
        if not _holds_stacks(images):
            return _described(images, config, IMAGES) if len(images) else []
        shards = [Path(name) for name in map(images.name, range(len(images))) if is_stack(name)]
    # A download holds its test split too, which must not slip into training.
    splits = held_out_shards(shards, path, config.has_old_splits)
    training = sorted(set(shards) - set(splits))
    if wanted == "all":
        return _open_files(shards, config)
    if not (splits and training):
        return _open_files(training or shards, config)
    if wanted == "scored":
        scored = "val" if "val" in splits.values() else "test"
        return _open_files(sorted(shard for shard, split in splits.items() if split == scored), config)
    message = "%s: left out %d files of test or validation splits, such as %s. A pattern selects them."
    log.info(message, path, len(splits), next(iter(splits)).name)
    found = _open_files(training, config)
    return [Discovered(source, dataclasses.replace(layout, held_out_in=str(path))) for source, layout in found]


def _described(files: FileSource, config: DataConfig, media: Media) -> list[Discovered]:
    """A folder's files, with the labels and columns that its metadata gives them."""
    wants_folders = config.label_column == FOLDER_LABELS
    lists = [] if config.has_old_reading else open_metadata(files, config, media)
    if not lists:
        return [_selected(files, config)]
    found = [_selected(listed, config) for listed in lists]
    # Only the rows tell masks from images and one span of a video from another, or give pixel sizes.
    forms = [listed.format for listed in lists]
    needs_rows = any(x.masks or x.span or (config.pixel_size and x.pixel_size is not None) for x in forms)
    if needs_rows and files.index.extra["metadata"] and not wants_folders:
        return found
    has_labels = not wants_folders and bool(config.label_column or gives_labels(files, lists))
    described = DescribedFiles(files, [cast("IndexedSource", source) for source, _ in found], has_labels)
    if not described.n_listed:
        return [_selected(files, config)]
    source, layout = _selected(described, config)
    if has_labels:
        layout = dataclasses.replace(
            layout,
            label_columns=found[0].layout.label_columns,
            has_several_labels=any(of_list.has_several_labels for _, of_list in found),
        )
    return [Discovered(source, layout)]


def _holds_stacks(images: FileSource) -> bool:
    """Whether a folder's files are arrays of many images. A .npy file is one image, unless its shape says otherwise."""
    first_names = [images.name(number) for number in range(min(len(images), 4))]
    return bool(first_names) and first_names[0].endswith(".npy") and any(map(is_stack, first_names))


def _open_files(paths: list[Path], config: DataConfig) -> list[Discovered]:
    paths = without_label_files(paths)
    kinds = {kind_of(path): path for path in paths}
    require(
        len(kinds) == 1,
        f"{' and '.join(map(str, kinds.values()))} are of different kinds. Select one, as in FOLDER/*.tar.",
    )
    (kind,) = kinds
    sources: list[IndexedSource]
    match kind:
        case "tar":
            sources = [open_tars(paths, config)]
        case "table" if not table_lists_files(paths[0]):
            sources = [open_tables(paths, config)]
        case "records":
            sources = [open_records(paths, config)]
        case "image":
            sources = [open_images(paths)]
        case "list" | "table":
            lists = (open_list(path, config, reads_references=not config.has_old_reading) for path in paths)
            return [_listed(source, config) for source in lists if len(source)]
        case _:
            return [_with_labels(*open_array(path, kind, config)) for path in paths]
    return [_selected(source, config) for source in sources if len(source)]


def _listed(source: ListedFiles, config: DataConfig) -> Discovered:
    has_references = source.index.extra["has_references"]
    return open_referenced(source, config, _selected) if has_references else _selected(source, config)


def kind_of(path: Path) -> str:
    """The kind of data in a file: a key of `CONTAINERS`, "list", "npy" or "image"."""
    ending = suffix(path.name)
    require(path.is_file(), f"{path} is not a regular file. Save its contents to one.")
    if kind := container_kind(path.name):
        return kind
    if ending in LIST_SUFFIXES:
        return "list"
    if ending == "npy":
        return "npy"
    if ending in SUFFIXES or sniff(read_file(path, 0, SNIFFED_BYTES)):
        return "image"
    for pattern, advice in _ADVICE.items():
        require(not re.fullmatch(pattern, ending), f"{path} {advice}.")
    raise UsageError(
        f"{path} is of no known kind. Name a folder of images, a .csv, .jsonl or .txt list, .tar, .parquet, .arrow or "
        ".array_record shards, a .npy or .h5 array, or the binary files of CIFAR or MNIST."
    )


def _open_user_source(text: str) -> Discovered:
    source = UserSource(UserCode(text, "the source"))
    has_masks = False
    with contextlib.suppress(OSError):
        has_masks = source.mask(0) is not None
    return _with_labels(source, Layout(has_masks=has_masks))


def _selected(source: IndexedSource, config: DataConfig) -> Discovered:
    """Reads what the names of a source's files and labels say."""
    layout = Layout().with_findings(source.index)
    keeps_spaces = _keeps_spaces(source, config)
    selection = select_files(source, config, keeps_spaces)
    if selection is None:
        return Discovered(source, layout) if keeps_spaces else _with_labels(source, layout)
    layout = layout.with_findings(selection.index)
    has_one_label = keeps_spaces or selection.is_relabelled
    return Discovered(selection, layout) if has_one_label else _with_labels(selection, layout)


def _keeps_spaces(source: IndexedSource, config: DataConfig) -> bool:
    """Whether `apple pie` is one class although `apple` and `pie` are classes too. It is if a folder has that name, if
    the hub's list of classes has it, or if the config says so."""
    if config.has_old_reading or config.multi_label or not (joined := joined_by_spaces(source.table)):
        return False
    image = int((source.table.labels == source.table.classes.index(joined[0])).argmax())
    is_folder = joined[0] in source.index.name(image).split("/")[:-1]
    return is_folder or config.multi_label is False or source.index.extra.get("names_its_classes", False)


def _with_labels(source: Source, layout: Layout) -> Discovered:
    return Discovered(source, dataclasses.replace(layout, has_several_labels=has_several_labels(source.table)))
