"""Says in plain words whether a run improved on the weights that it started from."""

import dataclasses
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

METRIC = "knn_top1"
_Z_95 = 1.96
_NONE = (
    "No verdict: that takes a k-NN score at step 0 and a later one. Name labelled images with "
    "evaluation.train_path and evaluation.val_path, and keep evaluation.period above 0."
)

Word = Literal["better", "worse", "within noise"]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """How a run's last k-NN score compares with its first."""

    word: Word
    scores: Mapping[int, float]  # k-NN accuracy in percent, by step, in order.
    noise: float  # A change of no more than this many points is within noise.
    text: str

    def __str__(self) -> str:
        return self.text


def noise(start: float, end: float, images: int) -> float:
    """The half-width, in points, of the 95% interval of the difference between two accuracies.

    It treats them as independent. Two models err on many of the same images, so this leans towards "within noise".
    """
    shares = [(score / 100 * images + 1) / (images + 2) for score in (start, end)]  # Never quite 0 or 1.
    return 100 * _Z_95 * math.sqrt(sum(share * (1 - share) for share in shares) / (images + 2))


def judge(rows: Sequence[Mapping[str, Any]], workdir: Path, start: int = 0) -> Verdict | None:
    """`rows` are the evaluation rows of metrics.jsonl. Of two rows for one step, the later counts."""
    scored = {row["step"]: row for row in rows if row.get(METRIC) is not None}
    if start not in scored or len(scored) < 2:
        return None
    scores = {step: scored[step][METRIC] for step in sorted(scored)}
    last, best = max(scores), max(scores, key=scores.__getitem__)
    images = scored[last]["knn_val_images"]
    change, margin = scores[last] - scores[start], noise(scores[start], scores[last], images)
    word: Word = "better" if change > margin else "worse" if change < -margin else "within noise"
    lines = [
        f"Verdict: {word}. k-NN went from {scores[start]:.2f} at step {start} to {scores[last]:.2f} at step {last}, "
        f"a change of {change:+.2f} points; noise on {images:,} images is ±{margin:.2f}."
    ]
    if best == start:
        lines.append("No later step beat the starting weights.")
    elif best != last:
        lines.append(f"The best score was {scores[best]:.2f}, at step {best}.")
    if (workdir / "checkpoints" / "best.json").exists():
        lines.append(f"The best checkpoint is kept: its source is {shlex.quote(f'{workdir}:best')}")
    if word == "worse":
        lines.append("Try a lower learning rate, a longer freeze of the backbone, or gram.use_loss=True.")
    return Verdict(word, scores, margin, "\n".join(lines))


def verdict(rows: Sequence[Mapping[str, Any]], workdir: Path, start: int = 0) -> str:
    """The verdict's text, or what it would take to have one."""
    found = judge(rows, workdir, start)
    return found.text if found else _NONE
