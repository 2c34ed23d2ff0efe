"""Labelled files that a job has not seen, read as its own were, to measure exports on."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.columns.arrow import match_names
from estrata.columns.kinds import Column
from estrata.data.files import reader
from estrata.data.files.discovery import find_files
from estrata.data.reserved import ROW_ID, STRATUM, WEIGHT
from estrata.errors import DataError
from estrata.evaluation.full import evaluate_parts
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.sampling.randomness import shuffled_positions
from trainer.data.manifest import Manifest
from trainer.data.parts import Part
from trainer.data.pipelines import Ingested, ingest
from trainer.data.schema import Schema
from trainer.data.splitting.splitter import Splitter

# What is held in memory: to pair two exports' predictions, and to cut time into periods.
_COMPARED_ROWS, _TIMED_ROWS, _HELD_CELLS = 1_000_000, 100_000, 30_000_000


@dataclasses.dataclass(frozen=True)
class Reading:
    """What to use in place of the job's own `ReadOptions`, and to add to its `data.label_map`."""

    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    label_map: Mapping[str, str] = dataclasses.field(default_factory=dict)
    beam_arguments: Sequence[str] = ()


def _open(schema: Schema, options: Mapping[str, Any], path: str) -> reader.Table:
    maps = {label.name: schema.label_map for label in schema.labels}
    return reader.Table(reader.open_for(schema, path, options), schema.columns, maps)


def _with_units(splitter: Splitter | None, part: Part) -> pa.RecordBatch:
    return part.with_units(part.read(), splitter)


class NewRows:
    def __init__(
        self,
        manifest: Manifest,
        slices: Sequence[str],
        paths: Sequence[str],
        reading: Reading,
        scratch: str,
        more_columns: Sequence[Column] = (),
    ) -> None:
        self._manifest, self._slices, self._scratch = manifest, slices, scratch
        self._reading, self.files = reading, find_files(paths)
        self._schema = self._schema_for(more_columns)
        self._found = self._ingest()
        self._read = functools.partial(_with_units, self._splitter())

    def _schema_for(self, more_columns: Sequence[Column]) -> Schema:
        schema = self._manifest.table
        known = {column.name for column in schema.columns}
        extras = (*schema.extras, *(c for c in more_columns if c.name not in known))
        label_map = schema.label_map | dict(self._reading.label_map)
        changes: dict[str, Any] = {"extras": extras, "label_map": label_map}
        first = reader.open_for(schema, self.files[0], self._reading.options)
        split, key = self._manifest.split, schema.key.name if schema.key else None
        is_needed = key in (*self._slices, *((split.group, split.time) if split else ()))
        if key and not is_needed and not match_names([key], first.names):
            changes["key"] = None
        return schema.model_copy(update=changes)

    def _ingest(self) -> Ingested:
        found = ingest(
            self._schema,
            self.files,
            self._slices,
            os.path.join(self._scratch, "rows"),
            self._reading.beam_arguments,
            functools.partial(_open, self._schema, self._reading.options),
        )
        if not found.rows:
            raise DataError(f"{', '.join(self.files[:3])}: no row has a label.")
        return found

    def figures(self, export_dir: str) -> dict[str, Any]:
        with contextlib.closing(SavedModelPredictor(export_dir)) as predictor:
            figures = evaluate_parts(
                self._manifest.eval_config(self._slices),
                predictor,
                self._found.parts,
                self._read,
                expected_rows=self._found.rows,
                scratch=self._scratch,
                beam_arguments=self._reading.beam_arguments,
            )
        figures["rows"] |= {"final": self._found.rows, "unlabelled": self._found.unlabelled}
        return figures

    def _at_random(self, read: Callable[[Part], pa.RecordBatch], most: int) -> pa.Table:
        size = min(most, max(_HELD_CELLS // self._schema.cells_per_row, 1000))
        return pa.Table.from_batches(
            batch.filter(shuffled_positions(batch[ROW_ID].to_numpy(), self._found.rows, 0) < size)
            for batch in map(read, self._found.parts)
        )

    def _splitter(self) -> Splitter | None:
        """The job's own split says which rows are not independent."""
        if not (split := self._manifest.split):
            return None
        splitter = Splitter(self._schema, split)
        return (
            splitter.with_periods(self._at_random(Part.read, _TIMED_ROWS))
            if split.time
            else splitter
        )

    def sample(self) -> pa.Table:
        """All the rows, or as many as fit in memory, taken at random."""
        rows = self._at_random(self._read, _COMPARED_ROWS)
        weights = np.full(rows.num_rows, self._found.rows / rows.num_rows)
        rows = rows.append_column(STRATUM, pa.array(np.zeros(rows.num_rows, np.int32)))
        return rows.append_column(WEIGHT, pa.array(weights))
