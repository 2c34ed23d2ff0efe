"""Reads any supported file as typed Arrow record batches."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells, parsing
from estrata.columns.arrow import decode_values, is_nested, is_text, match_names
from estrata.columns.column import FileSample, FormatMap, RowLocator, grouped
from estrata.columns.kinds import Column, infer_column
from estrata.data.files.delimited import NO_SEPARATOR, Delimited, filled_rows
from estrata.data.files.discovery import open_file
from estrata.data.files.formats import Format, RawBatch, Split
from estrata.data.options import ReadOptions
from estrata.data.table_schema import TableSchema
from estrata.errors import DataError, suggest

_DICTIONARY = pa.dictionary(pa.int32(), pa.string())
_SAMPLE_ROWS = 50_000
_SAMPLE_BYTES = 32 << 20


def open_for(schema: TableSchema, path: str, overrides: Mapping[str, Any]) -> Format:
    """Opens a file for prediction. Unlike training files, it may add a header or lack labels."""
    stored = schema.read_options.model_dump()
    if any(column.written_as for column in schema.columns):
        stored["decimal"] = None  # Use each column's mark from training, unless the file differs.
    options = ReadOptions(**stored | dict(overrides))
    if options.columns and "columns" not in overrides:
        with contextlib.suppress(DataError):
            with_header = open_file(path, options.model_copy(update={"columns": ()}))
            names = [column.name for column in schema.features]
            if len(match_names(names, with_header.names)) == len(names):
                return with_header
        with contextlib.suppress(DataError):
            labels = [label.name for label in schema.labels]
            unlabelled = tuple(name for name in options.columns if name not in labels)
            return open_file(path, options.model_copy(update={"columns": unlabelled}))
    if len(schema.features) == 1 and not options.columns:
        return _open_one_column(schema.features[0].name, path, options)
    return open_file(path, options)


def _open_one_column(name: str, path: str, options: ReadOptions) -> Format:
    """Retries with no delimiter, since commas in the values make the header look like a title."""
    for each in (options, options.model_copy(update={"delimiter": NO_SEPARATOR})):
        with contextlib.suppress(DataError):
            if match_names([name], (file := open_file(path, each)).names):
                return file
    return open_file(path, options)


def nan_as_null(column: pa.Array) -> pa.Array:
    """Decodes a column, and turns NaN into null."""
    column = decode_values(column)
    if pa.types.is_floating(column.type) and (is_nan := pc.is_nan(column)).true_count:
        return pc.if_else(is_nan, pa.scalar(None, column.type), column)
    return column


def _has_values(path: str, name: str, column: pa.Array) -> bool:
    if pa.types.is_floating(column.type):  # Casting floats to text would be slow.
        return bool(column.null_count < len(column))
    try:
        if not pa.types.is_struct(column.type) and not pa.types.is_map(column.type):
            if not is_nested(column.type):
                column = cells.as_text(column, cells.MISSING_TEXT)
            return bool(column.null_count < len(column))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        pass
    raise DataError(
        f"{path}: column {name!r} holds {column.type}, which cannot be read. List it in "
        "data.ignore."
    )


def sample_columns(files: Iterable[Format], names: Sequence[str]) -> dict[str, pa.Array]:
    """Returns the first rows of each column. Reads further for a column that is empty in them."""
    pieces: dict[str, list[pa.Array]] = {}
    empty: dict[str, pa.Array] = {}
    rows, size, is_full = 0, 0, False
    batches = ((file.path, raw.cells) for file in files if names for raw in file.read(Split()))
    for path, batch in batches:
        for name, in_file in match_names(names, batch.schema.names).items():
            if is_full and name in pieces:
                continue
            column = nan_as_null(batch.column(in_file))
            if name in pieces:
                if column.type == pieces[name][0].type:  # Other types cannot be joined.
                    pieces[name].append(column)
            elif _has_values(path, name, column[:_SAMPLE_ROWS]):
                pieces[name] = [column]
            elif _has_values(path, name, column):  # The values begin after the first rows.
                pieces[name] = [column.drop_null()]
            else:
                empty[name] = column
        rows, size = rows + batch.num_rows, size + batch.nbytes
        is_full = rows >= _SAMPLE_ROWS or size >= _SAMPLE_BYTES
        if is_full and len(pieces) == len(set(names)):
            break
    samples = empty | {name: pa.concat_arrays(parts) for name, parts in pieces.items()}
    return {name: samples[name][:_SAMPLE_ROWS] for name in names if name in samples}


def require_columns(file: Format, names: Collection[str]) -> None:
    present = match_names(names, file.names)
    for name in names:
        if name not in present:
            hint = suggest(name, [other for other in file.names if other], "columns")
            if isinstance(file, Delimited) and file.may_lack_header:
                hint += " If the file has no header, list the names in data.columns."
            raise DataError(f"{file.path} has no column {name!r}. {hint}")


def _all_cells(column: Column, files: Iterable[Format]) -> Iterator[parsing.TextBatch]:
    for file in files:
        for batch, locate_row in file.read(Split()):
            for name in match_names([column.name], batch.schema.names).values():
                text = column.text(decode_values(batch.column(name)))
                yield parsing.TextBatch(text, functools.partial(_in_file, file.path, locate_row))


def _in_file(path: str, locate_row: Callable[[int], str], row: int) -> str:
    return f"{path}, {locate_row(row)}"


def _file_sample(
    samples: Mapping[str, pa.Array],
    first: Format,
    files: Callable[[], Iterable[Format]],
    other_columns: Callable[[], Iterable[pa.Array]] = lambda: [],
) -> FileSample:
    """Collects the data for detecting date formats and decimal marks. `first` begins `files()`."""
    return FileSample(
        first.path,
        samples,
        lambda column: _all_cells(column, files()),
        getattr(first, "delimiter", None),
        first.typed_numbers,
        first.options.decimal,
        first.options.date_format,
        other_columns if isinstance(first, Delimited) else lambda: [],
    )


def _by_kind(columns: Sequence[Column], sample: FileSample) -> dict[type[Column], list[Column]]:
    sampled = (column for column in columns if column.name in sample.samples)
    return {type(group[0]): group for group in grouped(sampled, type)}


def _find_formats(columns: Sequence[Column], sample: FileSample, assume: bool = False) -> FormatMap:
    """Detects each column's format from the cells or, with `assume`, takes it from training."""
    by_column: dict[str, Sequence[str]] = {}
    for kind, group in _by_kind(columns, sample).items():
        find = kind.assume_formats if assume else kind.detect_formats
        by_column |= find(group, sample)
    return by_column


@dataclasses.dataclass(frozen=True)
class FirstRows:
    """The first rows of some files, from which the kind of each named column is inferred."""

    first: Format
    paths: Sequence[str]
    names: Sequence[str]

    def _files(self) -> Iterator[Format]:
        yield self.first
        yield from (open_file(path, self.first.options) for path in self.paths[1:])

    @functools.cached_property
    def samples(self) -> dict[str, pa.Array]:
        require_columns(self.first, self.names)
        return sample_columns(self._files(), self.names)

    def column(self, name: str, kind: str | None = None, is_feature: bool = False) -> Column:
        options, sample = self.first.options, self.samples[name]
        return infer_column(name, sample, kind, options.missing, options.date_format, is_feature)

    def with_formats(self, columns: Sequence[Column]) -> list[Column]:
        """Records each column's decimal mark or date format, for later files that are ambiguous."""
        sample = _file_sample(self.samples, self.first, self._files)
        learnt = {
            column.name: column
            for kind, group in _by_kind(columns, sample).items()
            for column in kind.learn_formats(group, sample)
        }
        return [learnt.get(column.name, column) for column in columns]


@dataclasses.dataclass
class TypedFile:
    """One file, read as typed columns. `value_maps` replaces cells, by column, before parsing."""

    file: Format
    columns: Sequence[Column]
    value_maps: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        names = [column.name for column in self.columns]
        self._names = match_names(names, self.file.names)
        if self.file.names and len(self._names) < len(names):  # A file of records may be empty.
            require_columns(self.file, names)
        self._detected: tuple[FormatMap, dict[str, pa.DataType]] | None = None

    @classmethod
    def with_labels(cls, schema: TableSchema, path: str) -> "TypedFile":
        """Opens a training file, with every column of the schema."""
        return cls(open_file(path, schema.read_options), schema.columns, schema.value_maps)

    def _unread(self, rows: pa.RecordBatch) -> list[pa.Array]:
        used = set(self._names.values())
        return [rows.column(name) for name in rows.schema.names if name not in used]

    def detect_formats(self) -> tuple[FormatMap, dict[str, pa.DataType]]:
        """Detects and caches the number and date formats, and the types that Arrow can parse."""
        if self._detected is None:
            parsed = {c.name: c for c in self.columns if c.cell_format and c.name in self._names}
            samples = sample_columns([self.file], list(parsed))
            first = itertools.islice(self.file.read(Split()), 1)
            others = functools.cache(lambda: [c for raw in first for c in self._unread(raw.cells)])
            sample = _file_sample(samples, self.file, lambda: [self.file], others)
            formats = _find_formats(self.columns, sample)
            types = {
                self._names[name]: parsed[name].arrow_type
                for name, values in samples.items()
                if parsed[name].can_cast(values, formats.get(name, ()))
            }
            self._detected = formats, types
        return self._detected

    def read(
        self, split: Split = Split(), keep_blank_rows: bool = False, encoded: Collection[str] = ()
    ) -> Iterator[RawBatch]:
        """Yields typed batches. The text columns in `encoded` may come dictionary-encoded."""
        formats, types = self.detect_formats()
        dictionaries = {self._names[name]: _DICTIONARY for name in encoded if name in self._names}
        file = copy.copy(self.file)
        file.likely_types = types | dictionaries
        for raw in file.read(split):
            yield self.located(self._typed(raw, formats, encoded), raw, keep_blank_rows)

    def located(self, typed: pa.RecordBatch, raw: RawBatch, keep_blank_rows: bool) -> RawBatch:
        """Gives `typed` the row locations of `raw`. Drops blank rows unless `keep_blank_rows`."""
        has_gaps = (typed.column(i).null_count for i in range(typed.num_columns))
        if keep_blank_rows or not isinstance(self.file, Delimited) or not all(has_gaps):
            return RawBatch(typed, raw.locate_row)
        return keep_rows(RawBatch(typed, raw.locate_row), filled_rows(raw.cells))

    def convert_joined(self, joined: pa.RecordBatch) -> pa.RecordBatch | None:
        """Parses rows concatenated from several files, with the formats seen in training.

        Returns None if a file may use a different format, and so must be read by itself.
        """
        present = set(joined.schema.names)
        in_file = {name: stored for name, stored in self._names.items() if stored in present}
        samples = {name: nan_as_null(joined.column(stored)) for name, stored in in_file.items()}
        with contextlib.suppress(DataError, pa.ArrowInvalid, pa.ArrowNotImplementedError):
            sample = _file_sample(samples, self.file, lambda: [], lambda: self._unread(joined))
            formats = _find_formats(self.columns, sample, assume=True)
            return self._typed(RawBatch(joined, lambda row: f"row {row}"), formats)
        return None

    def _typed(
        self, raw: RawBatch, formats: FormatMap, encoded: Collection[str] = ()
    ) -> pa.RecordBatch:
        present, typed = set(raw.cells.schema.names), {}
        locate_row = functools.partial(_in_file, self.file.path, raw.locate_row)
        for column in self.columns:
            if (name := self._names.get(column.name)) not in present:
                typed[column.name] = pa.nulls(raw.cells.num_rows, column.arrow_type)
                continue
            fitting, values = formats.get(column.name, ()), raw.cells.column(name)
            convert = functools.partial(self._convert, column, fitting, locate_row)
            by_value = column.name in encoded
            typed[column.name] = _convert_distinct(convert, values) if by_value else convert(values)
        return pa.record_batch(typed)

    def _convert(
        self, column: Column, formats: Sequence[str], locate_row: RowLocator, values: pa.Array
    ) -> pa.Array:
        values = nan_as_null(values)
        if column.is_key and self.file.pads_cells:
            values = cells.as_text(values, ())
        for written, replacement in self.value_maps.get(column.name, {}).items():
            values = cells.as_text(values, ())
            values = pc.if_else(pc.equal(values, written), replacement, values)
        return nan_as_null(column.read(values, formats, locate_row))


def _convert_distinct(convert: Callable[[pa.Array], pa.Array], values: pa.Array) -> pa.Array:
    """Converts each distinct string once. After an error, converts every cell to find the row."""
    if is_text(values.type):
        encoded = values.dictionary_encode()
        if len(encoded.dictionary) <= len(encoded):  # A Parquet dictionary can be far longer.
            with contextlib.suppress(DataError):
                distinct = convert(encoded.dictionary).dictionary_encode()
                # A negative argument gives the smallest signed type that holds every index.
                narrowest = pa.from_numpy_dtype(np.min_scalar_type(-len(distinct) - 2))
                indices = distinct.indices.cast(narrowest).take(encoded.indices)
                return pa.DictionaryArray.from_arrays(indices, distinct.dictionary, safe=False)
    return convert(values)


def keep_rows(batch: RawBatch, keep: pa.Array) -> RawBatch:
    """Filters a batch. The result's `locate_row` still gives each row's location in the file."""
    indices = pc.indices_nonzero(keep)
    return RawBatch(batch.cells.filter(keep), lambda row: batch.locate_row(indices[row].as_py()))
