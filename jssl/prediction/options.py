"""What the user may choose when a head is applied."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jssl.config import schema
from jssl.data import DataConfig
from jssl.errors import require
from jssl.kernels import choice
from jssl.weights.heads import Head


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    data: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The keys of `data` that the user has set.
    batch_size: int | None = None  # On each device. None: what suits the head and the device.
    workers: int | None = None
    dtype: str = "auto"
    kernels: choice.Setting = "auto"
    exact: bool = False

    def __post_init__(self) -> None:
        require(
            self.batch_size is None or self.batch_size > 0, f"batch_size is {self.batch_size}, but must be positive."
        )
        require((self.workers or 0) >= 0, f"workers is {self.workers}, but must be 0 or more.")

    def data_config(self, head: Head) -> DataConfig:
        """Reads images as the head's were read, but for what the user has set. A `window_size` of 0 takes them
        whole, and a `pixel_size` of 0 keeps each file's own."""
        reading = head.spec.reading
        settings = reading.data_settings() | dict(self.data)
        settings["pixel_size"] = settings["pixel_size"] or None
        if settings["window_size"] == 0:
            settings["pixel_size"] = self.data.get("pixel_size") or None
        elif settings["window_size"] is None and settings["pixel_size"] is not None:
            settings["window_size"] = window_side(head)
        return schema.build(DataConfig, settings, "data")

    def takes_whole(self, head: Head) -> bool:
        """Whether even slides and scenes are one image each, as the user or else the head's run has asked."""
        return self.data.get("window_size", head.spec.reading.window_size) == 0


def window_side(head: Head) -> int:
    """Gives the side at which a window looks as the images did that the head was scored on."""
    reading = head.spec.reading
    return max(reading.window_size or reading.image_side or head.spec.resize_size, 8)
