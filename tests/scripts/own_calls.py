"""A script in the manner of BERT's, with the other habits of those that call train() themselves.

    python -m estrata own_calls.py FOLDER

Each role prints what it saw as JSON.
"""

import json
import os
import sys
import time

import numpy as np
import tensorflow as tf

v1, tpu, folder = tf.compat.v1, tf.compat.v1.estimator.tpu, sys.argv[1]
v1.disable_v2_behavior()
ROWS = 100


def model_fn(features, mode, params):
    weight = v1.get_variable("weight", initializer=0.0)
    # The Keras model below has a variable of this name, and of another type.
    v1.get_variable("out/kernel", initializer=[0, 0], trainable=False, use_resource=True)
    if mode == "infer":
        return tpu.TPUEstimatorSpec(mode, {"y": weight * features["x"]})
    loss = tf.reduce_mean(tf.square((weight - 2) * features["x"]))
    train_op = v1.train.GradientDescentOptimizer(0.5).minimize(loss, v1.train.get_global_step())
    metrics = (lambda x: {"x": v1.metrics.mean(x)}, [features["x"]])
    return tpu.TPUEstimatorSpec(mode, None, loss, train_op, metrics)


def rows(params):
    lines = tf.data.TextLineDataset(f"{folder}/rows.txt").batch(params["batch_size"])
    return lines.map(lambda text: {"x": tf.strings.to_number(text)})


def keras_rows():
    return tf.data.Dataset.from_tensors(({"x": [[1.0]]}, [[3.0]])).repeat(4)


def receiver():
    inputs = {"x": v1.placeholder(tf.float32, [None])}
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


class Listener(tf.estimator.CheckpointSaverListener):
    def after_save(self, session, step):
        seen["listener"] = estimator.evaluate(rows, steps=1, name="listener")["x"]


class Batches(tf.estimator.SessionRunHook):
    def after_run(self, run_context, run_values):
        seen["batches"] = seen.get("batches", 0) + 1


config = tpu.RunConfig(model_dir=f"{folder}/model")
sizes = {"train_batch_size": 5, "eval_batch_size": 8, "predict_batch_size": 4}
estimator = tpu.TPUEstimator(model_fn, None, config, use_tpu=False, export_to_tpu=False, **sizes)
with open(f"{folder}/rows.txt", "w") as file:  # Every role writes it, and one takes its time.
    time.sleep(2 if config.task_type == "evaluator" else 0)
    file.writelines(f"{row / ROWS}\n" for row in range(ROWS))

seen = {}
estimator.train(rows, max_steps=6, saving_listeners=[Listener()])
if config.is_chief:
    seen["own"] = estimator.evaluate(rows, steps=2)["x"]
seen["whole"] = estimator.evaluate(rows)
seen["hooked"] = estimator.evaluate(rows, hooks=[Batches()], name="hooked")
if not config.is_chief:
    seen["own"] = estimator.evaluate(rows, steps=3)["x"]
seen["predicted"] = [row["y"] for row in estimator.predict(rows)][-1]
seen["export"] = estimator.export_saved_model(f"{folder}/export", receiver).decode()

model = tf.keras.Sequential([tf.keras.Input(1, name="x")])
model.add(tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="out"))
model.compile(tf.keras.optimizers.legacy.SGD(0.25), "mse")
second = v1.keras.estimator.model_to_estimator(model, model_dir=f"{folder}/keras")
seen["keras"] = second.train(keras_rows, steps=1).evaluate(keras_rows)
print(json.dumps(seen, default=lambda value: np.asarray(value).item()), flush=True)

if os.environ.get("THEN_BOTH"):
    specs = tf.estimator.TrainSpec(keras_rows, 3), tf.estimator.EvalSpec(keras_rows)
    tf.estimator.train_and_evaluate(second, *specs)
    print(config.task_type, "returned from both")
