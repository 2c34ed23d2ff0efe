"""The strata of `estrata sample`: by columns' values for `--by`, and by loss for `--label`.

There are no training rows, so they are fitted on a survey: a random part of the rows themselves.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns.column import NUMBERS, Column
from estrata.columns.statistics import as_floats
from estrata.sampling.labels import Label
from estrata.sampling.loss_strata import LossStrata
from estrata.sampling.randomness import priorities
from estrata.sampling.strata import GROUP_FLOOR, StratumPlan
from estrata.types import Floats, Rows

OTHER = -1  # The stratum of the rows that fit no other.
# Each stratum takes two files, and an evaluation opens them all.
MAX_STRATA = 48
_MAX_UNBINNED = 20
_QUANTILES = 10
_MAX_RARE_GROUPS = 12
_BY = "__cell__"  # A column with each row's stratum under `--by`.


class _Levels:
    """Gives a level to each of a column's values, or to each quantile. Level 0 is the rest."""

    def __init__(self, column: Column, survey: Rows, quantiles: int) -> None:
        self._name, self._cuts = column.name, None
        known = survey.column(column.name).drop_null()
        self._values = pc.unique(known).sort()
        self.names = [f"{self._name} = {v}" for v in self._values.cast(pa.string()).to_pylist()]
        if column.form == NUMBERS and len(self._values) > _MAX_UNBINNED:
            ends = known.sort().take(np.arange(1, quantiles) * len(known) // quantiles)
            self._cuts = pc.unique(ends)
            shown = self._cuts.cast(pa.string()).to_pylist()
            self.names = [f"{self._name} up to {cut}" for cut in shown]
            self.names.append(f"{self._name} above {shown[-1]}")
        self.names.insert(0, f"{self._name} missing or rare")

    def assign(self, rows: Rows) -> NDArray[np.int64]:
        values = rows.column(self._name)
        if self._cuts is None:
            return np.asarray(pc.index_in(values, self._values).fill_null(-1)) + 1
        levels = np.searchsorted(as_floats(self._cuts), as_floats(values)) + 1
        return np.where(np.asarray(values.is_null()), 0, levels)


class ColumnStrata:
    """A stratum for each of the commonest combinations of levels, and one for the rest.

    Attributes:
        cell_names: The strata's names, from the rarest. A whole group goes by its rarest row.
    """

    def __init__(self, columns: Sequence[Column], survey: Rows, size: int) -> None:
        self.size = size
        max_strata = min(MAX_STRATA, size // 4)
        quantiles = int(np.clip(max_strata ** (1 / max(len(columns), 1)), 2, _QUANTILES))
        self._levels = [_Levels(column, survey, quantiles) for column in columns]
        keys, firsts, counts = np.unique(self._keys(survey), return_index=True, return_counts=True)
        levels = [each.assign(survey) for each in self._levels]
        commonest = sorted(
            np.argsort(-counts, kind="stable")[: max_strata - 1],
            key=lambda cell: [each[firsts[cell]] for each in levels],
        )
        self._stratum_keys = pa.array(keys[commonest])
        self._names = []
        for row in firsts[commonest]:
            names = [each.names[at[row]] for each, at in zip(self._levels, levels, strict=True)]
            self._names.append(", ".join(names) or "all rows")
        self._floor = max(min(GROUP_FLOOR, size // 2 // (len(commonest) + 1)), 2)
        self._from_rarest = [OTHER, *np.argsort(counts[commonest], kind="stable").tolist()]
        self.cell_names = [self.describe(stratum).name for stratum in self._from_rarest]

    def cell(self, stratum: int) -> int:
        return self._from_rarest.index(stratum)

    def _keys(self, rows: Rows) -> NDArray[np.uint64]:
        keys = np.zeros(rows.num_rows, np.uint64)
        for levels in self._levels:
            keys = priorities(keys + levels.assign(rows).astype(np.uint64), 0)
        return keys

    def assign(self, rows: Rows) -> NDArray[np.int32]:
        return np.asarray(pc.index_in(self._keys(rows), self._stratum_keys).fill_null(OTHER))

    def describe(self, stratum: int) -> StratumPlan:
        return StratumPlan("other rows" if stratum == OTHER else self._names[stratum], self._floor)


def _shares(values: pa.ChunkedArray) -> dict[str, float]:
    counted = pc.value_counts(values.drop_null()).to_pylist()
    return {each["values"]: each["counts"] / len(values) for each in counted}


class SurveyStrata:
    """`LossStrata` by the labels' mean relative loss, and a stratum for rows with no main label.

    The main label is the one that is known most often. The rare strata of `by`, and the other
    labels' rare classes, are treated as a job's rare slices are.

    Attributes:
        cell_names: The names of the rare groups, from the rarest, and then of all other rows.
    """

    def __init__(
        self, labels: Sequence[Label], by: ColumnStrata | None, survey: pa.Table, size: int
    ) -> None:
        self.size, self._labels, self._by = size, labels, by
        main = self._main = max(labels, key=lambda label: label.known_rows)
        survey = main.known(self._with_columns(survey))
        shares = {_BY: _shares(survey[_BY])} if by else {}
        for label in labels:  # The main label's two classes get strata of their own anyway.
            if len(label.target.classes) > (2 if label is main else 0):
                shares[label.column] = _shares(survey[label.column])
        strata = LossStrata.plan(main.target, size, shares)
        self._strata = dataclasses.replace(
            strata,
            groups=strata.groups[:_MAX_RARE_GROUPS],
            other_labels=tuple(label.column for label in labels if label is not main),
        )
        self.cell_names = [*map(self._rare_name, self._strata.groups), "other rows"]

    def _with_columns(self, rows: pa.Table) -> pa.Table:
        for label in self._labels:
            rows = label.add_column(rows)
        if self._by:
            rows = rows.append_column(_BY, pa.array(self._by.assign(rows)).cast(pa.string()))
        return rows

    def _relative_loss(self, rows: Rows) -> Floats:
        total = np.zeros(rows.num_rows)
        for label in self._labels:
            if (is_known := label.is_known(rows)).any():
                total[is_known] += label.relative_loss(label.known(rows))
        return total / len(self._labels)

    def assign(self, rows: Rows) -> NDArray[np.int32]:
        rows, main = self._with_columns(pa.table(rows)), self._main
        strata = np.full(rows.num_rows, OTHER, np.int32)
        assigned = self._strata.assign(main.known(rows), main.statistics, self._relative_loss)
        strata[main.is_known(rows)] = assigned
        return strata

    def _rare_name(self, rare: tuple[str, str]) -> str:
        column, value = rare
        if self._by and column == _BY:
            return self._by.describe(int(value)).name
        return next(f"{label.name} = {value}" for label in self._labels if label.column == column)

    def cell(self, stratum: int) -> int:
        rare = None if stratum == OTHER else self._strata.rare_group(stratum)
        return self._strata.groups.index(rare) if rare else len(self._strata.groups)

    def describe(self, stratum: int) -> StratumPlan:
        label = self._main.name
        if stratum == OTHER:
            return StratumPlan(f"{label} missing or rare", max(self._strata.group_floor, 2))
        plan, rare = self._strata.describe(stratum), self._strata.rare_group(stratum)
        name = plan.name
        if rare:
            name = self._rare_name(rare)
        elif name in self._strata.target.classes:
            name = f"{label} = {name}"
        return plan._replace(name=f"{name}, relative loss {plan.relative_loss:.2g}")


FittedStrata = ColumnStrata | SurveyStrata
