"""The feature columns of tf.contrib.layers and tf.contrib.feature_column."""

import tempfile

import numpy as np
import tensorflow as tf
from tensorflow.contrib import feature_column, layers

from ._inputs import error_of, numbers


def _sparse(values):
    return tf.SparseTensor([[0, 0], [0, 1], [2, 0], [2, 1]], values, [3, 2])


def _features():
    return {
        "size": tf.constant(numbers("size", 3, 2)),
        "age": tf.constant([[20], [35], [70]]),
        "word": _sparse(["a", "b", "z", "a"]),
        "city": tf.constant([["x"], [""], ["y"]]),
        "file": _sparse(["b", "q", "a", "r"]),
        "id": _sparse(np.int64([12, 3, 7, 2**40])),
        "share": _sparse([0.5, 1.0, 2.0, 3.0]),
    }


def _columns(vocabulary):
    vocabulary.write("a\nb\n")
    vocabulary.flush()
    size = layers.real_valued_column("size", 2, 1.0, normalizer=lambda x: x * 2)
    age = layers.real_valued_column("age", dtype=tf.int32)
    ids = layers.sparse_column_with_integerized_feature("id", 5)
    word = layers.sparse_column_with_hash_bucket("word", 7)
    city = layers.sparse_column_with_keys("city", ["y", "x"])
    file = layers.sparse_column_with_vocabulary_file("file", vocabulary.name, 2, 2)
    buckets = layers.bucketized_column(size, [-1, 0, 0, 1])
    key = layers.SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY
    pair = layers.crossed_column([word, ids], 11)
    crosses = [pair, layers.crossed_column([pair, buckets, city], 13)]
    crosses.append(layers.crossed_column([word, city, buckets], 11, hash_key=key))
    sparse = [word, ids, city, file, layers.weighted_sparse_column(word, "share"), *crosses]
    dense = [size, age, buckets, layers.one_hot_column(word), layers.one_hot_column(city)]
    dense += [layers.embedding_column(each, 2, "sqrtn", max_norm=0.6) for each in sparse]
    return sparse, dense


def contrib_input_layer():
    with tempfile.NamedTemporaryFile("w") as vocabulary:
        sparse, dense = _columns(vocabulary)
        parts = {}
        output = layers.input_from_feature_columns(_features(), dense, cols_to_outs=parts)
        tables = [each for each in tf.trainable_variables() if "word_embedding" in each.name]
        specs = layers.create_feature_spec_for_parsing(sparse + dense)
        yield [
            output,
            tf.convert_to_tensor(tf.gradients(output**2, tables)[0]),
            {column.name: part for column, part in parts.items()},
            {name: [type(spec).__name__, spec.dtype.name] for name, spec in specs.items()},
            error_of(layers.input_from_feature_columns, _features(), sparse[:1]),
        ]


def core_models():
    """What the canned Estimators do with their columns."""
    with tempfile.NamedTemporaryFile("w") as vocabulary:
        sparse, dense = _columns(vocabulary)
        yield [
            tf.feature_column.input_layer(_features(), dense),
            tf.feature_column.linear_model(_features(), sparse + dense[:3]),
        ]


def sequences():
    def vocabulary(key):
        return feature_column.sequence_categorical_column_with_vocabulary_list(key, ["a", "b"])

    columns = [
        tf.feature_column.embedding_column(vocabulary("word"), 3),
        tf.feature_column.indicator_column(vocabulary("file")),
        feature_column.sequence_numeric_column("share", default_value=-1.0),
    ]
    flat = tf.feature_column.numeric_column("age")
    return [
        feature_column.sequence_input_layer(_features(), columns),
        error_of(feature_column.sequence_input_layer, _features(), [flat]),
    ]
