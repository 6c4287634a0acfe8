"""Large scenes and slides as sets of windows.

`tiles` reads a part of a TIFF page, `rasters` a file's levels, and `scene` a place at any pixel size. `cells` finds
the windows that are worth reading, `index` caches them, and `source` numbers them.
"""

import dataclasses
import logging
import math
from collections.abc import Iterable, Iterator, Sequence

from jssl.data.config import DataConfig
from jssl.data.sources.base import Source
from jssl.data.windows.cells import Shift
from jssl.data.windows.index import is_files, paths_of
from jssl.data.windows.picture import save_picture
from jssl.data.windows.rasters import Header, read_header
from jssl.data.windows.source import WindowSource
from jssl.errors import require

__all__ = ["Shift", "Shrinking", "WindowSource", "cut", "has_scenes", "save_picture"]

log = logging.getLogger(__name__)

_SAMPLED = 16
_MANY_TIMES, _NEVER_LARGE = 8, 1024  # An image is large from this many crops a side, but not below this many pixels.
_SCENE_WINDOWS = 3  # With fewer windows a side, an image to be scored is a tile.


@dataclasses.dataclass(frozen=True)
class Shrinking:
    """What becomes of whole images, and so of large ones if `data.window_size` is not set."""

    crop: int | None = None  # The side that they are shrunk to, if it is known.
    default_window: int | None = None  # Slides and large GeoTIFFs are cut into these. None: they get a warning too.
    is_wanted: bool = False  # The user asked for whole images.


def cut(sources: Sequence[Source], config: DataConfig, key: str, shrinking: Shrinking) -> list[Source]:
    """Each source of files as its windows, if there are to be any."""
    if not config.window_size:
        if shrinking.is_wanted:
            return list(sources)
        paths = list(_sampled_paths(sources))
        if not (shrinking.default_window and has_scenes(paths, shrinking.crop)):
            _warn_if_large(paths, shrinking.crop, key)
            return list(sources)
        config = dataclasses.replace(config, window_size=shrinking.default_window)
    found, reason = list[Source](), ""
    for source in sources:
        if not is_files(source) or (key.startswith("evaluation.") and config.path and _are_tiles(source, config)):
            log.info("%s: these images are taken whole, and are not cut into windows", key)
            found.append(source)
        elif len(windows := WindowSource(source, config)):
            found.append(windows)
        else:
            reason = windows.index.facts["warnings"][0]
    require(found, f"there are no windows. {reason}.")
    return found


def has_scenes(paths: Sequence[str], crop: int | None) -> bool:
    """Whether a sample holds a slide or a large GeoTIFF, which nobody wants shrunk to one crop."""
    return any(_is_scene(header, crop) for _, header in _headers(paths[:: len(paths) // _SAMPLED + 1]))


def _is_scene(header: Header, crop: int | None) -> bool:
    return header.is_slide or (header.is_scene and _is_large(header, crop or 224))


def _is_large(header: Header, crop: int) -> bool:
    return math.prod(header.shape) >= max(_MANY_TIMES * crop, _NEVER_LARGE) ** 2


def _warn_if_large(paths: Sequence[str], crop: int | None, key: str) -> None:
    for path, header in _headers(paths):
        if _is_large(header, crop or 224) and (crop or _is_scene(header, crop)):
            log.warning(
                "%s has %d x %d pixels and is taken as one image%s, which is slow and loses its detail. If it is a "
                "scene or a slide, cut it into windows with data.window_size=256%s.",
                *(path, *header.shape, f" for crops of {crop}" if crop else ""),
                "" if "." in key else " (here, window_size)" if key == "x" else " (here, --window-size)",
            )
            return


def _are_tiles(source: Source, config: DataConfig) -> bool:
    """A run on scenes is often scored on labelled tiles, each of which is one example whatever its size."""
    least = _SCENE_WINDOWS * (config.window_size or 0)
    headers = [read_header(path) for path in _sampled_paths([source])]
    return any(headers) and all(max(x.shape) < least and not x.is_slide for x in headers if x)


def _sampled_paths(sources: Sequence[Source]) -> Iterator[str]:
    for source in sources[:: len(sources) // _SAMPLED + 1]:
        if is_files(source):
            yield from (paths_of(source, image)[0] for image in range(0, len(source), len(source) // _SAMPLED + 1))


def _headers(paths: Iterable[str]) -> Iterator[tuple[str, Header]]:
    return ((path, header) for path in paths if (header := read_header(path)))
