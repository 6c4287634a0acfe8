"""Cuts the slides and scenes among the images that an encoder is given. Each file is judged by itself."""

import concurrent.futures
import dataclasses
import functools
import logging
from collections.abc import Sequence

from jssl.data.config import DataConfig
from jssl.data.sources.base import Source
from jssl.data.sources.folder import suffix
from jssl.data.sources.index import IndexBuilder, IndexedSource, cached_index
from jssl.data.sources.subset import Subset
from jssl.data.windows.listed import ListedWindows
from jssl.data.windows.rasters import read_header
from jssl.data.windows.source import Shrinking, cut, is_scene

log = logging.getLogger(__name__)

_NEVER_SCENES = frozenset({"jpg", "jpeg", "jpe", "jfif", "png", "webp", "avif", "bmp", "gif", "npy"})
_THREADS = 16
_AT_ONCE = 4096


def cut_by_file(sources: Sequence[Source], config: DataConfig, key: str, shrinking: Shrinking) -> list[Source]:
    """As `cut`. Unless the config says which, the whole images come first, and then the windows of the others."""
    if config.window_size is not None:
        return cut(sources, config, key, shrinking)
    for_scenes = dataclasses.replace(config, window_size=shrinking.default_window, pixel_size=shrinking.pixel_size)
    whole: list[Source] = []
    scenes: list[Source] = []
    for source in sources:
        if isinstance(source, ListedWindows):
            whole.append(source.read_by(for_scenes) if shrinking.knows_windows else source)
            continue
        numbers = _scenes_among(source, shrinking) if source.are_files else []
        if 0 < len(numbers) < len(source) and isinstance(source, IndexedSource):
            whole.append(_subset(source, sorted(set(range(len(source))) - set(numbers))))
            scenes.append(_subset(source, numbers))
        else:
            (scenes if numbers else whole).append(source)
    if whole:
        whole = cut(whole, config, key, shrinking)
    if whole and scenes:
        log.info("%s: %s slides or scenes are cut into windows", key, f"{sum(map(len, scenes)):,}")
    return whole + (cut(scenes, for_scenes, key, shrinking, may_be_empty=bool(whole)) if scenes else [])


def needs_windows(path: str, shrinking: Shrinking) -> bool:
    """Whether a file is a slide or a large GeoTIFF."""
    if suffix(path) in _NEVER_SCENES or not (header := read_header(path)):
        return False
    return is_scene(header, shrinking.crop) or shrinking.spans_windows(header)


def _scenes_among(source: Source, shrinking: Shrinking) -> list[int]:
    judge = functools.partial(needs_windows, shrinking=shrinking)
    found = []
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        for first in range(0, len(source), _AT_ONCE):
            paths = {number: source.paths(number)[0] for number in range(len(source))[first : first + _AT_ONCE]}
            paths = {number: path for number, path in paths.items() if suffix(path) not in _NEVER_SCENES}
            found += [number for number, is_cut in zip(paths, pool.map(judge, paths.values()), strict=True) if is_cut]
    return found


def _subset(source: IndexedSource, numbers: list[int]) -> Subset:
    def build(builder: IndexBuilder) -> None:
        for number in numbers:
            builder.add(source.index.name(number), None, (0, number))

    return Subset(cached_index(("files of", source.index.folder, numbers), build), [source])
