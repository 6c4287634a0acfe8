"""Predicts a map for each of the inputs: first for those that are decoded whole, and then for the scenes."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jssl import data
from jssl.data.feeds.preview import raw_to_rgb
from jssl.data.pixels.conform import conform
from jssl.data.pixels.decode import Decoded
from jssl.data.sources.folder import suffix
from jssl.data.windows.rasters import pixel_size_in
from jssl.data.windows.scale import Georeference, PixelSize, Tag, ground_of
from jssl.errors import UsageError, require
from jssl.prediction.dense.inputs import MAY_BE_GEOREFERENCED, Inputs, holds_scene, require_fit, require_scale
from jssl.prediction.dense.maps import Map, Tile, only_where, preview_step, previewed
from jssl.prediction.dense.model import DenseModel
from jssl.prediction.dense.sweep import PictureInFile, PictureInMemory, Row, Sweep, present_in
from jssl.tasks.probes.dense.tokens import MOST_TOKENS, Window
from jssl.tasks.probes.dense.views import DepthViews, Views

logger = logging.getLogger(__name__)

_MUCH_LARGER = 3  # Training shrinks an image by half at most.
_MOST_NAMED_FAILURES = 10


class _Image(NamedTuple):
    """One that a worker has decoded and cut."""

    number: int
    name: str
    tags: Sequence[Tag]
    present: np.ndarray
    layout: Any = None  # Where its windows lie.
    rgb: np.ndarray | None = None
    large: Decoded | None = None  # If it is to be swept, it has no windows yet.
    pixel_size: PixelSize | None = None  # Of a record that would be resampled if it were a file.


def predicted(
    model: DenseModel, inputs: Inputs, shown: Collection[int] = (), quiet: bool = False
) -> Generator[Map, None, None]:
    """The maps of the images `shown` come with their pixels. A file that cannot be read is named and left out."""
    count = 0
    for of_kind in _of_whole_images, _of_scenes:
        with contextlib.closing(of_kind(model, inputs, shown, quiet)) as maps:
            for found in maps:
                count += 1
                yield found
    require(count, f"None of the {len(inputs.images):,} images could be read. The log has the reasons.")


def _of_whole_images(
    model: DenseModel, inputs: Inputs, shown: Collection[int], quiet: bool
) -> Generator[Map, None, None]:
    if not inputs.whole:
        return
    views = model.dense.views
    workers = model.options.workers
    if workers is None and inputs.is_in_memory:
        workers = 0
    read = functools.partial(_read_whole, inputs._replace(scenes={}), views, shown)
    may_be_scenes = not (model.is_depth or model.options.takes_whole(model.head))
    with (
        data.stream(read, len(inputs.whole), workers) as elements,
        tqdm(elements, total=len(inputs.whole), unit="image", disable=quiet) as counted,
    ):
        for image, outputs in model.encoded(_readable(counted, inputs.is_in_memory)):
            shape = image.present.shape[0], image.present.shape[1]
            if image.pixel_size:
                require_scale(model, inputs, image.name, image.pixel_size)
            if image.large:
                require_fit(model, inputs.side)
                sweep = Sweep(
                    PictureInMemory(image.large), inputs.images.pixels, views, inputs.side, image.number in shown
                )
                rows = model.encoded(map(sweep.read, range(len(sweep))))
                yield Map(image.number, image.name, shape, image.tags, sweep.tiles(rows))
                continue
            if may_be_scenes and min(shape) > _MUCH_LARGER * inputs.side:
                _check_shrinking(model, image.name, shape, inputs.side)
                may_be_scenes = False
            values = only_where(image.present, views.join(image.layout, outputs, shape)[0])
            yield Map(image.number, image.name, shape, image.tags, [Tile(0, 0, values, image.rgb)])


def _check_shrinking(model: DenseModel, name: str, shape: tuple[int, int], side: int) -> None:
    """A head that learnt from photographs or frames takes them at any size. Equal squares may have been resized, or cut
    from scenes, and a larger picture does not say which it is."""
    size = f"{name} has {shape[0]} x {shape[1]} pixels"
    are_squares = model.head.spec.reading.are_tiles and (model.dense.longest_side or side) == side
    require(
        not are_squares,
        f"{size}, and the head learnt from tiles of {side}. If it is a scene at their scale, sweep it with "
        f"data.window_size={side}. To shrink it to one tile, pass data.window_size=0.",
    )
    logger.warning("%s, and is shrunk as one image. If it is a scene, pass data.window_size=%d.", size, side)


def _readable(elements: Iterable[dict[str, Any]], is_in_memory: bool) -> Iterator[tuple[_Image, list[Window]]]:
    for element in elements:
        if "image" in element:
            yield element["image"], element["windows"]
        elif is_in_memory:  # The results must match the caller's list.
            raise UsageError("Cannot predict {}: {}.".format(*element["unreadable"]))
        else:
            logger.warning("Cannot read %a, which is left out: %s", *element["unreadable"])


def _read_whole(inputs: Inputs, views: Views, shown: Collection[int], position: int) -> dict[str, Any]:
    """Decodes and cuts one image, in a worker."""
    images = inputs.images
    pixels = images.pixels
    number = inputs.whole[position]
    try:
        decoded = images.decoded(number)
        shape = decoded.pixels.shape[:2]
        image = _Image(number, images.name(number), _tags(inputs, number, shape), present_in(decoded, pixels))
        raw = conform(decoded, pixels)
        is_large = inputs.longest is not None and max(shape) > inputs.longest
        scene = _scene_in_shard(inputs, number) if is_large or images.config.pixel_size else None
        if scene:
            image = image._replace(pixel_size=pixel_size_in(scene))
        if is_large and (inputs.cuts_any or scene):
            return {"image": image._replace(large=decoded), "windows": []}
        windows, layout = _fitting(views, shape, inputs.side).cut(raw, pixels.nodata)
    except data.Unreadable as error:
        return {"unreadable": (images.name(number), str(error))}
    rgb = raw_to_rgb(previewed(raw, 0, 0, preview_step(shape)), pixels) if number in shown else None
    return {"image": image._replace(layout=layout, rgb=rgb), "windows": windows}


def _scene_in_shard(inputs: Inputs, number: int) -> bytes | None:
    record = None if inputs.files(number) else inputs.images.record(number)
    return record if isinstance(record, bytes) and holds_scene(record) else None


def _fitting(views: Views, shape: tuple[int, ...], side: int) -> Views:
    """A depth head sees an image at once, so one with too many tokens is shrunk to the size that it knows."""
    if not isinstance(views, DepthViews) or views.n_tokens(shape) <= MOST_TOKENS:
        return views
    shrinking = dataclasses.replace(views, resize_size=side)
    if shrinking.n_tokens(shape) > MOST_TOKENS:
        raise data.Unreadable("it is too long to be seen at once. data.window_size cuts it up")
    return shrinking


def _tags(inputs: Inputs, number: int, shape: tuple[int, ...]) -> list[Tag]:
    """Gives the georeference of an image's file, or of that file among its bands which has its size."""
    files: Sequence[str | bytes] = inputs.files(number)
    if not files and suffix(inputs.images.name(number)) in MAY_BE_GEOREFERENCED:
        record = inputs.images.record(number)
        files = [record] if isinstance(record, bytes) else []
    grounds = (ground for ground in map(ground_of, files) if ground and ground.shape == shape)
    return next((ground.georeference.tags(1) for ground in grounds), [])


def _of_scenes(model: DenseModel, inputs: Inputs, shown: Collection[int], quiet: bool) -> Generator[Map, None, None]:
    """One stream has the rows of all scenes, so that the workers start once."""
    if not inputs.scenes:
        return
    sweeps = [
        Sweep(picture, inputs.images.pixels, model.dense.views, inputs.side, number in shown)
        for number, picture in inputs.scenes.items()
    ]
    starts = list(itertools.accumulate(map(len, sweeps), initial=0))
    read = functools.partial(_read_row, sweeps, starts)
    with (
        data.stream(read, starts[-1], model.options.workers) as elements,
        tqdm(elements, total=starts[-1], desc="Mapping", unit="row", disable=quiet) as counted,
    ):
        rows = model.encoded((element["row"], element["windows"]) for element in counted)
        for (number, picture), sweep in zip(inputs.scenes.items(), sweeps, strict=True):
            name = picture.source.path(picture.file)
            if picture.zoom != 1:
                logger.info("%s is mapped with pixels %.3g times as wide as its own.", name, picture.zoom)
            of_scene = _reporting_holes(name, picture, itertools.islice(rows, len(sweep)))
            yield Map(number, name, picture.shape, _scene_tags(picture), sweep.tiles(of_scene))
        next(rows, None)  # It takes the bar to its end.


def _read_row(sweeps: Sequence[Sweep], starts: Sequence[int], number: int) -> dict[str, Any]:
    scene = bisect.bisect_right(starts, number) - 1
    row, windows = sweeps[scene].read(number - starts[scene])
    return {"row": row, "windows": windows}


def _reporting_holes(
    name: str, picture: PictureInFile, rows: Iterator[tuple[Row, list[np.ndarray]]]
) -> Iterator[tuple[Row, list[np.ndarray]]]:
    named: list[str] = []
    has_windows = False
    for row, outputs in rows:
        for left, top, reason in row.failures[: _MOST_NAMED_FAILURES - len(named)]:
            named.append(f"x={left * picture.zoom:.0f},y={top * picture.zoom:.0f}: {reason}")
        has_windows = has_windows or bool(outputs)
        yield row, outputs
    require(has_windows or not named, f"No part of {name} can be read: {'; '.join(named[:1])}. Repair or remove it.")
    if named:
        logger.warning("Parts of %s cannot be read, so its map has holes: %s", name, "; ".join(named))


def _scene_tags(picture: PictureInFile) -> list[Tag]:
    """The coordinates of a rescaled map without a georeference are the pixels of its scene."""
    place = picture.source.scene(picture.file).finest.georeference
    if place is None and picture.zoom == 1:
        return []
    return (place or Georeference(np.diag([1.0, 1, 0, 1]))).tags(picture.zoom)
