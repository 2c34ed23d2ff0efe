"""Formats that Arrow reads as typed columns: their base class, ORC and Feather."""

import abc
import contextlib
import errno
import json
import uuid
from collections.abc import Iterator, Mapping
from typing import IO, Any

import pyarrow as pa

from estrata.columns.nested import add_field_columns
from estrata.data.files import extreme_times
from estrata.data.files.formats import (
    CHUNK_BYTES,
    Format,
    RawBatch,
    Split,
    checked_names,
    row_locator,
    tidy_name,
)
from estrata.data.files.records import Fields, Record
from estrata.data.files.remote import open_input
from estrata.errors import DataError

_JSON_ROWS = 20_000


def _extension(dtype: pa.DataType) -> str | None:
    return getattr(dtype, "extension_name", None)


def _usable(column: pa.Array) -> pa.Array:
    if _extension(column.type) == "arrow.uuid":
        stored = column.storage.to_pylist()
        return pa.array([each and str(uuid.UUID(bytes=each)) for each in stored], pa.string())
    # Polars writes string views, which few of Arrow's functions accept.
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
            no_rows = pa.record_batch([pa.nulls(0, dtype) for dtype in stored.types], stored.names)
            columns = add_field_columns(no_rows).schema
            dtypes = dict(zip(checked_names(self.path, columns.names), columns.types, strict=True))
            self._json = [name for name in dtypes if _extension(dtypes[name]) == "arrow.json"]
            # pandas stores its row numbers under such names.
            self.data_names = ["" if name.startswith("__index_level_") else name for name in dtypes]
            first = next(self._batches(file, Split()), no_rows) if self._json else no_rows
        self._fields = Fields(self.path, self._parsed(self._stored(first[:_JSON_ROWS]), 1))
        self.data_names += [name for name in self._fields.names if name not in dtypes]
        structs = [name for name, dtype in dtypes.items() if pa.types.is_struct(dtype)]
        self.objects, self.typed_numbers = [*structs, *self._fields.objects], self._fields.numbers

    @staticmethod
    def _stored(batch: pa.RecordBatch) -> dict[str, pa.Array]:
        batch = add_field_columns(batch)
        return dict(zip(map(tidy_name, batch.schema.names), batch.columns, strict=True))

    def _parsed(self, columns: Mapping[str, pa.Array], first_row: int) -> list[Record]:
        """Parses the JSON columns, into one record per row."""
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
        """Returns the stored columns and their nested fields, in types that `Column.read` takes."""
        stored = self._stored(batch)
        by_name = self._fields.columns(self._parsed(stored, first_row)) if self._json else {}
        by_name |= {name: _usable(stored[name]) for name in stored if name not in self._json}
        return {name: by_name[name] for name in self.data_names if name and name in by_name}

    def read_data(self, split: Split) -> Iterator[RawBatch]:
        with self.open() as file:
            first = split.first_line
            for batch in self._batches(file, split):
                named = self.columns(batch, first)
                yield RawBatch(pa.record_batch(named), row_locator("row", first))
                first += batch.num_rows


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
