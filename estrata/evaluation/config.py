"""Which columns and outputs an evaluation uses."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from estrata.columns.statistics import as_floats
from estrata.data.reserved import CLUSTER, PART_WEIGHT, ROW_ID, STRATUM, UNIT, WEIGHT
from estrata.errors import DataError, suggest
from estrata.evaluation import slices as slicing
from estrata.evaluation.estimates import SampleDesign
from estrata.evaluation.task import Outcomes, Task
from estrata.prediction.predictor import Outputs
from estrata.sampling.group_ids import NO_GROUP, group_ids, one_unit_each
from estrata.types import Floats, Rows


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """The tasks, slices, weights and groups of an evaluation.

    Attributes:
        tasks: One for each label. With several, a metric's name starts with its label: `late/auc`,
            and each task is measured on the rows that have its label.
        slices: Columns. Every metric is also given for each of their values. A tuple of columns
            crosses them, with a slice for each combination of values.
        weight: A column that says how much each row counts.
        group: A column whose equal values mark rows that are not independent, such as one user's.
            Intervals count each group as one draw, and ranking metrics are added.
        bin_edges: For a slice column of numbers or times, the top of each range to slice by.

    Example:
        EvalConfig([Binary("late", "p_late"), Regression("fare", "fare")], slices=["city"])
    """

    tasks: Sequence[Task]
    slices: Sequence[str | tuple[str, ...]] = ()
    weight: str | None = None
    group: str | None = None
    bin_edges: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.slices, str):
            raise ValueError(f"slices takes a list of columns, such as [{self.slices!r}].")
        object.__setattr__(self, "tasks", tuple(self.tasks))
        slices = [each if isinstance(each, str) else tuple(each) for each in self.slices]
        if () in slices:
            raise ValueError("A crossed slice needs columns, such as ('city', 'hour').")
        object.__setattr__(self, "slices", tuple(slices))
        names = [task.name for task in self.tasks]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"An evaluation needs one task for each label, not tasks for {names}.")

    def prefix(self, task: Task) -> str:
        """Returns the prefix of this task's metric and class names in a result."""
        return f"{task.name}/" if len(self.tasks) > 1 else ""

    @property
    def slice_columns(self) -> dict[str, tuple[str, ...]]:
        """The columns of each entry of `slices`, by its key in a result."""
        crossed = [(each,) if isinstance(each, str) else each for each in self.slices]
        return {slicing.CROSS.join(columns): columns for columns in crossed}

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(label for task in self.tasks for label in task.labels)

    @property
    def columns(self) -> tuple[str, ...]:
        """Every column that the evaluation reads, apart from the model's inputs."""
        sliced = [name for columns in self.slice_columns.values() for name in columns]
        others = filter(None, [self.weight, self.group])
        return tuple(dict.fromkeys([*self.labels, *sliced, *others]))

    def outcomes(self, rows: Rows, outputs: Outputs) -> list[Outcomes]:
        """Returns each task's labels and predictions. Raises `DataError` for a missing column."""
        for name in self.columns:
            if name not in rows.schema.names:
                hint = suggest(name, rows.schema.names, "columns")
                raise DataError(f"The data has no column {name!r}. {hint}")
        groups = self._whole_groups(rows)
        outcomes = [task.outcomes(rows, outputs)._replace(groups=groups) for task in self.tasks]
        if len(outcomes) == 1:
            for row, column in np.argwhere(np.isnan(outcomes[0].truth))[:1]:
                label = self.labels[column]
                value = rows.column(label)[int(row)].as_py()
                raise DataError(f"The label {label!r} is {value!r} in a row. Every row needs one.")
        return outcomes

    def _whole_groups(self, rows: Rows) -> NDArray[np.uint64] | None:
        """Returns `Outcomes.groups`. A sample of rows has none, as it holds parts of groups."""
        names = rows.schema.names
        is_sample = WEIGHT in names and (as_floats(rows.column(WEIGHT)) > 1).any()
        if self.group is None or (is_sample and CLUSTER not in names):
            return None
        return np.where(self.row_weights(rows) > 0, group_ids(rows, self.group), NO_GROUP)

    def row_weights(self, rows: Rows) -> Floats:
        if self.weight is None:
            return np.ones(rows.num_rows)
        weights = as_floats(rows.column(self.weight))
        for weight in weights[~np.isfinite(weights) | (weights < 0)][:1]:
            raise DataError(f"The weight {self.weight!r} is {weight:g} in a row, not 0 or more.")
        return weights

    def groups(self, rows: Rows) -> NDArray[np.integer]:
        """Returns an id for each row's group, the same in any batch. A row with none is its own."""
        own = (
            np.asarray(rows.column(ROW_ID)) if ROW_ID in rows.schema.names else np.arange(len(rows))
        )
        if self.group is None:
            return own
        groups = group_ids(rows, self.group)
        return np.where(groups == NO_GROUP, own.astype(np.uint64), groups)

    def units(self, rows: Rows) -> NDArray[np.integer]:
        """Returns each row's unit: an id shared by rows that are not independent."""
        if UNIT not in rows.schema.names:
            return self.groups(rows)
        units = np.asarray(rows.column(UNIT))
        return units if self.group is None else one_unit_each(self.groups(rows), units)

    def slice_rows(self, rows: Rows) -> Iterator[tuple[str, str, NDArray[np.intp]]]:
        """Yields each slice's key, value and row indices."""
        for key, columns in self.slice_columns.items():
            by_value = slicing.members(rows, columns, self.bin_edges, is_limited=self._limits(key))
            for value, indices in by_value.items():
                yield key, value, indices

    def sorted_slices(self, key: str, values: Collection[str]) -> list[str]:
        """Returns the values of one entry of `slices`, in the order of a result."""
        if self._limits(key):
            slicing.check_count(key, len(values))
        columns = self.slice_columns[key]
        return sorted(values, key=lambda value: slicing.sort_key(value, columns, self.bin_edges))

    def _limits(self, key: str) -> bool:
        """Whether the number of slices is limited. A label may have a slice for each class."""
        return not any(key == task.name and task.kind == "classification" for task in self.tasks)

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
