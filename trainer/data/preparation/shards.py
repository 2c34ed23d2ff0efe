"""Shuffles the training rows into shards.

Each part is written to a spill file, sorted by shard. Each shard then collects its rows from every
spill file. Rows move through files because local runners keep a GroupByKey in memory.
"""

import dataclasses
import functools
import os
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.data.files.remote import for_each_file
from trainer.data.preparation.fitting import Fitter
from trainer.data.schema import Schema
from trainer.data.stored import EncodedRows, encode, record_type, row_bytes

_SHARD_BYTES = 32 << 20
_POSITION = "__position__"
_POSITION_FIELD = [(_POSITION, "<i8")]

# The rows of one spill file that belong to one shard: the part's index, the first row, the count.
Span = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class ShardWriter:
    """Shards are numbered from -1, which holds the validation rows."""

    fitter: Fitter

    @functools.cached_property
    def schema(self) -> Schema:
        """The job's schema, with the id columns that fitting found."""
        return self.fitter.schema.with_ids(self.fitter.fitted.statistics.large)

    @functools.cached_property
    def shard_rows(self) -> int:
        return max(1, _SHARD_BYTES // row_bytes(self.schema))

    def _spill_path(self, index: int) -> str:
        return os.path.join(self.fitter.scratch, "spill", f"{index:06d}.bin")

    def _shard_starts(self) -> NDArray[np.int64]:
        """The position at which each shard begins, followed by the end of the last one."""
        rows = self.fitter.assignment
        starts = np.arange(rows.held_out + rows.validation, rows.total, self.shard_rows)
        return np.array([rows.held_out, *starts, rows.total])

    def spill(
        self, index: int, rows: pa.RecordBatch, positions: NDArray[np.int64]
    ) -> dict[int, Span]:
        """Writes one part's spill file, and returns each shard's span in it."""
        starts, folds = self._shard_starts(), self.fitter.assignment.folds
        # Held-out rows get the key 0, and shard n the key n + 2. Small integers sort quickly.
        keys = np.maximum((positions - starts[1]) // self.shard_rows + 2, 1)
        keys = (keys * (positions >= starts[0])).astype(np.min_scalar_type(len(starts)))
        order = np.argsort(keys, kind="stable")
        offsets = np.searchsorted(keys[order], np.arange(1, len(starts) + 1, dtype=keys.dtype))
        spill = encode(self.schema, self.fitter.fitted.statistics, rows, _POSITION_FIELD)
        spill.records[_POSITION] = positions
        if folds:
            spill.records["fold"][:, 0] = folds.assign(self.fitter.parts[index].locate(rows))
        spill.take(order[offsets[0] :]).write(self._spill_path(index))
        spans = zip((offsets[:-1] - offsets[0]).tolist(), np.diff(offsets).tolist(), strict=True)
        return {shard: (index, *span) for shard, span in enumerate(spans, -1)}

    def write(self, shard: int, spans: Iterable[Span]) -> int:
        """Writes one shard, and returns its number of rows."""
        spill_type = record_type(self.schema, _POSITION_FIELD)
        shard_type = record_type(self.schema)
        ranges = {self._spill_path(index): (first, n) for index, first, n in sorted(spans) if n}
        pieces = for_each_file(
            lambda path: EncodedRows.read(path, spill_type, *ranges[path]), [*ranges]
        )
        pieces = pieces or [EncodedRows(np.zeros(0, spill_type))]
        first_position = self._shard_starts()[shard + 1]
        indices = [piece.records[_POSITION] - first_position for piece in pieces]
        rows = EncodedRows.scatter(
            [piece.drop_extra_fields(shard_type) for piece in pieces], indices
        )
        rows.write(self.fitter.prepared.shard(shard))
        return len(rows.records)
