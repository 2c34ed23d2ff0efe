"""The metric `calibration`: the predicted total over the actual total."""

from collections.abc import Callable

import numpy as np

from estrata.evaluation.classification import Binary, is_positive, positive_probabilities
from estrata.evaluation.jackknife import Buckets, leave_one_out, safe_divide, sum_buckets
from estrata.evaluation.metric_types import Mask, Metric
from estrata.evaluation.task import Outcomes
from estrata.types import Floats

# Labels of both signs may add up to a little over 0 by chance, and a ratio to that means nothing.
# So the total must be this many times the noise of its negative labels.
_MIN_TOTAL_OVER_NOISE = 4


def _amounts(outcomes: Outcomes) -> tuple[Floats, Floats]:
    """Returns the predicted and the actual amounts, each as [labels, rows]."""
    if isinstance(outcomes.task, Binary):
        return positive_probabilities(outcomes)[None], is_positive(outcomes)[None].astype(float)
    return outcomes.predicted.T, outcomes.truth.T


class Calibration(Metric):
    """The predicted total over the actual one, if that is positive, averaged over the labels."""

    def totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> Floats:
        """[3, labels, buckets]: predicted, actual, and the squares of the negative labels."""
        predicted, actual = (weights * amounts for amounts in _amounts(outcomes))
        sums = [buckets.sums(predicted), buckets.sums(actual)]
        squares = buckets.sums(np.minimum(actual, 0) ** 2) if actual.min() < 0 else 0 * sums[0]
        return np.stack([*sums, squares])

    @staticmethod
    def _ratios(totals: Floats, pool: Callable[[Floats], Floats]) -> Floats:
        predicted, actual = pool(totals[:2])
        return np.asarray(safe_divide(predicted, actual, np.nan))

    def value(self, totals: Floats) -> float:
        _, actual, squares = totals.sum(-1)
        if (actual <= _MIN_TOTAL_OVER_NOISE * np.sqrt(squares)).any():
            return np.nan
        return float(self._ratios(totals, sum_buckets).mean())

    def values_without(self, totals: Floats) -> Floats:
        return np.asarray(self._ratios(totals, leave_one_out).mean(0))

    def influence(self, outcomes: Outcomes, totals: Floats) -> Floats:
        predicted, actual = _amounts(outcomes)
        residuals = predicted - self._ratios(totals, sum_buckets) * actual
        return np.asarray((residuals / sum_buckets(totals[1])).mean(0))

    def pools(self, outcomes: Outcomes) -> list[Mask]:
        if isinstance(outcomes.task, Binary):
            return [is_positive(outcomes), ~is_positive(outcomes)]
        return super().pools(outcomes)
