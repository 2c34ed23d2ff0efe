"""Strata by loss for `estrata sample --label`, which has no training rows to fit a pilot on.

The pilots learn from a survey: a random part of the evaluation rows themselves.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import cells
from estrata.columns.arrow import count_values
from estrata.columns.column import Column
from estrata.columns.features import fit_features
from estrata.columns.labels import numbers_are_classes
from estrata.columns.limits import MAX_CLASSES
from estrata.columns.statistics import as_floats
from estrata.sampling.column_strata import OTHER, ColumnStrata
from estrata.sampling.loss_strata import LossStrata
from estrata.sampling.pilot import MOST_TREES, CrossFittedPilot
from estrata.sampling.targets import ClassTarget, NumericTarget, Target
from estrata.types import Rows

_MOST_RARE_GROUPS = 12
_STATISTICS_ROWS = 20_000
# Every row goes through every tree, so a large set gets fewer.
_TREES_TIMES_ROWS = 300_000_000
_FEWEST_TREES = 40
_BY = "__cell__"  # A column with each row's stratum under `--by`.


def _shares(values: pa.ChunkedArray) -> dict[str, float]:
    counted = pc.value_counts(values).to_pylist()
    return {each["values"]: each["counts"] / len(values) for each in counted}


def _classes(label: Column, survey: pa.Table) -> pa.Array | None:
    """Returns the commonest values of a class label, or None if the label is a quantity."""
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
            spellings = self._classes.cast(pa.string()).to_pylist()
            target = ClassTarget((label.name,), cells.in_natural_order(spellings))
        survey, _ = self._labelled(survey)
        shares = {_BY: _shares(survey[_BY])} if by else {}
        if len(target.classes) > 2:  # Two classes get strata of their own anyway.
            shares[label.name] = _shares(survey[label.name])
        strata = LossStrata.plan(target, size, shares)
        self._strata = dataclasses.replace(strata, groups=strata.groups[:_MOST_RARE_GROUPS])
        self._statistics = target.fit(target.labels(survey[:_STATISTICS_ROWS]))
        fit_features(features, survey[:_STATISTICS_ROWS], self._statistics)
        trees = int(np.clip(_TREES_TIMES_ROWS // total_rows, _FEWEST_TREES, MOST_TREES))
        self._pilot = CrossFittedPilot(features, target, self._statistics, survey, seed, trees)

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
        strata[is_known] = self._strata.assign(
            labelled, self._statistics, self._pilot.relative_loss
        )
        return strata

    def spread(self, stratum: int) -> float:
        return 1.0 if stratum == OTHER else self._strata.spread(stratum)

    def floor(self, stratum: int) -> int:
        return max(self._strata.group_floor, 2) if stratum == OTHER else self._strata.floor(stratum)

    def relative_loss(self, stratum: int) -> float | None:
        return None if stratum == OTHER else self._strata.relative_loss(stratum)

    def name(self, stratum: int) -> str:
        if stratum == OTHER:
            return f"{self._label} missing or rare"
        name, rare = self._strata.name(stratum), self._strata.rare_group(stratum)
        if self._by and rare and rare[0] == _BY:
            name = self._by.name(int(rare[1]))
        elif name in self._strata.target.classes:
            name = f"{self._label} = {name}"
        return f"{name}, relative loss {self.relative_loss(stratum):.2g}"
