"""Writes a table of predictions as CSV or Parquet."""

import base64
import contextlib
import functools
import json
import os
import sys
from collections.abc import Iterable
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from estrata import storage
from estrata.columns.arrow import decode_values, is_list, is_nested
from estrata.errors import DataError

# A spreadsheet runs a cell that begins like this, unless it is a number or a lone sign.
_FORMULA = r"^\s*[=+\-@\t\r]"
_HARMLESS = r"^([+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-])$"


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _as_json(column: pa.Array) -> pa.Array:
    """Returns each cell as `json.dumps` writes it, without a call for each row of a list."""
    dump = functools.partial(json.dumps, default=_as_text, ensure_ascii=False)
    if is_list(column.type):
        offsets = np.append(0, np.cumsum(pc.list_value_length(column).fill_null(0)))
        items = pa.ListArray.from_arrays(offsets.astype(np.int32), _as_json(column.flatten()))
        cells = pc.binary_join_element_wise("[", pc.binary_join(items, ", "), "]", "")
        return pc.if_else(column.is_null(), "null", cells)
    if len(column) and (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        return pc.split_pattern(pa.array([dump(column.to_pylist())[1:-1]]), ", ").flatten()
    if is_nested(column.type):
        return pa.array(map(dump, column.to_pylist()), pa.string())
    encoded = decode_values(column).dictionary_encode(null_encoding="encode")
    return pa.array(map(dump, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _as_one_cell(column: pa.Array) -> pa.Array:
    """Converts lists and objects to JSON, and bytes to base64, since CSV has none of them."""
    if column.type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(
        column.type
    ):
        cells = [None if cell is None else _as_text(cell) for cell in column.to_pylist()]
        return pa.array(cells, pa.string())
    if is_nested(column.type):
        return pc.if_else(column.is_null(), None, _as_json(column))
    return column


def _escape_formulas(text: pa.Array) -> pa.Array:
    """Puts an apostrophe before text that a spreadsheet would run."""
    if text.type not in (pa.string(), pa.large_string()):
        return text
    text = text.cast(pa.string())
    if not pc.match_substring_regex(pc.unique(text), _FORMULA).true_count:
        return text
    is_formula = pc.match_substring_regex(text, _FORMULA)
    risky = pc.and_not(is_formula, pc.match_substring_regex(text, _HARMLESS))
    return pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)


def _as_type(name: str, column: pa.Array, wanted: pa.DataType) -> pa.Array:
    """Gives a column the type of its first batch. A copied column's may change between files."""
    if is_list(wanted) and not is_nested(column.type):
        offsets = np.append(0, np.cumsum(column.is_valid())).astype(np.int32)
        column = pa.ListArray.from_arrays(offsets, column.drop_null())
    try:
        return column.cast(wanted)
    except pa.ArrowException:
        raise DataError(
            f"The column {name!r} holds {wanted} and then {column.type}, but a Parquet column has "
            "one type. Write CSV instead."
        ) from None


def write_batches(stream: IO[bytes], batches: Iterable[pa.RecordBatch], as_parquet: bool) -> int:
    count, writer = 0, None
    with contextlib.ExitStack() as stack:
        for number, batch in enumerate(batches):
            if as_parquet:
                if writer is None:
                    writer = stack.enter_context(
                        pyarrow.parquet.ParquetWriter(stream, batch.schema)
                    )
                columns = [_as_type(f.name, batch.column(f.name), f.type) for f in writer.schema]
                writer.write_batch(pa.record_batch(columns, writer.schema))
            else:
                names = _escape_formulas(pa.array(batch.schema.names)).to_pylist()
                columns = [_escape_formulas(_as_one_cell(column)) for column in batch.columns]
                options = pyarrow.csv.WriteOptions(include_header=not number)
                pyarrow.csv.write_csv(pa.record_batch(columns, names), stream, options)
            count += batch.num_rows
    return count


def write_output(output: str, batches: Iterable[pa.RecordBatch]) -> int:
    """Writes the batches and counts their rows. After an error, no partial file is left."""
    as_parquet = output.lower().endswith(".parquet")
    if output == "-":
        return write_batches(sys.stdout.buffer, batches, as_parquet)
    # Renaming a finished file over a device or a pipe would replace it.
    is_stream = os.path.exists(output) and not os.path.isfile(output)
    with open(output, "wb") if is_stream else storage.open_write(output) as stream:
        return write_batches(stream, batches, as_parquet)
