"""Shows scenes and slides to a probe's encoder at the scale that it was trained on."""

import logging
from collections.abc import Iterable
from typing import Any

from jssl.data import DataConfig
from jssl.data.dataset import blamed_on
from jssl.data.discover.paths import discover
from jssl.data.windows import are_scenes
from jssl.evals.splits import SetPath
from jssl.weights.model import ModelSpec

logger = logging.getLogger(__name__)


def windows_of_training(config: DataConfig, spec: ModelSpec, sets: Iterable[SetPath]) -> dict[str, Any]:
    """Finds the keys of windows that the config leaves to the weights. Only sets of slides and large GeoTIFFs are cut
    unasked: a smaller image with a label is one example."""
    found: dict[str, Any] = {}
    if spec.window_size and config.window_size is None and _are_all_scenes(config, spec, sets):
        found["data.window_size"] = spec.window_size
    if spec.pixel_size and config.pixel_size is None and (config.window_size or found):
        found["data.pixel_size"] = spec.pixel_size
    if found:
        settings = " and ".join(f"{key}={value:g}" for key, value in found.items())
        logger.info("Scenes are read as in the encoder's training, with %s.", settings)
    return found


def _are_all_scenes(config: DataConfig, spec: ModelSpec, sets: Iterable[SetPath]) -> bool:
    named = [(key, text) for key, path in sets for text in ([path] if isinstance(path, str) else path) if text]
    for key, text in named:
        with blamed_on(key, text):
            if not are_scenes([source for source, _ in discover(text, config)], spec.crop_size):
                return False
    return bool(named)
