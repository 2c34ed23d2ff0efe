"""The heads that predict one of several classes, trained by log loss."""

import dataclasses

from estrata.columns.labels import fit_classes
from estrata.columns.statistics import Statistics
from estrata.evaluation.classification import Binary, Classification, log_losses
from estrata.evaluation.task import Outcomes
from estrata.process.lazy import tf
from estrata.sampling.boosting import Derivatives, log_loss
from estrata.types import Floats, Tensor
from trainer.tasks.head import Head, LabelSchema

_CLASS_OUTPUT = "prediction"


def _log_priors(statistics: Statistics) -> Tensor:
    """Returns the log class priors. They are in the graph, since a search feeds in statistics."""
    return tf.cast(tf.math.log(tf.convert_to_tensor(statistics.label_mean, tf.float64)), tf.float32)


@dataclasses.dataclass(frozen=True)
class ClassificationHead(Head):
    task: Classification

    loss_title = "log loss"
    scores_output = "probabilities"
    scores_dtype = "float32"
    label_dtypes = ("int32", "int64")
    verb = "classify"

    @classmethod
    def from_schema(cls, schema: LabelSchema) -> Head:
        label, classes = schema.labels[0].name, schema.classes
        if len(classes) != 2:
            return ClassificationHead(Classification(label, cls.scores_output, classes=classes))
        task = Binary(
            label,
            cls.scores_output,
            classes=classes,
            positive=schema.positive,
            threshold=schema.threshold,
            class_output=_CLASS_OUTPUT,
        )
        return BinaryHead(task)

    @property
    def outputs(self) -> int:
        return len(self.task.classes)

    def fit(self, truth: Floats, weights: Floats) -> Statistics:
        return fit_classes(truth, weights, len(self.task.classes))

    def targets(self, truth: Tensor, statistics: Statistics) -> Tensor:
        return tf.cast(truth, tf.float32)

    def _logits(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        return outputs + _log_priors(statistics)

    def losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        classes, logits = tf.cast(targets[..., 0], tf.int32), self._logits(outputs, statistics)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(classes, logits)[..., None]

    def score_losses(self, outcomes: Outcomes, statistics: Statistics) -> Floats:
        return log_losses(outcomes)

    def derivatives(self, truth: Floats, statistics: Statistics) -> Derivatives:
        return log_loss(truth, statistics.label_mean)

    def scores(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        return tf.nn.softmax(self._logits(outputs, statistics))

    def _class_ids(self, scores: Tensor) -> Tensor:
        return tf.argmax(scores, 1)

    def predictions(self, scores: Tensor) -> dict[str, Tensor]:
        names = tf.gather(self.task.classes, self._class_ids(scores))
        return {_CLASS_OUTPUT: names, self.scores_output: scores}

    def example_outputs(self, scores: Tensor) -> dict[str, dict[str, Tensor]]:
        classes = tf.tile([self.task.classes], [tf.shape(scores)[0], 1])
        return {self.verb: {"classes": classes, "scores": scores}}


@dataclasses.dataclass(frozen=True)
class BinaryHead(ClassificationHead):
    task: Binary

    @property
    def outputs(self) -> int:
        return 1

    def _logits(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        first, second = tf.unstack(_log_priors(statistics), 2)
        return outputs + (second - first)

    def losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        return tf.nn.softplus(self._logits(outputs, statistics) * (1 - 2 * targets))

    def scores(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        logits = self._logits(outputs, statistics)
        return tf.sigmoid(tf.concat([-logits, logits], -1))

    def _class_ids(self, scores: Tensor) -> Tensor:
        if self.task.threshold is None:
            return super()._class_ids(scores)
        index = self.task.positive_index
        return tf.where(scores[:, index] >= self.task.threshold, index, 1 - index)
