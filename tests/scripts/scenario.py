"""A user's Estimator script, which options bend into each situation that stock code fails in.

    python scenario.py MODEL_DIR '{"max_steps": 50}'

Each process notes what it did under MODEL_DIR/../notes, for the test to read.
"""

import functools
import json
import os
import sys
import time
import types
from pathlib import Path

import numpy as np
import tensorflow as tf

import estrata

DEFAULTS = {
    "max_steps": 60,
    "rows": 640,
    "epochs": None,
    "batch": 8,
    "input": "plain",
    "optimizer": "v1",
    "exporters": ["final"],
    "config": {},
    "eval_spec": {},
    "step_secs": {},  # By role.
    "end_secs": {},  # By role.
    "eval_secs": 0,
    "eval_rows": 100,
    "eval_input": "evaluation",
    "eval_batch_secs": 0,
    "export_secs": 0,
    "stop_hook": None,
    "early_stopping": False,
    "eval_loss": "falling",
    "fail_in": None,
    "strategy": None,
    "stock": False,
    "start_secs": {},  # By role.
    "notes": None,
    "calls": 0,  # Of train() and evaluate(), which share max_steps. It needs `python -m estrata`.
}
model_dir = sys.argv[1]
option = types.SimpleNamespace(**DEFAULTS | json.loads(sys.argv[2]))
role = str(estrata.current_role())
notes = Path(option.notes or Path(model_dir.removeprefix("file://")).parent / "notes")


def note(event, **details):
    notes.mkdir(exist_ok=True)
    with open(notes / f"{role}.jsonl", "a") as file:
        file.write(
            json.dumps(
                {"event": event, "role": role, "time": time.time(), "pid": os.getpid(), **details}
            )
            + "\n"
        )


def rows(ids):
    x = tf.sin(tf.cast(ids, tf.float32) * 12.9898) * 3
    return {"id": ids, "x": x}, tf.sin(x)


def shuffled(dataset):
    return dataset.shuffle(option.rows).repeat(option.epochs).batch(option.batch).map(rows)


def plain():
    return shuffled(tf.data.Dataset.range(option.rows))


def generated():
    signature, ids = tf.TensorSpec([], tf.int64), range(option.rows)
    return shuffled(tf.data.Dataset.from_generator(lambda: ids, output_signature=signature))


def tensors():
    return tf.compat.v1.data.make_one_shot_iterator(plain()).get_next()


def ordered():
    return tf.data.Dataset.range(option.rows).repeat(option.epochs).batch(option.batch).map(rows)


def by_context(input_context, files):
    """`files` are sizes; each trainer takes whole files."""
    starts = np.cumsum([0, *files])
    mine = range(input_context.input_pipeline_id, len(files), input_context.num_input_pipelines)
    ids = [row for file in mine for row in range(starts[file], starts[file + 1])]
    return shuffled(tf.data.Dataset.from_tensor_slices(tf.constant(ids, tf.int64)))


def by_config(config):
    dataset = tf.data.Dataset.range(option.rows)
    return shuffled(dataset.shard(config.num_worker_replicas, config.global_id_in_cluster))


class Steps(tf.estimator.SessionRunHook):
    def __init__(self, ids):
        self.ids = ids

    def before_run(self, context):
        return tf.estimator.SessionRunArgs([self.ids, tf.compat.v1.train.get_global_step()])

    def after_run(self, context, values):
        ids, step = values.results
        note("step", ids=ids.tolist(), step=int(step))
        if option.fail_in == role and step > 5:
            raise ZeroDivisionError("a bug in the user's hook")
        if option.stop_hook == role and step >= 20:
            context.request_stop()
        time.sleep(option.step_secs.get(role, 0))

    def end(self, session):
        time.sleep(option.end_secs.get(role, 0))


def evaluation():
    return tf.data.Dataset.range(option.eval_rows).batch(32).map(rows)


def evaluation_by_context(input_context):
    ids = tf.data.Dataset.range(option.eval_rows)
    share = ids.shard(input_context.num_input_pipelines, input_context.input_pipeline_id)
    return share.batch(32).map(rows)


class Evaluation(tf.estimator.SessionRunHook):
    def __init__(self, ids):
        self.ids, self.rows = ids, 0

    def begin(self):
        time.sleep(option.eval_secs)  # Before the restore, where a deleted checkpoint is fatal.

    def before_run(self, context):
        return tf.estimator.SessionRunArgs([self.ids, tf.compat.v1.train.get_global_step()])

    def after_run(self, context, values):
        ids, step = values.results
        self.rows += len(ids)
        note("evaluating", step=int(step), rows=len(ids))
        if step >= (option.max_steps or 0):
            note("evaluating_last")
        time.sleep(option.eval_batch_secs)

    def end(self, session):
        step = int(session.run(tf.compat.v1.train.get_global_step()))
        note("evaluated", step=step, rows=self.rows)


class Saves(tf.estimator.CheckpointSaverListener):
    def after_save(self, session, step):
        note("saved", step=int(step))


def minimize(loss, variables):
    step = tf.compat.v1.train.get_global_step()
    if option.optimizer in ("v1", "v1_sum"):
        return tf.compat.v1.train.MomentumOptimizer(0.02, 0.9).minimize(loss, step, variables)
    if option.optimizer == "by_hand":
        return tf.group(
            [
                v.assign_sub(0.01 * tf.convert_to_tensor(g))
                for g, v in zip(tf.gradients(loss, variables), variables, strict=True)
            ]
        )
    if option.optimizer == "new":
        optimizer = tf.keras.optimizers.SGD(0.02)
        optimizer.iterations = step
    else:  # Legacy, and without the line that ties its iterations to the global step.
        optimizer = tf.keras.optimizers.legacy.SGD(0.02, 0.9)
    return optimizer.apply_gradients(zip(tf.gradients(loss, variables), variables, strict=True))


def model_fn(features, labels, mode):
    random = np.random.default_rng(0)
    shapes = {"first": (1, 8), "last": (8, 1), "table": (50, 8)}
    first, last, table = (
        tf.Variable(random.normal(0, 0.3, shape).astype("f4"), name=name)
        for name, shape in shapes.items()
    )
    seen = tf.Variable(
        np.zeros(option.rows, np.int64),
        trainable=False,
        name="seen",
        aggregation=tf.VariableAggregation.SUM,
    )
    hidden = tf.tanh(features["x"][:, None] @ first + tf.gather(table, features["id"] % 50))
    prediction = (hidden @ last)[:, 0]
    if mode == "infer":
        note("exporting")
        time.sleep(option.export_secs)
        return tf.estimator.EstimatorSpec(mode, prediction)
    loss = tf.reduce_mean((prediction - labels) ** 2)
    if option.optimizer == "v1_sum":
        loss = tf.compat.v1.losses.mean_squared_error(
            labels, prediction, weights=0.1, reduction="weighted_sum"
        )
        tf.compat.v1.losses.absolute_difference(labels, prediction)  # A mean, and not trained.
    if mode == "eval":
        if option.fail_in == "evaluation":
            raise ZeroDivisionError("a bug in the user's evaluation")
        if option.eval_loss == "rising":
            loss = loss * 0 + tf.cast(tf.compat.v1.train.get_global_step(), tf.float32)
        metrics = {"auc": tf.compat.v1.metrics.auc(labels > 0, tf.sigmoid(prediction))}
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, eval_metric_ops=metrics, evaluation_hooks=[Evaluation(features["id"])]
        )
    counted = seen.assign_add(
        tf.math.bincount(features["id"], minlength=option.rows, dtype=tf.int64)
    )
    with tf.control_dependencies([counted]):
        loss = tf.identity(loss)
    train_op = minimize(loss, [first, last, table])
    return tf.estimator.EstimatorSpec(
        mode, loss=loss, train_op=train_op, training_hooks=[Steps(features["id"])]
    )


def serving_input_fn():
    inputs = {
        "x": tf.compat.v1.placeholder(tf.float32, [None]),
        "id": tf.compat.v1.placeholder(tf.int64, [None]),
    }
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


def loop_of_calls(estimator, input_fn):
    for call in range(option.calls):
        estimator.train(
            input_fn, steps=option.max_steps // option.calls, saving_listeners=[Saves()]
        )
        metrics = estimator.evaluate(globals()[option.eval_input])
        note("metrics", call=call, metrics={name: float(x) for name, x in metrics.items()})
        if "latest" in option.exporters and estimator.config.is_chief:
            estimator.export_saved_model(f"{model_dir}/export/latest", serving_input_fn)
    note("predicted", values=[float(x) for x in estimator.predict(evaluation)])
    if estimator.config.is_chief:
        estimator.export_saved_model(f"{model_dir}/export/final", serving_input_fn)


def main():
    time.sleep(option.start_secs.get(role, 0))
    settings = dict(option.config)
    if settings.pop("bare_session_config", False):
        settings["session_config"] = tf.compat.v1.ConfigProto()
    if option.strategy:
        settings["train_distribute"] = settings["eval_distribute"] = eval(option.strategy)
    estimator = tf.estimator.Estimator(
        model_fn, config=tf.estimator.RunConfig(model_dir, **settings)
    )
    hooks = []
    if option.early_stopping:
        hooks.append(
            tf.estimator.experimental.stop_if_no_decrease_hook(
                estimator, "loss", 10, run_every_secs=None, run_every_steps=5
            )
        )
    input_fn = (
        functools.partial(by_context, files=option.input)
        if isinstance(option.input, list)
        else globals()[option.input]
    )
    kinds = {
        "final": tf.estimator.FinalExporter,
        "latest": tf.estimator.LatestExporter,
        "best": tf.estimator.BestExporter,
    }
    train_spec = tf.estimator.TrainSpec(
        input_fn, option.max_steps, hooks, [] if option.stock else [Saves()]
    )
    eval_spec = tf.estimator.EvalSpec(
        globals()[option.eval_input],
        exporters=[kinds[name](name, serving_input_fn) for name in option.exporters],
        **option.eval_spec,
    )
    note("started", is_chief=estrata.is_chief())
    if option.calls:
        loop_of_calls(estimator, input_fn)
        return
    if option.stock:
        tf.estimator.train_and_evaluate(estimator, train_spec, eval_spec)
        return
    metrics, exports = estrata.train_and_evaluate(estimator, train_spec, eval_spec)
    note(
        "returned",
        step=metrics and int(metrics["global_step"]),
        metrics=metrics and {name: float(value) for name, value in metrics.items()},
        exports=[path and path.decode() for path in exports],
    )


main()
