"""Reads a job's files with `ReadTable`: checks every row, and stores the labelled ones as parts."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from estrata import storage
from estrata.columns.limits import MAX_SLICE_VALUES
from estrata.data import pipelines, runner
from estrata.data.arrow_files import write_arrow
from estrata.data.files import reader, small_files
from estrata.data.files.remote import for_each_file, prefetch_file_heads, size_of
from estrata.data.files.small_files import FileBatch
from estrata.data.pipeline_progress import ProgressReporter, show_progress
from estrata.data.pipelines import FileGroup, FilePiece, PieceReader, ReadTable
from estrata.errors import DataError
from estrata.sampling.bins import MAX_UNBINNED, can_be_binned, slice_values
from trainer.data.parts import Part, decode_dictionaries
from trainer.data.schema import Schema
from trainer.data.splitting import row_hashes
from trainer.tasks.labels import LabelSummaries


@dataclasses.dataclass
class PartSet:
    """The parts that `ingest` wrote, and a summary of their rows."""

    parts: list[Part] = dataclasses.field(default_factory=list)
    rows: int = 0  # The labelled rows, which the parts hold.
    unlabelled: int = 0
    # The number of rows per value, for class labels and slice columns.
    counts: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)
    # The slice columns with too many numbers to count, which are cut into bins.
    binned: set[str] = dataclasses.field(default_factory=set)
    # Per label, its distinct classes or each part's minimum and maximum.
    seen: list[set[Any]] = dataclasses.field(default_factory=list)


def _check_limit(schema: Schema, name: str, values: int, where: str) -> None:
    if values > MAX_SLICE_VALUES and name not in schema.class_labels:
        raise DataError(
            f"{where}: the slice column {name!r} has more than {MAX_SLICE_VALUES:,} values, the "
            "limit."
        )


@dataclasses.dataclass(frozen=True)
class _PartWriter:
    """Writes each piece of input as parts, and a JSON file with a summary of each part."""

    schema: Schema
    counted: Sequence[str]
    folder: str
    open_table: Callable[[str], reader.TypedFile]
    reporter: ProgressReporter

    def _read(self, piece: FilePiece | FileGroup) -> Iterator[list[FileBatch]]:
        if isinstance(piece, FileGroup):
            prefetch_file_heads(piece.paths)
            return small_files.read_together(map(self.open_table, piece.paths))
        encoded = self.schema.categorical_text
        return ([FileBatch(0, batch)] for batch in piece.table.read(piece.split, encoded=encoded))

    def write_piece(self, piece: FilePiece | FileGroup) -> None:
        stem, summaries = os.path.join(self.folder, piece.name), []
        with runner.saving_errors(self.folder, piece.name):
            for number, reads in enumerate(self._read(piece)):
                summaries.append(self._write(f"{stem}-{number:06d}.arrow", piece, reads))
                rows = sum(len(read.batch.cells) for read in reads)
                self.reporter.add(f"{piece.name}-{number}", rows, 0)
        storage.write_json(f"{stem}.json", summaries)
        self.reporter.add(piece.name, 0, piece.size)

    def _write(
        self, path: str, piece: FilePiece | FileGroup, reads: Sequence[FileBatch]
    ) -> dict[str, Any]:
        batch = small_files.concatenate(reads, piece.paths)
        starts = np.cumsum([0, *(len(read.batch.cells) for read in reads[:-1])])  # Of each read.
        names = [label.name for label in self.schema.labels]
        labelled = functools.reduce(pc.and_, (batch.cells[name].is_valid() for name in names))
        if labelled.false_count:
            batch = reader.keep_rows(batch, labelled)
            starts = np.searchsorted(np.flatnonzero(labelled), starts)
        rows, locate = batch
        seen: LabelSummaries = [[] for _ in names]
        if rows.num_rows:
            seen = self.schema.label_reader.check_rows(rows, locate)
            self.schema.check_weights(rows, locate)
        counts, numeric = {}, [name for name in self.counted if can_be_binned(rows.column(name))]
        for name in self.counted:
            counted = pc.value_counts(slice_values(rows, name))
            if name in numeric:  # This many values already prove that the column needs bins.
                counted = counted[: MAX_UNBINNED + 1]
            _check_limit(self.schema, name, len(counted), piece.paths[reads[0].number])
            counts[name] = {item["values"]: item["counts"] for item in counted.to_pylist()}
        write_arrow(path, rows)
        sizes = np.diff(starts, append=rows.num_rows)
        nonempty = np.flatnonzero(sizes)
        hashes = row_hashes.hash_rows(self.schema, decode_dictionaries(rows.take(starts[nonempty])))
        return {
            "path": path,
            "rows": rows.num_rows,
            "unlabelled": labelled.false_count,
            "counts": counts,
            "numeric": numeric,
            "seen": seen,
            "files": [
                [piece.file_number + reads[index].number, int(sizes[index]), int(first_hash)]
                for index, first_hash in zip(nonempty.tolist(), hashes, strict=True)
            ],
        }


def _origins(summary: dict[str, Any], locations: dict[int, int]) -> tuple[tuple[int, int], ...]:
    """Returns a part's `origins`, and advances `locations`, each input file's next location."""
    origins, start = [], 0
    for number, rows, first_hash in summary["files"]:
        location = locations.get(number, first_hash >> 1)
        origins.append((start, location))
        locations[number], start = location + rows, start + rows
    return tuple(origins)


def ingest(
    schema: Schema,
    paths: Sequence[str],
    slices: Sequence[str],
    folder: str,
    beam_arguments: Sequence[str],
    open_table: Callable[[str], reader.TypedFile] | None = None,
) -> PartSet:
    """Writes the labelled rows to `folder`. If `schema.classes` is set, other labels raise."""
    counted = list(dict.fromkeys([*schema.class_labels, *slices]))
    open_table = open_table or functools.partial(reader.TypedFile.with_labels, schema)
    storage.remove(folder)
    size = sum(map(size_of, paths))
    # Opening a tiny file holds the GIL, so more threads would only be slower.
    are_tiny = size < small_files.TINY_BYTES * len(paths) and not any(map(storage.is_remote, paths))
    pieces = pipelines.count_pieces(paths[:1] if are_tiny else paths)
    with show_progress("Reading", size, folder) as reporter:
        writer = _PartWriter(schema, counted, folder, open_table, reporter)
        steps = runner.by_file(folder, open=open_table, write=writer.write_piece)
        piece_reader = PieceReader(steps["open"], steps["write"], folder, groups_small_files=True)
        read = ReadTable(paths, piece_reader=piece_reader)
        runner.run(lambda pipeline: pipeline | read, beam_arguments, folder, pieces, paths)
    return _merge_summaries(schema, counted, paths, folder)


def _merge_summaries(
    schema: Schema, counted: Sequence[str], paths: Sequence[str], folder: str
) -> PartSet:
    merged = PartSet(counts={name: collections.Counter() for name in counted})
    merged.seen = [set() for _ in schema.labels]
    files = [name for name in storage.list_folder(folder) if name.endswith(".json")]
    saved = for_each_file(storage.read_json, [os.path.join(folder, file) for file in files])
    locations: dict[int, int] = {}
    for file, summaries in zip(files, saved, strict=True):
        for summary in summaries:
            if summary["rows"]:
                origins = _origins(summary, locations)
                merged.parts.append(Part(summary["path"], merged.rows, summary["rows"], origins))
            for known, more in zip(merged.seen, summary["seen"], strict=True):
                known.update(more)
            merged.rows += summary["rows"]
            merged.unlabelled += summary["unlabelled"]
            for name, counts in summary["counts"].items():
                merged.counts[name].update(counts)
                if name in summary["numeric"] and len(merged.counts[name]) > MAX_UNBINNED:
                    merged.binned.add(name)
                if name in merged.binned:
                    merged.counts[name].clear()
                source = paths[int(file[:6])]  # A summary's name starts with its file's number.
                _check_limit(schema, name, len(merged.counts[name]), source)
    return merged
