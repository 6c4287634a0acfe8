"""The images that an encoder is trained and scored on."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

from jssl import data
from jssl.compute import Compute
from jssl.config import schema
from jssl.data.windows import Shrinking
from jssl.evals import knn
from jssl.task import Inputs, Task
from jssl.tasks.encoder.config import EncoderConfig
from jssl.weights import ModelSpec

C = TypeVar("C", bound=EncoderConfig)


@dataclasses.dataclass(frozen=True)
class Images:
    dataset: data.Dataset | None  # None: the step is only to be compiled.
    pixels: data.PixelInfo
    config: EncoderConfig

    @classmethod
    def open(cls, config: EncoderConfig, complete: bool) -> "Images":
        if not (complete or config.data.path):
            return cls(None, _assumed_pixels(config), config)
        stand_in = None if config.data.path or config.mode == "train" else config.evaluation.train_path or None
        dataset = data.open_dataset(config.data, stand_in, shrinking=Shrinking(max(config.crops.global_crops_size)))
        return cls(dataset, dataset.pixels, config)

    @functools.cached_property
    def knn_sets(self) -> dict[str, knn.LabelledSets]:
        return knn.open_sets(self.config.evaluation, self.config.data, self.dataset) if self.dataset else {}

    def as_inputs(self, config: C, pixels: data.PixelInfo, build: Callable[[C, Compute, int], Task]) -> Inputs[C]:
        """`pixels` has the statistics that the run is to use."""
        dataset = self.dataset if config.data.path else None
        _ = self.knn_sets  # Opened last, so that a plan without them still names the faults of the other inputs.
        return Inputs(
            config=schema.replace(config, {"crops.rgb_mean": pixels.mean, "crops.rgb_std": pixels.std}),
            build=build,
            n_images=len(dataset) if dataset else None,
            fingerprint=dataset.fingerprint if dataset else None,
            workers=config.data.workers,
        )

    def feed(
        self, config: EncoderConfig, spec: ModelSpec, masks: data.MaskConfig, gram_from: int | None = None
    ) -> data.MultiCropFeed:
        train = config.train
        return data.MultiCropFeed(
            self.dataset,
            spec.pixels,
            config.crops,
            masks,
            patch_size=spec.backbone.stride,
            group_size=train.group_size,
            batch_size=train.batch_size,
            seed=train.seed,
            gram_from=gram_from,
        )


def _assumed_pixels(config: EncoderConfig) -> data.PixelInfo:
    """What the config alone says of the images: by default, 8-bit photographs."""
    statistics = max(len(values or ()) for values in (config.crops.rgb_mean, config.crops.rgb_std))
    channels = config.data.channels or config.student.in_chans or (statistics if statistics > 1 else 3)
    dtype, nodata = config.data.dtype or "uint8", config.data.nodata
    if (channels, dtype) == (3, "uint8"):
        return data.PixelInfo(nodata=nodata)
    return data.PixelInfo(channels=channels, dtype=dtype, mean=(0.5,), std=(0.25,), nodata=nodata, rgb=False)
