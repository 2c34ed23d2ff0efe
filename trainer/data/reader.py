"""The one reader: any supported file in, typed Arrow record batches out."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from serving.columns import decoded
from trainer.data import arrays, cells
from trainer.data.delimited import Delimited
from trainer.data.files import open_file
from trainer.data.formats import Format, RawBatch, Split
from trainer.data.limits import MAX_CELL_BYTES
from trainer.data.schema import Column, Schema
from trainer.errors import DataError, suggest
from trainer.job import ReadOptions

_SAMPLE_ROWS = 50_000
_SAMPLE_BYTES = 32 << 20


def open_for(schema: Schema, path: str, overrides: Mapping[str, Any]) -> Format:
    """Opens a file that may, unlike the training files, have a header or leave the label out."""
    options = ReadOptions(**schema.read_options.model_dump() | dict(overrides))
    if options.columns and "columns" not in overrides:
        with contextlib.suppress(DataError):
            with_header = open_file(path, options.model_copy(update={"columns": ()}))
            if all(column.name in with_header.names for column in schema.features):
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
                if arrays.is_nested(column.type)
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
        for name in (n for n in names if n in batch.schema.names and not (is_full and n in pieces)):
            column = _plain(batch.column(name))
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
    found = empty | {name: pa.concat_arrays(parts) for name, parts in pieces.items()}
    return {name: found[name][:_SAMPLE_ROWS] for name in names if name in found}


def require_columns(file: Format, names: Iterable[str]) -> None:
    for name in names:
        if name not in file.names:
            found = [other for other in file.names if other]
            numeric = cells.parse_numbers(pa.array(found, pa.string()), ".")
            headerless = isinstance(file, Delimited) and numeric.null_count < len(numeric)
            hint = " If the file has no header, list the names in data.columns." * headerless
            raise DataError(
                f"{file.path} has no column {name!r}. {suggest(name, found, 'columns')}{hint}"
            )


def _is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


@dataclasses.dataclass
class Table:
    """One file, read as the given columns. It settles the file's own spelling of each."""

    file: Format
    columns: Sequence[Column]
    value_maps: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.file.names:  # Otherwise it is an empty file of records.
            require_columns(self.file, [column.name for column in self.columns])
        spelled = [c for c in self.columns if c.kind in ("number", "timestamp")]
        samples = sample_columns(
            [self.file], [c.name for c in spelled if c.name in self.file.names]
        )
        texts = {
            column: cells.as_text(samples[column.name], column.missing)
            for column in spelled
            if column.name in samples and _is_text(samples[column.name])
        }
        marks = {
            c: cells.decimal_marks(text[:5000]) for c, text in texts.items() if c.kind == "number"
        }
        in_file = set().union(*marks.values())
        self._spelling: dict[str, str | None] = {}
        for column, text in texts.items():
            if column.kind == "timestamp":
                self._spelling[column.name] = self._date_format(column, text)
            else:
                self._spelling[column.name] = self.file.options.decimal or self._decimal_mark(
                    column, text, marks[column], in_file
                )
        self.file.plain_numbers = [
            c.name for c in texts if self._cast(c, samples[c.name]) is not None
        ]

    def _cast(self, column: Column, values: pa.Array) -> pa.Array | None:
        """The quick way to a number column, where no cell needs a closer look."""
        if (
            column.kind == "number"
            and self._spelling.get(column.name) != ","
            and not self.file.options.missing
        ):
            with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return values.cast(pa.float64(), safe=False)
        return None

    def _decimal_mark(
        self, column: Column, text: pa.Array, own: set[str], in_file: set[str]
    ) -> str | None:
        delimiter = getattr(self.file, "delimiter", ",")
        # Between commas, "1,5" in another column is as likely a list as a number.
        proven = own or in_file - ({","} if delimiter == "," else set())
        if len(proven) == 1:
            return next(iter(proven))
        # Semicolons are the sign of a locale in which 1.250 is over a thousand.
        row = pc.index(pc.match_substring_regex(text, r"^[+-]?[1-9]\d{0,2}\.\d{3}$"), True).as_py()
        if delimiter == ";" and row >= 0:
            raise DataError(
                f"{self.file.path}, data row {row + 1}: "
                f"{self._complaint(column, text[row].as_py())}"
            )
        return None

    def _date_format(self, column: Column, text: pa.Array) -> str:
        given = self.file.options.date_format
        if given and cells.parse_times(text.drop_null()[:100], given).drop_null():
            return given
        formats = cells.date_formats(text)
        if len(formats) > 1:
            first, second = (cells.parse_times(text, f) for f in formats[:2])
            row = max(pc.index(pc.not_equal(first, second), True).as_py(), 0)
            raise DataError(
                f"{self.file.path}, data row {row + 1}: the date {text[row].as_py()!r} in column "
                f"{column.name!r} is ambiguous. Set data.date_format to {formats[0]!r} or "
                f"{formats[1]!r}."
            )
        return formats[0] if formats else cells.ISO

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
        if column.name not in raw.cells.schema.names:
            return pa.nulls(raw.cells.num_rows, column.arrow_type)
        values = _plain(raw.cells.column(column.name))
        if column.kind == "array":
            return arrays.flatten(
                column.name, values, column.shape, lambda row: f"{self.file.path}, {raw.place(row)}"
            )
        if (numbers := self._cast(column, values)) is not None:
            return _plain(numbers)
        if column.kind == "timestamp" and pa.types.is_temporal(values.type):
            return values.cast(cells.TIMESTAMP, safe=False)
        try:
            text = cells.as_text(values, column.missing)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise DataError(
                f"{self.file.path}: column {column.name!r} holds {values.type}, not a "
                f"{column.kind}."
            ) from None
        for spelling, meaning in self.value_maps.get(column.name, {}).items():
            text = pc.if_else(pc.equal(text, spelling), meaning, text)
        parsed = self._parse(column, text)
        if parsed.null_count > text.null_count:
            row = pc.index(pc.and_(parsed.is_null(), text.is_valid()), True).as_py()
            raise DataError(
                f"{self.file.path}, {raw.place(row)}: {self._complaint(column, text[row].as_py())}"
            )
        if column.kind == "number" and self.file.options.missing:  # -999 also means -999.0.
            sentinels = cells.parse_numbers(pa.array(self.file.options.missing), None)
            parsed = pc.if_else(pc.is_in(parsed, sentinels), pa.scalar(None, parsed.type), parsed)
        return _plain(parsed)

    def _parse(self, column: Column, text: pa.Array) -> pa.Array:
        if column.kind == "number":
            return cells.parse_numbers(text, self._spelling.get(column.name))
        if column.kind == "boolean":
            return cells.parse_booleans(text)
        if column.kind == "timestamp":
            return cells.parse_times(text, self._spelling.get(column.name) or cells.ISO)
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
