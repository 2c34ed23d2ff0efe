"""Counts and amounts, by the deviance of a Poisson or Tweedie distribution, with a log link.

The formulas are those of Jørgensen, "The Theory of Dispersion Models" (1997), chapter 4.
"""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow.compute as pc

from estrata.columns.statistics import Statistics
from estrata.errors import DataError
from estrata.process.lazy import tf
from estrata.types import Floats, Rows, Tensor
from trainer.tasks.regression import Regression
from trainer.tasks.task import Outcomes, Seen

_WIDEST_LOG = 30.0
# What float32 cannot tell from zero, as a share of the mean.
_ROUNDING = 1e-6


def deviances(outcomes: Outcomes) -> Floats:
    """[rows, labels].

    Another model may predict 0 or less, whose deviance is infinite. That counts as a millionth of
    the label, so that the two can still be compared.
    """
    from scipy.special import xlogy

    task, truth, predicted = outcomes.task, outcomes.truth, outcomes.predicted
    assert isinstance(task, Deviance)
    mean = np.where(predicted <= 0, truth * _ROUNDING, predicted)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(mean == 0, 0.0, np.maximum(task.deviance(truth, mean, xlogy), 0))


def _variation(statistics: Statistics) -> Tensor:
    """In the graph, because a search feeds each partition's statistics to the same one."""
    mean = tf.convert_to_tensor(statistics.label_mean, tf.float64)
    return tf.convert_to_tensor(statistics.label_scale, tf.float64) / mean


class Deviance(Regression):
    """An output is the logarithm of a multiple of the label's mean."""

    @abc.abstractmethod
    def deviance(self, truth: Tensor, mean: Tensor, xlogy: Callable[..., Any]) -> Tensor:
        """In NumPy or in TensorFlow, given that library's `xlogy`."""

    def seen_in(self, rows: Rows, place: Callable[[int], str]) -> Seen:
        for label in self.labels:
            values = rows.column(label.name)
            if (row := pc.index(pc.less(values, 0), True).as_py()) >= 0:
                raise DataError(
                    f"{place(row)}: the label {label.name!r} is {values[row]}, but model.loss: "
                    f"{self.loss} needs labels from 0 up."
                )
        return super().seen_in(rows, place)

    def fit(self, truth: Floats, weights: Floats) -> Statistics:
        """Where every row is zero, half an event keeps the logarithm finite."""
        found = super().fit(truth, weights)
        found.label_mean = tuple(mean or 0.5 / len(truth) for mean in found.label_mean)
        return found

    def _multiples(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        # A label that varies little needs small steps in its logarithm.
        logs = tf.cast(outputs, tf.float64) * tf.minimum(_variation(statistics), 1.0)
        return tf.exp(tf.clip_by_value(logs, -_WIDEST_LOG, _WIDEST_LOG))

    def _means(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        return self._multiples(outputs, statistics) * statistics.label_mean

    def _mean_losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        """Over the variance, so that it is on the scale of the squared loss in any unit."""
        variation = _variation(statistics)
        truth = 1 + tf.cast(targets, tf.float64) * variation
        truth *= tf.cast(truth > _ROUNDING, tf.float64)
        found = self.deviance(truth, self._multiples(outputs, statistics), tf.math.xlogy)
        return tf.cast(found / variation**2, tf.float32)

    def _mean_score_losses(self, outcomes: Outcomes, statistics: Statistics) -> Floats:
        mean = np.array(statistics.label_mean)
        relative = Outcomes(outcomes.truth / mean, outcomes.predicted / mean, self)
        return deviances(relative) * (mean / statistics.label_scale) ** 2


class Poisson(Deviance):
    loss = "poisson"
    loss_metric, loss_title = "poisson_deviance", "scaled Poisson deviance"

    def deviance(self, truth: Tensor, mean: Tensor, xlogy: Callable[..., Any]) -> Tensor:
        return 2 * (xlogy(truth, truth) - xlogy(truth, mean) - truth + mean)


class Tweedie(Deviance):
    loss = "tweedie"
    loss_metric, loss_title = "tweedie_deviance", "scaled Tweedie deviance"

    def deviance(self, truth: Tensor, mean: Tensor, xlogy: Callable[..., Any]) -> Tensor:
        one, two = 1 - self.tweedie_power, 2 - self.tweedie_power
        return 2 * (truth**two / (one * two) - truth * mean**one / one + mean**two / two)
