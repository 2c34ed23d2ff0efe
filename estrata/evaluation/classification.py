"""Classification tasks, and the per-row values that their metrics are made from."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns.arrow import cast_to_text
from estrata.columns.labels import class_ids
from estrata.errors import ModelError
from estrata.evaluation.task import Outcomes, Subset, Task
from estrata.formatting import first_few
from estrata.prediction.predictor import Outputs
from estrata.types import Floats, Rows

# The limit at which scikit-learn clips float32 probabilities.
_SMALLEST_PROBABILITY = float(np.finfo(np.float32).eps)
_ROUNDING = 1e-5
_SUM_TOLERANCE = 0.02  # A softmax in bfloat16, or rounded to hundredths, is this far from 1.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(Task):
    """One class for each row, predicted by [rows, classes] probabilities.

    Attributes:
        classes: The label's values as text, in the order of the output's columns.

    Example:
        Classification("species", "probabilities", classes=("Adelie", "Chinstrap", "Gentoo"))
    """

    classes: tuple[str, ...]

    kind = "classification"
    baseline_name = "majority"
    loss_metric = "log_loss"

    def __post_init__(self) -> None:
        if len(self.labels) != 1:
            raise ValueError(f"A classification has one label column, not {self.label!r}.")
        if len({name for name in self.classes if isinstance(name, str)}) != len(self.classes):
            raise ValueError(f"The classes must be distinct strings, not {self.classes!r}.")
        if self.baseline and len(self.baseline) != len(self.classes):
            raise ValueError(f"baseline needs a probability for each class, not {self.baseline!r}.")

    @property
    def score_names(self) -> tuple[str, ...]:
        return self.classes

    def truth(self, rows: Rows) -> Floats:
        return class_ids(rows, self.name, self.classes)

    def _checked_classes(self, rows: Rows) -> Floats:
        listed = first_few(list(map(repr, self.classes)))
        return self._checked_truth(rows, f"one of the classes {listed}")

    def _probabilities(self, rows: Rows, outputs: Outputs, *other_widths: int) -> Floats:
        scores = self._scores(rows, outputs, *other_widths)
        problem = None
        for value in scores[(scores < -_ROUNDING) | (scores > 1 + _ROUNDING)][:1]:
            problem = f"it has the value {value:.4g}"
        if not problem and scores.shape[1] > 1:
            sums = scores @ np.ones(scores.shape[1])
            for total in sums[np.abs(sums - 1) > _SUM_TOLERANCE][:1]:
                problem = f"a row of it sums to {total:.4g}"
        if problem:
            name = self.output or next(iter(outputs))
            raise ModelError(
                f"The output {name!r} looks like logits, not probabilities: {problem}. "
                f"{self.name!r} needs an output after the sigmoid or softmax."
            )
        return scores

    def scored(self, truth: Floats, scores: Floats) -> Outcomes:
        return Outcomes(truth, scores, self, scores.argmax(1))

    def outcomes(self, rows: Rows, outputs: Outputs) -> Outcomes:
        return self.scored(self._checked_classes(rows), self._probabilities(rows, outputs))

    def subsets(self, outcomes: Outcomes, prefix: str) -> Iterator[Subset]:
        """Yields each class's recall and precision, as accuracy on its true and predicted rows."""
        actual, predicted = true_classes(outcomes), predicted_classes(outcomes)
        for index, name in enumerate(self.classes):
            path = ("classes", prefix + name, "metrics")
            members, selected = np.flatnonzero(actual == index), np.flatnonzero(predicted == index)
            yield Subset(path, outcomes, {"recall": "accuracy"}, members, reports_size=True)
            yield Subset(path, outcomes, {"precision": "accuracy"}, selected)

    def __str__(self) -> str:
        return f"{super().__str__()} with {len(self.classes):,} classes"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Binary(Classification):
    """Two classes. The output has both probabilities, or only the positive class's.

    Attributes:
        positive: The class that precision and recall are about. By default, the second.
        threshold: The lowest probability at which the positive class is predicted. By default,
            the likelier class is predicted.
        class_output: An output that names the predicted class, for a model that applies its own
            threshold. Metrics then count that output.

    Example:
        Binary("churned", "logistic", classes=("no", "yes"), threshold=0.3)
    """

    classes: tuple[str, ...] = ("0", "1")
    positive: str | None = None
    threshold: float | None = None
    class_output: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.classes) != 2:
            raise ValueError(f"A binary task has two classes, not {self.classes!r}.")
        if self.positive not in (None, *self.classes):
            raise ValueError(f"positive must be one of {self.classes}, not {self.positive!r}.")
        if self.threshold is not None and (self.threshold < 0 or self.threshold > 1):
            raise ValueError(f"threshold must be a probability, not {self.threshold!r}.")

    @property
    def positive_index(self) -> int:
        return 1 if self.positive is None else self.classes.index(self.positive)

    def scored(self, truth: Floats, scores: Floats) -> Outcomes:
        if self.threshold is None:
            return Outcomes(truth, scores, self, (scores[:, 1] > scores[:, 0]).astype(np.int64))
        index = self.positive_index
        decided = np.where(scores[:, index] >= np.float32(self.threshold), index, 1 - index)
        return Outcomes(truth, scores, self, decided)

    def outcomes(self, rows: Rows, outputs: Outputs) -> Outcomes:
        truth, scores = self._checked_classes(rows), self._probabilities(rows, outputs, 1)
        if scores.shape[1] == 1:
            scores = np.where(np.arange(2) == self.positive_index, scores, 1 - scores)
        if self.class_output is None:
            return self.scored(truth, scores)
        names = cast_to_text(pa.array(np.ravel(outputs[self.class_output])))
        decided = np.asarray(pc.equal(names, self.classes[1])).astype(np.int64)
        return Outcomes(truth, scores, self, decided)

    def baseline_outcomes(self, truth: Floats) -> Outcomes:
        """Predicts the majority class for every row, whatever the model's threshold."""
        return Task.baseline_outcomes(dataclasses.replace(self, threshold=None), truth)

    def class_counts(self, truth: Floats) -> NDArray[np.int64]:
        return np.bincount(truth[:, 0].astype(int), minlength=2)

    def decision_rule(self) -> dict[str, Any]:
        threshold = 0.5 if self.threshold is None else self.threshold
        return {"positive": self.classes[self.positive_index], "threshold": threshold}


def true_classes(outcomes: Outcomes) -> NDArray[np.int64]:
    """Returns each row's class, or -1 if it has no label."""
    return np.fmax(outcomes.truth[:, 0], -1).astype(np.int64)


def predicted_classes(outcomes: Outcomes) -> NDArray[np.int64]:
    assert outcomes.decided is not None
    return outcomes.decided


def is_correct(outcomes: Outcomes) -> Floats:
    return (predicted_classes(outcomes) == true_classes(outcomes)).astype(np.float64)


def log_losses(outcomes: Outcomes) -> Floats:
    probability = outcomes.predicted[np.arange(len(outcomes.truth)), true_classes(outcomes)]
    return -np.log(np.clip(probability, _SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY))


def _positive_index(outcomes: Outcomes) -> int:
    assert isinstance(outcomes.task, Binary)
    return outcomes.task.positive_index


def positive_probabilities(outcomes: Outcomes) -> Floats:
    return outcomes.predicted[:, _positive_index(outcomes)]


def is_positive(outcomes: Outcomes) -> NDArray[np.bool_]:
    return outcomes.truth[:, 0] == _positive_index(outcomes)


def is_predicted_positive(outcomes: Outcomes) -> NDArray[np.bool_]:
    return predicted_classes(outcomes) == _positive_index(outcomes)
