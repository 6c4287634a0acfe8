"""What names say about which files are masks, and about the image that each belongs to. No file is opened here."""

import collections
import functools
import re
import unicodedata
from collections.abc import Callable, Hashable, Mapping
from typing import Literal, NamedTuple

Role = Literal["image", "mask", "depth"]
Roles = dict[int, Role | None]
Names = Mapping[int, str]  # Relative paths, by the numbers of their files.

MASK_WORD = re.compile(r"masks?|labels?|segs?|segmentations?|gts?|(ground)?truths?|ann|annots?|annotations?|trimaps?")
IMAGE_WORD = re.compile(r"images?|imgs?|jpeg|photos?|pictures?|tiles?|frames?|inputs?|data|raw|rgb|sat|originals?")
FILLER = frozenset({"class", "object", "instance", "semantic", "ground", "color", "binary", "map", "maps"})
LOSSY = ("jpg", "jpeg", "jpe", "jfif")

_OTHER_MASK_WORD = re.compile(r"anns|annos?|lbls?|msks?|(seg|label)(maps?|masks?)|targets?")
_DEPTH_WORD = re.compile(r"depths?|depthmaps?")
# Masks of these kinds are for people, or for other tasks, and give way to plain ones.
_SECOND_CHOICE = frozenset({"color", "colour", "colored", "coloured", "rgb", "vis", "viz", "visualization", "preview"})
_SECOND_CHOICE |= {"instance", "instances", "object", "panoptic", "overlay"}
_FILLER = FILLER | _SECOND_CHOICE | {"colors", "dir", "id", "ids", "index", "png", "jpg", "tif", "npy", "sync"}
_FILLER |= {"of", "simple", "cp"}  # ImageJ's `Mask of 1`, ilastik's `1_Simple Segmentation`, Cellpose's `1_cp_masks`.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_JOINED = re.compile(r"(?<![a-z])(train|val|test)(annot|masks?|labels?|images?)(?![a-z])", re.IGNORECASE)
_PREFIX, _SUFFIX = re.compile(r"^[^\W\d_]+[ _.-]"), re.compile(r"[ _.-][^\W\d_]+$")
_LAST_WORDS = re.compile(r"((?:^|[ _.-])[^\W\d_]+){1,2}$")
_LAST_PART = re.compile(r"[ _.-](?:\d*[^\W\d_][^\W_]*|0000)$")
_SPLIT = re.compile(
    r"(?:\w+ )?(?:(?P<train>train|training|tr)|(?P<val>val|valid|validation|dev|eval)|(?P<test>test|testing|ts))"
    r"(?: (?:set|dataset|split|\d+))*"
)


class Matched(NamedTuple):
    pairs: dict[int, int]  # Each image's mask.
    images: list[int]  # Without a mask.
    masks: list[int]  # Without an image.
    unclear: list[list[int]]  # Images and masks that all go by one name: an image first, and a mask last.


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


@functools.lru_cache(maxsize=4096)
def role(part: str) -> Role | None:
    """What the name of a folder, or a file's without its extension, says that it holds."""
    roles = set(map(_role_of_word, _words(part)))
    known: tuple[Role, ...] = ("depth", "mask", "image")
    return next((x for x in known if x in roles), None)


def folder_role(name: str) -> Role | None:
    return _role_of_folder(_folder(name))


@functools.lru_cache(maxsize=4096)
def rest(part: str) -> str:
    """What a part of an image's path has in common with that of its mask's."""
    return " ".join(word for word in _words(part) if not _role_of_word(word) and word not in _FILLER)


@functools.lru_cache(maxsize=4096)
def is_second_choice(part: str) -> bool:
    return not _SECOND_CHOICE.isdisjoint(_words(part))


def split_of(name: str) -> str | None:
    """`train`, `val` or `test`, by the first folder that is named after one."""
    return next((found.lastgroup for part in _folders(_folder(name)) if (found := _SPLIT.fullmatch(part))), None)


def stem(name: str) -> str:
    file = name.rpartition("/")[2]
    return unicodedata.normalize("NFC", file.rpartition(".")[0] or file)


def match_within(names: Names, wanted: Role) -> Matched:
    """Images and masks that lie in folders named for them; or else side by side, as `1.jpg` and `1_mask.png` do; or
    else as `1.jpg` and `1.png`."""
    for way in (_by_folders, _by_file_names, _by_formats):
        roles = way(names, wanted)
        images = {number: names[number] for number, own in roles.items() if own in (None, "image")}
        masks = {number: names[number] for number, own in roles.items() if own == wanted}
        found = match(images, masks, wanted, loosely=way is _by_folders)
        # One photograph that is there in two formats is no layout.
        if 2 * len(found.pairs) > len(images) or (way is not _by_formats and (found.pairs or found.unclear)):
            return found
    return Matched({}, list(names), [], [])


def images_among(names: Names) -> Names:
    """Without the folders of masks, depths and previews, unless there is nothing else."""
    return {i: names[i] for i, own in _by_folders(names, "mask").items() if own in (None, "image")} or names


def _by_folders(names: Names, wanted: Role) -> Roles:
    """Without `overlay/` beside `images/`."""
    roles = {number: folder_role(name) for number, name in names.items()}
    if "image" not in roles.values():
        return roles
    return {number: own for number, own in roles.items() if own or not is_second_choice(_folder(names[number]))}


def _by_file_names(names: Names, wanted: Role) -> Roles:
    """`target_1.jpg` is an image if `target_1_mask.png` lies beside it."""
    roles = {number: role(stem(name)) for number, name in names.items()}
    named = {number: (_folder(names[number]), stem(names[number])) for number, own in roles.items() if own == wanted}
    owners = {(place[0], own) for number, place in named.items() if (own := _without_affix(names[number])) != place[1]}
    return roles | {number: "image" for number, place in named.items() if place in owners}


def _by_formats(names: Names, wanted: Role) -> Roles:
    roles: dict[str, Role] = {"png": wanted} | dict.fromkeys(LOSSY, "image")
    endings = {i: x.rpartition(".")[2].lower() for i, x in names.items() if folder_role(x) in (None, "image")}
    return {number: roles[ending] for number, ending in endings.items() if ending in roles}


def match(images: Names, masks: Names, wanted: Role, loosely: bool = True) -> Matched:
    """By their paths without the words for either, and without extensions. `loosely` allows for folders that only one
    side has, and for any suffix that all of one side share."""
    if not (images and masks):
        return Matched({}, list(images), list(masks), [])
    masks = _first_choice(masks, wanted)
    found = _match(images, masks, lambda name: _folders(_folder(name)))
    if found.pairs or found.unclear or not loosely:
        return found
    for these, those in ((images, masks), (images, _cut(masks)), (_cut(images), masks), (_cut(images), _cut(masks))):
        if (near := _match(these, those, lambda name: _folders(_folder(name)))).pairs:
            return near
        near = _match(these, those, split_of)
        if (near.pairs or near.unclear) and all(
            _is_nested(images[image], masks[mask]) for image, mask in near.pairs.items()
        ):
            return near
    return found


def _match(images: Names, masks: Names, place: Callable[[str], Hashable]) -> Matched:
    """Each rule is for the files that the stricter ones have left over."""
    rules: tuple[tuple[Callable[[str], str], Callable[[str], str]], ...] = (
        (stem, stem),
        (lambda name: stem(name + "."), stem),  # As in 1.jpg.png.
        (stem, _without_affix),
        (lambda name: rest(stem(name)), lambda name: rest(stem(name))),
    )
    sides = dict(images), dict(masks)
    pairs, unclear = {}, []
    for rule in rules:
        groups: dict[Hashable, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
        for side in (0, 1) if all(sides) else ():
            for number, name in sides[side].items():
                groups[place(name), rule[side](name)][side].append(number)
        for own in filter(all, groups.values()):
            if len(own[0]) == len(own[1]) == 1:
                pairs[own[0][0]] = own[1][0]
            else:
                unclear.append(own[0] + own[1])
            for left, numbers in zip(sides, own, strict=True):
                for number in numbers:
                    del left[number]
    return Matched(dict(sorted(pairs.items())), list(sides[0]), list(sides[1]), unclear)


def _first_choice(masks: Names, wanted: Role) -> Names:
    """Without `masks_color/` beside `masks/`, or `1_depth.png` beside `1_mask.png`."""

    def is_plain(name: str) -> bool:
        ending = found[0] if (found := _LAST_WORDS.search(stem(name))) else ""
        named = role(ending)
        is_other = named not in (None, "image", wanted) and (wanted == "mask" or named != folder_role(name))
        return not (is_other or _is_second_folder(_folder(name)) or (named == wanted and is_second_choice(ending)))

    return {number: name for number, name in masks.items() if is_plain(name)} or masks


def _without_affix(name: str) -> str:
    own = stem(name)
    for pattern in (_SUFFIX, _PREFIX):
        if (found := pattern.search(own)) and role(found[0]) in ("mask", "depth"):
            return own[: found.start()] + own[found.end() :]
    return own


def _cut(names: Names) -> Names:
    """Without the suffix that all have, as CamVid's masks have `_L`."""
    found = {(last := _LAST_PART.search(stem(name))) and last[0] for name in names.values()}
    if len(found) > 1 or len(names) < 2 or not (ending := found.pop()):
        return names
    return {number: f"{_folder(name)}/{stem(name).removesuffix(ending)}.x" for number, name in names.items()}


def _is_nested(image: str, mask: str) -> bool:
    """Whether one has all the folders of the other, but for two that stand side by side and are named for each."""
    sides = [_folder(name).split("/") for name in (image, mask)]
    fork = next((i for i, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), None)
    if fork is not None and role(sides[0][fork]) == "image" and role(sides[1][fork]) in ("mask", "depth"):
        sides = [own[fork + 1 :] for own in sides]
    fewer, more = sorted((set(_folders("/".join(own))) for own in sides), key=len)
    return fewer <= more


def _words(part: str) -> list[str]:
    return words(_JOINED.sub(r"\1_\2", part.replace("leftImg8bit", "images").replace("gtFine", "gt")))


@functools.lru_cache(maxsize=4096)
def _role_of_word(word: str) -> Role | None:
    if MASK_WORD.fullmatch(word) or _OTHER_MASK_WORD.fullmatch(word):
        return "mask"
    return "depth" if _DEPTH_WORD.fullmatch(word) else "image" if IMAGE_WORD.fullmatch(word) else None


def _folder(name: str) -> str:
    return name.rpartition("/")[0]


@functools.lru_cache(maxsize=4096)
def _folders(folder: str) -> tuple[str, ...]:
    return tuple(filter(None, map(rest, unicodedata.normalize("NFC", folder).split("/"))))


@functools.lru_cache(maxsize=4096)
def _role_of_folder(folder: str) -> Role | None:
    """The innermost folder that says anything decides."""
    return next(filter(None, map(role, reversed(folder.split("/")))), None)


@functools.lru_cache(maxsize=4096)
def _is_second_folder(folder: str) -> bool:
    parts = folder.split("/")
    first = next((i for i, part in enumerate(parts) if role(part) in ("mask", "depth")), len(parts))
    return any(is_second_choice(part) for i, part in enumerate(parts[first:]) if not (i and rest(part)))
