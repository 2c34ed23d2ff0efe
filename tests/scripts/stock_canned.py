"""A canned Estimator that knows nothing of estrata: python stock_canned.py FOLDER ACTION

begin:  trains FOLDER/moved for 10 steps, and a copy of it for 10 more.
resume: trains FOLDER/moved on to step 20, and exports it.
load:   predicts with that export.
"""

import glob
import json
import shutil
import sys

import numpy as np
import tensorflow as tf

folder, action = sys.argv[1:]
random = np.random.default_rng(0)
ROWS = {"x": random.normal(size=200).astype("f4"), "word": random.choice([*"abc"], 200)}
LABELS = (ROWS["x"] + (ROWS["word"] == "a") > 0).astype("i4")


def train(name, max_steps):
    word = tf.feature_column.categorical_column_with_vocabulary_list("word", [*"abc"])
    deep = [tf.feature_column.numeric_column("x"), tf.feature_column.embedding_column(word, 2)]
    estimator = tf.estimator.DNNLinearCombinedClassifier(
        f"{folder}/{name}", [word], dnn_feature_columns=deep, dnn_hidden_units=[4], batch_norm=True
    )

    def rows():
        return tf.data.Dataset.from_tensor_slices((ROWS, LABELS)).repeat().batch(8)

    hook = tf.data.experimental.CheckpointInputPipelineHook(estimator)
    tf.estimator.train_and_evaluate(
        estimator, tf.estimator.TrainSpec(rows, max_steps, [hook]), tf.estimator.EvalSpec(rows, 2)
    )
    return estimator


def receiver():
    inputs = {
        name: tf.compat.v1.placeholder(tf.as_dtype(ROWS[name].dtype), [None]) for name in ROWS
    }
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


def show(estimator):
    predicted = estimator.predict(lambda: tf.data.Dataset.from_tensors(ROWS))
    logits = [row["logits"].tolist() for row in predicted]
    print(json.dumps({"logits": logits, "step": int(estimator.get_variable_value("global_step"))}))


if action == "begin":
    train("moved", 10)
    shutil.copytree(f"{folder}/moved", f"{folder}/stayed")
    show(train("stayed", 20))
elif action == "resume":
    show(resumed := train("moved", 20))
    resumed.export_saved_model(f"{folder}/export", receiver)
else:
    model = tf.saved_model.load(*glob.glob(f"{folder}/export/*"))
    outputs = model.signatures["predict"](**{name: tf.constant(ROWS[name]) for name in ROWS})
    print(json.dumps({"logits": outputs["logits"].numpy().tolist()}))
