"""Scripts on which estrata differs on purpose, by the number of the symptom that it cures."""

import json

import tensorflow as tf

from estrata.process.environment import variables
from tests.estrata.differential import kit
from tests.estrata.differential.kit import Dataset, v1

estimators = tf.estimator


def _mean_label(features, labels, mode):
    """Its loss is the mean of the labels, and it counts them."""
    train_op = v1.train.get_global_step().assign_add(1)
    metrics = {"rows": v1.metrics.true_positives(tf.ones_like(labels), tf.ones_like(labels))}
    return estimators.EstimatorSpec(mode, None, tf.reduce_mean(labels), train_op, metrics)


def _labels(values, batch):
    return lambda: Dataset.from_tensor_slices((values, values)).batch(batch)


def _noting_errors(run, *arguments, **options):
    try:
        run(*arguments, **options)
    except ValueError as error:
        run.notes.append(str(error))
        run.estimator().train(kit.once, steps=1)  # Gives the record a checkpoint to read.


def chief_with_no_evaluator(run):
    tf_config = {"cluster": {"chief": ["localhost:1"]}, "task": {"type": "chief", "index": 0}}
    with variables({"TF_CONFIG": json.dumps(tf_config)}):
        run(run.estimator(), exporters=estimators.FinalExporter("final", kit.receiver))


def input_context_with_no_strategy(run):
    def rows(input_context=None):
        run.notes.append(input_context is not None)
        return kit.endless()

    run(run.estimator(), rows, steps=1)


def input_runs_out(run):
    exporter = estimators.FinalExporter("final", kit.receiver)
    run(run.estimator(), kit.once, steps=None, exporters=exporter)


def listener_at_step_0(run):
    class Saves(estimators.CheckpointSaverListener):
        def after_save(self, session, step):
            run.notes.append(int(step))

    run(run.estimator(), listeners=[Saves()])


def more_steps_on_the_same_input(run):
    class Watch(estimators.SessionRunHook):
        def before_run(self, context):
            return estimators.SessionRunArgs("IteratorGetNext:1")

        def after_run(self, context, values):
            run.notes.append(int(values.results[0]))

    rows = _labels([0.0, 1.0, 2.0, 3.0, 4.0], 1)
    for steps in (2, 4):
        run(run.estimator(_mean_label), rows, rows, steps, [Watch()])


def finished_job_again(run):
    for _ in range(2):
        run(run.estimator(), exporters=estimators.FinalExporter("final", kit.receiver))


def worse_model_after_a_restart(run):
    for steps, labels in ((10, kit.Y), (20, -kit.Y)):
        exporter = estimators.BestExporter("best", kit.receiver)
        run(run.estimator(), lambda y=labels: kit.rows(y, None), steps=steps, exporters=exporter)


def new_keras_optimizer(run):
    def model_fn(features, labels, mode):
        weights = v1.get_variable("w", initializer=[[1.0], [1.0]])
        loss = tf.reduce_mean(tf.square(features["x"] @ weights - labels))
        optimizer = tf.keras.optimizers.SGD(0.1)
        optimizer.iterations = v1.train.get_global_step()
        train_op = optimizer.apply_gradients([(tf.gradients(loss, weights)[0], weights)])
        return estimators.EstimatorSpec(mode, loss=loss, train_op=train_op)

    _noting_errors(run, run.estimator(model_fn), hooks=[estimators.SessionRunHook()])


def train_op_that_is_skipped(run):
    def model_fn(features, labels, mode):
        loss = tf.reduce_mean(tf.square(kit.straight(features) - labels))
        _, untaken = tf.raw_ops.Switch(data=loss, pred=loss < 0)
        with tf.control_dependencies([tf.identity(untaken)]):
            optimizer = v1.train.GradientDescentOptimizer(0.1)
            train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return estimators.EstimatorSpec(mode, loss=loss, train_op=train_op)

    _noting_errors(run, run.estimator(model_fn), kit.once, steps=None)


def train_op_that_counts_no_steps(run):
    def model_fn(features, labels, mode):
        loss = tf.reduce_mean(tf.square(kit.straight(features) - labels))
        train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        return estimators.EstimatorSpec(mode, loss=loss, train_op=train_op)

    run(run.estimator(model_fn), kit.once, steps=None)


def short_last_batch(run):
    run(run.estimator(_mean_label), evaluate=_labels([0.0] * 10 + [1.0], 10), steps=1)


def many_rows(run):
    def rows():
        return Dataset.from_tensors((0.0, tf.ones(100_001))).repeat(200)

    run(run.estimator(_mean_label), evaluate=rows, steps=1)


def empty_evaluation(run):
    _noting_errors(run, run.estimator(), evaluate=lambda: kit.once().take(0), steps=1)


def default_evaluation_steps(run):
    run(run.estimator(_mean_label), evaluate=_labels([0.0] * 150, 1), steps=1, eval_steps=100)


def hook_that_reads_the_newest_checkpoint(run):
    class Watch(estimators.SessionRunHook):
        def after_run(self, context, values):
            run.notes.append((tf.train.latest_checkpoint(run.model_dir) or "").endswith("-10"))

    run(run.estimator(), steps=11, hooks=[Watch()])
