"""Chooses the decimal mark that a file's numbers are read with: one for all its columns."""

from collections.abc import Mapping

import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import is_text
from estrata.columns.column import Column, FileSample
from estrata.columns.parsing import DecimalMark, detect_mark
from estrata.errors import DataError

UNKNOWN = DecimalMark(".", ".,")  # Neither "1.250" nor "1,250" can be read.
# Maps each number column that a file holds as text to the mark to use if no cell proves one.
Defaults = Mapping[Column, DecimalMark]


def _is_contradicted(decimal: str, files: FileSample) -> bool:
    """Whether an unused column shows the other mark.

    Such a column may not hold numbers at all, so it can raise doubt but cannot prove a mark.
    """
    if decimal == "." and files.delimiter == ",":
        return False  # Between commas, "1,5" is as likely a list.
    other = cells.other_mark(decimal)
    return any(
        other in cells.decimal_marks(cells.as_text(values, ()))
        for values in files.unused()
        if is_text(values.type) and pc.match_substring(values, other).true_count
    )


def assume_marks(defaults: Defaults, files: FileSample) -> dict[str, DecimalMark]:
    """Returns marks for many files at once. They reject cells that could differ by file."""
    marks = {column.name: mark for column, mark in defaults.items()}
    if files.decimal:
        return dict.fromkeys(marks, DecimalMark(files.decimal, ""))
    decimals = {mark.decimal for mark in marks.values()}
    if len(decimals) > 1:
        return dict.fromkeys(marks, UNKNOWN)
    if decimals and _is_contradicted(decimal := decimals.pop(), files):
        return dict.fromkeys(marks, DecimalMark(decimal, ".,"))
    return marks


def detect_marks(defaults: Defaults, files: FileSample) -> dict[str, DecimalMark]:
    """Returns each column's mark: the user's, else what the cells prove, else the default."""
    columns = {column.name: column for column in defaults}
    if files.decimal:
        return dict.fromkeys(columns, DecimalMark(files.decimal, ""))
    texts = {name: files.text(column) for name, column in columns.items()}
    proven = detect_mark(texts, lambda name: files.read_all(columns[name]))

    def choose(column: Column, default: DecimalMark) -> DecimalMark:
        text = texts[column.name]
        if not proven:
            if cells.has_ambiguous_number(text) and _is_contradicted(default.decimal, files):
                return default._replace(ambiguous=".,")
            return default
        # A list such as "1,5" must not turn another column's 1.250 into 1250.
        is_new = proven == files.delimiter and proven != column.written_as
        is_borrowed = is_new and proven not in cells.decimal_marks(text[:5000])
        return DecimalMark(proven, "." if is_borrowed else "")

    return {column.name: choose(column, default) for column, default in defaults.items()}


def learn_marks(defaults: Defaults, files: FileSample) -> list[Column]:
    """Returns the columns whose mark the training files show, with that mark recorded."""
    marks, learnt = detect_marks(defaults, files), []
    for column in defaults:
        mark, text = marks[column.name], pc.unique(files.text(column))
        if mark.parse(text).null_count > text.null_count:
            return []  # Files that disagree with each other say nothing about the next file.
        if mark.ambiguous in ("", "."):
            learnt.append(column.model_copy(update={"written_as": mark.decimal}))
    return [c.model_copy(update={"has_thousands": _has_thousands(c, files)}) for c in learnt]


def _has_thousands(column: Column, files: FileSample) -> bool:
    """Whether a training column has thousands separators. Raises if its files mix two marks."""
    assert column.written_as
    text = pc.unique(files.text(column))
    other = cells.other_mark(column.written_as)
    if not pc.match_substring(text, other).true_count:
        return False
    fractions = text.filter(cells.is_ambiguous_number(text, column.written_as))
    if len(fractions) and not cells.decimal_marks(text):
        for later, locate in files.read_all(column):
            if (row := pc.index(cells.is_ambiguous_number(later, other), True).as_py()) >= 0:
                raise DataError(
                    f"{locate(row)}: {later[row].as_py()!r} in column {column.name!r} would be in "
                    f"the thousands, and {fractions[0].as_py()!r} in the same column would not. "
                    "Save the files with one decimal mark, and without thousands separators."
                )
    return True
