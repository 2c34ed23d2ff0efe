"""Reads and writes estrata's intermediate Arrow and Parquet files, and serialises batches."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from estrata import storage
from estrata.columns.arrow import from_frame
from estrata.errors import DataError
from estrata.types import Rows

_SAMPLED_ROWS = 200


def write_arrow(path: str, rows: pa.RecordBatch) -> None:
    codec = None  # An uncompressed file is memory-mapped, so unused cells are never read.
    if storage.is_remote(path):
        codec = "zstd"
    elif not all(pa.types.is_primitive(t) or pa.types.is_dictionary(t) for t in rows.schema.types):
        codec = "lz4"
    options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
    with (
        storage.open_write(path) as file,
        pa.ipc.new_file(file, rows.schema, options=options) as writer,
    ):
        writer.write_batch(rows)


def read_arrow(path: str) -> pa.RecordBatch:
    if storage.is_remote(path):
        return pa.ipc.open_file(pa.py_buffer(storage.read_bytes(path))).get_batch(0)
    with pa.memory_map(os.fsencode(path)) as file:
        return pa.ipc.open_file(file).get_batch(0)


@contextlib.contextmanager
def frame_as_file(frame: Any) -> Iterator[str]:
    """Yields a pandas DataFrame as a temporary file, so that the usual file reader parses it."""
    import pandas as pd
    import pyarrow.feather

    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"Expected a pandas DataFrame, not {type(frame).__name__}.")
    with tempfile.TemporaryDirectory(prefix="estrata-") as folder:
        path = os.path.join(folder, "frame.arrow")
        pyarrow.feather.write_feather(from_frame(frame), path, "uncompressed")
        yield path


def to_bytes(rows: Rows) -> bytes:
    """Serialises rows as a Beam element. Pickling is many times slower per column."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write(rows)
    return bytes(sink.getvalue())


def from_bytes(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def read_parquet(path: str, without: Collection[str] = (), encoded: Sequence[str] = ()) -> pa.Table:
    """Reads all columns but `without`. The text columns in `encoded` stay dictionary-encoded."""
    source = pa.BufferReader(storage.read_bytes(path))
    file = pyarrow.parquet.ParquetFile(source, read_dictionary=encoded)
    names = [name for name in file.schema_arrow.names if name not in without] if without else None
    return file.read(names, use_threads=False)


def _suits_dictionary(values: pa.Array | pa.ChunkedArray) -> bool:
    """False for numbers that seldom repeat, which a dictionary makes slower but no smaller."""
    if not pa.types.is_primitive(values.type):
        return True
    return 2 * len(values[:_SAMPLED_ROWS].unique()) <= _SAMPLED_ROWS


def write_parquet(path: str, rows: pa.Table | pa.RecordBatch) -> None:
    with storage.open_write(path) as file:
        encoded = [name for name in rows.schema.names if _suits_dictionary(rows.column(name))]
        pyarrow.parquet.write_table(
            pa.table(rows), file, use_dictionary=encoded, write_statistics=False
        )
