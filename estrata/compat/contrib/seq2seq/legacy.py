"""`tf.contrib.legacy_seq2seq`, in which a sequence is a list with a tensor for each step."""

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf


def rnn_decoder(
    decoder_inputs: list[tf.Tensor],
    initial_state: Any,
    cell: Any,
    loop_function: Callable[[tf.Tensor, int], tf.Tensor] | None = None,
    scope: Any = None,
) -> tuple[list[tf.Tensor], Any]:
    """With `loop_function`, each input but the first comes from the output before it."""
    outputs: list[tf.Tensor] = []
    state = initial_state
    with tf.variable_scope(scope or "rnn_decoder") as variables:
        for step, inputs in enumerate(decoder_inputs):
            if step:
                variables.reuse_variables()
            if step and loop_function:
                with tf.variable_scope("loop_function"):
                    inputs = loop_function(outputs[-1], step)
            output, state = cell(inputs, state)
            outputs.append(output)
    return outputs, state


def _cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels=tf.reshape(labels, [-1]), logits=logits
    )


def sequence_loss_by_example(
    logits: list[tf.Tensor],
    targets: list[tf.Tensor],
    weights: list[tf.Tensor],
    average_across_timesteps: bool = True,
    softmax_loss_function: Callable[..., tf.Tensor] | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Each row's weighted cross-entropy."""
    lengths = [len(logits), len(targets), len(weights)]
    if len(set(lengths)) > 1:
        raise ValueError(f"logits, targets and weights must be equally long, not {lengths}.")
    loss = softmax_loss_function or _cross_entropy
    with tf.name_scope(name, "sequence_loss_by_example"):
        steps = zip(logits, targets, weights, strict=True)
        total = tf.add_n([loss(labels=y, logits=x) * weight for x, y, weight in steps])
        return total / (tf.add_n(weights) + 1e-12) if average_across_timesteps else total


def sequence_loss(
    logits: list[tf.Tensor],
    targets: list[tf.Tensor],
    weights: list[tf.Tensor],
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    softmax_loss_function: Callable[..., tf.Tensor] | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """The mean or the sum of `sequence_loss_by_example`."""
    with tf.name_scope(name, "sequence_loss"):
        losses = sequence_loss_by_example(
            logits, targets, weights, average_across_timesteps, softmax_loss_function
        )
        total = tf.reduce_sum(losses)
        if not average_across_batch:
            return total
        return total / tf.cast(tf.shape(targets[0])[0], total.dtype)
