"""The graph from raw columns to the network's inputs, shared by training, evaluation and serving.

`from_raw` converts a request to `Columns`, the form that training shards are stored in.
`Encoder` converts `Columns` to the network's inputs.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata.columns import ids as id_lookup
from estrata.columns import shortcuts
from estrata.columns.column import ARRAYS, CODES, LISTS, NUMBERS, RaggedIds, grouped
from estrata.columns.features import derive_numerics
from estrata.columns.statistics import FIRST_VALUE, UNSEEN, Statistics
from trainer.data import stored
from trainer.data.schema import Schema
from trainer.model.network_inputs import Inputs

# Standardised values grow only logarithmically past this, so one wild value cannot swamp a row.
_LINEAR_RANGE = 8.0
# Values and knots (see `Encoder`) are scaled by a power of two, so no float64 gap overflows.
_SHRINK = 1 / 16
_HUGE = 5e307  # A sentinel beyond every scaled value.


class Columns(NamedTuple):
    """Parsed features. Rows come last, as TensorFlow's CPU kernels are slow on a short axis."""

    numbers: tf.Tensor  # [columns, rows] float64: numbers, and times as seconds. NaN if missing.
    codes: tf.Tensor  # [columns, rows] int32: the category ids, then those of `Schema.id_columns`.
    arrays: tf.Tensor  # [rows, values]: every array column, flattened and concatenated.
    bags: tuple[RaggedIds, ...]  # The ragged ids of each list column.

    def prepend(self, first: "Columns") -> "Columns":
        """Returns the rows of `first`, followed by these rows."""
        return Columns(
            tf.concat([first.numbers, self.numbers], 1),
            tf.concat([first.codes, self.codes], 1),
            tf.concat([first.arrays, self.arrays], 0),
            tf.nest.map_structure(lambda *both: tf.concat(both, 0), first.bags, self.bags),
        )

    def take(self, indices: tf.Tensor) -> "Columns":
        return Columns(
            tf.gather(self.numbers, indices, axis=1),
            tf.gather(self.codes, indices, axis=1),
            tf.gather(self.arrays, indices),
            tuple(bag.take(indices) for bag in self.bags),
        )


def as_arrays(rows: stored.EncodedRows) -> tuple[Any, ...]:
    """Returns the fields of `Columns` as NumPy arrays, followed by the labels."""
    records = rows.records
    codes = records["codes"].T.astype(np.int32, order="C")
    numbers, arrays = records["numbers"].T.copy(), records["arrays"].copy()
    return numbers, codes, arrays, rows.bags(), records["labels"].copy()


def as_tensors(arrays: Any) -> Any:
    return tf.nest.map_structure(tf.constant, arrays)


class Encoded(NamedTuple):
    """Each field is [numeric features, rows], except `ids`, which is [category columns, rows].

    A numeric feature's embedding is `fractions` of the way from its lower knot to the next knot.
    """

    lower_knots: tf.Tensor  # Indices in the embedding table, as `ids` are.
    fractions: tf.Tensor
    values: tf.Tensor  # Standardised.
    ids: tf.Tensor


def from_raw(schema: Schema, statistics: Statistics, raw: Mapping[str, tf.Tensor]) -> Columns:
    """Parses raw features, as a client sends them, into numbers and category ids."""
    encoded: dict[str, Any] = {}
    for first, *others in grouped(schema.features, lambda each: each.serving_group(statistics)):
        if others:
            names = [column.name for column in (first, *others)]
            stacked = first.encode_in_graph(tf.stack([raw[name] for name in names]), statistics)
            encoded |= zip(names, tf.unstack(stacked, len(names)), strict=True)
        else:
            encoded[first.name] = first.encode_in_graph(raw[first.name], statistics)

    def encoded_in(form: str) -> list[tf.Tensor]:
        return [encoded[column.name] for column in schema.in_form(form)]

    rows = tf.shape(tf.nest.flatten(encoded[schema.features[0].name])[-1])[0]
    numbers, codes, arrays = encoded_in(NUMBERS), encoded_in(CODES), encoded_in(ARRAYS)
    unrounded = statistics.model_copy(update={"float32_columns": ()})
    for column in schema.named(schema.id_columns):
        values = encoded[column.name]
        if column.name in statistics.float32_columns:  # An id needs all of its digits.
            values = column.encode_in_graph(raw[column.name], unrounded)
        text = column.lookup_text_in_graph(raw[column.name], values, statistics)
        codes.append(id_lookup.lookup_in_graph(text, statistics.large[column.name]))
    code_columns = (*schema.in_form(CODES), *schema.named(schema.id_columns))
    for column, code in zip(code_columns, codes, strict=True):
        if column.form == CODES:  # Lets a local caller look up each distinct value only once.
            shortcuts.mark(shortcuts.BY_VALUE, raw[column.name], code)
    return Columns(
        tf.stack(numbers) if numbers else tf.zeros([0, rows], tf.float64),
        tf.stack(codes) if codes else tf.zeros([0, rows], tf.int32),
        tf.concat(arrays, 1) if arrays else tf.zeros([rows, 0]),
        tuple(encoded_in(LISTS)),
    )


class Encoder:
    """Maps every input to a row of one embedding table.

    A numeric feature is a number column, or a number derived from a timestamp. Its
    knots are the breakpoints of its piecewise-linear embedding. The table's rows are, in order:
    1. every feature's first knot, then every feature's second, and so on up to `padded_knots`;
    2. one row per numeric feature, for a missing value;
    3. each category column's ids;
    4. one row per numeric feature, which multiplies its standardised value.
    """

    def __init__(self, schema: Schema, statistics: Statistics, numbers: str = "embedded") -> None:
        self._schema, self._stats, self._numbers = schema, statistics.quantities, numbers
        embedded = self._stats if numbers == "embedded" else ()
        self.numeric_count = len(embedded)
        self.knot_counts = [len(stats.knots) for stats in embedded]
        self.padded_knots = max(self.knot_counts, default=0)
        self.vocab_sizes = [column.id_count(statistics) for column in schema.in_form(CODES)]
        self.list_vocab_sizes = [column.id_count(statistics) for column in schema.in_form(LISTS)]
        self.id_counts = {name: statistics.large[name].id_count for name in schema.id_columns}
        for position, column in enumerate(schema.in_form(CODES)):
            if column.name in self.id_counts:  # Its rarer values are left to the sparse tables.
                max_count = FIRST_VALUE + statistics.large[column.name].common
                self.vocab_sizes[position] = min(self.vocab_sizes[position], max_count)
        self.sparse_vocab_sizes = [*self.id_counts.values(), *self.list_vocab_sizes]
        self.arrays = {column: statistics.arrays[column.name] for column in schema.in_form(ARRAYS)}
        self.input_count = self.numeric_count + len(self.vocab_sizes)
        self.non_knot_rows = 2 * self.numeric_count + sum(self.vocab_sizes)  # Parts 2 to 4 above.
        self.dense_shapes = [column.shape for column in self.arrays]
        if self._stats and not embedded:
            self.dense_shapes.append((len(self._stats),))

    def imputed(self, numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the values, with medians imputed, and a missing mask: [numerics, rows] each."""
        values = numbers
        if len(self._stats) > len(self._schema.in_form(NUMBERS)):
            values = tf.stack(list(derive_numerics(self._schema.features, numbers).values()))
        missing = tf.not_equal(values, values)  # Several times faster than is_nan.
        # Tiling is several times faster than letting tf.where broadcast.
        medians = tf.tile(self._statistic("median"), [1, tf.shape(values)[1]])
        return tf.where(missing, medians, values), missing

    def _statistic(self, field: str) -> np.ndarray:
        return np.array([getattr(stats, field) for stats in self._stats]).reshape(-1, 1)

    def standardised(self, values: tf.Tensor) -> tf.Tensor:
        """Centres and scales [numerics, rows] values, and compresses outliers."""
        centre, scale = self._statistic("mean"), self._statistic("scale")
        if self._numbers == "minmax":  # Halve first, so that the range cannot overflow.
            halves = np.array([(q.knots[0], q.knots[-1]) for q in self._stats]) / 2
            low, high = np.hsplit(halves, 2)
            centre, scale = low + high, np.where(high - low > 1e-300, high - low, 1.0)
        scores = (values - centre) * (1 / scale)
        scores = tf.clip_by_value(tf.cast(scores, tf.float32), -1e6, 1e6)
        linear = tf.clip_by_value(scores, -_LINEAR_RANGE, _LINEAR_RANGE)
        return linear + tf.sign(scores) * tf.math.log(1 + tf.abs(scores - linear))

    def standardised_arrays(self, joined: tf.Tensor) -> list[tf.Tensor]:
        """Returns [rows, *shape] for each array column, with zero for missing values."""
        arrays, start = [], 0
        for column, channels in self.arrays.items():
            values = tf.reshape(joined[:, start : start + column.size], [-1, *column.shape])
            scores = (values - channels.mean) / channels.scale
            scores = tf.where(tf.math.is_nan(scores), tf.zeros_like(scores), scores)
            arrays.append(tf.clip_by_value(scores, -4 * _LINEAR_RANGE, 4 * _LINEAR_RANGE))
            start += column.size
        return arrays

    def encode(self, columns: Columns) -> Encoded:
        """Finds the table row of each category, and the two knots around each number."""
        count, padded = self.numeric_count, self.padded_knots
        first_ids = np.cumsum([count * (padded + 1), *self.vocab_sizes], dtype=np.int32)[:-1, None]
        codes = columns.codes
        if self.id_counts:
            codes = codes[: len(self.vocab_sizes)]
            is_common = codes < np.array(self.vocab_sizes, np.int32).reshape(-1, 1)
            codes = tf.where(is_common, codes, UNSEEN)
        ids = codes + first_ids
        if not count:
            return Encoded(ids[:0], tf.cast(ids[:0], tf.float32), tf.cast(ids[:0], tf.float32), ids)
        values, missing = self.imputed(columns.numbers)
        knot, fractions = self._find_knots(values)
        is_missing = tf.cast(missing, tf.int32)
        knot = tf.maximum(knot, is_missing * padded)
        fractions = tf.cast(fractions, tf.float32) * tf.cast(1 - is_missing, tf.float32)
        lower_knots = knot * count + np.arange(count, dtype=np.int32)[:, None]
        return Encoded(lower_knots, fractions, self.standardised(values), ids)

    def _find_knots(self, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the knot at or below each value, and the fraction of the way to the next."""
        count, padded = self.numeric_count, self.padded_knots
        # One more knot, far below the rest, catches whatever is below the first real one.
        knots = np.full((count, padded + 1), _HUGE)
        knots[:, 0] = -_HUGE
        for row, stats in zip(knots, self._stats, strict=True):
            row[1 : 1 + len(stats.knots)] = np.multiply(stats.knots, _SHRINK)
        with np.errstate(divide="ignore", over="ignore"):
            gaps = np.diff(knots, append=_HUGE)
            slopes = np.where((gaps > 1e-300) & (gaps < _HUGE / 2), 1 / gaps, 0)
        clipped = tf.clip_by_value(values * _SHRINK, -_HUGE / 4, _HUGE / 4)
        below = tf.searchsorted(knots, clipped, side="right") - 1
        indices = below + np.arange(count, dtype=np.int32)[:, None] * (padded + 1)
        # Each knot and its slope are packed as one complex number, so one gather fetches both.
        pairs = tf.gather(np.stack([knots, slopes], -1).view(np.complex128).ravel(), indices)
        return tf.maximum(below - 1, 0), (clipped - tf.math.real(pairs)) * tf.math.imag(pairs)

    def inputs(self, columns: Columns) -> Inputs:
        encoded, count = self.encode(columns), self.numeric_count
        first_value_row = count * self.padded_knots + self.non_knot_rows - count
        knots = encoded.lower_knots
        value_rows = first_value_row + tf.range(count)[:, None] + tf.zeros_like(knots)
        lower, upper = 1 - encoded.fractions, encoded.fractions
        ones = tf.ones_like(encoded.ids, tf.float32)
        dense = self.standardised_arrays(columns.arrays)
        if self._stats and not count:
            dense.append(tf.transpose(self.standardised(self.imputed(columns.numbers)[0])))
        id_bags = [RaggedIds(ids, tf.ones_like(ids)) for ids in self.large_ids(columns).values()]
        return Inputs(
            rows=tf.concat([knots, knots + count, value_rows, encoded.ids], 0),
            coefficients=tf.concat([lower, upper, encoded.values, ones], 0),
            dense=tuple(dense),
            bags=(*id_bags, *columns.bags),
        )

    def large_ids(self, columns: Columns) -> dict[str, tf.Tensor]:
        positions = enumerate(self.id_counts, len(self.vocab_sizes))
        return {name: columns.codes[position] for position, name in positions}
