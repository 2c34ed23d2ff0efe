"""A small convolutional network, on TFRecords of raw pixels."""

from typing import Any

import numpy as np
import tensorflow as tf

tf1 = tf.compat.v1
SIDE, CLASSES = 28, 10


def write() -> None:
    random = np.random.default_rng(0)
    shapes = random.integers(128, size=(CLASSES, SIDE, SIDE))
    with tf.io.TFRecordWriter("images.tfrecord") as writer:
        for label in random.integers(CLASSES, size=5000):
            pixels = shapes[label] + random.integers(128, size=(SIDE, SIDE))
            example = tf.train.Example()
            example.features.feature["image_raw"].bytes_list.value.append(
                pixels.astype(np.uint8).tobytes()
            )
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def decode(serialized: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    features = tf.io.parse_single_example(
        serialized,
        {
            "image_raw": tf.io.FixedLenFeature([], tf.string),
            "label": tf.io.FixedLenFeature([], tf.int64),
        },
    )
    image = tf.reshape(tf.io.decode_raw(features["image_raw"], tf.uint8), [SIDE, SIDE, 1])
    return image, tf.cast(features["label"], tf.int32)


def normalize(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.cast(image, tf.float32) * (1.0 / 255) - 0.5, label


def input_fn() -> tf.data.Dataset:
    images = tf.data.TFRecordDataset("images.tfrecord").map(decode).map(normalize)
    return images.shuffle(1000).repeat().batch(32)


def model_fn(features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
    net = features
    for filters in (8, 16):
        net = tf1.layers.conv2d(net, filters, 3, activation=tf.nn.relu)
        net = tf1.layers.max_pooling2d(net, 2, 2)
    net = tf1.layers.dense(tf1.layers.flatten(net), 64, tf.nn.relu)
    net = tf1.layers.dropout(net, 0.4, training=mode == tf.estimator.ModeKeys.TRAIN)
    logits = tf1.layers.dense(net, CLASSES)
    loss = tf1.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == tf.estimator.ModeKeys.EVAL:
        accuracy = tf1.metrics.accuracy(labels, tf.argmax(logits, 1))
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops={"accuracy": accuracy})
    train_op = tf1.train.MomentumOptimizer(0.01, 0.9).minimize(loss, tf1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def build(config: tf.estimator.RunConfig) -> tuple[Any, ...]:
    return tf.estimator.Estimator(model_fn, config=config), input_fn
