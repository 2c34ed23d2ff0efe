"""Encodes a list as one delimited string, because a SavedModel's inputs are dense tensors."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.arrow import cast_to_text, decode_values, is_list, match_names
from estrata.columns.cells import SPACES
from estrata.errors import ServingError

# The output that names the list inputs, in the signature that describes the inputs' formats.
LISTS_KEY = "lists"
ITEM_SEPARATOR = "\x02"  # As in Hive's text files.
BLANKS = rf"(?:{SPACES}|\x00)+"  # NUL counts too: TensorFlow drops one from a constant's end.
DOUBLE_QUOTED, SINGLE_QUOTED = r'(?:[^"\\]|\\.)*', r"(?:[^'\\]|\\.)*"
_ITEM = rf""""{DOUBLE_QUOTED}"|'{SINGLE_QUOTED}'|[-+.\deE]|null|None|nan|NaN|true|false"""
# A list as JSON, Python or NumPy writes it, once its whitespace is plain spaces.
BRACKETED = rf"^[ {ITEM_SEPARATOR}]*\[(?:{_ITEM}|[ ,])*\][ {ITEM_SEPARATOR}]*$"
# Matches an escape such as \n or \u00e9, which dropping the backslash would not decode.
HAS_ESCAPE = r"[^\\](?:\\\\)*\\[bfnrtuUx]"

_ESCAPE = re.compile(r"\\(u[\da-fA-F]{4}|x[\da-fA-F]{2}|U00(?:0[\da-f]|10)[\da-f]{4}|.)", re.ASCII)
_CONTROLS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))


def _decode_escape(escape: re.Match[str]) -> str:
    code = escape[1]
    character = chr(int(code[1:], 16)) if code[1:] else _CONTROLS.get(code, code)
    return "\\" + character if character in "\\\"'" else character


def _unescape(cell: str) -> str:
    # The round trip through UTF-16 joins surrogate pairs, which JSON uses for emoji.
    utf16 = _ESCAPE.sub(_decode_escape, cell).encode("utf-16-le", "surrogatepass")
    return utf16.decode("utf-16-le", "replace")


def to_text(values: pa.Array) -> pa.Array:
    """Converts Arrow lists, or lists written as text, to text that an export can split."""
    if is_list(values.type):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        items = cast_to_text(decode_values(values.flatten())).fill_null("")
        offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
        return pc.binary_join(pa.ListArray.from_arrays(offsets, items), ITEM_SEPARATOR)
    text = cast_to_text(decode_values(values))
    if not pc.match_substring(text, "\\").true_count:
        return text
    spaced = pc.replace_substring_regex(text, BLANKS, " ")
    is_bracketed = pc.match_substring_regex(spaced, BRACKETED).fill_null(False)
    plain = map(_unescape, text.filter(is_bracketed).to_pylist())
    return pc.replace_with_mask(text, is_bracketed, pa.array(plain, pa.string()))


def with_lists_as_text(rows: pa.Table, names: Collection[str]) -> pa.Table:
    for name, column in match_names(names, rows.schema.names).items():
        try:
            text = to_text(rows[column].combine_chunks())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise ServingError(
                f"Column {name!r} holds {rows[column].type}, not lists of text or whole numbers."
            ) from None
        rows = rows.set_column(rows.schema.get_field_index(column), column, text)
    return rows
