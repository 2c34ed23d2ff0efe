"""Dates, times, months and clock times."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.columns import cells, parsing, shortcuts, strings, time_graph
from estrata.columns.column import (
    Column,
    FileSample,
    FormatMap,
    RowLocator,
    checked,
    filled_text,
    is_mostly_read,
)
from estrata.columns.number import Numeric
from estrata.columns.statistics import Statistics
from estrata.process.lazy import tf
from estrata.types import Tensor

_DAY = 86_400.0


def _is_dated(values: pa.Array) -> bool:
    return bool(pa.types.is_timestamp(values.type) or pa.types.is_date(values.type))


def _formats(times: Column, files: FileSample) -> list[str]:
    text, given = files.text(times), files.date_format
    if given and cells.parse_times(text.drop_null()[:100], given).drop_null():
        return [given]
    sample = parsing.TextBatch(text, lambda row: f"{files.path}, data row {row + 1}")
    pieces = itertools.chain([sample], files.read_all(times))
    return parsing.detect_date_formats(times.name, pieces, times.written_as)


class Timestamp(Numeric):
    kind: str = "timestamp"
    arrow_type = cells.TIMESTAMP

    @classmethod
    def matches(cls, sample: pa.Array, missing: Sequence[str], date_format: str | None) -> bool:
        if _is_dated(sample) or pa.types.is_time(sample.type):
            return True
        if not (text := filled_text(sample, missing)[:5000]):
            return False
        formats = filter(None, [date_format, *cells.date_formats(text)])
        return any(is_mostly_read(cells.parse_times(text, each), text) for each in formats)

    @classmethod
    def detect_formats(cls, columns: Sequence[Column], files: FileSample) -> FormatMap:
        by_column = {}
        for each in columns:
            sample = files.samples[each.name]
            if not _is_dated(sample) and not pa.types.is_nested(sample.type):
                by_column[each.name] = _formats(each, files)
        return by_column

    @classmethod
    def assume_formats(cls, columns: Sequence[Column], files: FileSample) -> FormatMap:
        by_column = {each.name: [each.written_as or cells.ISO] for each in columns}
        if given := files.date_format:
            for each in columns:
                if cells.parse_times(files.text(each), given).drop_null():
                    by_column[each.name] = [given]
        return by_column

    def can_cast(self, sample: pa.Array, formats: Sequence[str]) -> bool:
        if list(formats) == [cells.ISO]:
            with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return bool(sample.cast(cells.TIMESTAMP))
        return False

    def parse(self, text: pa.Array, formats: Sequence[str]) -> pa.Array:
        return cells.parse_times(text, formats[0] if formats else cells.ISO)

    def read(self, values: pa.Array, formats: Sequence[str], locate_row: RowLocator) -> pa.Array:
        if not _is_dated(values):
            values = super().read(values, formats, locate_row)
        return parsing.without_sentinels(values.cast(cells.TIMESTAMP, safe=False), self.cell_format)

    def encode_in_graph(self, raw: Tensor, statistics: Statistics) -> Tensor:
        text = tf.strings.strip(raw)
        seconds = time_graph.seconds(text, self.written_as)
        is_missing = strings.is_one_of(text, ("", *self.missing))
        message = f"{self.name} takes ISO 8601 times, such as 2024-03-01T14:30:00, not"
        seconds = checked(seconds, is_missing | ~tf.math.is_nan(seconds), message, text)
        seconds = tf.where(is_missing, tf.constant(np.nan, tf.float64), seconds)
        shortcuts.mark(shortcuts.SECONDS, raw, seconds)
        return parsing.without_sentinels(seconds, self.cell_format)

    def derived_inputs(self, numbers: Any) -> dict[str, Any]:
        days = numbers // _DAY
        since_monday = days + 3.0  # 1 January 1970 was a Thursday.
        # Remainders are written out with //, since TensorFlow's % is ten times slower.
        return {
            f"{self.name} (hour)": (numbers - days * _DAY) / 3600.0,
            f"{self.name} (weekday)": since_monday - since_monday // 7.0 * 7.0,
            f"{self.name} (day of year)": days % 365.2425,
        }

    def relative_inputs(self, earlier: Column, numbers: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the time since the previous timestamp column, such as a trip's duration."""
        return {f"{self.name} (since {earlier.name})": numbers[self.name] - numbers[earlier.name]}
