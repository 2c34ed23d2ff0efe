"""`tf.contrib.framework`'s checkpoint readers and shape checks."""

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import confusion_matrix

from estrata.compat.contrib.signatures import Redeclared

_RENAMED_ARGS = {"ckpt_dir_or_file": "checkpoint_dir"}
init_from_checkpoint = Redeclared(tf.train.init_from_checkpoint, _RENAMED_ARGS)
list_variables = Redeclared(tf.train.list_variables, _RENAMED_ARGS)
load_variable = Redeclared(tf.train.load_variable, _RENAMED_ARGS)
load_checkpoint = Redeclared(tf.train.load_checkpoint, {"ckpt_dir_or_file": "filepattern"})


def reduce_sum_n(tensors: Sequence[tf.Tensor], name: str | None = None) -> tf.Tensor:
    """The sum of every element of every tensor."""
    return tf.add_n([tf.reduce_sum(tensor) for tensor in tensors], name=name)


def remove_squeezable_dimensions(
    predictions: Any, labels: Any, name: str | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """If one tensor has one more axis than the other, and its last has size 1, drops that axis."""
    # TensorFlow takes and returns the two in the opposite order to contrib.
    return confusion_matrix.remove_squeezable_dimensions(labels, predictions, name=name)[::-1]


def assert_scalar_int(tensor: Any, name: str | None = None) -> tf.Tensor:
    tensor = tf.convert_to_tensor(tensor)
    if not tensor.dtype.is_integer:
        raise ValueError(f"Expected an integer, but {tensor.name} is {tensor.dtype.name}.")
    return tf.assert_scalar(tensor, name=name)


def with_shape(expected_shape: Any, tensor: tf.Tensor) -> tf.Tensor:
    """Returns `tensor` with its shape checked: now if both shapes are known, or else at run time.

    If a scalar is expected, a tensor of shape [1] is accepted and reshaped.
    """
    if isinstance(tensor, tf.SparseTensor):
        raise ValueError("with_shape takes a dense tensor, not a SparseTensor.")
    if tf.is_tensor(expected_shape):
        shape = tf.shape(tensor)
        same_rank = tf.assert_equal(tf.size(shape), tf.size(expected_shape), message="Wrong rank")
        with tf.control_dependencies([same_rank]):
            same_sizes = tf.assert_equal(shape, expected_shape, message="Wrong shape")
        with tf.control_dependencies([same_sizes]):
            return tf.identity(tensor)
    if not len(expected_shape) and tensor.shape.is_compatible_with([1]):
        return tf.reshape(tensor, [])
    return tf.ensure_shape(tensor, expected_shape)


def with_same_shape(expected_tensor: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    shape = expected_tensor.shape
    is_known = shape.is_fully_defined()
    return with_shape(shape.as_list() if is_known else tf.shape(expected_tensor), tensor)
