"""Parses serialized `tf.Example` records into raw columns.

`parse_example` needs one fixed type for each feature, but in a REST request `39` arrives as an
int64 and `39.5` as a float. So the records are parsed with `decode_proto`, also a standard op.
"""

import functools

import tensorflow as tf

from estrata.columns.column import LISTS, ExampleFeature, checked, grouped
from trainer.data.schema import Schema


def _field(
    messages: tf.Tensor, kind: str, name: str, dtype: tf.DType = tf.string
) -> tuple[tf.Tensor, tf.Tensor]:
    """Decodes one field. Returns each message's count, and its values padded to at least one."""
    counts, (values,) = tf.io.decode_proto(messages, f"tensorflow.{kind}", [name], [dtype])
    return counts[..., 0], values


def _features_by_name(serialized: tf.Tensor, names: list[str]) -> tf.Tensor:
    """Returns [names, rows] serialized `Feature` messages, empty where a row lacks the feature."""
    _, maps = _field(serialized, "Example", "features")
    # A request's context arrives as a second feature map. Concatenating protos merges them.
    _, entries = _field(tf.strings.reduce_join(maps, -1), "Features", "feature")
    keys, features = (
        _field(entries, "Features.FeatureEntry", part)[1][..., 0] for part in ("key", "value")
    )
    positions = tf.range(1, tf.shape(keys)[1] + 1)
    matches = tf.cast(tf.equal(keys[..., None], names), tf.int32)
    last = tf.reduce_max(matches * positions[:, None], 1)
    padded = tf.pad(features, [[0, 0], [1, 0]], constant_values="")
    return tf.transpose(tf.gather(padded, last, batch_dims=1))


def _gather_flat(positions: list[int], by_type: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return {kind: tf.reshape(tf.gather(each, positions), [-1]) for kind, each in by_type.items()}


def parse_examples(schema: Schema, serialized: tf.Tensor) -> dict[str, tf.Tensor]:
    sequences, _ = _field(serialized, "SequenceExample", "feature_lists")
    message = "This signature takes tf.Examples. Send each feature list as a feature of one."
    serialized = checked(serialized, tf.equal(sequences, 0), message)
    features = _features_by_name(serialized, [column.name for column in schema.features])
    is_scalar = [[column.is_scalar] for column in schema.features]
    has, counts, first = {}, {}, {}
    for kind, dtype in (("bytes", tf.string), ("float", tf.float32), ("int64", tf.int64)):
        lists = _field(features, "Feature", f"{kind}_list")[1][..., 0]
        has[kind] = tf.not_equal(lists, "")
        # One long list would pad every feature of every row to its length.
        lists = tf.where(is_scalar, lists, "")
        counts[kind], values = _field(lists, f"{kind.capitalize()}List", "value", dtype)
        first[kind] = values[..., 0]
    positions = {column.name: position for position, column in enumerate(schema.features)}
    raw: dict[str, tf.Tensor] = {}
    for group in grouped(schema.features, lambda c: c.unnamed if c.is_scalar else c):
        names = [column.name for column in group]
        select = functools.partial(_gather_flat, [positions[name] for name in names])
        is_present = select(has) if group[0].form == LISTS else {}
        feature = ExampleFeature(serialized, is_present, select(counts), select(first), names)
        values = group[0].from_example(feature)
        raw |= zip(names, tf.split(values, len(names)) if names[1:] else [values], strict=True)
    return {name: raw[name] for name in positions}
