"""The one table of metrics, for the evaluator, the sample, the full pass, search and the cloud.

A metric reduces weighted rows to totals, which merge in any order. Its influence values z say how
it moves with each row's weight: to first order, its sampling error is that of the weighted total
of z (Deville, "Variance estimation for complex statistics and estimators", 1999).
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.basics import Floats, Moments
from trainer.tasks import classification
from trainer.tasks.classification import Binary, Classification
from trainer.tasks.regression import Regression
from trainer.tasks.task import Outcomes, Task

# When totals merge, scores whose logits are this close become tied, which bounds their memory.
_LOGIT_STEP = 1e-4


@dataclasses.dataclass(frozen=True)
class Metric(abc.ABC):
    """`scale` names the metric's range, which decides the shape of its interval."""

    task: type[Task]
    scale: Literal["positive", "proportion", "below_one"]
    # The least that one wrongly classified row adds to a loss's total.
    miss: float = dataclasses.field(default=0.0, kw_only=True)

    @property
    def lower_is_better(self) -> bool:
        return self.scale == "positive"

    @abc.abstractmethod
    def totals(self, outcomes: Outcomes, weights: Floats) -> Any:
        """Two of these add up to the totals of both sets of rows."""

    @abc.abstractmethod
    def value(self, totals: Any) -> float:
        """NaN if the rows leave it undefined."""

    @abc.abstractmethod
    def influence(self, outcomes: Outcomes, totals: Any) -> Floats: ...


@dataclasses.dataclass(frozen=True)
class OfMoments(Metric):
    """A `formula` of the means and variances of each row's `terms`, averaged over outputs."""

    terms: Callable[[Outcomes], list[Floats]]
    formula: Callable[[Any, Any], Any] = lambda mean, variance: mean[0]

    def totals(self, outcomes: Outcomes, weights: Floats) -> Moments:
        terms, shares = np.stack(self.terms(outcomes), 1), weights / weights.sum()
        # Counted from the first row, a constant has a variance of exactly zero.
        mean = terms[0] + np.tensordot(shares, terms - terms[0], 1)
        return Moments(weights.sum(), mean, np.tensordot(shares, (terms - mean) ** 2, 1))

    def value(self, totals: Moments) -> float:
        with np.errstate(divide="ignore", invalid="ignore"):
            value = float(np.mean(self.formula(totals.mean, totals.variance)))
        return value if np.isfinite(value) else np.nan

    def influence(self, outcomes: Outcomes, totals: Moments) -> Floats:
        """The formula's slope towards each row, by a complex step (Squire and Trapp, 1998)."""
        gaps, step = np.moveaxis(np.stack(self.terms(outcomes), 1) - totals.mean, 1, 0), 1e-100
        mean = totals.mean[:, None] + 1j * step * gaps
        variance = totals.variance[:, None] + 1j * step * (gaps**2 - totals.variance[:, None])
        slopes = self.formula(mean, variance).imag / step
        return slopes.reshape(len(outcomes.truth), -1).mean(1) / totals.weight


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Distinct scores in ascending order, with the weight of negatives and positives at each."""

    scores: Floats
    downs: NDArray[Any]
    ups: NDArray[Any]

    @classmethod
    def of(cls, scores: Floats, downs: Floats, ups: Floats) -> "Ranks":
        distinct, places = np.unique(scores, return_inverse=True)
        return cls(distinct, np.bincount(places, downs), np.bincount(places, ups))

    def __add__(self, other: "Ranks") -> "Ranks":
        scores, downs, ups = np.hstack([dataclasses.astuple(self), dataclasses.astuple(other)])
        scores = np.clip(scores, 1e-30, 1 - 1e-9)
        logits = np.round(np.log(scores / (1 - scores)) / _LOGIT_STEP) * _LOGIT_STEP
        return Ranks.of(1 / (1 + np.exp(-logits)), downs, ups)


class AreaUnderRoc(Metric):
    """The chance that a positive outscores a negative, with DeLong's placements as influence."""

    def totals(self, outcomes: Outcomes, weights: Floats) -> Ranks:
        positive = outcomes.truth[:, 0]
        return Ranks.of(outcomes.predicted[:, 1], weights * (1 - positive), weights * positive)

    @staticmethod
    def _share_below(weights: Floats) -> Floats:
        return (np.cumsum(weights) - weights / 2) / weights.sum()

    def value(self, totals: Ranks) -> float:
        if not totals.ups.sum() or not totals.downs.sum():
            return np.nan
        return float(totals.ups @ self._share_below(totals.downs) / totals.ups.sum())

    def influence(self, outcomes: Outcomes, totals: Ranks) -> Floats:
        places, value = np.searchsorted(totals.scores, outcomes.predicted[:, 1]), self.value(totals)
        of_positive = (self._share_below(totals.downs) - value) / totals.ups.sum()
        of_negative = (1 - self._share_below(totals.ups) - value) / totals.downs.sum()
        return np.where(outcomes.truth[:, 0] == 1, of_positive[places], of_negative[places])


def _errors(outcomes: Outcomes) -> Floats:
    return outcomes.predicted - outcomes.truth


METRICS: dict[str, Metric] = {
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
    "accuracy": OfMoments(Classification, "proportion", lambda o: [classification.is_right(o)]),
    "log_loss": OfMoments(
        Classification, "positive", lambda o: [classification.log_losses(o)], miss=float(np.log(2))
    ),
    "auc": AreaUnderRoc(Binary, "proportion"),
}


class Linearised(NamedTuple):
    metric: Metric
    value: float
    influence: Floats


def metrics_of(task: Task) -> dict[str, Metric]:
    return {name: metric for name, metric in METRICS.items() if isinstance(task, metric.task)}


def linearised(metric: Metric, outcomes: Outcomes, weights: Floats) -> Linearised | None:
    totals = metric.totals(outcomes, weights)
    if np.isnan(value := metric.value(totals)):
        return None
    return Linearised(metric, value, metric.influence(outcomes, totals))


def headline(outcomes: Outcomes, weights: Floats) -> dict[str, Linearised]:
    """The task's metrics, without any that these rows leave undefined."""
    found = {n: linearised(m, outcomes, weights) for n, m in metrics_of(outcomes.task).items()}
    return {name: each for name, each in found.items() if each}
