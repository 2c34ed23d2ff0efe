"""Chooses the threshold: the lowest probability at which the positive class is predicted."""

import numpy as np

from estrata.evaluation.jackknife import segment_sum
from estrata.evaluation.ranks import reverse_cumsum
from estrata.types import Floats

_MIN_SELECTED = 5  # A precision over fewer rows than this is luck.


def _just_under(scores: Floats, index: int) -> float:
    """Returns the float32 value halfway to the next lower score. Exports compare in float32."""
    score, lower = np.float32(scores[index]), np.float32(scores[index - 1] if index else 0)
    middle = np.float32(lower + (score - lower) / 2)
    return float(middle if middle > lower else score)


def choose_threshold(
    probabilities: Floats,
    positives: Floats,
    weights: Floats,
    *,
    precision: float | None = None,
    recall: float | None = None,
) -> float:
    """Returns the threshold that reaches a `precision` or a `recall`, or else has the best F1.

    `positives` is 1 for a positive row and 0 for a negative, or anything between. Returns NaN if no
    threshold reaches the precision.
    """
    has_weight = weights > 0
    scores, indices = np.unique(probabilities[has_weight], return_inverse=True)
    true_positives = reverse_cumsum(segment_sum(indices, (weights * positives)[has_weight]))
    selected = reverse_cumsum(segment_sum(indices, weights[has_weight]))
    slack = 1 - 1e-9  # So that rounding cannot make 9 / 10 miss a target of 0.9.
    if recall:
        return _just_under(
            scores, np.flatnonzero(true_positives >= recall * slack * true_positives[0])[-1]
        )
    if not precision:
        return _just_under(scores, int(np.argmax(true_positives / (selected + true_positives[0]))))
    is_enough = reverse_cumsum(segment_sum(indices, np.ones(len(indices)))) >= _MIN_SELECTED
    reached = np.flatnonzero((true_positives >= precision * slack * selected) & is_enough)
    if not len(reached):
        return np.nan
    # Of the thresholds that find the most positives, the highest has the fewest false ones.
    return _just_under(scores, reached[true_positives[reached] == true_positives[reached[0]]][-1])
