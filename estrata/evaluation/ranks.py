"""Histograms of two classes' scores, which merge in bounded memory and give the AUCs."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from estrata.evaluation.jackknife import Buckets, segment_sum
from estrata.types import Floats

# When totals merge, scores whose logits are this close become tied, which bounds their memory.
_LOGIT_STEP = 1e-4
_MAX_BANDS = 256


def _logit_steps(scores: Floats) -> NDArray[np.int64]:
    scores = np.clip(scores, 1e-30, 1 - 1e-9)
    return np.round(np.log(scores / (1 - scores)) / _LOGIT_STEP).astype(np.int64)


def _run_starts(ascending: NDArray[np.int64]) -> NDArray[np.intp]:
    return np.flatnonzero(np.diff(ascending, prepend=ascending[0] - 1))


def _coarsened(ascending: NDArray[np.int64]) -> tuple[int, NDArray[np.int64]]:
    """Halves the numbers until few are distinct. Returns the halvings and the distinct numbers."""
    halvings, distinct = 0, ascending[_run_starts(ascending)]
    while len(distinct) > _MAX_BANDS:
        halvings, distinct = halvings + 1, distinct >> 1
        distinct = distinct[_run_starts(distinct)]
    return halvings, distinct


@dataclasses.dataclass(frozen=True)
class CoarseHistogram:
    """Each bucket's weights, [2, bands, buckets], in bands of 2**`halvings` steps of the logit.

    The bands are too coarse for a metric's value, but show how it varies between buckets.
    """

    halvings: int
    numbers: NDArray[np.int64]
    weights: Floats

    def __add__(self, other: "CoarseHistogram") -> "CoarseHistogram":
        halvings = max(self.halvings, other.halvings)
        numbers = np.concatenate([b.numbers >> (halvings - b.halvings) for b in (self, other)])
        order = np.argsort(numbers, kind="stable")
        more, distinct = _coarsened(numbers[order])
        weights = np.concatenate([self.weights, other.weights], 1)[:, order]
        starts = _run_starts(numbers[order] >> more)
        return CoarseHistogram(halvings + more, distinct, np.add.reduceat(weights, starts, 1))


@dataclasses.dataclass(frozen=True)
class ScoreHistogram:
    """Distinct scores in ascending order, and [2, scores] weights of negatives and positives."""

    scores: Floats
    weights: Floats
    bands: CoarseHistogram

    @classmethod
    def from_scores(cls, scores: Floats, weights: Floats, buckets: Buckets) -> "ScoreHistogram":
        """`weights` is [2, rows]: each row's weight as a negative, and as a positive."""
        distinct, indices = np.unique(scores, return_inverse=True)
        steps = _logit_steps(distinct)
        halvings, numbers = _coarsened(steps)
        in_band = np.searchsorted(numbers, steps >> halvings)[indices]
        by_bucket = np.stack([buckets.sums_by(in_band, len(numbers), each) for each in weights])
        by_score = np.stack([segment_sum(indices, each) for each in weights])
        return cls(distinct, by_score, CoarseHistogram(halvings, numbers, by_bucket))

    def __add__(self, other: "ScoreHistogram") -> "ScoreHistogram":
        steps = _logit_steps(np.concatenate([self.scores, other.scores]))
        order = np.argsort(steps, kind="stable")  # A stable sort merges sorted runs in one pass.
        starts = _run_starts(steps[order])
        weights = np.concatenate([self.weights, other.weights], 1).take(order, 1)
        scores = 1 / (1 + np.exp(-steps[order[starts]] * _LOGIT_STEP))
        return ScoreHistogram(scores, np.add.reduceat(weights, starts, 1), self.bands + other.bands)


def reverse_cumsum(weights: Floats) -> Floats:
    """Returns the total weight at or above each score."""
    return np.cumsum(weights[::-1], 0)[::-1]
