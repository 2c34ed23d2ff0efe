import os
import tempfile

import tensorflow as tf
from tensorflow.contrib import opt

from ._inputs import error_of, numbers, variable


def _problem():
    """A dense and a sparse gradient for each kind of variable. The rows change at each step."""
    step = tf.train.get_or_create_global_step()
    rows = tf.gather([[0, 2, 2], [1, 2, 4], [0, 0, 3]], step % 3)
    loss = 0
    for name, use_resource in (("reference", False), ("resource", True)):
        with tf.variable_scope(name, use_resource=use_resource):
            table, kernel = variable("table", 6, 2), variable("kernel", 2, 3)
        error = tf.matmul(tf.gather(table, rows), kernel) - numbers("labels", 3, 3)
        loss += tf.reduce_sum(tf.sin(3 * error))
    return loss, step


def _train_op(optimizer, is_trained=lambda name: True, **options):
    loss, step = _problem()
    variables = [each for each in tf.trainable_variables() if is_trained(each.op.name)]
    gradients = optimizer.compute_gradients(loss, variables)
    # In 1.15, weight decay races with the forward pass.
    with tf.control_dependencies([gradient.op for gradient, _ in gradients]):
        return optimizer.apply_gradients(gradients, step, **options)


def _train(optimizer, **options):
    train = _train_op(optimizer, **options)
    for _ in range(4):
        yield train


def lazy_adam():
    yield from _train(opt.LazyAdamOptimizer(tf.constant(0.1), beta2=0.9, epsilon=0.01))


def nadam():
    yield from _train(opt.NadamOptimizer(0.1, beta1=0.8, epsilon=0.01))


def adamax():
    yield from _train(opt.AdaMaxOptimizer(0.1, beta2=0.7, epsilon=0.01))


def adam_w():
    yield from _train(opt.AdamWOptimizer(tf.constant(0.05), 0.1))


def momentum_w():
    yield from _train(opt.MomentumWOptimizer(0.05, 0.01, 0.8, use_nesterov=True))


def decay_of_some_variables():
    extended = opt.extend_with_decoupled_weight_decay(tf.train.AdagradOptimizer)
    optimizer = extended(0.1, learning_rate=0.1)
    assert isinstance(optimizer, opt.DecoupledWeightDecayExtension)
    decayed, spared = variable("decayed", 2), variable("spared", 2)
    pairs = [(tf.ones(2), decayed), (tf.ones(2), spared)]
    train = optimizer.apply_gradients(pairs, decay_var_list=[decayed])
    minimize = optimizer.minimize(tf.reduce_sum(decayed + spared), decay_var_list=[decayed])
    yield train
    yield decayed, spared
    yield minimize


def decay_of_a_contrib_optimizer():
    extended = opt.extend_with_decoupled_weight_decay(opt.LazyAdamOptimizer)
    yield from _train(extended(weight_decay=0.1, learning_rate=0.1))


def lars():
    yield from _train(opt.LARSOptimizer(0.02, 0.8, 0.1, eeta=0.5, epsilon=0.1))


def lars_with_skipped_and_zero_variables():
    optimizer = opt.LARSOptimizer(0.01, skip_list=["resource"], use_nesterov=True)
    zero = tf.get_variable("zero", [2], initializer=tf.zeros_initializer(), trainable=False)
    first = optimizer.minimize(tf.reduce_sum(zero), var_list=[zero])
    yield from _train(optimizer)
    yield first, error_of(opt.LARSOptimizer, 0.1, momentum=-1)


def _train_signs(optimizer):
    """1.15 has no sparse update of a resource variable for these."""
    return _train(optimizer, is_trained=lambda name: name != "resource/table")


def add_sign():
    def decay(step):
        return 1 / (1 + tf.cast(step, tf.float32))

    yield from _train_signs(opt.AddSignOptimizer(0.02, 0.8, 0.7, decay))


def power_sign():
    yield from _train_signs(opt.PowerSignOptimizer(0.02, base=2))


def moving_average():
    optimizer = opt.MovingAverageOptimizer(tf.train.MomentumOptimizer(0.01, 0.9), 0.7, 20)
    too_early = error_of(optimizer.swapping_saver)
    parts = tf.get_variable("parts", [4, 2], partitioner=tf.fixed_size_partitioner(2))
    loss, step = _problem()
    train = optimizer.minimize(
        loss + tf.reduce_sum(tf.sin(parts)), step, None, optimizer.GATE_GRAPH
    )
    saver = optimizer.swapping_saver().as_saver_def()
    incomplete = error_of(optimizer.swapping_saver, tf.trainable_variables())
    yield train, too_early, incomplete
    yield train
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model")
        tf.get_default_session().run(saver.save_tensor_name, {saver.filename_tensor_name: path})
        yield {
            name: tf.train.load_variable(path, name) for name, _ in tf.train.list_variables(path)
        }


def clipping():
    x, y, unused = variable("x", 3), variable("y", 2), variable("unused", 1)
    pairs = [(x * 5, x), (y * 0, y), (None, unused)]
    pairs, norm = opt.clip_gradients_by_global_norm(pairs, 2.0)
    return [(gradient, each.op.name) for gradient, each in pairs], norm
