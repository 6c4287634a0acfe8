"""One large image file, with its levels from the finest to the coarsest."""

import abc
import contextlib
import dataclasses
import functools
import io
import itertools
import math
import re
import warnings
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image
from tifffile import PHOTOMETRIC

from jssl.data.config import DataConfig
from jssl.data.pixels.decode import SNIFFED_BYTES, Decoded, channels_first, decode, sniff
from jssl.data.pixels.decode.slides import Slide, openslide_vendor
from jssl.data.pixels.decode.tiff import (
    as_shown,
    band_names,
    declared_nodata,
    declared_scaling,
    load_tags,
    with_alpha,
    with_bands,
)
from jssl.data.pixels.values import Planes
from jssl.data.sources.base import read_file
from jssl.data.sources.folder import suffix
from jssl.data.unreadable import Unreadable
from jssl.data.windows.scale import Georeference, PixelSize, ground_of, microscope_pixel_size
from jssl.data.windows.slide_files import vendor_of_parts
from jssl.data.windows.tiles import Box, OpenFile, Page, PageReader, Tiles, tile_reader
from jssl.errors import UsageError, require

# The first file of several of these is a small JPEG or TIFF, which would pass for the slide.
_OTHER_SLIDES = {"vsi": "Olympus VSI", "vms": "Hamamatsu VMS", "czi": "Zeiss CZI", "isyntax": "iSyntax"}
_NOT_THE_SPECIMEN = re.compile(r"(label|macro|thumbnail|overview|map)( image)?", re.IGNORECASE)
_AS_STORED = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR
_OFFSET_TAGS = 273, 279, 324, 325


class Raster(abc.ABC):
    shapes: list[tuple[int, int]]  # Each level's height and width.
    pixel_size: PixelSize | None = None
    georeference: Georeference | None = None
    is_slide = False
    in_strips = False  # Reading any part of a row decodes all of it.
    held_bytes = 0
    notes: tuple[str, ...] = ()

    @abc.abstractmethod
    def read(self, level: int, box: Box) -> Decoded:
        """Reads a box of one level. Raises OSError or Unreadable."""


class RasterHeader(NamedTuple):
    shape: tuple[int, int]  # Zeros for a slide of several files.
    is_slide: bool = False  # By its format.
    is_scene: bool = False  # Georeferenced or in tiles.


def read_header(path: str) -> RasterHeader | None:
    """A file's size and kind, without decoding it. None if they cannot be told so cheaply; reading it will say what is
    wrong."""
    if vendor_of_parts(path):
        return RasterHeader((0, 0), is_slide=True)
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        if sniff(read_file(path, 0, SNIFFED_BYTES)) == "TIFF":
            return tiff_header(path)
        with Image.open(path) as image:
            return RasterHeader((image.height, image.width))
    return None


def tiff_header(source: str | io.BytesIO, offset: int = 0, size: int | None = None) -> RasterHeader | None:
    """Of a file, or of the `size` bytes at `offset` in it. None if that is no TIFF, or a damaged one."""
    with (
        contextlib.suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        tifffile.TiffFile(source, offset=offset, size=size) as file,
    ):
        series = _specimen(file)
        is_slide = file.is_svs or file.is_ndpi or bool(openslide_vendor(file))
        return RasterHeader(_shape(series), is_slide, file.is_geotiff or series.keyframe.is_tiled)
    return None


def pixel_size_in(content: bytes) -> PixelSize | None:
    """The pixel size that the bytes of a scene or a slide state."""
    if ground := ground_of(content):
        return ground.georeference.pixel_size
    with (
        contextlib.suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        tifffile.TiffFile(io.BytesIO(content)) as file,
    ):
        return microscope_pixel_size(file, _specimen(file).keyframe)
    return None


def open_raster(path: str, config: DataConfig) -> Raster:
    """Opens a file so that parts of it can be read. Raises OSError or Unreadable."""
    require(
        suffix(path) not in _OTHER_SLIDES,
        f"{path} is in the format {_OTHER_SLIDES.get(suffix(path))}, which cannot be read. Convert it to OME-TIFF.",
    )
    is_tiff = sniff(read_file(path, 0, SNIFFED_BYTES)) == "TIFF"
    if not config.has_old_reading and (vendor := vendor_of_parts(path)):
        return SlideRaster(path, vendor)
    if not is_tiff:
        return WholeRaster(path, config)
    try:
        with tifffile.TiffFile(path) as file:
            if not config.has_old_reading and (vendor := openslide_vendor(file)):
                return SlideRaster(path, vendor)
            series = _specimen(file)
            raster = TiffRaster(file, series, config) if _is_plain(series) else WholeRaster(path, config)
            raster.georeference = Georeference.of(series.keyframe)
            if raster.georeference:
                raster.pixel_size = raster.georeference.pixel_size
            else:
                raster.pixel_size = microscope_pixel_size(file, series.keyframe)
                raster.is_slide = not file.is_geotiff and bool(series.keyframe.is_tiled or raster.pixel_size)
            return raster
    except (Unreadable, UsageError, OSError):
        raise
    except Exception as error:  # The parser raises nearly every type on damaged input.
        raise Unreadable(f"a damaged or unsupported TIFF file ({f'{error}'[:200] or type(error).__name__})") from error


class WholeRaster(Raster):
    """A file that can only be decoded all at once, such as a PNG."""

    in_strips = True

    def __init__(self, path: str, config: DataConfig) -> None:
        content = read_file(path)
        self._image = decode(content, config.max_pixels, planes=config.planes, has_old_reading=config.has_old_reading)
        self.shapes = [self._image.pixels.shape[:2]]
        self.held_bytes = self._image.pixels.nbytes
        self.georeference = Georeference.of_jpeg2000(content)
        self.pixel_size = self.georeference.pixel_size if self.georeference else None

    def read(self, level: int, box: Box) -> Decoded:
        part = np.s_[box.top : box.top + box.height, box.left : box.left + box.width]
        missing = self._image.missing
        return dataclasses.replace(
            self._image, pixels=self._image.pixels[part].copy(), missing=None if missing is None else missing[part]
        )


class SlideRaster(Raster):
    """A slide as OpenSlide stitches it."""

    is_slide = True

    def __init__(self, path: str, vendor: str) -> None:
        self._slide = Slide(path, vendor)
        self.shapes = self._slide.shapes
        self.pixel_size = PixelSize(self._slide.micrometres, "µm") if self._slide.micrometres > 0 else None
        self.notes = (f"{vendor} slide, read by OpenSlide",)

    def read(self, level: int, box: Box) -> Decoded:
        return self._slide.read(level, *box)


class TiffRaster(Raster):
    def __init__(self, file: tifffile.TiffFile, series: tifffile.TiffPageSeries, config: DataConfig) -> None:
        page = series.keyframe
        if page.parent is not file:
            raise Unreadable(f"it is a part of {page.parent.filename}")
        open_page = tile_reader(series, may_use_gdal=not config.has_old_reading)

        def tiles(page: Page | None) -> PageReader:
            if page is None:
                raise Unreadable("one of its channels is missing")
            return open_page(page)

        validity = {_shape(x): x.keyframe for other in file.series if other.keyframe.is_mask for x in other.levels}
        levels = [x for x in series.levels if _is_level(x, series) and (_shape(x) in validity or not validity)] or [
            series
        ]
        levels.sort(key=_shape, reverse=True)
        self.shapes = list(map(_shape, levels))
        numbers, self.notes = _choose_pages(series, config.planes)
        self._pages = [[[tiles(level[number]) for number in stack] for stack in numbers] for level in levels]
        opened = OpenFile(file.filehandle.path) if validity else None
        self._validity = [Tiles(validity[x], opened) if opened and x in validity else None for x in self.shapes]
        finest = self._pages[0][0][0]
        if not finest.is_raw and math.prod(finest.tile) > config.max_pixels:
            raise Unreadable(
                f"it is stored in pieces of {finest.tile[0]} x {finest.tile[1]}, which is over "
                f"data.max_pixels={config.max_pixels}; save it in tiles or raise the limit"
            )
        self.in_strips = not (page.is_tiled or finest.is_raw)
        rivals = [
            x for x in file.series if _may_be_specimen(x) and 4 * math.prod(_shape(x)) > math.prod(_shape(series))
        ]
        if len(rivals) > 1:
            self.notes += ("the largest of several images is taken",)
        self._page = page
        self._nodata = declared_nodata(page)
        self._bands = band_names(file, page), declared_scaling(page)
        self._has_old_reading = config.has_old_reading
        self._alpha = len(numbers) == 1 and _has_alpha(self._pages[-1][0][0])
        load_tags(page)
        # A slide's offsets take megabytes as Python's numbers, and many slides are open at once.
        for level in levels:
            level.keyframe.dataoffsets = level.keyframe.databytecounts = ()
            for code in _OFFSET_TAGS:
                if code in level.keyframe.tags:
                    del level.keyframe.tags[code]

    def read(self, level: int, box: Box) -> Decoded:
        bands = []
        gaps = []
        for stack in self._pages[level]:
            planes, unwritten = zip(*(tiles.read(box) for tiles in stack), strict=True)
            bands.append(functools.reduce(np.maximum, planes))
            gaps += [gap for gap in unwritten if gap is not None]
        if gaps and not self._has_old_reading:  # A tile that one page lacks takes nothing from the others.
            gaps = [np.all(gaps, axis=0)] if len(gaps) == sum(map(len, self._pages[level])) else []
        if valid := self._validity[level]:
            gaps.append(valid.read(box)[0][..., :1] == 0)
        image = Decoded(bands[0] if len(bands) == 1 else np.concatenate(bands, axis=2), self._alpha, self._nodata)
        if self._page.photometric not in _AS_STORED and (shown := as_shown(image, self._page)) is not image:
            if self._nodata is not None:  # It names a stored value, which the colours replace.
                gaps.append((image.pixels == self._nodata).all(axis=2, keepdims=True))
            image = dataclasses.replace(shown, nodata=None)
        image.missing = np.any(gaps, axis=0) if gaps else None
        return with_bands(image, *self._bands)


def _has_alpha(tiles: PageReader) -> bool:
    """Whether the last band is opacity. It is judged once, from places all over a level, since one window may look
    opaque or clear by chance."""
    if not any(tiles.page.extrasamples[-1:]):
        return False
    height = min(tiles.height, 16)
    width = min(tiles.width, 16)
    sample = []
    for down, across in itertools.product((0.15, 0.5, 0.85), repeat=2):
        with contextlib.suppress(Unreadable):
            box = Box(int(down * (tiles.height - height)), int(across * (tiles.width - width)), height, width)
            sample.append(tiles.read(box)[0])
    return bool(sample) and with_alpha(Decoded(np.concatenate(sample)), tiles.page).alpha


def _shape(series: tifffile.TiffPageSeries) -> tuple[int, int]:
    return series.keyframe.imagelength, series.keyframe.imagewidth


def _may_be_specimen(series: tifffile.TiffPageSeries) -> bool:
    """Whether a picture is neither a slide's label nor the macro picture that shows it, which can name the patient."""
    page = series.keyframe
    named = _NOT_THE_SPECIMEN.fullmatch(series.name or "") and series.kind != "shaped"
    described = re.search(r"^(label|macro)\b", page.description, re.IGNORECASE | re.MULTILINE)
    is_ndpi_macro = series.kind == "ndpi" and page.tags.valueof(65421, 1) < 0  # Its magnification.
    return not (page.is_mask or named or described or is_ndpi_macro)


def _specimen(file: tifffile.TiffFile) -> tifffile.TiffPageSeries:
    if not (found := list(filter(_may_be_specimen, file.series))):
        raise Unreadable("it holds no picture but a slide's label or overview" if file.series else "it holds no image")
    return max(found, key=lambda series: math.prod(_shape(series)))


def _is_level(level: tifffile.TiffPageSeries, series: tifffile.TiffPageSeries) -> bool:
    """Whether a picture is a level of `series`. tifffile takes any of about a half, a third or a quarter of the size
    for one."""
    same = (level.keyframe.dtype, _leading(level)) == (series.keyframe.dtype, _leading(series))
    return level is series or (same and _may_be_specimen(level) and _is_plain(level))


def _leading(series: tifffile.TiffPageSeries) -> list[tuple[str, int]]:
    """The axes along which the pages are stacked, with their lengths."""
    return [(axis, n) for axis, n in zip(series.axes, series.shape, strict=True) if axis not in series.keyframe.axes]


def _choose_pages(series: tifffile.TiffPageSeries, planes: Planes) -> tuple[list[list[int]], tuple[str, ...]]:
    """For each band or group of bands, the pages of which it is the maximum; and what was chosen, for the log."""
    axes = _leading(series)
    is_colour = series.keyframe.photometric > PHOTOMETRIC.MINISBLACK
    numbers = np.arange(len(series)).reshape([n for _, n in axes])
    notes = []
    depth = 1
    for at, (axis, count) in reversed(list(enumerate(axes))):
        if axis == "Z" and planes == "max":
            numbers = np.moveaxis(numbers, at, -1)
            depth = count
            notes.append(f"the maximum of {count} depths is taken")
        elif (axis in "ZT" and planes != "bands") or (axis in "IQ" and is_colour):
            chosen = count // 2 if axis == "Z" else 0
            numbers = np.asarray(numbers.take(chosen, at))
            noun = {"Z": "depth", "T": "time"}.get(axis, "page")
            notes.append(f"{noun} {chosen + 1} of {count} is taken")
    return np.reshape(numbers, (-1, depth)).tolist(), tuple(notes)


def _is_plain(series: tifffile.TiffPageSeries) -> bool:
    """Whether each page is a picture that can be read in parts."""
    page = series.keyframe
    is_sideways = series.axes == "QYX" and not channels_first(series.shape)  # How tifffile saves [H, W, C] unasked.
    is_jpeg = "JP" in getattr(page.compression, "name", "")  # Their decoders give RGB.
    return (
        (page.photometric <= PHOTOMETRIC.SEPARATED or (page.photometric == PHOTOMETRIC.YCBCR and is_jpeg))
        and page.imagedepth == 1
        and (page.photometric == PHOTOMETRIC.PALETTE or not 1 < page.bitspersample < 8)
        and math.prod(n for _, n in _leading(series)) == len(series)
        and not is_sideways
    )
