"""Runs many AdamW steps in one `Session.run`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from estrata.types import Tensor
from trainer.model.plan import TrainingPlan
from trainer.model.tables import TableSteps

_BETA1, _BETA2 = 0.9, 0.999
_WARM_UP = 0.03
_MAX_GRADIENT_NORM = 1.0


class AdamState(NamedTuple):
    """The flat vector of weights, and Adam's first and second moments."""

    weights: tf.Variable
    first: tf.Variable
    second: tf.Variable


def schedule(plan: TrainingPlan, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the learning rate and weight decay at these float64 steps, which count from 1.

    A short linear warm-up leads into a cosine (Loshchilov and Hutter, 2017).
    """
    progress = tf.minimum(steps / (plan.steps + 1), 1.0)
    peak = plan.learning_rate * tf.minimum(progress / _WARM_UP, 1.0)
    rates = peak * (1 + tf.cos(math.pi * progress)) / 2
    # Adam's bias correction is folded into the rate, which takes it out of the loop.
    corrected = rates * tf.sqrt(1 - _BETA2**steps) / (1 - _BETA1**steps)
    return tf.cast(corrected, tf.float32), tf.cast(rates * plan.weight_decay, tf.float32)


def _clipped(gradient: Tensor, members: tuple[int, ...]) -> Tensor:
    """Clips each member's gradient norm separately, so that it trains as it would alone."""
    grads = tf.reshape(gradient, [*members, -1])
    squares = tf.reduce_sum(tf.square(grads), 1, True) if members else 2 * tf.nn.l2_loss(grads)
    factor = tf.minimum(1.0, _MAX_GRADIENT_NORM * tf.math.rsqrt(squares + 1e-30))
    return tf.reshape(grads * factor, [-1])


def _update(state: AdamState, gradient: Tensor, rate: Tensor, decay: Tensor) -> Tensor:
    weights = state.weights
    if "/job:ps" in weights.device:  # Send one tensor, since each costs a gRPC call.
        message = tf.concat([gradient, [rate, decay]], 0)
        with tf.device(weights.device):
            gradient, rate, decay = message[:-2], message[-2], message[-1]
    with tf.device(weights.device):
        with tf.control_dependencies([decay]):  # Weight decay need not wait for the gradient.
            decayed = tf.raw_ops.ResourceApplyGradientDescent(
                var=weights.handle, alpha=decay, delta=weights.value()
            )
        with tf.control_dependencies([decayed]):
            updated = tf.raw_ops.ResourceApplyAdam(
                var=weights.handle,
                m=state.first.handle,
                v=state.second.handle,
                beta1_power=0.0,
                beta2_power=0.0,
                lr=rate,
                beta1=_BETA1,
                beta2=_BETA2,
                epsilon=1e-8,
                grad=gradient,
            )
        with tf.control_dependencies([updated]):
            return weights.read_value()


def take_steps(
    state: AdamState,
    members: tuple[int, ...],
    loss_of_step: Callable[[Tensor, Tensor, Tensor], Tensor],
    rates: Tensor,
    decays: Tensor,
    tables: TableSteps | None = None,
) -> Tensor:
    """Takes a step at each rate, and returns the loss of each.

    `loss_of_step` is given the weights, the step's index in this call, and any pooled embeddings.
    """
    count = tf.size(rates)

    def step(index: Tensor, current: Tensor, losses: tf.TensorArray) -> tuple[Any, ...]:
        if tables:
            rows, values, pooled = tables.read(index)
            loss = loss_of_step(current, index, pooled)
            gradients = tf.gradients(loss, [current, values])
            gradients[1] = tf.IndexedSlices(gradients[1], rows)
        else:
            loss = loss_of_step(current, index, None)
            gradients = tf.gradients(loss, current)
        if is_shared := tf.distribute.has_strategy():
            gradients = tf.distribute.get_replica_context().all_reduce("MEAN", gradients)
        learnt = [tables.learn(gradients[1], has_repeats=is_shared)] if tables else []
        with tf.control_dependencies([current]):
            rate, decay = tf.gather(rates, index), tf.gather(decays, index)
        newest = tf.identity(_update(state, _clipped(gradients[0], members), rate, decay))
        with tf.control_dependencies([newest, *learnt]):
            return index + 1, newest, losses.write(index, loss)

    first = tf.identity(state.weights.read_value())  # The copy keeps the loop on the worker.
    start = 0, first, tf.TensorArray(tf.float32, count, element_shape=[])
    *_, losses = tf.while_loop(lambda index, *_: index < count, step, start, parallel_iterations=1)
    return losses.stack()
