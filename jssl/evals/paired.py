"""Bootstrap intervals of a score, and of the difference between two encoders on the same resamples.

N images, R resamples, C classes.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jssl.evals import overlap

RESAMPLES = 2000
_DRAWS_AT_ONCE = 2**20


class PerImage(NamedTuple):
    """What a score is made of. The functions named after the kinds make one."""

    kind: Literal["hits", "rankings", "overlaps"]
    indices_N: np.ndarray  # In order.
    values_N: np.ndarray

    def only(self, indices: np.ndarray) -> "PerImage":
        kept = np.isin(self.indices_N, indices)
        return PerImage(self.kind, self.indices_N[kept], self.values_N[kept])


class Difference(NamedTuple):
    """A 95% interval, in points."""

    low: float
    high: float
    images: int  # That both encoders have scored.


def hits(indices_N: np.ndarray, right_N: np.ndarray) -> PerImage:
    """For accuracy."""
    return _in_order(PerImage("hits", indices_N, right_N.astype(bool)))


def rankings(indices_N: np.ndarray, scores_NC: np.ndarray, truth_NC: np.ndarray) -> PerImage:
    """For mean average precision."""
    return _in_order(PerImage("rankings", indices_N, np.stack([scores_NC, truth_NC.astype(scores_NC.dtype)], 1)))


def overlaps(indices_N: np.ndarray, counts_N3C: np.ndarray) -> PerImage:
    """For mean intersection over union."""
    return _in_order(PerImage("overlaps", indices_N, counts_N3C))


def interval(results: PerImage) -> tuple[float, float]:
    return _middle(_resampled([results])[0])


def difference(before: PerImage, after: PerImage) -> Difference:
    """Of `after` less `before`. An image that one of them could not read is left out of both."""
    before, after = before.only(after.indices_N), after.only(before.indices_N)
    if not len(after.indices_N):
        return Difference(0.0, 0.0, 0)
    before_R, after_R = _resampled([before, after])
    return Difference(*_middle(after_R - before_R), len(after.indices_N))


def draws(n_images: int) -> Iterator[np.ndarray]:
    """The positions of each resample's images, in blocks of rows. They are the same for every encoder."""
    rng, rows = np.random.default_rng(0), max(_DRAWS_AT_ONCE // n_images, 1)
    for start in range(0, RESAMPLES, rows):
        yield (n_images * rng.random((min(rows, RESAMPLES - start), n_images))).astype(np.int64)


def scores(results: PerImage, times_RN: np.ndarray) -> np.ndarray:
    """[R] percentages, for sets that hold each image so many times."""
    return _scorer(results)(times_RN)


def _in_order(results: PerImage) -> PerImage:
    order = np.argsort(results.indices_N)
    return PerImage(results.kind, results.indices_N[order], results.values_N[order])


def _middle(values_R: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(values_R, (2.5, 97.5))
    return float(low), float(high)


def _resampled(encoders: Sequence[PerImage]) -> np.ndarray:
    count, scorers, blocks = len(encoders[0].indices_N), [_scorer(results) for results in encoders], []
    for drawn_RN in draws(count):
        times_RN = np.array([np.bincount(row, minlength=count) for row in drawn_RN], np.float64)
        blocks.append([scorer(times_RN) for scorer in scorers])
    return np.concatenate(blocks, 1)


def _scorer(results: PerImage) -> Callable[[np.ndarray], np.ndarray]:
    if results.kind == "rankings":
        classes = [_ranked(*own) for own in results.values_N.transpose(2, 1, 0)]
        return functools.partial(_mean_average_precision, classes)
    values = results.values_N.astype(np.float64)
    if results.kind == "hits":
        return lambda times_RN: 100 * (times_RN @ values) / times_RN.sum(1)
    return lambda times_RN: overlap.mean_iou(np.tensordot(times_RN, values, 1))


class _Ranking(NamedTuple):
    """One class. Most images have no vote for it, so those tied for its lowest score are not listed."""

    above: np.ndarray  # The other images, best first.
    positives: np.ndarray  # All that have the class, best first.
    reached: np.ndarray  # For each positive among `above`, the place there of the last image that ties with it,
    reached_positives: np.ndarray  # and the place of the last such positive.


def _ranked(scores_N: np.ndarray, truth_N: np.ndarray) -> _Ranking:
    order = np.argsort(-scores_N, kind="stable")
    above, positives = order[scores_N[order] > scores_N.min()], order[truth_N[order] > 0]
    own = -scores_N[above[truth_N[above] > 0]]
    return _Ranking(above, positives, *(np.searchsorted(x, own, "right") - 1 for x in (-scores_N[above], own)))


def _mean_average_precision(classes: Sequence[_Ranking], times_RN: np.ndarray) -> np.ndarray:
    """As scikit-learn's with sample weights, over the classes that the resample holds."""
    times_NR, size_R = np.ascontiguousarray(times_RN.T), times_RN.sum(1)
    total_R, present_R = np.zeros(len(times_RN)), np.zeros(len(times_RN))
    for above, positives, reached, reached_positives in classes:
        weights = times_NR[positives]
        positives_R, listed = weights.sum(0), weights[: len(reached)]
        precisions = listed.cumsum(0)[reached_positives] / np.maximum(times_NR[above].cumsum(0)[reached], 1)
        rest_R = (positives_R - listed.sum(0)) * positives_R / size_R
        total_R += ((listed * precisions).sum(0) + rest_R) / np.maximum(positives_R, 1)
        present_R += positives_R > 0
    return 100 * total_R / np.maximum(present_R, 1)
