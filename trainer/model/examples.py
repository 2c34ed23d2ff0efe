"""Serialized `tf.Example` records as raw columns.

`parse_example` fixes each feature's kind, but in a REST request the spelling picks it: `39` is an
int64 and `39.5` a float. So the records are taken apart with `decode_proto`, also a standard op.
"""

from typing import NamedTuple

import tensorflow as tf

from trainer.data.schema import Schema
from trainer.model.encoding import number_from_text


def _field(
    messages: tf.Tensor, kind: str, name: str, dtype: tf.DType = tf.string
) -> tuple[tf.Tensor, tf.Tensor]:
    """For each message, how many values a field has, and the values padded to at least one."""
    counts, (values,) = tf.io.decode_proto(messages, f"tensorflow.{kind}", [name], [dtype])
    return counts[..., 0], values


class _Values(NamedTuple):
    """[features, rows] each."""

    count: tf.Tensor
    first: tf.Tensor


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


def parse_examples(schema: Schema, serialized: tf.Tensor) -> dict[str, tf.Tensor]:
    """An absent or empty feature is a missing value. A number may be a float, an int64 or text."""
    features = _features_by_name(serialized, [column.name for column in schema.features])
    kinds = []
    for field, kind, dtype in (
        ("bytes", "Bytes", tf.string),
        ("float", "Float", tf.float32),
        ("int64", "Int64", tf.int64),
    ):
        count, values = _field(
            _field(features, "Feature", f"{field}_list")[1][..., 0], f"{kind}List", "value", dtype
        )
        kinds.append(_Values(count, values[..., 0]))
    raw: dict[str, tf.Tensor] = {}
    for place, column in enumerate(schema.features):
        if column.kind == "array":
            default = tf.fill(column.shape, float("nan"))
            spec = {column.name: tf.io.FixedLenFeature(column.shape, tf.float32, default)}
            raw |= tf.io.parse_example(serialized, spec)
            continue
        text, real, whole = (_Values(kind.count[place], kind.first[place]) for kind in kinds)
        valid = text.count + real.count + whole.count <= 1
        if column.kind == "number":
            spelled = number_from_text(text.first, column)
            value = tf.where(real.count > 0, tf.cast(real.first, tf.float64), spelled)
            value = tf.where(whole.count > 0, tf.cast(whole.first, tf.float64), value)
        else:
            valid &= tf.equal(real.count, 0)
            value = tf.where(whole.count > 0, tf.strings.as_string(whole.first), text.first)
        message = f"The feature {column.name} takes one {column.kind}."
        with tf.control_dependencies([tf.Assert(tf.reduce_all(valid), [message])]):
            raw[column.name] = tf.identity(value)
    return raw
