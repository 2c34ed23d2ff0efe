"""Quantities, and what they share with times."""

import contextlib
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import cells, column, decimals, spelling
from estrata.columns.arrow import is_text
from estrata.columns.category import ID_NAME
from estrata.columns.statistics import KNOT_PER_VALUE_UP_TO, Statistics, as_floats
from estrata.process.lazy import tf
from estrata.types import Floats, Tensor

_BINS = 10
_ROWS_PER_BIN = 20
_EXACT = 2.0**53
_NOT_WHOLE = "."
# Of the label's variance, and in standard errors.
_LEAST_ID_EFFECT, _LEAST_ID_EVIDENCE = 0.04, 3.5
_LEAST_ID_COVERAGE = 0.5


def _by_value(numbers: Floats, labels: Floats) -> tuple[Floats, Any, Any, Floats]:
    """The distinct values, each row's place among them, and each one's rows and mean label."""
    values, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return values, places, counts, np.bincount(places, labels) / counts


def _gaps(values: Floats, counts: Any, means: Floats) -> tuple[Floats, Floats, Floats]:
    """How far each value's mean label is from its two neighbours' line (Gasser et al., 1986).

    Also the variance of each gap for a unit of noise in each row, and for one in each value.
    """
    left = (values[2:] - values[1:-1]) / (values[2:] - values[:-2])
    right = 1 - left
    gaps = means[1:-1] - left * means[:-2] - right * means[2:]
    by_chance = 1 / counts[1:-1] + left**2 / counts[:-2] + right**2 / counts[2:]
    return gaps, by_chance, 1 + np.square(left) + np.square(right)


def _effects_last(numbers: Floats, labels: Floats, is_late: NDArray[np.bool_]) -> bool:
    """Rows that came together, such as one party's bookings, share a value only for a while."""
    in_both = np.isin(numbers, np.intersect1d(numbers[is_late], numbers[~is_late]))
    if len(np.unique(numbers[in_both])) <= KNOT_PER_VALUE_UP_TO:
        return False
    halves = []
    for rows in (in_both & is_late, in_both & ~is_late):
        values, _, counts, means = _by_value(numbers[rows], labels[rows])
        halves.append(_gaps(values, counts, means))
    agreement = np.prod([gaps / np.sqrt(by_chance) for gaps, by_chance, _ in halves], 0)
    error = np.sqrt(2 * agreement.var() / len(agreement))
    return bool(agreement.mean() > _LEAST_ID_EVIDENCE * error)


def _act_as_ids(numbers: Floats, labels: Floats) -> bool:
    """Whether the gaps are wider than chance allows. A quantity's effect is smooth."""
    values, places, counts, means = _by_value(numbers, labels)
    if (repeated := counts > 1).sum() <= KNOT_PER_VALUE_UP_TO:
        return False
    squares = np.bincount(places, np.square(labels - means[places]))
    noise = squares[repeated] / (counts[repeated] - 1)
    gaps, by_chance, by_value = _gaps(values, counts, means)
    spread = gaps**2 / by_chance
    excess = spread.mean() - noise.mean()
    error = np.sqrt(2 * spread.var() / len(spread) + noise.var() / len(noise))  # Gaps overlap.
    effect = excess / (by_value / by_chance).mean()
    return bool(excess > _LEAST_ID_EVIDENCE * error and effect > _LEAST_ID_EFFECT * labels.var())


def _written_as_text(
    columns: Sequence[column.Column], files: column.FileSample
) -> dict[str, decimals.Written]:
    return {
        each.name: decimals.Written(each, isinstance(each, Number) and each.has_thousands)
        for each in columns
        if is_text(files.samples[each.name].type) and each.name not in files.typed_numbers
    }


def _as_spellings(marks: Mapping[str, spelling.DecimalMark]) -> dict[str, list[str]]:
    """A mark, and then what is in doubt, if anything is."""
    return {name: list(filter(None, mark)) for name, mark in marks.items()}


def _as_mark(spellings: Sequence[str]) -> spelling.DecimalMark:
    return (
        spelling.DecimalMark(spellings[0], "".join(spellings[1:]))
        if spellings
        else spelling.DecimalMark()
    )


def without_sentinels(values: Tensor, written: spelling.Spelling) -> Tensor:
    """`spelling.without_sentinels`, in the graph."""
    if not len(absent := spelling.sentinels(written)):
        return values
    listed = tf.cast(as_floats(absent), values.dtype)
    is_absent = tf.reduce_any(tf.equal(values[..., None], listed), -1)
    return tf.where(is_absent, tf.constant(np.nan, values.dtype), values)


class Numeric(column.Column):
    """A column that is stored as one double a row."""

    form = column.NUMBERS
    has_ordered_bins = True
    out_of_domain_word = "out of range"

    @property
    def spelling(self) -> spelling.Spelling:
        is_time = pa.types.is_timestamp(self.arrow_type)
        return spelling.Spelling(is_time, self.written_as, self.missing, self.unit)

    def text(self, values: pa.Array) -> pa.Array:
        return self.spelling.text(values)

    def encode(self, values: pa.Array, statistics: Statistics) -> Floats:
        return as_floats(values)

    def bin_edges(self, values: pa.ChunkedArray) -> list[float]:
        known = as_floats(values)[np.isfinite(as_floats(values))]
        if (bins := min(_BINS, len(known) // _ROWS_PER_BIN)) < 2:
            return []
        return np.unique(np.quantile(known / 2, np.arange(1, bins) / bins) * 2).tolist()

    def bin_indices(self, values: pa.ChunkedArray, cuts: list[Any]) -> NDArray[np.int64]:
        return np.searchsorted(cuts, as_floats(values))

    def domain(self, values: pa.ChunkedArray, statistics: Statistics) -> Any:
        """The range, rounded outwards so that it does not quote the most extreme rows."""
        numbers = as_floats(values)[np.isfinite(as_floats(values))]
        if not len(numbers):
            return [None, None]
        low, high = float(numbers.min()), float(numbers.max())
        if 1e-300 < high - low < 1e300:
            step = 10.0 ** (math.floor(math.log10(high - low)) - 1)
            low = min(low, math.floor(low / step) * step)
            high = max(high, math.ceil(high / step) * step)
        return [low, high]

    def is_out_of_domain(self, values: pa.ChunkedArray, known: Any) -> NDArray[np.bool_]:
        low, high = np.array(known, float)  # An open end becomes NaN, which nothing passes.
        numbers = as_floats(values)
        return (numbers < low) | (numbers > high)

    def expected_out_of_domain(self, values: pa.ChunkedArray, known: Any) -> float:
        """A new row is as likely as any other to be the least or the greatest."""
        return min(2 / len(values) + float(self.is_out_of_domain(values, known).mean()), 1.0)

    def levels(self, values: pa.Array) -> NDArray[np.int64]:
        if len(pc.unique(values)) <= 64:
            return super().levels(values)
        numbers, shares = as_floats(values), np.linspace(0, 1, min(64, len(values) // 10 + 2))
        return np.searchsorted(np.nanquantile(numbers, shares, method="nearest"), numbers)


class Number(Numeric):
    kind: str = "number"
    has_thousands: bool = True  # Whether "1,250" is to be expected where `written_as` is a point.

    is_amount = True
    served_as = np.dtype(np.float64)

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.float64()

    @classmethod
    def matches(cls, sample: pa.Array, missing: Sequence[str], date_format: str | None) -> bool:
        if pa.types.is_floating(sample.type) or pa.types.is_decimal(sample.type):
            return True
        text = column.filled_text(sample, missing)[:5000]
        text = cells.without_unit(text, cells.common_unit(text))
        if not text:
            return False
        if column.is_mostly_read(with_point := cells.parse_numbers(text, "."), text):
            return True
        # By either mark, since the sample may come from several files.
        return column.is_mostly_read(pc.coalesce(with_point, cells.parse_numbers(text, ",")), text)

    def infer_settings(self, sample: pa.Array) -> column.Column:
        plain = super().infer_settings(sample)
        unit = cells.common_unit(plain.text(sample[:5000])) if is_text(sample.type) else None
        return plain.model_copy(update={"unit": unit})

    def looks_like_id(self, distinct: pa.Array) -> bool:
        numbers = as_floats(distinct)
        counts_up = numbers.max() < numbers.min() + 1.5 * len(numbers)
        is_whole = (numbers == np.round(numbers)).all()
        return bool(is_whole and (counts_up or ID_NAME.search(self.name)))

    @classmethod
    def detect_spellings(
        cls, columns: Sequence[column.Column], files: column.FileSample
    ) -> dict[str, list[str]]:
        return _as_spellings(decimals.settled(_written_as_text(columns, files), files))

    @classmethod
    def assume_spellings(
        cls, columns: Sequence[column.Column], files: column.FileSample
    ) -> dict[str, list[str]]:
        return _as_spellings(decimals.presumed(_written_as_text(columns, files), files))

    @classmethod
    def learn_spellings(
        cls, columns: Sequence[column.Column], files: column.FileSample
    ) -> list[column.Column]:
        written = _written_as_text(columns, files)
        marks = decimals.settled(written, files)
        texts = {name: pc.unique(each.text(files)) for name, each in written.items()}
        # Files that disagree with each other say nothing about the next file.
        if any(marks[n].parse(text).null_count > text.null_count for n, text in texts.items()):
            return []
        learnt = [
            written[name].column.model_copy(update={"written_as": mark.decimal})
            for name, mark in marks.items()
            if mark.ambiguous in ("", ".")
        ]
        return [
            each.model_copy(update={"has_thousands": decimals.has_thousands(each, files)})
            for each in learnt
        ]

    def _cast(self, values: pa.Array, spellings: Sequence[str]) -> pa.Array | None:
        """The quick way, where no cell needs a closer look."""
        mark = _as_mark(spellings)
        if (mark.decimal == "." and "." not in mark.ambiguous) or not is_text(values.type):
            with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return values.cast(pa.float64(), safe=False)
        return None

    def can_cast(self, sample: pa.Array, spellings: Sequence[str]) -> bool:
        return self._cast(sample, spellings) is not None

    def parse(self, text: pa.Array, spellings: Sequence[str]) -> pa.Array:
        return _as_mark(spellings).parse(text)

    def parse_error(self, cell: str) -> str:
        if not (fault := spelling.mark_error(self.name, cell)):
            return super().parse_error(cell)
        if not cells.decimal_marks(pa.array([cell])):
            return f"{fault} Set data.decimal, or --decimal, to the mark that every file uses."
        return (
            f"{fault} If files differ in their mark, leave data.decimal and --decimal unset. If "
            "the column holds no numbers, name its kind in data.kinds."
        )

    def read(self, values: pa.Array, spellings: Sequence[str], place: column.Place) -> pa.Array:
        if (numbers := self._cast(values, spellings)) is None:
            numbers = super().read(values, spellings, place)
        return spelling.without_sentinels(numbers, self.spelling)

    def fit(self, values: pa.ChunkedArray, statistics: Statistics, of_its_kind: int) -> None:
        """A column that seven digits suit is always rounded to float32, as a tf.Example is."""
        known = as_floats(values)[np.isfinite(as_floats(values))]
        largest = np.abs(known).max(initial=0)
        if 1e-20 < largest < 2**24 and largest < 1e4 * known.std() and (known % 1).any():
            statistics.float32_columns += (self.name,)

    def encode(self, values: pa.Array, statistics: Statistics) -> Floats:
        if self.name in statistics.float32_columns:
            with np.errstate(over="ignore"):
                return as_floats(values).astype(np.float32).astype(np.float64)
        return as_floats(values)

    def encode_in_graph(self, raw: Tensor, statistics: Statistics) -> Tensor:
        numbers = without_sentinels(raw, self.spelling)
        if self.name in statistics.float32_columns:
            return tf.cast(tf.cast(numbers, tf.float32), tf.float64)
        return numbers

    def serving_group(self, statistics: Statistics) -> Hashable:
        return self.unnamed, self.name in statistics.float32_columns

    def may_hold_ids(self, values: pa.ChunkedArray, labels: column.LabelRanks) -> bool:
        numbers = as_floats(values)
        is_known = np.abs(numbers) < _EXACT
        known = numbers[is_known]
        if (known % 1).any() or len(np.unique(known)) <= KNOT_PER_VALUE_UP_TO:
            return False
        if ID_NAME.search(self.name):
            return True
        ranks = labels.ranks[is_known]
        if not _act_as_ids(known, ranks):
            return False
        return labels.is_late is None or _effects_last(known, ranks, labels.is_late[is_known])

    def keeps_ids(self, size: int, coverage: float) -> bool:
        recurs = coverage >= _LEAST_ID_COVERAGE or bool(ID_NAME.search(self.name))
        return recurs and size > KNOT_PER_VALUE_UP_TO

    def id_text(self, values: pa.Array) -> pa.Array:
        numbers = as_floats(values)
        is_whole = (np.abs(numbers) < _EXACT) & (numbers == np.floor(numbers))
        wholes = pa.array(np.where(is_whole, numbers, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(pa.array(is_whole, mask=np.isnan(numbers)), wholes, _NOT_WHOLE)

    def lookup_text_in_graph(self, raw: Tensor, served: Tensor, statistics: Statistics) -> Tensor:
        is_whole = (tf.abs(served) < _EXACT) & tf.equal(served, tf.floor(served))
        wholes = tf.cast(tf.where(is_whole, served, tf.zeros_like(served)), tf.int64)
        text = tf.where(is_whole, tf.strings.as_string(wholes), _NOT_WHOLE)
        return tf.where(tf.math.is_nan(served), "", text)

    def from_example(self, feature: column.ExampleFeature) -> Tensor:
        """In text, a mark that may part thousands is read as the training data meant it."""
        text = tf.strings.strip(feature.first["bytes"])
        text = tf.where(column.is_one_of(text, ("", *self.missing)), "nan", text)
        if self.unit:
            text = tf.strings.regex_replace(text, rf"\pZ*{self.unit}$", "")
        if mark := self.written_as:
            ungrouped = tf.strings.regex_replace(text, "[.]" if mark == "," else ",", "")
            is_grouped = tf.strings.regex_full_match(text, cells.grouped_pattern(mark))
            text = tf.where(is_grouped, ungrouped, text)
        if mark == ",":
            text = tf.strings.regex_replace(text, ",", ".")
        numbers = tf.strings.to_number(text, tf.float64)
        for held in ("float", "int64"):
            given = tf.cast(feature.first[held], tf.float64)
            numbers = tf.where(feature.counts[held] > 0, given, numbers)
        is_valid = sum(feature.counts.values()) <= 1
        return feature.checked(numbers, is_valid, "number")

    def amounts(self, values: pa.Array) -> Floats:
        return as_floats(values)
