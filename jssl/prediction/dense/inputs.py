"""Opens the images, and finds which of them are scenes, to be swept at the scale that the head was trained at."""

import dataclasses
import io
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jssl import data, logs
from jssl.data.dataset import blamed_on
from jssl.data.discover.paths import discover
from jssl.data.sources.base import Source
from jssl.data.sources.folder import suffix
from jssl.data.sources.user_source import names_user_source
from jssl.data.windows import Shrinking, WindowSource
from jssl.data.windows.rasters import read_header, tiff_header
from jssl.data.windows.scale import PixelSize, ground_of
from jssl.errors import require
from jssl.inference.embedding import Images, as_sequence, holds_paths, open_images
from jssl.prediction.dense.model import DenseModel
from jssl.prediction.dense.sweep import PictureInFile
from jssl.prediction.options import window_side
from jssl.tasks.probes.dense.tokens import MOST_TOKENS

logger = logging.getLogger(__name__)

KEY = "predict"
PLAIN_PICTURES = frozenset({"jpg", "jpeg", "jpe", "jfif", "png", "webp", "avif", "bmp", "gif", "pgm", "ppm", "pnm"})
MAY_BE_GEOREFERENCED = "tif", "tiff", "jp2"

_LEAST_USABLE = 0.01  # A map covers whatever has data, however little of a window that is.
_SAME_SIZE = 1.02  # Pixels whose sizes differ by a smaller factor count as equal.
_LARGEST_TILE_CROPS = 8  # For a head that does not say how large its images were.
_LARGEST_TILE = 1024
_MOST_ENLARGED = 16


class Inputs(NamedTuple):
    images: data.Dataset  # Every image, scene and slide, uncut.
    whole: list[int]  # Those that are decoded whole.
    scenes: dict[int, PictureInFile]
    side: int  # Of the windows of a scene.
    longest: int | None  # A scene that is decoded whole is swept too, if it is longer than this.
    cuts_any: bool  # So is any other such image.
    is_in_memory: bool  # Whether the caller gave the pixels themselves.

    @property
    def numbers(self) -> list[int]:
        return sorted([*self.whole, *self.scenes])

    def files(self, number: int) -> list[str]:
        """Gives the file of an image, or one for each of its bands. One that is no file has none."""
        for source in self.images.sources:
            if number < len(source):
                return source.paths(number) if source.are_files else []
            number -= len(source)
        raise IndexError(number)

    def without(self, is_dropped: Callable[[int], bool]) -> "Inputs":
        whole = [number for number in self.whole if not is_dropped(number)]
        scenes = {number: scene for number, scene in self.scenes.items() if not is_dropped(number)}
        return self._replace(whole=whole, scenes=scenes)


def open_inputs(model: DenseModel, images: Images, is_map: bool = False) -> Inputs:
    """With `is_map`, any file that is larger than the head's images is a scene. So it is if the head has windows."""
    head = model.head
    config = model.options.data_config(head)
    may_cut = not model.options.takes_whole(head)
    side = config.window_size or window_side(head)
    cuts_any = bool(config.window_size) or (is_map and may_cut)
    longest = model.options.data.get("window_size") or max(model.dense.longest_side or 0, side)
    if not (model.dense.longest_side or cuts_any):
        longest = max(_LARGEST_TILE_CROPS * side, _LARGEST_TILE)
    items = as_sequence(images, KEY)
    are_paths = holds_paths(items)
    has_scenes = are_paths and may_cut and (cuts_any or _has_scenes(items, config, longest))
    if has_scenes or cuts_any:
        require_fit(model, side)
    if has_scenes:
        config = dataclasses.replace(config, window_size=side, window_min_usable=_LEAST_USABLE)
    else:
        config = dataclasses.replace(config, window_size=0, pixel_size=None)
    is_source = are_paths and len(items) == 1
    dataset, is_in_memory = open_images(
        items[0] if is_source else items, head.spec.reading.pixels, config, Shrinking(sweeps_whole=True), KEY
    )
    uncut = [source.images if isinstance(source, WindowSource) else source for source in dataset.sources]
    whole: list[int] = []
    scenes = {}
    for first, source in zip(itertools.accumulate(map(len, uncut), initial=0), dataset.sources, strict=False):
        if not isinstance(source, WindowSource):
            whole += range(first, first + len(source))
            continue
        for file, found in enumerate(source.files):
            is_large = max(found.height, found.width) > longest
            is_scene = _is_scene(source.images.paths(found.image)[0], 0 if is_map else longest)
            zoom = _zoom(model, source, file) if is_scene else found.zoom
            is_rescaled = not 1 / _SAME_SIZE < zoom < _SAME_SIZE
            if (cuts_any or is_scene) and (is_large or is_rescaled or found.has_glass):
                scenes[first + found.image] = PictureInFile(source, file, zoom if is_rescaled else 1.0)
            else:
                whole.append(first + found.image)
    return Inputs(_like(dataset, uncut), whole, scenes, side, longest if may_cut else None, cuts_any, is_in_memory)


def _like(dataset: data.Dataset, sources: Sequence[Source]) -> data.Dataset:
    other = data.Dataset([sources], None, dataset.max_pixels)
    other.pixels = dataset.pixels
    other.config = dataset.config
    return other


def require_fit(model: DenseModel, side: int) -> None:
    views = model.dense.views
    tokens = max(encoded // views.patch for _, encoded, _ in views.in_scenes(side)) ** 2
    require(
        tokens <= MOST_TOKENS,
        f"Windows of {side} pixels make {tokens:,} tokens, but the limit is {MOST_TOKENS:,}. Lower data.window_size.",
    )


def _has_scenes(paths: Sequence[str | os.PathLike[str]], config: data.DataConfig, longest: int) -> bool:
    """Looks at every file, since a scene that was taken for one image would lose its detail without a word."""
    files = (file for path in paths for file in _files(os.fspath(path), config))
    return any(_is_scene(file, longest) for file in files)


def _files(path: str, config: data.DataConfig) -> Iterator[str]:
    if names_user_source(path) or suffix(path) in PLAIN_PICTURES:
        return
    with logs.muted(), blamed_on(KEY, path):
        sources = [source for source, _ in discover(path, config) if source.are_files]
    for source in sources:
        for index in range(len(source)):
            yield from source.paths(index)


def _is_scene(path: str, longest: int) -> bool:
    """Whether it is a slide, or is georeferenced or tiled and has a side of more than `longest`."""
    header = None if suffix(path) in PLAIN_PICTURES else read_header(path)
    if header is None:
        return False
    return header.is_slide or (max(header.shape) > longest and (header.is_scene or ground_of(path) is not None))


def holds_scene(content: bytes) -> bool:
    """Whether a record of a tar or a table is a slide, or is georeferenced or tiled."""
    header = tiff_header(io.BytesIO(content))
    return bool(header and (header.is_slide or header.is_scene)) or ground_of(content) is not None


def require_scale(model: DenseModel, inputs: Inputs, name: str, own: PixelSize) -> None:
    """Only files are resampled, so a record of a tar or a table must have the map's pixel size already."""
    wanted = inputs.images.config.pixel_size or _trained_pixel_size(model)
    if wanted:
        require(
            1 / _SAME_SIZE < wanted / own.value < _SAME_SIZE,
            f"The pixels of {name} are {own}, but those of the map must be {wanted:.4g}. Only files are resampled, so "
            "save it as one, or keep its own scale with data.pixel_size=0.",
        )


def _trained_pixel_size(model: DenseModel) -> float | None:
    """None if the user wants each file's own."""
    return None if model.options.data.get("pixel_size") == 0 else model.dense.pixel_size


def _zoom(model: DenseModel, source: WindowSource, file: int) -> float:
    """Gives how many of a scene's pixels lie along one of the size that the head was trained at."""
    trained = _trained_pixel_size(model)
    if source.config.pixel_size or not trained:
        return source.grid(file).zoom
    path = source.path(file)
    unit = model.dense.pixel_unit
    own = source.scene(file).finest.pixel_size
    if own is None:
        logger.info("%s does not say how large its pixels are. The head was trained at %.4g %s.", path, trained, unit)
        return 1.0
    is_same_unit = own.unit == unit or {own.unit, unit} == {"m", "units of the CRS"}
    require(
        is_same_unit and own.value <= _MOST_ENLARGED * trained,
        f"The pixels of {path} are {own}, but the head was trained on pixels of {trained:.4g} {unit}. Reproject the "
        "scene, or give data.pixel_size in the scene's unit.",
    )
    return trained / own.value
