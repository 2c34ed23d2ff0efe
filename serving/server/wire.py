"""Parses a protobuf message once its cost is known: two bytes of it can become two hundred."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from serving import memory
from serving.errors import RequestError

_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_OTHER_TAGS = bytes(byte for byte in range(256) if byte & 7 != _DELIMITED)
_OBJECT_BYTES = 200
# A whole number of one byte takes eight, in a list that is copied each time it doubles.
_NUMBER_BYTES = 32
_COPIED = (
    FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_STRING,
    FieldDescriptor.TYPE_FLOAT,
    FieldDescriptor.TYPE_DOUBLE,
)
# Up to this size an overestimate does no harm, and is much quicker than a look at each field.
_SHORT = 1 << 15
_DEEPEST = 16


def _varint(raw: bytes, place: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for count, byte in enumerate(raw[place : place + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, place + count + 1
    raise DecodeError("a number has no end")


def _charge(raw: bytes, place: int, end: int, message: Any, depth: int = 0) -> None:
    """Charges long fields, such as an image, one by one, and the rest at their worst case."""
    first, seen = place, 0
    while end - place > _SHORT and depth < _DEEPEST and seen < 256 + (place - first) // 128:
        seen += 1
        tag, place = _varint(raw, place)
        size = _FIXED_SIZES.get(tag & 7, 0)
        if tag & 7 == _VARINT:
            _, place = _varint(raw, place)
        elif tag & 7 == _DELIMITED:
            size, place = _varint(raw, place)
        start, place = place, place + size
        if place > end:
            raise DecodeError("a field is cut short")
        field = message.fields_by_number.get(tag >> 3)
        if field and field.message_type:
            memory.charge(_OBJECT_BYTES)
            _charge(raw, start, place, field.message_type, depth + 1)
        else:
            is_copied = field is None or field.type in _COPIED
            memory.charge(_OBJECT_BYTES + size * (3 if is_copied else _NUMBER_BYTES))
    memory.charge(_NUMBER_BYTES * (end - place))
    memory.charge(_OBJECT_BYTES * len(raw[place:end].translate(None, _OTHER_TAGS)))


def parse(raw: bytes, kind: Any) -> Any:
    try:
        _charge(raw, 0, len(raw), kind.DESCRIPTOR)
        return kind.FromString(raw)
    except DecodeError as error:
        raise RequestError(f"The request is not a {kind.DESCRIPTOR.name}: {error}") from None
