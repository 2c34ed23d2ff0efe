"""The labels of `estrata sample`, and each row's loss on them: a pilot's, or the user's model's."""

import abc
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import count_values
from estrata.columns.column import Column
from estrata.columns.features import fit_features
from estrata.columns.labels import numbers_are_classes
from estrata.columns.limits import MAX_CLASSES
from estrata.columns.statistics import Statistics, as_floats
from estrata.data.files.formats import Split
from estrata.sampling.pilot import MAX_TREES, CrossFittedPilot, Pilot
from estrata.sampling.targets import ClassTarget, NumericTarget, Target
from estrata.types import Floats, Rows

_STATISTICS_ROWS = 20_000
# Every row goes through every tree, so a large set gets fewer.
_TREES_TIMES_ROWS = 300_000_000
_MIN_TREES = 40
_MAX_LABEL = 1e30


def label_column(label: str) -> str:
    """Names the column that holds a label as class names or numbers, null if it is unknown."""
    return f"__label__{label}"


def loss_column(label: str) -> str:
    return f"__loss__{label}"


class ModelLosses(Protocol):
    """A model that gives the loss of each record of a file. It can be pickled to a worker."""

    @property
    def path(self) -> str: ...

    @property
    def classes(self) -> Mapping[str, tuple[str, ...]]:
        """Each label's classes, or none if it is a number."""

    def read(self, path: str, split: Split) -> Iterator[pa.RecordBatch]:
        """Yields each label's `label_column` and `loss_column`, for the records `locate` gives."""


class Label(abc.ABC):
    """One label. Its methods take rows that have its `column`."""

    def __init__(self, name: str, classes: Sequence[str], survey: pa.Table) -> None:
        self.name, self.column = name, label_column(name)
        self.target: Target = NumericTarget((self.column,))
        if classes:
            self.target = ClassTarget((self.column,), tuple(classes))
        known = self.known(self.add_column(survey))
        self.known_rows = known.num_rows
        self.statistics: Statistics = self.target.fit(self.target.labels(known[:_STATISTICS_ROWS]))

    def add_column(self, rows: pa.Table) -> pa.Table:
        return rows

    def is_known(self, rows: Rows) -> np.ndarray:
        return np.asarray(rows[self.column].is_valid())

    def known(self, rows: pa.Table) -> pa.Table:
        return rows.filter(self.is_known(rows)) if rows[self.column].null_count else rows

    @abc.abstractmethod
    def relative_loss(self, rows: Rows) -> Floats:
        """Returns the loss as a multiple of the mean loss, for rows whose label is known."""


class ModelLabel(Label):
    """A label whose losses the user's model has added to the rows."""

    def __init__(self, name: str, classes: Sequence[str], survey: pa.Table) -> None:
        super().__init__(name, classes, survey)
        losses = as_floats(survey[loss_column(name)])
        finite = losses[np.isfinite(losses)]
        self._mean_loss = max(finite.sum() / max(len(finite), 1), self.target.min_mean_loss)

    def relative_loss(self, rows: Rows) -> Floats:
        # A row for which the model gave NaN counts as one of the hardest.
        return np.fmin(as_floats(rows[loss_column(self.name)]) / self._mean_loss, np.inf)


class PilotLabel(Label):
    """A label that a pilot learns from the survey. Its classes are the commonest values."""

    def __init__(
        self, label: Column, features: Sequence[Column], survey: pa.Table, rows: int, seed: int
    ) -> None:
        self._values = count_values(survey[label.name])["values"][:MAX_CLASSES].combine_chunks()
        texts = self._values.cast(pa.string()).to_pylist()
        is_number = label.is_amount and not numbers_are_classes(texts)
        super().__init__(label.name, () if is_number else cells.in_natural_order(texts), survey)
        survey = self.known(self.add_column(survey))
        fit_features(features, survey[:_STATISTICS_ROWS], self.statistics)
        trees = int(np.clip(_TREES_TIMES_ROWS // rows, _MIN_TREES, MAX_TREES))
        fit = functools.partial(
            Pilot, features, self.target, self.statistics, seed=seed, max_trees=trees
        )
        self._pilot = CrossFittedPilot(fit, survey, seed)

    def add_column(self, rows: pa.Table) -> pa.Table:
        if self.target.classes:
            indices = pc.index_in(rows[self.name], self._values)
            return rows.append_column(self.column, self._values.cast(pa.string()).take(indices))
        numbers = as_floats(rows[self.name])
        is_unknown = ~(np.abs(numbers) < _MAX_LABEL)
        return rows.append_column(self.column, pa.array(numbers, mask=is_unknown))

    def relative_loss(self, rows: Rows) -> Floats:
        return self._pilot.relative_loss(rows)
