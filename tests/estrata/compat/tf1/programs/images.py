"""Convolutional networks, in each of 1.x's three libraries of layers."""

import numpy as np
import tensorflow as tf
from common import ROWS, batches, by, classify, config
from tensorflow.contrib import slim
from tensorflow.keras.layers import Conv2D
from tensorflow.python.keras import layers, models

IMAGES = np.random.RandomState(1).rand(ROWS, 6, 6, 2).astype(np.float32)
LABELS = IMAGES[:, 0, :3, 0].argmax(1)


def input_fn():
    return batches({"image": IMAGES}, LABELS)


def layers_with_batch_norm(model_dir):
    def model_fn(features, labels, mode):
        net = tf.layers.conv2d(features["image"], 3, 3, padding="same", use_bias=False)
        net = tf.layers.batch_normalization(net, momentum=0.8, training=mode == "train")
        net = tf.layers.flatten(tf.layers.max_pooling2d(tf.nn.relu(net), 2, 2))
        rate = tf.train.exponential_decay(0.05, tf.train.get_global_step(), 100, 0.9, True)
        optimizer = tf.train.MomentumOptimizer(rate, 0.9)
        return classify(mode, tf.layers.dense(net, 3), labels, by(optimizer))

    return tf.estimator.Estimator(model_fn, config=config(model_dir)), input_fn


def slim_network(model_dir):
    def model_fn(features, labels, mode):
        with slim.arg_scope(
            [slim.conv2d, slim.separable_conv2d],
            normalizer_fn=slim.batch_norm,
            normalizer_params={"is_training": mode == "train", "decay": 0.8},
            weights_regularizer=slim.l2_regularizer(0.01),
        ):
            net = slim.repeat(features["image"], 2, slim.conv2d, 3, [3, 3], scope="block")
            net = slim.separable_conv2d(net, 4, [3, 3], depth_multiplier=1, stride=2)
        logits = slim.fully_connected(slim.flatten(net), 3, activation_fn=None, scope="logits")
        optimizer = tf.train.RMSPropOptimizer(0.05)
        return classify(
            mode, logits, labels, lambda loss: slim.learning.create_train_op(loss, optimizer)
        )

    return tf.estimator.Estimator(model_fn, config=config(model_dir)), input_fn


def model_to_estimator(model_dir):
    tf.keras.backend.clear_session()
    model = models.Sequential(
        [
            layers.InputLayer((6, 6, 2), name="image"),
            Conv2D(3, 3, use_bias=False),
            layers.BatchNormalization(momentum=0.8),
            layers.Flatten(),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(tf.keras.optimizers.Adam(lr=0.01), "sparse_categorical_crossentropy", ["acc"])
    return tf.keras.estimator.model_to_estimator(model, config=config(model_dir)), input_fn


PROGRAMS = [layers_with_batch_norm, slim_network, model_to_estimator]
