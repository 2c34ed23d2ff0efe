"""The regression heads: squared error, Poisson or Tweedie deviance, and optional quantiles."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from estrata.columns.labels import fit_numeric_labels
from estrata.columns.statistics import Statistics
from estrata.evaluation import regression
from estrata.evaluation.task import Outcomes
from estrata.prediction.outputs import quantile_name
from estrata.process.lazy import tf
from estrata.sampling.boosting import Derivatives, squared_error
from estrata.types import Floats, Tensor
from trainer.tasks import quantiles
from trainer.tasks.head import Head, LabelSchema

# Twice the pinball loss is the absolute error at the median, so it is on the squared error's scale.
_PINBALL_WEIGHT = 2.0
_MAX_ABS_LOG = 30.0  # Keeps exp() finite.


@dataclasses.dataclass(frozen=True)
class RegressionHead(Head):
    """Outputs hold each label's mean, and then each label's quantiles.

    The labels in `never_negative` are predicted as 0 or more.
    """

    task: regression.Regression
    never_negative: tuple[str, ...] = ()

    task_type: ClassVar[type[regression.Regression]] = regression.Regression
    loss: ClassVar[str] = "squared"  # Its name in `model.loss`.
    loss_title = "squared error over label variance"
    scores_output = "prediction"
    scores_dtype = "float64"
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
            levels = quantiles.weighted_quantiles(truth, weights, self.quantiles)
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
            pinballs = regression.pinball(targets[..., None] - levels, tf.constant(self.quantiles))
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
            pinballs = regression.pinball_losses(outcomes)
            losses = losses + _PINBALL_WEIGHT * pinballs / statistics.label_scale
        return np.asarray(losses.mean(1), np.float64)

    def _by_output(self, scores: Tensor) -> dict[str, Tensor]:
        """Returns a [rows, labels] tensor for the means, and one for each quantile."""
        if not self.quantiles:
            return {self.scores_output: scores}
        means, levels = self._split(scores)
        by_level = zip(self.quantiles, tf.unstack(levels, len(self.quantiles), -1), strict=True)
        return {self.scores_output: means} | {quantile_name(q): each for q, each in by_level}

    def predictions(self, scores: Tensor) -> dict[str, Tensor]:
        named = self._by_output(scores).items()
        return {name: values if len(self.labels) > 1 else values[:, 0] for name, values in named}

    def example_outputs(self, scores: Tensor) -> dict[str, dict[str, Tensor]]:
        signatures = {}
        for name, values in self._by_output(tf.cast(scores, tf.float32)).items():
            stem = self.verb if name == self.scores_output else f"{self.verb}_{name}"
            for index, label in enumerate(self.labels):
                signature = f"{stem}_{label}" if len(self.labels) > 1 else stem
                signatures[signature] = {"outputs": values[:, index]}
        return signatures


def _variation(statistics: Statistics) -> Tensor:
    """Returns the coefficient of variation, in the graph, since a search feeds in statistics."""
    mean = tf.convert_to_tensor(statistics.label_mean, tf.float64)
    return tf.convert_to_tensor(statistics.label_scale, tf.float64) / mean


@dataclasses.dataclass(frozen=True)
class DevianceHead(RegressionHead):
    """A head for counts and amounts. Its outputs are a scaled log(prediction / label mean)."""

    task: regression.DevianceRegression

    def fit(self, truth: Floats, weights: Floats) -> Statistics:
        statistics = super().fit(truth, weights)
        # If every label is zero, half an event keeps the logarithm finite.
        statistics.label_mean = tuple(mean or 0.5 / len(truth) for mean in statistics.label_mean)
        return statistics

    def _multiples(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        # A label that varies little needs small steps in its logarithm.
        logs = tf.cast(outputs, tf.float64) * tf.minimum(_variation(statistics), 1.0)
        return tf.exp(tf.clip_by_value(logs, -_MAX_ABS_LOG, _MAX_ABS_LOG))

    def _means(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        return self._multiples(outputs, statistics) * statistics.label_mean

    def _mean_losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        """Returns deviance over variance, which has the squared loss's scale in any unit."""
        variation = _variation(statistics)
        truth = 1 + tf.cast(targets, tf.float64) * variation
        truth *= tf.cast(truth > regression.NEARLY_ZERO, tf.float64)
        losses = self.task.deviance(truth, self._multiples(outputs, statistics), tf.math.xlogy)
        return tf.cast(losses / variation**2, tf.float32)

    def _mean_score_losses(self, outcomes: Outcomes, statistics: Statistics) -> Floats:
        mean = np.array(statistics.label_mean)
        relative = Outcomes(outcomes.truth / mean, outcomes.predicted / mean, self.task)
        return regression.deviances(relative) * (mean / statistics.label_scale) ** 2


class PoissonHead(DevianceHead):
    loss, loss_title, task_type = "poisson", "scaled Poisson deviance", regression.Poisson


class TweedieHead(DevianceHead):
    loss, loss_title, task_type = "tweedie", "scaled Tweedie deviance", regression.Tweedie

    @classmethod
    def from_schema(cls, schema: LabelSchema, **task_options: Any) -> Head:
        return super().from_schema(schema, power=schema.tweedie_power, **task_options)
