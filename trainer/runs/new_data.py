"""Reads new labelled files as a job read its own, to evaluate exports on them."""

import contextlib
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
from estrata.data.reserved import ROW_ID, WEIGHT
from estrata.errors import DataError
from estrata.evaluation.full import evaluate_parts
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.sampling.randomness import shuffled_positions
from trainer.data.manifest import Manifest
from trainer.data.parts import Part
from trainer.data.pipelines import Ingested, ingest
from trainer.data.schema import Schema
from trainer.data.splitting.splitter import Splitter

# Limits on the rows held in memory to compare two exports, and to cut time into periods.
_COMPARED_ROWS, _TIMED_ROWS, _HELD_CELLS = 1_000_000, 100_000, 30_000_000


def _open(schema: Schema, options: Mapping[str, Any], path: str) -> reader.Table:
    maps = {label.name: schema.label_map for label in schema.labels}
    return reader.Table(reader.open_for(schema, path, options), schema.columns, maps)


def _with_units(splitter: Splitter | None, part: Part) -> pa.RecordBatch:
    return part.with_units(part.read(), splitter)


class NewRows:
    """The files' rows, parsed into `scratch`. `more_columns` are another export's features."""

    def __init__(
        self,
        manifest: Manifest,
        slices: Sequence[str],
        paths: Sequence[str],
        scratch: str,
        *,
        read_options: Mapping[str, Any],
        label_map: Mapping[str, str],
        beam_arguments: Sequence[str],
        more_columns: Sequence[Column] = (),
    ) -> None:
        self._manifest, self._slices, self._scratch = manifest, slices, scratch
        self._options, self._beam_arguments = read_options, beam_arguments
        self.files = find_files(paths)
        self._schema = self._schema_for(more_columns, label_map)
        self._ingested = self._ingest()
        self._read = functools.partial(_with_units, self._splitter())

    def _schema_for(self, more_columns: Sequence[Column], label_map: Mapping[str, str]) -> Schema:
        schema = self._manifest.table
        known = {column.name for column in schema.columns}
        extras = (*schema.extras, *(c for c in more_columns if c.name not in known))
        label_map = schema.label_map | dict(label_map)
        changes: dict[str, Any] = {"extras": extras, "label_map": label_map}
        first = reader.open_for(schema, self.files[0], self._options)
        split, key = self._manifest.split, schema.key.name if schema.key else None
        is_needed = key in (*self._slices, *((split.group, split.time) if split else ()))
        if key and not is_needed and not match_names([key], first.names):
            changes["key"] = None
        return schema.model_copy(update=changes)

    def _ingest(self) -> Ingested:
        ingested = ingest(
            self._schema,
            self.files,
            self._slices,
            os.path.join(self._scratch, "rows"),
            self._beam_arguments,
            functools.partial(_open, self._schema, self._options),
        )
        if not ingested.rows:
            raise DataError(f"{', '.join(self.files[:3])}: no row has a label.")
        return ingested

    def figures(self, export_dir: str) -> dict[str, Any]:
        with contextlib.closing(SavedModelPredictor(export_dir)) as predictor:
            figures = evaluate_parts(
                self._manifest.eval_config(self._slices),
                predictor,
                self._ingested.parts,
                self._read,
                expected_rows=self._ingested.rows,
                scratch=self._scratch,
                beam_arguments=self._beam_arguments,
            )
        figures["rows"] |= {"final": self._ingested.rows, "unlabelled": self._ingested.unlabelled}
        return figures

    def _random_rows(self, read: Callable[[Part], pa.RecordBatch], most: int) -> pa.Table:
        size = min(most, max(_HELD_CELLS // self._schema.cells_per_row, 1000))
        return pa.Table.from_batches(
            batch.filter(
                shuffled_positions(batch[ROW_ID].to_numpy(), self._ingested.rows, 0) < size
            )
            for batch in map(read, self._ingested.parts)
        )

    def _splitter(self) -> Splitter | None:
        """The job's split, which says which rows are not independent."""
        if not (split := self._manifest.split):
            return None
        splitter = Splitter(self._schema, split)
        if split.time:
            return splitter.with_periods(self._random_rows(Part.read, _TIMED_ROWS))
        return splitter

    def sample(self) -> pa.Table:
        """All the rows, or as many as fit in memory, taken at random."""
        rows = self._random_rows(self._read, _COMPARED_ROWS)
        weights = np.full(rows.num_rows, self._ingested.rows / rows.num_rows)
        return rows.append_column(WEIGHT, pa.array(weights))
