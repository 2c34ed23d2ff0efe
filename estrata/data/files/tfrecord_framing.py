"""Splits a TFRecord file into records. TensorFlow's readers would download it at each opening."""

import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np

from estrata.data.files.magic_bytes import has_record_length, masked, open_unpacked
from estrata.errors import DataError

FRAME_BYTES = 16  # Around a record: its length, and two checksums.
_READ_BYTES = 1 << 20
_length_at: Any = struct.Struct("<Q").unpack_from


def _whole_records(data: bytes) -> tuple[list[bytes], list[int]]:
    """The records that end within `data`, and where the frame of each begins; then the next's."""
    records, starts, start, last = [], [0], 0, len(data) - FRAME_BYTES
    while start <= last and (length := _length_at(data, start)[0]) <= last - start:
        records.append(data[start + 12 : start + 12 + length])
        start += length + FRAME_BYTES
        starts.append(start)
    return records, starts


def _checksums(texts: list[bytes]) -> Any:
    return masked(np.fromiter(map(google_crc32c.value, texts), np.int64, len(texts)))


def _count_intact(data: bytes, records: list[bytes], starts: list[int]) -> int:
    """How many records come before the first that fails a checksum."""
    if not records:
        return 0
    bounds = np.array(starts)
    words: Any = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))  # One from every byte on.
    lengths, inverse = np.unique(np.diff(bounds) - FRAME_BYTES, return_inverse=True)
    of_lengths = _checksums([length.to_bytes(8, "little") for length in lengths.tolist()])
    is_wrong = of_lengths[inverse] != words[bounds[:-1] + 8]
    is_wrong |= _checksums(records) != words[bounds[1:] - 4]
    return int(is_wrong.argmax()) if is_wrong.any() else len(records)


def tf_records(path: str, compression: str | None) -> Iterator[bytes]:
    count, data, wanted = 0, b"", _READ_BYTES
    with open_unpacked(path, compression) as stream:
        while more := stream.read(wanted):
            data += more
            records, starts = _whole_records(data)
            intact = _count_intact(data, records, starts)
            yield from records[:intact]
            count, data = count + intact, data[starts[intact] :]
            if intact < len(records) or (len(data) >= 12 and not has_record_length(data)):
                break
            wanted = max(_READ_BYTES, len(data))
    if data:
        raise DataError(f"{path} is truncated or damaged at record {count + 1}.")
