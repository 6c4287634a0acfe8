"""Chooses a recipe from the images, the devices and the hours. `rules` has the choices, and `budget` their costs."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jssl import data, trees
from jssl.config import schema
from jssl.config.intent import USER, Ranks
from jssl.task import Choice, Devices
from jssl.tasks.dino.auto import budget, rules
from jssl.tasks.dino.config import DinoConfig
from jssl.tasks.encoder.images import Images
from jssl.weights import ModelSpec

_FACTS = tuple(f"auto.{key}" for key in ("hours", "images", "image_size", "devices", "tflops"))
_NEVER_CHOSEN = "auto", "cluster", "checkpointing", "data", "mode", "tracking", "*_path"
_IMAGENET = 1_281_167, 375
_SAMPLED = 32


def follow(values: dict[str, Any], ranks: Ranks) -> None:
    """Notes the keys that the user has set, and sets the route, which decides what is opened."""
    flat = trees.flatten(values)
    if flat.get("auto.enabled") is not True:
        return
    own = [key for key in flat if ranks.get(key, 0) >= USER and not trees.matches(key, _NEVER_CHOSEN)]
    keep = sorted({*schema.convert(tuple[str, ...], flat.get("auto.keep", ()), "auto.keep"), *own})
    route: dict[str, Any] = {"student.arch": None} if flat.get("student.init") else {}
    if flat.get("distillation.checkpoint_path"):
        route |= {"distillation.enabled": True, "dino.loss_weight": 0.0, "ibot.loss_weight": 0.0}
        route |= {"distillation.cls_loss_weight": 1.0, "distillation.patch_loss_weight": 1.0}
    if "student.embed_dim" in keep and isinstance(width := flat.get("student.embed_dim"), int):
        route["student.num_heads"] = rules.heads_of(width)
    changes = {key: value for key, value in route.items() if not trees.matches(key, keep)}
    changes |= {"auto.keep": tuple(keep)}
    if ranks.get("train.hours") and ranks["train.hours"] < max(ranks.get(f"train.{x}", 0) for x in ("steps", "passes")):
        changes["auto.hours"] = flat.get("auto.hours") or flat["train.hours"]  # A trial of the recipe for those hours.
    values |= trees.merged(values, trees.unflatten(changes))


def choose(
    images: Images, start: ModelSpec | None, teacher: ModelSpec | None, config: DinoConfig, devices: Devices
) -> tuple[DinoConfig, list[Choice]]:
    if config.auto.chosen or not config.auto.enabled:
        return config, []
    sample, given = list(_sample(images.dataset)), config.auto
    count = len(images.dataset) if images.dataset else _IMAGENET[0]
    side = round(statistics.median(min(image.shape[:2]) for image in sample)) if sample else _IMAGENET[1]
    facts = budget.Facts(
        hours=given.hours or config.train.hours or 1.0,
        images=given.images or count,
        image_size=given.image_size or side,
        devices=given.devices or devices.n,
        tflops=given.tflops or budget.sustained_tflops(devices),
        memory=devices.memory,
        channels=images.pixels.channels,
        is_rgb=images.pixels.rgb and images.pixels.channels == 3,
        is_grey=bool(sample) and all((image == image[..., :1]).all() for image in sample),
        scored=images.n_scored,
    )
    settled = {key: getattr(facts, key.removeprefix("auto.")) for key in _FACTS}
    recipe = rules.Recipe(schema.replace(config, settled), facts)
    rules.apply(recipe, start, teacher)
    chosen = tuple(sorted({key for choice in recipe.choices for key in choice.values}))
    return schema.replace(recipe.config, {"auto.chosen": chosen}), recipe.choices


def resumed(config: DinoConfig, stored: Mapping[str, Any]) -> DinoConfig:
    """The stored values, and not the rules, which another release or other devices may answer differently."""
    if not (config.auto.enabled and stored.get("auto.chosen")):
        return config
    taken = *stored["auto.chosen"], "auto.chosen", *_FACTS
    left = *config.auto.keep, "train.group_size"  # The trainer fits the stored group size to the devices.
    values = {key: x for key, x in stored.items() if trees.matches(key, taken) and not trees.matches(key, left)}
    return schema.build(DinoConfig, trees.merged(schema.to_plain(config), trees.unflatten(values)))


def _sample(dataset: data.Dataset | None) -> Iterator[np.ndarray]:
    for index in np.unique(np.linspace(0, len(dataset) - 1, _SAMPLED).astype(int)) if dataset else ():
        try:
            assert dataset
            yield dataset.read(int(index), 224)  # No rule asks for more pixels.
        except data.Unreadable:
            continue
