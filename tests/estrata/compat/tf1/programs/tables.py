"""Programs for rows of numbers and categories."""

import numpy as np
import tensorflow as tf
from common import BATCH, ROWS, batches, by, classify, config
from tensorflow import feature_column as fc
from tensorflow.contrib import layers
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops, state_ops
from tensorflow.python.training import optimizer, training_ops

random = np.random.RandomState(0)
CITIES = ["oslo", "lima", "pune", "kobe"]
FEATURES = {"x": random.randn(ROWS, 3).astype(np.float32), "city": random.choice(CITIES, ROWS)}
LABELS = ((FEATURES["x"][:, 0] > 0) ^ (FEATURES["city"] == "lima")).astype(np.int)
X = fc.numeric_column("x", 3)
CITY = fc.categorical_column_with_vocabulary_list("city", CITIES)


def input_fn():
    return batches(FEATURES, LABELS)


def canned_dnn(model_dir):
    columns = [X, fc.embedding_column(CITY, 2)]
    return tf.estimator.DNNClassifier([6, 4], columns, config=config(model_dir)), input_fn


def linear_with_ftrl(model_dir):
    estimator = tf.estimator.LinearRegressor(
        [X, fc.categorical_column_with_hash_bucket("city", 7)],
        optimizer=tf.train.FtrlOptimizer(0.1, l1_regularization_strength=0.01),
        config=config(model_dir),
    )
    return estimator, tf.estimator.inputs.numpy_input_fn(
        FEATURES, FEATURES["x"].sum(1), BATCH, num_epochs=None, shuffle=False
    )


def wide_and_deep(model_dir):
    buckets = fc.bucketized_column(X, [-0.5, 0.5])
    estimator = tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=[buckets, fc.crossed_column([buckets, CITY], 20)],
        dnn_feature_columns=[X, fc.indicator_column(CITY)],
        dnn_hidden_units=[5],
        config=config(model_dir),
    )
    return estimator, lambda: input_fn().make_one_shot_iterator().get_next()


def optimize_loss(model_dir):
    def model_fn(features, labels, mode):
        regularizer = layers.l2_regularizer(0.01)
        hidden = layers.fully_connected(features["x"], 6, weights_regularizer=regularizer)
        logits = layers.fully_connected(layers.layer_norm(hidden), 2, activation_fn=None)
        return classify(
            mode,
            logits,
            labels,
            lambda loss: layers.optimize_loss(
                loss, tf.train.get_global_step(), 0.05, "Adam", clip_gradients=0.5
            ),
        )

    return tf.estimator.Estimator(model_fn, config=config(model_dir)), input_fn


def lookup_and_hparams(model_dir):
    def model_fn(features, labels, mode, params):
        table = tf.contrib.lookup.index_table_from_tensor(CITIES[:3], num_oov_buckets=1)
        partitioner = tf.fixed_size_partitioner(2)
        embeddings = tf.get_variable("cities", [4, params.size], partitioner=partitioner)
        city = tf.nn.embedding_lookup(embeddings, table.lookup(features["city"]))
        return tf.contrib.estimator.binary_classification_head().create_estimator_spec(
            features,
            mode,
            tf.layers.dense(tf.concat([city, features["x"]], 1), 1),
            labels,
            train_op_fn=by(tf.contrib.opt.LazyAdamOptimizer(params.rate)),
        )

    params = tf.contrib.training.HParams(size=2, rate=1.0).parse("size=3,rate=0.05")
    return tf.estimator.Estimator(model_fn, config=config(model_dir), params=params), input_fn


class SignedMomentum(tf.train.Optimizer):
    """Makes its own variables, and leaves the step to its caller, as BERT's optimizer does."""

    def __init__(self, rate):
        super().__init__(False, "SignedMomentum")
        self.rate = rate

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        updates = []
        for gradient, variable in grads_and_vars:
            mean = tf.get_variable(
                variable.op.name + "/mean",
                variable.shape,
                tf.float32,
                tf.zeros_initializer(),
                trainable=False,
            )
            new_mean = 0.9 * mean + 0.1 * gradient
            updates += [mean.assign(new_mean), variable.assign_sub(self.rate * tf.tanh(new_mean))]
        return tf.group(*updates)


def tpu_estimator(model_dir):
    def model_fn(features, labels, mode, params):
        logits = tf.layers.dense(tf.layers.dense(features["x"], 4, tf.tanh), 2)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        loss, step = tf.reduce_mean(losses), tf.train.get_or_create_global_step()
        if mode == tf.estimator.ModeKeys.EVAL:
            metrics = (lambda each: {"mean": tf.metrics.mean(each)}, [losses])
            return tf.contrib.tpu.TPUEstimatorSpec(mode, loss=loss, eval_metrics=metrics)
        variables = tf.trainable_variables()
        gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 1.0)
        pairs = [(gradients[i], variable) for i, variable in enumerate(variables)]
        with tf.control_dependencies(gradients):
            update = SignedMomentum(0.5).apply_gradients(pairs)
        train_op = tf.group(update, step.assign(step + 1))
        return tf.contrib.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = tf.contrib.tpu.TPUEstimator(
        model_fn,
        config=tf.contrib.tpu.RunConfig(model_dir=model_dir, tf_random_seed=1),
        use_tpu=False,
        train_batch_size=BATCH,
        eval_batch_size=BATCH,
    )
    return estimator, lambda params: input_fn()


class Nesterov(optimizer.Optimizer):
    """Written on private modules, as a copy of one of TensorFlow's own would be."""

    def _create_slots(self, var_list):
        for variable in var_list:
            self._zeros_slot(variable, "speed", self._name)

    def _apply_dense(self, grad, var):
        assert isinstance(grad, ops.Tensor)
        rate = control_flow_ops.cond(tf.norm(grad) > 0.3, lambda: 0.05, lambda: 0.1)
        speed = self.get_slot(var, "speed")
        moved = training_ops.apply_momentum(var, speed, rate, grad, 0.9, use_nesterov=True)
        with ops.control_dependencies([moved]):
            return state_ops.assign(speed, speed * 0.99).op


def queue_runners(model_dir):
    def queued():
        row = tf.train.slice_input_producer([FEATURES["x"], LABELS], shuffle=False)
        return tuple(tf.train.batch(row, BATCH))

    def model_fn(features, labels, mode):
        weights = tf.Variable(tf.truncated_normal([features.shape[1].value, 2]), name="weights")
        logits = tf.nn.xw_plus_b(features, weights, tf.Variable(tf.zeros(2)))
        return classify(mode, logits, labels, by(Nesterov(False, "Nesterov")))

    return tf.estimator.Estimator(model_fn, config=config(model_dir)), queued


PROGRAMS = [
    canned_dnn,
    linear_with_ftrl,
    wide_and_deep,
    optimize_loss,
    lookup_and_hparams,
    tpu_estimator,
    queue_runners,
]
