"""One file, read for a model that brings no schema. Text is passed on as it is written."""

import contextlib
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.arrow import is_text, match_names
from estrata.data.files.columnar import Columnar
from estrata.data.files.decimal_marks import respell_numbers
from estrata.data.files.formats import Format, RawBatch, Split
from estrata.data.files.reader import require_columns
from estrata.data.files.records import Records
from estrata.data.files.tfrecord import SerializedRecords
from estrata.errors import DataError
from estrata.prediction.inputs import SignatureInputs


def _as_scalars(lists: pa.ListArray) -> pa.Array:
    """A feature with at most one value a record becomes a plain column. Others stay lists."""
    lengths = lists.value_lengths().to_numpy()
    if lengths.max(initial=0) > 1:
        return lists
    return lists.values.take(pa.array(lists.offsets.to_numpy()[:-1], mask=lengths == 0))


class SignatureTable:
    """Gives the columns that a signature takes, and `other_columns`, under the names asked for.

    A feature of TFRecords is a column of its own type. For an input of records, they are one too.
    """

    def __init__(self, file: Format, inputs: SignatureInputs, other_columns: Sequence[str]) -> None:
        self.file = file
        self.absent_features: list[str] = []  # The model takes these as missing.
        self._dtypes = {name: spec.dtype for name, spec in inputs.named.items()}
        self._record_columns: list[str] = []
        is_table = bool(file.names) and not isinstance(file, SerializedRecords)
        if is_table:
            require_columns(file, [*inputs.named, *other_columns])
        # Text formats cannot hold serialized records.
        byte_columns = file.names if isinstance(file, Columnar | SerializedRecords) else []
        for alias in inputs.record_inputs:
            if name := inputs.record_column(alias, byte_columns):
                self._record_columns.append(name)
            elif is_table:
                self._add_features(inputs, alias)
        self._names = list(dict.fromkeys([*self._dtypes, *other_columns]))

    def _add_features(self, inputs: SignatureInputs, alias: str) -> None:
        features = inputs.features(alias, self.file.path)
        present = match_names(features, self.file.names)
        needed = [name for name, feature in features.items() if feature.is_required or not present]
        require_columns(self.file, sorted(needed))
        self.absent_features += sorted(set(features) - set(present))
        self._dtypes |= {name: features[name].dtype for name in present}

    def _parsed_features(self, file: SerializedRecords, batch: RawBatch) -> dict[str, pa.Array]:
        in_folders = {name: batch.cells[name] for name in self._names if name in file.folder_cells}
        lists = file.features(batch, [name for name in self._names if name not in in_folders])
        columns = {name: _as_scalars(values) for name, values in lists.items()}
        for name, column in columns.items():
            if name not in self._dtypes and pa.types.is_binary(column.type):
                with contextlib.suppress(pa.ArrowInvalid):  # What is not UTF-8 stays bytes.
                    columns[name] = column.cast(pa.string())
        return columns | in_folders

    def _cells(self, batch: RawBatch) -> dict[str, pa.Array]:
        # A later batch of JSON records may lack a column.
        columns = dict.fromkeys(self._names, pa.nulls(batch.cells.num_rows))
        for name, found in match_names(self._names, batch.cells.schema.names).items():
            column = batch.cells.column(found)
            if isinstance(self.file, Records) and pa.types.is_binary(column.type):
                raise DataError(
                    f"{self.file.path}: column {found!r} holds bytes that are not text, which can "
                    "be read from Parquet or TFRecords only."
                )
            is_padded = self.file.pads_cells and is_text(column.type)
            columns[name] = pc.utf8_trim_whitespace(column) if is_padded else column
        numbers = {name: columns[name] for name, dtype in self._dtypes.items() if dtype.kind != "O"}
        return columns | respell_numbers(self.file, batch, numbers)

    def read(self, split: Split = Split()) -> Iterator[RawBatch]:
        for batch in self.file.read(split):
            if isinstance(self.file, SerializedRecords):
                columns = self._parsed_features(self.file, batch)
            else:
                columns = self._cells(batch)
            records = {name: batch.cells.column(name) for name in self._record_columns}
            yield RawBatch(pa.record_batch(columns | records), batch.place)
