"""How the weight of two classes lies along a score, as totals that merge in bounded memory."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from estrata.evaluation.jackknife import Buckets, summed
from estrata.types import Floats

# When totals merge, scores whose logits are this close become tied, which bounds their memory.
_LOGIT_STEP = 1e-4
_MOST_BANDS = 256


def _steps(scores: Floats) -> NDArray[np.int64]:
    scores = np.clip(scores, 1e-30, 1 - 1e-9)
    return np.round(np.log(scores / (1 - scores)) / _LOGIT_STEP).astype(np.int64)


def _run_starts(ascending: NDArray[np.int64]) -> NDArray[np.intp]:
    return np.flatnonzero(np.diff(ascending, prepend=ascending[0] - 1))


def _coarsened(ascending: NDArray[np.int64]) -> tuple[int, NDArray[np.int64]]:
    """The fewest halvings that leave few enough distinct numbers, and those numbers."""
    halvings, distinct = 0, ascending[_run_starts(ascending)]
    while len(distinct) > _MOST_BANDS:
        halvings, distinct = halvings + 1, distinct >> 1
        distinct = distinct[_run_starts(distinct)]
    return halvings, distinct


@dataclasses.dataclass(frozen=True)
class Bands:
    """Each bucket's weights, [2, bands, buckets], in bands of 2**`halvings` steps of the logit.

    They are too coarse for a metric's value, but show how it varies from bucket to bucket.
    """

    halvings: int
    numbers: NDArray[np.int64]
    weights: Floats

    def __add__(self, other: "Bands") -> "Bands":
        halvings = max(self.halvings, other.halvings)
        numbers = np.concatenate([b.numbers >> (halvings - b.halvings) for b in (self, other)])
        order = np.argsort(numbers, kind="stable")
        more, distinct = _coarsened(numbers[order])
        weights = np.concatenate([self.weights, other.weights], 1)[:, order]
        starts = _run_starts(numbers[order] >> more)
        return Bands(halvings + more, distinct, np.add.reduceat(weights, starts, 1))


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Distinct scores in ascending order, with the weight of negatives and positives at each."""

    scores: Floats
    negatives: Floats
    positives: Floats
    bands: Bands

    @classmethod
    def of(cls, scores: Floats, negatives: Floats, positives: Floats, buckets: Buckets) -> "Ranks":
        distinct, places = np.unique(scores, return_inverse=True)
        steps = _steps(distinct)
        halvings, numbers = _coarsened(steps)
        in_band = np.searchsorted(numbers, steps >> halvings)[places]
        by_bucket = np.stack(
            [buckets.sums_by(in_band, len(numbers), w) for w in (negatives, positives)]
        )
        bands = Bands(halvings, numbers, by_bucket)
        return cls(distinct, summed(places, negatives), summed(places, positives), bands)

    def __add__(self, other: "Ranks") -> "Ranks":
        steps = _steps(np.concatenate([self.scores, other.scores]))
        order = np.argsort(steps, kind="stable")  # Which merges two ascending runs in one pass.
        starts = _run_starts(steps[order])
        negatives = np.add.reduceat(
            np.concatenate([self.negatives, other.negatives])[order], starts
        )
        positives = np.add.reduceat(
            np.concatenate([self.positives, other.positives])[order], starts
        )
        scores = 1 / (1 + np.exp(-steps[order[starts]] * _LOGIT_STEP))
        return Ranks(scores, negatives, positives, self.bands + other.bands)


def from_the_top(weights: Floats) -> Floats:
    """The weight at or above each score."""
    return np.cumsum(weights[::-1], 0)[::-1]
