"""Reading files in a Beam pipeline."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa

from estrata.data.files import formats, reader
from estrata.data.files.discovery import find_files
from estrata.data.files.formats import Split
from estrata.data.files.remote import size_of
from estrata.data.files.small_files import bundles
from estrata.data.options import ReadOptions
from estrata.data.reserved import ROW_ID
from estrata.data.runner import MOST_LOCAL_THREADS, each, reporting, running, spread_out


class Piece(NamedTuple):
    """A split of a file. Names sort in the order of the input."""

    file_number: int
    split_number: int
    table: reader.Table
    split: Split
    size: int = 0  # About its share of the file's bytes.

    @property
    def name(self) -> str:
        return f"{self.file_number:06d}-{self.split_number:06d}"

    @property
    def paths(self) -> Sequence[str]:
        return [self.table.file.path]


class Bundle(NamedTuple):
    """Small files that follow one another, and are still to be opened."""

    file_number: int
    paths: Sequence[str]

    @property
    def name(self) -> str:
        return f"{self.file_number:06d}-{0:06d}"

    @property
    def size(self) -> int:
        return sum(map(size_of, self.paths))


def reading(
    arguments: Sequence[str], scratch: str, paths: Sequence[str]
) -> contextlib.AbstractContextManager[beam.Pipeline]:
    """Runs a pipeline with as many local workers as these files can keep busy."""
    sizes = map(size_of, paths[: 4 * MOST_LOCAL_THREADS])
    pieces = sum(1 + size // formats.CHUNK_BYTES for size in sizes)
    return running(arguments, scratch, pieces, paths)


class Pieces(beam.PTransform):
    """Opens and splits files on the workers, and shares the pieces out among them.

    With `bundled`, small files come as a `Bundle`.
    """

    def __init__(
        self,
        paths: Sequence[str],
        open_table: Callable[[str], reader.Table],
        scratch: str | None = None,
        bundled: bool = False,
    ) -> None:
        super().__init__()
        self._runs = bundles(paths) if bundled else [range(n, n + 1) for n in range(len(paths))]
        self._paths, self._open_table, self._scratch = paths, open_table, scratch

    def expand(self, begin: Any) -> beam.PCollection:
        open_table, scratch, chunk_bytes = self._open_table, self._scratch, formats.CHUNK_BYTES

        def split_files(run: Bundle) -> Iterator[tuple[str, Piece | Bundle]]:
            number, (path, *more) = run
            if more:
                yield run.name, run
                return
            with reporting(scratch, f"{number:06d}") if scratch else contextlib.nullcontext():
                if isinstance(table := open_table(path), reader.Table):
                    table.detect_spellings()  # Once for all its pieces.
                splits = table.file.splits(chunk_bytes * table.file.chunks_in_a_piece)
                size = size_of(path) // max(len(splits), 1)
                for place, split in enumerate(splits):
                    piece = Piece(number, place, table, split, size)
                    yield piece.name, piece

        runs = [Bundle(run.start, self._paths[run.start : run.stop]) for run in self._runs]
        return (
            spread_out(begin, "Files", runs)
            | "Split"
            >> beam.FlatMap(lambda run: split_files(run)).with_output_types(tuple[str, Any])
            | "Share" >> beam.GroupByKey()
            | "Unkey" >> each(lambda group: group[1])
        )


def _read_with_ids(piece: Piece) -> Iterator[pa.RecordBatch]:
    # A split has no more rows than lines, so its ids end before the next one's begin.
    first = (piece.file_number << 40) + piece.split.first_line
    for batch, _ in piece.table.read(piece.split):
        yield batch.append_column(ROW_ID, pa.array(np.arange(first, first + batch.num_rows)))
        first += batch.num_rows


class PieceReader(NamedTuple):
    """How `ReadTable` opens and reads files.

    Attributes:
        open_table: Opens the file at a path.
        read: Returns the output elements for one piece of a file.
        scratch: A folder in which workers leave their data errors, for the runner to raise.
        bundles_small_files: Whether `read` also accepts a `Bundle`.
    """

    open_table: Callable[[str], reader.Table]
    read: Callable[[Any], Iterable[Any]]
    scratch: str | None = None
    bundles_small_files: bool = False


def _typed_batch_reader(
    paths: Sequence[str], names: Sequence[str] | None, options: ReadOptions
) -> PieceReader:
    """Infers the columns' types from the first rows, and reads every file with those types."""
    first = reader.open_file(paths[0], options)
    names = list(names or (n for n in first.names if n and n not in first.objects))
    beginning = reader.FirstRows(first, paths, names)
    columns = beginning.with_spellings(list(map(beginning.column, beginning.samples)))
    return PieceReader(
        lambda path: reader.Table(reader.open_file(path, options), columns), _read_with_ids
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
        open_table, read, scratch, bundled = self._reader
        pieces = begin | Pieces(self._paths, open_table, scratch, bundled)
        return pieces | "Read" >> each(read)
