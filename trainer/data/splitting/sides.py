"""A split applied to rows: each one's side, and the unit that it is not independent of."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns.arrow import is_text
from estrata.columns.statistics import as_floats
from estrata.sampling.randomness import priorities
from estrata.types import Floats, Rows
from trainer.data.manifest import Split
from trainer.data.schema import Schema
from trainer.data.splitting import row_hashes
from trainer.data.splitting.row_hashes import Hashes

EVALUATION, VALIDATION, GRADIENT = range(3)
_PERIODS = 40
_FEWEST_PERIODS = 10


class Placed(NamedTuple):
    """Rows, with a number for each one's place in its file that no other file or row changes."""

    rows: Rows
    places: Hashes

    def filter(self, chosen: NDArray[np.bool_]) -> "Placed":
        return Placed(self.rows.filter(chosen), self.places[chosen])


def lots(units: Hashes, seed: int) -> Floats:
    """Uniform from 0 to 1. The lowest are held out."""
    return (priorities(units, seed) >> np.uint64(11)) / 2.0**53


def has_value(values: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
    if is_text(values.type):
        return np.asarray(pc.not_equal(values, "").fill_null(False))
    return ~np.asarray(values.is_null(nan_is_null=True))


@dataclasses.dataclass(frozen=True)
class Sides:
    """Each row has a rank. The lowest are evaluation rows, and the next are validation rows.

    Attributes:
        last_validation: The highest rank of a validation row, and the lot up to which rows of just
            that rank are taken.
        validates_by_row: Groups are too large for that, so the lot alone decides.
        periods: The times at which one unit of evaluation rows ends and the next begins.
    """

    schema: Schema
    split: Split
    last_validation: tuple[float, float] = (-np.inf, -1.0)
    validates_by_row: bool = False
    periods: tuple[float, ...] = ()

    def _times(self, rows: Rows) -> Floats:
        return as_floats(rows.column(self.split.time))

    def _identities(self, placed: Placed) -> Hashes:
        found = row_hashes.content(self.schema, placed.rows)
        if self.split.repeats_are_natural:
            return row_hashes.combined(found, placed.places)
        if self.split.common_rows:
            is_common = np.isin(found, np.array(self.split.common_rows, np.uint64))
            found[is_common] = row_hashes.combined(found[is_common], placed.places[is_common])
        return found

    def row_lots(self, placed: Placed) -> Floats:
        return lots(self._identities(placed), self.split.seed + (1 << 31))

    def _grouped(self, placed: Placed, column: str) -> Hashes:
        """A row that names no group stands alone."""
        units = row_hashes.of_columns(placed.rows, [column])
        if (is_alone := ~has_value(placed.rows.column(column))).any():
            units[is_alone] = self._identities(placed.filter(is_alone))
        return units

    def units(self, placed: Placed) -> Hashes:
        if self.periods:
            times = self._times(placed.rows)
            units = np.searchsorted(self.periods, times, side="right").astype(np.uint64)
            if (is_undated := np.isnan(times)).any():
                units[is_undated] = self._identities(placed.filter(is_undated))
            return units
        if self.split.group:
            return self._grouped(placed, self.split.group)
        return self._identities(placed)

    def ranks(self, placed: Placed) -> Floats:
        if not self.split.time:
            return lots(self.units(placed), self.split.seed)
        # A row with no time cannot be shown to be later than any other, so it is trained on.
        times = self._times(placed.rows)
        return np.where(np.isfinite(times), -times, np.inf)

    def is_held_out(self, ranks: Floats) -> NDArray[np.bool_]:
        if self.split.cut is None:
            return np.zeros(len(ranks), bool)
        return ranks <= (-self.split.cut if self.split.time else self.split.cut)

    def of(self, placed: Placed) -> NDArray[np.int8]:
        ranks, (last_rank, last_lot) = self.ranks(placed), self.last_validation
        is_validation = (ranks < last_rank) & (not self.validates_by_row)
        if (is_tied := (ranks == last_rank) | self.validates_by_row).any():
            is_validation[is_tied] = self.row_lots(placed.filter(is_tied)) <= last_lot
        sides = np.where(is_validation, VALIDATION, GRADIENT).astype(np.int8)
        sides[self.is_held_out(ranks)] = EVALUATION
        return sides

    def with_validation(self, training: Placed, wanted: int) -> "Sides":
        """With about `wanted` of these training rows as validation rows."""
        ranks, row_lots = self.ranks(training), self.row_lots(training)
        order = np.lexsort((row_lots, ranks))
        rank, lot = ranks[order[wanted - 1]], row_lots[order[wanted - 1]]
        if not self.split.time:  # Its last day is parted, since the latest rows are the dearest.
            if (ranks <= rank).sum() <= min(3 * wanted, len(ranks) / 2):
                return dataclasses.replace(self, last_validation=(float(rank), 1.0))
            lot = np.sort(row_lots)[wanted - 1]
        last = (float(rank), float(lot))
        sides = dataclasses.replace(
            self, last_validation=last, validates_by_row=not self.split.time
        )
        # Copies of one row can be most of a table.
        return sides if (sides.of(training) == GRADIENT).mean() >= 0.5 else self

    def with_periods(self, evaluation: Rows) -> "Sides":
        """Rows that are close in time err together, so each period of them is one unit."""
        if not self.split.time:
            return self
        times = np.sort(self._times(evaluation))
        if not len(times := times[np.isfinite(times)]):
            return self
        starts = np.unique(times[np.arange(_PERIODS) * len(times) // _PERIODS])
        if len(starts) < _FEWEST_PERIODS:
            return self
        return dataclasses.replace(self, periods=tuple(starts[1:].tolist()))
