"""The windows of a folder or a list of large images, as a source of small ones; and when to cut them."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jssl.data.config import DataConfig
from jssl.data.identity import joined_identity, windows_identity
from jssl.data.labels import LabelTable
from jssl.data.pixels.decode import Decoded
from jssl.data.sources.base import Shift, Source
from jssl.data.sources.index import IndexedSource
from jssl.data.sources.references import window_name
from jssl.data.unreadable import is_tolerable
from jssl.data.windows.cells import Grid
from jssl.data.windows.in_shards import headers_in_shards
from jssl.data.windows.index import WindowedFile, open_scene, window_index
from jssl.data.windows.rasters import RasterHeader, read_header
from jssl.data.windows.scene import Scene, kept_open
from jssl.data.windows.slide_files import vendor_of_parts
from jssl.errors import require

log = logging.getLogger(__name__)

_SAMPLED = 16
_MANY_TIMES = 8  # An image is large from this many crops a side, but not below this many pixels.
_NEVER_LARGE = 1024
SCENE_WINDOWS = 3  # With fewer windows a side, an image to be scored is a tile.


class WindowSource(Source):
    """Windows are numbered file by file, and within a file row by row. Each has its file's label."""

    has_windows = True

    def __init__(self, images: IndexedSource, config: DataConfig) -> None:
        self.images = images
        self.config = config
        self.kind = f"{images.kind}, in windows"
        self.index = window_index(images, config)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def name(self, index: int) -> str:
        file, cell = self.locate(index)
        top, left = self.grid(file).corner(cell)
        return f"{self.path(file)}:x={left},y={top}"

    def listed_name(self, index: int) -> str:
        return window_name(*self.place(index))

    def place(self, index: int) -> tuple[str, int, int, int]:
        """A window's file, and its left, top and side in the pixels of the file's finest level."""
        file, cell = self.locate(index)
        grid = self.grid(file)
        top, left = grid.corner(cell)
        return self.images.listed_name(self.files[file].image), left, top, grid.side

    def files_of(self, index: int) -> list[str]:
        """All files that a window's scene or slide is read from."""
        file = int(self.rows(index))
        return [*self.images.paths(self.files[file].image), *self.index.extra["parts"].get(str(file), ())]

    def record(self, index: int) -> Decoded:
        return self.shifted_record(index, (0, 0))

    def shifted_record(self, index: int, shift: Shift) -> Decoded:
        file, cell = self.locate(index)
        grid = self.grid(file)
        return self.scene(file).read(*grid.corner(cell, shift), grid.window, grid.zoom)

    def stored_record(self, index: int) -> Decoded:
        """Some of a window's pixels as they are stored, for a digest: resizing may round differently on another CPU."""
        file, cell = self.locate(index)
        grid = self.grid(file)
        return self.scene(file).glance(*grid.corner(cell), grid.window, grid.zoom)

    def scene_pieces(self, index: int) -> Iterator[Decoded]:
        return self.scene(self.locate(index)[0]).pieces()

    def balanced(self, index: int, rng: np.random.Generator) -> int:
        """The window that training takes for this one: itself, or with `window_balance="files"` any of any file."""
        if self.config.window_balance == "area":
            return index
        file = rng.integers(len(self.files))
        return int(rng.integers(self.starts[file], self.starts[file + 1]))

    def path(self, file: int) -> str:
        return self.images.name(self.files[file].image)

    def grid(self, file: int) -> Grid:
        windowed = self.files[file]
        return Grid(windowed.height, windowed.width, self.config.window_size or 0, windowed.zoom)

    def cells(self, file: int) -> np.ndarray:
        return self.index.arrays["places"][self.starts[file] : self.starts[file + 1]]

    def scene(self, file: int) -> Scene:
        return kept_open(self._open, file, lambda: open_scene(self.images, self.files[file].image, self.config))

    @functools.cached_property
    def files(self) -> list[WindowedFile]:
        return [WindowedFile(*file) for file in self.index.extra["files"]]

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The number of each file's first window, and then the count of all."""
        return np.cumsum([0, *(file.windows for file in self.files)])

    @functools.cached_property
    def table(self) -> LabelTable:
        """A row for each file that has windows."""
        return self.images.table.take(self._images_of, len(self.files))

    def rows(self, indices: Any) -> Any:
        return np.searchsorted(self.starts, indices, "right") - 1

    def indexed_names(self) -> Iterator[str]:
        return self.index.names()

    @property
    def identity(self) -> str:
        grids = [(file.windows, file.height, file.width, file.zoom) for file in self.files]
        of_index = self.index.facts["identity"]
        if self.images.has_listed_labels:
            of_index = joined_identity(of_index, self.images.identity)
        return windows_identity(of_index, grids, self.config.window_size, self.config.window_balance)

    @property
    def notes(self) -> list[str]:
        return [*self.images.notes, *self.index.facts["notes"]]

    @functools.cached_property
    def _open(self) -> collections.OrderedDict[object, Scene]:
        return collections.OrderedDict()

    def locate(self, index: int) -> tuple[int, int]:
        """A window's position in `files`, and its cell there."""
        return int(self.rows(index)), int(self.index.arrays["places"][index])

    def _images_of(self, files: Any) -> Any:
        return self._image_numbers[files]

    @functools.cached_property
    def _image_numbers(self) -> np.ndarray:
        return np.array([file.image for file in self.files], np.int64)


@dataclasses.dataclass(frozen=True)
class Shrinking:
    """What becomes of whole images, and so of large ones if `data.window_size` is not set."""

    crop: int | None = None  # The side that they are shrunk to, if it is known.
    default_window: int | None = None  # Slides and large GeoTIFFs are cut into these. None: they are not cut.
    pixel_size: float | None = None  # That of the default windows.
    knows_windows: bool = False  # The encoder was trained on them.
    sweeps_whole: bool = False  # A large image that is not cut is swept at its own size, and so is not shrunk.

    @property
    def by_file(self) -> bool:
        """Whether the images are to be embedded. No file's windows or values may then depend on the others."""
        return self.default_window is not None

    def spans_windows(self, header: RasterHeader) -> bool:
        """For an encoder that knows windows, a GeoTIFF of a few of them a side is a scene."""
        least = SCENE_WINDOWS * (self.default_window or 0)
        return self.knows_windows and header.is_scene and max(header.shape) >= least


def cut(
    sources: Sequence[Source], config: DataConfig, key: str, shrinking: Shrinking, *, may_be_empty: bool = False
) -> list[Source]:
    """Each source of files as its windows, if there are to be any."""
    if config.window_size != 0 and not (config.has_old_reading or shrinking.sweeps_whole):
        _refuse_scenes_in_shards(sources, config, shrinking)
    if not config.window_size:
        paths = list(_sampled_paths(sources))
        if not config.has_old_reading:
            _refuse_parts_of_slides(paths)
        if config.window_size is None:
            _check_large(paths, config, shrinking.crop)
        return list(sources)
    found: list[Source] = []
    reason = ""
    is_scored = key.startswith("evaluation." if config.has_old_splits else ("evaluation.", "linear.", "logreg."))
    for source in sources:
        if source.has_windows:  # A list has named them.
            found.append(source)
            continue
        is_whole = not source.are_files or (is_scored and config.path and _are_tiles(source, config))
        if is_whole or not isinstance(source, IndexedSource):
            log.info("%s: these images are taken whole, and are not cut into windows", key)
            found.append(source)
            continue
        windows = WindowSource(source, config)
        failed = windows.index.extra["n_unreadable"]
        require(
            config.has_old_reading or is_tolerable(failed, len(source), config.max_unreadable),
            f"{failed:,} of {len(source):,} files cannot be read, which is more than data.max_unreadable="
            f"{config.max_unreadable:g} allows. The log names them. Repair or remove them, or raise that fraction.",
        )
        if len(windows):
            found.append(windows)
        else:
            reason = windows.index.facts["warnings"][0]
    require(found or may_be_empty, f"there are no windows. {reason}.")
    return found


def is_scene(header: RasterHeader, crop: int | None) -> bool:
    """Whether a file is a slide or a large GeoTIFF, which nobody wants shrunk to one crop."""
    return header.is_slide or (header.is_scene and _is_large(header, crop or 224))


def are_scenes(sources: Sequence[Source], crop: int) -> bool:
    """Whether a sample holds only such files."""
    headers = [read_header(path) for path in _sampled_paths(sources)]
    return all(source.are_files for source in sources) and all(x and is_scene(x, crop) for x in headers)


def _is_large(header: RasterHeader, crop: int) -> bool:
    return math.prod(header.shape) >= max(_MANY_TIMES * crop, _NEVER_LARGE) ** 2


def _check_large(paths: Sequence[str], config: DataConfig, crop: int | None) -> None:
    """A large slide or scene shows no cells or fields once it is shrunk. Other large images are one picture each."""
    large = [(path, header) for path, header in _headers(paths) if _is_large(header, crop or 224)]
    for path, header in large:
        require(
            config.has_old_reading or not is_scene(header, crop),
            _would_shrink(path, header, config, "Cut it into windows with data.window_size=256"),
        )
    for path, header in large:
        if crop or is_scene(header, crop):
            height, width = header.shape
            for_crops = f" for crops of {crop}" if crop else ""
            log.warning(
                "%s has %d x %d pixels and is taken as one image%s, which loses its detail. If it is a "
                "scene or a slide, cut it into windows with data.window_size=256.",
                *(path, height, width, for_crops),
            )
            return


def _refuse_scenes_in_shards(sources: Sequence[Source], config: DataConfig, shrinking: Shrinking) -> None:
    remedy = "Shards are not cut into windows, so save their files in a folder"
    if not (config.window_size or shrinking.by_file):
        remedy += " and set data.window_size=256"
    for source in _some_of(sources):
        for name, header in headers_in_shards(source, with_largest=shrinking.by_file):
            is_shrunk = _is_large(header, shrinking.crop or 224) and is_scene(header, shrinking.crop)
            is_shrunk |= shrinking.spans_windows(header)
            require(not is_shrunk, _would_shrink(name, header, config, remedy))


def _would_shrink(name: str, header: RasterHeader, config: DataConfig, remedy: str) -> str:
    if not config.window_size and math.prod(header.shape) <= config.max_pixels:
        remedy += ", or take it whole with data.window_size=0"
    return (
        f"{name} is a {'slide' if header.is_slide else 'scene'} of {header.shape[0]} x {header.shape[1]} pixels, "
        f"and would be shrunk to one image. {remedy}."
    )


def _refuse_parts_of_slides(paths: Sequence[str]) -> None:
    for path in paths:
        vendor = vendor_of_parts(path)
        require(
            not vendor,
            f"{path} is one of the files of a {vendor} slide, which can only be read in windows. Set "
            "data.window_size=256.",
        )


def _are_tiles(source: Source, config: DataConfig) -> bool:
    """Whether images are small enough to be one example each, as the labelled tiles are on which a run on scenes is
    often scored."""
    least = SCENE_WINDOWS * (config.window_size or 0)
    headers = [read_header(path) for path in _sampled_paths([source])]
    return any(headers) and all(max(x.shape) < least and not x.is_slide for x in headers if x)


def _some_of(sources: Sequence[Source]) -> Sequence[Source]:
    return sources[:: len(sources) // _SAMPLED + 1]


def _sampled_paths(sources: Sequence[Source]) -> Iterator[str]:
    for source in _some_of(sources):
        if source.are_files:
            yield from (source.paths(image)[0] for image in range(0, len(source), len(source) // _SAMPLED + 1))


def _headers(paths: Iterable[str]) -> Iterator[tuple[str, RasterHeader]]:
    return ((path, header) for path in paths if (header := read_header(path)))
