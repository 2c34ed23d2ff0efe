"""The labels that a sample is stratified for: one or more numbers, or a class."""

import dataclasses
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from estrata.columns.labels import class_ids, fit_classes, fit_numeric_labels, numeric_labels
from estrata.columns.statistics import Statistics
from estrata.sampling.boosting import Derivatives, log_loss, squared_error
from estrata.types import Floats, Reals, Rows

_PILOT_CLASSES = 32


@dataclasses.dataclass(frozen=True)
class NumericTarget:
    """Numeric labels, which the pilot learns by squared error."""

    names: tuple[str, ...]

    classes: ClassVar[tuple[str, ...]] = ()
    easy_row_variance: ClassVar[float] = 0.4  # Keeps easy rows in the sample.
    min_mean_loss: ClassVar[float] = 1e-12

    @property
    def outputs(self) -> int:
        return len(self.names)

    def labels(self, rows: Rows) -> Floats:
        return numeric_labels(rows, self.names)

    def fit(self, labels: Floats) -> Statistics:
        return fit_numeric_labels(labels, np.ones(len(labels)))

    def levels(self, labels: Floats, statistics: Statistics, limit: int) -> NDArray[np.int32]:
        """Returns up to `limit` levels of the first label, for a sample with no pilot."""
        standardised = (labels[:, 0] - statistics.label_mean[0]) / statistics.label_scale[0]
        return np.digitize(standardised, np.linspace(-2, 3, min(limit, 16) - 1)).astype(np.int32)

    def derivatives(self, labels: Floats, statistics: Statistics) -> Derivatives:
        return squared_error(labels, statistics.label_mean, statistics.label_scale)

    def losses(self, outputs: Reals, labels: Floats, statistics: Statistics) -> Floats:
        """Returns the loss of the pilot's outputs, as [rows, labels]."""
        errors, _ = self.derivatives(labels, statistics)(outputs)
        return np.square(errors, dtype=np.float64)


@dataclasses.dataclass(frozen=True)
class ClassTarget:
    """A class label, which the pilot learns by log loss. The rarest classes share one output."""

    names: tuple[str, ...]
    classes: tuple[str, ...]

    easy_row_variance: ClassVar[float] = 0.02
    # Dividing by a nearly perfect pilot's mean loss would make ordinary rows look hard.
    min_mean_loss: ClassVar[float] = 0.25

    @property
    def outputs(self) -> int:
        return 1 if len(self.classes) == 2 else min(len(self.classes), _PILOT_CLASSES)

    def labels(self, rows: Rows) -> Floats:
        return class_ids(rows, self.names[0], self.classes)

    def fit(self, labels: Floats) -> Statistics:
        return fit_classes(labels, np.ones(len(labels)), len(self.classes))

    def levels(self, labels: Floats, statistics: Statistics, limit: int) -> NDArray[np.int32]:
        return labels[:, 0].astype(np.int32) % limit

    def _pooled(self, labels: Floats, statistics: Statistics) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's class and each class's share, with the rarest classes merged."""
        shares = np.array(statistics.label_mean)
        pools = np.argsort(np.argsort(-shares, kind="stable")).clip(max=_PILOT_CLASSES - 1)
        return pools[labels.astype(int)], np.bincount(pools, shares)

    def derivatives(self, labels: Floats, statistics: Statistics) -> Derivatives:
        pools, shares = self._pooled(labels, statistics)
        return log_loss(pools, shares.tolist())

    def losses(self, outputs: Reals, labels: Floats, statistics: Statistics) -> Floats:
        gradients, _ = self.derivatives(labels, statistics)(outputs)
        # The largest gradient is the true class's, and equals 1 minus its probability.
        probability = 1.0 - np.abs(gradients).max(1, keepdims=True).astype(np.float64)
        pools, shares = self._pooled(labels, statistics)
        probability *= np.take(statistics.label_mean, labels.astype(int)) / shares[pools]
        return -np.log(np.maximum(probability, 1e-6))


Target = NumericTarget | ClassTarget
