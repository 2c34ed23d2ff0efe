"""The one table of metrics, for the evaluator, the sample, the full pass, search and the cloud.

A metric reduces weighted rows to totals, which merge in any order. Its influence values z say how
it moves with each row's weight: to first order, its sampling error is that of the weighted total
of z (Deville, "Variance estimation for complex statistics and estimators", 1999). Where the rows
are too many to keep, totals by bucket give its value without each bucket, for a jackknife.
"""

import abc
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from estrata.evaluation import classification
from estrata.evaluation.classification import (
    Binary,
    Classification,
    is_positive,
    is_predicted_positive,
)
from estrata.evaluation.jackknife import Buckets, without_each
from estrata.evaluation.ranks import Ranks, from_the_top
from estrata.evaluation.regression import (
    Poisson,
    Regression,
    Tweedie,
    deviances,
    pinball_losses,
    predicted_quantiles,
)
from estrata.evaluation.task import Outcomes, Task
from estrata.sums import Moments
from estrata.types import Floats

Mask = NDArray[np.bool_]


def _divided(above: Any, below: Any, otherwise: float = 0.0) -> Floats:
    return np.where(below > 0, above / np.where(below > 0, below, 1), otherwise)


@dataclasses.dataclass(frozen=True)
class Metric(abc.ABC):
    """`scale` names the metric's range, which decides the shape of its interval."""

    task: type[Task]
    scale: Literal["positive", "proportion", "below_one"]
    # The least that one wrongly classified row adds to a loss's total.
    miss: float = dataclasses.field(default=0.0, kw_only=True)
    # Without one, a positive metric is a loss, and any other is better when higher.
    goal: Literal["lower", "neither"] | None = dataclasses.field(default=None, kw_only=True)
    needs: Callable[[Any], object] = dataclasses.field(default=lambda task: True, kw_only=True)

    @property
    def lower_is_better(self) -> bool:
        return self.goal == "lower" or (self.scale == "positive" and not self.goal)

    @property
    def totals_key(self) -> Hashable:
        """Equal for metrics that have the same totals."""
        return self

    def applies_to(self, task: Task) -> bool:
        return isinstance(task, self.task) and bool(self.needs(task))

    def totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets | None = None) -> Any:
        """Two of these add up to the totals of both sets of rows."""
        return self._totals(outcomes, weights, buckets or Buckets.one(len(weights)))

    @abc.abstractmethod
    def _totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> Any: ...

    @abc.abstractmethod
    def value(self, totals: Any) -> float:
        """NaN if the rows leave it undefined."""

    @abc.abstractmethod
    def values_without(self, totals: Any) -> Floats:
        """[buckets]: the value with each bucket left out."""

    @abc.abstractmethod
    def influence(self, outcomes: Outcomes, totals: Any) -> Floats: ...

    def support(self, totals: Any) -> float | None:
        """The weight of the rows that it rests on, unless that is all of them."""
        return None

    def pools(self, outcomes: Outcomes) -> list[Mask]:
        """The sets of rows that move it, each in its own way."""
        return [np.ones(len(outcomes.truth), bool)]


@dataclasses.dataclass(frozen=True)
class OfMoments(Metric):
    """A `formula` of the means and variances of each row's `terms`, averaged over outputs."""

    terms: Callable[[Outcomes], list[Floats]]
    formula: Callable[[Any, Any], Any] = lambda mean, variance: mean[0]

    def _terms(self, outcomes: Outcomes) -> Floats:
        """[terms, outputs, rows]."""
        return np.stack(
            [term.reshape(len(term), -1).T for term in self.terms(outcomes)], dtype=float
        )

    def _totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> Moments:
        gaps, weight = self._terms(outcomes), buckets.sums(weights)
        # Counted from one of the rows, a constant has a variance of exactly zero.
        origin = gaps[..., [weights.argmax()]]
        gaps -= origin  # In place, here and below: a fresh array costs more than its arithmetic.
        weighted = gaps * weights
        mean = _divided(buckets.sums(weighted), weight)
        weighted *= gaps
        variance = _divided(buckets.sums(weighted), weight) - mean**2
        return Moments(weight, origin + mean, variance)

    @staticmethod
    def _pooled(totals: Moments, pool: Callable[[Floats], Floats]) -> Moments:
        origin = totals.mean[..., [totals.weight.argmax()]]
        gaps, weight = totals.mean - origin, pool(totals.weight)
        mean = _divided(pool(gaps * totals.weight), weight, np.nan)
        squares = _divided(pool((totals.variance + gaps**2) * totals.weight), weight, np.nan)
        return Moments(weight, origin + mean, squares - mean**2)

    def _whole(self, totals: Moments) -> Moments:
        return self._pooled(totals, lambda sums: sums.sum(-1, keepdims=True))

    def _values(self, moments: Moments) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            values = self.formula(moments.mean, moments.variance).mean(0)
        return np.where(np.isfinite(values), values, np.nan)

    def value(self, totals: Moments) -> float:
        return float(self._values(self._whole(totals))[0])

    def values_without(self, totals: Moments) -> Floats:
        return self._values(self._pooled(totals, without_each))

    def influence(self, outcomes: Outcomes, totals: Moments) -> Floats:
        """The formula's slope towards each row, by a complex step (Squire and Trapp, 1998)."""
        whole, step = self._whole(totals), 1e-100
        gaps = self._terms(outcomes) - whole.mean
        mean = whole.mean + 1j * step * gaps
        variance = whole.variance + 1j * step * (gaps**2 - whole.variance)
        return (self.formula(mean, variance).imag / step).mean(0) / whole.weight


@dataclasses.dataclass(frozen=True)
class Ratio(Metric):
    """One weighted total over another. `terms` gives each row's part of both."""

    terms: Callable[[Outcomes], tuple[Any, Any]]
    if_empty: float = np.nan

    def _totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> Floats:
        return np.stack([buckets.sums(weights * term) for term in self.terms(outcomes)])

    def value(self, totals: Floats) -> float:
        above, below = totals.sum(1)
        return float(_divided(above, below, self.if_empty))

    def values_without(self, totals: Floats) -> Floats:
        above, below = without_each(totals)
        return _divided(above, below, np.nan)

    def influence(self, outcomes: Outcomes, totals: Floats) -> Floats:
        above, below = self.terms(outcomes)
        return _divided(above - self.value(totals) * below, totals[1].sum())

    def support(self, totals: Floats) -> float:
        return float(totals[1].sum())

    def pools(self, outcomes: Outcomes) -> list[Mask]:
        return [np.broadcast_to(self.terms(outcomes)[1], len(outcomes.truth)) > 0]


class MacroF1(Metric):
    """The mean F1 of the classes that occur or are predicted."""

    def _totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> Floats:
        """[2, classes, buckets]: right answers; and the mean of true and predicted rows."""
        true, given = (
            classification.true_classes(outcomes),
            classification.predicted_classes(outcomes),
        )
        count = len(outcomes.task.score_names)
        both = buckets.sums_by(true, count, weights) + buckets.sums_by(given, count, weights)
        return np.stack([buckets.sums_by(true, count, weights * (true == given)), both / 2])

    @staticmethod
    def _mean(sums: Floats) -> Floats:
        return _divided(_divided(sums[0], sums[1]).sum(0), (sums[1] > 0).sum(0), np.nan)

    def value(self, totals: Floats) -> float:
        return float(self._mean(totals.sum(-1)))

    def values_without(self, totals: Floats) -> Floats:
        return self._mean(without_each(totals))

    def influence(self, outcomes: Outcomes, totals: Floats) -> Floats:
        true, given = (
            classification.true_classes(outcomes),
            classification.predicted_classes(outcomes),
        )
        right, sizes = totals.sum(-1)
        gain, cost = _divided(1, sizes), _divided(right, 2 * sizes**2)
        return ((true == given) * gain[true] - cost[true] - cost[given]) / (sizes > 0).sum()


class OfRanks(Metric):
    """A figure of how the positive class's probability orders the rows."""

    @property
    def totals_key(self) -> Hashable:
        return OfRanks

    def _totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> Ranks:
        positives = weights * is_positive(outcomes)
        return Ranks.of(
            classification.positive_probabilities(outcomes), weights - positives, positives, buckets
        )

    @abc.abstractmethod
    def _area(self, negatives: Floats, positives: Floats) -> Floats:
        """Along the first axis."""

    @abc.abstractmethod
    def _slopes(self, totals: Ranks) -> tuple[Floats, Floats]:
        """Of a negative, and of a positive, at each score."""

    def value(self, totals: Ranks) -> float:
        return float(self._area(totals.negatives, totals.positives))

    def values_without(self, totals: Ranks) -> Floats:
        negatives, positives = without_each(totals.bands.weights)
        return self._area(negatives, positives)

    def influence(self, outcomes: Outcomes, totals: Ranks) -> Floats:
        places = np.searchsorted(totals.scores, classification.positive_probabilities(outcomes))
        of_negative, of_positive = self._slopes(totals)
        return np.where(is_positive(outcomes), of_positive[places], of_negative[places])

    def support(self, totals: Ranks) -> float:
        return float(min(totals.negatives.sum(), totals.positives.sum()))

    def pools(self, outcomes: Outcomes) -> list[Mask]:
        return [is_positive(outcomes), ~is_positive(outcomes)]


class AreaUnderRoc(OfRanks):
    """The chance that a positive outscores a negative, with DeLong's placements as influence."""

    @staticmethod
    def _share_below(weights: Floats) -> Floats:
        return _divided(np.cumsum(weights, 0) - weights / 2, weights.sum(0), np.nan)

    def _area(self, negatives: Floats, positives: Floats) -> Floats:
        return _divided((positives * self._share_below(negatives)).sum(0), positives.sum(0), np.nan)

    def _slopes(self, totals: Ranks) -> tuple[Floats, Floats]:
        value = self.value(totals)
        of_negative = (1 - self._share_below(totals.positives) - value) / totals.negatives.sum()
        return of_negative, (self._share_below(totals.negatives) - value) / totals.positives.sum()


class AveragePrecision(OfRanks):
    """The mean, over the positives, of the precision down to each one's score."""

    def _area(self, negatives: Floats, positives: Floats) -> Floats:
        precisions = _divided(from_the_top(positives), from_the_top(positives + negatives))
        return _divided((positives * precisions).sum(0), positives.sum(0), np.nan)

    def _slopes(self, totals: Ranks) -> tuple[Floats, Floats]:
        positives, selected = totals.positives, from_the_top(totals.positives + totals.negatives)
        precisions, pull = (
            _divided(from_the_top(positives), selected),
            _divided(positives, selected),
        )
        # A row also moves the precision of every positive at or below its score.
        of_positive = precisions - self.value(totals) + np.cumsum(pull * (1 - precisions))
        return -np.cumsum(pull * precisions) / positives.sum(), of_positive / positives.sum()


def _errors(outcomes: Outcomes) -> Floats:
    return outcomes.predicted - outcomes.truth


def _found(outcomes: Outcomes) -> Mask:
    return is_predicted_positive(outcomes) & is_positive(outcomes)


def _is_below(outcomes: Outcomes) -> Mask:
    """[rows, labels]: at or below the highest quantile."""
    return outcomes.truth <= predicted_quantiles(outcomes)[..., -1]


def _is_covered(outcomes: Outcomes) -> Mask:
    return _is_below(outcomes) & (outcomes.truth >= predicted_quantiles(outcomes)[..., 0])


# Of those that apply to a task, the first matters most, and leads wherever they are shown.
METRICS: dict[str, Metric] = {
    "poisson_deviance": OfMoments(Poisson, "positive", lambda o: [deviances(o)]),
    "tweedie_deviance": OfMoments(Tweedie, "positive", lambda o: [deviances(o)]),
    "rmse": OfMoments(
        Regression, "positive", lambda o: [_errors(o) ** 2], lambda mean, _: np.sqrt(mean[0])
    ),
    "mae": OfMoments(Regression, "positive", lambda o: [np.abs(_errors(o))]),
    "r2": OfMoments(
        Regression,
        "below_one",
        lambda o: [_errors(o) ** 2, o.truth],
        lambda mean, variance: 1 - mean[0] / variance[1],
    ),
    "pinball_loss": OfMoments(
        Regression, "positive", lambda o: [pinball_losses(o)], needs=lambda task: task.quantiles
    ),
    "coverage": Ratio(
        Regression,
        "proportion",
        lambda o: (_is_covered(o).mean(1), 1),
        goal="neither",
        needs=lambda task: len(task.quantiles) > 1,
    ),
    "band_width": OfMoments(
        Regression,
        "positive",
        lambda o: [np.ptp(predicted_quantiles(o), axis=-1)],
        goal="neither",
        needs=lambda task: len(task.quantiles) > 1,
    ),
    "share_below": Ratio(
        Regression,
        "proportion",
        lambda o: (_is_below(o).mean(1), 1),
        goal="neither",
        needs=lambda task: len(task.quantiles) == 1,
    ),
    "pr_auc": AveragePrecision(Binary, "proportion"),
    "auc": AreaUnderRoc(Binary, "proportion"),
    "f1": Ratio(
        Binary,
        "proportion",
        lambda o: (_found(o), 0.5 * is_predicted_positive(o) + 0.5 * is_positive(o)),
        0,
    ),
    "precision": Ratio(Binary, "proportion", lambda o: (_found(o), is_predicted_positive(o)), 0),
    "recall": Ratio(Binary, "proportion", lambda o: (_found(o), is_positive(o))),
    "macro_f1": MacroF1(Classification, "proportion", needs=lambda task: len(task.classes) > 2),
    "accuracy": Ratio(Classification, "proportion", lambda o: (classification.is_correct(o), 1)),
    "log_loss": OfMoments(
        Classification, "positive", lambda o: [classification.log_losses(o)], miss=float(np.log(2))
    ),
    "false_positive_rate": Ratio(
        Binary,
        "proportion",
        lambda o: (is_predicted_positive(o) & ~is_positive(o), ~is_positive(o)),
        goal="lower",
    ),
    "selection_rate": Ratio(
        Binary, "proportion", lambda o: (is_predicted_positive(o), 1), goal="neither"
    ),
}


class Linearised(NamedTuple):
    """`support` is the share of the rows' weight that the metric rests on."""

    metric: Metric
    value: float
    influence: Floats
    pools: list[Mask]
    support: float


def metrics_of(task: Task) -> dict[str, Metric]:
    return {name: metric for name, metric in METRICS.items() if metric.applies_to(task)}


def share_supporting(metric: Metric, totals: Any, weight: float) -> float:
    support = metric.support(totals)
    return 1.0 if support is None else support / weight


def linearised(metric: Metric, outcomes: Outcomes, weights: Floats) -> Linearised | None:
    if not weights.any():
        return None
    totals = metric.totals(outcomes, weights)
    if np.isnan(value := metric.value(totals)):
        return None
    influence, pools = metric.influence(outcomes, totals), metric.pools(outcomes)
    support = share_supporting(metric, totals, weights.sum())
    return Linearised(metric, value, influence, pools, support)


def linearise_all(outcomes: Outcomes, weights: Floats) -> dict[str, Linearised]:
    """The task's metrics, without any that these rows leave undefined."""
    found = {n: linearised(m, outcomes, weights) for n, m in metrics_of(outcomes.task).items()}
    return {name: each for name, each in found.items() if each}
