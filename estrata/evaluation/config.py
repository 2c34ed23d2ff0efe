"""Which columns and outputs an evaluation uses."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.columns.arrow import cast_to_text
from estrata.columns.statistics import as_floats
from estrata.data.reserved import CLUSTER, PART_WEIGHT, ROW_ID, STRATUM, UNIT, WEIGHT
from estrata.errors import DataError, suggest
from estrata.evaluation.estimates import SampleDesign
from estrata.evaluation.task import Outcomes, Task
from estrata.prediction.predictor import Outputs
from estrata.sampling import bins
from estrata.types import Floats, Rows


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """The tasks, slices, weights and groups of an evaluation.

    Attributes:
        tasks: One for each label. With several, a metric's name starts with its label: `late/auc`.
        slices: Columns. Every metric is also given for each of their values.
        weight: A column that says how much each row counts.
        group: A column whose equal values mark rows that are not independent, such as one user's.
            Intervals count each group as one draw.
        bin_edges: For a slice column of numbers or times, the top of each range to slice by.

    Example:
        EvalConfig([Binary("late", "p_late"), Regression("fare", "fare")], slices=["city"])
    """

    tasks: Sequence[Task]
    slices: Sequence[str] = ()
    weight: str | None = None
    group: str | None = None
    bin_edges: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.slices, str):
            raise ValueError(f"slices takes a list of columns, such as [{self.slices!r}].")
        object.__setattr__(self, "tasks", tuple(self.tasks))
        object.__setattr__(self, "slices", tuple(self.slices))
        names = [task.name for task in self.tasks]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"An evaluation needs one task for each label, not tasks for {names}.")

    def prefix(self, task: Task) -> str:
        """Returns the prefix of this task's metric and class names in a result."""
        return f"{task.name}/" if len(self.tasks) > 1 else ""

    def outcomes(self, rows: Rows, outputs: Outputs) -> list[Outcomes]:
        """Returns each task's labels and predictions. Raises `DataError` for a missing column."""
        labels = [label for task in self.tasks for label in task.labels]
        for name in (*labels, *self.slices, *filter(None, [self.weight, self.group])):
            if name not in rows.schema.names:
                hint = suggest(name, rows.schema.names, "columns")
                raise DataError(f"The data has no column {name!r}. {hint}")
        return [task.outcomes(rows, outputs) for task in self.tasks]

    def row_weights(self, rows: Rows) -> Floats:
        if self.weight is None:
            return np.ones(rows.num_rows)
        weights = as_floats(rows.column(self.weight))
        for weight in weights[~np.isfinite(weights) | (weights < 0)][:1]:
            raise DataError(f"The weight {self.weight!r} is {weight:g} in a row, not 0 or more.")
        return weights

    def units(self, rows: Rows) -> NDArray[np.integer]:
        """Returns each row's unit: an id shared by rows that are not independent, in any batch."""
        if self.group is not None:
            from pandas.util import hash_array

            return np.asarray(hash_array(np.asarray(cast_to_text(rows.column(self.group)))))
        for name in (UNIT, ROW_ID):
            if name in rows.schema.names:
                return np.asarray(rows.column(name))
        return np.arange(rows.num_rows)

    def slice_values(self, rows: Rows, column: str) -> pa.Array | pa.ChunkedArray:
        if edges := self.bin_edges.get(column):
            return bins.binned(rows.column(column), edges)
        return bins.slice_values(rows, column)

    def design(self, rows: Rows) -> SampleDesign:
        """Returns how the rows were sampled. With no sampling columns, they are the full set."""

        def column(name: str, default: float) -> Any:
            is_present = name in rows.schema.names
            return np.asarray(rows.column(name)) if is_present else np.full(len(rows), default)

        return SampleDesign(
            strata=column(STRATUM, 0),
            weights=column(WEIGHT, 1.0),
            row_weights=self.row_weights(rows),
            units=self.units(rows),
            part_weights=column(PART_WEIGHT, 1.0),
            clusters=column(CLUSTER, 0) if CLUSTER in rows.schema.names else None,
        )
