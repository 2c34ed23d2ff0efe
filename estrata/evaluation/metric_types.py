"""The kinds of metric that `metrics.METRICS` is built from.

A metric reduces weighted rows to totals, which merge in any order. Its interval comes in one of
two ways. For rows in memory, a row's influence is the metric's derivative with respect to the row's
weight (Deville, "Variance estimation for complex statistics and estimators", 1999). For more rows,
totals are kept by bucket, and leaving out each bucket in turn gives a jackknife.
"""

import abc
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from estrata.evaluation.classification import (
    is_positive,
    positive_probabilities,
    predicted_classes,
    true_classes,
)
from estrata.evaluation.jackknife import Buckets, leave_one_out, safe_divide, sum_buckets
from estrata.evaluation.ranks import ScoreHistogram, reverse_cumsum
from estrata.evaluation.task import Outcomes, Task
from estrata.sums import Moments
from estrata.types import Floats

Mask = NDArray[np.bool_]


@dataclasses.dataclass(frozen=True)
class Metric(abc.ABC):
    task: type[Task] | tuple[type[Task], ...]  # The kinds of task that it applies to.
    scale: Literal["positive", "proportion", "below_one"]  # Its range shapes its interval.
    _: dataclasses.KW_ONLY
    min_error_loss: float = 0.0  # The least that one misclassified row adds to a loss's total.
    # By default a "positive" metric is better when lower, and any other when higher.
    goal: Literal["lower", "neither"] | None = None
    needs: Callable[[Any], object] = lambda task: True  # A further condition on the task.

    needs_groups: ClassVar[bool] = False

    @property
    def lower_is_better(self) -> bool:
        return self.goal == "lower" or (self.scale == "positive" and not self.goal)

    @property
    def totals_key(self) -> Hashable:
        """Metrics with equal keys share their totals."""
        return self

    @abc.abstractmethod
    def totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> Any:
        """Returns the rows' totals. Totals of two sets of rows can be added with `+`."""

    @abc.abstractmethod
    def value(self, totals: Any) -> float:
        """Returns the metric's value, or NaN if it is undefined for these rows."""

    @abc.abstractmethod
    def values_without(self, totals: Any) -> Floats:
        """Returns the metric's value with each bucket left out."""

    @abc.abstractmethod
    def influence(self, outcomes: Outcomes, totals: Any) -> Floats: ...

    def support(self, totals: Any, weight: float) -> float:
        """Returns the share of `weight` that the metric counts: for recall, the positives'."""
        return 1.0

    def pools(self, outcomes: Outcomes) -> list[Mask]:
        """Returns masks of rows that affect the metric in different ways, such as each class."""
        return [np.ones(len(outcomes.truth), bool)]


@dataclasses.dataclass(frozen=True)
class MomentMetric(Metric):
    """A `formula` of the means and variances of per-row `terms`, averaged over the labels.

    Example:
        MomentMetric(Regression, "positive", lambda o: [(o.predicted - o.truth) ** 4])
    """

    terms: Callable[[Outcomes], list[Floats]]
    formula: Callable[[Any, Any], Any] = lambda mean, variance: mean[0]

    def _terms(self, outcomes: Outcomes) -> Floats:
        """The terms as [terms, labels, rows]."""
        terms = [term.reshape(len(term), -1).T for term in self.terms(outcomes)]
        return np.stack(terms, dtype=float)

    def totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> Moments:
        offsets, weight = self._terms(outcomes), buckets.sums(weights)
        # Subtracting one row's terms gives a constant a variance of exactly zero.
        origin = offsets[..., [weights.argmax()]]
        offsets -= origin  # In place, here and below: allocating costs more than the arithmetic.
        weighted = offsets * weights
        mean = safe_divide(buckets.sums(weighted), weight)
        weighted *= offsets
        variance = safe_divide(buckets.sums(weighted), weight) - mean**2
        return Moments(weight, origin + mean, variance)

    @staticmethod
    def _pooled(totals: Moments, pool: Callable[[Floats], Floats]) -> Moments:
        """The moments of the buckets that `pool` adds together."""
        origin = totals.mean[..., [totals.weight.argmax()]]
        offsets, weight = totals.mean - origin, pool(totals.weight)
        mean = safe_divide(pool(offsets * totals.weight), weight, np.nan)
        squares = safe_divide(pool((totals.variance + offsets**2) * totals.weight), weight, np.nan)
        return Moments(weight, origin + mean, squares - mean**2)

    def _values(self, moments: Moments) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            values = self.formula(moments.mean, moments.variance).mean(0)
        return np.where(np.isfinite(values), values, np.nan)

    def value(self, totals: Moments) -> float:
        return float(self._values(self._pooled(totals, sum_buckets))[0])

    def values_without(self, totals: Moments) -> Floats:
        return self._values(self._pooled(totals, leave_one_out))

    def influence(self, outcomes: Outcomes, totals: Moments) -> Floats:
        """Differentiates the formula for each row, by a complex step (Squire and Trapp, 1998)."""
        overall, step = self._pooled(totals, sum_buckets), 1e-100
        offsets = self._terms(outcomes) - overall.mean
        mean = overall.mean + 1j * step * offsets
        variance = overall.variance + 1j * step * (offsets**2 - overall.variance)
        return (self.formula(mean, variance).imag / step).mean(0) / overall.weight


@dataclasses.dataclass(frozen=True)
class Ratio(Metric):
    """One weighted total over another. `terms` gives each row's numerator and denominator."""

    terms: Callable[[Outcomes], tuple[Any, Any]]
    if_empty: float = np.nan

    def totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> Floats:
        return np.stack([buckets.sums(weights * term) for term in self.terms(outcomes)])

    def value(self, totals: Floats) -> float:
        numerator, denominator = totals.sum(1)
        return float(safe_divide(numerator, denominator, self.if_empty))

    def values_without(self, totals: Floats) -> Floats:
        numerator, denominator = leave_one_out(totals)
        return safe_divide(numerator, denominator, np.nan)

    def influence(self, outcomes: Outcomes, totals: Floats) -> Floats:
        numerator, denominator = self.terms(outcomes)
        return safe_divide(numerator - self.value(totals) * denominator, totals[1].sum())

    def support(self, totals: Floats, weight: float) -> float:
        return float(totals[1].sum() / weight)

    def pools(self, outcomes: Outcomes) -> list[Mask]:
        return [np.broadcast_to(self.terms(outcomes)[1], len(outcomes.truth)) > 0]


class MacroF1(Metric):
    """The mean F1 of the classes that occur or are predicted."""

    def totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> Floats:
        """[2, classes, buckets]: true positives, and the mean of actual and predicted rows."""
        true, predicted = true_classes(outcomes), predicted_classes(outcomes)
        count = len(outcomes.task.score_names)
        both = buckets.sums_by(true, count, weights) + buckets.sums_by(predicted, count, weights)
        return np.stack([buckets.sums_by(true, count, weights * (true == predicted)), both / 2])

    @staticmethod
    def _mean(sums: Floats) -> Floats:
        return safe_divide(safe_divide(sums[0], sums[1]).sum(0), (sums[1] > 0).sum(0), np.nan)

    def value(self, totals: Floats) -> float:
        return float(self._mean(totals.sum(-1)))

    def values_without(self, totals: Floats) -> Floats:
        return self._mean(leave_one_out(totals))

    def influence(self, outcomes: Outcomes, totals: Floats) -> Floats:
        true, predicted = true_classes(outcomes), predicted_classes(outcomes)
        correct, sizes = totals.sum(-1)
        gain, cost = safe_divide(1, sizes), safe_divide(correct, 2 * sizes**2)
        return ((true == predicted) * gain[true] - cost[true] - cost[predicted]) / (sizes > 0).sum()


class RankMetric(Metric):
    """A metric of how the positive class's probability orders the rows."""

    @property
    def totals_key(self) -> Hashable:
        return RankMetric

    def totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> ScoreHistogram:
        by_class = weights * np.stack([~is_positive(outcomes), is_positive(outcomes)])
        return ScoreHistogram.from_scores(positive_probabilities(outcomes), by_class, buckets)

    @abc.abstractmethod
    def _area(self, negatives: Floats, positives: Floats) -> Floats:
        """Computes the metric from each class's weights, in ascending order of score on axis 0."""

    @abc.abstractmethod
    def _influence_by_score(self, negatives: Floats, positives: Floats) -> tuple[Floats, Floats]:
        """Returns the influence of a negative row, and of a positive row, at each score."""

    def value(self, totals: ScoreHistogram) -> float:
        return float(self._area(*totals.weights))

    def values_without(self, totals: ScoreHistogram) -> Floats:
        return self._area(*leave_one_out(totals.bands.weights))

    def influence(self, outcomes: Outcomes, totals: ScoreHistogram) -> Floats:
        indices = np.searchsorted(totals.scores, positive_probabilities(outcomes))
        for_negative, for_positive = self._influence_by_score(*totals.weights)
        return np.where(is_positive(outcomes), for_positive[indices], for_negative[indices])

    def support(self, totals: ScoreHistogram, weight: float) -> float:
        return float(totals.weights.sum(1).min() / weight)

    def pools(self, outcomes: Outcomes) -> list[Mask]:
        return [is_positive(outcomes), ~is_positive(outcomes)]


class AreaUnderRoc(RankMetric):
    """The chance that a positive outscores a negative, with DeLong's placements as influence."""

    @staticmethod
    def _share_below(weights: Floats) -> Floats:
        return safe_divide(np.cumsum(weights, 0) - weights / 2, weights.sum(0), np.nan)

    def _area(self, negatives: Floats, positives: Floats) -> Floats:
        outscored = positives * self._share_below(negatives)
        return safe_divide(outscored.sum(0), positives.sum(0), np.nan)

    def _influence_by_score(self, negatives: Floats, positives: Floats) -> tuple[Floats, Floats]:
        value = self._area(negatives, positives)
        for_negative = (1 - self._share_below(positives) - value) / negatives.sum()
        return for_negative, (self._share_below(negatives) - value) / positives.sum()


class AveragePrecision(RankMetric):
    """The mean, over the positives, of the precision down to each one's score."""

    def _area(self, negatives: Floats, positives: Floats) -> Floats:
        precisions = safe_divide(reverse_cumsum(positives), reverse_cumsum(positives + negatives))
        return safe_divide((positives * precisions).sum(0), positives.sum(0), np.nan)

    def _influence_by_score(self, negatives: Floats, positives: Floats) -> tuple[Floats, Floats]:
        value, selected = self._area(negatives, positives), reverse_cumsum(positives + negatives)
        precisions = safe_divide(reverse_cumsum(positives), selected)
        effect = safe_divide(positives, selected)
        # A row also moves the precision of every positive at or below its score.
        for_positive = precisions - value + np.cumsum(effect * (1 - precisions))
        return -np.cumsum(effect * precisions) / positives.sum(), for_positive / positives.sum()
