"""Scripts that call only train(), evaluate() and predict(), which `python -m estrata` swaps."""

import glob
import os

import numpy as np
import tensorflow as tf

from tests.estrata.differential import kit
from tests.estrata.differential.kit import v1


def _evaluate(run, estimator, input_fn=kit.once, **options):
    metrics = estimator.evaluate(input_fn, **options)
    run.results.append({"metrics": metrics, "order": list(metrics)})


def loop_of_steps(run):
    sizes = iter([4, 8, 16])  # One more call of the input_fn would use them up.

    def growing():
        return kit.rows(epochs=None, batch=next(sizes))

    estimator = run.estimator()
    for steps in (3, np.int64(14), 2.5):
        assert estimator.train(growing, steps=steps) is estimator
        _evaluate(run, estimator)
    run.notes.append([row["y"] for row in estimator.predict(kit.once)])
    estimator.export_saved_model(f"{run.model_dir}/export/own", kit.receiver)


def epochs_and_max_steps(run):
    estimator = run.estimator()
    for max_steps in (None, None, 5, 20, 20, 100):
        estimator.train(kit.once, max_steps=max_steps)
        _evaluate(run, estimator, name=f"after_{max_steps}")


def evaluation_of_some_steps_or_an_old_checkpoint(run):
    estimator = run.estimator()
    estimator.train(kit.endless, [], 20)
    _evaluate(run, estimator, lambda: kit.rows(epochs=3, batch=1), steps=100, name="hundred")
    _evaluate(run, estimator, kit.endless, steps=3, name="three")
    _evaluate(run, estimator, checkpoint_path=f"{run.model_dir}/model.ckpt-10")
    run.notes.append(run.estimator().evaluate(kit.once, name="again"))
    untrained = tf.estimator.Estimator(kit.line, config=run.config(model_dir=f"{run.folder}/new"))
    run.notes.append(untrained.evaluate(kit.once))


def shuffle_with_only_its_own_seed(run):
    def model_fn(features, labels, mode):
        weights = v1.get_variable("w", initializer=tf.zeros([2, 1]))
        return kit.finish(mode, features["x"] @ weights, labels)

    estimator = tf.estimator.Estimator(model_fn, run.model_dir)
    for _ in range(2):
        estimator.train(lambda: kit.once().shuffle(8, seed=3), steps=3)
    _evaluate(run, estimator)


def steps_from_a_warm_started_global_step(run):
    first = tf.estimator.Estimator(kit.line, config=run.config(model_dir=f"{run.folder}/first"))
    first.train(kit.endless, steps=7)
    start = tf.estimator.WarmStartSettings(first.model_dir, ["w", "global_step"])
    _evaluate(run, run.estimator(warm_start_from=start).train(kit.endless, steps=2))
    for before_the_first_step in glob.glob(f"{run.model_dir}/model.ckpt-7.*"):
        os.remove(before_the_first_step)


def evaluations_by_a_hook_and_a_listener(run):
    estimator = run.estimator()

    class Listener(tf.estimator.CheckpointSaverListener):
        def after_save(self, session, step):
            if step:
                _evaluate(run, estimator, name="listener")
                run.notes.append(next(estimator.predict(kit.once)))
            return step >= 20

    in_memory = tf.estimator.experimental.InMemoryEvaluatorHook(estimator, kit.once, every_n_iter=7)
    estimator.train(kit.endless, [in_memory], saving_listeners=[Listener()])


def bad_arguments(run):
    estimator = run.estimator().train(kit.once)
    _evaluate(run, estimator)
    trainings = [{"steps": 0}, {"max_steps": -1}, {"steps": 1, "max_steps": 1}, {"hooks": [1]}]
    for method, cases in ((estimator.train, trainings), (estimator.evaluate, [{"steps": 0}])):
        for options in cases:
            try:
                method(kit.once, **options)
            except (TypeError, ValueError) as error:
                run.notes.append(type(error).__name__)


def subclass_that_wraps_the_methods(run):
    class Wrapping(v1.estimator.Estimator):
        def _assert_members_are_not_overridden(self):
            pass

        def train(self, *arguments, **named):
            run.notes.append("train")
            return super().train(*arguments, **named)

        def evaluate(self, *arguments, **named):
            metrics = super().evaluate(*arguments, **named)
            return metrics | {"loss": 2 * metrics["loss"]}

    _evaluate(run, Wrapping(kit.line, config=run.config()).train(kit.endless, steps=4))


def tpu_estimator_on_a_cpu(run):
    tpu = v1.estimator.tpu

    def model_fn(features, labels, mode, params):
        run.notes.append((mode, params.get("batch_size")))
        spec = kit.line(features, labels, mode)
        return tpu.TPUEstimatorSpec(mode, spec.predictions or None, spec.loss, spec.train_op)

    def rows(params):
        return kit.rows(batch=params["batch_size"])

    sizes = {"train_batch_size": 8, "eval_batch_size": 16, "predict_batch_size": 4}
    config = run.config(tpu.RunConfig)
    estimator = tpu.TPUEstimator(
        model_fn, None, config, use_tpu=False, export_to_tpu=False, **sizes
    )
    estimator.train(input_fn=rows, max_steps=6)
    _evaluate(run, estimator, rows, steps=2)
    run.notes.append([row["y"] for row in estimator.predict(rows)])
    estimator.export_saved_model(os.path.join(run.model_dir, "export", "own"), kit.receiver)


def from_keras(run):
    model = tf.keras.Sequential([tf.keras.Input(2, name="x")])
    model.add(tf.keras.layers.Dense(1, kernel_initializer="ones", name="out"))
    model.compile(tf.keras.optimizers.legacy.Adam(0.1, name="adam"), "mse", ["mae"])

    def rows():
        return kit.once().map(lambda features, labels: ({"x": features["x"]}, labels))

    estimator = tf.keras.estimator.model_to_estimator(model, config=run.config())
    for _ in range(2):
        _evaluate(run, estimator.train(rows, steps=5), rows)


def canned_with_a_queue(run):
    def rows(epochs):
        inputs = v1.estimator.inputs
        return inputs.numpy_input_fn({"x": kit.X}, kit.Y, 8, epochs, shuffle=False)

    columns = [tf.feature_column.numeric_column("x", 2)]
    estimator = v1.estimator.LinearRegressor(columns, config=run.config())
    for _ in range(2):
        _evaluate(run, estimator.train(rows(None), steps=5), rows(1))
