"""The one reader: any supported file in, typed Arrow record batches out."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells, spelling
from estrata.columns.arrow import decode_values, is_nested, is_text, match_names
from estrata.columns.column import FileSample, Place, Spellings
from estrata.columns.kinds import Column, infer_column
from estrata.data.files.delimited import NO_SEPARATOR, Delimited, filled_rows
from estrata.data.files.discovery import open_file
from estrata.data.files.formats import Format, RawBatch, Split
from estrata.data.options import ReadOptions
from estrata.data.table_schema import TableSchema
from estrata.errors import DataError, suggest

# By column, the decimal marks or date formats that may be meant.
_CODED = pa.dictionary(pa.int32(), pa.string())
_SAMPLE_ROWS = 50_000
_SAMPLE_BYTES = 32 << 20


def open_for(schema: TableSchema, path: str, overrides: Mapping[str, Any]) -> Format:
    """Opens a file that may, unlike the training files, have a header or leave the label out."""
    stored = schema.read_options.model_dump()
    if any(column.written_as for column in schema.columns):
        stored["decimal"] = None  # Each column knows it, and gives way to a file's own proof.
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
        return _open_for_one(schema.features[0].name, path, options)
    return open_file(path, options)


def _open_for_one(name: str, path: str, options: ReadOptions) -> Format:
    """Lines that each hold a comma make their header look like the title of a wider table."""
    for each in (options, options.model_copy(update={"delimiter": NO_SEPARATOR})):
        with contextlib.suppress(DataError):
            if match_names([name], (file := open_file(path, each)).names):
                return file
    return open_file(path, options)


def plain(column: pa.Array) -> pa.Array:
    """Decoded, with null for NaN."""
    column = decode_values(column)
    if pa.types.is_floating(column.type) and (is_nan := pc.is_nan(column)).true_count:
        return pc.if_else(is_nan, pa.scalar(None, column.type), column)
    return column


def _has_values(path: str, name: str, column: pa.Array) -> bool:
    if pa.types.is_floating(column.type):  # Spelling them out would only take time.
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
    """The first rows of each column, reading on for any column that is empty in them."""
    pieces: dict[str, list[pa.Array]] = {}
    empty: dict[str, pa.Array] = {}
    rows = size = 0
    batches = ((file.path, raw.cells) for file in files if names for raw in file.read(Split()))
    for path, batch in batches:
        is_full = rows >= _SAMPLE_ROWS or size >= _SAMPLE_BYTES
        for name, found in match_names(names, batch.schema.names).items():
            if is_full and name in pieces:
                continue
            column = plain(batch.column(found))
            if name in pieces:
                if column.type == pieces[name][0].type:
                    pieces[name].append(column)
            elif _has_values(path, name, column[:_SAMPLE_ROWS]):
                pieces[name] = [column]
            elif _has_values(path, name, column):
                pieces[name] = [column.drop_null()]
            else:
                empty[name] = column
        rows, size = rows + batch.num_rows, size + batch.nbytes
        if len(pieces) == len(set(names)) and (rows >= _SAMPLE_ROWS or size >= _SAMPLE_BYTES):
            break
    samples = empty | {name: pa.concat_arrays(parts) for name, parts in pieces.items()}
    return {name: samples[name][:_SAMPLE_ROWS] for name in names if name in samples}


def require_columns(file: Format, names: Iterable[str]) -> None:
    names = list(names)
    present = match_names(names, file.names)
    for name in names:
        if name not in present:
            found = [other for other in file.names if other]
            headerless = isinstance(file, Delimited) and file.may_lack_header
            hint = (
                " If the file has no header, list the names in data.columns." if headerless else ""
            )
            raise DataError(
                f"{file.path} has no column {name!r}. {suggest(name, found, 'columns')}{hint}"
            )


def _all_cells(column: Column, files: Iterable[Format]) -> Iterator[spelling.TextBatch]:
    for file in files:
        for batch, place in file.read(Split()):
            for found in match_names([column.name], batch.schema.names).values():
                text = column.text(decode_values(batch.column(found)))
                yield spelling.TextBatch(text, functools.partial(_in_file, file.path, place))


def _in_file(path: str, place: Callable[[int], str], row: int) -> str:
    return f"{path}, {place(row)}"


def _evidence(
    samples: Mapping[str, pa.Array],
    first: Format,
    files: Callable[[], Iterable[Format]],
    unused: Callable[[], Iterable[pa.Array]] = list,
) -> FileSample:
    """`first` opens `files`."""
    return FileSample(
        first.path,
        samples,
        lambda column: _all_cells(column, files()),
        getattr(first, "delimiter", None),
        first.typed_numbers,
        first.options.decimal,
        first.options.date_format,
        unused if isinstance(first, Delimited) else list,
    )


def _by_kind(columns: Sequence[Column], evidence: FileSample) -> dict[type[Column], list[Column]]:
    found: dict[type[Column], list[Column]] = {}
    for column in columns:
        if column.name in evidence.samples:
            found.setdefault(type(column), []).append(column)
    return found


def _spellings(
    columns: Sequence[Column], evidence: FileSample, presumed: bool = False
) -> Spellings:
    found: dict[str, Sequence[str]] = {}
    for kind, alike in _by_kind(columns, evidence).items():
        found |= (
            kind.assume_spellings(alike, evidence)
            if presumed
            else kind.detect_spellings(alike, evidence)
        )
    return found


@dataclasses.dataclass(frozen=True)
class FirstRows:
    """The start of some files, which shows what their columns are."""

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

    def with_spellings(self, columns: Sequence[Column]) -> list[Column]:
        """Notes in each column how these files write it, for files that do not show theirs."""
        evidence = _evidence(self.samples, self.first, self._files)
        learnt = {
            column.name: column
            for kind, alike in _by_kind(columns, evidence).items()
            for column in kind.learn_spellings(alike, evidence)
        }
        return [learnt.get(column.name, column) for column in columns]


@dataclasses.dataclass
class Table:
    """One file, read as the given columns. It settles the file's own spelling of each."""

    file: Format
    columns: Sequence[Column]
    value_maps: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        names = [column.name for column in self.columns]
        self._names = match_names(names, self.file.names)
        if self.file.names and len(self._names) < len(names):  # A file of records may be empty.
            require_columns(self.file, names)
        self._settled: tuple[Spellings, dict[str, pa.DataType]] | None = None

    @classmethod
    def with_labels(cls, schema: TableSchema, path: str) -> "Table":
        return cls(open_file(path, schema.read_options), schema.columns, schema.value_maps)

    def _unused(self, rows: pa.RecordBatch) -> list[pa.Array]:
        used = set(self._names.values())
        return [rows.column(name) for name in rows.schema.names if name not in used]

    def detect_spellings(self) -> tuple[Spellings, dict[str, pa.DataType]]:
        """Also gives the types that the format may parse. Reading does this if need be."""
        if self._settled is None:
            spelled = {c.name: c for c in self.columns if c.spelling and c.name in self._names}
            samples = sample_columns([self.file], list(spelled))
            first = itertools.islice(self.file.read(Split()), 1)
            unused = functools.cache(lambda: [c for raw in first for c in self._unused(raw.cells)])
            evidence = _evidence(samples, self.file, lambda: [self.file], unused)
            found = _spellings(self.columns, evidence)
            types = {
                self._names[name]: spelled[name].arrow_type
                for name, sample in samples.items()
                if spelled[name].can_cast(sample, found.get(name, ()))
            }
            self._settled = found, types
        return self._settled

    def read(
        self, split: Split = Split(), keep_blank_rows: bool = False, coded: Collection[str] = ()
    ) -> Iterator[RawBatch]:
        """Columns of text that are `coded` may come dictionary-encoded, which is quicker."""
        spellings, types = self.detect_spellings()
        types = types | {self._names[name]: _CODED for name in coded if name in self._names}
        for raw in self.file.expecting(types).read(split):
            typed = self._typed(raw, spellings, coded)
            yield RawBatch(typed, raw.place) if keep_blank_rows else self.filled(typed, raw)

    def filled(self, typed: pa.RecordBatch, raw: RawBatch) -> RawBatch:
        """Spreadsheets save an empty row as a run of separators."""
        has_gaps = (typed.column(place).null_count for place in range(typed.num_columns))
        if not isinstance(self.file, Delimited) or not all(has_gaps):
            return RawBatch(typed, raw.place)
        return keep_rows(RawBatch(typed, raw.place), filled_rows(raw.cells))

    def as_presumed(self, joined: pa.RecordBatch) -> pa.RecordBatch | None:
        """The cells of whole files like this one. None if a file must settle its own spelling."""
        present = set(joined.schema.names)
        samples = {n: plain(joined.column(own)) for n, own in self._names.items() if own in present}
        with contextlib.suppress(DataError, pa.ArrowInvalid, pa.ArrowNotImplementedError):
            evidence = _evidence(samples, self.file, list, lambda: self._unused(joined))
            spellings = _spellings(self.columns, evidence, presumed=True)
            return self._typed(RawBatch(joined, str), spellings)
        return None

    def _typed(
        self, raw: RawBatch, spellings: Spellings, coded: Collection[str] = ()
    ) -> pa.RecordBatch:
        present, typed = set(raw.cells.schema.names), {}
        place = functools.partial(_in_file, self.file.path, raw.place)
        for column in self.columns:
            if (name := self._names.get(column.name)) not in present:
                typed[column.name] = pa.nulls(raw.cells.num_rows, column.arrow_type)
                continue
            convert = functools.partial(
                self._convert, column, spellings.get(column.name, ()), place
            )
            values = raw.cells.column(name)
            typed[column.name] = (
                _by_value(convert, values) if column.name in coded else convert(values)
            )
        return pa.record_batch(typed)

    def _convert(
        self, column: Column, spellings: Sequence[str], place: Place, values: pa.Array
    ) -> pa.Array:
        values = plain(values)
        if column.is_key and self.file.pads_cells:
            values = cells.as_text(values, ())
        for written, meaning in self.value_maps.get(column.name, {}).items():
            values = cells.as_text(values, ())
            values = pc.if_else(pc.equal(values, written), meaning, values)
        return plain(column.read(values, spellings, place))


def _by_value(convert: Callable[[pa.Array], pa.Array], values: pa.Array) -> pa.Array:
    """Converts each distinct text once. After a fault it converts every cell, to find the row."""
    if is_text(values.type):
        coded = values.dictionary_encode()
        if len(coded.dictionary) <= len(coded):  # A Parquet file's can be far longer.
            with contextlib.suppress(DataError):
                distinct = convert(coded.dictionary).dictionary_encode()
                narrowest = pa.from_numpy_dtype(np.min_scalar_type(-len(distinct) - 2))
                places = distinct.indices.cast(narrowest).take(coded.indices)
                return pa.DictionaryArray.from_arrays(places, distinct.dictionary, safe=False)
    return convert(values)


def keep_rows(batch: RawBatch, keep: pa.Array) -> RawBatch:
    """Filters a batch, whose rows still know their place in the file."""
    kept = pc.indices_nonzero(keep)
    return RawBatch(batch.cells.filter(keep), lambda row: batch.place(kept[row].as_py()))
