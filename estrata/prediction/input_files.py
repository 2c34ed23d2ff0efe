"""Reads files of any format as batches for a model, with other columns such as labels."""

import abc
import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns.arrow import decode_values, is_text, match_names
from estrata.columns.cells import MISSING_VALUE
from estrata.columns.kinds import Category, Number
from estrata.data.files import reader, small_files
from estrata.data.files.columnar import Columnar
from estrata.data.files.decimal_marks import normalise_numbers
from estrata.data.files.discovery import open_serialized
from estrata.data.files.formats import Format, RawBatch, Split
from estrata.data.files.parquet import Parquet
from estrata.data.files.records import Records
from estrata.data.files.remote import prefetch_file_heads, reader_position, size_of
from estrata.data.files.small_files import FileBatch
from estrata.data.files.tfrecord import SerializedRecords
from estrata.data.options import ReadOptions
from estrata.data.prefetch import prefetch
from estrata.data.table_schema import TableSchema
from estrata.errors import DataError
from estrata.prediction.inputs import SignatureInputs
from estrata.prediction.kept_columns import KeepingFile, kept_cells
from estrata.prediction.predictor import RowError
from estrata.progress import Progress
from estrata.types import Rows

T = TypeVar("T")
_FIRST_ROWS = 1000


def _as_scalars(lists: pa.ListArray) -> pa.Array:
    """Unwraps a column of lists to scalars, if no list has more than one value."""
    lengths = lists.value_lengths().to_numpy()
    if lengths.max(initial=0) > 1:
        return lists
    return lists.values.take(pa.array(lists.offsets.to_numpy()[:-1], mask=lengths == 0))


def _as_text(column: pa.Array, in_lists: bool = False) -> pa.Array:
    with contextlib.suppress(pa.ArrowInvalid):  # Bytes that are not UTF-8 stay bytes.
        if pa.types.is_binary(column.type):
            return column.cast(pa.string())
        if in_lists and column.type == pa.list_(pa.binary()):
            return column.cast(pa.list_(pa.string()))
    return column


def _spells_numbers(text: pa.Array) -> bool:
    return Number.matches(decode_values(text), MISSING_VALUE, None)


class SignatureTable:
    """Reads the columns of one file that a signature takes, and `other_columns`.

    TFRecord features become typed columns. So do the serialized records, if an input takes them.
    """

    def __init__(
        self,
        file: Format,
        inputs: SignatureInputs,
        other_columns: Sequence[str],
        keep: Sequence[str] = (),
        optional_features: Sequence[str] = (),
    ) -> None:
        self.file, self._keep = file, keep
        self._optional = set(optional_features) - set(inputs.named)
        self.absent_features: list[str] = []  # The model takes these as missing.
        self._dtypes = {name: spec.dtype for name, spec in inputs.named.items()}
        self._record_columns: list[str] = []
        is_table = bool(file.names) and not isinstance(file, SerializedRecords)
        if is_table:
            reader.require_columns(file, [*inputs.named, *other_columns, *keep])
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
        reader.require_columns(self.file, sorted(needed))
        self.absent_features += sorted(set(features) - set(present))
        self._dtypes |= {name: features[name].dtype for name in present}

    def _parsed_features(self, file: SerializedRecords, batch: RawBatch) -> dict[str, pa.Array]:
        names = list(dict.fromkeys([*self._names, *self._keep]))
        in_folders = {name: batch.cells[name] for name in names if name in file.folder_cells}
        wanted = [name for name in names if name not in in_folders]
        lists = file.features(batch, wanted, self._optional)
        parsed = dict.fromkeys(self._optional, pa.nulls(batch.cells.num_rows)) | in_folders
        parsed |= {name: _as_scalars(values) for name, values in lists.items()}
        columns = {n: parsed[n] if n in self._dtypes else _as_text(parsed[n]) for n in self._names}
        kept = {name: _as_text(parsed[name], in_lists=True) for name in self._keep}
        return columns | kept_cells(file, pa.record_batch(kept), self._keep)

    def _cells(self, batch: RawBatch) -> dict[str, pa.Array]:
        # A later batch of JSON records may lack a column.
        columns = dict.fromkeys(self._names, pa.nulls(batch.cells.num_rows))
        for name, stored in match_names(self._names, batch.cells.schema.names).items():
            column = batch.cells.column(stored)
            if isinstance(self.file, Records) and pa.types.is_binary(column.type):
                raise DataError(
                    f"{self.file.path}: column {stored!r} holds bytes that are not text, which can "
                    "be read from Parquet or TFRecords only."
                )
            is_padded = self.file.pads_cells and is_text(column.type)
            columns[name] = pc.utf8_trim_whitespace(column) if is_padded else column
        numbers = {name: columns[name] for name, dtype in self._dtypes.items() if dtype.kind != "O"}
        for name in set(columns) - set(self._dtypes):  # Such as a label with decimal commas.
            if is_text(columns[name].type) and _spells_numbers(columns[name][:_FIRST_ROWS]):
                numbers[name] = columns[name]
        return columns | normalise_numbers(self.file, batch, numbers)

    def read(self, split: Split = Split()) -> Iterator[RawBatch]:
        for batch in self.file.read(split):
            if isinstance(self.file, SerializedRecords):
                columns = self._parsed_features(self.file, batch)
            else:
                columns = self._cells(batch) | kept_cells(self.file, batch.cells, self._keep)
            records = {name: batch.cells.column(name) for name in self._record_columns}
            yield RawBatch(pa.record_batch(columns | records), batch.locate_row)


class InputBatch(NamedTuple):
    """Rows for a predictor. `locate_row(row)` gives a row's location, such as "a.csv, line 12"."""

    rows: pa.RecordBatch
    locate_row: Callable[[int], str]

    def where(self, mask: NDArray[np.bool_]) -> "InputBatch":
        """Returns the rows that `mask` selects. Each keeps its location."""
        if mask.all():
            return self
        kept = np.flatnonzero(mask)
        return InputBatch(self.rows.take(kept), lambda row: self.locate_row(int(kept[row])))

    def predict(self, predictor: Callable[[Rows], T]) -> T:
        """Calls the predictor on the rows. An error about one row names its file and line."""
        try:
            return predictor(self.rows)
        except RowError as error:
            raise DataError(f"{self.locate_row(error.row)}: {error.problem}") from None


class InputFiles(abc.ABC):
    """Reads files as batches for one model. It can be pickled to a Beam worker."""

    @abc.abstractmethod
    def open(self, path: str) -> Any:
        """Returns a table, whose `file` is the `Format`. Raises if a needed column is absent."""

    @abc.abstractmethod
    def open_all(self, paths: Sequence[str], warn: Callable[[str], None]) -> list[Any]:
        """Opens every file, and reports problems such as files with different columns."""

    def _read(self, table: Any, split: Split) -> Iterable[RawBatch]:
        return table.read(split)

    def read_split(self, table: Any, split: Split = Split()) -> Iterator[InputBatch]:
        """Reads a part of one table, or by default all of it. No batch is empty."""
        for batch in self._read(table, split):
            if batch.cells.num_rows:
                yield InputBatch(*small_files.concatenate([FileBatch(0, batch)], [table.file.path]))

    def read_small_files(self, tables: Sequence[Any]) -> Iterator[InputBatch]:
        """Reads a group of small files. A batch may hold rows from several of them."""
        return itertools.chain.from_iterable(map(self.read_split, tables))

    def read(
        self,
        paths: Sequence[str],
        progress: Progress | None = None,
        warn: Callable[[str], None] = warnings.warn,
    ) -> Iterator[InputBatch]:
        """Checks all the files first. Then reads them in order, one batch ahead of the caller.

        `progress` is advanced by rows and by bytes.
        """
        prefetch_file_heads(paths)
        tables = self.open_all(paths, warn)
        return prefetch(self._read_all(tables, paths, progress or Progress("")))

    def _read_all(
        self, tables: Sequence[Any], paths: Sequence[str], progress: Progress
    ) -> Iterator[InputBatch]:
        is_empty = True
        for numbers in small_files.file_groups(paths):
            first, *more = group = tables[numbers.start : numbers.stop]
            sized: Iterable[tuple[InputBatch, int]]
            if more:
                sized = zip(self.read_small_files(group), itertools.repeat(0))
            else:
                sized = with_bytes_read(self.read_split(first), first.file)
            for batch, size in sized:
                is_empty = False
                progress.advance(batch.rows.num_rows, size)
                yield batch
            if more:
                progress.advance(0, sum(size_of(paths[number]) for number in numbers))
        if is_empty:
            raise DataError(f"{paths[0]} has no rows.")


def _keeps_blank_rows(table: reader.TypedFile) -> bool:
    """Whether a row of empty cells is a row to predict: only if the file has no unused column."""
    return len([name for name in table.file.names if name]) == len(table.columns)


class SchemaFiles(InputFiles):
    """Reads files for a model trained by `estrata run`, parsing each column as training did.

    The key is read if present. Any of `other_columns` that is not in the schema is read as text.
    The columns of `keep` are also read as written, for `with_kept`.
    """

    def __init__(
        self,
        schema: TableSchema,
        options: Mapping[str, Any],
        other_columns: Sequence[str] = (),
        keep: Sequence[str] = (),
    ) -> None:
        self._schema, self._options, self._keep = schema, options, keep
        known = {column.name: column for column in schema.columns}
        self._columns = {column.name: column for column in schema.features}
        self._columns |= {name: known.get(name) or Category(name=name) for name in other_columns}
        self._dictionary_encoded = schema.categorical_text - set(other_columns)

    def open(self, path: str) -> reader.TypedFile:
        file, key = reader.open_for(self._schema, path, self._options), self._schema.key
        keys = {key.name: key} if key and match_names([key.name], file.names) else {}
        columns = list((keys | self._columns).values())
        return KeepingFile(file, columns, self._schema.value_maps, self._keep)

    def open_all(self, paths: Sequence[str], warn: Callable[[str], None]) -> list[reader.TypedFile]:
        tables = list(map(self.open, paths))
        if len({len(table.columns) for table in tables}) > 1:
            raise DataError("Some of the files have the key column and some do not.")
        return tables

    def _read(self, table: reader.TypedFile, split: Split) -> Iterator[RawBatch]:
        return table.read(split, _keeps_blank_rows(table), self._dictionary_encoded)

    def read_small_files(self, tables: Sequence[reader.TypedFile]) -> Iterator[InputBatch]:
        if self._keep:  # Reading files together gives only their parsed columns.
            yield from super().read_small_files(tables)
            return
        paths = [table.file.path for table in tables]
        for reads in small_files.read_together(tables, _keeps_blank_rows):
            batch = InputBatch(*small_files.concatenate(reads, paths))
            if batch.rows.num_rows:
                yield batch


@dataclasses.dataclass
class SignatureFiles(InputFiles):
    """Reads files for any other model. Cells stay as stored, and the signature gives the types."""

    inputs: SignatureInputs
    options: ReadOptions
    other_columns: Sequence[str] = ()
    keep: Sequence[str] = ()
    needs_other_features: bool = True  # If not, one that no record of a batch has is missing.

    def open(self, path: str) -> SignatureTable:
        file = open_serialized(path, self.options)
        optional = () if self.needs_other_features else self.other_columns
        return SignatureTable(file, self.inputs, self.other_columns, self.keep, optional)

    def open_all(self, paths: Sequence[str], warn: Callable[[str], None]) -> list[SignatureTable]:
        tables = list(map(self.open, paths))
        for path, table in zip(paths, tables, strict=True):
            if absent := table.absent_features:
                warn(f"{path} has no column for {absent}, which the model takes as missing.")
        return tables


def with_bytes_read(
    batches: Iterable[InputBatch], file: Format
) -> Iterator[tuple[InputBatch, int]]:
    """Pairs each batch of a file with the approximate number of the file's bytes read for it."""
    size, all_rows = size_of(file.path), None
    if isinstance(file, Parquet):  # Its read position runs a row group ahead, so count rows.
        with file.open() as opened:
            all_rows = opened.metadata.num_rows
    rows = done = 0
    for batch in batches:
        rows += batch.rows.num_rows
        reached = size * rows // all_rows if all_rows else reader_position()
        more = max((size if reached is None else min(reached, size)) - done, 0)
        done += more
        yield batch, more
