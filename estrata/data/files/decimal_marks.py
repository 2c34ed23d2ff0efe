"""Rewrites numbers such as "41,25" or "1,250.5" as 41.25 and 1250.5, when no schema is known.

All columns of a table share one decimal mark, so an unambiguous column decides for the others.
"""

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells, parsing
from estrata.columns.arrow import decode_values, is_text, match_names
from estrata.columns.kinds import Number
from estrata.data.files.formats import Format, RawBatch
from estrata.errors import DataError

_FIRST_ROWS = 1000


def normalise_number_columns(
    columns: dict[str, pa.Array], missing: Sequence[str]
) -> dict[str, pa.Array]:
    """Rewrites the text columns whose first rows are numbers. Other columns are unchanged."""
    first = {name: values[:_FIRST_ROWS] for name, values in columns.items()}
    with_commas = [name for name in first if pc.match_substring(first[name], ",").true_count]
    if not any(Number.matches(first[name], missing, None) for name in with_commas):
        return columns
    texts = {
        name: cells.as_text(columns[name], missing)
        for name in first
        if Number.matches(first[name], missing, None)
    }
    decimal = parsing.detect_mark(texts)
    mark = parsing.DecimalMark(decimal, "") if decimal else parsing.DecimalMark()
    return columns | {name: mark.normalise(text) for name, text in texts.items()}


def normalise_numbers(
    file: Format, batch: RawBatch, columns: Mapping[str, pa.Array]
) -> dict[str, pa.Array]:
    """Rewrites columns that must hold numbers. Raises if a number's decimal mark is ambiguous."""
    typed = match_names(columns, file.typed_numbers)
    texts = {
        name: cells.as_text(decode_values(column), cells.MISSING_VALUE)
        for name, column in columns.items()
        if is_text(column.type) and name not in typed
    }
    decimal = file.options.decimal or parsing.detect_mark(texts)
    ambiguous = ".," if getattr(file, "delimiter", None) == ";" else ","
    mark = parsing.DecimalMark(decimal, "") if decimal else parsing.DecimalMark(".", ambiguous)
    rewritten = {}
    for name, text in texts.items():
        if mark.decimal == "," or "." in mark.ambiguous or pc.match_substring(text, ",").true_count:
            is_number = pc.match_substring_regex(text, r"^[^\[]*\d")  # Not a list, nor a word.
            row = pc.index(pc.and_(is_number, mark.parse(text).is_null()), True).as_py()
            if row >= 0 and (fault := parsing.mark_error(name, text[row].as_py())):
                raise DataError(
                    f"{file.path}, {batch.locate_row(row)}: {fault} --decimal sets the mark."
                )
            rewritten[name] = mark.normalise(text)
    return rewritten
