"""Serializes columns as `tf.Example`s, in protobuf's wire format, with no Python work per row."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_BYTES = pa.large_binary()
_LIST_FIELDS = {"O": 1, "f": 2, "i": 3}  # A `Feature`'s bytes_list, float_list and int64_list.


def _header(field: int, size: int) -> bytes:
    """Returns the tag and the length that come before a field of `size` bytes."""
    octets = [field << 3 | 2]
    while size > 127:
        octets.append(size & 127 | 128)
        size >>= 7
    return bytes([*octets, size])


def _entry_header(name: str, kind: str, size: int) -> bytes:
    """Returns what comes before a feature's values in the map. With no value, it is left out."""
    if not size:
        return b""
    header = b"" if kind == "O" else _header(1, size)  # Numbers are packed into one field.
    header = _header(_LIST_FIELDS[kind], len(header) + size) + header
    key = name.encode()
    header = _header(1, len(key)) + key + _header(2, len(header) + size) + header
    return _header(1, len(header) + size) + header


def _headers(bodies: pa.Array, header_of: Callable[[int], bytes]) -> pa.Array:
    """A header depends only on its body's size, so each distinct one is built once."""
    sizes = pc.binary_length(bodies).dictionary_encode()
    return pa.array(map(header_of, sizes.dictionary.to_pylist()), _BYTES).take(sizes.indices)


def _joined(*parts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, pa.scalar(b"", _BYTES))


def _as_field(bodies: pa.Array) -> pa.Array:
    return _joined(_headers(bodies, functools.partial(_header, 1)), bodies)


def _varints(integers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the integers' bytes, seven bits in each, and the offset of each integer."""
    unsigned = integers.astype(np.int64).view(np.uint64)
    shifts = np.arange(0, max(int(unsigned.max(initial=0)).bit_length(), 1), 7, dtype=np.uint64)
    octets = np.empty((len(unsigned), len(shifts)), np.uint8)
    sizes = np.ones(len(unsigned), np.int64)
    for index, shift in enumerate(shifts):
        rest = unsigned >> shift
        has_more = rest > 127
        octets[:, index] = rest.astype(np.uint8) | has_more.view(np.uint8) << 7
        sizes += has_more
    return octets[np.arange(len(shifts)) < sizes[:, None]], np.append(0, np.cumsum(sizes))


def _values_by_row(flat: np.ndarray, starts: np.ndarray) -> pa.Array:
    if flat.dtype.kind == "O":
        fields = _as_field(pa.array(flat, _BYTES))
        return pc.binary_join(pa.LargeListArray.from_arrays(starts, fields), pa.scalar(b"", _BYTES))
    if flat.dtype.kind == "f":
        data, offsets = flat.astype("<f4"), starts * 4
    else:
        data, value_offsets = _varints(flat)
        offsets = value_offsets[starts]
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(_BYTES, len(starts) - 1, buffers)


def serialize(features: Mapping[str, tuple[np.ndarray, np.ndarray]], rows: int) -> pa.Array:
    """Returns a serialized `tf.Example` for each row.

    Args:
        features: For each feature, all the rows' values, and the `rows + 1` int64 offsets at which
            the rows start. The values are floats, integers, or bytes in an object array.
        rows: The number of rows.

    Example:
        serialize({"ids": (np.array([4, 5, 6]), np.array([0, 2, 3]))}, rows=2)
    """
    parts = [pa.repeat(pa.scalar(b"", _BYTES), rows)]
    for name, (flat, starts) in features.items():
        values = _values_by_row(flat, starts)
        parts += [_headers(values, functools.partial(_entry_header, name, flat.dtype.kind)), values]
    return _as_field(_joined(*parts))
