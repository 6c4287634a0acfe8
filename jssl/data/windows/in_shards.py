"""Looks for large TIFFs inside tars and tables, where they cannot be read in windows."""

import contextlib
import io
from collections.abc import Iterator

from jssl.data.sources.base import Source
from jssl.data.sources.selection import Selection
from jssl.data.sources.subset import Subset
from jssl.data.sources.tables import TableSource
from jssl.data.sources.tar import TarSource
from jssl.data.unreadable import Unreadable
from jssl.data.windows.rasters import RasterHeader, tiff_header

_SAMPLED = 4  # Parquet reads a whole row group for each.


def headers_in_shards(source: Source) -> Iterator[tuple[str, RasterHeader]]:
    """The names and headers of the TIFFs in a sample. What `jssl pack` holds was judged when it was packed."""
    for image in range(0, len(source), len(source) // _SAMPLED + 1):
        if header := _header(source, image):
            yield source.name(image), header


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
