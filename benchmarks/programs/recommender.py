"""A canned rating model with early stopping, on sharded TFRecords with lists of ids."""

from typing import Any

import numpy as np
import tensorflow as tf

fc = tf.feature_column
USERS, MOVIES, SHARDS = 6000, 4000, 4
GENRES = [f"genre{i}" for i in range(18)]
FEATURES = {
    "user": tf.io.FixedLenFeature([1], tf.int64),
    "movie": tf.io.FixedLenFeature([1], tf.int64),
    "age": tf.io.FixedLenFeature([1], tf.float32, default_value=0.0),
    "watched": tf.io.VarLenFeature(tf.int64),
    "genres": tf.io.VarLenFeature(tf.string),
    "rating": tf.io.FixedLenFeature([1], tf.float32),
}


def write() -> None:
    random = np.random.default_rng(0)
    for shard in range(SHARDS):
        with tf.io.TFRecordWriter(f"ratings-{shard}.tfrecord") as writer:
            for user, movie in random.integers([USERS, MOVIES], size=(4000, 2)):
                example = tf.train.Example()
                feature = example.features.feature
                feature["user"].int64_list.value.append(user)
                feature["movie"].int64_list.value.append(movie)
                feature["age"].float_list.value.append(random.normal())
                watched = random.integers(MOVIES, size=random.integers(20))
                feature["watched"].int64_list.value.extend(watched)
                genres = random.choice(GENRES, random.integers(1, 4), replace=False)
                feature["genres"].bytes_list.value.extend(genre.encode() for genre in genres)
                feature["rating"].float_list.value.append(1 + user % 3 + movie % 2)
                writer.write(example.SerializeToString())


def parse(serialized: tf.Tensor) -> tuple[dict[str, Any], tf.Tensor]:
    features = tf.io.parse_single_example(serialized, FEATURES)
    return features, features.pop("rating")


def input_fn() -> tf.data.Dataset:
    files = tf.data.Dataset.list_files("ratings-*.tfrecord")
    records = files.interleave(tf.data.TFRecordDataset, cycle_length=SHARDS)
    return records.shuffle(5000).repeat().map(parse, num_parallel_calls=4).batch(128).prefetch(2)


def build(config: tf.estimator.RunConfig) -> tuple[Any, ...]:
    columns = [
        fc.embedding_column(fc.categorical_column_with_identity("user", USERS), 16),
        fc.embedding_column(fc.categorical_column_with_identity("movie", MOVIES), 16),
        fc.embedding_column(fc.categorical_column_with_identity("watched", MOVIES), 16, "sqrtn"),
        fc.indicator_column(fc.categorical_column_with_vocabulary_list("genres", GENRES)),
        fc.numeric_column("age"),
    ]
    estimator = tf.estimator.DNNRegressor([128, 64], columns, config=config)
    stopping = tf.estimator.experimental.stop_if_no_decrease_hook(estimator, "loss", 10_000)
    return estimator, input_fn, stopping
