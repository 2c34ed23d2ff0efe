"""Histograms of two classes' scores, which merge in bounded memory and give the AUCs."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from estrata.evaluation.jackknife import Buckets, segment_sum
from estrata.types import Floats

# When totals merge, scores whose logits are this close become tied, which bounds their memory.
_LOGIT_STEP = 1e-4
_MAX_BANDS = 256


def _logit_steps(scores: Floats) -> NDArray[np.int32]:
    scores = np.fmin(np.fmax(scores, 1e-30), 1 - 1e-9)  # Unlike `clip`, these replace NaN.
    return np.round(np.log(scores / (1 - scores)) / _LOGIT_STEP).astype(np.int32)


def _run_starts(ascending: NDArray[np.int32]) -> NDArray[np.intp]:
    is_new = np.ones(len(ascending), bool)
    np.not_equal(ascending[1:], ascending[:-1], out=is_new[1:])
    return np.flatnonzero(is_new)


def _coarsened(ascending: NDArray[np.int32]) -> tuple[int, NDArray[np.int32]]:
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
    numbers: NDArray[np.int32]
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

    steps: NDArray[np.int32]  # Each score's logit, in steps.
    weights: Floats
    bands: CoarseHistogram
    exact_scores: Floats | None = None  # Until histograms merge.

    @classmethod
    def from_scores(cls, scores: Floats, weights: Floats, buckets: Buckets) -> "ScoreHistogram":
        """`weights` is [2, rows]: each row's weight as a negative, and as a positive."""
        distinct, indices = np.unique(scores, return_inverse=True)
        steps = _logit_steps(distinct)
        halvings, numbers = _coarsened(steps)
        in_band = np.searchsorted(numbers, steps >> halvings)[indices]
        by_bucket = np.stack([buckets.sums_by(in_band, len(numbers), each) for each in weights])
        by_score = np.stack([segment_sum(indices, each) for each in weights])
        return cls(steps, by_score, CoarseHistogram(halvings, numbers, by_bucket), distinct)

    @property
    def scores(self) -> Floats:
        if self.exact_scores is not None:
            return self.exact_scores
        return np.asarray(1 / (1 + np.exp(-self.steps * _LOGIT_STEP)))

    def __add__(self, other: "ScoreHistogram") -> "ScoreHistogram":
        steps = np.concatenate([self.steps, other.steps])
        steps.sort(kind="stable")  # A stable sort merges sorted runs in one pass.
        steps = steps[_run_starts(steps)]
        positions = np.empty(steps[-1] - steps[0] + 1, np.int32)
        positions[steps - steps[0]] = np.arange(len(steps), dtype=np.int32)
        weights = np.zeros((2, len(steps)))
        for part in (self, other):
            indices = positions.take(part.steps - steps[0])
            for total, added in zip(weights, part.weights, strict=True):
                np.add.at(total, indices, added)
        return ScoreHistogram(steps, weights, self.bands + other.bands)


def reverse_cumsum(weights: Floats) -> Floats:
    """Returns the total weight at or above each score."""
    return np.cumsum(weights[::-1], 0)[::-1]
