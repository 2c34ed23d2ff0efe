"""Formats that Arrow reads as typed columns: Parquet, ORC and Feather."""

import abc
import contextlib
import errno
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from serving.nested import with_fields
from trainer.data.files.formats import (
    CHUNK_BYTES,
    Format,
    RawBatch,
    Split,
    checked_names,
    counted_from,
)
from trainer.data.files.remote import open_input, size_of
from trainer.errors import DataError

_WHOLE_BYTES = 1 << 16  # Arrow reads this much anyway, to find the footer.


class Columnar(Format):
    @abc.abstractmethod
    def _reader(self, stream: IO[bytes]) -> Any: ...

    @abc.abstractmethod
    def _batches(self, file: Any, split: Split) -> Iterator[pa.RecordBatch]: ...

    def _schema(self, file: Any) -> pa.Schema:
        return file.schema

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        with open_input(self.path) as stream:
            try:
                yield self._reader(stream)
            except (pa.ArrowException, OSError) as error:
                if getattr(error, "errno", None) not in (None, errno.EINVAL):  # The store failed.
                    raise
                raise DataError(
                    f"{self.path} is truncated or is not {type(self).__name__}: {error}"
                ) from None

    def __post_init__(self) -> None:
        with self.open() as file:
            stored = self._schema(file)
        no_rows = pa.record_batch([pa.nulls(0, kind) for kind in stored.types], stored.names)
        columns = with_fields(no_rows).schema
        self.own_names = [
            "" if name.startswith("__index_level_") else name  # The row numbers that pandas adds.
            for name in checked_names(self.path, columns.names)
        ]
        kinds = zip(self.own_names, columns.types, strict=True)
        self.objects = [name for name, kind in kinds if pa.types.is_struct(kind)]

    def read_own(self, split: Split) -> Iterator[RawBatch]:
        with self.open() as file:
            first = split.first_line
            for batch in map(with_fields, self._batches(file, split)):
                named = {
                    # Polars writes views, which few of Arrow's functions take.
                    name: column.cast(pa.string()) if column.type == pa.string_view() else column
                    for name, column in zip(self.own_names, batch.columns, strict=True)
                    if name
                }
                yield RawBatch(pa.record_batch(named), counted_from("row", first))
                first += batch.num_rows


class Parquet(Columnar):
    """Splits are runs of row groups."""

    def _reader(self, stream: IO[bytes]) -> Any:
        # Arrow would call back into Python for each column, which costs more than a small file.
        if size_of(self.path) <= _WHOLE_BYTES:
            stream = pa.BufferReader(stream.read())
        return pyarrow.parquet.ParquetFile(stream)

    def _schema(self, file: Any) -> pa.Schema:
        return file.schema_arrow

    def splits(self, chunk_bytes: int) -> list[Split]:
        splits, start, first_row, size, rows = [], 0, 1, 0, 0
        with self.open() as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                size, rows = size + group.total_byte_size, rows + group.num_rows
                if size >= chunk_bytes or index == file.num_row_groups - 1:
                    splits.append(Split(start, index + 1 - start, first_row))
                    start, first_row, size, rows = index + 1, first_row + rows, 0, 0
        return splits

    def _batches(self, file: Any, split: Split) -> Iterator[pa.RecordBatch]:
        return self.batches(file, split)

    def batches(
        self, file: Any, split: Split, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        if not file.metadata.num_rows:
            return
        end = file.num_row_groups if split.length is None else split.start + split.length
        group = file.metadata.row_group(split.start)
        stored_row_bytes = group.total_byte_size // max(group.num_rows, 1)
        row_bytes = max(stored_row_bytes, 8 * len(self.own_names))
        rows = max(1, CHUNK_BYTES * self.chunks_in_a_piece // row_bytes)
        yield from file.iter_batches(rows, range(split.start, end), columns, use_threads=False)


def _in_chunks(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    step = max(1, CHUNK_BYTES * batch.num_rows // max(batch.get_total_buffer_size(), 1))
    return (batch.slice(start, step) for start in range(0, batch.num_rows, step))


class ORC(Columnar):
    def _reader(self, stream: IO[bytes]) -> Any:
        from pyarrow import orc

        return orc.ORCFile(stream)

    def _batches(self, file: Any, split: Split) -> Iterator[pa.RecordBatch]:
        for index in range(file.nstripes):
            yield from _in_chunks(file.read_stripe(index))


class Feather(Columnar):
    """Arrow's own format, as a file or as a stream."""

    def _reader(self, stream: IO[bytes]) -> Any:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        return pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)

    def _batches(self, file: Any, split: Split) -> Iterator[pa.RecordBatch]:
        is_file = isinstance(file, pa.ipc.RecordBatchFileReader)
        for batch in map(file.get_batch, range(file.num_record_batches)) if is_file else file:
            yield from _in_chunks(batch)
