"""The base class of evaluation tasks, and `Outcomes`: a task's labels and predictions."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from estrata.errors import DataError, ModelError, suggest
from estrata.prediction.predictor import Outputs
from estrata.types import Floats, Rows


class Outcomes(NamedTuple):
    """One task's labels and predictions, for a batch of rows."""

    truth: Floats  # [rows, labels] numbers, or [rows, 1] class indices. NaN if missing.
    predicted: Floats  # [rows, labels] means, or [rows, classes] probabilities.
    task: "Task"
    decided: NDArray[np.int64] | None = None  # [rows] predicted classes, not always the likeliest.
    quantiles: Floats | None = None  # [rows, labels, levels], if the task has any.
    # [rows] ids, if the rows hold whole groups. `NO_GROUP` marks a row with no group or no weight.
    groups: NDArray[np.uint64] | None = None

    @property
    def is_labelled(self) -> NDArray[np.bool_]:
        """Whether each row has the task's label. With several tasks, a row may lack some."""
        return np.asarray(~np.isnan(self.truth).any(1))

    def take(self, rows: Any) -> "Outcomes":
        """Returns the outcomes of some rows, given by a slice, a mask or indices."""
        are_indices = isinstance(rows, np.ndarray) and rows.dtype != bool
        taken: dict[str, Any] = {
            # For a matrix, `take` is several times as fast as indexing.
            name: each.take(rows, 0) if are_indices else each[rows]
            for name, each in self._asdict().items()
            if isinstance(each, np.ndarray)
        }
        return self._replace(**taken)

    def output(self, index: int) -> "Outcomes":
        """The outcomes of one label of a multi-output regression."""
        truth, predicted = self.truth[:, [index]], self.predicted[:, [index]]
        quantiles = None if self.quantiles is None else self.quantiles[:, [index]]
        return self._replace(truth=truth, predicted=predicted, quantiles=quantiles)


class Subset(NamedTuple):
    """Rows that get metrics of their own, such as a slice or a class."""

    path: tuple[str, ...]  # The keys under which the metrics go in a result.
    outcomes: Outcomes
    # From each name in the result to its name in `METRICS`. None means every metric.
    metrics: Mapping[str, str] | None = None
    rows: NDArray[np.intp] | None = None  # Indices into `outcomes`. None means every row.
    reports_size: bool = False  # Whether the result also counts these rows.


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """Pairs a label column with the model output that predicts it.

    Attributes:
        label: The label's column. A regression takes several, if one output predicts them all.
        output: The output's name. It may be left out if the model has only one output.
        baseline: Constant scores to compare the model with, such as the training rows' mean or
            class shares, in the order that `scored` takes.
    """

    label: str | tuple[str, ...]
    output: str | None = None
    baseline: tuple[float, ...] = dataclasses.field(default=(), kw_only=True)

    kind: ClassVar[str]
    baseline_name: ClassVar[str]
    loss_metric: ClassVar[str]  # The metric that decides which of two models is better.

    def __post_init__(self) -> None:
        if not self.labels:
            raise ValueError("A task needs a label column.")

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if isinstance(self.label, str) else tuple(self.label)

    @property
    def name(self) -> str:
        return ",".join(self.labels)

    @property
    @abc.abstractmethod
    def score_names(self) -> tuple[str, ...]:
        """The name of each column of `Outcomes.predicted`."""

    @abc.abstractmethod
    def truth(self, rows: Rows) -> Floats:
        """Returns `Outcomes.truth` of these rows, with NaN for a missing or unknown label."""

    @abc.abstractmethod
    def scored(self, truth: Floats, scores: Floats) -> Outcomes:
        """Builds outcomes from scores: one column per `score_names` entry, then any quantiles."""

    @abc.abstractmethod
    def outcomes(self, rows: Rows, outputs: Outputs) -> Outcomes:
        """Builds outcomes from labelled rows and a model's outputs for them."""

    @abc.abstractmethod
    def subsets(self, outcomes: Outcomes, prefix: str) -> Iterator[Subset]:
        """Yields the task's extra subsets, such as its classes. Names start with `prefix`."""

    def baseline_outcomes(self, truth: Floats) -> Outcomes:
        return self.scored(truth, np.broadcast_to(self.baseline, (len(truth), len(self.baseline))))

    def class_counts(self, truth: Floats) -> NDArray[np.int64]:
        """Counts the rows per class, to tell if a slice is too small. By default, one total."""
        return np.array([len(truth)])

    def decision_rule(self) -> dict[str, Any]:
        """Returns the `positive` class and its `threshold`, as a result states them."""
        return {"positive": None, "threshold": None}

    def _checked_truth(self, rows: Rows, expected: str) -> Floats:
        """Returns `truth`, in which NaN then only stands for a missing label."""
        truth = self.truth(rows)
        for label, is_unknown in zip(self.labels, ~np.isfinite(truth.T), strict=True):
            if is_unknown.any():
                for value in rows.column(label).filter(is_unknown).unique().to_pylist():
                    if value not in (None, "", b"") and value == value:  # NaN differs from itself.
                        raise DataError(
                            f"The label {label!r} is {value!r} in a row, not {expected}."
                        )
        return truth

    def _scores(self, rows: Rows, outputs: Outputs, *other_widths: int) -> Floats:
        """Returns the task's output as [rows, columns], checked against `score_names`."""
        if self.output is None and len(outputs) != 1:
            raise ModelError(
                f"Name the output that predicts {self.name!r}: one of {list(outputs)}."
            )
        if (name := self.output or next(iter(outputs))) not in outputs:
            hint = suggest(name, outputs, "outputs")
            raise ModelError(f"The model has no output {name!r}. {hint}")
        scores, width = np.asarray(outputs[name], np.float64), len(self.score_names)
        if scores.size not in [rows.num_rows * each for each in (width, *other_widths)]:
            raise ModelError(
                f"The output {name!r} has the shape {scores.shape}, but {self.name!r} needs "
                f"{(rows.num_rows, width)}."
            )
        return scores.reshape(rows.num_rows, -1)

    def __str__(self) -> str:
        return f"{self.kind.capitalize()} of {', '.join(self.labels)}"
