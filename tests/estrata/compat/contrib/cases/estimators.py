"""What needs a whole Estimator: extenders, predictors, strategies and Experiment."""

import os
import tempfile

import tensorflow as tf
from tensorflow.contrib import (
    distribute,
    estimator,
    factorization,
    layers,
    learn,
    predictor,
    summary,
)
from tensorflow.contrib.learn.python.learn import learn_runner

from ._inputs import error_of, numbers, variable

X = numbers("x", 4, 2)


def _model_fn(features, labels, mode):
    y = tf.reduce_sum(features["x"] * variable("weights", 2), 1)
    if mode == learn.ModeKeys.INFER:
        return tf.estimator.EstimatorSpec(mode, {"y": y})
    loss = tf.losses.mean_squared_error(labels, y)
    train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, {"y": y}, loss, train_op)


def _input_fn():
    tags = tf.SparseTensor([[0, 0], [2, 1]], [5, 6], [4, 2])
    features = {"x": X, "key": list("abcd"), "tags": tags}
    return tf.data.Dataset.from_tensors((features, numbers("y", 4))).repeat()


def _dense_input_fn():
    return _input_fn().map(lambda features, labels: ({"x": features["x"]}, labels))


def _receiver():
    inputs = {"x": tf.placeholder(tf.float32, [None, 2], "x"), "key": tf.placeholder(tf.string)}
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


def forwarding_and_predictors():
    inputs = {"x": X, "key": list("abcd")}
    with tempfile.TemporaryDirectory() as folder:
        model = tf.estimator.Estimator(_model_fn, folder).train(_input_fn, steps=2)
        keyed = estimator.forward_features(model, "key")
        everything = estimator.forward_features(model, sparse_default_values={"tags": -1})
        export = estimator.export_saved_model_for_mode(keyed, folder + "/one", _receiver)
        other = estimator.export_all_saved_models(model, folder + "/all", {"infer": _receiver})
        loaded = predictor.from_saved_model(export)
        names = {"input_names": {"a": "x:0"}, "output_names": {"b": loaded.fetch_tensors["y"].name}}
        yield [
            next(everything.predict(_input_fn, yield_single_examples=False)),
            loaded(inputs),
            sorted(loaded.feed_tensors),
            predictor.from_saved_model(other, "serving_default", tags="serve")({"x": X}),
            predictor.from_saved_model(export, **names)({"a": X}),
            predictor.from_estimator(keyed, _receiver)(inputs),
            error_of(loaded, {"z": X}),
            error_of(predictor.from_estimator, model, _receiver, "other"),
            error_of(next, estimator.forward_features(model, "tags").predict(_input_fn)),
            error_of(next, estimator.forward_features(model, "other").predict(_input_fn)),
            error_of(estimator.forward_features, model, [1]),
        ]


def canned():
    """Contrib's columns and heads in a canned Estimator, and a hook that 1.15 had moved."""
    key = layers.sparse_column_with_hash_bucket("key", 5)
    columns = [layers.real_valued_column("x", 2), layers.embedding_column(key, 2)]
    hooks = estimator if hasattr(estimator, "stop_if_lower_hook") else tf.estimator.experimental
    with tempfile.TemporaryDirectory() as folder:
        model = tf.estimator.DNNEstimator(estimator.regression_head(), [2], columns, folder)
        stop = hooks.stop_if_lower_hook(model, "loss", 1e9, None, 0, None, 1)
        metrics = model.train(_input_fn, [stop], steps=1).evaluate(_input_fn, 1)
        model.train(_input_fn, [stop], steps=50)
        return sorted(metrics), model.get_variable_names(), model.get_variable_value("global_step")


def kmeans():
    with tempfile.TemporaryDirectory() as folder:
        # Mini-batch updates race with each other, in 1.15 too.
        options = {"random_seed": 3, "use_mini_batch": False}
        model = factorization.KMeansClustering(2, folder, X[:2], **options)
        return model.train(lambda: tf.constant(X), steps=2).cluster_centers()


def summaries():
    """As a TPUEstimator's host_call writes them."""
    with tempfile.TemporaryDirectory() as folder:
        with summary.create_file_writer(folder).as_default(), summary.always_record_summaries():
            summary.scalar("loss", 0.5, step=7)
            steps = [summary.summary_writer_initializer_op(), summary.all_summary_ops()]
            steps.append(summary.flush())
        with tf.Session() as session:
            for step in steps:
                session.run(step)
        events = tf.train.summary_iterator(os.path.join(folder, os.listdir(folder)[0]))
        return [(e.step, each.tag, each.simple_value) for e in events for each in e.summary.value]


def strategies():
    reduction = distribute.AllReduceCrossDeviceOps("hierarchical_copy", 2)
    mirrored = distribute.MirroredStrategy(num_gpus=2)
    made = [
        mirrored,
        distribute.MirroredStrategy(num_gpus_per_worker=0, cross_tower_ops=reduction),
        distribute.CollectiveAllReduceStrategy(num_gpus_per_worker=0),
        distribute.ParameterServerStrategy(num_gpus_per_worker=0),
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = tf.estimator.RunConfig(folder, train_distribute=mirrored)
        model = tf.estimator.Estimator(_model_fn, config=config).train(_dense_input_fn, steps=2)
        return [each.num_replicas_in_sync for each in made], model.get_variable_value("weights")


def core_strategy_over_absent_gpus():
    mirrored = tf.distribute.MirroredStrategy(["/gpu:0", "/gpu:1"])
    with tempfile.TemporaryDirectory() as folder:
        config = tf.estimator.RunConfig(folder, train_distribute=mirrored)
        model = tf.estimator.Estimator(_model_fn, config=config).train(_dense_input_fn, steps=2)
        return model.get_variable_value("weights")


def _experiment(run_config, hparams):
    return learn.Experiment(
        tf.estimator.Estimator(_model_fn, config=run_config),
        _input_fn,
        _input_fn,
        train_steps=hparams.steps,
        eval_steps=1,
        export_strategies=[learn.utils.make_export_strategy(_receiver, exports_to_keep=1)],
        train_steps_per_iteration=3,
    )


def experiments():
    results = []
    for schedule in (None, "continuous_train_and_eval"):
        with tempfile.TemporaryDirectory() as folder:
            config = learn.RunConfig(save_checkpoints_steps=50).replace(model_dir=folder)
            hparams = tf.contrib.training.HParams(steps=3)
            metrics, exports = learn_runner.run(_experiment, None, schedule, config, hparams)
            places = [os.path.relpath(os.path.dirname(each.decode()), folder) for each in exports]
            results.append([metrics, places, config.save_checkpoints_secs])
    default = learn.RunConfig(num_cores=3)
    return [
        results,
        [default.save_checkpoints_secs, default.tf_config.intra_op_parallelism_threads],
        [learn.TaskType.MASTER, learn.TaskType.PS, learn.ModeKeys.TRAIN, learn.ModeKeys.EVAL],
        error_of(learn_runner.run, _experiment),
    ]
