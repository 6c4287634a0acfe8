"""A fitted head as it is stored: one safetensors file, with all that is needed to apply it in its header.

A work folder has `heads/STEP/`, with `encoder.safetensors`, an ordinary export, and beside it `head.safetensors`.
Further heads on that encoder, those of `evaluation.sets` or of few-shot tries, are `head-NAME.safetensors`.
"""

import contextlib
import dataclasses
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from jssl import data, folder_names
from jssl.config.schema import section, settings
from jssl.data.dataset import evenly_spaced
from jssl.data.windows.source import SCENE_WINDOWS
from jssl.errors import UsageError, require
from jssl.weights import adapters, native, safetensors_file
from jssl.weights.model import ModelSpec, Weights, reshaped
from jssl.weights.tensors import Tensor, whole
from jssl.workdir import checkpoint, folders, retention

BEST = "best"
FILE = "head.safetensors"

_FILE_NAME = re.compile(r"head(?:-([\w-]+))?\.safetensors")
_DATA_KEYS = "nodata", "max_pixels", "split_version", "window_min_usable", "window_tissue"
_MEASURED_IMAGES = 9


@settings
class Reading:
    """How files became pixels when the head was scored. The fields of `data` keep their names."""

    pixels: data.PixelInfo = section(data.PixelInfo)
    decodes_whole: bool = False  # Whether large JPEGs were decoded at their full size.
    nodata: float | None = None
    max_pixels: int = data.DataConfig.max_pixels
    split_version: int = data.DataConfig.split_version
    window_size: int | None = None  # None: the images were taken whole. 0: so were slides and scenes.
    pixel_size: float | None = None
    window_min_usable: float = data.DataConfig.window_min_usable
    window_tissue: Literal["auto", "on", "off"] = "auto"
    image_side: int | None = None  # The median short side of whole images, which suits the windows of a scene.
    are_tiles: bool = False  # Whether those images had one size, so that a scene of a few times that is none of them.

    @classmethod
    def of_config(cls, config: data.DataConfig, pixels: data.PixelInfo, decodes_whole: bool) -> "Reading":
        values = {key: getattr(config, key) for key in (*_DATA_KEYS, "window_size")}
        return cls(pixels=pixels, decodes_whole=decodes_whole, pixel_size=config.pixel_size or None, **values)

    @classmethod
    def of(cls, dataset: data.Dataset, decodes_whole: bool) -> "Reading":
        """Takes the images that were scored."""
        reading = cls.of_config(dataset.config, dataset.pixels, decodes_whole)
        if dataset.has_windows:
            return reading
        shapes = []
        for index in evenly_spaced(range(len(dataset)), _MEASURED_IMAGES):
            with contextlib.suppress(data.Unreadable):
                shapes.append(dataset.decoded(index).pixels.shape[:2])
        side = int(np.median(list(map(min, shapes)))) if shapes else None
        are_tiles = side is not None and len(set(shapes)) == 1 and max(shapes[0]) < SCENE_WINDOWS * side
        whole = 0 if reading.window_size == 0 else None
        return dataclasses.replace(reading, window_size=whole, pixel_size=None, image_side=side, are_tiles=are_tiles)

    def data_settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in (*_DATA_KEYS, "window_size", "pixel_size")}


@settings
class HeadSpec:
    """A `linear` head has `weight` [F, C] and `bias` [C]. Its F features are the CLS tokens of `layers`, side by side,
    and then any mean patch token. The other kinds name their own tensors."""

    kind: Literal["linear", "attentive", "segment", "depth"]
    task: str  # Of the run that fitted it.
    reading: Reading
    resize_size: int  # A classifier's images have their short side resized to this.
    crop_size: int  # The side of what the encoder is given.
    classes: tuple[str, ...] = ()  # In the order of the outputs.
    colours: tuple[tuple[int, int, int], ...] | None = None  # Of the classes, in masks.
    multi_label: bool = False  # Whether each class has a sigmoid of its own, in the place of one softmax.
    layers: tuple[int, ...] = ()  # The blocks that it reads, from 0, after the final norm. Empty: the encoder's output.
    mean_patch: bool = False  # Whether it also reads the mean patch token of the last of them.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # What only its kind needs, as plain values.
    scores: dict[str, float] = dataclasses.field(default_factory=dict)  # Its own, on the validation set.
    step: int = 0
    dtype: str = "float32"  # What the encoder computed in when the head was scored.
    encoder_checksum: str = ""
    encoder_origin: str = ""  # Where the encoder is, if the run was told to make no copy of it.


class Fitted(NamedTuple):
    spec: HeadSpec
    tensors: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Head:
    spec: HeadSpec
    tensors: dict[str, np.ndarray]
    # The backbone, with the preprocessing that was scored. None: a probe's `custom_encoder`, which is code.
    encoder: Weights | None

    @classmethod
    def on(cls, encoder: Weights | None, spec: HeadSpec, tensors: Mapping[str, Tensor]) -> "Head":
        if encoder:
            backbone = reshaped(encoder, fp8_enabled=False)
            scored = ModelSpec(
                backbone=backbone.spec.backbone,
                pixels=spec.reading.pixels,
                resize_size=spec.resize_size,
                crop_size=spec.crop_size,
                window_size=spec.reading.window_size or None,
                pixel_size=spec.reading.pixel_size,
            )
            encoder = Weights(scored, backbone.tensors, encoder.file)
        return cls(spec, {path: whole(tensor) for path, tensor in tensors.items()}, encoder)


HEAD = native.Format("a head", FILE, 1, "jssl_head_version", "jssl_head", HeadSpec, None)


def file_name(name: str) -> str:
    return f"head-{name}.safetensors" if name else FILE


def is_head(path: Path) -> bool:
    return path.suffix == ".safetensors" and path.is_file() and HEAD.version_key in safetensors_file.read(path)[1]


def files_in(folder: Path) -> dict[str, Path]:
    """Gives the heads of one step, by name. The main one has the empty name."""
    matches = ((_FILE_NAME.fullmatch(path.name), path) for path in sorted(folder.glob("head*")))
    return {match[1] or "": path for match, path in matches if match}


def steps(workdir: Path) -> list[int]:
    found = (workdir / folder_names.HEADS).glob("*")
    return sorted(int(folder.name) for folder in found if folder.name.isdecimal() and files_in(folder))


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """Identifies an encoder's backbone by its values."""
    sums = {path: adapters.checksum(path, x) for path, x in sorted(tensors.items()) if path.startswith("backbone.")}
    return f"{zlib.crc32(json.dumps(sums).encode()):08x}"


def locate(path: Path, selectors: Sequence[str]) -> Path | None:
    """Finds the folder of the heads that a work folder or a checkpoint stands for. None: none were kept."""
    if any(map(is_head, files_in(path).values())):
        return path
    if path.parent.name == folder_names.CHECKPOINTS:
        require(BEST not in selectors, f"{path} is one checkpoint. Put :best after the work folder.")
        folder = _work_folder(path.parent.parent) / folder_names.HEADS / path.name
        return folder if files_in(folder) else None
    workdir = _work_folder(path.parent if path.name in (folder_names.HEADS, folder_names.CHECKPOINTS) else path)
    kept = steps(workdir)
    if not kept:
        return None
    has_choice = bool(checkpoint.steps(workdir / folder_names.CHECKPOINTS))
    step = best_step(workdir) if BEST in selectors and has_choice else kept[-1]
    return workdir / folder_names.HEADS / str(step) if step in kept else None


def best_step(workdir: Path) -> int:
    best = retention.listed_best(workdir / folder_names.CHECKPOINTS)
    if best is None:
        raise UsageError(
            f"{workdir} has no best checkpoint. A run keeps one if checkpointing.best names a metric, such as "
            "top1:max. Leave out :best for the newest."
        )
    return best.step


def _work_folder(path: Path) -> Path:
    """That of a run with stages stands for its present stage."""
    link = path / folder_names.CHECKPOINTS
    return path / link.readlink().parent if folders.is_link_to_stage(link) else path


def choose(folder: Path, selectors: Sequence[str]) -> Path:
    """Gives the head that is named after a colon, or else the main one, or else the only one but for its tries."""
    found = files_in(folder)
    name = ":".join(selector for selector in selectors if selector != BEST)
    first_tries = [other for other in found if not re.search(r"(^|-)try\d+$", other)]
    if not name and len(first_tries) == 1:
        name = first_tries[0]
    names = ", ".join(filter(None, found))
    remedy = f"Put one of {names} after a colon, as in RUN:{max(found)}." if names else f"Leave out :{name}."
    require(name in found, f"{folder} holds no {f'head called {name}' if name else 'main head'}. {remedy}")
    return found[name]


def read(file: Path, opener: adapters.Opener) -> Head:
    spec, tensors = HEAD.read(file)
    return Head.on(encoder_of(file, opener) if spec.encoder_checksum else None, spec, tensors)


def encoder_of(file: Path, opener: adapters.Opener) -> Weights:
    """Opens the encoder on which the head in `file` was fitted, and refuses any other."""
    spec, _ = HEAD.read(file)
    require(spec.encoder_checksum, f"{file} was fitted on a custom_encoder, which is your own code and has no weights.")
    beside = file.with_name(native.FILE)
    require(
        beside.exists() or spec.encoder_origin,
        f"{file} needs the {native.FILE} that was beside it. Copy the head's whole folder.",
    )
    source = str(beside) if beside.exists() else spec.encoder_origin
    try:
        encoder = opener(source)
    except UsageError as error:
        raise UsageError(f"The encoder of {file} cannot be opened. {error}") from error
    require(
        checksum(encoder.tensors) == spec.encoder_checksum,
        f"{file} was fitted on other weights than those in {source}. Put the original ones back.",
    )
    return dataclasses.replace(encoder, doubt="")  # The head was fitted with these statistics.
