"""The rows that go into an export, and the table of predictions that comes out."""

import base64
import contextlib
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from estrata import storage
from estrata.columns.arrow import match_names
from estrata.data.files import reader, small_files
from estrata.data.prefetch import ahead
from estrata.errors import DataError
from estrata.prediction.outputs import OutputSpec
from estrata.prediction.read_progress import advancing, total_bytes
from estrata.prediction.saved_model import SavedModel
from estrata.progress import Progress
from trainer.data.schema import Schema

# What a spreadsheet would run: these openings, unless the cell is a number or a lone sign.
_FORMULA = r"^\s*[=+\-@\t\r]"
_HARMLESS = r"^([+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-])$"


def open_for_prediction(schema: Schema, path: str, options: Mapping[str, Any]) -> reader.Table:
    file = reader.open_for(schema, path, options)
    if schema.key and match_names([schema.key.name], file.names):
        return reader.Table(file, [schema.key, *schema.features])
    return reader.Table(file, schema.features)


def open_all(
    schema: Schema, paths: Sequence[str], options: Mapping[str, Any]
) -> list[reader.Table]:
    tables = [open_for_prediction(schema, path, options) for path in paths]
    if len({len(table.columns) for table in tables}) > 1:
        raise DataError("Some of the files have the key column and some do not.")
    return tables


def _has_only_features(table: reader.Table) -> bool:
    """Then a row of empty cells is a row to predict."""
    return len([name for name in table.file.names if name]) == len(table.columns)


def read_rows(
    table: reader.Table, split: reader.Split = reader.Split(), coded: Collection[str] = ()
) -> Iterator[pa.RecordBatch]:
    for batch, _ in table.read(split, _has_only_features(table), coded):
        if batch.num_rows:
            yield batch


def read_small_files(
    tables: Sequence[reader.Table], progress: Progress | None
) -> Iterator[pa.RecordBatch]:
    for reads in small_files.read_together(tables, _has_only_features):
        if (rows := small_files.joined(reads)).num_rows:
            if progress:
                progress.advance(rows.num_rows, 0)
            yield rows
    if progress:
        progress.advance(0, total_bytes([table.file.path for table in tables]))


def predictions(spec: OutputSpec, model: SavedModel, rows: pa.RecordBatch) -> pa.RecordBatch:
    return spec.with_key(spec.columns(model.run_rows(rows)), rows)


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _as_one_cell(column: pa.Array) -> pa.Array:
    """CSV has no lists and no bytes, so they are written as JSON and as base 64."""
    if pa.types.is_binary(column.type):
        return pa.array(map(_base64, column.to_pylist()), pa.string())
    if not pa.types.is_list(column.type):
        return column
    return pa.array(
        [json.dumps(cell, default=_base64, ensure_ascii=False) for cell in column.to_pylist()],
        pa.string(),
    )


def _as_plain_text(text: pa.Array) -> pa.Array:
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
                names = _as_plain_text(pa.array(batch.schema.names)).to_pylist()
                columns = [_as_plain_text(_as_one_cell(column)) for column in batch.columns]
                batch = pa.record_batch(columns, names)
            if writer is None:
                kind = pyarrow.parquet.ParquetWriter if as_parquet else pyarrow.csv.CSVWriter
                writer = stack.enter_context(kind(stream, batch.schema))
            writer.write_batch(batch)
            count += batch.num_rows
    return count


def write_output(output: str, batches: Iterable[pa.RecordBatch]) -> int:
    """Returns the number of rows. A file appears only if every row could be made."""
    as_parquet, batches = output.lower().endswith(".parquet"), ahead(batches)
    if output == "-":
        return write_batches(sys.stdout.buffer, batches, as_parquet)
    # Renaming a finished file over a device or a pipe would replace it.
    is_stream = os.path.exists(output) and not os.path.isfile(output)
    with open(output, "wb") if is_stream else storage.open_write(output) as stream:
        return write_batches(stream, batches, as_parquet)


def read_all(
    schema: Schema,
    paths: Sequence[str],
    options: Mapping[str, Any],
    progress: Progress | None = None,
    coded: Collection[str] = (),
) -> Iterator[pa.RecordBatch]:
    tables = open_all(schema, paths, options)
    is_empty = True
    for run in small_files.bundles(paths):
        if len(run) > 1:
            batches = read_small_files(tables[run.start : run.stop], progress)
        else:
            table = tables[run.start]
            batches = advancing(progress, read_rows(table, coded=coded), table.file)
        for rows in batches:
            is_empty = False
            yield rows
    if is_empty:
        raise DataError(f"{paths[0]} has no rows.")
