"""The strata of `estrata sample`: by the values of columns, or by a pilot's loss.

They are fixed from a survey of the rows, before the draw and with other random numbers. So however
well or badly they are chosen, each stratum's drawn rows are a simple random sample of it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import cells
from estrata.columns.column import NUMBERS
from estrata.columns.features import fit_features
from estrata.columns.kinds import Column
from estrata.columns.labels import numbers_are_classes
from estrata.columns.limits import MAX_CLASSES
from estrata.columns.statistics import as_floats
from estrata.data.reserved import ROW_ID
from estrata.sampling.pilot import MOST_TREES, Pilot
from estrata.sampling.randomness import priorities
from estrata.sampling.strata import GROUP_FLOOR, Design
from estrata.sampling.targets import ClassTarget, NumericTarget, Target
from estrata.types import Rows

# Each stratum takes two files, and an evaluation opens them all.
_MOST_STRATA = 48
_MOST_RARE_GROUPS = 12
_FEW_NUMBERS = 20
_QUANTILES = 10
_STATISTICS_ROWS = 20_000
# Every row goes through every tree, so a large set gets fewer.
_TREES_TIMES_ROWS = 300_000_000
_FEWEST_TREES = 40
_CELL = "__cell__"
_OTHER = -1


class Scheme(Protocol):
    def assign(self, rows: Rows) -> NDArray[np.integer]: ...
    def spread(self, stratum: int) -> float: ...
    def floor(self, stratum: int) -> int: ...
    def describe(self, stratum: int) -> str: ...


class _Levels:
    """A column's values, or its quantiles if it has many numbers. Level 0 is for any other."""

    def __init__(self, column: Column, survey: Rows, quantiles: int) -> None:
        self._name, self._cuts = column.name, None
        known = survey.column(column.name).drop_null()
        self._values = pc.unique(known).sort()
        self.names = [f"{self._name} = {v}" for v in self._values.cast(pa.string()).to_pylist()]
        if column.form == NUMBERS and len(self._values) > _FEW_NUMBERS:
            ends = known.sort().take(np.arange(1, quantiles) * len(known) // quantiles)
            self._cuts = pc.unique(ends)
            shown = self._cuts.cast(pa.string()).to_pylist()
            self.names = [f"{self._name} up to {cut}" for cut in shown]
            self.names.append(f"{self._name} above {shown[-1]}")
        self.names.insert(0, f"{self._name} missing or rare")

    def of(self, rows: Rows) -> NDArray[np.int64]:
        values = rows.column(self._name)
        if self._cuts is None:
            return np.asarray(pc.index_in(values, self._values).fill_null(-1)) + 1
        levels = np.searchsorted(as_floats(self._cuts), as_floats(values)) + 1
        return np.where(np.asarray(values.is_null()), 0, levels)


class ByColumns:
    """A stratum for each of the commonest combinations of levels, and one for the rest."""

    def __init__(self, columns: Sequence[Column], survey: Rows, size: int) -> None:
        most = min(_MOST_STRATA, size // 4)
        quantiles = int(np.clip(most ** (1 / max(len(columns), 1)), 2, _QUANTILES))
        self._levels = [_Levels(column, survey, quantiles) for column in columns]
        keys, firsts, counts = np.unique(self._keys(survey), return_index=True, return_counts=True)
        levels = [each.of(survey) for each in self._levels]
        kept = sorted(
            np.argsort(-counts, kind="stable")[: most - 1],
            key=lambda cell: [each[firsts[cell]] for each in levels],
        )
        self._kept = pa.array(keys[kept])
        self._names = []
        for row in firsts[kept]:
            names = [each.names[at[row]] for each, at in zip(self._levels, levels, strict=True)]
            self._names.append(", ".join(names) or "all rows")
        self._floor = max(min(GROUP_FLOOR, size // 2 // (len(kept) + 1)), 2)

    def _keys(self, rows: Rows) -> NDArray[np.uint64]:
        keys = np.zeros(rows.num_rows, np.uint64)
        for levels in self._levels:
            keys = priorities(keys + levels.of(rows).astype(np.uint64), 0)
        return keys

    def assign(self, rows: Rows) -> NDArray[np.int32]:
        return np.asarray(pc.index_in(self._keys(rows), self._kept).fill_null(_OTHER))

    def spread(self, stratum: int) -> float:
        return 1.0

    def floor(self, stratum: int) -> int:
        return self._floor

    def describe(self, stratum: int) -> str:
        return "other rows" if stratum == _OTHER else self._names[stratum]


def _shares(values: Any) -> dict[str, float]:
    counted = pc.value_counts(values).to_pylist()
    return {each["values"]: each["counts"] / len(values) for each in counted}


class ByLoss:
    """The strata of a job's sample, with pilots that learn from the evaluation rows themselves.

    Each half of the rows is scored by a pilot of the other half, since a pilot finds the rows that
    it has learnt too easy.
    """

    def __init__(
        self,
        label: Column,
        features: Sequence[Column],
        by: ByColumns | None,
        survey: pa.Table,
        rows: int,
        size: int,
        seed: int,
    ) -> None:
        self._label, self._by, self._seed = label, by, seed
        self._classes: pa.Array | None = None
        self._target = self._target_for(survey)
        survey, _ = self._labelled(survey)
        shares = {_CELL: _shares(survey[_CELL])} if by else {}
        if len(self._target.classes) > 2:  # Two classes are kept apart anyway.
            shares[label.name] = _shares(survey[label.name])
        design = Design.plan(self._target, size, shares)
        self._design = dataclasses.replace(design, groups=design.groups[:_MOST_RARE_GROUPS])
        self._statistics = self._target.fit(self._target.labels(survey[:_STATISTICS_ROWS]))
        fit_features(features, survey[:_STATISTICS_ROWS], self._statistics)
        trees = int(np.clip(_TREES_TIMES_ROWS // rows, _FEWEST_TREES, MOST_TREES))
        halves = [survey.filter(self._halves(survey) != half) for half in (0, 1)]
        self._pilots = [
            Pilot(
                features, self._target, self._statistics, half if len(half) else survey, seed, trees
            )
            for half in halves
        ]

    def _target_for(self, survey: pa.Table) -> Target:
        label, values = self._label, survey[self._label.name].drop_null()
        counted = pa.Table.from_struct_array(pc.value_counts(values))
        counted = counted.sort_by([("counts", "descending"), ("values", "ascending")])
        commonest = counted["values"][:MAX_CLASSES].combine_chunks()
        spellings = commonest.cast(pa.string()).to_pylist()
        if label.is_amount and not numbers_are_classes(spellings):
            return NumericTarget((label.name,))
        self._classes, self._spellings = commonest, pa.array(spellings)
        return ClassTarget((label.name,), cells.in_natural_order(spellings))

    def _labelled(self, rows: pa.Table) -> tuple[pa.Table, NDArray[np.bool_]]:
        """The rows whose label the pilots know, as `Design` takes them."""
        name = self._label.name
        if self._classes is not None:
            classes = self._spellings.take(pc.index_in(rows[name], self._classes))
            rows = rows.drop_columns(name).append_column(name, classes)
            is_known = np.asarray(classes.is_valid())
        else:
            is_known = np.abs(as_floats(rows[name])) < 1e30
        if self._by:
            rows = rows.append_column(_CELL, pa.array(self._by.assign(rows)).cast(pa.string()))
        return rows if is_known.all() else rows.filter(is_known), is_known

    def _halves(self, rows: Rows) -> NDArray[np.uint64]:
        return priorities(np.asarray(rows.column(ROW_ID)), self._seed) & np.uint64(1)

    def assign(self, rows: Rows) -> NDArray[np.int32]:
        labelled, is_known = self._labelled(pa.table(rows))
        strata, halves = np.full(rows.num_rows, _OTHER, np.int32), self._halves(labelled)
        for half, pilot in enumerate(self._pilots):
            if (own := labelled.filter(halves == half)).num_rows:
                places = np.flatnonzero(is_known)[halves == half]
                strata[places] = self._design.assign(own, self._statistics, pilot.relative_loss)
        return strata

    def spread(self, stratum: int) -> float:
        return 1.0 if stratum == _OTHER else self._design.spread(stratum)

    def floor(self, stratum: int) -> int:
        return (
            max(self._design.group_floor, 2) if stratum == _OTHER else self._design.floor(stratum)
        )

    def describe(self, stratum: int) -> str:
        if stratum == _OTHER:
            return f"{self._label.name} missing or rare"
        group = self._design.describe(stratum)
        if self._by and group.startswith(_CELL):
            group = self._by.describe(int(group.rpartition(" ")[2]))
        elif group in self._target.classes:
            group = f"{self._label.name} = {group}"
        return f"{group}, relative loss {self._design.relative_loss(stratum):.2g}"
