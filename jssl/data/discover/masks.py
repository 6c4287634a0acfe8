"""Finds the segmentation masks or depths that belong to a path, wherever users keep them."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from jssl import files
from jssl.data.discover.arrays import (
    ARRAY_SUFFIXES,
    MaskArray,
    array_path,
    choose_split,
    find_mask_array,
    is_array,
    open_paired_array,
)
from jssl.data.discover.hub import metadata_by_split, metadata_in
from jssl.data.discover.layout import either
from jssl.data.discover.lists import open_list
from jssl.data.discover.pairing import Matches
from jssl.data.discover.pairs import Pairing, PairRequest, Pairs, pair_by_names, paired
from jssl.data.discover.paths import kind_of, local_path
from jssl.data.discover.splits import split_column, split_lists, split_named
from jssl.data.discover.table_masks import table_pairs
from jssl.data.discover.words import is_second_choice, role_of, stem_of, without_roles
from jssl.data.labels import MISSING_CELLS, find_column
from jssl.data.pixels.decode import SUFFIXES
from jssl.data.sources.base import read_file
from jssl.data.sources.folder import (
    FileSource,
    as_indexed,
    expand_pattern,
    is_hidden,
    locate,
    open_folder,
    open_images,
    open_reachable,
    require_reachable,
    suffix,
)
from jssl.data.sources.index import IndexBuilder, IndexedSource, cached_index
from jssl.data.sources.lists import LIST_SUFFIXES, ListedFiles
from jssl.data.sources.records import PACK_MANIFEST
from jssl.data.sources.table_files import is_table
from jssl.data.sources.tar import open_members
from jssl.data.sources.user_source import MasksOfUserSource, UserSource, names_user_source
from jssl.errors import UsageError, require
from jssl.user_code import UserCode

ADE20K_NAMES = "objectInfo150.txt"

# A folder of images may lie this deep below the one that holds its masks, as `leftImg8bit/train/aachen` does.
_LEVELS = 3
_MOST_ARRAYS = 64  # A folder with more holds one image in each.

_NYU_FOCAL_LENGTH = "518.8"
_VOC_MASKS = "SegmentationClass", "SegmentationClassAug", "SegmentationClassPNG"
_TOOLS_CLASS_FILES = "labelmap.txt", "class_names.txt"  # CVAT and LabelMe export in VOC's layout, with one of these.

# Annotations that are no masks. Drawing them takes choices that change a score, which are the user's to make.

_DRAW = "Write a PNG mask for each image, since overlaps, crowds and rasterising change the score"
_SLICE = "Write each slice as an image with a PNG mask"
_UNPACK = "Write the images and their PNG masks to the folders images/ and masks/"
_BY_SUFFIX = {
    "geojson": ("GeoJSON", _DRAW),
    "shp": ("a shapefile", _DRAW),
    "gpkg": ("a GeoPackage", _DRAW),
    "nii": ("a NIfTI volume", _SLICE),
    "nrrd": ("an NRRD volume", _SLICE),
    "mha": ("a MetaImage volume", _SLICE),
    "mat": ("a MATLAB file", _UNPACK),
}
_BY_CONTENT = {
    "json": {
        "LabelMe JSON": rb'"(shapes|imagePath)"\s*:',
        "GeoJSON": rb'"(FeatureCollection|geometry)"',
        "COCO JSON": rb'"(annotations|segmentation|categories|file_name|licenses)"\s*:',
    },
    "txt": {"a file of YOLO polygons": rb"\A\s*\d+([ \t]+[01](\.\d+)?(e-\d+)?){4}"},
    "xml": {"a file of XML outlines": rb"<(polygon|bndbox|Coordinate|Vertex)\b"},
}
_MOST_FOLDERS = 200
_FROM_EACH = 3
_HEAD = 2**16


def find_pairs(text: str, masks_text: str | None, request: PairRequest) -> Pairs:
    """The images of a path with their masks. `masks_text` names the masks, if the user has. Raises OSError or
    UsageError."""
    if names_user_source(text):
        source = UserSource(UserCode(text, "the source"))
        return Pairs(source, MasksOfUserSource(source), None)
    try:
        return _find_pairs(text, masks_text, request)
    except UsageError:
        if request.wanted == "depth":  # Depths may go by the names of masks, such as `labels/`.
            with contextlib.suppress(UsageError):
                return _find_pairs(text, masks_text, dataclasses.replace(request, wanted="mask"))
        raise


def _find_pairs(text: str, masks_text: str | None, request: PairRequest) -> Pairs:
    path = local_path(text)
    if masks_text and local_path(masks_text) == path:
        masks_text = None
    if not masks_text and (pairs := _open_voc(path, request) or table_pairs(path, request)):
        return pairs
    for given in filter(None, (text, masks_text)):
        _refuse_other_annotations(os.path.expanduser(given))  # noqa: PTH111
    if is_array(text) and (pairs := _open_arrays(text, masks_text, request)):
        return pairs
    if not masks_text and path.is_file() and (suffix(path.name) in LIST_SUFFIXES or is_table(path)):
        return _open_listed(path, request)
    if not masks_text and path.is_dir() and (pairs := _lists_in(path, request) or _arrays_in(path, request)):
        return pairs
    require(
        not text.startswith("sample:") or path.exists(),
        f"{text} has no masks. Name a folder that holds images/ and masks/.",
    )
    images = _open_files(path, request)
    if masks_text:
        pairs = _with_named_masks(images, text, masks_text, request)
    else:
        pairs = pair_by_names(images, None, request) or _from_elsewhere(images, path, request)
    root = next((folder for folder in (path, *path.parents[:2]) if _is_ade20k(folder)), None)
    return dataclasses.replace(pairs, preset="ade20k", root=root) if root else pairs


def _with_named_masks(images: IndexedSource, text: str, masks_text: str, request: PairRequest) -> Pairs:
    masks_path = local_path(masks_text)
    masks = _open_files(masks_path, request)
    if local_path(text).is_file() and masks_path.is_file() and len(images) == len(masks) == 1:
        pairs = paired(images, masks, request, lambda: Pairing(Matches({0: 0}, [], [], [])), "named")
    else:
        pairs = pair_by_names(images, masks, request)
    if pairs:
        return pairs
    _refuse_folder_of_annotations(masks_path)
    require(len(images) and len(masks), f"{masks_text if len(images) else text} holds no pictures. Correct it.")
    raise UsageError(
        f"no image has a mask of its name: the first image is {images.name(0)}, and the first mask "
        f"{masks.name(0)}. Name them alike, or give a list with the columns image,mask."
    )


def _is_ade20k(path: Path) -> bool:
    return path.name == "ADEChallengeData2016" or os.path.isfile(path / ADE20K_NAMES)  # noqa: PTH113


def _open_files(path: Path, request: PairRequest) -> IndexedSource:
    """All pictures that a path names, masks or not."""
    if path.is_dir():
        found = open_reachable(path, request.data)
        shards = [path / name for name in found.index.extra["shards"] if suffix(name) == "tar"]
        return open_members(shards, request.data.has_old_reading) if len(shards) > len(found) else found
    paths = [path] if path.exists() else expand_pattern(path)
    if all(suffix(x.name) == "tar" for x in paths):
        return open_members(paths, request.data.has_old_reading)
    if all(x.is_dir() for x in paths):
        folders = list(map(open_folder, paths))
        require_reachable(folders, request.data)
        paths = [Path(folder.name(i)) for folder in folders for i in range(len(folder))]
    elif path.exists() and kind_of(path) == "list":
        return open_list(path, request.data)
    pictures = [x for x in paths if suffix(x.name) in SUFFIXES]
    require(pictures, f"{path} names no pictures, and no array with masks beside it. Correct the path.")
    return open_images(pictures)


def _from_elsewhere(images: IndexedSource, path: Path, request: PairRequest) -> Pairs:
    """Finds the masks if the path names only the images: in files beside them, or in a folder beside theirs."""
    root = Path(images.root) if isinstance(images, FileSource) else path.parent
    if images.kind == "files":
        parents = sorted({Path(images.name(i)).parent for i in range(len(images))})
        beside = [x for parent in parents for x in sorted(parent.iterdir()) if _is_sidecar(x.name, request)]
        if beside and (pairs := pair_by_names(images, open_images(beside), request)):
            return pairs
    found = {}
    for folder in _mirrored_folders(root, request):
        if pairs := pair_by_names(images, _open_files(folder, request), request):
            found[folder] = pairs
    best = [folder for folder in found if not is_second_choice(os.path.relpath(folder, root))] or list(found)
    require(
        len(best) < 2,
        f"both {' and '.join(map(str, best[:2]))} hold masks of these images. "
        f"Choose with {either(f'masks.{request.split}_path', best)}.",
    )
    if best:
        return found[best[0]]
    if path.is_dir():
        _refuse_folder_of_annotations(path)
    for _, sibling in _mask_folders_near(root, request):
        _refuse_folder_of_annotations(sibling)
    near = [root, root.parent] if role_of(root.name) or split_named(root.name) else [root]
    for file in itertools.islice((file for place in near for file in sorted(place.glob("*json"))), 8):
        _refuse_other_annotations(os.fspath(file))
    require(len(images), f"{path} holds no images. Name a folder that holds images/ and masks/.")
    first = images.name(0)
    last = images.name(len(images) - 1)
    name = "masks" if request.wanted == "mask" else "depth"
    raise UsageError(
        f"found no {name} for the {len(images):,} files from {first} to {last}. Put them in {name}/ beside images/, "
        f"under their images' names; or name their folder with masks.{request.split}_path; or give a list with the "
        f"columns image,{request.wanted}."
    )


def _is_sidecar(name: str, request: PairRequest) -> bool:
    is_picture = suffix(name) in SUFFIXES and not is_hidden(name)
    return is_picture and role_of(stem_of(name)) == request.wanted


def _mirrored_folders(root: Path, request: PairRequest) -> list[Path]:
    """The folders whose path is `root` with one part exchanged for its like among masks: `masks/train` for
    `images/train` or for `train`, and `train_labels` for `train`."""
    mirrored = []
    for ancestor, sibling in _mask_folders_near(root, request):
        below = root.relative_to(ancestor)
        is_alike = without_roles(sibling.name) == without_roles(ancestor.name)
        if not is_alike and (sibling / ancestor.name).is_dir():
            mirrored.append(sibling / ancestor.name / below)
        elif is_alike or not split_named(ancestor.name):
            mirrored.append(sibling / below)
    return [folder for folder in mirrored if folder.is_dir()]


def _mask_folders_near(root: Path, request: PairRequest) -> Iterator[tuple[Path, Path]]:
    """`root` or a folder above it, with each one beside it that may hold its masks."""
    for ancestor in (root, *root.parents)[:_LEVELS]:
        if ancestor.name and role_of(ancestor.name) in (None, "image") and os.access(ancestor.parent, os.R_OK):
            for sibling in sorted(ancestor.parent.iterdir()):
                is_alike = without_roles(sibling.name) in ("", without_roles(ancestor.name))
                if is_alike and role_of(sibling.name) == request.wanted:
                    yield ancestor, sibling


def _open_listed(path: Path, request: PairRequest) -> Pairs:
    """The rows of a list, which need no matching of names."""
    images = open_list(path, dataclasses.replace(request.data, label_column=None))
    column = _mask_column(images, path, request)
    cells = images.cells(column)

    def build(builder: IndexBuilder) -> None:
        builder.watch(path)
        for cell in cells:
            is_empty = not cell or cell in MISSING_CELLS or cell == "None"
            builder.add("" if is_empty else as_indexed(images.path_of(cell)))

    masks = FileSource(cached_index(("listed masks", images.index.folder, column), build), path.parent, "list")
    split = split_column(images.format.columns)
    splits = [split_named(cell) for cell in images.cells(split)] if split else None

    def find() -> Pairing:
        names = list(masks.index.names())
        _refuse_other_annotations(next(filter(None, names), ""))
        pairs = {number: number for number, name in enumerate(names) if name}
        matched = Matches(pairs, [number for number in range(len(names)) if number not in pairs], [], [])
        return Pairing(matched, lambda number, _: splits[number] if splits else None)

    if not (pairs := paired(images, masks, request, find, splits)):
        raise UsageError(f"the column {column} of {path} is empty. Name each image's mask in it.")
    last = images.cells(images.format.columns[-1])[0] if len(images.format.columns) == 3 else ""
    is_nyu = last.startswith(_NYU_FOCAL_LENGTH) or (last[:1].isdecimal() and "nyu" in os.fspath(path).lower())
    return dataclasses.replace(pairs, preset="nyu" if is_nyu and request.wanted == "depth" else None)


def _lists_in(path: Path, request: PairRequest) -> Pairs | None:
    """A folder with a list of pairs for each split, as NYU's root has `nyu_train.txt` and `nyu_test.txt`, or with
    the hub's metadata."""
    lists = {} if request.data.has_old_splits else split_lists(path)
    if not request.data.has_old_reading:
        if own := metadata_in(path):
            with contextlib.suppress(UsageError):  # It may hold only labels or captions.
                return _open_listed(own, request)
        lists = lists or metadata_by_split(path)
    if not lists:
        return None
    try:
        train = _open_listed(lists["train"], request)
        val = _open_listed(lists.get("val") or lists["test"], request)
    except UsageError:  # They list something else, such as names alone.
        return None
    return dataclasses.replace(train if request.split == "train" else val, has_splits=True)


def _mask_column(images: ListedFiles, path: Path, request: PairRequest) -> str:
    table = images.table
    known = ", ".join(table.columns)
    if wanted := request.config.column:
        if (found := find_column(table.columns, wanted)) is None:
            raise UsageError(f"masks.column is {wanted!r}, but {path} has only the columns {known}.")
        return found
    other = "depth" if request.wanted == "mask" else "mask"
    fitting = [name for name in table.mask_columns if role_of(name) != other]
    if named := [name for name in fitting if role_of(name) == request.wanted] or fitting:
        best = [name for name in named if not is_second_choice(name)] or named
        require(
            len(best) == 1 or request.data.has_old_reading,
            f"{path} has several columns of {request.wanted}s. Choose with {either('masks.column', best)}.",
        )
        return best[0]
    for name in images.format.columns:
        _refuse_other_annotations(images.cells(name)[0])
    raise UsageError(
        f"{path} has no column of {request.wanted} files, only: {known}. Head one with {request.wanted}, or choose it "
        "with masks.column. Masks that are written into the list, as runs or polygons, must be saved as PNG files."
    )


def _open_arrays(text: str, masks_text: str | None, request: PairRequest) -> Pairs | None:
    """The rows of two arrays. None if there is no array of masks beside the images, or in their HDF5 file."""
    path, inner = array_path(text)
    found = (
        MaskArray(inner, masks_text, False)
        if masks_text
        else find_mask_array(path, inner, request.wanted, request.split)
    )
    if found is None or not is_array(found.text):
        return None
    images = open_paired_array(path, found.images_inner, request.data)
    masks = open_paired_array(*array_path(found.text), request.data)
    require(
        len(images) == len(masks),
        f"{text} holds {len(images):,} images, but {found.text} holds {len(masks):,} masks. Give one mask for each.",
    )
    containers = os.fspath(images.path), os.fspath(masks.path)
    return Pairs(images, masks, ascii((path, found.images_inner, found.text)), containers, has_splits=found.has_splits)


def _arrays_in(path: Path, request: PairRequest) -> Pairs | None:
    """Arrays in a folder: `x_train.npy` with `y_train.npy`, or `train/images.npy` with `train/masks.npy`."""
    found = open_folder(path)
    if len(found) > _MOST_ARRAYS:
        return None
    opened = {}
    for name in (*found.index.names(), *found.index.extra["shards"]):
        text = locate(path, name)
        if name.endswith(ARRAY_SUFFIXES) and is_array(text) and (pairs := _open_arrays(text, None, request)):
            opened[name] = pairs
    if not opened:
        return None
    name, has_splits = choose_split(list(opened), path, request.split)
    return dataclasses.replace(opened[name], has_splits=has_splits or opened[name].has_splits)


def _open_voc(path: Path, request: PairRequest) -> Pairs | None:
    """PASCAL VOC's layout. `path` is the folder that holds `JPEGImages`, one or two above it, that folder itself, or a
    list of names."""
    is_list = path.parent.parts[-2:] == ("ImageSets", "Segmentation") and path.is_file()
    top = path
    if is_list:
        top = path.parents[2]
    elif path.name == "JPEGImages":
        top = path.parent
    places = [top, path / "VOC2012", path / "VOCdevkit/VOC2012"]
    roots = [x for x in places if (x / "JPEGImages").is_dir() and any((x / name).is_dir() for name in _VOC_MASKS)]
    if not roots or request.wanted != "mask":
        return None
    root = roots[0]
    # CVAT has Train.txt and Validation.txt. The shortest name goes before such as train_aug.txt.
    named = sorted(root.glob("ImageSets/Segmentation/[!.]*.txt"), key=lambda x: (len(x.name), x.name), reverse=True)
    lists = {split_named(x.stem): x for x in named}
    has_splits = not is_list and {"train", "val"} <= lists.keys()
    listed = None
    if is_list or has_splits:
        listed = _voc_names(path if is_list else lists[request.split])
    images = open_folder(root / "JPEGImages")
    image_numbers = _numbers_by_stem(images)
    options = [open_folder(root / name) for name in _VOC_MASKS if (root / name).is_dir()]
    numbered = [(source, _numbers_by_stem(source)) for source in options]
    masks, mask_numbers = max(numbered, key=lambda x: len(x[1].keys() & (listed or image_numbers)))
    complete = image_numbers.keys() & mask_numbers
    require_reachable([images, *options], request.data, asked=[x in complete for x in listed] if listed else None)

    def find() -> Pairing:
        names = [name for name in listed or image_numbers if name in image_numbers]
        pairs = {image_numbers[name]: mask_numbers[name] for name in sorted(names) if name in mask_numbers}
        lost = [
            mask_numbers[name] for name in listed or mask_numbers if name in mask_numbers and name not in image_numbers
        ]
        return Pairing(Matches(pairs, [image_numbers[name] for name in names if name not in mask_numbers], lost, []))

    found = paired(images, masks, request, find, listed)
    if found is None:
        raise UsageError(
            f"no image of {images.root} that is asked for has a mask in {masks.root}. Check the lists of names."
        )
    is_voc = listed is not None and not any((root / name).is_file() for name in _TOOLS_CLASS_FILES)
    return dataclasses.replace(found, preset="voc" if is_voc else None, has_splits=has_splits)


def _numbers_by_stem(source: FileSource) -> dict[str, int]:
    """A PNG goes before an array of the same name."""
    names = sorted(enumerate(source.index.names()), key=lambda x: suffix(x[1]) == "png")
    return {name.rpartition(".")[0]: number for number, name in names}


def _voc_names(path: Path) -> list[str]:
    """The names in one of VOC's lists. Those for the augmented set have an image's and a mask's path instead."""
    with files.open_text(path) as file:
        lines = filter(None, map(str.strip, file))
        return list(dict.fromkeys(stem_of(x.split()[0]) if "JPEGImages/" in x else x for x in lines))


def _refuse_other_annotations(name: str) -> None:
    """Raises UsageError if the file is of a kind that is known not to serve."""
    ending = suffix(name.removesuffix(".gz"))
    known = _BY_SUFFIX.get(ending)
    if os.path.basename(name) == PACK_MANIFEST:  # noqa: PTH119
        known = "from `jssl pack`, which keeps no masks", "Name the files that it was made from"
    if ending in _BY_CONTENT and not known:
        with contextlib.suppress(OSError):
            head = read_file(name, 0, _HEAD)
            known = next(((what, _DRAW) for what, x in _BY_CONTENT[ending].items() if re.search(x, head)), None)
    if known:
        raise UsageError(f"{name} is {known[0]}, from which jssl reads no masks. {known[1]}.")


def _refuse_folder_of_annotations(path: Path) -> None:
    """Looks at a few files of each type, in the first folders."""
    for name in itertools.chain.from_iterable(itertools.islice(_some_files(path), _MOST_FOLDERS)):
        _refuse_other_annotations(name)


def _some_files(path: Path) -> Iterator[list[str]]:
    for parent, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        by_type = itertools.groupby(sorted(names, key=lambda name: (suffix(name), name)), suffix)
        yield [f"{parent}/{name}" for _, of_type in by_type for name in itertools.islice(of_type, _FROM_EACH)]
