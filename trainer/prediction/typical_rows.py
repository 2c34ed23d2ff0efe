"""Makes up reference rows from an export's profile, since an export holds no training row."""

import math
import os

import numpy as np
import pyarrow as pa

from estrata.columns.column import ARRAYS, CODES, NUMBERS, Column
from estrata.data.table_schema import TableSchema
from estrata.evaluation.profile import EXPORTED, ColumnProfile, read_profile
from estrata.prediction.saved_model import read_record
from estrata.types import Floats

_ROWS = 128
_DECILE = 0.1
_UNSEEN = "(a value that training did not see)"


def _bins(entry: ColumnProfile) -> tuple[np.ndarray, Floats]:
    """Spreads the rows evenly. Returns each one's bin, or -1 if missing, and how far in it is."""
    shares = np.array(entry.counts) / sum(entry.counts)
    levels, ends = (np.arange(_ROWS) + 0.5) / _ROWS, np.cumsum(shares)
    bins = np.searchsorted(ends, levels)
    return bins - 1, 1 - (ends[bins] - levels) / shares[bins]


def _numbers(entry: ColumnProfile) -> Floats:
    bins, depths = _bins(entry)
    edges = np.array([entry.known[0], *entry.cuts, entry.known[1]], float)
    lows, highs, widths = edges[bins], edges[bins + 1], np.diff(edges)
    if not entry.cuts:
        return np.where(bins < 0, math.nan, lows + depths * (highs - lows))
    # The cuts are deciles, so whatever a bin has beyond a tenth of the rows lies on its upper cut.
    shares = np.array(entry.counts[1:]) / sum(entry.counts[1:])
    is_first, is_last = bins == 0, bins == len(entry.cuts)
    depths = np.where(
        is_last, depths, np.minimum(depths * np.maximum(shares[bins] / _DECILE, 1), 1)
    )
    numbers = lows + depths * (highs - lows)
    if entry.cuts[1:]:  # One outlier can set the range, so a tail decays at the next bin's rate.
        left, right = widths[1] / math.log(2), widths[-2] / math.log(2)
        numbers[is_first] = edges[1] + left * np.log(depths[is_first])
        numbers[is_last] = edges[-2] - right * np.log1p(-depths[is_last])
    if (edges[1:-1] % 1 == 0).mean() > 0.5:
        numbers = np.ceil(numbers)
    return np.where(bins < 0, math.nan, np.clip(numbers, edges[0], edges[-1]))


def _categories(entry: ColumnProfile) -> list[str | None]:
    # The last bin has the other values. They are known commonest first, so Zipf's law is assumed.
    others = [value for value in entry.known if value not in entry.cuts] or [_UNSEEN]
    ends = np.cumsum(1 / (len(entry.cuts) + 1 + np.arange(len(others))))
    bins, depths = _bins(entry)
    rare = [others[index] for index in np.searchsorted(ends / ends[-1], depths)]
    values = [None, *entry.cuts]
    return [values[b + 1] if b < len(entry.cuts) else r for b, r in zip(bins, rare, strict=True)]


def _typical_values(column: Column, entry: ColumnProfile | None) -> pa.Array | None:
    if entry is None or entry.known is None:
        return None
    if column.form == CODES:
        return column.parse(pa.array(_categories(entry), pa.string()), ())
    if column.form == NUMBERS and None not in entry.known:
        numbers = pa.array(_numbers(entry), from_pandas=True)
        if pa.types.is_timestamp(column.arrow_type):
            seconds = numbers.cast(pa.int64(), safe=False).cast(pa.timestamp("s"))
            return seconds.cast(column.arrow_type)
        return numbers
    return None


def _missing_values(column: Column) -> pa.Array:
    if column.form == ARRAYS:
        flat = np.full(_ROWS * column.size, math.nan, np.float32)
        return pa.FixedSizeListArray.from_arrays(flat, column.size)
    return pa.nulls(_ROWS, column.arrow_type)


def typical_rows(export_dir: str, schema: TableSchema) -> tuple[pa.Table, list[str]]:
    """Draws each column by itself, from the distribution that it had in training.

    Returns the rows, and the names of the columns that the profile does not describe, such as text
    and arrays. Those are missing in every row.
    """
    profile = read_profile(os.path.join(export_dir, EXPORTED)) or {}
    split = (read_record(export_dir) or {}).get("split") or {}
    if (time := profile.get(split.get("time") or "")) and time.known:
        # The profile leaves the time's end open. Training ended where the held-out rows began.
        profile[split["time"]] = time.model_copy(update={"known": [time.known[0], split["cut"]]})
    random, columns, undescribed = np.random.default_rng(0), {}, []
    for column in schema.features:
        if (values := _typical_values(column, profile.get(column.name))) is None:
            values = _missing_values(column)
            undescribed.append(column.name)
        columns[column.name] = values.take(random.permutation(_ROWS))
    return pa.table(columns), undescribed
