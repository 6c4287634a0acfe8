"""Looks for large TIFFs inside tars and tables, where they cannot be read in windows."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np

from jssl.data.sources.base import Source
from jssl.data.sources.selection import Selection
from jssl.data.sources.subset import Subset
from jssl.data.sources.tables import TableSource
from jssl.data.sources.tar import TarSource
from jssl.data.unreadable import Unreadable
from jssl.data.windows.rasters import RasterHeader, tiff_header

_SAMPLED = 4  # Parquet reads a whole row group for each.


def headers_in_shards(source: Source, with_largest: bool) -> Iterator[tuple[str, RasterHeader]]:
    """The names and headers of the TIFFs in a sample. What `jssl pack` holds was judged when it was packed.

    A scene among tiles is the largest member of its tars. Finding that takes a pass over their index.
    """
    images = list(range(0, len(source), len(source) // _SAMPLED + 1))
    if with_largest and images and not source.are_files:
        images.append(int(_sizes(source).argmax()))
    for image in dict.fromkeys(images):
        if header := _header(source, image):
            yield source.name(image), header


def _sizes(source: Source) -> np.ndarray:
    """The bytes of each image that lies in a tar, and 0 for any other."""
    if not len(source):
        return np.zeros(0, np.int64)
    if isinstance(source, Subset):
        return np.concatenate(list(map(_sizes, source.parts)))[source.inner_rows(slice(None))]
    if isinstance(source, Selection):
        return _sizes(source.inner)[source.inner_rows(slice(None))]
    if isinstance(source, TarSource):
        return source.index.arrays["places"].reshape(len(source), -1)[:, 2]
    return np.zeros(len(source), np.int64)


def _header(source: Source, image: int) -> RasterHeader | None:
    if isinstance(source, Subset):
        return _header(*source.locate(image))
    if isinstance(source, Selection):
        return _header(source.inner, source.index.place(image)[0])
    if isinstance(source, TarSource):
        shard, offset, size = source.index.place(image)
        return tiff_header(source.shard(shard), offset, size)
    if isinstance(source, TableSource):
        with contextlib.suppress(OSError, Unreadable):
            if isinstance(record := source.record(image), bytes):
                return tiff_header(io.BytesIO(record))
    return None
