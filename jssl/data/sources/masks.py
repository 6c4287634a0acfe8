"""Tells segmentation masks from the images that they lie beside. A name alone will not do: `mask` may be a class."""

import collections
import re

import numpy as np

from jssl.data.decode import decode
from jssl.data.sources.index import IndexBuilder, IndexedSource
from jssl.data.unreadable import Unreadable

_MASK_WORD = re.compile(r"masks?|labels?|segs?|segmentations?|gts?|(ground)?truths?|ann|annots?|annotations?|trimaps?")
_IMAGE_WORD = re.compile(r"images?|imgs?|jpeg|photos?|pictures?|tiles?|frames?|inputs?|data|raw|rgb|sat|originals?")
_FILLER = {"class", "object", "instance", "semantic", "ground", "color", "binary", "map", "maps"}
_MAY_BE_MASK = re.compile("mask|label|seg|gt|truth|ann|trimap", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_TRIED, _LARGEST = 5, 2**26
_MOST_COLOURS, _FLAT_SHARE = 32, 0.9


def find(source: IndexedSource, builder: IndexBuilder) -> set[int]:
    """Files that are named alike are masks if they look like masks, and most have an image of the same name."""
    groups = collections.defaultdict(list)
    for number, name in enumerate(source.index.names()):
        if _MAY_BE_MASK.search(name) and (words := frozenset(filter(_MASK_WORD.fullmatch, _words(name)))):
            groups[words].append(number)
    suspects = [group for group in groups.values() if _look_like_masks(source, group)]
    suspected = {number for group in suspects for number in group}
    if len(suspected) in (0, len(source)):
        return set()
    of_images = {key for i, name in enumerate(source.index.names()) if i not in suspected for key in _keys(name)}
    found: set[int] = set()
    for group in suspects:
        example = f"{len(group):,} masks, such as {source.index.name(group[0])[:200]}"
        if 2 * sum(not of_images.isdisjoint(_keys(source.index.name(number))) for number in group) >= len(group):
            found.update(group)
            builder.notes.append(f"left out {example}")
        else:
            builder.warnings.append(
                f"There seem to be {example}, among the images. If so, name the images' own folder, or a pattern."
            )
    return found


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _keys(name: str) -> list[str]:
    """What an image and its mask have in common: the name without the words for either, or else the folder that holds
    both `images/` and `masks/`."""

    def rest(words: list[str]) -> list[str]:
        return [x for x in words if not (_MASK_WORD.fullmatch(x) or _IMAGE_WORD.fullmatch(x) or x in _FILLER)]

    folder, _, file = name.rpartition("/")
    parent, _, own = folder.rpartition("/")
    keys = [" ".join(rest(_words(f"{folder}/{file.rpartition('.')[0] or file}")))]
    return [*keys, f"{parent}/"] if own and not rest(_words(own)) else keys


def _look_like_masks(source: IndexedSource, numbers: list[int]) -> bool:
    """Whether most of a few files have few colours, or flat ones."""
    votes = []
    for number in numbers[:: -(-len(numbers) // _TRIED)]:
        try:
            pixels = decode(source.record(number), _LARGEST).pixels
        except (Unreadable, OSError):
            continue
        rows = pixels[:: max(len(pixels) // 32, 1)]
        is_flat = rows.shape[1] > 1 and (rows[:, 1:] == rows[:, :-1]).all(2).mean() >= _FLAT_SHARE
        votes.append(is_flat or len(np.unique(rows.reshape(-1, rows.shape[2]), axis=0)) <= _MOST_COLOURS)
    return 2 * sum(votes) > len(votes)
