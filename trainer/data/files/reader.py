"""The one reader: any supported file in, typed Arrow record batches out."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from serving import cells, spelling
from serving.columns import decoded, is_text, matched, spelled
from trainer.data.files.delimited import Delimited
from trainer.data.files.finding import open_file
from trainer.data.files.formats import Format, RawBatch, Split
from trainer.data.schema import Column, Schema
from trainer.errors import DataError, suggest
from trainer.job import ReadOptions
from trainer.kinds import array
from trainer.limits import MAX_CELL_BYTES

_SAMPLE_ROWS = 50_000
_SAMPLE_BYTES = 32 << 20


def open_for(schema: Schema, path: str, overrides: Mapping[str, Any]) -> Format:
    """Opens a file that may, unlike the training files, have a header or leave the label out."""
    stored = schema.read_options.model_dump()
    if any(column.written_as for column in schema.columns):
        stored["decimal"] = None  # Each column knows it, and gives way to a file's own proof.
    options = ReadOptions(**stored | dict(overrides))
    if options.columns and "columns" not in overrides:
        with contextlib.suppress(DataError):
            with_header = open_file(path, options.model_copy(update={"columns": ()}))
            names = [column.name for column in schema.features]
            if len(matched(names, with_header.names)) == len(names):
                return with_header
        with contextlib.suppress(DataError):
            labels = [label.name for label in schema.labels]
            unlabelled = tuple(name for name in options.columns if name not in labels)
            return open_file(path, options.model_copy(update={"columns": unlabelled}))
    return open_file(path, options)


def _plain(column: pa.Array) -> pa.Array:
    column = decoded(column)
    if pa.types.is_floating(column.type) and (is_nan := pc.is_nan(column)).true_count:
        return pc.if_else(is_nan, pa.scalar(None, column.type), column)
    return column


def _has_values(path: str, name: str, column: pa.Array) -> bool:
    try:
        if not pa.types.is_struct(column.type) and not pa.types.is_map(column.type):
            plain = (
                column
                if array.is_nested(column.type)
                else cells.as_text(column, cells.MISSING_TEXT)
            )
            return bool(plain.null_count < len(plain))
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
        for name, found in matched(names, batch.schema.names).items():
            if is_full and name in pieces:
                continue
            column = _plain(batch.column(found))
            if name in pieces:
                pieces[name] += [column] * (column.type == pieces[name][0].type)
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
    present = matched(names, file.names)
    for name in names:
        if name not in present:
            found = [other for other in file.names if other]
            numeric = cells.parse_numbers(pa.array(found, pa.string()), ".")
            headerless = isinstance(file, Delimited) and numeric.null_count < len(numeric)
            hint = " If the file has no header, list the names in data.columns." * headerless
            raise DataError(
                f"{file.path} has no column {name!r}. {suggest(name, found, 'columns')}{hint}"
            )


def _all_cells(column: Column, files: Iterable[Format]) -> Iterator[spelling.Cells]:
    for file in files:
        for batch, place in file.read(Split()):
            for found in matched([column.name], batch.schema.names).values():
                text = column.spelling.text(decoded(batch.column(found)))
                yield spelling.Cells(text, functools.partial(_in_file, file.path, place))


def _in_file(path: str, place: Callable[[int], str], row: int) -> str:
    return f"{path}, {place(row)}"


def _date_formats(
    column: Column, text: pa.Array, first: Format, files: Iterable[Format]
) -> list[str]:
    given = first.options.date_format
    if given and cells.parse_times(text.drop_null()[:100], given).drop_null():
        return [given]
    sample = spelling.Cells(text, lambda row: f"{first.path}, data row {row + 1}")
    pieces = itertools.chain([sample], _all_cells(column, files))
    try:
        return spelling.date_formats(column.name, pieces, column.written_as)
    except spelling.AmbiguousDateError as error:
        raise DataError(str(error)) from None


def _spellings(
    columns: Sequence[Column],
    samples: Mapping[str, pa.Array],
    first: Format,
    files: Callable[[], Iterable[Format]],
) -> dict[str, list[str]]:
    """By column, the decimal marks or date formats that may be meant. `first` opens `files`."""
    found, numbers, by_name = {}, {}, {column.name: column for column in columns}
    for name in by_name.keys() & samples.keys():
        column, stored_as = by_name[name], samples[name].type
        is_dated = pa.types.is_timestamp(stored_as) or pa.types.is_date(stored_as)
        if column.kind == "timestamp" and not is_dated and not array.is_nested(stored_as):
            text = column.spelling.text(samples[name])
            found[name] = _date_formats(column, text, first, files())
        elif column.kind == "number" and is_text(stored_as) and name not in first.typed_numbers:
            numbers[name] = column.spelling.text(samples[name])
    if first.options.decimal:
        return found | {name: [first.options.decimal] for name in numbers}
    marks = spelling.decimal_marks(
        numbers,
        {name: by_name[name].written_as for name in numbers},
        getattr(first, "delimiter", None),
        lambda name: _all_cells(by_name[name], files()),
    )
    return found | {name: [mark] for name, mark in marks.items() if mark}


def with_spellings(
    columns: Sequence[Column], samples: Mapping[str, pa.Array], first: Format, paths: Sequence[str]
) -> list[Column]:
    """Notes in each column how the training files write it, for files that do not show theirs."""

    def files() -> Iterator[Format]:
        return itertools.chain([first], (open_file(path, first.options) for path in paths[1:]))

    found = _spellings(columns, samples, first, files)
    learnt = []
    for column in columns:
        if len(candidates := found.get(column.name, [])) == 1:
            text = pc.unique(column.spelling.text(samples[column.name])).drop_null()
            # Training files that disagree with each other say nothing about the next file.
            if not column.spelling.parse(text, candidates[0]).null_count:
                column = column.model_copy(update={"written_as": candidates[0]})
        learnt.append(column)
    return learnt


@dataclasses.dataclass
class Table:
    """One file, read as the given columns. It settles the file's own spelling of each."""

    file: Format
    columns: Sequence[Column]
    value_maps: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        names = [column.name for column in self.columns]
        if self.file.names:  # Otherwise it is an empty file of records.
            require_columns(self.file, names)
        self._names = matched(names, self.file.names)
        spelled = [c for c in self.columns if c.kind in ("number", "timestamp")]
        samples = sample_columns([self.file], [c.name for c in spelled if c.name in self._names])
        found = _spellings(spelled, samples, self.file, lambda: [self.file])
        self._spelling = {name: each[0] for name, each in found.items() if each}
        self.file.plain_numbers = [
            self._names[c.name]
            for c in spelled
            if c.name in samples and self._cast(c, samples[c.name]) is not None
        ]

    def _doubts_a_point(self, column: Column) -> bool:
        """Semicolons are the sign of a locale in which 1.250 is over a thousand."""
        is_unsettled = column.name not in self._spelling
        return is_unsettled and getattr(self.file, "delimiter", None) == ";"

    def _cast(self, column: Column, values: pa.Array) -> pa.Array | None:
        """The quick way to a number column, where no cell needs a closer look."""
        needs_a_look = self._spelling.get(column.name) == "," or self._doubts_a_point(column)
        if column.kind == "number" and not (needs_a_look and is_text(values.type)):
            with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return values.cast(pa.float64(), safe=False)
        return None

    def read(self, split: Split = Split(), keep_blank_rows: bool = False) -> Iterator[RawBatch]:
        for raw in self.file.read(split):
            typed = pa.record_batch({c.name: self._convert(c, raw) for c in self.columns})
            if (
                keep_blank_rows
                or not isinstance(self.file, Delimited)
                or not all(c.null_count for c in typed.columns)
            ):
                yield RawBatch(typed, raw.place)
                continue
            # Spreadsheets save an empty row as a run of separators.
            filled = functools.reduce(
                pc.or_, (cells.as_text(c, [""]).is_valid() for c in raw.cells.columns)
            )
            yield keep_rows(RawBatch(typed, raw.place), filled)

    def _convert(self, column: Column, raw: RawBatch) -> pa.Array:
        if self._names.get(column.name) not in raw.cells.schema.names:
            return pa.nulls(raw.cells.num_rows, column.arrow_type)
        values = _plain(raw.cells.column(self._names[column.name]))
        if column.kind == "array":
            flat = array.flatten(
                column.name, values, column.shape, lambda row: f"{self.file.path}, {raw.place(row)}"
            )
            known = spelling.without_sentinels(flat.values, column.spelling)
            return pa.FixedSizeListArray.from_arrays(known.fill_null(float("nan")), column.size)
        if column.kind == "timestamp" and (
            pa.types.is_timestamp(values.type) or pa.types.is_date(values.type)
        ):
            parsed = values.cast(cells.TIMESTAMP, safe=False)
        elif (parsed := self._cast(column, values)) is None:
            parsed = self._read_text(column, values, raw)
        if column.kind in ("number", "timestamp"):
            parsed = spelling.without_sentinels(parsed, column.spelling)
        return _plain(parsed)

    def _read_text(self, column: Column, values: pa.Array, raw: RawBatch) -> pa.Array:
        try:
            keeps_padding = column.is_key and not self.file.pads_cells
            text = spelled(values) if keeps_padding else column.spelling.text(values)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise DataError(
                f"{self.file.path}: column {column.name!r} holds {values.type}, not a "
                f"{column.kind}."
            ) from None
        for written, meaning in self.value_maps.get(column.name, {}).items():
            text = pc.if_else(pc.equal(text, written), meaning, text)
        parsed = self._parse(column, text)
        if parsed.null_count > text.null_count:
            row = pc.index(pc.and_(parsed.is_null(), text.is_valid()), True).as_py()
            raise DataError(
                f"{self.file.path}, {raw.place(row)}: {self._complaint(column, text[row].as_py())}"
            )
        return parsed

    def _parse(self, column: Column, text: pa.Array) -> pa.Array:
        if column.kind == "number" and self._doubts_a_point(column):
            text = pc.if_else(cells.leaves_mark_in_doubt(text), pa.scalar(None, text.type), text)
        if column.kind in ("number", "timestamp"):
            return column.spelling.parse(text, self._spelling.get(column.name))
        if column.kind == "boolean":
            return cells.parse_booleans(text)
        too_long = pc.greater(pc.binary_length(text), MAX_CELL_BYTES)
        return (
            pc.if_else(too_long, pa.scalar(None, pa.string()), text)
            if pc.any(too_long).as_py()
            else text
        )

    @staticmethod
    def _complaint(column: Column, value: str) -> str:
        where = f"{value[:80]!r} in column {column.name!r}"
        if column.kind == "category":
            return (
                f"a cell in column {column.name!r} is over the limit of {MAX_CELL_BYTES:,} bytes."
            )
        if column.kind == "number" and any(
            cells.parse_numbers(pa.array([value]), m).drop_null() for m in ".,"
        ):
            return f"{where} leaves the decimal mark in doubt. Set data.decimal to '.' or ','."
        return (
            f"{where} is not a {column.kind}. Correct it, list it in data.missing, or make the "
            "column a category in data.kinds."
        )


def keep_rows(batch: RawBatch, keep: pa.Array) -> RawBatch:
    """Filters a batch, whose rows still know their place in the file."""
    kept = pc.indices_nonzero(keep)
    return RawBatch(batch.cells.filter(keep), lambda row: batch.place(kept[row].as_py()))
