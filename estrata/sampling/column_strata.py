"""Strata by the values of some columns, for `estrata sample --by`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns.column import NUMBERS, Column
from estrata.columns.statistics import as_floats
from estrata.sampling.randomness import priorities
from estrata.sampling.strata import GROUP_FLOOR
from estrata.types import Rows

OTHER = -1  # The stratum of the rows that fit no other.
# Each stratum takes two files, and an evaluation opens them all.
_MOST_STRATA = 48
_FEW_NUMBERS = 20
_QUANTILES = 10


class _Levels:
    """Numbers a column's values, or its quantiles if it has many. Level 0 is for any other."""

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
        most = min(_MOST_STRATA, size // 4)
        quantiles = int(np.clip(most ** (1 / max(len(columns), 1)), 2, _QUANTILES))
        self._levels = [_Levels(column, survey, quantiles) for column in columns]
        keys, firsts, counts = np.unique(self._keys(survey), return_index=True, return_counts=True)
        levels = [each.assign(survey) for each in self._levels]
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
            keys = priorities(keys + levels.assign(rows).astype(np.uint64), 0)
        return keys

    def assign(self, rows: Rows) -> NDArray[np.int32]:
        return np.asarray(pc.index_in(self._keys(rows), self._kept).fill_null(OTHER))

    def spread(self, stratum: int) -> float:
        return 1.0

    def floor(self, stratum: int) -> int:
        return self._floor

    def relative_loss(self, stratum: int) -> None:
        return None

    def name(self, stratum: int) -> str:
        return "other rows" if stratum == OTHER else self._names[stratum]
