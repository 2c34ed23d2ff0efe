"""`estrata explain`: its time for 100 rows of 30 inputs, and its error for 8 inputs."""

import math
import resource
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import HERE, REPEATS, print_table, seconds
from estrata.process.lazy import tf

ROWS, TRAINING_ROWS, ROWS_TO_CHECK = 100, 20_000, 10


def table(rows: int, numbers: int, categories: int, seed: int) -> pd.DataFrame:
    """The label depends on a product of three columns, which sampled orders do not get exactly."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, numbers)).astype(np.float32)
    frame = pd.DataFrame(x).add_prefix("x")
    signal = x[:, 0] * x[:, 1] * x[:, 2] + x[:, 3] * x[:, 4] + x.sum(1) / numbers**0.5
    for index in range(categories):
        codes = random.integers(20, size=rows)
        frame[f"c{index}"] = np.char.add("v", codes.astype(str))
        signal += np.sin(codes + index) / 3
    return frame.assign(y=(signal + random.logistic(size=rows) / 2 > 0).astype(int))


def write_records(frame: pd.DataFrame, path: Path) -> None:
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in frame.to_dict("records"):
            example = tf.train.Example()
            for name, value in row.items():
                if isinstance(value, str):
                    example.features.feature[name].bytes_list.value.append(value.encode())
                else:
                    example.features.feature[name].float_list.value.append(value)
            writer.write(example.SerializeToString())


def train_canned(frame: pd.DataFrame, folder: Path) -> None:
    fc, features = tf.feature_column, {name: frame[name].tolist() for name in frame if name != "y"}
    columns = [
        fc.embedding_column(fc.categorical_column_with_hash_bucket(name, 100), 8)
        if name.startswith("c")
        else fc.numeric_column(name)
        for name in features
    ]
    estimator = tf.estimator.DNNClassifier([128, 64], columns, str(folder), optimizer="Adam")
    estimator.train(lambda: tf.data.Dataset.from_tensor_slices((features, frame["y"])).batch(128))
    spec = fc.make_parse_example_spec(columns)
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    estimator.export_saved_model(str(folder / "export/final"), receiver)


def train_keras(frame: pd.DataFrame, folder: Path) -> None:
    layers, inputs = tf.keras.layers, {n: tf.keras.Input(1, name=n) for n in frame if n != "y"}
    hidden = layers.concatenate(list(inputs.values()))
    for units in (64, 32):
        hidden = layers.Dense(units, "relu")(hidden)
    model = tf.keras.Model(inputs, layers.Dense(1, "sigmoid", name="y")(hidden))
    model.compile(tf.keras.optimizers.Adam(0.01), "binary_crossentropy")
    model.fit({name: frame[name] for name in inputs}, frame["y"], 256, epochs=10, verbose=0)
    tf.saved_model.save(model, str(folder))


def command(*arguments: Any) -> tuple[float, float]:
    """Runs `estrata` as a process. Returns its wall and CPU seconds."""
    line = [sys.executable, "-m", "trainer.commands", *map(str, arguments)]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    wall = seconds(
        lambda: subprocess.run(line, check=True, capture_output=True, cwd=HERE.parent, timeout=900)
    )
    return wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def exact_values(model: Path, rows: pd.DataFrame, reference: pd.DataFrame) -> np.ndarray:
    """Applies Shapley's formula to every subset of the inputs and every reference row."""
    loaded, count = tf.saved_model.load(str(model)), rows.shape[1]
    subsets = np.arange(2**count)[:, None] >> np.arange(count) & 1
    values = np.zeros(rows.shape)
    for number, row in enumerate(rows.to_numpy()):
        worth = []
        for subset in subsets:
            mixed = np.where(subset, row, reference.to_numpy()).T[..., None]
            outputs = loaded.signatures["serving_default"](**dict(zip(rows, mixed, strict=True)))
            worth.append(outputs["y"].numpy().mean(dtype=float))
        for without, index in zip(*np.nonzero(1 - subsets), strict=True):
            weight = 1 / (count * math.comb(count - 1, subsets[without].sum()))
            values[number, index] += weight * (worth[without + 2**index] - worth[without])
    return values


def errors(folder: Path) -> None:
    training, model, lines = table(TRAINING_ROWS, 8, 0, seed=0), folder / "eight", []
    train_keras(training, model)
    rows = table(ROWS_TO_CHECK, 8, 0, seed=1).drop(columns="y")
    rows.to_parquet(data := folder / "eight.parquet")
    for count in (100, 1000, TRAINING_ROWS):
        reference = training[:count].drop(columns="y")
        reference.to_parquet(path := folder / "reference.parquet")
        command("explain", model, data, "--reference", path, "-o", folder / "eight.csv")
        exact = exact_values(model, rows, reference)
        error = pd.read_csv(folder / "eight.csv")[list(rows)].to_numpy() - exact
        worst, typical = np.abs(error).max(), np.sqrt(np.mean(error**2))
        shares = typical / exact.std(), worst / exact.std(), worst / np.ptp(exact)
        lines.append([f"{count:,}", *(f"{share:.2%}" for share in shares)])
    print_table(["Reference rows", "RMS error / SD", "Largest / SD", "Largest / range"], lines)


def times(folder: Path) -> None:
    training, rows = table(TRAINING_ROWS, 20, 10, seed=0), table(ROWS, 20, 10, seed=1)
    for name, frame in ("train", training), ("rows", rows):
        frame.to_csv(folder / f"{name}.csv", index=False)
        write_records(frame, folder / f"{name}.tfrecord")
    train_canned(training, folder / "canned")
    (folder / "job.yaml").write_text("data: {train: train.csv, label: y}\n")
    command("run", folder / "job.yaml", "--job-dir", folder / "run")
    cases = {
        "DNNClassifier, TFRecords": ("canned", "rows.tfrecord", "train.tfrecord"),
        "DNNClassifier, CSV": ("canned", "rows.csv", "train.csv"),
        "A job's ensemble, no reference": ("run", "rows.csv", None),
    }
    lines = []
    for name, (model, data, reference) in cases.items():
        given = [folder / model, folder / data]
        more = ["--reference", folder / reference] if reference else []
        rounds = [
            (
                *command("explain", *given, *more, "-o", folder / f"{model}-why.csv"),
                command("predict", *given, "-o", folder / f"{model}.csv")[1],
            )
            for _ in range(REPEATS)
        ]
        wall, cpu, plain = map(statistics.median, zip(*rounds, strict=True))
        lines.append([name, f"{wall:.1f}", f"{cpu:.1f}", f"{cpu / plain:.1f}"])
    print_table(["Model", "Seconds", "CPU seconds", "Times `predict`'s CPU"], lines)


def main(folder: Path) -> None:
    times(folder)
    errors(folder)
