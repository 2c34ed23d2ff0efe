"""Files as their cells stand, for a model that brings no schema of estrata's."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.arrow import is_text, match_names
from estrata.data.files.decimal_marks import respell_numbers
from estrata.data.files.discovery import open_serialized
from estrata.data.files.formats import Format, RawBatch
from estrata.data.files.records import Records
from estrata.data.files.tfrecord import SerializedRecords
from estrata.data.options import ReadOptions
from estrata.errors import DataError

Serialized = SerializedRecords


class Source(NamedTuple):
    """What `ReadTable` splits."""

    file: Format


def open_source(path: str, options: ReadOptions) -> Source:
    return Source(open_serialized(path, options))


def columns_of(
    file: Format, batch: RawBatch, names: Sequence[str], numbers: Collection[str] = ()
) -> dict[str, pa.Array]:
    """Each named column of a table, or feature of its records. One that is absent is all null."""
    if isinstance(file, Serialized):
        return file.features(batch, names)
    columns = dict.fromkeys(names, pa.nulls(batch.cells.num_rows))
    for name, found in match_names(names, batch.cells.schema.names).items():
        column = batch.cells.column(found)
        if isinstance(file, Records) and pa.types.is_binary(column.type):
            raise DataError(
                f"{file.path}: column {found!r} holds bytes that are not text, which can be read "
                "from Parquet or TFRecords only."
            )
        is_padded = file.pads_cells and is_text(column.type)
        columns[name] = pc.utf8_trim_whitespace(column) if is_padded else column
    return columns | respell_numbers(file, batch, {name: columns[name] for name in numbers})
