"""Parses cells as numbers, booleans and times, in any of their common formats.

Each parser returns null for a cell that it cannot read; the caller decides what that means.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.arrow import cast_to_text

# "NA" and "None" are left out, since they can be real categories, such as Namibia's code.
MISSING_TEXT = ("", "?", "N/A", "n/a", "#N/A", "null", "NULL", "NaN", "nan", "<NA>", "\\N")
_MISSING_WORDS = ("NA", "na", "n.a.", "None", "none", "Null", "NAN", "NaT")
_MISSING_SIGNS = ("-", "--", ".", "\u2013", "\u2014")
_FORMULA_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!")
MISSING_VALUE = (*MISSING_TEXT, *_MISSING_WORDS, *_MISSING_SIGNS, *_FORMULA_ERRORS)
TRUE_WORDS = ("true", "yes", "t", "y", "1")
FALSE_WORDS = ("false", "no", "f", "n", "0")
TIMESTAMP = pa.timestamp("us")
ISO = "ISO8601"
CLOCK = "%H:%M:%S"  # Stands for any of CLOCKS. As in strptime, the day is 1 January 1900.
CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%H:%M:%S.%f")
SPACES = r"[\s\pZ\v\x{1c}-\x{1f}\x{85}\x{200b}\x{feff}]+"

_NO_TEXT = pa.nulls(1, pa.string())[0]  # pa.scalar would import pandas.
_DECORATION = r"^[$€£¥₹]\s*|\s*[$€£¥₹%]$"
_SPACED_THOUSANDS = r"^[+-]?\d{1,3}(['’\x{a0}\x{202f} ]\d{3})+([.,]\d+)?$"  # noqa: RUF001
_PLAIN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"


@functools.lru_cache(256)
def _as_array(words: tuple[str, ...]) -> pa.Array:
    return pa.array(words, pa.string())


def as_text(cells: pa.Array, missing: Iterable[str]) -> pa.Array:
    """Returns trimmed text, with null for each missing value."""
    text = pc.utf8_trim_whitespace(cast_to_text(cells))
    is_missing = pc.is_in(text, _as_array(tuple(missing)))
    return pc.if_else(is_missing, _NO_TEXT, text) if is_missing.true_count else text


def _where(condition: pa.Array, text: pa.Array) -> pa.Array:
    return pc.if_else(condition, text, _NO_TEXT)


def _strip_symbols(text: pa.Array) -> pa.Array:
    """Drops currency and percent signs, and rewrites negatives such as (5) or 5- as -5."""
    text = pc.replace_substring(text, "\u2212", "-")
    text = pc.replace_substring_regex(text, r"^\((.*)\)$|^(.*\d)-$", r"-\1\2")
    text = pc.replace_substring_regex(text, r"^([+-])[$€£¥₹]\s*", r"\1")
    text = pc.replace_substring_regex(text, _DECORATION, "")
    spaced = pc.match_substring_regex(text, _SPACED_THOUSANDS)
    return pc.if_else(spaced, pc.replace_substring_regex(text, r"[^\d.,+-]", ""), text)


def common_unit(text: pa.Array) -> str | None:
    """Returns the unit that ends every cell, such as "kg", unless they look like categories."""
    if len(text) and (first := text[0].as_py()) and not any(map(str.isspace, first)):
        return None  # Most columns end here, which saves the cost of the pattern.
    distinct = pc.unique(text).drop_null()
    units = pc.extract_regex(distinct, r"^[+-]?[\d.,]+\pZ(?P<unit>[\pL°][\pL²³/]{0,7})$")
    if len(distinct) <= 10 or units.null_count or len(pc.unique(units.field(0))) > 1:
        return None
    return str(units.field(0)[0])


def without_unit(text: pa.Array, unit: str | None) -> pa.Array:
    return pc.replace_substring_regex(text, rf"\pZ*{unit}$", "") if unit else text


def other_mark(decimal: str) -> str:
    """Returns the thousands separator that goes with a decimal mark."""
    return "." if decimal == "," else ","


def _count_unambiguous(bare: pa.Array, mark: str) -> int:
    """Counts the cells in which `mark` can only be the decimal mark, such as "1,5"."""
    m, o = re.escape(mark), re.escape(other_mark(mark))
    unambiguous = (
        rf"^[+-]?(\d+{m}(\d{{1,2}}|\d{{4,}})|(0|\d{{4,}}){m}\d+"
        rf"|\d{{1,3}}({o}\d{{3}})+{m}\d+|\d{{1,3}}({o}\d{{3}}){{2,}})([eE][+-]?\d+)?$"
    )
    return int(pc.match_substring_regex(bare, unambiguous).true_count)


def decimal_marks(text: pa.Array) -> set[str]:
    """Returns the decimal marks that these cells prove: "1,5" proves a comma, "1,234" nothing."""
    try:
        text.cast(pa.float64())
    except pa.ArrowInvalid:
        bare = _strip_symbols(pc.unique(text))
        return {mark for mark in ".," if _count_unambiguous(bare, mark)}
    # The cast worked, so only a point is possible. The first cells usually prove it.
    is_proven = _count_unambiguous(text[:50], ".") or _count_unambiguous(pc.unique(text[50:]), ".")
    return {"."} if is_proven else set()


def commoner_mark(texts: Sequence[pa.Array]) -> str:
    """Returns the decimal mark that more cells prove."""
    bare = [_strip_symbols(text) for text in texts]
    return max(".,", key=lambda mark: sum(_count_unambiguous(each, mark) for each in bare))


def is_ambiguous_number(text: pa.Array, marks: str = ".,") -> pa.Array:
    """Marks the cells that are 1,000 times larger under one decimal mark than under the other."""
    return pc.match_substring_regex(_strip_symbols(text), rf"^[+-]?[1-9]\d{{0,2}}[{marks}]\d{{3}}$")


def has_ambiguous_number(text: pa.Array) -> bool:
    distinct = pc.unique(text)
    marked = distinct.filter(pc.match_substring_regex(distinct, "[.,]"))
    return bool(marked) and bool(is_ambiguous_number(marked).true_count)


def grouped_pattern(decimal: str) -> str:
    """Returns a pattern for numbers that have thousands separators."""
    thousands = other_mark(decimal)
    return rf"^[+-]?[1-9]\d{{0,2}}(\{thousands}\d{{2,3}})*\{thousands}\d{{3}}(\{decimal}\d*)?$"


def parse_numbers(text: pa.Array, decimal: str | None) -> pa.Array:
    """Parses numbers. If `decimal` is None, it is a point, and a comma is unreadable."""
    if decimal != ",":
        with contextlib.suppress(pa.ArrowInvalid):
            return text.cast(pa.float64())
    bare = _strip_symbols(text)
    if decimal:
        thousands = other_mark(decimal)
        is_grouped = pc.match_substring_regex(bare, grouped_pattern(decimal))
        bare = _where(pc.or_(is_grouped, pc.invert(pc.match_substring(bare, thousands))), bare)
        bare = pc.replace_substring(pc.replace_substring(bare, thousands, ""), decimal, ".")
    numbers = _where(pc.match_substring_regex(bare, _PLAIN), bare).cast(pa.float64())
    return pc.if_else(pc.ends_with(text, "%"), pc.divide(numbers, 100.0), numbers)


def parse_booleans(text: pa.Array) -> pa.Array:
    lower = pc.utf8_lower(text)
    true = pc.is_in(lower, pa.array(TRUE_WORDS))
    false = pc.is_in(lower, pa.array(FALSE_WORDS))
    return pc.if_else(pc.or_(true, false), true, pa.scalar(None, pa.bool_()))


def _with_clocks(date_format: str) -> list[str]:
    """Returns a date format with each time of day, since spreadsheets omit midnight and :00."""
    if date_format == CLOCK:
        return list(CLOCKS)
    if date_format == ISO or "%H" in date_format or "%I" in date_format:
        return [date_format]
    return [date_format, *(f"{date_format} {clock}" for clock in CLOCKS)]


def parse_times(text: pa.Array, date_format: str) -> pa.Array:
    """Parses times. Converts those with a zone to UTC, and takes the others as written."""
    if date_format == ISO:
        with contextlib.suppress(pa.ArrowInvalid):
            return text.cast(TIMESTAMP)
        text = _where(pc.match_substring_regex(text, r"^\d{4}-\d\d?-\d\d?($|[ T])"), text)
        text = pc.replace_substring_regex(text, " UTC$", "Z")
    import pandas as pd

    formats = _with_clocks(date_format)
    if "%b" in date_format:  # "May" does not show whether a file abbreviates its months.
        formats += _with_clocks(date_format.replace("%b", "%B"))
    distinct = text.dictionary_encode()
    texts = distinct.dictionary.to_pandas()
    times = pa.nulls(len(texts), TIMESTAMP)
    for each in formats:
        if times.null_count:
            parsed = pd.to_datetime(texts, format=each, errors="coerce", utc=True)
            naive = pa.array(parsed.dt.tz_localize(None))
            times = pc.coalesce(times, naive.cast(TIMESTAMP, safe=False))
    return times.take(distinct.indices)


_DATE_SHAPES = {
    r"\d{4}-\d\d?-\d\d?": [ISO, "%Y-%m-%d"],
    r"\d{4}/\d\d?/\d\d?": ["%Y/%m/%d"],
    r"\d{4}\.\d\d?\.\d\d?": ["%Y.%m.%d"],
    r"\d\d?\.\d\d?\.\d{4}": ["%d.%m.%Y"],
    r"\d\d\.\d\d\.\d\d": ["%d.%m.%y"],
    r"\d\d?/\d\d?/\d{4}": ["%m/%d/%Y", "%d/%m/%Y"],
    r"\d\d?/\d\d?/\d\d": ["%m/%d/%y", "%d/%m/%y"],
    r"\d\d?-\d\d?-\d{4}": ["%m-%d-%Y", "%d-%m-%Y"],
    r"\d\d?-[A-Za-z]{3}-\d{4}": ["%d-%b-%Y"],
    r"\d\d?-[A-Za-z]{3}-\d\d": ["%d-%b-%y"],
    r"\d\d? [A-Za-z]{3,9} \d{4}": ["%d %b %Y"],
    r"[A-Za-z]{3,9} \d\d?, \d{4}": ["%b %d, %Y"],
}
# Seasons such as 2012-13 and lap times such as 24:10 look the same, so every cell must fit these.
_MONTH_AND_CLOCK_SHAPES = {
    r"\d{4}-\d\d": "%Y-%m",
    r"\d{4}/\d\d": "%Y/%m",
    r"\d\d?/\d{4}": "%m/%Y",
    r"[A-Za-z]{3,9} \d{4}": "%b %Y",
    r"\d\d?:\d\d(:\d\d(\.\d+)?)?( [AaPp][Mm])?": CLOCK,
}


def _candidate_formats(distinct: pa.Array) -> Iterator[str]:
    for shape, formats in _DATE_SHAPES.items():
        if pc.match_substring_regex(distinct[:100], f"^{shape}($|[ T])").true_count:
            yield from formats
    for shape, date_format in _MONTH_AND_CLOCK_SHAPES.items():
        if pc.match_substring_regex(distinct[:100], f"^{shape}$").true_count:
            matching = distinct.filter(pc.match_substring_regex(distinct, f"^{shape}$"))
            if not parse_times(matching, date_format).null_count:
                yield date_format


def date_formats(text: pa.Array) -> list[str]:
    """Returns the format that reads the most cells; or two, if day and month may be swapped."""
    distinct = pc.unique(text).drop_null()
    unread = {}
    for date_format in _candidate_formats(distinct):
        unread[date_format] = parse_times(distinct, date_format).null_count
        if date_format == ISO and not unread[ISO]:
            break
    best = min(unread, key=unread.__getitem__, default=None)
    if best is None or unread[best] == len(distinct):
        return []
    swapped = best.translate(str.maketrans("dm", "md"))
    return [best, swapped] if swapped != best and unread.get(swapped) == unread[best] else [best]


def fold_text(text: pa.Array, ignore_case: bool = True) -> list[str]:
    """Normalises spaces and, optionally, letter case, so that variants of a value are equal."""
    spaced = pc.utf8_trim(pc.replace_substring_regex(text, SPACES, " "), " ").to_pylist()
    # Not Arrow's upper case: Python's, like TensorFlow's, makes SS of ß.
    return [cell.upper() for cell in spaced] if ignore_case else list(spaced)


def in_natural_order(texts: Sequence[str]) -> tuple[str, ...]:
    """Sorts as numbers if all are numbers, and otherwise as text."""
    numbers = parse_numbers(pa.array(texts, pa.string()), None)
    if numbers.null_count:
        return tuple(sorted(texts))
    pairs = sorted(zip(numbers.to_pylist(), texts, strict=True))
    return tuple(text for _, text in pairs)
