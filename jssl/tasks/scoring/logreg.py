"""The logistic-regression protocol: C is chosen on held-out images, and the model that has it is scored."""

import logging
from typing import Any

import numpy as np

from jssl.errors import require
from jssl.evals import accuracy, logistic
from jssl.evals.sets import UNKNOWN, Labelled
from jssl.task import Evaluation, Metrics
from jssl.tasks.scoring import results
from jssl.tasks.scoring.base import StepFreeTask, require_room
from jssl.tasks.scoring.config import LogregConfig

logger = logging.getLogger(__name__)

HELD_OUT, HELD_OUT_FEW_SHOT = 0.1, 0.01


class LogregTask(StepFreeTask[LogregConfig]):
    Config = LogregConfig
    resizes_to_crop = True

    def __init__(self, config: LogregConfig, *, inputs: bool = True) -> None:
        super().__init__(config, inputs=inputs)
        self.tuning: dict[Labelled, tuple[Labelled, Labelled | None]] = {}
        for train, _ in self.pairs.values():
            self.tuning[train] = self._split(train)

    def score(self, run: Evaluation, table: str, train: Labelled, val: Labelled) -> Metrics:
        config, mesh, (rest, tune) = self.config, run.mesh, self.tuning[train]
        tries = self.tries(rest)
        rest = rest.only(np.unique(np.concatenate(tries)))
        parts = [rest, val, *([tune] if tune else [])]
        needed = 4 * self.width * (sum(len(part.indices) for part in parts) + len(parts[-1].indices)) / mesh.size
        require_room(train, needed, (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit"), "a device")
        encoded = [self.encode(run, part) for part in parts]
        val_rows, *tune_rows = (accuracy.shard_rows(mesh, part.x_ND, part.labels_N) for part in encoded[1:])
        rows, scores, chosen = [], [], []
        for number, indices in enumerate(tries):
            own = encoded[0].only(indices)
            require(own.total, f"No image of a try could be read from {train.key}. The log names the files.")
            x, y = own.x_ND, own.labels_N
            refit = tune is not None and config.few_shot.k_or_percent is None
            fitted = np.ones(len(y), bool)
            if refit:  # The held-out rows are on the devices from the start, so that both fits share their programs.
                known = encoded[2].labels_N != UNKNOWN
                x, y = np.concatenate([x, encoded[2].x_ND[known]]), np.concatenate([y, encoded[2].labels_N[known]])
                fitted = np.pad(fitted, (0, known.sum()))
            everything = accuracy.shard_rows(mesh, x, y)
            training = everything._replace(used_BR=accuracy.shard_array(mesh, fitted))
            c, fit, swept = self._sweep(run, logistic.Problem(mesh, training, len(train.classes)), *tune_rows)
            if refit:
                fit = self._fit(run, logistic.Problem(mesh, everything, len(train.classes)), c, fit.model)
            if not fit.converged:
                message = "The fit at C = %.3g stopped after logreg.max_train_iters=%d iterations, unconverged."
                logger.warning(message, c, fit.iterations)
            scores.append(logistic.score(mesh, val_rows, fit.model))
            chosen.append(c)
            rows += [{"try": number + 1, **row} for row in (*swept, _row("val", c, fit, scores[-1]))]
        results.write_table(run, table, rows)
        metrics = results.over_tries(scores) | {"val_images": encoded[1].total}
        metrics |= {"best_c": chosen[0]} if len(tries) == 1 else {}
        unreadable = sum(found.unreadable for found in encoded)
        return metrics | ({"unreadable": unreadable} if unreadable else {})

    def _split(self, train: Labelled) -> tuple[Labelled, Labelled | None]:
        """The images to fit, and those to choose C on."""
        config = self.config
        if config.logreg.tune_path:
            return train, self.open_set(config.logreg.tune_path, "logreg.tune_path", train)
        if len(config.logreg.c_values) == 1:
            return train, None
        rest, held = train.hold_out(HELD_OUT_FEW_SHOT if config.few_shot.k_or_percent else HELD_OUT, config.train.seed)
        require(
            len(held.indices),
            f"{train.key} has one image in each class, and none to choose C on. Name other images with "
            "logreg.tune_path, or give one value, as in --config.logreg.c_values=1.",
        )
        return rest, held

    def _fit(self, run: Evaluation, problem: logistic.Problem, c: float, start: logistic.Model | None) -> logistic.Fit:
        return problem.fit(c, start, self.config.logreg.tol, self.config.logreg.max_train_iters, run.keep_going)

    def _sweep(
        self, run: Evaluation, problem: logistic.Problem, tune: accuracy.Rows | None = None
    ) -> tuple[float, logistic.Fit, list[dict[str, Any]]]:
        """The best C (of equals, the smallest), its fit, and a row for each C. Each fit starts from the one before."""
        values = sorted(self.config.logreg.c_values)
        fit = self._fit(run, problem, values[0], None)
        best, best_score, rows = (values[0], fit), -1.0, list[dict[str, Any]]()
        if tune is not None:
            for c in values:
                fit = self._fit(run, problem, c, fit.model) if rows else fit
                score = logistic.score(run.mesh, tune, fit.model)
                logger.info("C %.3g | top1 %.2f on the tuning images | %d iterations", c, score[0], fit.iterations)
                rows.append(_row("tune", c, fit, score))
                if score[0] > best_score:
                    best, best_score = (c, fit), score[0]
        return *best, rows


def _row(images: str, c: float, fit: logistic.Fit, score: np.ndarray) -> dict[str, Any]:
    return {"set": images, "C": c, **results.by_name(score), "iterations": fit.iterations, "converged": fit.converged}
