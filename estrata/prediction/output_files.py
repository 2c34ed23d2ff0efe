"""Writes a table of predictions as CSV or Parquet."""

import base64
import contextlib
import json
import os
import sys
from collections.abc import Iterable
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from estrata import storage

# A spreadsheet runs a cell that begins like this, unless it is a number or a lone sign.
_FORMULA = r"^\s*[=+\-@\t\r]"
_HARMLESS = r"^([+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-])$"


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _as_one_cell(column: pa.Array) -> pa.Array:
    """Converts lists to JSON and bytes to base64, since CSV has neither."""
    if pa.types.is_binary(column.type):
        return pa.array(map(_base64, column.to_pylist()), pa.string())
    if not pa.types.is_list(column.type):
        return column
    cells = [json.dumps(cell, default=_base64, ensure_ascii=False) for cell in column.to_pylist()]
    return pa.array(cells, pa.string())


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


def write_batches(stream: IO[bytes], batches: Iterable[pa.RecordBatch], as_parquet: bool) -> int:
    count, writer = 0, None
    with contextlib.ExitStack() as stack:
        for batch in batches:
            if not as_parquet:
                names = _escape_formulas(pa.array(batch.schema.names)).to_pylist()
                columns = [_escape_formulas(_as_one_cell(column)) for column in batch.columns]
                batch = pa.record_batch(columns, names)
            if writer is None:
                cls = pyarrow.parquet.ParquetWriter if as_parquet else pyarrow.csv.CSVWriter
                writer = stack.enter_context(cls(stream, batch.schema))
            writer.write_batch(batch)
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
