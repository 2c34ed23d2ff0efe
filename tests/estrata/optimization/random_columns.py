"""Seeded random models over feature columns, and awkward batches for them."""

import contextlib
import random

import numpy as np
import tensorflow as tf

import estrata  # noqa: F401

tf1, fc = tf.compat.v1, tf.feature_column
WORDS = ["", "a", "b", "c", "d", "unknown"]
NUMBERS = [-1, -1, -3, 0, 1, 2, 3, 4]
COMBINERS = ["sum", "mean", "sqrtn"]
# The shape of a row's values. None stands for a SparseTensor.
SHAPES = [(), (), (1,), (3,), None, None]
KINDS = [
    *("hash", "hashed_number", "vocabulary", "oov_buckets", "default_word", "numbers"),
    *("identity", "default_id", "bucketized", "crossed", "crossed_columns", "weighted"),
]
OPTIMIZERS = [
    lambda: tf1.train.AdagradOptimizer(0.1),
    lambda: tf1.train.FtrlOptimizer(0.1, l1_regularization_strength=0.01),
    lambda: tf1.train.AdamOptimizer(0.01),
    lambda: tf1.train.MomentumOptimizer(0.05, 0.9),
    lambda: tf1.train.GradientDescentOptimizer(0.1),
    lambda: tf.keras.optimizers.legacy.Adagrad(0.1),
    lambda: tf.keras.optimizers.legacy.Ftrl(0.1, beta=0.1),
    lambda: tf.keras.optimizers.legacy.Adam(0.01),
]


class Model:
    """Builds a model in the default graph. The seed picks its columns and how it is trained."""

    def __init__(self, seed):
        self.random, self.features, self.sources = random.Random(seed), {}, {}
        self.seed = seed
        tf1.set_random_seed(seed)
        self.label = tf1.placeholder(tf.float32, [None, 1])
        optimizer = OPTIMIZERS[seed % len(OPTIMIZERS)]()
        is_keras = not isinstance(optimizer, tf1.train.Optimizer)
        partitioner = tf1.fixed_size_partitioner(2) if seed % 7 == 3 else None
        use_resource = is_keras or seed % 3 != 0
        with contextlib.ExitStack() as stack:
            if seed % 5 == 4:
                stack.enter_context(
                    tf1.device(tf1.train.replica_device_setter(1, "/cpu:1", "/cpu:0"))
                )
            with tf1.variable_scope("model", use_resource=use_resource):
                with tf1.variable_scope("columns", partitioner=partitioner):
                    self.outputs = self._columns(with_layers=is_keras and not partitioner)
                hidden = tf.concat([*self.outputs, self._own_lookup()], 1)
                kernel = tf1.get_variable("kernel", [hidden.shape[1], 1])
            self.loss = tf.reduce_mean((tf.tanh(hidden) @ kernel - self.label) ** 2)
            if is_keras:
                self.train_op = optimizer.get_updates(self.loss, tf1.trainable_variables())
            else:
                pairs = optimizer.compute_gradients(self.loss)
                if self.random.random() < 0.3:
                    pairs = [(tf.clip_by_norm(gradient, 0.05), v) for gradient, v in pairs]
                self.train_op = optimizer.apply_gradients(pairs)
        self.variables = [*tf1.global_variables(), *(optimizer.variables() if is_keras else ())]

    def _columns(self, with_layers):
        pick = self.random.choice
        kinds = [KINDS[(3 * self.seed + index) % len(KINDS)] for index in range(3)]
        columns = [self._categorical(kind) for kind in kinds]
        start = tf1.random_normal_initializer()
        dense = [
            fc.embedding_column(column, 3, pick(COMBINERS), start, max_norm=pick([None, None, 1.0]))
            for column in columns
        ]
        dense.append(fc.indicator_column(self._categorical(pick(KINDS[:-1]))))
        if self.seed % 4 == 1 and not with_layers:
            pair = [self._categorical("hash") for _ in range(2)]
            dense += tf1.feature_column.shared_embedding_columns(pair, 2, pick(COMBINERS), start)
        if with_layers:
            deep = tf1.keras.layers.DenseFeatures(dense)(self.features)
        else:
            deep = tf1.feature_column.input_layer(self.features, dense)
        wide = tf1.feature_column.linear_model(self.features, columns, 2, pick(COMBINERS))
        return [deep, wide]

    def _own_lookup(self):
        shape = self.random.choice([(), (2,)])
        ids = self.features[self._feature([0, 1, 1, 2, 5], tf.int64, shape)]
        rows = tf.nn.embedding_lookup(tf1.get_variable("table", [7, 3]), ids)
        return tf.reduce_mean(rows, 1) if shape else rows

    def _feature(self, values, dtype, shape):
        key = f"x{len(self.features)}"
        if shape is None:
            self.features[key] = tf1.sparse_placeholder(dtype, [None, None])
        else:
            self.features[key] = tf1.placeholder(dtype, [None, *shape])
        self.sources[key] = values, shape
        return key

    def _categorical(self, kind):
        shape = self.random.choice(SHAPES)
        with_vocabulary = fc.categorical_column_with_vocabulary_list

        def words():
            return self._feature(WORDS, tf.string, shape)

        def numbers(*more):
            return self._feature([*NUMBERS, *more], tf.int64, shape)

        match kind:
            case "hash":
                return fc.categorical_column_with_hash_bucket(words(), 5)
            case "hashed_number":
                return fc.categorical_column_with_hash_bucket(numbers(), 5, tf.int64)
            case "vocabulary":
                return with_vocabulary(words(), ["a", "b", "c"])
            case "oov_buckets":
                return with_vocabulary(words(), ["a", "b"], num_oov_buckets=2)
            case "default_word":
                return with_vocabulary(words(), ["a", "", "c"], default_value=2)
            case "numbers":
                return with_vocabulary(numbers(), [4, -1, 2])
            case "identity":
                return fc.categorical_column_with_identity(numbers(), 5)
            case "default_id":
                return fc.categorical_column_with_identity(numbers(9), 5, default_value=1)
            case "bucketized":
                key = self._feature([-1.0, 0.0, 0.5, 2.0, np.nan], tf.float32, shape or ())
                return fc.bucketized_column(fc.numeric_column(key, shape or (1,)), [0, 1])
            case "crossed":
                return fc.crossed_column([words(), numbers()], 7)
            case "crossed_columns":
                parts = [self._categorical("bucketized"), self._categorical("vocabulary")]
                return fc.crossed_column(parts, 7)
            case "weighted":
                ids = self._feature(WORDS[1:], tf.string, shape)
                weights = self._feature([-1.0, 0.5, 2.0], tf.float32, shape)
                return fc.weighted_categorical_column(with_vocabulary(ids, ["a", "b"]), weights)

    def batches(self):
        """Feeds with one row, with empty rows, and with nothing but missing values."""
        draw = np.random.default_rng(self.seed)
        for step, rows in enumerate([6, 1, 9, 4, 2, 16, 3, 5]):
            feed = {self.label: draw.normal(size=(rows, 1))}
            lengths = draw.integers(0, 1 if step == 3 else 4, rows)
            indices = np.argwhere(np.arange(3) < lengths[:, None])
            for key, (values, shape) in self.sources.items():
                values = values[:1] if step == 3 else values
                if shape is None:
                    sparse = indices, draw.choice(values, len(indices)), [rows, lengths.max()]
                    feed[self.features[key]] = sparse
                else:
                    feed[self.features[key]] = draw.choice(values, (rows, *shape))
            yield feed
