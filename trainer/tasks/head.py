"""The base class of the heads, which turn a network's outputs into a loss and into predictions."""

import abc
import dataclasses
from typing import ClassVar, Protocol

from estrata.columns.kinds import Column
from estrata.columns.statistics import Statistics
from estrata.evaluation.task import Outcomes, Task
from estrata.process.lazy import tf
from estrata.sampling.boosting import Derivatives
from estrata.types import Floats, Tensor


class LabelSchema(Protocol):
    """The fields of a job's `Schema` that a head is built from."""

    labels: tuple[Column, ...]
    classes: tuple[str, ...]
    positive: str | None
    threshold: float | None
    quantiles: tuple[float, ...]
    never_negative: tuple[str, ...]
    tweedie_power: float


@dataclasses.dataclass(frozen=True)
class Head(abc.ABC):
    """Trains and exports a model for one `task`.

    The network gives [rows, `outputs`] values. All zeros predict the baseline, such as the label's
    mean. `scores` turns them into the means or probabilities that `Task.scored` takes.
    """

    task: Task

    loss_title: ClassVar[str]  # Names `losses` on the learning curves.
    scores_output: ClassVar[str]
    scores_dtype: ClassVar[str]
    label_dtypes: ClassVar[tuple[str, str]]  # For a user's model_fn, and for the sample's input_fn.
    verb: ClassVar[str]  # TF Serving's method for tf.Example requests.

    @classmethod
    @abc.abstractmethod
    def from_schema(cls, schema: LabelSchema) -> "Head": ...

    @property
    def labels(self) -> tuple[str, ...]:
        return self.task.labels

    @property
    def quantiles(self) -> tuple[float, ...]:
        return ()

    @property
    @abc.abstractmethod
    def outputs(self) -> int: ...

    @abc.abstractmethod
    def fit(self, truth: Floats, weights: Floats) -> Statistics:
        """Returns the labels' statistics. The mean of `weights` must be 1."""

    @abc.abstractmethod
    def targets(self, truth: Tensor, statistics: Statistics) -> Tensor:
        """Returns [rows, labels] float32 labels, on the scale that the loss uses."""

    @abc.abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        """Returns [rows, 1] training losses."""

    @abc.abstractmethod
    def score_losses(self, outcomes: Outcomes, statistics: Statistics) -> Floats:
        """Returns [rows] losses equal to `losses`, computed in NumPy from any model's scores."""

    @property
    def curve_title(self) -> str:
        return self.loss_title + (", plus twice the pinball loss" if self.quantiles else "")

    @property
    def has_derivatives(self) -> bool:
        """Whether `derivatives` works. Boosted trees and calibration need it."""
        return True

    @abc.abstractmethod
    def derivatives(self, truth: Floats, statistics: Statistics) -> Derivatives:
        """Returns the gradients and hessians of `losses`, or of a multiple of them, in NumPy."""

    @abc.abstractmethod
    def scores(self, outputs: Tensor, statistics: Statistics) -> Tensor: ...

    def quantile_shifts(
        self, scores: Tensor, truth: Tensor, weights: Tensor, statistics: Statistics
    ) -> Tensor:
        """Returns [labels, levels] shifts that calibrate the quantiles on validation rows."""
        return tf.zeros([len(self.labels), 0], tf.float64)

    def shifted(self, scores: Tensor, shifts: Tensor, statistics: Statistics) -> Tensor:
        """Returns the scores with `shifts` applied to their quantiles."""
        return scores

    @abc.abstractmethod
    def predictions(self, scores: Tensor) -> dict[str, Tensor]:
        """Returns the outputs of the default signature."""

    @abc.abstractmethod
    def example_outputs(self, scores: Tensor) -> dict[str, dict[str, Tensor]]:
        """Returns the outputs of each signature that takes tf.Example records."""
