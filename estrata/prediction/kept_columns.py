"""Copies input columns to the predictions, as the file has them and not as the model takes them."""

import dataclasses
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.arrow import is_text, match_names
from estrata.columns.column import FormatMap
from estrata.data.files import reader
from estrata.data.files.delimited import Delimited
from estrata.data.files.formats import Format, RawBatch
from estrata.errors import JobError

_PREFIX = "__kept__"  # A column may be in a batch twice: parsed for the model, and as written.


def kept_cells(file: Format, cells: pa.RecordBatch, names: Sequence[str]) -> dict[str, pa.Array]:
    """Returns the named columns of a file's batch, under the names that `with_kept` looks for."""
    stored, kept = match_names(names, cells.schema.names), {}
    for name in names:
        # A later batch of JSON records may lack a column.
        column = cells.column(stored[name]) if name in stored else pa.nulls(cells.num_rows)
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if pa.types.is_null(column.type):
            column = column.cast(pa.string())
        if file.pads_cells and is_text(column.type):
            column = pc.utf8_trim_whitespace(column)
        if isinstance(file, Delimited) and is_text(column.type):
            column = pc.if_else(pc.equal(column, ""), None, column)
        kept[_PREFIX + name] = column
    return kept


@dataclasses.dataclass
class KeepingFile(reader.TypedFile):
    """A file of typed columns whose batches also have the `kept_cells` of `keep`."""

    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.file.names:
            reader.require_columns(self.file, self.keep)

    def detect_formats(self) -> tuple[FormatMap, dict[str, pa.DataType]]:
        formats, types = super().detect_formats()
        kept = match_names(self.keep, types).values()
        return formats, {name: each for name, each in types.items() if name not in kept}

    def located(self, typed: pa.RecordBatch, raw: RawBatch, keep_blank_rows: bool) -> RawBatch:
        for name, column in kept_cells(self.file, raw.cells, self.keep).items():
            typed = typed.append_column(name, column)
        return super().located(typed, raw, keep_blank_rows)


def require_no_clash(keep: Sequence[str], outputs: Collection[str]) -> None:
    for name in keep:
        if name in outputs:
            raise JobError(
                f"--keep {name}: the model has an output called {name!r} too. Rename the column."
            )


def with_kept(predicted: pa.RecordBatch, rows: pa.RecordBatch, outputs: int) -> pa.RecordBatch:
    """Puts the kept columns of `rows` before the last `outputs` columns. A key is not repeated."""
    kept = {
        name.removeprefix(_PREFIX): rows.column(name)
        for name in rows.schema.names
        if name.startswith(_PREFIX)
    }
    for name, column in kept.items():
        if name not in predicted.schema.names:
            predicted = predicted.add_column(predicted.num_columns - outputs, name, column)
    return predicted
