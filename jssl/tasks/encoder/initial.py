"""Fits a student to its initial weights and to its data."""

import dataclasses
import functools
import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jssl import trees
from jssl.config import policy, schema, stage_links, trust
from jssl.data import CropsConfig, PixelInfo
from jssl.data.pixels import ranges
from jssl.errors import UsageError, require
from jssl.models.backbone import n_layers
from jssl.models.config import BackboneConfig
from jssl.tasks.encoder.config import EncoderConfig, StudentConfig
from jssl.weights import ModelSpec, Weights, adapters, owned, widen
from jssl.weights.statistics import Statistics

logger = logging.getLogger(__name__)

_KEYS = tuple(field.name for field in dataclasses.fields(BackboneConfig))
# The keys of a backbone that a resume may change are also those that a run chooses freely, whatever its weights.
TRAINING_KEYS = tuple(key for key in _KEYS if policy.may_change(EncoderConfig, f"student.{key}", is_training=True))
_OFFSET = "pos_embed_table_offset"
# Two ViTs may differ in these and still take the same weights.
_SPELLING_KEYS = (
    "arch",
    "ffn_ratio",
    "in_chans",
    "pos_embed_rope_periods",
    "convnext_depths",
    "convnext_dims",
    _OFFSET,
)
_NEEDED_AGAIN = (
    " Checkpoints leave out the frozen weights, so a resumed run needs the same ones. If they have moved, name their "
    "new place, or give the name by which the run first took them, for which it has a copy."
)


@dataclasses.dataclass(frozen=True)
class Start:
    """What a student starts from."""

    weights: Weights | None
    pixels: PixelInfo
    origin: str = ""  # The source that names the weights from any folder.
    has_other_bands: bool = False  # The images' channels are not those that the weights were made for.
    released: Weights | None = None  # The weights as they were opened, before they were fitted to the channels.

    @classmethod
    def open(cls, config: EncoderConfig, of_data: PixelInfo, complete: bool) -> "Start":
        """Opens the initial weights. If `complete` is false, it does so only if they give the architecture."""
        student = config.student
        channels = of_data.channels
        require(
            student.in_chans in (None, channels),
            f"student.in_chans is {student.in_chans}, but the images have {channels} channels. Leave it None.",
        )
        require(
            student.init or not (complete and student.is_partial_finetune),
            "student.lora_rank and student.train_last_blocks freeze weights, which would stay random. Name trained "
            "ones with --config.student.init=SOURCE.",
        )
        own_code = student.arch if student.is_custom else None
        if own_code:
            trust.allow(own_code, remember=True)
            # Tracing it now reports a mistake in the module before a device or the work folder is touched.
            n_layers(dataclasses.replace(backbone_of(student), in_chans=channels))
        if not (student.init and (complete or student.arch is None)):
            return cls(None, choose_pixels(of_data, None, config.crops), has_other_bands=channels != 3)

        note = _NEEDED_AGAIN if student.is_partial_finetune else ""
        weights = open_source("student.init", student.init, note, own_code, stated_statistics(config.crops))
        if weights.spec.backbone.is_custom:  # Opening them has shown that the user has named their code.
            trust.allow(str(weights.spec.backbone.arch), remember=True)
        pixels = of_data if config.crops.rgb_mean else ranges.for_rgb_weights(of_data, weights.spec.pixels)
        pixels = choose_pixels(pixels, weights, config.crops)
        _warn_of_other_statistics(pixels, weights.spec.pixels, student.init)
        fitted = widen(weights, channels, of_data.colours)
        has_other_bands = fitted is not weights
        if has_other_bands:
            _log_fitting(of_data)
        start = cls(fitted, pixels, weights.origin, has_other_bands, released=weights)
        if student.arch is not None:
            remedy = "To take the architecture from the weights, pass --config.student.arch=None."
            require_same_architecture(student, weights.spec.backbone, student.init, remedy)
        return start

    @functools.cached_property
    def checksums(self) -> dict[str, str]:
        """The checksum of each of the backbone's tensors. Finding them reads all the weights."""
        found = self.weights.tensors if self.weights else {}
        return {path: adapters.checksum(path, x) for path, x in found.items() if path.startswith("backbone.")}

    def require_unchanged(self) -> None:
        """Reads the weights again. A run that has no copy of them sees whatever is written over their file."""
        found = self.weights.tensors if self.weights else {}
        require(
            all(adapters.checksum(path, found[path]) == x for path, x in self.checksums.items()),
            f"{self.origin} has been overwritten during the run, so nothing can be exported. Put the original weights "
            "back, and run the same command again.",
        )

    def settings(self, student: StudentConfig) -> StudentConfig:
        """Returns the student's settings with the weights' architecture and the images' channels."""
        if self.weights:
            from_weights = set(_KEYS) - set(TRAINING_KEYS)
            if student.pos_embed_table_offset is not None:
                from_weights.remove(_OFFSET)
            backbone = self.weights.spec.backbone
            student = dataclasses.replace(student, **{key: getattr(backbone, key) for key in from_weights})
        return dataclasses.replace(student, in_chans=self.pixels.channels)

    def tensors(self, student: StudentConfig, unit: str, shapes: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the initial tensors of the student and of its moving average. They and `shapes` go by their paths in
        the state."""
        if self.weights is None:
            return {}
        chosen = _select(student, self.weights, trees.flatten(trees.unflatten(shapes)["params"][unit]))
        places = (f"params.{unit}", f"aux.{unit}.teacher")
        return {f"{place}.{path}": x for path, x in chosen.items() for place in places}


def stated_statistics(crops: CropsConfig) -> Statistics | None:
    return Statistics("the config", crops.rgb_mean, crops.rgb_std) if crops.rgb_mean and crops.rgb_std else None


def _warn_of_other_statistics(used: PixelInfo, theirs: PixelInfo, source: str) -> None:
    """A config that was written for other weights may bring their statistics along."""
    if used.rgb and theirs.rgb and not (np.allclose(used.mean, theirs.mean) and np.allclose(used.std, theirs.std)):
        logger.warning(
            "crops.rgb_mean and crops.rgb_std differ from those of %s, %s and %s, so step 0 is not that model. Set "
            "both to None to take its own.",
            *(source, list(theirs.mean), list(theirs.std)),
        )


def _log_fitting(pixels: PixelInfo) -> None:
    filters = "Each gets the mean of the filters of red, green and blue."
    if pixels.channels >= 3:
        numbers = ", ".join(str(position + 1) for position in pixels.colours or range(3))
        reason = "by their names" if pixels.colours else "as the first three; data.bands sets another order"
        filters = f"Channels {numbers} get the filters of red, green and blue, {reason}."
    logger.info(
        "The first layer is fitted to %d bands, so step 0 is not the released model. %s", pixels.channels, filters
    )


def backbone_of(student: BackboneConfig) -> BackboneConfig:
    """Returns the part of a student's settings that is stored with its weights."""
    values = {key: getattr(student, key) for key in _KEYS}
    if student.is_custom:
        values["arch"] = trust.absolute(values["arch"])
    return BackboneConfig(**values)


def model_spec(config: EncoderConfig, pixels: PixelInfo) -> ModelSpec:
    """Describes the encoder without heads. The config's statistics, which a resume may have settled, win over those
    of `pixels`."""
    crop = config.evaluation.crop_size or config.crops.global_crops_size[0]
    return ModelSpec(
        backbone=backbone_of(config.student),
        pixels=choose_pixels(pixels, None, config.crops),
        resize_size=max(config.evaluation.resize_size or crop * 8 // 7, crop),
        crop_size=crop,
        resize_mode=config.evaluation.resize_mode or "crop",
        interpolation=config.evaluation.interpolation or "bicubic",
        window_size=config.data.window_size or None,
        pixel_size=config.data.pixel_size or None,
    )


def open_source(
    key: str, source: str, note: str = "", arch: str | None = None, stated: Statistics | None = None
) -> Weights:
    """Opens the weights that the config's `key` names. `note` is added to any complaint."""
    stage_links.require_resolved(key, source)
    try:
        return owned.open_source(source, arch, stated)
    except UsageError as error:
        raise UsageError(f"{key}: {error}{note}") from error


def _architecture(config: BackboneConfig) -> dict[str, Any]:
    """Returns what makes a backbone another function of its weights, however its size was spelled."""
    if config.is_convnext:
        return {"convnext_depths": config.stage_depths, "convnext_dims": config.stage_widths}
    if config.is_custom:
        stored = json.loads(json.dumps(schema.to_plain(backbone_of(config))))  # Stored options have lists for tuples.
        return {key: value for key, value in stored.items() if key not in ("in_chans", "layerscale", *TRAINING_KEYS)}
    sizes = {
        "embed_dim": config.width,
        "depth": config.n_blocks,
        "num_heads": config.heads,
        "ffn_hidden_dim": config.hidden,
    }
    ignored = (*sizes, *_SPELLING_KEYS, *TRAINING_KEYS)
    options = {key: getattr(config, key) for key in _KEYS if key not in ignored}
    options["ffn_layer"] = config.ffn_layer.rstrip("0123456789")
    options["layerscale"] = bool(config.layerscale)
    return sizes | options


def require_same_architecture(student: BackboneConfig, found: BackboneConfig, source: str, remedy: str) -> None:
    problem = f"{source} has another architecture than the student"
    require(student.is_custom == found.is_custom, f"{problem}: arch is {found.arch}, not {student.arch}. {remedy}")
    ours = _architecture(student)
    theirs = _architecture(found)
    differences = [f"{key} is {theirs.get(key)}, not {ours[key]}" for key in ours if ours[key] != theirs.get(key)]
    require(not differences, f"{problem}: {'; '.join(differences)}. {remedy}")


def choose_pixels(of_data: PixelInfo, weights: Weights | None, crops: CropsConfig) -> PixelInfo:
    """Statistics come from the config, or else from initial weights made for such pixels, or else from the data."""
    source = of_data
    if weights is not None:
        theirs = weights.spec.pixels
        same_channels = (theirs.rgb, theirs.channels) == (of_data.rgb, of_data.channels)
        if same_channels and (theirs.rgb or theirs.scale == of_data.scale):
            source = theirs
    return dataclasses.replace(of_data, mean=crops.rgb_mean or source.mean, std=crops.rgb_std or source.std)


def _select(student: StudentConfig, weights: Weights, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Chooses the tensors to load into a student with these flat shapes, and logs what is missing or unused."""
    for key in ("init_include", "init_exclude"):
        for pattern in getattr(student, key):
            require(
                any(trees.matches(path, [pattern]) for path in weights.tensors),
                f"student.{key} holds {pattern}, which matches nothing in {student.init}. Its paths are like "
                f"{next(iter(weights.tensors))}; a stack of blocks is taken or left whole.",
            )
    submodels = {path.partition(".")[0] for path in shapes}
    chosen = {
        path: tensor
        for path, tensor in weights.tensors.items()
        if trees.matches(path, student.init_include or ["*"]) and not trees.matches(path, student.init_exclude)
        if path.partition(".")[0] in submodels  # A method without DINO's heads has no use for them.
    }
    for path, tensor in chosen.items():
        wanted = shapes[path].shape if path in shapes else None
        require(
            tuple(tensor.shape) == wanted,
            f"{path} is {tuple(tensor.shape)} in {student.init}, but {wanted or 'absent'} in the student. Give the "
            "heads the same sizes, or start them afresh with --config.student.init_exclude='*_head'.",
        )
    missing = shapes.keys() - chosen.keys()
    unused = weights.tensors.keys() - chosen.keys()
    logger.info(
        "Initial weights from %s: %d tensors loaded; missing, so random: %s; unused: %s.",
        student.init,
        len(chosen),
        _summarise(missing, shapes),
        _summarise(unused, weights.tensors),
    )
    return chosen


def _summarise(paths: set[str], everything: Mapping[str, Any]) -> str:
    """Names a submodel in place of its tensors, if all of them are meant."""
    partly = {path.partition(".")[0] for path in everything.keys() - paths}
    names = {path if (submodel := path.partition(".")[0]) in partly else submodel for path in paths}
    return ", ".join(sorted(names)) or "none"
