"""Reads a job's files with `ReadTable`: checks every row, and stores the labelled ones as parts."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata import storage
from estrata.columns.limits import MAX_SLICE_VALUES
from estrata.data import pipelines, runner
from estrata.data.arrow_files import write_arrow
from estrata.data.files import reader, small_files
from estrata.data.files.formats import RawBatch
from estrata.data.files.remote import fetch_beginnings, for_each_file, size_of
from estrata.data.files.small_files import Read
from estrata.data.pipeline_progress import Tally, tallying
from estrata.data.pipelines import Bundle, Piece, PieceReader, ReadTable
from estrata.errors import DataError
from estrata.sampling.bins import MOST_UNBINNED, can_be_binned, slice_values
from trainer.data.parts import Part, decode_dictionaries
from trainer.data.schema import Schema
from trainer.data.splitting import row_hashes
from trainer.tasks.labels import Seen


@dataclasses.dataclass
class Ingested:
    parts: list[Part] = dataclasses.field(default_factory=list)
    rows: int = 0
    unlabelled: int = 0
    counts: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)
    binned: set[str] = dataclasses.field(default_factory=set)  # Slice columns; not counted.
    seen: list[set[Any]] = dataclasses.field(default_factory=list)


def _check_limit(schema: Schema, name: str, values: int, where: str) -> None:
    if values > MAX_SLICE_VALUES and name not in schema.class_labels:
        raise DataError(
            f"{where}: the slice column {name!r} has more than {MAX_SLICE_VALUES:,} values, the "
            "limit."
        )


def _joined(reads: Sequence[Read], paths: Sequence[str]) -> tuple[RawBatch, NDArray[np.int64]]:
    """The rows, whose places now name their file; and the row at which each read begins."""
    starts = np.cumsum([0, *(len(read.batch.cells) for read in reads[:-1])])

    def place(row: int) -> str:
        index = int(np.searchsorted(starts, row, "right")) - 1
        number, batch = reads[index]
        return f"{paths[number]}, {batch.place(row - int(starts[index]))}"

    return RawBatch(small_files.joined(reads), place), starts


@dataclasses.dataclass(frozen=True)
class _PartWriter:
    schema: Schema
    counted: Sequence[str]
    folder: str
    open_table: Callable[[str], reader.Table]
    tally: Tally

    def _parts(self, piece: Piece | Bundle) -> Iterator[list[Read]]:
        if isinstance(piece, Bundle):
            fetch_beginnings(piece.paths)
            return small_files.read_together(map(self.open_table, piece.paths))
        coded = self.schema.coded_text
        return ([Read(0, batch)] for batch in piece.table.read(piece.split, coded=coded))

    def write_piece(self, piece: Piece | Bundle) -> None:
        stem, notes = os.path.join(self.folder, piece.name), []
        with runner.reporting(self.folder, piece.name):
            for number, reads in enumerate(self._parts(piece)):
                notes.append(note := self._write(f"{stem}-{number:06d}.arrow", piece, reads))
                self.tally.add(f"{piece.name}-{number}", note["rows"] + note["unlabelled"], 0)
        storage.write_json(f"{stem}.json", notes)
        self.tally.add(piece.name, 0, piece.size)

    def _write(self, path: str, piece: Piece | Bundle, reads: Sequence[Read]) -> dict[str, Any]:
        batch, starts = _joined(reads, piece.paths)
        names = [label.name for label in self.schema.labels]
        labelled = functools.reduce(
            pc.and_, (batch.cells.column(name).is_valid() for name in names)
        )
        if labelled.false_count:
            batch = reader.keep_rows(batch, labelled)
            starts = np.searchsorted(np.flatnonzero(labelled), starts)
        rows, place = batch
        seen: Seen = [[] for _ in names]
        if rows.num_rows:
            seen = self.schema.label_reader.check_rows(rows, place)
            self.schema.check_weights(rows, place)
        counts, numeric = {}, [name for name in self.counted if can_be_binned(rows.column(name))]
        for name in self.counted:
            counted = pc.value_counts(slice_values(rows, name))
            if name in numeric:  # Enough to show that it is to be binned.
                counted = counted[: MOST_UNBINNED + 1]
            _check_limit(self.schema, name, len(counted), piece.paths[reads[0].number])
            counts[name] = {item["values"]: item["counts"] for item in counted.to_pylist()}
        write_arrow(path, rows)
        sizes = np.diff(starts, append=rows.num_rows)
        filled = np.flatnonzero(sizes)
        hashes = row_hashes.content(self.schema, decode_dictionaries(rows.take(starts[filled])))
        return {
            "path": path,
            "rows": rows.num_rows,
            "unlabelled": labelled.false_count,
            "counts": counts,
            "numeric": numeric,
            "seen": seen,
            "files": [
                [piece.file_number + reads[index].number, int(sizes[index]), int(first_hash)]
                for index, first_hash in zip(filled.tolist(), hashes, strict=True)
            ],
        }


def _origins(note: dict[str, Any], places: dict[int, int]) -> tuple[tuple[int, int], ...]:
    """`places` has each input file's next place, and is moved on."""
    origins, start = [], 0
    for number, rows, first_hash in note["files"]:
        place = places.get(number, first_hash >> 1)
        origins.append((start, place))
        places[number], start = place + rows, start + rows
    return tuple(origins)


def ingest(
    schema: Schema,
    paths: Sequence[str],
    slices: Sequence[str],
    folder: str,
    beam_arguments: Sequence[str],
    open_table: Callable[[str], reader.Table] | None = None,
) -> Ingested:
    """Once `schema.classes` is known, any other label is an error."""
    counted = list(dict.fromkeys([*schema.class_labels, *slices]))
    open_table = open_table or functools.partial(reader.Table.with_labels, schema)
    storage.remove(folder)
    size = sum(map(size_of, paths))
    # Opening tiny files is Python's work, at which threads only hinder each other.
    are_tiny = size < small_files.TINY_BYTES * len(paths) and not any(map(storage.is_remote, paths))
    pieces = pipelines.count_pieces(paths[:1] if are_tiny else paths)
    with tallying("Reading", size, folder) as tally:
        writer = _PartWriter(schema, counted, folder, open_table, tally)
        steps = runner.by_file(folder, open=open_table, write=writer.write_piece)
        piece_reader = PieceReader(steps["open"], steps["write"], folder, bundles_small_files=True)
        read = ReadTable(paths, piece_reader=piece_reader)
        runner.run(lambda pipeline: pipeline | read, beam_arguments, folder, pieces, paths)
    found = Ingested(counts={name: collections.Counter() for name in counted})
    found.seen = [set() for _ in schema.labels]
    files = [name for name in storage.list_folder(folder) if name.endswith(".json")]
    noted = for_each_file(storage.read_json, [os.path.join(folder, file) for file in files])
    places: dict[int, int] = {}
    for file, notes in zip(files, noted, strict=True):
        for note in notes:
            if note["rows"]:
                origins = _origins(note, places)
                found.parts.append(Part(note["path"], found.rows, note["rows"], origins))
            for known, more in zip(found.seen, note["seen"], strict=True):
                known.update(more)
            found.rows += note["rows"]
            found.unlabelled += note["unlabelled"]
            for name, counts in note["counts"].items():
                found.counts[name].update(counts)
                if name in note["numeric"] and len(found.counts[name]) > MOST_UNBINNED:
                    found.binned.add(name)
                if name in found.binned:
                    found.counts[name].clear()
                _check_limit(schema, name, len(found.counts[name]), paths[int(file[:6])])
    return found
