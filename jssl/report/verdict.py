"""Says in plain words whether a run improved on the weights that it started from."""

import dataclasses
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

METRIC = "knn_top1"
BASELINES = {f"{METRIC}_pixels": "raw pixels", f"{METRIC}_teacher": "its teacher"}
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
    baselines: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Scores of `pixels` and any `teacher`.

    @property
    def beats_pixels(self) -> bool | None:
        """Whether the last score is above that of raw pixels. None if those were not scored."""
        return [*self.scores.values()][-1] > self.baselines["pixels"] if "pixels" in self.baselines else None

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
    baselines = {key: scored[last][key] for key in BASELINES if scored[last].get(key) is not None}
    lines += [_against(BASELINES[key], score, scores[last], images) for key, score in baselines.items()]
    if best == start:
        lines.append("No later step beat the starting weights.")
    elif best != last:
        lines.append(f"The best score was {scores[best]:.2f}, at step {best}.")
    if (workdir / "checkpoints" / "best.json").exists():
        lines.append(f"The best checkpoint is kept: its source is {shlex.quote(f'{workdir}:best')}")
    if word == "worse":
        lines.append("Try a lower learning rate, a longer freeze of the backbone, or gram.use_loss=True.")
    return Verdict(word, scores, margin, "\n".join(lines), {key.rpartition("_")[2]: x for key, x in baselines.items()})


def _against(name: str, baseline: float, score: float, images: int) -> str:
    gap = f"{score:.2f} against {baseline:.2f}"
    if score <= baseline:
        return f"The encoder does not beat {name}: {gap}."
    return (
        f"The encoder beats {name}{', but within noise' * (score - baseline <= noise(baseline, score, images))}: {gap}."
    )


def verdict(rows: Sequence[Mapping[str, Any]], workdir: Path, start: int = 0) -> str:
    """The verdict's text, or what it would take to have one."""
    found = judge(rows, workdir, start)
    return found.text if found else _NONE
