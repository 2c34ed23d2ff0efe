"""Boosted trees in the graph: their variables, and their outputs by standard ops."""

import numpy as np
import tensorflow as tf

from estrata.sampling.boosting import DEPTH, LEAVES, Forest
from estrata.types import Tensor

# Rows are scored in chunks, so that the gathered leaf values hold at most this many numbers.
_CHUNK_CELLS = 2**19


def variables(outputs: int) -> Forest:
    """Creates the forest's variables. They start empty, since boosting decides the tree count."""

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
    """Returns the forest's [rows, outputs] for [columns, rows] values, as `boost` takes them."""
    columns, low, high, questions, leaves = map(tf.convert_to_tensor, forest)
    trees, rows, width = tf.shape(questions)[1], tf.shape(values)[1], leaves.shape[1]
    by_depth, first_leaves = tf.unstack(questions), tf.range(trees)[:, None] * LEAVES
    low, high = low[:, None], high[:, None]
    chunk_rows = tf.maximum(_CHUNK_CELLS // tf.maximum(trees * width, 1), 32)

    def add_chunk(index: Tensor, written: tf.TensorArray) -> tuple[Tensor, tf.TensorArray]:
        inputs = tf.gather(values[:, index * chunk_rows : (index + 1) * chunk_rows], columns)
        answers = tf.cast((low <= inputs) & (inputs <= high), tf.int8)
        leaf = tf.gather(answers, by_depth[0])
        for level in by_depth[1:]:
            leaf = leaf + leaf + tf.gather(answers, level)
        leaf_values = tf.gather(leaves, tf.cast(leaf, tf.int32) + first_leaves)
        # In float32, the rounding of this long sum would depend on the batch size.
        sums = tf.reduce_sum(tf.cast(leaf_values, tf.float64), 0)
        return index + 1, written.write(index, sums)

    chunks = tf.maximum((rows + chunk_rows - 1) // chunk_rows, 1)
    unwritten = tf.TensorArray(tf.float64, chunks, element_shape=[None, width], infer_shape=False)
    _, written = tf.while_loop(
        lambda index, _: index < chunks, add_chunk, (0, unwritten), parallel_iterations=1
    )
    return tf.cast(written.concat(), tf.float32)
