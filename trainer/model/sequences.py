"""Encodes sequence columns with an LSTM.

An array of two or more axes is a sequence along its first axis. A vector goes straight to the MLP.
"""

import math

import tensorflow as tf

from estrata.types import Tensor


def width(shape: tuple[int, ...], units: int) -> int:
    """Returns the number of MLP inputs that an array of this shape produces."""
    return math.prod(shape[1:]) + units if len(shape) > 1 else shape[0]


def encode(values: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Returns an LSTM's last output, joined with the mean of the time steps.

    The mean carries what does not depend on order, which an LSTM would need many rows to learn.
    """
    if kernel.shape.rank == 3:
        members = zip(tf.unstack(kernel), tf.unstack(bias), strict=True)
        return tf.stack([encode(values, *weights) for weights in members])
    length, channels, units = values.shape[1], math.prod(values.shape[2:]), bias.shape[0] // 4
    steps = tf.transpose(tf.reshape(values, [-1, length, channels]), [1, 0, 2])
    state = tf.zeros([tf.shape(steps)[1], units])
    no_peephole = tf.zeros([units])
    # Not BlockLSTMV2, whose gradient in TensorFlow 2.15 takes the gates in the wrong order.
    outputs = tf.raw_ops.BlockLSTM(
        seq_len_max=tf.constant(length, tf.int64),
        # Adam moves every weight alike, so many unscaled channels would saturate the gates.
        x=steps / math.sqrt(channels),
        cs_prev=state,
        h_prev=state,
        w=kernel,
        wci=no_peephole,
        wcf=no_peephole,
        wco=no_peephole,
        b=bias,
        forget_bias=1.0,
        cell_clip=-1.0,
    )
    return tf.concat([outputs.h[-1], tf.reduce_mean(steps, 0)], 1)
