"""Avro files, read with fastavro."""

import datetime
import functools
import io
import uuid
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from estrata.data.files.magic_bytes import open_decompressed
from estrata.data.files.records import Record, StreamedRecords
from estrata.errors import DataError

_EPOCH = datetime.datetime(1970, 1, 1)


def _time(nanoseconds: int, *schemas: Any) -> datetime.datetime:
    return _EPOCH + datetime.timedelta(microseconds=nanoseconds // 1000)


def _uuid(data: bytes, *schemas: Any) -> uuid.UUID:
    return uuid.UUID(bytes=data)


@functools.cache
def _fastavro() -> Any:
    """Imports fastavro, and adds its missing logical types and Arrow's zstandard codec."""
    import fastavro

    def zstandard_block(stream: IO[bytes]) -> io.BytesIO:
        block = fastavro.schemaless_reader(stream, "bytes")
        return io.BytesIO(pa.CompressedInputStream(pa.BufferReader(block), "zstd").read())

    fastavro.read.BLOCK_READERS["zstandard"] = zstandard_block
    readers: dict[str, Any] = fastavro.read.LOGICAL_READERS
    readers.setdefault("long-timestamp-nanos", _time)
    readers.setdefault("long-local-timestamp-nanos", _time)
    readers.setdefault("fixed-uuid", _uuid)
    return fastavro


class Avro(StreamedRecords):
    def _records(self) -> Iterator[tuple[Record, int]]:
        with open_decompressed(self.path, self.compression) as stream:
            try:
                for block in _fastavro().block_reader(stream):
                    for record in block:
                        if not isinstance(record, dict):
                            raise ValueError(f"it holds {type(record).__name__} values")
                        yield record, block.size // block.num_records
            except Exception as error:  # Each of Avro's codecs has errors of its own.
                if getattr(error, "errno", None):  # The disk or the store failed.
                    raise
                raise DataError(
                    f"{self.path} is truncated, or is not an Avro file of records: {error}."
                ) from None
