"""The head that predicts one or more quantities, by squared error, and any quantiles of them."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from estrata.columns.labels import fit_numeric_labels
from estrata.columns.statistics import Statistics
from estrata.evaluation.regression import Regression, pinball, pinball_losses
from estrata.evaluation.task import Outcomes
from estrata.prediction.outputs import quantile_name
from estrata.process.lazy import tf
from estrata.sampling.derivatives import Derivatives, squared_error
from estrata.types import Floats, Tensor
from trainer.tasks import quantiles
from trainer.tasks.head import Head, LabelSchema

# Twice the pinball loss is the absolute error at the median, so it is on the squared error's scale.
_PINBALL_WEIGHT = 2.0


@dataclasses.dataclass(frozen=True)
class RegressionHead(Head):
    """Outputs hold each label's mean, and then each label's quantiles.

    The labels in `never_negative` are predicted as 0 or more.
    """

    task: Regression
    never_negative: tuple[str, ...] = ()

    task_type: ClassVar[type[Regression]] = Regression
    loss: ClassVar[str] = "squared"  # Its name in `model.loss`.
    loss_title = "squared error over label variance"
    scores_output, scores_dtype = "prediction", "float64"
    label_dtypes = ("float32", "float64")
    verb = "regress"

    @classmethod
    def from_schema(cls, schema: LabelSchema, **task_options: Any) -> Head:
        labels = tuple(label.name for label in schema.labels)
        task = cls.task_type(labels, cls.scores_output, quantiles=schema.quantiles, **task_options)
        return cls(task, schema.never_negative)

    @property
    def quantiles(self) -> tuple[float, ...]:
        return self.task.quantiles

    def fit(self, truth: Floats, weights: Floats) -> Statistics:
        statistics = fit_numeric_labels(truth, weights)
        if self.quantiles:
            levels = quantiles.of_rows(truth, weights, self.quantiles)
            statistics.label_quantiles = tuple(levels.ravel().tolist())
        return statistics

    @property
    def outputs(self) -> int:
        return len(self.labels) * (1 + len(self.quantiles))

    def _split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Splits outputs or scores into [..., labels] means and [..., labels, levels] quantiles."""
        count = len(self.labels)
        means, *levels = tf.split(values, [count, *[len(self.quantiles)] * count], -1)
        return means, tf.stack(levels, -2)

    def _joined(self, means: Tensor, levels: Tensor) -> Tensor:
        return tf.concat([means, *tf.unstack(levels, len(self.labels), -2)], -1)

    def targets(self, truth: Tensor, statistics: Statistics) -> Tensor:
        return tf.cast((truth - statistics.label_mean) / statistics.label_scale, tf.float32)

    def _mean_losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        return tf.math.squared_difference(outputs, targets)

    def losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        if self.quantiles:
            means, levels = self._split(outputs)
            pinballs = pinball(targets[..., None] - levels, tf.constant(self.quantiles))
            losses = self._mean_losses(means, targets, statistics)
            losses += _PINBALL_WEIGHT * tf.reduce_mean(pinballs, -1)
        else:
            losses = self._mean_losses(outputs, targets, statistics)
        return losses if len(self.labels) == 1 else tf.reduce_mean(losses, -1, keepdims=True)

    @property
    def has_derivatives(self) -> bool:
        return self.loss == RegressionHead.loss and not self.quantiles

    def derivatives(self, truth: Floats, statistics: Statistics) -> Derivatives:
        return squared_error(truth, statistics.label_mean, statistics.label_scale)

    def _means(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        return tf.cast(outputs, tf.float64) * statistics.label_scale + statistics.label_mean

    def _floored(self, scores: Tensor) -> Tensor:
        if not self.never_negative:
            return scores
        floors = [0.0 if label in self.never_negative else -np.inf for label in self.labels]
        return tf.maximum(scores, np.append(floors, np.repeat(floors, len(self.quantiles))))

    def scores(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        if not self.quantiles:
            return self._floored(self._means(outputs, statistics))
        means, levels = self._split(outputs)
        centre, scale = np.array([statistics.label_mean, statistics.label_scale])[..., None]
        levels = tf.cast(quantiles.uncrossed(levels), tf.float64) * scale + centre
        return self._floored(self._joined(self._means(means, statistics), levels))

    def quantile_shifts(
        self, scores: Tensor, truth: Tensor, weights: Tensor, statistics: Statistics
    ) -> Tensor:
        scale = np.array(statistics.label_scale)
        return quantiles.shifts(self._split(scores)[1], truth, weights, self.quantiles, scale)

    def shifted(self, scores: Tensor, shifts: Tensor, statistics: Statistics) -> Tensor:
        means, levels = self._split(scores)
        levels = quantiles.shifted(levels, shifts, np.array(statistics.label_scale))
        return self._floored(self._joined(means, levels))

    def _mean_score_losses(self, outcomes: Outcomes, statistics: Statistics) -> Floats:
        return np.square((outcomes.truth - outcomes.predicted) / np.array(statistics.label_scale))

    def score_losses(self, outcomes: Outcomes, statistics: Statistics) -> Floats:
        losses = self._mean_score_losses(outcomes, statistics)
        if outcomes.quantiles is not None:
            losses = losses + _PINBALL_WEIGHT * pinball_losses(outcomes) / statistics.label_scale
        return np.asarray(losses.mean(1), np.float64)

    @property
    def _output_names(self) -> list[str]:
        return [self.scores_output, *map(quantile_name, self.quantiles)]

    def _by_output(self, scores: Tensor) -> list[Tensor]:
        """A [rows, labels] tensor for each of `_output_names`."""
        if not self.quantiles:
            return [scores]
        means, levels = self._split(scores)
        return [means, *tf.unstack(levels, len(self.quantiles), -1)]

    def predictions(self, scores: Tensor) -> dict[str, Tensor]:
        named = zip(self._output_names, self._by_output(scores), strict=True)
        return {name: values if self.labels[1:] else values[:, 0] for name, values in named}

    def _signature_names(self, name: str) -> list[str]:
        return [f"{name}_{label}" for label in self.labels] if self.labels[1:] else [name]

    def example_outputs(self, scores: Tensor) -> dict[str, dict[str, Tensor]]:
        stems = [self.verb, *(f"{self.verb}_{name}" for name in self._output_names[1:])]
        signatures: dict[str, dict[str, Tensor]] = {}
        for stem, values in zip(stems, self._by_output(tf.cast(scores, tf.float32)), strict=True):
            signatures |= {
                n: {"outputs": values[:, i]} for i, n in enumerate(self._signature_names(stem))
            }
        return signatures
