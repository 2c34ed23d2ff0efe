"""`estrata predict`: streams files through an export, in order."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from estrata import storage
from serving.columns import matched
from serving.saved_model import (
    SavedModel,
    is_saved_model,
    read_record,
    versions_under,
)
from trainer.data.files import reader
from trainer.data.files.finding import find_files
from trainer.data.schema import Schema
from trainer.errors import DataError, JobError
from trainer.runs.folder import read_result, require_result
from trainer.runs.outputs import require_room_for_predictions
from trainer.runs.recognition import RESULT, SEARCH_INDEX

# What a spreadsheet would run: these openings, unless the cell is a number or a lone sign.
_FORMULA = r"^\s*[=+\-@\t\r]"
_HARMLESS = r"^([+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-])$"


def find_export(path: str) -> str:
    """Accepts a SavedModel, a folder of numbered versions, or a job folder."""
    if is_saved_model(path):
        return path
    if storage.is_folder(path) and (result := read_result(path)):
        return os.path.join(path, result["export_dir"])
    if whole := [version for version in versions_under(path).values() if is_saved_model(version)]:
        return whole[-1]
    if storage.exists(os.path.join(path, RESULT)):
        require_result(path)  # Says what is wrong with it.
    raise JobError(f"{path} is not a SavedModel, a folder of versions or a finished job folder.")


def export_schema(export_dir: str) -> Schema:
    record = read_record(export_dir)
    if record is None:
        raise JobError(
            f"{export_dir} was not exported by an estrata job, so its columns are unknown."
        )
    return Schema.model_validate(record["schema"])


def open_for_prediction(schema: Schema, path: str, options: Mapping[str, Any]) -> reader.Table:
    file = reader.open_for(schema, path, options)
    if schema.key and matched([schema.key.name], file.names):
        return reader.Table(file, [schema.key, *schema.features])
    return reader.Table(file, schema.features)


def read_rows(
    table: reader.Table, split: reader.Split = reader.Split()
) -> Iterator[pa.RecordBatch]:
    # Where a file holds nothing but features, a row of empty cells is a row to predict.
    only_features = len([name for name in table.file.names if name]) == len(table.columns)
    for batch, _ in table.read(split, keep_blank_rows=only_features):
        if batch.num_rows:
            yield batch


def output_columns(
    schema: Schema, rows: pa.RecordBatch, outputs: Mapping[str, np.ndarray]
) -> pa.RecordBatch:
    batch = schema.head.output_columns(outputs)
    if schema.key and schema.key.name in rows.schema.names:
        return batch.add_column(0, schema.key.name, rows.column(schema.key.name))
    return batch


def _as_plain_text(text: pa.Array) -> pa.Array:
    text = text.cast(pa.string())
    risky = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS)
    )
    return pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)


def write_batches(stream: IO[bytes], batches: Iterable[pa.RecordBatch], as_parquet: bool) -> int:
    count, writer = 0, None
    with contextlib.ExitStack() as stack:
        for batch in batches:
            if not as_parquet:
                columns = [
                    _as_plain_text(c) if c.type in (pa.string(), pa.large_string()) else c
                    for c in batch.columns
                ]
                batch = pa.record_batch(
                    columns, _as_plain_text(pa.array(batch.schema.names)).to_pylist()
                )
            if writer is None:
                kind = pyarrow.parquet.ParquetWriter if as_parquet else pyarrow.csv.CSVWriter
                writer = stack.enter_context(kind(stream, batch.schema))
            writer.write_batch(batch)
            count += batch.num_rows
    return count


def write_output(output: str, batches: Iterable[pa.RecordBatch]) -> int:
    """Returns the number of rows. A file appears only if every row could be made."""
    as_parquet = output.lower().endswith(".parquet")
    if output == "-":
        return write_batches(sys.stdout.buffer, batches, as_parquet)
    # Renaming a finished file over a device or a pipe would replace it.
    is_stream = os.path.exists(output) and not os.path.isfile(output)
    with open(output, "wb") if is_stream else storage.open_write(output) as stream:
        return write_batches(stream, batches, as_parquet)


def read_all(
    schema: Schema, paths: Sequence[str], options: Mapping[str, Any]
) -> Iterator[pa.RecordBatch]:
    tables = [open_for_prediction(schema, path, options) for path in paths]
    if len({len(table.columns) for table in tables}) > 1:
        raise DataError("Some of the files have the key column and some do not.")
    is_empty = True
    for rows in (rows for table in tables for rows in read_rows(table)):
        is_empty = False
        yield rows
    if is_empty:
        raise DataError(f"{paths[0]} has no rows.")


def predict(model_path: str, data: Sequence[str], output: str, options: Mapping[str, Any]) -> int:
    paths = find_files(data)
    is_search = storage.is_folder(model_path) and not read_result(model_path)
    if is_search and storage.exists(os.path.join(model_path, SEARCH_INDEX)):
        from trainer.prediction.routing import read_index, routed_predictions

        index = read_index(model_path)
        learnt_from = [source.path for source in index.sources["train"]] if index else []
        require_room_for_predictions(output, [*paths, *learnt_from], {})
        return write_output(output, routed_predictions(model_path, paths, options))
    export_dir = find_export(model_path)
    schema = export_schema(export_dir)
    require_room_for_predictions(output, paths, read_record(export_dir) or {})
    model = SavedModel(export_dir)
    batches = read_all(schema, paths, options)
    return write_output(
        output, (output_columns(schema, rows, model.run_rows(rows)) for rows in batches)
    )
