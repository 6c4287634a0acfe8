"""Which checkpoints are kept."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jssl.config.run import CheckpointConfig
from jssl.trainer import checkpoint, metrics

KEYS = "max_to_keep", "keep_every", "keep_steps", "best"


class Retention(NamedTuple):
    config: CheckpointConfig
    first_step: int

    def is_milestone(self, step: int) -> bool:
        every, age = int(self.config.keep_every or 0), step - self.first_step
        return age in self.config.keep_steps or (every > 0 and age > 0 and step % every == 0)

    def best(self, folder: Path) -> dict[str, dict[str, Any]]:
        """By metric, the step and value of the best checkpoint in `folder`. Of equal values the first wins."""
        if not self.config.best:
            return {}
        saved = set(checkpoint.steps(folder))
        rows = [row for row in metrics.read_rows(folder.parent) if row["step"] in saved and "mode" not in row]
        found = (_best_row(rows, *goal.rsplit(":", 1)) for goal in self.config.best)
        return dict(filter(None, found))

    def unwanted(self, folder: Path) -> list[int]:
        best = {row["step"] for row in self.best(folder).values()}
        older = checkpoint.steps(folder)[: -self.config.max_to_keep] if self.config.max_to_keep else []
        return [step for step in older if step not in best and not self.is_milestone(step)]


def _best_row(rows: Sequence[Mapping[str, Any]], metric: str, direction: str) -> tuple[str, dict[str, Any]] | None:
    scored = [row for row in rows if row.get(metric) is not None and math.isfinite(row[metric])]
    row = (max if direction == "max" else min)(scored, key=lambda row: row[metric], default=None)
    return (metric, {"step": row["step"], "value": row[metric]}) if row else None
