"""A classifier of fraud in payments, and its input."""

import functools

import tensorflow as tf

LABEL = "fraud"
COLUMNS = [
    tf.feature_column.bucketized_column(tf.feature_column.numeric_column("amount"), [10, 30, 100]),
    tf.feature_column.categorical_column_with_identity("hour", 24),
    tf.feature_column.categorical_column_with_hash_bucket("merchant", 1000),
]
FEATURES = tf.feature_column.make_parse_example_spec(COLUMNS)


def _parse(records: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    spec = FEATURES | {LABEL: tf.io.FixedLenFeature([], tf.int64)}
    features = tf.io.parse_example(records, spec)
    return features, features.pop(LABEL)


def input_fn(patterns: list[str], batch_size: int, is_training: bool) -> tf.data.Dataset:
    records = tf.data.TFRecordDataset(tf.data.Dataset.list_files(patterns, shuffle=is_training))
    if is_training:
        records = records.shuffle(10_000).repeat()
    return records.batch(batch_size).map(_parse).prefetch(1)


serving_input_fn = tf.estimator.export.build_parsing_serving_input_receiver_fn(FEATURES)


def build_estimator(config: tf.estimator.RunConfig) -> tf.estimator.Estimator:
    optimizer = functools.partial(tf.keras.optimizers.legacy.Adam, learning_rate=0.02)
    return tf.estimator.LinearClassifier(COLUMNS, optimizer=optimizer, config=config)
