"""Fits a student to its initial weights and to its data."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from jssl import trees
from jssl.config import links
from jssl.data import CropsConfig, PixelInfo
from jssl.errors import UsageError, require
from jssl.models.config import BackboneConfig, HeadConfig
from jssl.tasks.dino.config import DinoConfig, StudentConfig
from jssl.weights import ModelSpec, Weights, open_weights

logger = logging.getLogger(__name__)

# Keys of a backbone that a run may choose freely, whatever its weights.
TRAINING_KEYS = (
    "drop_path_rate",
    "pos_embed_rope_shift_coords",
    "pos_embed_rope_jitter_coords",
    "pos_embed_rope_rescale_coords",
    "pos_embed_rope_dtype",
    "fp8_enabled",
    "fp8_filter",
)
_KEYS = tuple(field.name for field in dataclasses.fields(BackboneConfig))


def backbone_of(student: StudentConfig) -> BackboneConfig:
    return BackboneConfig(**{key: getattr(student, key) for key in _KEYS})


def model_spec(config: DinoConfig, pixels: PixelInfo) -> ModelSpec:
    crop = config.evaluation.crop_size or config.crops.global_crops_size[0]
    dino_head, ibot_head = (
        HeadConfig(**{key: getattr(section, key) for key in vars(HeadConfig())})
        for section in (config.dino, config.ibot)
    )
    return ModelSpec(
        backbone=backbone_of(config.student),
        dino_head=dino_head,
        ibot_head=ibot_head,
        pixels=pixels,
        resize_size=max(config.evaluation.resize_size or crop * 8 // 7, crop),
        crop_size=crop,
    )


def open_source(key: str, source: str) -> Weights:
    links.require_resolved(key, source)
    try:
        return open_weights(source)
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from error


def assumed_pixels(config: DinoConfig) -> PixelInfo:
    """What the config alone says of the images, for compiling without data: by default, 8-bit photographs."""
    statistics = max(len(values or ()) for values in (config.crops.rgb_mean, config.crops.rgb_std))
    channels = config.data.channels or config.student.in_chans or (statistics if statistics > 1 else 3)
    dtype = config.data.dtype or "uint8"
    if (channels, dtype) == (3, "uint8"):
        return PixelInfo(nodata=config.data.nodata)
    return PixelInfo(channels=channels, dtype=dtype, mean=(0.5,), std=(0.25,), nodata=config.data.nodata, rgb=False)


def _architecture(config: BackboneConfig) -> dict[str, Any]:
    """What makes a backbone another function of its weights, however its size was spelled."""
    if config.is_convnext:
        return {"convnext_depths": config.stage_depths, "convnext_dims": config.stage_widths}
    sizes = {"embed_dim": config.width, "depth": config.n_blocks, "num_heads": config.heads}
    sizes |= {"ffn_hidden_dim": config.hidden}
    spelling = *sizes, "arch", "ffn_ratio", "in_chans", "pos_embed_rope_periods", "convnext_depths", "convnext_dims"
    options = {key: getattr(config, key) for key in _KEYS if key not in (*spelling, *TRAINING_KEYS)}
    return sizes | options | {"ffn_layer": config.ffn_layer.rstrip("0123456789"), "layerscale": bool(config.layerscale)}


def require_same_architecture(student: BackboneConfig, found: BackboneConfig, source: str, remedy: str) -> None:
    ours, theirs = _architecture(student), _architecture(found)
    differences = [f"{key} is {theirs.get(key)}, not {ours[key]}" for key in ours if ours[key] != theirs.get(key)]
    require(not differences, f"{source} has another architecture than the student: {'; '.join(differences)}. {remedy}")


def adopt_architecture(student: StudentConfig, found: BackboneConfig) -> StudentConfig:
    if student.arch is not None:
        remedy = "To take the architecture from the weights, pass --config.student.arch=None."
        require_same_architecture(student, found, str(student.init), remedy)
    return dataclasses.replace(student, **{key: getattr(found, key) for key in _KEYS if key not in TRAINING_KEYS})


def choose_pixels(of_data: PixelInfo, weights: Weights | None, crops: CropsConfig) -> PixelInfo:
    """Statistics come from the config, or else from initial weights made for such pixels, or else from the data."""
    source = of_data
    if weights is not None:
        theirs = weights.spec.pixels
        alike = (theirs.rgb, theirs.channels) == (of_data.rgb, of_data.channels)
        source = theirs if alike and (theirs.rgb or theirs.scale == of_data.scale) else of_data
    return dataclasses.replace(of_data, mean=crops.rgb_mean or source.mean, std=crops.rgb_std or source.std)


def select(student: StudentConfig, weights: Weights, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors to load into a student with these flat shapes. Logs what is loaded, missing and unused."""
    for key in ("init_include", "init_exclude"):
        for pattern in getattr(student, key):
            require(
                any(trees.matches(path, [pattern]) for path in weights.tensors),
                f"student.{key} holds {pattern}, which matches nothing in {student.init}. Its paths are like "
                f"{next(iter(weights.tensors))}; a stack of blocks is taken or left whole.",
            )
    chosen = {
        path: tensor
        for path, tensor in weights.tensors.items()
        if trees.matches(path, student.init_include or ["*"]) and not trees.matches(path, student.init_exclude)
    }
    for path, tensor in chosen.items():
        wanted = shapes[path].shape if path in shapes else None
        require(
            tuple(tensor.shape) == wanted,
            f"{path} is {tuple(tensor.shape)} in {student.init}, but {wanted or 'absent'} in the student. Give the "
            "heads the same sizes, or start them afresh with --config.student.init_exclude='*_head'.",
        )
    missing, unused = shapes.keys() - chosen.keys(), weights.tensors.keys() - chosen.keys()
    logger.info(
        "Initial weights from %s: %d tensors loaded; missing, so random: %s; unused: %s.",
        *(student.init, len(chosen), _summarise(missing, shapes), _summarise(unused, weights.tensors)),
    )
    return chosen


def _summarise(paths: set[str], everything: Mapping[str, Any]) -> str:
    """Names a submodel in place of its tensors, if all of them are meant."""
    partly = {path.partition(".")[0] for path in everything.keys() - paths}
    names = {path if (submodel := path.partition(".")[0]) in partly else submodel for path in paths}
    return ", ".join(sorted(names)) or "none"
