"""Number columns, and the base class that they share with timestamps."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import cells, decimals, parsing, strings
from estrata.columns.arrow import is_text
from estrata.columns.category import ID_NAME
from estrata.columns.column import (
    NUMBERS,
    Column,
    ExampleFeature,
    FileSample,
    FormatMap,
    LabelRanks,
    RowLocator,
    filled_text,
    is_mostly_read,
)
from estrata.columns.numeric_ids import act_as_ids, effects_persist
from estrata.columns.statistics import KNOT_PER_VALUE_UP_TO, Statistics, as_float32, as_floats
from estrata.process.lazy import tf
from estrata.types import Floats, Tensor

_BINS = 10
_ROWS_PER_BIN = 20
_EXACT_INTEGER_LIMIT = 2.0**53
_NOT_AN_INTEGER = "."  # The text that is looked up as the id of any fraction.
_MIN_ID_COVERAGE = 0.5


def _default_marks(columns: Sequence[Column], files: FileSample) -> decimals.Defaults:
    """Returns the default mark of each number column that the files hold as text."""
    return {
        each: each.default_mark(files.delimiter)
        for each in columns
        if isinstance(each, Number)
        and is_text(files.samples[each.name].type)
        and each.name not in files.typed_numbers
    }


class Numeric(Column):
    """A column that is stored as one float64 per row."""

    form = NUMBERS
    has_ordered_bins = True
    out_of_domain_word = "out of range"

    @property
    def cell_format(self) -> parsing.CellFormat:
        is_time = pa.types.is_timestamp(self.arrow_type)
        return parsing.CellFormat(is_time, self.written_as, self.missing, self.unit)

    def text(self, values: pa.Array) -> pa.Array:
        return self.cell_format.text(values)

    def encode(self, values: pa.Array, statistics: Statistics) -> Floats:
        return as_floats(values)

    def bin_edges(self, values: pa.ChunkedArray) -> list[float]:
        known = as_floats(values)[np.isfinite(as_floats(values))]
        if (bins := min(_BINS, len(known) // _ROWS_PER_BIN)) < 2:
            return []
        # Halved and doubled again, so that interpolating huge values cannot overflow.
        return np.unique(np.quantile(known / 2, np.arange(1, bins) / bins) * 2).tolist()

    def bin_indices(self, values: pa.ChunkedArray, edges: list[Any]) -> NDArray[np.int64]:
        return np.searchsorted(edges, as_floats(values))

    def domain(self, values: pa.ChunkedArray, statistics: Statistics) -> Any:
        """Returns the range, rounded outwards so that it does not reveal the extreme rows."""
        numbers = as_floats(values)[np.isfinite(as_floats(values))]
        if not len(numbers):
            return [None, None]
        low, high = float(numbers.min()), float(numbers.max())
        if 1e-300 < high - low < 1e300:
            step = 10.0 ** (math.floor(math.log10(high - low)) - 1)
            low = min(low, math.floor(low / step) * step)
            high = max(high, math.ceil(high / step) * step)
        return [low, high]

    def is_out_of_domain(self, values: pa.ChunkedArray, domain: Any) -> NDArray[np.bool_]:
        low, high = np.array(domain, float)  # An open end becomes NaN, so it compares false.
        numbers = as_floats(values)
        return (numbers < low) | (numbers > high)

    def expected_out_of_domain(self, values: pa.ChunkedArray, domain: Any) -> float:
        """Adds 2 / rows, the chance that a new row is the smallest or the largest so far."""
        return min(2 / len(values) + float(self.is_out_of_domain(values, domain).mean()), 1.0)

    def levels(self, values: pa.Array) -> NDArray[np.int64]:
        if len(pc.unique(values)) <= 64:
            return super().levels(values)
        numbers, shares = as_floats(values), np.linspace(0, 1, min(64, len(values) // 10 + 2))
        return np.searchsorted(np.nanquantile(numbers, shares, method="nearest"), numbers)


class Number(Numeric):
    kind: str = "number"
    has_thousands: bool = True  # Whether "1,250" is to be expected where `written_as` is a point.

    arrow_type = pa.float64()
    is_amount = True
    served_as = np.dtype(np.float64)

    @classmethod
    def matches(cls, sample: pa.Array, missing: Sequence[str], date_format: str | None) -> bool:
        if pa.types.is_floating(sample.type) or pa.types.is_decimal(sample.type):
            return True
        text = filled_text(sample, missing)[:5000]
        text = cells.without_unit(text, cells.common_unit(text))
        if not text:
            return False
        if is_mostly_read(with_point := cells.parse_numbers(text, "."), text):
            return True
        # Accept either decimal mark, since the sample may come from several files.
        return is_mostly_read(pc.coalesce(with_point, cells.parse_numbers(text, ",")), text)

    def infer_settings(self, sample: pa.Array) -> Column:
        plain = super().infer_settings(sample)
        unit = cells.common_unit(plain.text(sample[:5000])) if is_text(sample.type) else None
        return plain.model_copy(update={"unit": unit})

    def looks_like_id(self, distinct: pa.Array) -> bool:
        numbers = as_floats(distinct)
        counts_up = numbers.max() < numbers.min() + 1.5 * len(numbers)
        is_integer = (numbers == np.round(numbers)).all()
        return bool(is_integer and (counts_up or ID_NAME.search(self.name)))

    def default_mark(self, delimiter: str | None) -> parsing.DecimalMark:
        """Returns the mark to use if no cell proves one. Semicolons suggest decimal commas."""
        if not self.written_as:
            return decimals.UNKNOWN if delimiter == ";" else parsing.DecimalMark()
        is_foreign = delimiter == ";" and self.written_as == "."
        is_sure = self.has_thousands and not is_foreign
        ambiguous = "" if is_sure else cells.other_mark(self.written_as)
        return parsing.DecimalMark(self.written_as, ambiguous)

    @classmethod
    def detect_formats(cls, columns: Sequence[Column], files: FileSample) -> FormatMap:
        return decimals.detect_marks(_default_marks(columns, files), files)

    @classmethod
    def assume_formats(cls, columns: Sequence[Column], files: FileSample) -> FormatMap:
        return decimals.assume_marks(_default_marks(columns, files), files)

    @classmethod
    def learn_formats(cls, columns: Sequence[Column], files: FileSample) -> list[Column]:
        return decimals.learn_marks(_default_marks(columns, files), files)

    def _cast(self, values: pa.Array, formats: Sequence[str]) -> pa.Array | None:
        """Casts the values directly, which is quick. Returns None if they need to be parsed."""
        mark = parsing.DecimalMark(*formats)
        if (mark.decimal == "." and "." not in mark.ambiguous) or not is_text(values.type):
            with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return values.cast(pa.float64(), safe=False)
        return None

    def can_cast(self, sample: pa.Array, formats: Sequence[str]) -> bool:
        return self._cast(sample, formats) is not None

    def parse(self, text: pa.Array, formats: Sequence[str]) -> pa.Array:
        return parsing.DecimalMark(*formats).parse(text)

    def parse_error(self, cell: str) -> str:
        if not (fault := parsing.mark_error(self.name, cell)):
            return super().parse_error(cell)
        if not cells.decimal_marks(pa.array([cell])):
            return f"{fault} Set data.decimal, or --decimal, to the mark that every file uses."
        return (
            f"{fault} If files differ in their mark, leave data.decimal and --decimal unset. If "
            "the column holds no numbers, name its kind in data.kinds."
        )

    def read(self, values: pa.Array, formats: Sequence[str], locate_row: RowLocator) -> pa.Array:
        if (numbers := self._cast(values, formats)) is None:
            numbers = super().read(values, formats, locate_row)
        return parsing.without_sentinels(numbers, self.cell_format)

    def fit(self, values: pa.ChunkedArray, statistics: Statistics, same_kind_count: int) -> None:
        """Marks a column to be rounded to float32, as in a tf.Example, if that loses little."""
        known = as_floats(values)[np.isfinite(as_floats(values))]
        largest = np.abs(known).max(initial=0)
        if 1e-20 < largest < 2**24 and largest < 1e4 * known.std() and (known % 1).any():
            statistics.float32_columns += (self.name,)

    def encode(self, values: pa.Array, statistics: Statistics) -> Floats:
        numbers = as_floats(values)
        return as_float32(numbers) if self.name in statistics.float32_columns else numbers

    def encode_in_graph(self, raw: Tensor, statistics: Statistics) -> Tensor:
        numbers = parsing.without_sentinels(raw, self.cell_format)
        if self.name in statistics.float32_columns:
            return tf.cast(tf.cast(numbers, tf.float32), tf.float64)
        return numbers

    def serving_group(self, statistics: Statistics) -> Hashable:
        return self.unnamed, self.name in statistics.float32_columns

    def may_hold_ids(self, values: pa.ChunkedArray, labels: LabelRanks) -> bool:
        numbers = as_floats(values)
        is_known = np.abs(numbers) < _EXACT_INTEGER_LIMIT
        known = numbers[is_known]
        if (known % 1).any() or len(np.unique(known)) <= KNOT_PER_VALUE_UP_TO:
            return False
        if ID_NAME.search(self.name):
            return True
        ranks = labels.ranks[is_known]
        if not act_as_ids(known, ranks):
            return False
        return labels.is_late is None or effects_persist(known, ranks, labels.is_late[is_known])

    def keeps_ids(self, size: int, coverage: float) -> bool:
        recurs = coverage >= _MIN_ID_COVERAGE or bool(ID_NAME.search(self.name))
        return recurs and size > KNOT_PER_VALUE_UP_TO

    def id_text(self, values: pa.Array) -> pa.Array:
        numbers = as_floats(values)
        is_integer = (np.abs(numbers) < _EXACT_INTEGER_LIMIT) & (numbers == np.floor(numbers))
        integers = pa.array(np.where(is_integer, numbers, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(pa.array(is_integer, mask=np.isnan(numbers)), integers, _NOT_AN_INTEGER)

    def lookup_text_in_graph(self, raw: Tensor, encoded: Tensor, statistics: Statistics) -> Tensor:
        is_integer = (tf.abs(encoded) < _EXACT_INTEGER_LIMIT) & tf.equal(encoded, tf.floor(encoded))
        integers = tf.cast(tf.where(is_integer, encoded, tf.zeros_like(encoded)), tf.int64)
        text = tf.where(is_integer, tf.strings.as_string(integers), _NOT_AN_INTEGER)
        return tf.where(tf.math.is_nan(encoded), "", text)

    def from_example(self, feature: ExampleFeature) -> Tensor:
        """Reads floats, integers or text. Text is read with the training data's decimal mark."""
        text = tf.strings.strip(feature.first["bytes"])
        text = tf.where(strings.is_one_of(text, ("", *self.missing)), "nan", text)
        if self.unit:
            text = tf.strings.regex_replace(text, rf"\pZ*{self.unit}$", "")
        if mark := self.written_as:
            ungrouped = tf.strings.regex_replace(text, "[.]" if mark == "," else ",", "")
            is_grouped = tf.strings.regex_full_match(text, cells.grouped_pattern(mark))
            text = tf.where(is_grouped, ungrouped, text)
        if mark == ",":
            text = tf.strings.regex_replace(text, ",", ".")
        numbers = tf.strings.to_number(text, tf.float64)
        for type_name in ("float", "int64"):
            given = tf.cast(feature.first[type_name], tf.float64)
            numbers = tf.where(feature.counts[type_name] > 0, given, numbers)
        is_valid = sum(feature.counts.values()) <= 1
        return feature.checked(numbers, is_valid, "number")
