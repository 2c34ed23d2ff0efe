"""Tells integers that are ids, such as postal codes, from ordinary numeric features."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from estrata.columns.statistics import KNOT_PER_VALUE_UP_TO
from estrata.types import Floats

_MIN_ID_EFFECT = 0.04  # As a share of the label's variance.
_MIN_ID_EVIDENCE = 3.5  # In standard errors.


def _by_value(numbers: Floats, labels: Floats) -> tuple[Floats, Any, Any, Floats]:
    """Returns the distinct values, each row's index in them, their counts and their mean labels."""
    values, indices, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return values, indices, counts, np.bincount(indices, labels) / counts


def _gaps(values: Floats, counts: Any, means: Floats) -> tuple[Floats, Floats, Floats]:
    """Returns each value's mean label minus the line through its neighbours (Gasser et al., 1986).

    Also returns each gap's variance under unit noise in each row, and under unit noise in each
    value.
    """
    left = (values[2:] - values[1:-1]) / (values[2:] - values[:-2])
    right = 1 - left
    gaps = means[1:-1] - left * means[:-2] - right * means[2:]
    row_variance = 1 / counts[1:-1] + left**2 / counts[:-2] + right**2 / counts[2:]
    return gaps, row_variance, 1 + np.square(left) + np.square(right)


def effects_persist(numbers: Floats, labels: Floats, is_late: NDArray[np.bool_]) -> bool:
    """Whether each value has the same effect on the label in early rows and in late ones.

    Rows that arrived together, such as one party's bookings, share a value only for a while.
    """
    in_both = np.isin(numbers, np.intersect1d(numbers[is_late], numbers[~is_late]))
    if len(np.unique(numbers[in_both])) <= KNOT_PER_VALUE_UP_TO:
        return False
    halves = []
    for rows in (in_both & is_late, in_both & ~is_late):
        values, _, counts, means = _by_value(numbers[rows], labels[rows])
        halves.append(_gaps(values, counts, means))
    agreement = np.prod([gaps / np.sqrt(row_variance) for gaps, row_variance, _ in halves], 0)
    error = np.sqrt(2 * agreement.var() / len(agreement))
    return bool(agreement.mean() > _MIN_ID_EVIDENCE * error)


def act_as_ids(numbers: Floats, labels: Floats) -> bool:
    """Whether the mean label jumps between neighbouring values more than chance explains."""
    values, indices, counts, means = _by_value(numbers, labels)
    if (repeated := counts > 1).sum() <= KNOT_PER_VALUE_UP_TO:
        return False
    squares = np.bincount(indices, np.square(labels - means[indices]))
    noise = squares[repeated] / (counts[repeated] - 1)
    gaps, row_variance, value_variance = _gaps(values, counts, means)
    spread = gaps**2 / row_variance
    excess = spread.mean() - noise.mean()
    error = np.sqrt(2 * spread.var() / len(spread) + noise.var() / len(noise))  # Gaps overlap.
    effect = excess / (value_variance / row_variance).mean()
    return bool(excess > _MIN_ID_EVIDENCE * error and effect > _MIN_ID_EFFECT * labels.var())
