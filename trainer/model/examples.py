"""Serialized `tf.Example` records as raw columns.

`parse_example` fixes each feature's kind, but in a REST request the spelling picks it: `39` is an
int64 and `39.5` a float. So the records are taken apart with `decode_proto`, also a standard op.
"""

import functools

import tensorflow as tf

from estrata.columns.column import LISTS, Feature, checked, grouped
from trainer.data.schema import Schema


def _field(
    messages: tf.Tensor, kind: str, name: str, dtype: tf.DType = tf.string
) -> tuple[tf.Tensor, tf.Tensor]:
    """For each message, how many values a field has, and the values padded to at least one."""
    counts, (values,) = tf.io.decode_proto(messages, f"tensorflow.{kind}", [name], [dtype])
    return counts[..., 0], values


def _features_by_name(serialized: tf.Tensor, names: list[str]) -> tf.Tensor:
    """[names, rows] serialized `Feature` messages, which are empty where a row has none."""
    _, maps = _field(serialized, "Example", "features")
    # A context arrives as a second map in front of the example's own; joined, they are one.
    _, entries = _field(tf.strings.reduce_join(maps, -1), "Features", "feature")
    keys, features = (
        _field(entries, "Features.FeatureEntry", part)[1][..., 0] for part in ("key", "value")
    )
    places = tf.range(1, tf.shape(keys)[1] + 1)
    last = tf.reduce_max(tf.cast(tf.equal(keys[..., None], names), tf.int32) * places[:, None], 1)
    return tf.transpose(
        tf.gather(tf.pad(features, [[0, 0], [1, 0]], constant_values=""), last, batch_dims=1)
    )


def _end_to_end(places: list[int], by_type: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return {held: tf.reshape(tf.gather(each, places), [-1]) for held, each in by_type.items()}


def parse_examples(schema: Schema, serialized: tf.Tensor) -> dict[str, tf.Tensor]:
    sequences, _ = _field(serialized, "SequenceExample", "feature_lists")
    message = "This signature takes tf.Examples. Send each feature list as a feature of one."
    serialized = checked(serialized, tf.equal(sequences, 0), message)
    features = _features_by_name(serialized, [column.name for column in schema.features])
    is_scalar = [[column.is_scalar] for column in schema.features]
    has, counts, first = {}, {}, {}
    for held, dtype in (("bytes", tf.string), ("float", tf.float32), ("int64", tf.int64)):
        lists = _field(features, "Feature", f"{held}_list")[1][..., 0]
        has[held] = tf.not_equal(lists, "")
        # One long list would pad every feature of every row to its length.
        lists = tf.where(is_scalar, lists, "")
        counts[held], values = _field(lists, f"{held.capitalize()}List", "value", dtype)
        first[held] = values[..., 0]
    places = {column.name: place for place, column in enumerate(schema.features)}
    raw: dict[str, tf.Tensor] = {}
    for alike in grouped(schema.features, lambda c: c.unnamed if c.is_scalar else c):
        names = [column.name for column in alike]
        own = functools.partial(_end_to_end, [places[name] for name in names])
        own_has = own(has) if alike[0].form == LISTS else {}
        found = alike[0].from_example(Feature(serialized, own_has, own(counts), own(first), names))
        raw |= zip(names, tf.split(found, len(names)) if names[1:] else [found], strict=True)
    return {name: raw[name] for name in places}
