"""Where a run's metrics and pictures go, besides its work folder's own files."""

import dataclasses
from typing import Any

from jssl.config.schema import settings
from jssl.errors import require


def short_name(writer: str) -> str:
    return writer.rpartition(":")[2]


@settings
class TrackingConfig:
    # What gets the config, metrics and pictures: any of tensorboard, wandb, mlflow and your own FILE.py:NAME.
    writers: tuple[str, ...] = ("tensorboard",)
    # Each writer's keyword arguments, under its name, as in tracking.options.wandb.project. Keep secrets out of them.
    options: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.options:
            require(
                name in map(short_name, self.writers),
                f"tracking.options.{name} would have no effect, because tracking.writers is "
                f"[{','.join(self.writers)}]. Add the writer to that list, or remove its options.",
            )
        require(len(set(self.writers)) == len(self.writers), "tracking.writers names a writer twice. Name it once.")
