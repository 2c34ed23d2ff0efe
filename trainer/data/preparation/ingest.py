"""The first pass: parse and check every row once, and keep the labelled ones as Arrow files."""

import collections
import dataclasses
import difflib
import functools
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

import apache_beam as beam
import pyarrow as pa
import pyarrow.compute as pc

from estrata import storage
from trainer.data import pipelines
from trainer.data.files import reader
from trainer.data.files.formats import RawBatch
from trainer.data.sampling.strata import slice_values
from trainer.data.schema import Schema
from trainer.errors import DataError
from trainer.limits import MAX_CLASSES, MAX_SLICE_VALUES


class Part(NamedTuple):
    """A file of labelled rows, which are numbered on from `first_row`."""

    path: str
    first_row: int
    rows: int

    def read(self) -> pa.RecordBatch:
        return pa.ipc.open_file(pa.py_buffer(storage.read_bytes(self.path))).get_batch(0)


@dataclasses.dataclass
class Ingested:
    parts: list[Part] = dataclasses.field(default_factory=list)
    rows: int = 0
    unlabelled: int = 0
    counts: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)
    label_ranges: list[list[float]] = dataclasses.field(default_factory=list)


def _check_limit(schema: Schema, name: str, values: int, where: str) -> None:
    if schema.task == "classification" and name == schema.labels[0].name:
        if values > MAX_CLASSES:
            raise DataError(
                f"{where}: the label {name!r} has more than {MAX_CLASSES:,} classes, the limit. "
                "If it is a quantity, set task: regression."
            )
    elif values > MAX_SLICE_VALUES:
        raise DataError(
            f"{where}: the slice column {name!r} has more than {MAX_SLICE_VALUES:,} values, the "
            "limit."
        )


@dataclasses.dataclass(frozen=True)
class _Keep:
    schema: Schema
    counted: Sequence[str]
    folder: str

    def read(self, piece: pipelines.Piece) -> None:
        with pipelines.reporting(self.folder, piece.name):
            notes = [
                self._write(
                    os.path.join(self.folder, f"{piece.name}-{number:06d}.arrow"),
                    piece.table,
                    batch,
                )
                for number, batch in enumerate(piece.table.read(piece.split))
            ]
        storage.write_json(os.path.join(self.folder, f"{piece.name}.json"), notes)

    def _write(self, path: str, table: reader.Table, batch: RawBatch) -> dict[str, object]:
        names = [label.name for label in self.schema.labels]
        labelled = functools.reduce(
            pc.and_, (batch.cells.column(name).is_valid() for name in names)
        )
        rows, place = reader.keep_rows(batch, labelled) if labelled.false_count else batch
        ranges = []
        for name in names if self.schema.task == "regression" and rows.num_rows else []:
            huge = pc.index(pc.greater(pc.abs(rows.column(name)), 1e30), True).as_py()
            if huge >= 0:
                raise DataError(
                    f"{table.file.path}, {place(huge)}: the label {name!r} is "
                    f"{rows.column(name)[huge]}, which is too large to learn."
                )
            ranges.append(list(pc.min_max(rows.column(name)).as_py().values()))
        counts = {}
        for name in self.counted:
            counted = pc.value_counts(slice_values(rows, name))
            _check_limit(self.schema, name, len(counted), table.file.path)
            counts[name] = {item["values"]: item["counts"] for item in counted.to_pylist()}
        if schema_classes := set(self.schema.classes):
            unknown = [value for value in counts[names[0]] if value not in schema_classes]
            if unknown:
                where = place(pc.index(rows.column(names[0]), unknown[0]).as_py())
                raise DataError(
                    f"{table.file.path}, {where}: {_unknown_classes(self.schema, unknown)}"
                )
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with (
            storage.open_write(path) as file,
            pa.ipc.new_file(file, rows.schema, options=options) as writer,
        ):
            writer.write_batch(rows)
        return {
            "path": path,
            "rows": rows.num_rows,
            "unlabelled": labelled.false_count,
            "counts": counts,
            "ranges": ranges,
        }


def _unknown_classes(schema: Schema, values: Sequence[str]) -> str:
    nearest = {
        v: difflib.get_close_matches(v, schema.classes, n=1, cutoff=0)[0] for v in values[:10]
    }
    known = ", ".join(map(repr, schema.classes[:10])) + ", ..." * (len(schema.classes) > 10)
    return (
        f"the label {values[0]!r} never occurs in the training data, which has {known}. If it is "
        f"another spelling, set data.label_map: {json.dumps(nearest, ensure_ascii=False)}"
    )


def _open_table(schema: Schema, path: str) -> reader.Table:
    maps = {label.name: schema.label_map for label in schema.labels if schema.label_map}
    return reader.Table(reader.open_file(path, schema.read_options), schema.columns, maps)


def ingest(
    schema: Schema,
    paths: Sequence[str],
    slices: Sequence[str],
    folder: str,
    beam_arguments: Sequence[str],
) -> Ingested:
    """Once `schema.classes` is known, any other label is an error."""
    counted = list(
        dict.fromkeys([*[schema.labels[0].name] * (schema.task == "classification"), *slices])
    )
    storage.remove(folder)
    with pipelines.running(beam_arguments, folder, pipelines.likely_pieces(paths)) as pipeline:
        keep = _Keep(schema, counted, folder)
        pieces = pipeline | pipelines.Pieces(paths, lambda path: _open_table(schema, path), folder)
        _ = pieces | "Ingest" >> beam.Map(lambda piece: keep.read(piece))
    found = Ingested(counts={name: collections.Counter() for name in counted})
    for file in [name for name in storage.list_folder(folder) if name.endswith(".json")]:
        for note in storage.read_json(os.path.join(folder, file)):
            if note["rows"]:
                found.parts.append(Part(note["path"], found.rows, note["rows"]))
                earlier = found.label_ranges or note["ranges"]
                found.label_ranges = [
                    [min(*a, *b), max(*a, *b)] for a, b in zip(earlier, note["ranges"], strict=True)
                ]
            found.rows += note["rows"]
            found.unlabelled += note["unlabelled"]
            for name, counts in note["counts"].items():
                found.counts[name].update(counts)
                _check_limit(schema, name, len(found.counts[name]), paths[int(file[:6])])
    return found
