"""Finds the rows of a text table that are not data: titles, headers, units and totals."""

import collections
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import decode_values, is_text

_NUMERIC = re.compile(r"[-+\u2212($€£¥₹ ]*[.,]?\d[-+\d.,:/' eETZ]*[ %$€£¥₹)]*")
_MISSING = {"", "?", "na", "n/a", "n.a.", "#n/a", "null", "none", "nan", "nat", "<na>", "\\n", "."}
_DASH = re.compile(r"[-\u2013\u2014]{1,2}")
_SYMBOL = (
    r"([kmcµμnhMGd]?(m|g|s|l|L|Pa|W|Wh|V|A|Hz|J|N|B|bar|mol|cal)|K|°[CF]?|deg ?[CF]?|%|‰|[$€£¥₹]"
    r"|(?i:usd|eur|gbp|chf|jpy|h|hrs?|min|sec|yrs?|ft|in|mi|lbs?|oz|mph|kph|rpm|psi|ppm|ppb|mmhg|bpm"
    r"|pcs|(unit|count|year|month|week|day|hour|minute|second|meter|metre|gram|degree|dollar|euro)s?"
    r"|percent))(\^?-?[1-3²³])?"
)
_UNIT = re.compile(
    rf"\[.*\]|\(.*\)|[-=]{{3,}}|(?i:[ymd]{{2,4}}[-/.][-/.ymdhs: ]+|hh:mm(:ss)?)"
    rf"|({_SYMBOL}|1(?=/))([/·* ]{_SYMBOL})*"
)
_TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum:?|summe|gesamt")


def _filled_cells(rows: pa.RecordBatch, row: int) -> Iterator[tuple[pa.Array, Any]]:
    for column in map(rows.column, range(rows.num_columns)):
        if (cell := column[row].as_py()) is not None and str(cell).strip():
            yield column, cell


def labelled_total(rows: pa.RecordBatch) -> int | None:
    """Returns the last non-empty row's index, if it is a unique word like "Total" and numbers."""
    for row in reversed(range(1, rows.num_rows)):
        filled = _filled_cells(rows, row)
        for column, word in filled:
            is_totals = (
                _TOTAL.fullmatch(str(word).strip())
                and (others := list(filled))
                and all(_NUMERIC.fullmatch(str(cell)) for _, cell in others)
                and pc.equal(column, word).true_count == 1
            )
            return row if is_totals else None
    return None


def adds_up(row: pa.RecordBatch, batches: Iterable[pa.RecordBatch]) -> bool:
    """Whether a row holds the sums of the others. `batches` are the whole file, with that row."""

    def numbers(column: pa.Array, mark: str) -> pa.Array:
        return cells.parse_numbers(cells.as_text(decode_values(column), ()), mark)

    totals = {
        (name, mark): total
        for name in row.schema.names
        for mark in ".,"
        if (total := numbers(row.column(name), mark)[0].as_py())
    }
    sums, terms = {key: -total for key, total in totals.items()}, dict.fromkeys(totals, -1)
    for batch in batches:
        for name, mark in totals:
            values = numbers(batch.column(name), mark)
            values = values.filter(pc.and_(pc.is_finite(values), pc.not_equal(values, 0)))
            sums[name, mark] += pc.sum(values, min_count=0).as_py()
            terms[name, mark] += len(values)
    # Allow 1%, since a spreadsheet's total includes digits that the cells do not show.
    equal = [key for key, total in totals.items() if math.isclose(total, sums[key], rel_tol=0.01)]
    if any(terms[key] > 1 for key in equal):
        return True
    return bool(equal) and {name for name, _ in equal} == {name for name, _ in totals}


def classify_first_row(
    rows: Sequence[Sequence[str]], missing: Collection[str]
) -> Literal["data", "units", "doubtful"]:
    """Classifies the first row. Units are non-numbers above numbers, and do not recur below."""
    first = [cell.strip() for cell in rows[0]]
    if any(map(_NUMERIC.fullmatch, first)):
        return "data"
    over_numbers, over_text, dashes, numeric_columns = [], [], 0, 0
    for index, cell in enumerate(first):
        below = [row[index].strip() for row in rows[1:] if index < len(row)]
        values = [v for v in below if v.lower() not in _MISSING and not _DASH.fullmatch(v)]
        is_numeric = 2 * sum(bool(_NUMERIC.fullmatch(v)) for v in values) > len(values)
        numeric_columns += is_numeric
        if cell.lower() in _MISSING or cell in missing:
            continue
        if _DASH.fullmatch(cell):
            dashes += cell not in below
        elif cell in below:
            return "data"
        elif is_numeric:
            over_numbers.append(cell)
        else:
            over_text.append(cell)
    words = [*over_numbers, *over_text]
    units = [word for word in words if _UNIT.fullmatch(word)]
    if over_numbers and units == words:
        return "units"
    if over_numbers:
        return "doubtful" if units or len(set(over_numbers)) > 1 else "data"
    # Dashes may stand for "no unit", or for a row of missing values.
    is_marked = bool(units) or (dashes > 0 and len(first) > 1)
    return "doubtful" if numeric_columns and units == words and is_marked else "data"


def blank_repeated_headers(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Turns repeated header rows, as in concatenated files, into rows of nulls."""
    if rows.num_columns < 2 or not all(map(is_text, rows.schema.types)):
        return rows
    blanks = np.ones(rows.num_rows, bool)
    for index, name in enumerate(rows.schema.names):
        if not (is_name := pc.equal(rows.column(index), pa.scalar(name, pa.string()))).true_count:
            return rows
        blanks &= np.asarray(is_name.fill_null(False))
    return rows.take(pa.array(np.arange(rows.num_rows), mask=blanks))


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def table_start(rows: Sequence[list[str]], named_columns: int) -> int:
    """Returns the index of the first row after any titles. `named_columns` counts data.columns."""
    width = usual_width(rows)
    # A title or a note fills a cell or two; the header fills most of the widest row. Its first
    # cell may be empty, above the row numbers that pandas and R write.
    fullest = max(map(count_filled, rows))
    enough = max(min(2, fullest), fullest // 2 + 1)

    def begins_table(row: list[str]) -> bool:
        count = count_filled(row)
        if named_columns or row[0].startswith("# "):
            return len(row) == width and count > 0
        if count and not row[0].strip():
            count += 1
        return count >= enough

    return next((index for index, row in enumerate(rows) if begins_table(row)), 0)


def usual_width(rows: Iterable[list[str]]) -> int:
    widths = collections.Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width))
