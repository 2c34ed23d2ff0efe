"""Applies a split to rows: gives each its subset, and its unit of correlated rows."""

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
from trainer.data.manifest import SplitRule
from trainer.data.schema import Schema
from trainer.data.splitting import row_hashes
from trainer.data.splitting.row_hashes import Hashes

EVALUATION, VALIDATION, TRAINING = range(3)
_PERIODS = 40
_MIN_PERIODS = 10


class LocatedRows(NamedTuple):
    """Rows, each with a number for its location in its file. Other files do not affect it."""

    rows: Rows
    locations: Hashes

    def filter(self, mask: NDArray[np.bool_]) -> "LocatedRows":
        return LocatedRows(self.rows.filter(mask), self.locations[mask])


def uniform_hashes(units: Hashes, seed: int) -> Floats:
    """Hashes each unit to a number that is uniform from 0 to 1. The lowest are held out."""
    return (priorities(units, seed) >> np.uint64(11)) / 2.0**53


def has_value(values: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
    if is_text(values.type):
        return np.asarray(pc.not_equal(values, "").fill_null(False))
    return ~np.asarray(values.is_null(nan_is_null=True))


@dataclasses.dataclass(frozen=True)
class Splitter:
    """Ranks rows by time or hash. The lowest are evaluation rows, and the next validation rows."""

    schema: Schema
    split: SplitRule
    # The highest rank of a validation row, and a threshold. A row with exactly that rank is a
    # validation row if its own hash is at most the threshold.
    last_validation: tuple[float, float] = (-np.inf, -1.0)
    validates_by_row: bool = False  # The threshold alone decides, since the groups are too large.
    periods: tuple[float, ...] = ()  # The times at which each unit of evaluation rows ends.

    def _times(self, rows: Rows) -> Floats:
        return as_floats(rows.column(self.split.time))

    def _identities(self, located: LocatedRows) -> Hashes:
        """A hash that copies of a row share, and that rows equal by chance do not."""
        found = row_hashes.hash_rows(self.schema, located.rows)
        if self.split.repeats_are_natural:
            return row_hashes.combine(found, located.locations)
        if self.split.common_rows:
            is_common = np.isin(found, np.array(self.split.common_rows, np.uint64))
            found[is_common] = row_hashes.combine(found[is_common], located.locations[is_common])
        return found

    def row_uniforms(self, located: LocatedRows) -> Floats:
        return uniform_hashes(self._identities(located), self.split.seed + (1 << 31))

    def units(self, located: LocatedRows) -> Hashes:
        """Each row's period, or else its group. A row that has neither is its own unit."""
        if self.periods:
            times = self._times(located.rows)
            units = np.searchsorted(self.periods, times, side="right").astype(np.uint64)
            is_alone = np.isnan(times)
        elif self.split.group:
            units = row_hashes.hash_columns(located.rows, [self.split.group])
            is_alone = ~has_value(located.rows.column(self.split.group))
        else:
            return self._identities(located)
        if is_alone.any():
            units[is_alone] = self._identities(located.filter(is_alone))
        return units

    def ranks(self, located: LocatedRows) -> Floats:
        if not self.split.time:
            return uniform_hashes(self.units(located), self.split.seed)
        # A row with no time cannot be shown to be later than any other, so it is trained on.
        times = self._times(located.rows)
        return np.where(np.isfinite(times), -times, np.inf)

    def is_held_out(self, ranks: Floats) -> NDArray[np.bool_]:
        if self.split.cut is None:
            return np.zeros(len(ranks), bool)
        return ranks <= (-self.split.cut if self.split.time else self.split.cut)

    def subsets(self, located: LocatedRows) -> NDArray[np.int8]:
        ranks, (last_rank, threshold) = self.ranks(located), self.last_validation
        is_validation = (ranks < last_rank) & (not self.validates_by_row)
        if (is_tied := (ranks == last_rank) | self.validates_by_row).any():
            is_validation[is_tied] = self.row_uniforms(located.filter(is_tied)) <= threshold
        subsets = np.where(is_validation, VALIDATION, TRAINING).astype(np.int8)
        subsets[self.is_held_out(ranks)] = EVALUATION
        return subsets

    def with_validation(self, training: LocatedRows, wanted: int) -> "Splitter":
        """Returns a splitter that makes about `wanted` of these training rows validation rows."""
        ranks, row_uniforms = self.ranks(training), self.row_uniforms(training)
        order = np.lexsort((row_uniforms, ranks))
        rank, threshold = ranks[order[wanted - 1]], row_uniforms[order[wanted - 1]]
        if not self.split.time:  # A time's ties are broken, to train on as many as possible.
            if (ranks <= rank).sum() <= min(3 * wanted, len(ranks) / 2):
                return dataclasses.replace(self, last_validation=(float(rank), 1.0))
            threshold = np.sort(row_uniforms)[wanted - 1]
        last = (float(rank), float(threshold))
        splitter = dataclasses.replace(
            self, last_validation=last, validates_by_row=not self.split.time
        )
        # If copies of one row are most of the table, take no validation rows.
        return splitter if (splitter.subsets(training) == TRAINING).mean() >= 0.5 else self

    def with_periods(self, evaluation: Rows) -> "Splitter":
        """Makes each period of time one unit, since nearby rows have correlated errors."""
        if not self.split.time:
            return self
        times = np.sort(self._times(evaluation))
        if not len(times := times[np.isfinite(times)]):
            return self
        starts = np.unique(times[np.arange(_PERIODS) * len(times) // _PERIODS])
        if len(starts) < _MIN_PERIODS:
            return self
        return dataclasses.replace(self, periods=tuple(starts[1:].tolist()))
