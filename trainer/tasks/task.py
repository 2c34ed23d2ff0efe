"""What a task provides, from a file's labels to a model's losses and outputs."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.columns.kinds import Column
from estrata.columns.statistics import Statistics
from estrata.errors import DataError, JobError
from estrata.process.lazy import tf
from estrata.sampling.derivatives import Derivatives
from estrata.types import Floats, Rows, Tensor

Seen = Sequence[Collection[Any]]
TWEEDIE_POWER = 1.5


class OtherTaskError(DataError):
    """The labels do not suit the task that their first rows suggested, but would suit another."""

    def __init__(self, message: str, task: str) -> None:
        super().__init__(message, task)
        self.task = task

    def __str__(self) -> str:
        return str(self.args[0])


class Outcomes(NamedTuple):
    """[rows, labels] truths and predictions; or [rows, 1] classes and [rows, classes] chances.

    `decided` has the class that the model gave each row, which need not be the likeliest.
    `quantiles` is [rows, labels, levels], if the task has any.
    """

    truth: Floats
    predicted: Floats
    task: "Task"
    decided: NDArray[np.int64] | None = None
    quantiles: Floats | None = None

    def take(self, rows: Any) -> "Outcomes":
        decided = None if self.decided is None else self.decided[rows]
        quantiles = None if self.quantiles is None else self.quantiles[rows]
        return Outcomes(self.truth[rows], self.predicted[rows], self.task, decided, quantiles)

    def predicting(self, predicted: Floats) -> "Outcomes":
        """The same rows under other scores, with the decisions that the task makes of those."""
        return self.task.scored(self.truth, predicted)

    def of_baseline(self, statistics: Statistics) -> "Outcomes":
        constant = np.array(statistics.baseline + statistics.label_quantiles)
        return self.predicting(np.broadcast_to(constant, (len(self.truth), len(constant))))

    def output(self, index: int) -> "Outcomes":
        truth, predicted = self.truth[:, [index]], self.predicted[:, [index]]
        quantiles = None if self.quantiles is None else self.quantiles[:, [index]]
        return self._replace(truth=truth, predicted=predicted, quantiles=quantiles)


class Part(NamedTuple):
    """Some rows to measure, and where in a result their metrics go.

    `metrics` gives the table's name for each one that is wanted; without it, all are. The size of
    a group is reported too.
    """

    path: tuple[str, ...]
    outcomes: Outcomes
    rows: NDArray[np.intp] | None = None
    metrics: Mapping[str, str] | None = None
    is_group: bool = False


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A network's outputs are [rows, `outputs`]; zeros predict what `baseline` says.

    Scores are what is measured: a column for each of `score_names`, and then each label's
    `quantiles`. Of two classes, the `positive` one is predicted from a probability of `threshold`
    up, or else if it is the likelier. The labels named in `never_negative` score at least 0.
    """

    labels: tuple[Column, ...]
    classes: tuple[str, ...] = ()
    positive: str | None = None
    threshold: float | None = None
    quantiles: tuple[float, ...] = ()
    never_negative: tuple[str, ...] = ()
    tweedie_power: float = TWEEDIE_POWER

    name: ClassVar[str]
    most_labels: ClassVar[float]
    baseline: ClassVar[str]
    loss_metric: ClassVar[str]
    loss_title: ClassVar[str]
    plots: ClassVar[tuple[str, ...]]
    scores_output: ClassVar[str]
    scores_dtype: ClassVar[str]
    label_dtypes: ClassVar[tuple[str, str]]  # For a user's model_fn, and for the sample's input_fn.
    verb: ClassVar[str]  # TF Serving's, for tf.Example requests.

    @classmethod
    def of(cls, labels: tuple[Column, ...], classes: tuple[str, ...] = ()) -> "Task":
        return cls(labels, classes)

    @classmethod
    @abc.abstractmethod
    def label_column(cls, inferred: Column, describe: Callable[[str, str], Column]) -> Column:
        """How to read a label, which `describe` gives again by its name and a kind."""

    @abc.abstractmethod
    def seen_in(self, rows: Rows, place: Callable[[int], str]) -> Seen:
        """Checks some labelled rows, and gives the few values of each label that matter below."""

    def settled(self, seen: Seen, where: str, is_a_guess: bool) -> "Task":
        """The task, with what only all the rows can show."""
        return self

    def labels_from_zero(self, seen: Seen) -> tuple[str, ...]:
        """What `never_negative` should be, for these training rows."""
        return ()

    @abc.abstractmethod
    def check_learnable(self, seen: Seen, where: str) -> None: ...

    @abc.abstractmethod
    def leaks(self, rows: pa.Table, label: Column, features: Sequence[Column]) -> dict[str, str]:
        """For each feature that gives a label away, the reason."""

    @abc.abstractmethod
    def truth(self, rows: Rows) -> Floats:
        """[rows, labels], as they are stored."""

    @abc.abstractmethod
    def fit(self, truth: Floats, weights: Floats) -> Statistics:
        """The weights have a mean of 1."""

    @property
    @abc.abstractmethod
    def outputs(self) -> int: ...

    @abc.abstractmethod
    def targets(self, truth: Tensor, statistics: Statistics) -> Tensor:
        """[rows, labels] float32, on the scale that the loss uses."""

    @abc.abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        """[rows, 1], for training."""

    @property
    def has_derivatives(self) -> bool:
        """Whether boosted trees can join the networks, and the outputs be calibrated."""
        return False

    def derivatives(self, truth: Floats, statistics: Statistics) -> Derivatives:
        """The gradients and hessians of `losses`, or of a multiple of them, in NumPy."""
        raise NotImplementedError

    @abc.abstractmethod
    def scores(self, outputs: Tensor, statistics: Statistics) -> Tensor: ...

    def quantile_shifts(
        self, scores: Tensor, truth: Tensor, weights: Tensor, statistics: Statistics
    ) -> Tensor:
        """[labels, levels] float64, from [rows, ...] that got no gradient. Zeros shift nothing."""
        return tf.zeros([len(self.labels), 0], tf.float64)

    def shifted(self, scores: Tensor, shifts: Tensor, statistics: Statistics) -> Tensor:
        """The scores, with their quantiles calibrated."""
        return scores

    def scored(self, truth: Floats, scores: Floats) -> Outcomes:
        """The outcomes of what `scores` gave."""
        return Outcomes(truth, scores, self, self.decide(scores))

    @property
    def curve_title(self) -> str:
        """What `losses` gives."""
        return self.loss_title + (", plus twice the pinball loss" if self.quantiles else "")

    @abc.abstractmethod
    def score_losses(self, outcomes: Outcomes, statistics: Statistics) -> Floats:
        """[rows]: the same losses, from any model's scores."""

    @abc.abstractmethod
    def predictions(self, scores: Tensor) -> dict[str, Tensor]:
        """The outputs of the default signature."""

    @abc.abstractmethod
    def example_outputs(self, scores: Tensor) -> dict[str, dict[str, Tensor]]:
        """Those of each signature that takes tf.Example records."""

    @property
    @abc.abstractmethod
    def score_names(self) -> tuple[str, ...]: ...

    @abc.abstractmethod
    def parts(self, outcomes: Outcomes) -> Iterator[Part]:
        """What a result reports beside the whole and its slices."""

    def check_positive(self, named: str | None) -> None:
        """`named` is `data.positive`."""
        if named is not None:
            raise JobError(f"data.positive needs two classes, but the task is: {self}.")

    def default_positive(self, class_rows: Sequence[float]) -> str | None:
        return None

    def decide(self, scores: Floats) -> NDArray[np.int64] | None:
        """The class that each row is given, if there are classes."""
        return None

    def count_sides(self, truth: Floats) -> NDArray[np.int64]:
        """The rows of each kind that a slice needs several of, to be judged."""
        return np.array([len(truth)])

    def outcomes(self, rows: Rows, outputs: Mapping[str, np.ndarray]) -> Outcomes:
        predicted = outputs[self.scores_output].astype(np.float64).reshape(rows.num_rows, -1)
        return Outcomes(self.truth(rows), predicted, self, self._decided(outputs, predicted))

    def _decided(self, outputs: Mapping[str, np.ndarray], scores: Floats) -> Any:
        return self.decide(scores)

    def __str__(self) -> str:
        return f"{self.name.capitalize()} of {', '.join(label.name for label in self.labels)}"
