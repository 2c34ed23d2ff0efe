"""Running Beam pipelines, and reading files in them."""

import contextlib
import errno
import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions

from estrata import storage
from estrata.errors import EstrataError
from trainer.data.files import formats, reader
from trainer.data.files.finding import find_files
from trainer.data.files.formats import Split
from trainer.data.manifest import ROW_ID
from trainer.data.schema import describe, infer_kind
from trainer.errors import DataError, JobError, disk_full
from trainer.job import ReadOptions

_MOST_LOCAL_THREADS = 8


def pipeline_options(arguments: Sequence[str], pieces: int = 1) -> PipelineOptions:
    """Beam options whose default runner is local, uses the cores, and downloads nothing."""
    try:
        options = PipelineOptions(list(arguments))
        standard = options.view_as(StandardOptions)
        direct = options.view_as(DirectOptions)
    except SystemExit:
        raise JobError(f"Beam did not accept the options {' '.join(arguments)}") from None
    if standard.runner == "DaskRunner":  # Beam ships it, but does not know it by name.
        from apache_beam.runners.dask import dask_runner

        options = PipelineOptions(list(arguments))  # Now with Dask's own options.
        options.view_as(StandardOptions).runner = f"{dask_runner.__name__}.DaskRunner"
    elif standard.runner is None:
        standard.runner = "FnApiRunner"  # DirectRunner would first try to download Prism.
        if not any(argument.startswith("--direct_") for argument in arguments):
            # Arrow and NumPy release the interpreter lock, so threads are enough.
            direct.direct_num_workers = min(
                len(os.sched_getaffinity(0)), _MOST_LOCAL_THREADS, max(pieces // 2, 1)
            )
    return options


@contextlib.contextmanager
def running(arguments: Sequence[str], scratch: str, pieces: int = 1) -> Iterator[beam.Pipeline]:
    """Runs a pipeline, and raises what its workers left with `reporting`, which runners bury."""
    logging.getLogger("apache_beam").setLevel(logging.ERROR)
    # It logs a traceback for every error that it then raises.
    logging.getLogger("apache_beam.runners.common").setLevel(logging.CRITICAL)
    faults = os.path.join(scratch, "faults")
    try:
        try:
            pipeline = beam.Pipeline(options=pipeline_options(arguments, pieces))
        except (ValueError, ImportError) as error:
            raise JobError(f"Beam cannot start: {error}") from None
        yield pipeline
        result = pipeline.run()
        with getattr(result, "client", contextlib.nullcontext()):  # The Dask runner leaves it open.
            state = result.wait_until_finish()
        if state in ("FAILED", "CANCELLED"):
            raise EstrataError(f"The Beam job ended as {state}; see its runner's log.")
    except Exception as error:
        for name in storage.list_folder(faults)[:1]:
            raise DataError(storage.read_json(os.path.join(faults, name))) from None
        if os.strerror(errno.ENOSPC) in str(error):  # That leaves no room for a note.
            raise disk_full(scratch) from None
        raise
    finally:
        storage.discard(faults)


@contextlib.contextmanager
def reporting(scratch: str, order: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        name = f"{order}-{uuid.uuid4().hex}.json"
        storage.write_json(os.path.join(scratch, "faults", name), str(error))
        raise


def spread_out(pipeline: beam.Pipeline, name: str, items: Sequence[Any]) -> beam.PCollection:
    """Each item is a unit of work that any worker may take."""
    return pipeline | name >> beam.Create(items, reshuffle=True)


def each(work: Callable[[Any], Iterable[Any]]) -> beam.PTransform:
    # Behind a lambda, so that Beam makes no coder from annotations that it half understands.
    return beam.FlatMap(lambda item: work(item)).with_output_types(Any)


class OnceAllAreIn(beam.PTransform):
    """Gives every element to one function, and shares what that yields among the workers."""

    def __init__(self, plan: Callable[[Iterable[Any]], Iterable[Any]]) -> None:
        super().__init__()
        self._plan = plan

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        plan, keyed = self._plan, tuple[int, Any]
        return (
            elements
            | "OneKey" >> beam.Map(lambda element: (0, element)).with_output_types(keyed)
            | "Wait" >> beam.GroupByKey()
            | "Plan"
            >> beam.FlatMap(lambda group: enumerate(plan(group[1]))).with_output_types(keyed)
            | "Share" >> beam.GroupByKey()
            | "Unkey" >> each(lambda group: group[1])
        )


class Piece(NamedTuple):
    """A split of a file. Names sort in the order of the input."""

    file_number: int
    split_number: int
    table: reader.Table
    split: Split

    @property
    def name(self) -> str:
        return f"{self.file_number:06d}-{self.split_number:06d}"


def likely_pieces(paths: Sequence[str]) -> int:
    return sum(
        1 + storage.stat(path).size // formats.CHUNK_BYTES
        for path in paths[: 4 * _MOST_LOCAL_THREADS]
    )


class Pieces(beam.PTransform):
    """Opens and splits files on the workers, and shares the pieces out among them."""

    def __init__(
        self,
        paths: Sequence[str],
        open_table: Callable[[str], reader.Table],
        scratch: str | None = None,
    ) -> None:
        super().__init__()
        self._paths, self._open_table, self._scratch = paths, open_table, scratch

    def expand(self, begin: Any) -> beam.PCollection:
        open_table, scratch, chunk_bytes = self._open_table, self._scratch, formats.CHUNK_BYTES

        def split_file(numbered: tuple[int, str]) -> Iterator[tuple[str, Piece]]:
            with reporting(scratch, f"{numbered[0]:06d}") if scratch else contextlib.nullcontext():
                table = open_table(numbered[1])
                for place, split in enumerate(table.file.splits(chunk_bytes)):
                    piece = Piece(numbered[0], place, table, split)
                    yield piece.name, piece

        return (
            spread_out(begin, "Files", list(enumerate(self._paths)))
            | "Split"
            >> beam.FlatMap(lambda file: split_file(file)).with_output_types(tuple[str, Any])
            | "Share" >> beam.GroupByKey()
            | "Unkey" >> each(lambda group: group[1])
        )


def _read_with_ids(piece: Piece) -> Iterator[pa.RecordBatch]:
    # A split has no more rows than lines, so its ids end before the next one's begin.
    first = (piece.file_number << 40) + piece.split.first_line
    for batch, _ in piece.table.read(piece.split):
        yield batch.append_column(ROW_ID, pa.array(np.arange(first, first + batch.num_rows)))
        first += batch.num_rows


class ReadTable(beam.PTransform):
    """Reads files as typed record batches, with a `ROW_ID` that no runner or retry changes.

    Args:
        paths: A path, glob or folder, or a list of them, in any format that a job accepts.
        columns: The columns to keep. By default, all.
        options: As under `data:` in a job file.
    """

    def __init__(
        self,
        paths: str | Sequence[str],
        columns: Sequence[str] | None = None,
        options: ReadOptions = ReadOptions(),
    ) -> None:
        super().__init__()
        self._paths = find_files([paths] if isinstance(paths, str) else paths)
        self._options = options
        first = reader.open_file(self._paths[0], options)
        names = list(columns or (n for n in first.names if n and n not in first.objects))
        reader.require_columns(first, names)
        samples = reader.sample_columns(
            (reader.open_file(path, options) for path in self._paths), names
        )
        described = [
            describe(name, infer_kind(sample, options), sample, options.missing)
            for name, sample in samples.items()
        ]
        self._columns = reader.with_spellings(described, samples, first, self._paths)

    def expand(self, begin: Any) -> beam.PCollection:
        options, columns = self._options, self._columns
        pieces = Pieces(
            self._paths, lambda path: reader.Table(reader.open_file(path, options), columns)
        )
        return begin | pieces | "Read" >> each(_read_with_ids)
