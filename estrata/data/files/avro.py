"""The parts of Avro's specification that fastavro lacks, or needs another package for."""

import datetime
import functools
import io
import uuid
from typing import IO, Any

import pyarrow as pa

_EPOCH = datetime.datetime(1970, 1, 1)


def _time(nanoseconds: int, *schemas: Any) -> datetime.datetime:
    return _EPOCH + datetime.timedelta(microseconds=nanoseconds // 1000)


def _uuid(data: bytes, *schemas: Any) -> uuid.UUID:
    return uuid.UUID(bytes=data)


@functools.cache
def library() -> Any:
    """fastavro, with those parts."""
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
