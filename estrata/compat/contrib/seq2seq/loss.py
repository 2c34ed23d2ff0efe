"""The cross-entropy of a batch of sequences."""

from collections.abc import Callable

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn.base import tensor_of_rank


def sequence_loss(
    logits: tf.Tensor,
    targets: tf.Tensor,
    weights: tf.Tensor,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Callable[..., tf.Tensor] | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Weighted losses of [batch, time], from logits of [batch, time, classes].

    An average divides by the sum of the weights. A "sum" divides by the number of non-zero
    weights. As in 1.15, an average over either axis turns off a sum over the other.
    """
    is_averaged = (average_across_batch, average_across_timesteps)
    is_summed = (sum_over_batch, sum_over_timesteps)
    if any(map(all, zip(is_averaged, is_summed, strict=True))):
        raise ValueError("To sum over an axis, set its average_across argument to False.")
    with tf.name_scope(name, "sequence_loss"):
        logits = tensor_of_rank(3, logits=logits)
        targets, weights = tensor_of_rank(2, targets=targets), tensor_of_rank(2, weights=weights)
        losses = (softmax_loss_function or tf.nn.sparse_softmax_cross_entropy_with_logits)(
            labels=tf.reshape(targets, [-1]), logits=tf.reshape(logits, [-1, tf.shape(logits)[2]])
        )
        losses = tf.reshape(losses * tf.reshape(weights, [-1]), tf.shape(logits)[:2])
        if any(is_averaged):
            is_reduced, counts = is_averaged, weights
        elif any(is_summed):
            is_reduced, counts = is_summed, tf.cast(tf.not_equal(weights, 0), losses.dtype)
        else:
            return losses
        axes = [axis for axis in (0, 1) if is_reduced[axis]]
        return tf.div_no_nan(tf.reduce_sum(losses, axes), tf.reduce_sum(counts, axes))
