"""Compares the rows that an export is given with its training rows."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.columns.arrow import decode_values
from estrata.data.files.discovery import find_files
from estrata.errors import JobError, suggest
from estrata.evaluation import drift
from estrata.evaluation.profile import EXPORTED, read_profile
from estrata.prediction.input_files import SchemaFiles
from trainer.data.exports import export_schema
from trainer.data.schema import Schema

_MIN_ROWS, _COMPARED_ROWS = 500, 200_000


class DriftMonitor:
    """Keeps a random sample of the rows, so that its time and memory are bounded."""

    def __init__(
        self, export_dir: str, schema: Schema, max_rows: int, ignored: Collection[str] = ()
    ) -> None:
        assets = os.path.join(export_dir, "assets")
        outlines = read_profile(os.path.join(export_dir, EXPORTED), assets) or {}
        self.outlines = {name: each for name, each in outlines.items() if name not in ignored}
        self.rows = 0
        self._schema, self._random = schema, np.random.default_rng(0)
        # Keep proportionally fewer rows if they have over 100 cells each.
        self._max_rows = max(max_rows * 100 // max(schema.cells_per_row, 100), _MIN_ROWS)
        self._kept: list[pa.RecordBatch] = []
        self._rate = 1.0

    @property
    def kept_rows(self) -> int:
        return sum(batch.num_rows for batch in self._kept)

    def _subsample(self, rows: pa.RecordBatch, rate: float) -> list[pa.RecordBatch]:
        if rate == 1:
            return [rows]
        count = self._random.binomial(rows.num_rows, rate)
        return [rows.take(self._random.choice(rows.num_rows, count, False))] if count else []

    def add(self, rows: pa.RecordBatch) -> None:
        self.rows += rows.num_rows
        if not self.outlines:
            return
        for sample in self._subsample(rows, self._rate):
            columns = list(map(decode_values, sample.columns))
            self._kept.append(pa.record_batch(columns, sample.schema.names))
        while self.kept_rows > self._max_rows:
            self._rate /= 2
            self._kept = self._subsample(pa.concat_batches(self._kept), 0.5)

    def _units(self, rows: pa.Table) -> Any:
        """Returns a group id per row, or None. Rows that share a key are not independent."""
        if not (key := self._schema.key) or key.name not in rows.schema.names:
            return None
        keys = rows[key.name].combine_chunks()
        return np.where(keys.is_null(), -1 - np.arange(len(keys)), key.levels(keys))

    def changes(self, distributions: bool = True) -> list[drift.ColumnDrift]:
        """Returns at most one change per column, largest first. `distributions` is slower."""
        if not self._kept:
            return []
        rows = pa.table(pa.concat_batches(self._kept))
        weights, outlines = np.ones(rows.num_rows), self.outlines
        if not distributions:
            outlines = {name: outline.without_bins() for name, outline in outlines.items()}
        observed = drift.observe(self._schema.columns, outlines, rows, weights)
        return drift.one_per_column(drift.detect(observed, weights, self._units(rows)))


def monitor_files(
    export_dir: str, data: Sequence[str], options: Mapping[str, Any], ignored: Sequence[str] = ()
) -> DriftMonitor:
    """Reads files as `predict` does, to compare them with the export's training rows."""
    schema = export_schema(export_dir)
    names = [column.name for column in schema.features]
    for name in ignored:
        if name not in names:
            raise JobError(f"The model has no feature {name!r}. {suggest(name, names, 'features')}")
    monitor = DriftMonitor(export_dir, schema, _COMPARED_ROWS, ignored)
    if not monitor.outlines and storage.exists(os.path.join(export_dir, EXPORTED)):
        raise JobError(f"{export_dir} has no column left to compare. Arrays are not compared.")
    if not monitor.outlines:
        raise JobError(
            f"{export_dir} holds no profile of its training rows, so there is nothing to compare "
            "with. Exports of estrata 0.1.0 and of a search's partitions have none. Train the "
            "model again with `estrata run`."
        )
    for batch in SchemaFiles(schema, options).read(find_files(data)):
        monitor.add(batch.rows)
    return monitor
