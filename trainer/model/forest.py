"""Boosted trees in the graph: their variables, and their outputs by standard ops."""

import numpy as np
import tensorflow as tf

from estrata.sampling.boosting import DEPTH, LEAVES, Forest
from estrata.types import Tensor

# Rows are taken so many at a time that the leaves which they reach hold this many numbers.
_CHUNK_CELLS = 2**19


def variables(outputs: int) -> Forest:
    """Empty at first, since only boosting shows how many trees there are."""

    def empty(name: str, dtype: type, *shape: int | None) -> tf.Variable:
        value: np.ndarray = np.zeros([size or 0 for size in shape], np.dtype(dtype))
        return tf.Variable(value, trainable=False, name=f"forest/{name}", shape=shape)

    return Forest(
        empty("columns", np.int32, None),
        empty("low", np.float64, None),
        empty("high", np.float64, None),
        empty("questions", np.int32, DEPTH, None),
        empty("leaves", np.float32, None, outputs),
    )


def outputs(forest: Forest, values: Tensor) -> Tensor:
    """[rows, outputs], from [columns, rows] values as `boost` takes them."""
    columns, low, high, questions, leaves = map(tf.convert_to_tensor, forest)
    trees, rows, width = tf.shape(questions)[1], tf.shape(values)[1], leaves.shape[1]
    by_depth, first_leaves = tf.unstack(questions), tf.range(trees)[:, None] * LEAVES
    low, high = low[:, None], high[:, None]
    length = tf.maximum(_CHUNK_CELLS // tf.maximum(trees * width, 1), 32)

    def add_chunk(index: Tensor, found: tf.TensorArray) -> tuple[Tensor, tf.TensorArray]:
        asked = tf.gather(values[:, index * length : (index + 1) * length], columns)
        answers = tf.cast((low <= asked) & (asked <= high), tf.int8)
        leaf = tf.gather(answers, by_depth[0])
        for own in by_depth[1:]:
            leaf = leaf + leaf + tf.gather(answers, own)
        reached = tf.gather(leaves, tf.cast(leaf, tf.int32) + first_leaves)
        # In float32 the order of a long sum would show, and that depends on the batch's size.
        return index + 1, found.write(index, tf.reduce_sum(tf.cast(reached, tf.float64), 0))

    chunks = tf.maximum((rows + length - 1) // length, 1)
    found = tf.TensorArray(tf.float64, chunks, element_shape=[None, width], infer_shape=False)
    _, found = tf.while_loop(
        lambda index, _: index < chunks, add_chunk, (0, found), parallel_iterations=1
    )
    return tf.cast(found.concat(), tf.float32)
