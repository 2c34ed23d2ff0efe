"""Which decimal mark a file's numbers are read with: one for all of its columns."""

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import is_text
from estrata.columns.column import Column, FileSample
from estrata.columns.spelling import DecimalMark, detect_mark
from estrata.errors import DataError

_IN_DOUBT = DecimalMark(".", ".,")


class Written(NamedTuple):
    """A column that a file holds as text, and whether training parted its thousands."""

    column: Column
    has_thousands: bool

    def text(self, files: FileSample) -> pa.Array:
        return self.column.text(files.samples[self.column.name])

    def usual_mark(self, delimiter: str | None) -> DecimalMark:
        """For a file that proves none. Semicolons are the sign of a locale with decimal commas."""
        if not (learnt := self.column.written_as):
            return _IN_DOUBT if delimiter == ";" else DecimalMark()
        is_foreign = delimiter == ";" and learnt == "."
        is_sure = self.has_thousands and not is_foreign
        return DecimalMark(learnt, "" if is_sure else cells.other_mark(learnt))


def _is_contradicted(decimal: str, files: FileSample) -> bool:
    """By a column that is not read. It may hold no numbers at all, so it can only raise doubt."""
    if decimal == "." and files.delimiter == ",":
        return False  # Between commas, "1,5" is as likely a list.
    other = cells.other_mark(decimal)
    return any(
        other in cells.decimal_marks(cells.as_text(values, ()))
        for values in files.unused()
        if is_text(values.type) and pc.match_substring(values, other).true_count
    )


def presumed(written: Mapping[str, Written], files: FileSample) -> dict[str, DecimalMark]:
    """Marks for many files at once. Any cell that `settled` might read otherwise is unreadable."""
    if files.decimal:
        return dict.fromkeys(written, DecimalMark(files.decimal, ""))
    marks = {name: each.usual_mark(files.delimiter) for name, each in written.items()}
    decimals = {mark.decimal for mark in marks.values()}
    if len(decimals) > 1:
        return dict.fromkeys(written, _IN_DOUBT)
    if decimals and _is_contradicted(decimal := decimals.pop(), files):
        return dict.fromkeys(written, DecimalMark(decimal, ".,"))
    return marks


def settled(written: Mapping[str, Written], files: FileSample) -> dict[str, DecimalMark]:
    """The user's option decides, then the file's own cells, and then the training data."""
    if files.decimal:
        return dict.fromkeys(written, DecimalMark(files.decimal, ""))
    texts = {name: each.text(files) for name, each in written.items()}
    proven = detect_mark(texts, lambda name: files.read_all(written[name].column))

    def mark_of(name: str) -> DecimalMark:
        if not proven:
            usual = written[name].usual_mark(files.delimiter)
            if cells.has_mark_in_doubt(texts[name]) and _is_contradicted(usual.decimal, files):
                return usual._replace(ambiguous=".,")
            return usual
        # A list such as "1,5" must not turn another column's 1.250 into 1250.
        is_new = proven == files.delimiter and proven != written[name].column.written_as
        is_borrowed = is_new and proven not in cells.decimal_marks(texts[name][:5000])
        return DecimalMark(proven, "." if is_borrowed else "")

    return {name: mark_of(name) for name in written}


def has_thousands(column: Column, files: FileSample) -> bool:
    """Whether a training column parts its thousands. Raises if its files only seem to."""
    assert column.written_as
    text = pc.unique(column.text(files.samples[column.name]))
    other = cells.other_mark(column.written_as)
    if not pc.match_substring(text, other).true_count:
        return False
    fractions = text.filter(cells.leaves_mark_in_doubt(text, column.written_as))
    if len(fractions) and not cells.decimal_marks(text):
        for later, place in files.read_all(column):
            if (row := pc.index(cells.leaves_mark_in_doubt(later, other), True).as_py()) >= 0:
                raise DataError(
                    f"{place(row)}: {later[row].as_py()!r} in column {column.name!r} would be in "
                    f"the thousands, and {fractions[0].as_py()!r} in the same column would not. "
                    "Save the files with one decimal mark, and without thousands separators."
                )
    return True
