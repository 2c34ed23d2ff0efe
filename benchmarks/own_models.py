"""Four Estimators as their owners would write them, and TFRecords for each."""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

NUMBERS, WORDS = list("abcdef"), ["shop", "zone"]
FLIGHT_NUMBERS = ["month", "day", "sched_dep_time", "sched_arr_time", "dep_delay", "distance"]
FLIGHT_WORDS = ["carrier", "origin", "dest"]
SIDE = 12
Columns = Mapping[str, np.ndarray]


def write_records(path: Path, columns: Columns) -> None:
    """Each column has one width, so every record is one template with other values filled in."""
    template, pieces = tf.train.Example(), []
    for name, values in columns.items():
        example = tf.train.Example()
        feature = example.features.feature[name]
        if values.dtype.kind == "f":
            feature.float_list.value.append(0)
        elif values.dtype.kind == "i":
            feature.int64_list.value.append(0)
        else:
            feature.bytes_list.value.append(bytes(values.itemsize))
        values = values.astype({"f": "<f4", "i": "i1"}.get(values.dtype.kind, values.dtype))
        entry = np.frombuffer(example.features.SerializeToString()[: -values.itemsize], np.uint8)
        pieces += [np.tile(entry, (len(values), 1)), values[:, None].view(np.uint8)]
        template.MergeFrom(example)
    body = np.hstack(pieces)
    opening = template.SerializeToString()[: -body.shape[1]]
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in body:
            writer.write(opening + row.tobytes())


def _synthetic(rows: int, random: np.random.Generator) -> tuple[dict[str, np.ndarray], np.ndarray]:
    found = {name: random.normal(size=rows) for name in NUMBERS}
    shop, zone = random.integers(0, 40, rows), random.integers(0, 5, rows)
    signal = found["a"] + found["b"] * found["c"] / 2 + np.sin(shop) / 2 + zone / 5
    found["shop"] = np.array([b"s%02d" % n for n in range(40)])[shop]
    found["zone"] = np.array([b"z%d" % n for n in range(5)])[zone]
    return found, signal


def rare_class(rows: int, seed: int) -> Columns:
    found, signal = _synthetic(rows, random := np.random.default_rng(seed))
    score = signal + random.logistic(size=rows) / 2
    return found | {"y": (score > np.quantile(score, 0.99)).astype(np.int64)}


def four_classes(rows: int, seed: int) -> Columns:
    found, signal = _synthetic(rows, random := np.random.default_rng(seed))
    logits = 2 * np.column_stack([signal, found["d"], found["e"] - 1, np.abs(found["f"]) - 1])
    return found | {"y": (logits + random.gumbel(size=logits.shape)).argmax(1)}


def flights(rows: int, seed: int) -> Columns:
    """Odd and even seeds give different halves of the flights."""
    import pandas as pd

    from examples.flights import write_demo

    with tempfile.TemporaryDirectory() as folder:
        path = write_demo(Path(folder)).with_name("flights.csv.zip")
        frame = pd.read_csv(path, usecols=[*FLIGHT_NUMBERS, *FLIGHT_WORDS, "arr_delay"]).dropna()
    numbers = frame[FLIGHT_NUMBERS]
    frame[FLIGHT_NUMBERS] = (numbers - numbers.mean()) / numbers.std()
    frame = frame.sample(frac=1, random_state=seed // 2)[seed % 2 :: 2][:rows].sort_index()
    found = {name: frame[name].to_numpy(float) for name in FLIGHT_NUMBERS}
    found |= {name: frame[name].to_numpy("S") for name in FLIGHT_WORDS}
    return found | {"y": frame["arr_delay"].to_numpy(float) / 60}


def digits(rows: int, seed: int) -> Columns:
    """scikit-learn's digits, enlarged, turned, moved and with noise, as 12 by 12 bytes.

    Odd seeds use 600 of the 1,797 original images, and even seeds the others.
    """
    from scipy.ndimage import map_coordinates
    from sklearn.datasets import load_digits

    random, source = np.random.default_rng(seed), load_digits()
    originals = np.random.default_rng(0).permutation(len(source.target))
    chosen = random.choice(originals[:600] if seed % 2 else originals[600:], rows)
    y, x = (np.mgrid[:SIDE, :SIDE].reshape(2, 1, -1) - (SIDE - 1) / 2) * 0.8
    angle, (down, right) = random.normal(0, 0.2, (rows, 1)), random.normal(3.5, 0.5, (2, rows, 1))
    cos, sin = np.cos(angle), np.sin(angle)
    at = np.broadcast_arrays(chosen[:, None], cos * y - sin * x + down, sin * y + cos * x + right)
    pixels = 16 * map_coordinates(source.images, at, order=1) + random.normal(0, 20, at[0].shape)
    images = pixels.clip(0, 255).astype(np.uint8).view(f"S{SIDE**2}")[:, 0]
    return {"image": images, "y": source.target[chosen].astype(np.int64)}


def _feature_columns(numbers: Sequence[str], words: Sequence[str]) -> list[Any]:
    made = tf.feature_column
    hashed = [made.categorical_column_with_hash_bucket(name, 500) for name in words]
    return [*map(made.numeric_column, numbers), *(made.embedding_column(c, 8) for c in hashed)]


def _classifier_spec(logits: tf.Tensor, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
    if mode == "infer":
        outputs = {"logits": logits, "probabilities": tf.nn.softmax(logits)}
        return tf.estimator.EstimatorSpec(mode, outputs)
    v1, labels = tf.compat.v1, labels[:, 0]
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    guesses = tf.argmax(logits, 1)
    metrics = {
        "accuracy": v1.metrics.accuracy(labels, guesses),
        "mean_iou": v1.metrics.mean_iou(labels, guesses, logits.shape[1]),
        "precision_of_2": v1.metrics.precision(tf.equal(labels, 2), tf.equal(guesses, 2)),
        "top_2": v1.metrics.mean(tf.math.in_top_k(labels, logits, 2)),
    }
    step = v1.train.AdamOptimizer().minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step, eval_metric_ops=metrics)


def _model_fn(features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
    hidden = tf.compat.v1.feature_column.input_layer(features, _feature_columns(NUMBERS, WORDS))
    for units in (128, 64):
        hidden = tf.keras.layers.Dense(units, "relu")(hidden)
    return _classifier_spec(tf.keras.layers.Dense(4)(hidden), labels, mode)


def _image_model_fn(features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
    layers, pixels = tf.keras.layers, tf.io.decode_raw(features["image"], tf.uint8)
    hidden = tf.reshape(tf.cast(pixels, tf.float32) / 255, [-1, SIDE, SIDE, 1])
    hidden = layers.Flatten()(layers.Conv2D(16, 4, 2, activation="relu")(hidden))
    return _classifier_spec(layers.Dense(10)(layers.Dense(64, "relu")(hidden)), labels, mode)


@dataclasses.dataclass(frozen=True)
class Case:
    data: Callable[[int, int], Columns]
    numbers: Sequence[str]
    words: Sequence[str]
    label_dtype: tf.DType
    canned: str | None
    model_fn: Callable[..., tf.estimator.EstimatorSpec] = _model_fn

    def estimator(self, config: tf.estimator.RunConfig) -> tf.estimator.Estimator:
        if not self.canned:
            return tf.estimator.Estimator(self.model_fn, config=config)
        columns = _feature_columns(self.numbers, self.words)
        return getattr(tf.estimator, self.canned)(
            [128, 64], columns, optimizer="Adam", config=config
        )

    @property
    def inputs(self) -> dict[str, tf.io.FixedLenFeature]:
        dtypes = dict.fromkeys(self.numbers, tf.float32) | dict.fromkeys(self.words, tf.string)
        return {name: tf.io.FixedLenFeature([1], dtype) for name, dtype in dtypes.items()}

    def parse(self, records: tf.Tensor) -> tuple[Any, Any]:
        label = {"y": tf.io.FixedLenFeature([1], self.label_dtype)}
        features = tf.io.parse_example(records, self.inputs | label)
        return features, features.pop("y")

    def read(self, filenames: list[str], batch: int = 1000) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(filenames).batch(batch).map(self.parse)

    def training_input(self, path: Path) -> Callable[[], tf.data.Dataset]:
        def input_fn() -> tf.data.Dataset:
            records = tf.data.TFRecordDataset(str(path)).shuffle(200_000, seed=0).repeat()
            return records.batch(256).map(self.parse)

        return input_fn


CASES = {
    "DNNClassifier, 1% class": Case(rare_class, NUMBERS, WORDS, tf.int64, "DNNClassifier"),
    "DNNRegressor, flights": Case(
        flights, FLIGHT_NUMBERS, FLIGHT_WORDS, tf.float32, "DNNRegressor"
    ),
    "model_fn, four classes": Case(four_classes, NUMBERS, WORDS, tf.int64, None),
}
BY_MODEL = {
    "model_fn, digits, --model": Case(digits, [], ["image"], tf.int64, None, _image_model_fn),
    "DNNRegressor, flights, --model": CASES["DNNRegressor, flights"],
}
