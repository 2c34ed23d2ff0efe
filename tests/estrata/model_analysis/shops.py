"""Visits to a shop, and small models of each kind that predict them."""

import numpy as np
import pandas as pd
import tensorflow as tf

INPUTS = {name: tf.io.FixedLenFeature([1], tf.float32) for name in ("x", "z")}
COLUMNS = [tf.feature_column.numeric_column(name) for name in INPUTS]
PARSING = tf.estimator.export.build_parsing_serving_input_receiver_fn(INPUTS)


def visits(rows, seed=0):
    random = np.random.default_rng(seed)
    x, z = (random.normal(size=rows).round(3).astype("f") for _ in "xz")
    click = (random.random(rows) < 1 / (1 + np.exp(-2 * x))).astype(int)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "click": click,
            "bought": np.where(click, "bought", "left"),
            "spend": (10 + 3 * z + random.normal(size=rows)).round(2).astype("f"),
            "size": np.digitize(z + random.normal(size=rows) / 2, [-0.5, 0.5]),
            "city": random.choice(["Oslo", "Lima", "Pune"], rows),
            "app": random.integers(0, 2, rows),
            "user": random.integers(0, rows // 8, rows),
            "weight": random.integers(1, 4, rows),
        }
    )


def as_records(frame):
    fields = {"f": "float_list", "i": "int64_list", "O": "bytes_list"}
    examples = [tf.train.Example() for _ in range(len(frame))]
    for name, values in frame.items():
        field = fields[np.asarray(values).dtype.kind]
        for example, value in zip(examples, values.tolist(), strict=True):
            if value == value:
                cell = value.encode() if isinstance(value, str) else value
                getattr(example.features.feature[name], field).value.append(cell)
    return [example.SerializeToString() for example in examples]


def write(path, frame):
    if path.suffix == ".tfrecord":
        with tf.io.TFRecordWriter(str(path)) as writer:
            for record in as_records(frame):
                writer.write(record)
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path)
    return str(path)


def features(frame):
    return {name: frame[name].to_numpy()[:, None] for name in INPUTS}


def trained(estimator, labels):
    """Trains and exports. Returns the model_dir, and a function that predicts by the Estimator."""
    frame = visits(500, seed=9)
    estimator.train(
        lambda: tf.data.Dataset.from_tensors((features(frame), labels(frame))).repeat(40)
    )
    estimator.export_saved_model(f"{estimator.model_dir}/export/final", PARSING)

    def predict(rows):
        def input_fn():
            return tf.data.Dataset.from_tensors(features(rows))

        return next(estimator.predict(input_fn, yield_single_examples=False))

    return estimator.model_dir, predict


def _optimizer():
    return tf.keras.optimizers.legacy.SGD(0.3)


def classifier(folder):
    estimator = tf.estimator.LinearClassifier(
        COLUMNS, str(folder), label_vocabulary=["left", "bought"], optimizer=_optimizer
    )
    return trained(estimator, lambda frame: frame["bought"].tolist())


def regressor(folder):
    estimator = tf.estimator.LinearRegressor(COLUMNS, str(folder), optimizer=_optimizer)
    return trained(estimator, lambda frame: frame["spend"].to_numpy())


def two_tasks(folder):
    def model_fn(features, labels, mode):
        inputs = tf.concat([features["x"], features["z"], tf.ones_like(features["x"])], 1)
        weights = tf.compat.v1.get_variable("w", [3, 2], initializer=tf.zeros_initializer())
        logits, spend = tf.unstack(inputs @ weights, axis=1)
        if mode == "infer":
            outputs = {"click_logits": logits, "click_prob": tf.sigmoid(logits), "amount": spend}
            return tf.estimator.EstimatorSpec(mode, outputs)
        click_loss = tf.nn.sigmoid_cross_entropy_with_logits(labels[:, 0], logits)
        loss = tf.reduce_mean(click_loss + (spend - labels[:, 1]) ** 2)
        step = tf.compat.v1.train.get_global_step()
        train = tf.compat.v1.train.GradientDescentOptimizer(0.3).minimize(loss, step)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    estimator = tf.estimator.Estimator(model_fn, str(folder))
    return trained(estimator, lambda frame: frame[["click", "spend"]].to_numpy("f"))


def function(folder, outputs):
    """Saves `outputs(x, z)` as a model with named inputs."""
    module = tf.Module()
    module.call = tf.function(outputs)
    specs = [tf.TensorSpec([None], tf.float32, name) for name in INPUTS]
    tf.saved_model.save(module, str(folder), module.call.get_concrete_function(*specs))
    return str(folder)
