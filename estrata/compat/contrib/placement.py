"""Choices of a parameter server for each variable, for `tf.train.replica_device_setter`."""

import hashlib
from collections.abc import Callable

import tensorflow as tf


class RandomStrategy:
    """By a hash of the variable's name, so that every worker chooses alike."""

    def __init__(self, num_ps_tasks: int, seed: int = 0) -> None:
        self._count, self._seed = num_ps_tasks, seed

    def __call__(self, op: tf.Operation) -> int:
        digest = hashlib.md5(f"{op.name}_{self._seed}".encode(), usedforsecurity=False).digest()
        return int.from_bytes(digest, "big") % self._count


class GreedyLoadBalancingStrategy:
    """The server with the least load so far."""

    def __init__(self, num_tasks: int, load_fn: Callable[[tf.Operation], float]) -> None:
        self._loads, self._load_fn = [0.0] * num_tasks, load_fn

    def __call__(self, op: tf.Operation) -> int:
        lightest = self._loads.index(min(self._loads))
        self._loads[lightest] += self._load_fn(op)
        return lightest


def byte_size_load_fn(op: tf.Operation) -> int:
    if len(op.outputs) != 1:
        raise ValueError(f"{op.name} has {len(op.outputs)} outputs, and a variable has one.")
    dtype, shape = op.outputs[0].dtype, op.outputs[0].shape
    if dtype == tf.resource:
        dtype, shape = op.get_attr("dtype"), tf.TensorShape(op.get_attr("shape"))
    elif not shape.is_fully_defined():
        shape = tf.TensorShape(op.get_attr("shape"))
    shape.assert_is_fully_defined()
    return dtype.size * shape.num_elements()
