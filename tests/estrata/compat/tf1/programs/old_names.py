"""usage: old_names.py MNIST_FOLDER

Uses names that have moved or gone since TensorFlow 1.15, and prints what they give.
"""

import collections
import inspect
import json
import sys
import time
from collections.abc import Iterable

import numpy as np
import tensorflow as tf
import tensorflow.python.keras.backend as backend
from tensorflow.examples.tutorials.mnist import input_data
from tensorflow.python import keras, pywrap_tensorflow, to_float
from tensorflow.python.framework import ops, tensor_shape
from tensorflow.python.keras.engine.network import Network
from tensorflow.python.keras.layers import LSTM, Layer
from tensorflow.python.keras.layers.normalization import BatchNormalization
from tensorflow.python.keras.optimizer_v2.adam import Adam
from tensorflow.python.keras.preprocessing import sequence
from tensorflow.python.keras.utils import tf_utils
from tensorflow.python.layers import normalization
from tensorflow.python.ops import array_ops, control_flow_ops
from tensorflow.python.training.tracking import base, util
from tensorflow.python.util import nest
from tensorflow_core.python.keras.layers import Dense


def described(data):
    batches = [data.next_batch(3, shuffle=False)[1].tolist() for _ in range(3)]
    arrays = [[each.dtype.name, each.tolist()] for each in (data.images, data.labels)]
    return [*arrays, batches, data.epochs_completed, data.num_examples]


def variable_names():
    """Checkpoints of Estimators go by these."""
    layers, fc = tf.keras.layers, tf.feature_column
    steps, image = tf.zeros([1, 3, 2]), tf.zeros([1, 3, 3, 2])
    column = fc.embedding_column(fc.categorical_column_with_identity("id", 3), 2)
    for layer in (
        layers.SimpleRNN(2),
        layers.GRU(2),
        layers.Bidirectional(layers.LSTM(2)),
        layers.RNN([layers.LSTMCell(2), layers.GRUCell(2)]),
        layers.RNN(tf.nn.rnn_cell.GRUCell(2)),
        layers.TimeDistributed(layers.Dense(2)),
        layers.LayerNormalization(),
        layers.PReLU(),
        layers.SeparableConv1D(2, 2),
        tf.keras.Sequential([layers.Conv1D(2, 2), layers.BatchNormalization()]),
        tf.keras.Sequential([layers.Dense(2, input_shape=[3, 2])]),
    ):
        layer(steps)
    layers.ConvLSTM2D(2, 2)(image[None])
    layers.DepthwiseConv2D(2)(image)
    layers.DenseFeatures([column])({"id": [[1]]})
    return sorted(f"{each.op.name} {each.shape.as_list()}" for each in tf.global_variables())


with tf.Graph().as_default():
    variables = variable_names()
folder = sys.argv[1]
x = array_ops.stack([to_float(1), 2.0])
layer = Dense(1, kernel_initializer="ones")
tensors = [
    control_flow_ops.while_loop(lambda i: i < 3, lambda i: i + 2, [0]),
    backend.sum(layer.apply(x[None])),
    ops.convert_to_tensor_or_indexed_slices(4),
    tf.size(keras.Sequential([keras.layers.Reshape([6], input_shape=[6])])(tf.ones([1, 2, 3]))),
]
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    values = [float(value) for value in session.run(tensors)]
    checkpoint = tf.train.Saver().save(session, folder + "/checkpoint/model")
star = {}
exec("from tensorflow.python.keras.layers import *", star)
plain = input_data.read_data_sets(folder, validation_size=2)
raw = input_data.read_data_sets(
    folder, one_hot=True, dtype=tf.uint8, reshape=False, validation_size=2
)
shuffled = input_data.read_data_sets(folder, validation_size=0, seed=3).train
facts = {
    "values": values,
    "variables": variables,
    "saved": sorted(pywrap_tensorflow.NewCheckpointReader(checkpoint).get_variable_to_shape_map()),
    "padded": sequence.pad_sequences([[1]], 2).tolist(),
    "true": [
        isinstance(x, ops.Tensor),
        isinstance(layer, base.Trackable),
        isinstance(layer, Layer),
        issubclass(keras.Sequential, Network),
        tf_utils.is_symbolic_tensor(x),
        nest.is_sequence({}) and not nest.is_sequence("ab"),
        tensor_shape.matrix(2, 3).as_list() == [2, 3],
        util.CheckpointV1 is tf.train.Checkpoint,
        normalization.BatchNormalization is tf.layers.BatchNormalization,
        LSTM is tf.keras.layers.LSTM is star["LSTM"] and "tf" not in star,
        BatchNormalization is tf.keras.layers.BatchNormalization,
        Adam is tf.keras.optimizers.Adam is not keras.optimizers.Adam,
        keras.layers.recurrent_v2.LSTM is tf.compat.v2.keras.layers.LSTM,
        tf.keras.__version__ == "2.2.4-tf",
        np.int is int and np.float is float and np.object is object,
        np.Inf == -np.NINF == float("inf"),
        np.product([2, 3]) == np.asscalar(np.array([6])),
        np.fromstring(b"\1\2", np.uint8).tolist() == [1, 2],
        np.fromstring("1 2", int, sep=" ").tolist() == [1, 2],
        isinstance([], Iterable) and isinstance({}, collections.Mapping),
        inspect.getargspec(lambda a, b=1, **c: 0) == (["a", "b"], None, "c", (1,)),
        time.process_time() <= time.clock() <= time.process_time(),
    ],
    "mnist": [described(data) for data in (plain.train, plain.test, raw.train)],
    "epoch": sorted(np.concatenate([shuffled.next_batch(2)[1] for _ in range(3)]).tolist()),
}
facts["true"] = [bool(each) for each in facts["true"]]
print(json.dumps(facts))
