"""A run's record: metrics.jsonl, TensorBoard and the report."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from jssl import files
from jssl.report.history import read_rows
from jssl.report.live import Reporter

Row = dict[str, Any]


def evaluation_rows(workdir: Path) -> list[Row]:
    """The run's own scores. Those of `mode=eval` may be of other data."""
    return [row for row in read_rows(workdir) if "evaluator" in row and "mode" not in row]


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}) + "\n"


class Record:
    """Only the first process has one."""

    def __init__(self, workdir: Path, resumed_step: int | None) -> None:
        """Rows after `resumed_step` are dropped, because the run is about to write them again."""
        self.workdir, self._path = workdir, workdir / "metrics.jsonl"
        if resumed_step is not None:
            files.write_text(
                self._path, "".join(_line(row) for row in read_rows(workdir) if row["step"] <= resumed_step)
            )
        purge = None if resumed_step is None else resumed_step + 1
        self._board = SummaryWriter(str(workdir / "tensorboard"), purge_step=purge, flush_secs=30)
        self.report = Reporter(workdir)

    def write(self, row: Row) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_line(row))
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                self._board.add_scalar(name, value, row["step"])
        self.report.see(row)

    def close(self) -> None:
        self.report.refresh()
        self._board.close()
