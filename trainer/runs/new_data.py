"""Reads new labelled files with a job's schema, to evaluate exports on them."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from estrata.columns.arrow import match_names
from estrata.columns.kinds import Column
from estrata.data.files import reader
from estrata.data.reserved import ROW_ID
from estrata.errors import DataError
from estrata.evaluation.full import evaluate_parts
from estrata.sampling.randomness import shuffled_positions
from trainer.data.exports import aligned_predictor
from trainer.data.manifest import Manifest
from trainer.data.parts import Part
from trainer.data.pipelines import ingest
from trainer.data.schema import Schema
from trainer.data.splitting.splitter import Splitter

_TIMED_ROWS = 100_000  # The rows held in memory to divide the time column into periods.
_HELD_CELLS = 30_000_000  # Rows times columns.


def _open(schema: Schema, options: Mapping[str, Any], path: str) -> reader.TypedFile:
    maps = {label.name: schema.label_map for label in schema.labels}
    return reader.TypedFile(reader.open_for(schema, path, options), schema.columns, maps)


def _with_units(splitter: Splitter | None, part: Part) -> pa.RecordBatch:
    return part.with_units(part.read(), splitter)


@dataclasses.dataclass
class NewRows:
    """The rows of `files`. The constructor parses them into the folder `scratch`."""

    manifest: Manifest
    slices: Sequence[str]
    files: Sequence[str]
    read_options: Mapping[str, Any]
    label_map: Mapping[str, str]
    more_columns: Sequence[Column]  # Another export's features.
    scratch: str
    beam_arguments: Sequence[str]

    def __post_init__(self) -> None:
        self._schema = self._schema_of_files()
        folder = os.path.join(self.scratch, "rows")
        open_file = functools.partial(_open, self._schema, self.read_options)
        self._ingested = ingest(
            self._schema, self.files, self.slices, folder, self.beam_arguments, open_file
        )
        if not self._ingested.rows:
            raise DataError(f"{', '.join(self.files[:3])}: no row has a label.")
        self._read = functools.partial(_with_units, self._splitter())

    def _schema_of_files(self) -> Schema:
        schema, split = self.manifest.table, self.manifest.split
        known = {column.name for column in schema.columns}
        extras = (*schema.extras, *(c for c in self.more_columns if c.name not in known))
        label_map = {**schema.label_map, **self.label_map}
        first = reader.open_for(schema, self.files[0], self.read_options)
        key = schema.key
        needed = (*self.slices, self.manifest.group, *((split.group, split.time) if split else ()))
        if key and key.name not in needed and not match_names([key.name], first.names):
            key = None
        return schema.model_copy(update={"extras": extras, "label_map": label_map, "key": key})

    def figures(self, export_dir: str, against: str | None) -> dict[str, Any]:
        schema = self.manifest.table
        with (
            aligned_predictor(export_dir, schema) as predictor,
            aligned_predictor(against, schema) if against else contextlib.nullcontext() as other,
        ):
            figures = evaluate_parts(
                self.manifest.eval_config(self.slices),
                predictor,
                self._ingested.parts,
                self._read,
                expected_rows=self._ingested.rows,
                scratch=self.scratch,
                beam_arguments=self.beam_arguments,
                against=other,
            )
        figures["rows"] |= {"final": self._ingested.rows, "unlabelled": self._ingested.unlabelled}
        return figures

    def _random_rows(self) -> pa.Table:
        size = min(_TIMED_ROWS, max(_HELD_CELLS // self._schema.cells_per_row, 1000))
        return pa.Table.from_batches(
            batch.filter(
                shuffled_positions(batch[ROW_ID].to_numpy(), self._ingested.rows, 0) < size
            )
            for batch in map(Part.read, self._ingested.parts)
        )

    def _splitter(self) -> Splitter | None:
        """Returns the job's splitter, which groups correlated rows for confidence intervals."""
        if not (split := self.manifest.split):
            return None
        splitter = Splitter(self._schema, split)
        if split.time:
            return splitter.with_periods(self._random_rows())
        return splitter
