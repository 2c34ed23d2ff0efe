"""The graph from raw columns to the network's inputs, shared by training, evaluation and serving.

`from_raw` gives the form that the training shards already hold; `encode` goes on from there.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from serving import cells, spelling
from trainer.data import stored as stats
from trainer.data.schema import Column, Schema
from trainer.kinds import time_graph

# Standardised values grow only logarithmically past this, so one wild value cannot swamp a row.
_LINEAR_RANGE = 8.0
# Knots and values are shrunk by a power of two, so that no gap between two doubles overflows.
_SHRINK, _FAR = 1 / 16, 5e307


class Columns(NamedTuple):
    """[columns, rows] each: float64 numbers and seconds, NaN where missing; int32 category ids.

    Rows come last throughout, because TensorFlow's CPU kernels are slow on a short last axis.
    """

    numbers: tf.Tensor
    codes: tf.Tensor
    arrays: tf.Tensor  # The exception: [rows, values], every array column flattened and joined.


class Encoded(NamedTuple):
    """[quantities, rows] each, but for `ids`, which is [category columns, rows].

    A quantity's embedding lies `fractions` of the way from the table row `knots` to the next knot.
    """

    knots: tf.Tensor
    fractions: tf.Tensor
    values: tf.Tensor
    ids: tf.Tensor


def raw_dtype(column: Column) -> tf.DType:
    return {"number": tf.float64, "array": tf.float32}.get(column.kind, tf.string)


def _one_of(text: tf.Tensor, words: tuple[str, ...]) -> tf.Tensor:
    return tf.reduce_any(tf.equal(text[:, None], tf.constant(words, tf.string)), 1)


def _checked(values: tf.Tensor, valid: tf.Tensor, text: tf.Tensor, message: str) -> tf.Tensor:
    check = tf.Assert(tf.reduce_all(valid), [message, tf.boolean_mask(text, ~valid)], summarize=1)
    with tf.control_dependencies([check]):
        return tf.identity(values)


def _spaced(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.strip(tf.strings.regex_replace(text, cells.SPACES, " "))


def _without_sentinels(values: tf.Tensor, column: Column) -> tf.Tensor:
    if not len(absent := spelling.sentinels(column.spelling)):
        return values
    listed = tf.cast(stats.as_floats(absent), values.dtype)
    is_absent = tf.reduce_any(tf.equal(values[..., None], listed), -1)
    return tf.where(is_absent, tf.constant(np.nan, values.dtype), values)


def number_from_text(text: tf.Tensor, column: Column) -> tf.Tensor:
    """A mark that may part thousands is read as the training data meant it."""
    text = tf.strings.strip(text)
    text = tf.where(_one_of(text, ("", *column.missing)), "nan", text)
    if column.unit:
        text = tf.strings.regex_replace(text, rf"\pZ*{column.unit}$", "")
    if mark := column.written_as:
        thousands = "." if mark == "," else ","
        grouped = tf.strings.regex_full_match(text, cells.grouped_pattern(mark))
        text = tf.where(grouped, tf.strings.regex_replace(text, f"[{thousands}]", ""), text)
    if mark == ",":
        text = tf.strings.regex_replace(text, ",", ".")
    return tf.strings.to_number(text, tf.float64)


def _seconds(text: tf.Tensor, column: Column) -> tf.Tensor:
    text = tf.strings.strip(text)
    seconds = time_graph.seconds(text, column.written_as)
    missing = _one_of(text, ("", *column.missing))
    message = f"{column.name} takes ISO 8601 times, such as 2024-03-01T14:30:00, not"
    seconds = _checked(seconds, missing | ~tf.math.is_nan(seconds), text, message)
    return tf.where(missing, tf.constant(np.nan, tf.float64), seconds)


def _table(ids: dict[str, int]) -> tf.lookup.StaticHashTable:
    entries = tf.lookup.KeyValueTensorInitializer(
        list(ids), list(ids.values()), tf.string, tf.int32
    )
    return tf.lookup.StaticHashTable(entries, stats.UNSEEN)


def _codes(text: tf.Tensor, column: Column, vocabulary: tuple[str, ...]) -> tf.Tensor:
    ids = stats.category_ids(column, vocabulary)
    exact = _table(ids.exact)
    codes = exact.lookup(text)
    # Only the cells that are not known as they stand pay for a closer look.
    unseen = tf.where(tf.equal(codes, stats.UNSEEN))
    others = _spaced(tf.gather_nd(text, unseen))
    found = exact.lookup(others)
    folds = others if column.is_id else tf.strings.upper(others, "utf-8")
    found = tf.where(tf.equal(found, stats.UNSEEN), _table(ids.folded).lookup(folds), found)
    if column.kind == "boolean":
        message = f"{column.name} takes true or false, not"
        found = _checked(found, tf.not_equal(found, stats.UNSEEN), others, message)
    return tf.tensor_scatter_nd_update(codes, unseen, found)


def _flat(array: tf.Tensor, column: Column) -> tf.Tensor:
    # A server feeds any shape, whatever the signature says; the default hides it from optimisers.
    found = tf.shape(tf.compat.v1.placeholder_with_default(array, None))[1:]
    as_text = tf.strings.reduce_join(tf.strings.as_string(found), separator=", ")
    expected = ", ".join(map(str, column.shape))
    message = tf.strings.join(
        [f"Column {column.name}: expected shape ({expected}), found (", as_text, ")."]
    )
    with tf.control_dependencies([tf.Assert(tf.equal(as_text, expected), [message])]):
        return tf.reshape(array, [-1, column.size])


def from_raw(schema: Schema, statistics: stats.Statistics, raw: Mapping[str, tf.Tensor]) -> Columns:
    rows = tf.shape(raw[schema.features[0].name])[0]
    numbers = []
    for column in stats.numeric_columns(schema):
        values = raw[column.name]
        if column.kind == "timestamp":
            values = _seconds(values, column)
        values = _without_sentinels(values, column)
        if column.name in statistics.float32_columns:
            values = tf.cast(tf.cast(values, tf.float32), tf.float64)
        numbers.append(values)
    codes = [
        _codes(raw[column.name], column, statistics.vocabularies[column.name])
        for column in stats.coded_columns(schema)
    ]
    arrays = [
        _without_sentinels(_flat(raw[column.name], column), column)
        for column in schema.of_kind("array")
    ]
    return Columns(
        tf.stack(numbers) if numbers else tf.zeros([0, rows], tf.float64),
        tf.stack(codes) if codes else tf.zeros([0, rows], tf.int32),
        tf.concat(arrays, 1) if arrays else tf.zeros([rows, 0]),
    )


class Encoder:
    """Maps every input to a row of one embedding table.

    The table holds every quantity's first knot, then every quantity's second, and so on, padded
    to a common count; then each one's row for a missing value; then each category column's ids.
    """

    def __init__(self, schema: Schema, statistics: stats.Statistics) -> None:
        self._schema, self._quantities = schema, statistics.quantities
        self.quantity_count = len(self._quantities)
        self.knot_counts = [len(quantity.knots) for quantity in self._quantities]
        self.padded_knots = max(self.knot_counts, default=0)
        self.code_counts = [stats.FIRST_VALUE + len(v) for v in statistics.vocabularies.values()]
        self.arrays = {column: statistics.arrays[column.name] for column in schema.of_kind("array")}
        self.input_count = self.quantity_count + len(self.code_counts)

    def quantities(self, numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """[quantities, rows] each: values, with medians for the missing, and which those are."""
        values = numbers
        if self._schema.of_kind("timestamp"):
            values = tf.stack(list(stats.derive_quantities(self._schema, numbers).values()))
        missing = tf.math.is_nan(values)
        return _where(missing, self._per_quantity("median"), values), missing

    def _per_quantity(self, field: str) -> np.ndarray:
        return np.array([getattr(quantity, field) for quantity in self._quantities]).reshape(-1, 1)

    def standardised(self, values: tf.Tensor) -> tf.Tensor:
        scores = (values - self._per_quantity("mean")) * (1 / self._per_quantity("scale"))
        scores = tf.clip_by_value(tf.cast(scores, tf.float32), -1e6, 1e6)
        linear = tf.clip_by_value(scores, -_LINEAR_RANGE, _LINEAR_RANGE)
        return linear + tf.sign(scores) * tf.math.log(1 + tf.abs(scores - linear))

    def standardised_arrays(self, joined: tf.Tensor) -> list[tf.Tensor]:
        """[rows, *shape] for each array column, with zero for the missing."""
        found, start = [], 0
        for column, channels in self.arrays.items():
            values = tf.reshape(joined[:, start : start + column.size], [-1, *column.shape])
            scores = (values - channels.mean) / channels.scale
            scores = tf.where(tf.math.is_nan(scores), tf.zeros_like(scores), scores)
            found.append(tf.clip_by_value(scores, -4 * _LINEAR_RANGE, 4 * _LINEAR_RANGE))
            start += column.size
        return found

    def encode(self, columns: Columns) -> Encoded:
        count, padded = self.quantity_count, self.padded_knots
        first_ids = (
            count * (padded + 1) + np.cumsum([0, *self.code_counts], dtype=np.int32)[:-1, None]
        )
        ids = columns.codes + first_ids
        if not count:
            return Encoded(ids[:0], tf.cast(ids[:0], tf.float32), tf.cast(ids[:0], tf.float32), ids)
        values, missing = self.quantities(columns.numbers)
        # One more knot, far below the rest, catches whatever is below the first real one.
        knots = np.full((count, padded + 1), _FAR)
        knots[:, 0] = -_FAR
        for own_knots, quantity in zip(knots, self._quantities, strict=True):
            own_knots[1 : 1 + len(quantity.knots)] = np.multiply(quantity.knots, _SHRINK)
        with np.errstate(divide="ignore", over="ignore"):
            gaps = np.diff(knots, append=_FAR)
            slopes = np.where((gaps > 1e-300) & (gaps < _FAR / 2), 1 / gaps, 0)
        inside = tf.clip_by_value(values * _SHRINK, -_FAR / 4, _FAR / 4)
        above = tf.searchsorted(knots, inside, side="right") - 1
        own = np.arange(count, dtype=np.int32)[:, None]
        places = above + own * (padded + 1)
        fractions = (inside - tf.gather(knots.ravel(), places)) * tf.gather(slopes.ravel(), places)
        absent = tf.cast(missing, tf.int32)
        knot = tf.maximum(tf.maximum(above - 1, 0), absent * padded)
        fractions = tf.cast(fractions, tf.float32) * tf.cast(1 - absent, tf.float32)
        return Encoded(knot * count + own, fractions, self.standardised(values), ids)


def _where(condition: tf.Tensor, column: np.ndarray, otherwise: tf.Tensor) -> tf.Tensor:
    # Several times faster than letting tf.where broadcast.
    return tf.where(condition, tf.tile(column, [1, tf.shape(otherwise)[1]]), otherwise)
