"""Regression tasks, and the per-row values that their metrics are made from.

The deviances are those of Jørgensen, "The Theory of Dispersion Models" (1997), chapter 4.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from estrata.columns.arrow import is_text
from estrata.columns.labels import numeric_labels
from estrata.errors import DataError
from estrata.evaluation.task import Outcomes, Subset, Task
from estrata.prediction.outputs import quantile_name
from estrata.prediction.predictor import Outputs
from estrata.types import Floats, Rows, Tensor

TWEEDIE_POWER = 1.5
# A value under this share of the mean is zero, as far as float32 can tell.
NEARLY_ZERO = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression(Task):
    """One or more numeric labels, predicted by their means and judged by RMSE.

    Attributes:
        quantiles: Ascending levels that the model also predicts, in outputs such as `quantile_0.9`.

    Example:
        Regression("fare", "predictions", baseline=(13.1,))
    """

    quantiles: tuple[float, ...] = ()

    kind = "regression"
    baseline_name = "mean"
    loss_metric = "rmse"

    @property
    def score_names(self) -> tuple[str, ...]:
        return self.labels

    def truth(self, rows: Rows) -> Floats:
        for label in self.labels:
            if is_text(rows.column(label).type):
                raise DataError(f"The label {label!r} holds text, not numbers.")
        return numeric_labels(rows, self.labels)

    def scored(self, truth: Floats, scores: Floats) -> Outcomes:
        if not self.quantiles:
            return Outcomes(truth, scores, self)
        means, levels = np.hsplit(scores, [truth.shape[1]])
        return Outcomes(truth, means, self, None, levels.reshape(*truth.shape, len(self.quantiles)))

    def outcomes(self, rows: Rows, outputs: Outputs) -> Outcomes:
        """Returns the outcomes, without quantiles if the model has no outputs for them."""
        truth, means = self._checked_truth(rows, "a finite number"), self._scores(rows, outputs)
        names = list(map(quantile_name, self.quantiles))
        if not names or not set(names) <= set(outputs):
            task = dataclasses.replace(self, quantiles=(), baseline=self.baseline[: means.shape[1]])
            return Outcomes(truth, means, task)
        levels = [outputs[name].reshape(truth.shape) for name in names]
        return Outcomes(truth, means, self, None, np.stack(levels, -1))

    def subsets(self, outcomes: Outcomes, prefix: str) -> Iterator[Subset]:
        if len(self.labels) > 1:
            for index, label in enumerate(self.labels):
                yield Subset(("outputs", prefix + label), outcomes.output(index))
        for index, level in enumerate(self.quantiles):
            alone = outcomes._replace(
                task=dataclasses.replace(self, quantiles=(level,)),
                quantiles=predicted_quantiles(outcomes)[..., [index]],
            )
            wanted = {name: name for name in ("share_below", "pinball_loss")}
            yield Subset(("quantiles", prefix + np.format_float_positional(level)), alone, wanted)


class DevianceRegression(Regression):
    """A regression of counts or amounts, judged by a distribution's deviance."""

    @abc.abstractmethod
    def deviance(self, truth: Tensor, mean: Tensor, xlogy: Callable[..., Any]) -> Tensor:
        """Each row's deviance, in NumPy or in TensorFlow, given that library's `xlogy`."""


class Poisson(DevianceRegression):
    loss_metric = "poisson_deviance"

    def deviance(self, truth: Tensor, mean: Tensor, xlogy: Callable[..., Any]) -> Tensor:
        return 2 * (xlogy(truth, truth) - xlogy(truth, mean) - truth + mean)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tweedie(DevianceRegression):
    power: float = TWEEDIE_POWER

    loss_metric = "tweedie_deviance"

    def deviance(self, truth: Tensor, mean: Tensor, xlogy: Callable[..., Any]) -> Tensor:
        one, two = 1 - self.power, 2 - self.power
        return 2 * (truth**two / (one * two) - truth * mean**one / one + mean**two / two)


def deviances(outcomes: Outcomes) -> Floats:
    """Returns the deviances, as [rows, labels].

    A prediction of 0 or less has an infinite deviance. It counts as a millionth of the label
    instead, so that such a model can still be compared with another.
    """
    from scipy.special import xlogy

    task, truth, predicted = outcomes.task, outcomes.truth, outcomes.predicted
    assert isinstance(task, DevianceRegression)
    mean = np.where(predicted <= 0, truth * NEARLY_ZERO, predicted)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(mean == 0, 0.0, np.maximum(task.deviance(truth, mean, xlogy), 0))


def predicted_quantiles(outcomes: Outcomes) -> Floats:
    assert outcomes.quantiles is not None
    return outcomes.quantiles


def pinball(errors: Tensor, levels: Tensor) -> Tensor:
    """The pinball loss of label minus quantile, in NumPy or TensorFlow (Koenker, Bassett, 1978)."""
    return abs(errors) / 2 + errors * (levels - 0.5)


def pinball_losses(outcomes: Outcomes) -> Floats:
    """Returns [rows, labels] pinball losses, averaged over the levels."""
    assert isinstance(outcomes.task, Regression)
    errors = outcomes.truth[..., None] - predicted_quantiles(outcomes)
    return pinball(errors, np.array(outcomes.task.quantiles)).mean(-1)
