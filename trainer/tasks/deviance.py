"""The heads for counts and amounts, trained by a Poisson or Tweedie deviance with a log link."""

import dataclasses
from typing import Any

import numpy as np

from estrata.columns.statistics import Statistics
from estrata.evaluation import regression
from estrata.evaluation.task import Outcomes
from estrata.process.lazy import tf
from estrata.types import Floats, Tensor
from trainer.tasks.head import Head, LabelSchema
from trainer.tasks.regression import RegressionHead

_WIDEST_LOG = 30.0


def _variation(statistics: Statistics) -> Tensor:
    """The coefficient of variation. It is in the graph, since a search feeds in the statistics."""
    mean = tf.convert_to_tensor(statistics.label_mean, tf.float64)
    return tf.convert_to_tensor(statistics.label_scale, tf.float64) / mean


@dataclasses.dataclass(frozen=True)
class DevianceHead(RegressionHead):
    """A network's output is the logarithm of a multiple of the label's mean."""

    task: regression.DevianceRegression

    def fit(self, truth: Floats, weights: Floats) -> Statistics:
        statistics = super().fit(truth, weights)
        # If every label is zero, half an event keeps the logarithm finite.
        statistics.label_mean = tuple(mean or 0.5 / len(truth) for mean in statistics.label_mean)
        return statistics

    def _multiples(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        # A label that varies little needs small steps in its logarithm.
        logs = tf.cast(outputs, tf.float64) * tf.minimum(_variation(statistics), 1.0)
        return tf.exp(tf.clip_by_value(logs, -_WIDEST_LOG, _WIDEST_LOG))

    def _means(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        return self._multiples(outputs, statistics) * statistics.label_mean

    def _mean_losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        """The deviance over the variance, which has the squared loss's scale in any unit."""
        variation = _variation(statistics)
        truth = 1 + tf.cast(targets, tf.float64) * variation
        truth *= tf.cast(truth > regression.NEARLY_ZERO, tf.float64)
        deviances = self.task.deviance(truth, self._multiples(outputs, statistics), tf.math.xlogy)
        return tf.cast(deviances / variation**2, tf.float32)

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
