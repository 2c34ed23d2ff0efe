"""Formats that Arrow reads as typed columns: Parquet, ORC and Feather."""

import abc
import contextlib
import errno
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from estrata.columns.nested import with_fields
from estrata.data.files import extreme_times
from estrata.data.files.fields import Fields, Record
from estrata.data.files.formats import (
    CHUNK_BYTES,
    Format,
    RawBatch,
    Split,
    checked_names,
    counted_from,
    tidy_name,
)
from estrata.data.files.remote import open_input, size_of
from estrata.errors import DataError

_JSON_ROWS = 20_000
_WHOLE_BYTES = 1 << 16  # Arrow reads this much anyway, to find the footer.


def _extension(kind: pa.DataType) -> str | None:
    return getattr(kind, "extension_name", None)


def _usable(column: pa.Array) -> pa.Array:
    if _extension(column.type) == "arrow.uuid":
        stored = column.storage.to_pylist()
        return pa.array([each and str(uuid.UUID(bytes=each)) for each in stored], pa.string())
    # Polars writes views, which few of Arrow's functions take.
    return column.cast(pa.string()) if column.type == pa.string_view() else column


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
            kinds = dict(zip(checked_names(self.path, columns.names), columns.types, strict=True))
            self._json = [name for name, kind in kinds.items() if _extension(kind) == "arrow.json"]
            # Those that begin so are the row numbers that pandas adds.
            self.own_names = ["" if name.startswith("__index_level_") else name for name in kinds]
            first = next(self._batches(file, Split()), no_rows) if self._json else no_rows
        self._fields = Fields(self.path, self._parsed(self._stored(first[:_JSON_ROWS]), 1))
        self.own_names += [name for name in self._fields.names if name not in kinds]
        structs = [name for name, kind in kinds.items() if pa.types.is_struct(kind)]
        self.objects, self.typed_numbers = [*structs, *self._fields.objects], self._fields.numbers

    @staticmethod
    def _stored(batch: pa.RecordBatch) -> dict[str, pa.Array]:
        batch = with_fields(batch)
        return dict(zip(map(tidy_name, batch.schema.names), batch.columns, strict=True))

    def _parsed(self, columns: Mapping[str, pa.Array], first_row: int) -> list[Record]:
        """The values of the JSON columns."""
        texts = {name: columns[name].storage.to_pylist() for name in self._json if name in columns}
        records: list[Record] = []
        for row, cells in enumerate(zip(*texts.values(), strict=True), first_row):
            records.append({})
            for name, text in zip(texts, cells, strict=True):
                try:
                    records[-1][name] = json.loads(text or "null")
                except (ValueError, RecursionError):
                    raise DataError(
                        f"{self.path}, row {row}: column {name!r} holds {text[:80]!r}, which is "
                        "not JSON or is nested too deeply. Correct it."
                    ) from None
        return records

    def columns(self, batch: pa.RecordBatch, first_row: int) -> dict[str, pa.Array]:
        """Stored columns and their fields, in types that the kinds can read."""
        stored = self._stored(batch)
        found = self._fields.columns(self._parsed(stored, first_row)) if self._json else {}
        found |= {name: _usable(stored[name]) for name in stored if name not in self._json}
        return {name: found[name] for name in self.own_names if name and name in found}

    def read_own(self, split: Split) -> Iterator[RawBatch]:
        with self.open() as file:
            first = split.first_line
            for batch in self._batches(file, split):
                named = self.columns(batch, first)
                yield RawBatch(pa.record_batch(named), counted_from("row", first))
                first += batch.num_rows


class Parquet(Columnar):
    """Splits are runs of row groups."""

    int96_unit = "us"  # Nanoseconds end in 2262, and Spark and Hive write 9999-12-31.

    def _reader(self, stream: IO[bytes]) -> Any:
        # Arrow would call back into Python for each column, which costs more than a small file.
        if size_of(self.path) <= _WHOLE_BYTES:
            stream = pa.BufferReader(stream.read())
        return pyarrow.parquet.ParquetFile(stream, coerce_int96_timestamp_unit=self.int96_unit)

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
        int96 = int96_columns(file) if self.int96_unit == "us" else []
        for batch in file.iter_batches(rows, range(split.start, end), columns, use_threads=False):
            for name in int96:
                if (place := batch.schema.get_field_index(name)) >= 0:
                    times = extreme_times.from_int96(batch.column(place))
                    batch = batch.set_column(place, batch.field(place), times)
            yield batch


def int96_columns(file: pyarrow.parquet.ParquetFile) -> list[str]:
    return [column.path for column in file.schema if column.physical_type == "INT96"]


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

    def columns(self, batch: pa.RecordBatch, first_row: int) -> dict[str, pa.Array]:
        return {
            name: extreme_times.from_orc(column) if pa.types.is_timestamp(column.type) else column
            for name, column in super().columns(batch, first_row).items()
        }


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
