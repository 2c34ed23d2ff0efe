"""Parquet files."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from estrata import storage
from estrata.data.files import extreme_times
from estrata.data.files.columnar import Columnar
from estrata.data.files.formats import (
    CHUNK_BYTES,
    CopyableFormat,
    LocatedRecords,
    Positions,
    Split,
    tidy_name,
)
from estrata.data.files.remote import size_of

_SMALL_FILE_BYTES = 1 << 16  # Arrow reads this much anyway, to find the footer.
# Polars writes string and binary views, which few of Arrow's functions accept.
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class _Storage(NamedTuple):
    """The storage settings that a copy of a file's rows must keep."""

    schema: pa.Schema
    codec: str
    int96_columns: list[str]


def _int96_columns(file: pyarrow.parquet.ParquetFile) -> list[str]:
    return [column.path for column in file.schema if column.physical_type == "INT96"]


class Parquet(Columnar, CopyableFormat):
    """A split is a range of row groups. A record's position is its row number."""

    int96_unit = "us"  # Nanoseconds end in 2262, and Spark and Hive write 9999-12-31.

    def _reader(self, stream: IO[bytes]) -> Any:
        # Read a small file at once, since Arrow would call back into Python for each column.
        if size_of(self.path) <= _SMALL_FILE_BYTES:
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

    def _batches(
        self, file: Any, split: Split, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        if not file.metadata.num_rows:
            return
        end = file.num_row_groups if split.length is None else split.start + split.length
        group = file.metadata.row_group(split.start)
        stored_row_bytes = group.total_byte_size // max(group.num_rows, 1)
        row_bytes = max(stored_row_bytes, 8 * len(self.data_names))
        rows = max(1, CHUNK_BYTES * self.chunks_per_piece // row_bytes)
        int96 = _int96_columns(file) if self.int96_unit == "us" else []
        for batch in file.iter_batches(rows, range(split.start, end), columns, use_threads=False):
            for name in int96:
                if (index := batch.schema.get_field_index(name)) >= 0:
                    times = extreme_times.from_int96(batch.column(index))
                    batch = batch.set_column(index, batch.field(index), times)
            yield batch

    @functools.cached_property
    def _storage(self) -> _Storage:
        with self.open() as file:
            groups = file.num_row_groups
            codec = file.metadata.row_group(0).column(0).compression if groups else "SNAPPY"
            int96 = sorted({path.partition(".")[0] for path in _int96_columns(file)})
            return _Storage(file.schema_arrow, codec.replace("UNCOMPRESSED", "NONE"), int96)

    @property
    def layout(self) -> dict[str, Any]:
        columns = [f"{field.name}: {field.type}" for field in self._storage.schema]
        return {"format": "Parquet", "columns": columns}

    def _stored_batches(
        self, split: Split, columns: Sequence[str] | None
    ) -> Iterator[pa.RecordBatch]:
        with self.open() as file:
            for batch in self._batches(file, split, columns):
                fields = [f.with_type(_WITHOUT_VIEWS.get(f.type, f.type)) for f in batch.schema]
                yield batch.cast(pa.schema(fields)) if fields else batch

    def locate(self, split: Split, names: Sequence[str]) -> Iterator[LocatedRecords]:
        stems = {name.partition(".")[0] for name in names}
        needed = [n for n in self._storage.schema.names if tidy_name(n).partition(".")[0] in stems]
        first = split.first_line
        for batch in self._stored_batches(split, needed):
            rows = np.arange(first, first + batch.num_rows)
            columns = self.columns(batch, first)
            yield LocatedRecords({name: columns[name] for name in names}, rows, np.ones_like(rows))
            first += batch.num_rows

    def _take(self, rows: Positions, columns: Sequence[str] | None) -> pa.Table:
        taken, first = [], 1
        for batch in self._stored_batches(Split(), columns):
            inside = slice(*np.searchsorted(rows, [first, first + batch.num_rows]))
            taken.append(batch.take(rows[inside] - first))
            first += batch.num_rows
        return pa.Table.from_batches(taken)

    def fetch(self, starts: Positions, lengths: Positions) -> pa.Table:
        """Reads the rows, and INT96 times a second time in nanoseconds. `write` picks the unit."""
        records = self._take(starts, None)
        if int96 := self._storage.int96_columns:
            in_nanoseconds = copy.copy(self)
            in_nanoseconds.int96_unit = "ns"
            precise = in_nanoseconds._take(starts, int96)
            for name in precise.schema.names:
                records = records.append_column(name, precise[name])
        return records

    def write(self, path: str, records: pa.Table) -> None:
        schema, codec, int96 = self._storage
        table = records.select(range(len(schema))).cast(schema)
        appended = records.select(range(len(schema), records.num_columns))
        for name, precise in zip(appended.schema.names, appended.columns, strict=True):
            if precise.cast(table[name].type, safe=False).equals(table[name]):  # No overflow.
                index = table.schema.get_field_index(name)
                table = table.set_column(index, table.field(index).with_type(precise.type), precise)
        with storage.open_write(path) as file:
            pyarrow.parquet.write_table(
                table,
                file,
                compression=codec,
                use_deprecated_int96_timestamps=bool(int96),
                use_compliant_nested_type=False,  # True would rename a list's items.
            )
