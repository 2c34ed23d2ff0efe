"""Reading files in a Beam pipeline."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa

from estrata.data import runner
from estrata.data.files import formats, reader
from estrata.data.files.discovery import find_files
from estrata.data.files.formats import Split
from estrata.data.files.remote import size_of
from estrata.data.files.small_files import file_groups
from estrata.data.options import ReadOptions
from estrata.data.reserved import ROW_ID

_LINE_NUMBER_BITS = 40  # The low bits of a row id. The high bits are the file's number.


class FilePiece(NamedTuple):
    """The part of a file that one task reads. Names sort in the order of the input."""

    file_number: int
    split_number: int
    table: reader.TypedFile
    split: Split
    size: int = 0  # Its approximate share of the file's bytes.

    @property
    def name(self) -> str:
        return f"{self.file_number:06d}-{self.split_number:06d}"

    @property
    def first_id(self) -> int:
        """A split has no more rows than lines, so its row ids end before the next one's begin."""
        return (self.file_number << _LINE_NUMBER_BITS) + self.split.first_line

    @property
    def paths(self) -> Sequence[str]:
        return [self.table.file.path]


class FileGroup(NamedTuple):
    """Consecutive small files that one task opens and reads."""

    file_number: int
    paths: Sequence[str]

    @property
    def name(self) -> str:
        return f"{self.file_number:06d}-{0:06d}"

    @property
    def first_id(self) -> int:
        return self.file_number << _LINE_NUMBER_BITS

    @property
    def size(self) -> int:
        return sum(map(size_of, self.paths))


def count_pieces(paths: Sequence[str]) -> int:
    """Estimates the number of pieces, from only enough files to keep the local threads busy."""
    sizes = map(size_of, paths[: 4 * runner.MAX_LOCAL_THREADS])
    return sum(1 + size // formats.CHUNK_BYTES for size in sizes)


def _read_with_ids(piece: FilePiece) -> Iterator[pa.RecordBatch]:
    next_id = piece.first_id
    for batch, _ in piece.table.read(piece.split):
        yield batch.append_column(ROW_ID, pa.array(np.arange(next_id, next_id + batch.num_rows)))
        next_id += batch.num_rows


class PieceReader(NamedTuple):
    """How `ReadTable` opens and reads files."""

    open_table: Callable[[str], Any]
    read: Callable[[Any], Iterable[Any] | None]  # Returns the output elements for one `FilePiece`.
    scratch: str | None = None  # Where workers leave their data errors, for the runner to raise.
    groups_small_files: bool = False  # Whether `read` also accepts a `FileGroup`.


def _split_files(piece_reader: PieceReader, chunk_bytes: int, files: FileGroup) -> runner.Pairs:
    """Splits a single file into pieces, keyed by name. A group of several files is not split."""
    number, (path, *other_paths) = files
    if other_paths:
        return [(files.name, files)]
    scratch = piece_reader.scratch
    with runner.saving_errors(scratch, f"{number:06d}") if scratch else contextlib.nullcontext():
        if isinstance(table := piece_reader.open_table(path), reader.TypedFile):
            table.detect_formats()  # Detect date and decimal formats once, not per piece.
        splits = table.file.splits(chunk_bytes * table.file.chunks_per_piece)
        size = size_of(path) // max(len(splits), 1)
    pieces = [FilePiece(number, index, table, split, size) for index, split in enumerate(splits)]
    return [(piece.name, piece) for piece in pieces]


def _typed_batch_reader(
    paths: Sequence[str], names: Sequence[str] | None, options: ReadOptions
) -> PieceReader:
    """Infers the columns' types from the first rows, and reads every file with those types."""
    first = reader.open_file(paths[0], options)
    names = list(names or (n for n in first.names if n and n not in first.objects))
    first_rows = reader.FirstRows(first, paths, names)
    columns = first_rows.with_formats(list(map(first_rows.column, first_rows.samples)))
    return PieceReader(
        lambda path: reader.TypedFile(reader.open_file(path, options), columns), _read_with_ids
    )


class ReadTable(beam.PTransform):
    """Reads files as typed Arrow record batches, with a `ROW_ID` that no runner or retry changes.

    Args:
        paths: A path, glob or folder, or a list of them, in any format that a job accepts.
        columns: The columns to keep. By default, all.
        options: How to parse the files, as under `data:` in a job file.
        piece_reader: Your own way to open and read the files, in place of `columns` and `options`.
            `paths` must then be a list of files.

    Example:
        with beam.Pipeline("FnApiRunner") as pipeline:
            batches = pipeline | ReadTable("trips-*.csv", columns=["vendor", "fare"])
    """

    def __init__(
        self,
        paths: str | Sequence[str],
        columns: Sequence[str] | None = None,
        options: ReadOptions = ReadOptions(),
        piece_reader: PieceReader | None = None,
    ) -> None:
        super().__init__()
        paths = [paths] if isinstance(paths, str) else paths
        self._paths = paths if piece_reader else find_files(paths)
        self._reader = piece_reader or _typed_batch_reader(self._paths, columns, options)

    def expand(self, begin: Any) -> beam.PCollection:
        paths, read = self._paths, self._reader.read
        index_ranges = [range(number, number + 1) for number in range(len(paths))]
        if self._reader.groups_small_files:
            index_ranges = file_groups(paths)
        files = [FileGroup(each.start, paths[each.start : each.stop]) for each in index_ranges]
        split = functools.partial(_split_files, self._reader, formats.CHUNK_BYTES)
        return (
            begin
            | "Split" >> runner.for_each(files, split)
            | "Read" >> runner.per_key(lambda _, pieces: read(*pieces))
        )
