"""A job's schema: each column's kind and role, and the task."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from estrata.columns.statistics import as_floats
from estrata.data.table_schema import TableSchema
from estrata.errors import DataError, JobError
from estrata.evaluation.regression import TWEEDIE_POWER
from estrata.evaluation.task import Task
from estrata.prediction.outputs import OutputSpec
from estrata.types import Floats, Rows
from trainer.settings import LossName, TaskName
from trainer.tasks import LOSSES, TASKS
from trainer.tasks.head import Head
from trainer.tasks.labels import LabelReader, LabelSummaries

_MAX_WEIGHT = 1e30


class Schema(TableSchema):
    """A job's columns, and what it predicts. Job folders and exports store these fields."""

    task: TaskName
    id_columns: tuple[str, ...] = ()  # Features that have a large vocabulary.
    classes: tuple[str, ...] = ()
    label_is_text: bool = False  # The file's label column has a string type, even if numeric.
    positive: str | None = None
    threshold: float | None = None  # Only an export has one.
    loss: LossName | None = None
    tweedie_power: float = TWEEDIE_POWER
    quantiles: tuple[float, ...] = ()
    never_negative: tuple[str, ...] = ()  # Labels whose predictions are at least 0.
    folds: int = 0  # The number of folds. 0 for a large table, and in folders of 0.1.0.

    @property
    def label_reader(self) -> LabelReader:
        return TASKS[self.task](self.labels, self.classes, self.loss)

    @property
    def head(self) -> Head:
        head_type = LOSSES[self.loss] if self.loss else TASKS[self.task].default_head
        return head_type.from_schema(self)

    @property
    def eval_task(self) -> Task:
        return self.head.task

    @property
    def class_labels(self) -> tuple[str, ...]:
        return tuple(label.name for label in self.labels if self.label_reader.has_classes)

    @property
    def output_spec(self) -> OutputSpec:
        return OutputSpec.from_schema(self.model_dump(exclude={"features", "extras"}))

    def with_floors(self, summaries: LabelSummaries) -> "Schema":
        """Records which labels are never negative, given `summaries` of all training rows."""
        names = self.label_reader.non_negative_labels(summaries)
        return self.model_copy(update={"never_negative": names})

    def check_positive(self, named: str | None) -> None:
        """Raises JobError unless `data.positive` is unset or names one of exactly two classes."""
        if named is not None and len(self.classes) != 2:
            raise JobError(f"data.positive needs two classes, but the task is: {self.eval_task}.")
        if named not in (None, *self.classes):
            first, second = self.classes
            raise JobError(f"data.positive must be {first!r} or {second!r}, not {named!r}.")

    def with_positive(self, named: str | None, class_rows: Sequence[float]) -> "Schema":
        """Sets the positive class to the one that `data.positive` names, or else to the default."""
        self.check_positive(named)
        positive = self.label_reader.default_positive(class_rows) if named is None else named
        return self.model_copy(update={"positive": positive})

    def with_ids(self, names: Iterable[str]) -> "Schema":
        """Sets `id_columns` to the scalar columns in `names`. Lists use large tables already."""
        scalars = tuple(column.name for column in self.named(list(names)) if column.is_scalar)
        return self.model_copy(update={"id_columns": scalars})

    def row_weights(self, rows: Rows) -> Floats:
        """Returns the `data.weight` column, or ones if the job has none."""
        return as_floats(rows.column(self.weight.name)) if self.weight else np.ones(rows.num_rows)

    def check_weights(self, rows: Rows, locate: Callable[[int], str]) -> None:
        weights = self.row_weights(rows)
        for row in np.flatnonzero(~((weights >= 0) & (weights < _MAX_WEIGHT)))[:1]:
            assert self.weight
            value = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
            raise DataError(
                f"{locate(int(row))}: the weight {self.weight.name!r} is {value}. Every labelled "
                f"row needs one from 0 to {_MAX_WEIGHT:g}."
            )
