"""The strata of `estrata sample`: by columns' values for `--by`, and by loss for `--label`.

There are no training rows, so they are fitted on a survey: a random part of the rows themselves.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import cells
from estrata.columns.arrow import count_values
from estrata.columns.column import NUMBERS, Column
from estrata.columns.features import fit_features
from estrata.columns.labels import numbers_are_classes
from estrata.columns.limits import MAX_CLASSES
from estrata.columns.statistics import as_floats
from estrata.sampling.loss_strata import LossStrata
from estrata.sampling.pilot import MAX_TREES, CrossFittedPilot, Pilot
from estrata.sampling.randomness import priorities
from estrata.sampling.strata import GROUP_FLOOR, StratumPlan
from estrata.sampling.targets import ClassTarget, NumericTarget, Target
from estrata.types import Rows

OTHER = -1  # The stratum of the rows that fit no other.
# Each stratum takes two files, and an evaluation opens them all.
_MAX_STRATA = 48
_MAX_UNBINNED = 20
_QUANTILES = 10
_MAX_RARE_GROUPS = 12
_STATISTICS_ROWS = 20_000
# Every row goes through every tree, so a large set gets fewer.
_TREES_TIMES_ROWS = 300_000_000
_MIN_TREES = 40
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
    """A stratum for each of the commonest combinations of levels, and one for the rest."""

    def __init__(self, columns: Sequence[Column], survey: Rows, size: int) -> None:
        self.size = size
        max_strata = min(_MAX_STRATA, size // 4)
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
    counted = pc.value_counts(values).to_pylist()
    return {each["values"]: each["counts"] / len(values) for each in counted}


def _classes(label: Column, survey: pa.Table) -> pa.Array | None:
    """Returns the commonest values of a class label, or None if the label is continuous."""
    commonest = count_values(survey[label.name])["values"][:MAX_CLASSES].combine_chunks()
    if label.is_amount and not numbers_are_classes(commonest.cast(pa.string()).to_pylist()):
        return None
    return commonest


class SurveyStrata:
    """`LossStrata`, with one more stratum for rows whose label is missing or was not surveyed.

    The rare strata of `by` are treated as a job's rare slices are.
    """

    def __init__(
        self,
        label: Column,
        features: Sequence[Column],
        by: ColumnStrata | None,
        survey: pa.Table,
        total_rows: int,
        size: int,
        seed: int,
    ) -> None:
        self.size, self._label, self._by = size, label.name, by
        self._classes = _classes(label, survey)
        target: Target = NumericTarget((label.name,))
        if self._classes is not None:
            texts = self._classes.cast(pa.string()).to_pylist()
            target = ClassTarget((label.name,), cells.in_natural_order(texts))
        survey, _ = self._labelled(survey)
        shares = {_BY: _shares(survey[_BY])} if by else {}
        if len(target.classes) > 2:  # Two classes get strata of their own anyway.
            shares[label.name] = _shares(survey[label.name])
        strata = LossStrata.plan(target, size, shares)
        self._strata = dataclasses.replace(strata, groups=strata.groups[:_MAX_RARE_GROUPS])
        statistics = self._statistics = target.fit(target.labels(survey[:_STATISTICS_ROWS]))
        fit_features(features, survey[:_STATISTICS_ROWS], statistics)
        trees = int(np.clip(_TREES_TIMES_ROWS // total_rows, _MIN_TREES, MAX_TREES))
        fit = functools.partial(Pilot, features, target, statistics, seed=seed, max_trees=trees)
        self._relative_loss = CrossFittedPilot(fit, survey, seed).relative_loss

    def _labelled(self, rows: pa.Table) -> tuple[pa.Table, NDArray[np.bool_]]:
        """Returns the rows with a known label, with classes as text; and which rows those are."""
        if self._classes is not None:
            indices = pc.index_in(rows[self._label], self._classes)
            classes = self._classes.cast(pa.string()).take(indices)
            rows = rows.drop_columns(self._label).append_column(self._label, classes)
            is_known = np.asarray(classes.is_valid())
        else:
            is_known = np.abs(as_floats(rows[self._label])) < 1e30
        if self._by:
            rows = rows.append_column(_BY, pa.array(self._by.assign(rows)).cast(pa.string()))
        return rows if is_known.all() else rows.filter(is_known), is_known

    def assign(self, rows: Rows) -> NDArray[np.int32]:
        labelled, is_known = self._labelled(pa.table(rows))
        strata = np.full(rows.num_rows, OTHER, np.int32)
        strata[is_known] = self._strata.assign(labelled, self._statistics, self._relative_loss)
        return strata

    def describe(self, stratum: int) -> StratumPlan:
        if stratum == OTHER:
            return StratumPlan(f"{self._label} missing or rare", max(self._strata.group_floor, 2))
        plan, rare = self._strata.describe(stratum), self._strata.rare_group(stratum)
        name = plan.name
        if self._by and rare and rare[0] == _BY:
            name = self._by.describe(int(rare[1])).name
        elif name in self._strata.target.classes:
            name = f"{self._label} = {name}"
        return plan._replace(name=f"{name}, relative loss {plan.relative_loss:.2g}")
