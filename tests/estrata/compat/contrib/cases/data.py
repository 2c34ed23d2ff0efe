"""tf.contrib.data and lookup."""

import tempfile

import numpy as np
import tensorflow as tf
from tensorflow.contrib import data, lookup

from ._inputs import error_of


def _read(*datasets):
    """Each one's elements and their static shapes."""
    results = []
    with tf.Session() as session:
        for dataset in datasets:
            element = dataset.make_one_shot_iterator().get_next()
            results.append([str(each.shape.as_list()) for each in tf.nest.flatten(element)])
            try:
                while True:
                    results.append(session.run(element))
            except tf.errors.OutOfRangeError:
                pass
    return results


def transformations():
    seven = tf.data.Dataset.range(7)
    ragged = seven.map(lambda n: tf.fill([n], n))
    nested = seven.map(lambda n: ({"a": n, "b": [n, -n]}, n))
    total = data.Reducer(lambda _: np.int64(0), lambda state, n: state + n, lambda state: -state)
    yield [
        _read(
            seven.apply(data.batch_and_drop_remainder(3)),
            ragged.apply(data.padded_batch_and_drop_remainder(3, [None], np.int64(-1))),
            seven.apply(data.sliding_window_batch(3, 2)),
            nested.apply(data.sliding_window_batch(2, window_shift=3, window_stride=2)),
            seven.batch(7).apply(data.assert_element_shape(tf.TensorShape([7]))),
            seven.take(3).apply(data.sloppy_interleave(tf.data.Dataset.range, 1)),
        ),
        data.reduce_dataset(seven, total),
        error_of(data.sliding_window_batch, 3, 1, 1),
        error_of(seven.apply, data.assert_element_shape(tf.TensorShape([2]))),
    ]


def files():
    with tempfile.TemporaryDirectory() as folder:
        records, lines = folder + "/records", folder + "/lines"
        with tf.python_io.TFRecordWriter(records) as writer:
            for n in range(3):
                feature = {"n": tf.train.Feature(int64_list={"value": [n]})}
                writer.write(tf.train.Example(features={"feature": feature}).SerializeToString())
        with open(lines, "w") as file:
            file.write("h\n1\n2\n3\n")
        spec = {"n": tf.FixedLenFeature([], tf.int64)}
        batch = data.read_batch_features(records, 2, spec, randomize_input=False)
        # 1.15 no longer has these classes, so there their successors say what is right.
        is_old = hasattr(data, "Dataset")
        home = data if is_old else tf.data
        threads = {"num_threads": 2, "output_buffer_size": 4} if is_old else {}
        texts = home.TextLineDataset(lines).skip(1).map(tf.strings.to_number, **threads)
        ranges = home.Dataset.range(3).repeat(2).map(lambda n: tf.range(n + 1), **threads)
        sparse = ranges.apply(data.dense_to_sparse_batch(2, [3]))
        sparse = ranges.dense_to_sparse_batch(2, [3]) if is_old else sparse
        yield _read(
            home.Dataset.zip((texts, home.TFRecordDataset(records))).map(lambda *x: x, **threads),
            home.FixedLengthRecordDataset(lines, 2, header_bytes=2),
            sparse.map(lambda batch: (batch.indices, batch.values, batch.dense_shape)),
        )
        yield batch
        yield batch


def tables():
    words, ids = tf.constant(["b", "z", "a"]), tf.constant([1, 5, 0], tf.int64)
    known = ["a", "b"]
    pairs = lookup.KeyValueTensorInitializer(known, [0.5, 1.5])
    table = lookup.HashTable(pairs, -1.0, shared_name="pairs")
    with tempfile.NamedTemporaryFile("w") as file:
        file.write("a\nb\n")
        file.flush()
        yield [
            table.lookup(words),
            table.init is table.initializer,
            lookup.index_table_from_tensor(mapping=known, num_oov_buckets=3).lookup(words),
            lookup.index_table_from_tensor(np.int64([5, 1]), dtype=tf.int64).lookup(ids),
            lookup.string_to_index_table_from_tensor(known, default_value=7).lookup(words),
            lookup.string_to_index_table_from_file(file.name, 3).lookup(words),
            lookup.index_table_from_file(file.name, 3).lookup(words),
            lookup.index_to_string_table_from_file(file.name).lookup(ids),
            lookup.index_to_string_table_from_tensor(mapping=known).lookup(ids),
            lookup.string_to_index(words, known),
            lookup.index_to_string(ids, known, "?"),
        ]
