"""Parses a protobuf message once its cost is known: two bytes of it can become two hundred."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from serving import memory
from serving.errors import RequestError

_VARINT, _DELIMITED = 0, 2  # Wire types, which are a tag's lowest three bits.
_FIXED_SIZES = {1: 8, 5: 4}  # The bytes of each other wire type.
_OTHER_TAGS = bytes(byte for byte in range(256) if byte & 7 != _DELIMITED)
_OBJECT_BYTES = 200
# A one-byte integer takes eight bytes once parsed, in a list that is copied each time it doubles.
_NUMBER_BYTES = 32
_COPIED = (
    FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_STRING,
    FieldDescriptor.TYPE_FLOAT,
    FieldDescriptor.TYPE_DOUBLE,
)
# Up to this size an overestimate does no harm, and is much quicker than a look at each field.
_SHORT_SIZE = 1 << 15
_MAX_DEPTH = 16


def _varint(raw: bytes, offset: int) -> tuple[int, int]:
    """Returns the varint at `offset`, and the offset after it."""
    number = 0
    for count, byte in enumerate(raw[offset : offset + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, offset + count + 1
    raise DecodeError("a number has no end")


def _reserve(raw: bytes, offset: int, end: int, message: Any, depth: int = 0) -> None:
    """Reserves for long fields, such as an image, one by one, and the rest at their worst case."""
    first, fields = offset, 0
    while end - offset > _SHORT_SIZE and depth < _MAX_DEPTH:
        if fields >= 256 + (offset - first) // 128:  # Too many short fields to go through.
            break
        fields += 1
        tag, offset = _varint(raw, offset)
        size = _FIXED_SIZES.get(tag & 7, 0)
        if tag & 7 == _VARINT:
            _, offset = _varint(raw, offset)
        elif tag & 7 == _DELIMITED:
            size, offset = _varint(raw, offset)
        start, offset = offset, offset + size
        if offset > end:
            raise DecodeError("a field is cut short")
        field = message.fields_by_number.get(tag >> 3)
        if field and field.message_type:
            memory.reserve(_OBJECT_BYTES)
            _reserve(raw, start, offset, field.message_type, depth + 1)
        else:
            is_copied = field is None or field.type in _COPIED
            memory.reserve(_OBJECT_BYTES + size * (3 if is_copied else _NUMBER_BYTES))
    memory.reserve(_NUMBER_BYTES * (end - offset))
    memory.reserve(_OBJECT_BYTES * len(raw[offset:end].translate(None, _OTHER_TAGS)))


def parse(raw: bytes, proto: Any) -> Any:
    try:
        _reserve(raw, 0, len(raw), proto.DESCRIPTOR)
        return proto.FromString(raw)
    except DecodeError as error:
        raise RequestError(f"The request is not a {proto.DESCRIPTOR.name}: {error}") from None
