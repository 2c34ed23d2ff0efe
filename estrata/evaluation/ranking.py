"""Ranking metrics: how well the scores order the rows within each group.

Tied scores count as the average over every order of the tied rows (McSherry and Najork, "Computing
information retrieval performance measures efficiently in the presence of tied scores", 2008).
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy  # It loads scipy.special on first use.
from numpy.typing import NDArray

from estrata.evaluation.jackknife import segment_sum
from estrata.types import Floats

TOP = 10
_DISCOUNTS = np.append(1 / np.log2(np.arange(TOP) + 2), 0)
_TOTAL_DISCOUNTS = np.append(0, np.cumsum(_DISCOUNTS[:TOP]))

Indices = NDArray[np.intp]


def _starts(sizes: Indices) -> Indices:
    return np.cumsum(sizes) - sizes


def _sort_keys(groups: Indices, values: Floats) -> Indices:
    """Returns integers that order rows by group, then by descending value. Ties are equal."""
    return groups * len(values) + np.unique(-values, return_inverse=True)[1]


class _Ties(NamedTuple):
    """The runs of equal scores that hold a relevant row, by group and then by descending score."""

    group: Indices
    above: Indices  # The rows of the group that score higher.
    size: Indices
    relevant: Indices
    gain: Floats

    @classmethod
    def find(cls, groups: Indices, sizes: Indices, scores: Floats, grades: Floats) -> "_Ties":
        keys, is_relevant = _sort_keys(groups, scores), grades > 0
        tied, indices, relevant = np.unique(
            keys[is_relevant], return_inverse=True, return_counts=True
        )
        keys.sort()
        start, end = np.searchsorted(keys, tied), np.searchsorted(keys, tied, "right")
        group, gain = tied // len(keys), segment_sum(indices, grades[is_relevant])
        return cls(group, start - _starts(sizes)[group], end - start, relevant, gain)


def _ideal_gains(groups: Indices, grades: Floats, relevant: Indices) -> Floats:
    groups, grades = groups[grades > 0], grades[grades > 0]
    order = np.argsort(_sort_keys(groups, grades))
    positions = np.arange(len(order)) - _starts(relevant)[groups[order]]
    gains = grades[order] * _DISCOUNTS[np.minimum(positions, TOP)]
    return segment_sum(groups[order], gains, len(relevant))


def _reciprocal_ranks(ties: _Ties, count: int) -> Floats:
    """Returns each group's expected reciprocal rank of its first relevant row.

    Of n tied rows with r relevant ones, the first has j before it with probability
    C(n - 1 - j, r - 1) / C(n, r).
    """
    first = np.flatnonzero(np.diff(ties.group, prepend=-1))
    places = ties.size[first] - ties.relevant[first] + 1
    tie = np.repeat(first, places)
    j = np.arange(len(tie)) - np.repeat(_starts(places), places)
    n, r = ties.size[tie], ties.relevant[tie]
    log_factorial = scipy.special.gammaln(np.arange(n.max(initial=0) + 1) + 1)
    logs = log_factorial[n - 1 - j] - log_factorial[n - r - j]
    probabilities = r * np.exp(logs + log_factorial[n - r] - log_factorial[n])
    return segment_sum(ties.group[tie], probabilities / (ties.above[tie] + j + 1), count)


class Ranking(NamedTuple):
    """Each row's group, numbered from 0, each group's size, and its metrics or NaN by name."""

    groups: Indices
    sizes: Indices
    metrics: dict[str, Floats]


def rank(ids: NDArray[np.uint64], scores: Floats, grades: Floats) -> Ranking:
    """Computes each group's `auc`, `ndcg`, `recall` and `mrr`, from rows in any order.

    Args:
        ids: [rows], equal within a group.
        scores: [rows]. The highest ranks first.
        grades: [rows] relevance, from 0. A row is relevant if its grade is over 0.

    Example:
        >>> rank(np.uint64([7, 7]), np.array([0.9, 0.2]), np.array([0.0, 1.0])).metrics["mrr"]
        array([0.5])
    """
    groups = np.asarray(pa.array(ids).dictionary_encode().indices, np.intp)
    sizes = np.bincount(groups)
    relevant = np.bincount(groups[grades > 0], minlength=len(sizes))
    ties = _Ties.find(groups, sizes, scores, grades)

    def by_group(values: Floats) -> Floats:
        return segment_sum(ties.group, values, len(sizes))

    start, end = np.minimum(ties.above, TOP), np.minimum(ties.above + ties.size, TOP)
    gains = by_group(ties.gain / ties.size * (_TOTAL_DISCOUNTS[end] - _TOTAL_DISCOUNTS[start]))
    # Mann and Whitney's statistic: the positives' mean positions, less the least they could be.
    positions = by_group(ties.relevant * (ties.above + (ties.size - 1) / 2))
    wrong_pairs = positions - relevant * (relevant - 1) / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        metrics = {
            "auc": 1 - wrong_pairs / (relevant * (sizes - relevant)),
            "ndcg": gains / _ideal_gains(groups, grades, relevant),
            "recall": by_group(ties.relevant * (end - start) / ties.size) / relevant,
            "mrr": np.where(relevant, _reciprocal_ranks(ties, len(sizes)), np.nan),
        }
    return Ranking(groups, sizes, metrics)
