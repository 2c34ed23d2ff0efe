"""A column's cell format: the decimal mark or date format that its values are written in.

An export stores the formats of its training data, so that files, DataFrames and clients all read
a cell the same way. The stored format is used unless the new cells contradict it.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import cast_to_text, is_text, match_names
from estrata.columns.statistics import as_floats
from estrata.errors import DataError, ServingError
from estrata.process.lazy import tf

FORMATS_SIGNATURE = "spellings"  # The export's signature that returns them.


class CellFormat(NamedTuple):
    """How a column is written. `written_as` is the training data's decimal mark or date format."""

    is_time: bool
    written_as: str | None
    missing: tuple[str, ...]
    unit: str | None = None

    def text(self, values: pa.Array) -> pa.Array:
        return cells.without_unit(cells.as_text(values, self.missing), self.unit)

    def parse(self, text: pa.Array, text_format: str | None) -> pa.Array:
        if self.is_time:
            return cells.parse_times(text, text_format or cells.ISO)
        return cells.parse_numbers(text, text_format)


class TextBatch(NamedTuple):
    """Some of a column's text, and a function that says where each row is."""

    text: pa.Array
    locate_row: Callable[[int], str]


class DecimalMark(NamedTuple):
    """How to read numbers. A cell such as "1,250" is unreadable if its mark is in `ambiguous`."""

    decimal: str = "."
    ambiguous: str = ","

    def parse(self, text: pa.Array) -> pa.Array:
        if any(pc.match_substring(text, mark).true_count for mark in self.ambiguous):
            is_ambiguous = cells.is_ambiguous_number(text, self.ambiguous)
            text = pc.if_else(is_ambiguous, pa.scalar(None, text.type), text)
        return cells.parse_numbers(text, self.decimal)

    def normalise(self, text: pa.Array) -> pa.Array:
        """Rewrites each readable number with a decimal point and no thousands separator."""
        has_mark = pc.match_substring_regex(text, "[.,]")  # A double would round a long id.
        return pc.coalesce(pc.if_else(has_mark, cast_to_text(self.parse(text)), text), text)


@functools.cache
def sentinels(fmt: CellFormat) -> pa.Array:
    """Returns the numbers or times that mean missing, so that -999 also matches -999.0."""
    words = pa.array(sorted(set(fmt.missing) - set(cells.MISSING_VALUE)), pa.string())
    if not len(words):
        return pa.array([], cells.TIMESTAMP if fmt.is_time else pa.float64())
    values = pc.coalesce(fmt.parse(words, fmt.written_as), fmt.parse(words, None))
    if fmt.is_time:
        return values.drop_null()
    numbers = values.drop_null().to_numpy()
    with np.errstate(over="ignore"):
        narrow = numbers[numbers % 1 != 0].astype(np.float32)  # As a tf.Example holds -999.9.
    return pa.array(np.union1d(numbers, narrow))


def without_sentinels(values: Any, fmt: CellFormat) -> Any:
    """Replaces the sentinels with null in an Arrow array, or with NaN in a tensor."""
    if not len(absent := sentinels(fmt)):
        return values
    if isinstance(values, pa.Array | pa.ChunkedArray):
        is_absent = pc.is_in(values, absent.cast(values.type, safe=False))
        return pc.if_else(is_absent, pa.scalar(None, values.type), values)
    listed = tf.cast(as_floats(absent), values.dtype)
    is_absent = tf.reduce_any(tf.equal(values[..., None], listed), -1)
    return tf.where(is_absent, tf.constant(np.nan, values.dtype), values)


def detect_date_formats(
    name: str, pieces: Iterable[TextBatch], written_as: str | None
) -> list[str]:
    """Reads until a cell proves the date format. Returns two only if they agree on every cell."""
    candidates: list[str] = []
    example = None
    for text, locate in pieces:
        if text.null_count == len(text):
            continue
        fitting = cells.date_formats(text)
        if written_as and written_as not in fitting:
            unread = cells.parse_times(text, written_as).null_count - text.null_count
            if not unread:
                return [written_as]
        if len(fitting) < 2:
            if not candidates or set(fitting) & set(candidates):
                return fitting or [written_as or cells.ISO]
            continue
        candidates = fitting
        differs = pc.not_equal(*(cells.parse_times(text, each) for each in candidates))
        if example is None and (row := pc.index(differs, True).as_py()) >= 0:
            example = f"{locate(row)}: the date {text[row].as_py()!r} in column {name!r}"
    if written_as and (written_as in candidates or not candidates):
        return [written_as]
    if example:
        raise DataError(
            f"{example} is ambiguous. "
            f"Set data.date_format to {candidates[0]!r} or {candidates[1]!r}."
        )
    return candidates


def detect_mark(
    texts: Mapping[str, pa.Array], read_all: Callable[[str], Iterable[TextBatch]] = lambda name: ()
) -> str | None:
    """Returns the decimal mark of a table's number columns, if any cell proves it.

    If cells disagree, the commoner mark wins, so that the error names the odd cell.
    """
    first = [text[:5000] for text in texts.values()]
    if proven := set().union(*map(cells.decimal_marks, first)):
        return cells.commoner_mark(first) if len(proven) > 1 else proven.pop()
    for name, text in texts.items():
        if cells.has_ambiguous_number(text):
            for later, _ in read_all(name):
                if cells.decimal_marks(later):
                    return cells.commoner_mark([later])
    return None


def mark_error(name: str, cell: str) -> str | None:
    """Explains why a cell was refused, if some decimal mark would make it a number."""
    text = pa.array([cell], pa.string())
    marks = [mark for mark in ".," if not cells.parse_numbers(text, mark).null_count]
    if not marks:
        return None
    if marks[1:]:
        return f"{cell[:80]!r} in column {name!r} leaves the decimal mark in doubt."
    needed, other = ("point", "comma") if marks == ["."] else ("comma", "point")
    return (
        f"{cell[:80]!r} in column {name!r} needs a decimal {needed}, but the table is read with a "
        f"decimal {other}. Write all of its numbers with one mark."
    )


def parse_text_columns(rows: pa.Table, formats: Mapping[str, CellFormat]) -> pa.Table:
    """Parses the text in a table's columns of numbers or times."""
    names = match_names(formats, rows.schema.names)
    texts = {
        name: formats[name].text(rows[column].combine_chunks())
        for name, column in names.items()
        if is_text(rows[column].type) or pa.types.is_time(rows[column].type)
    }
    numbers = {name: text for name, text in texts.items() if not formats[name].is_time}
    mark = detect_mark(numbers, lambda name: [TextBatch(texts[name], str)])
    for name, text in texts.items():
        fmt = formats[name]
        text_format = mark or fmt.written_as
        if fmt.is_time:
            batch = TextBatch(text, lambda row: f"Row {row + 1}")
            text_format = next(iter(detect_date_formats(name, [batch], fmt.written_as)), None)
        values = fmt.parse(text, text_format)
        if (row := pc.index(pc.and_(values.is_null(), text.is_valid()), True).as_py()) >= 0:
            cell, kind = text[row].as_py(), "time" if fmt.is_time else "number"
            fault = (name in numbers and mark_error(name, cell)) or (
                f"{cell[:80]!r} in column {name!r} cannot be read as a {kind} without guessing."
            )
            raise ServingError(f"Row {row + 1}: {fault}")
        values = without_sentinels(values, fmt)
        rows = rows.set_column(rows.schema.get_field_index(names[name]), names[name], values)
    return rows
