"""Compares the rows that an export is given with its training rows."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.data.files.discovery import find_files
from estrata.errors import JobError, suggest
from estrata.evaluation import drift
from estrata.evaluation.profile import EXPORTED, read_profile
from estrata.prediction.input_files import SchemaFiles
from trainer.data.exports import export_schema
from trainer.data.schema import Schema

_COMPARED_ROWS = 200_000


class DriftMonitor:
    """Keeps a random sample of the rows, so that its time and memory are bounded."""

    def __init__(
        self, export_dir: str, schema: Schema, max_rows: int, ignored: Collection[str] = ()
    ) -> None:
        assets = os.path.join(export_dir, "assets")
        outlines = read_profile(os.path.join(export_dir, EXPORTED), assets) or {}
        self.outlines = {name: each for name, each in outlines.items() if name not in ignored}
        self._schema = schema
        # Keep proportionally fewer rows if they have over 100 cells each.
        max_rows = max_rows * 100 // max(schema.cells_per_row, 100)
        self.sample = drift.RandomRows(max(max_rows, drift.MIN_ROWS))

    def add(self, rows: pa.RecordBatch) -> None:
        if self.outlines:
            self.sample.add(rows)

    def changes(self, distributions: bool = True) -> list[drift.ColumnDrift]:
        """Returns at most one change per column, largest first. `distributions` is slower."""
        if not self.sample.kept_rows:
            return []
        rows = pa.Table.from_batches(self.sample.batches)
        weights, outlines = np.ones(rows.num_rows), self.outlines
        if not distributions:
            outlines = {name: outline.without_bins() for name, outline in outlines.items()}
        observed = drift.observe(self._schema.columns, outlines, rows, weights)
        units = drift.key_units(self._schema.key, rows)
        return drift.one_per_column(drift.detect(observed, weights, units))


def monitor_files(
    export_dir: str, data: Sequence[str], options: Mapping[str, Any], ignored: Sequence[str] = ()
) -> DriftMonitor:
    """Reads files as `predict` does, to compare them with the export's training rows."""
    if not storage.exists(os.path.join(export_dir, EXPORTED)):
        raise JobError(
            f"{export_dir} holds no profile of its training rows, so there is nothing to compare "
            "with. Name the training files with --reference."
        )
    schema = export_schema(export_dir)
    names = [column.name for column in schema.features]
    for name in ignored:
        if name not in names:
            raise JobError(f"The model has no feature {name!r}. {suggest(name, names, 'features')}")
    monitor = DriftMonitor(export_dir, schema, _COMPARED_ROWS, ignored)
    if not monitor.outlines:
        raise JobError(f"{export_dir} has no column left to compare. Arrays are not compared.")
    for batch in SchemaFiles(schema, options).read(find_files(data)):
        monitor.add(batch.rows)
    return monitor
