"""CPU time and memory of `estrata evaluate` on a canned classifier, beside TFMA and `predict`."""

import json
import os
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import estrata  # noqa: F401  (It restores tf.estimator.)
from benchmarks.common import HERE, REPEATS, print_table
from benchmarks.environments import peer_python
from tests.support import ESTRATA

FILE_ROWS, FILES, ROWS_PER_USER = 100_000, 50, 5
_NO_USER = b"#" * 8


class Usage(NamedTuple):
    cpu: float
    megabytes: float
    output: str


def _example(**features: object) -> bytes:
    example = tf.train.Example()
    for name, value in features.items():
        kind = {float: "float_list", int: "int64_list", bytes: "bytes_list"}[type(value)]
        getattr(example.features.feature[name], kind).value.append(value)
    return example.SerializeToString()


def payments(seed: int) -> list[bytes]:
    random = np.random.default_rng(seed)
    amounts = random.lognormal(3, 1, FILE_ROWS)
    hours, shops, months = (random.integers(0, size, FILE_ROWS) for size in (24, 400, 12))
    logits = -6 + np.log1p(amounts) + 2 * (hours < 5) + 2 * (shops < 40)
    frauds = (random.random(FILE_ROWS) < 1 / (1 + np.exp(-logits))).astype(int)
    columns = [each.tolist() for each in (np.log(amounts), hours, shops, months, frauds)]
    return [
        _example(amount=amount, hour=hour, shop=b"shop-%d" % shop, month=month, fraud=fraud)
        for amount, hour, shop, month, fraud in zip(*columns, strict=True)
    ]


def write_files(folder: Path, records: Sequence[bytes], files: int) -> Path:
    """Repeats the records in each file. Each user's rows are spread over all the files."""
    folder.mkdir()
    users = np.random.default_rng(0).integers(
        0, files * FILE_ROWS // ROWS_PER_USER, (files, FILE_ROWS)
    )
    template = _example(user=_NO_USER)  # Two serialized Examples, joined, are one.
    for number, own in enumerate(users.tolist()):
        with tf.io.TFRecordWriter(str(folder / f"{number:02d}.tfrecord")) as writer:
            for record, user in zip(records, own, strict=True):
                writer.write(record + template.replace(_NO_USER, b"%08d" % user))
    return folder


def train(folder: Path) -> str:
    columns = tf.feature_column
    inputs = [
        columns.numeric_column("amount"),
        columns.indicator_column(columns.categorical_column_with_identity("hour", 24)),
        columns.embedding_column(columns.categorical_column_with_hash_bucket("shop", 1000), 8),
    ]
    spec, records = columns.make_parse_example_spec(inputs), payments(0)

    def parse(batch: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        features = tf.io.parse_example(batch, spec | {"fraud": tf.io.FixedLenFeature([], tf.int64)})
        return features, features.pop("fraud")

    estimator = tf.estimator.DNNClassifier([64, 32], inputs, str(folder), optimizer="Adam")
    estimator.train(lambda: tf.data.Dataset.from_tensor_slices(records).batch(128).map(parse))
    serving = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    return os.fsdecode(estimator.export_saved_model(str(folder / "export"), serving))


def usage(*command: object) -> Usage:
    """Runs a command under GNU time. A child of this process would start with its memory."""
    words = ["timeout", "3600", "/usr/bin/time", "-f", "%U %S %M", *map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, cwd=HERE.parent)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-4000:]}")
    user, system, kilobytes = map(float, done.stderr.splitlines()[-1].split())
    return Usage(user + system, kilobytes / 1000, done.stdout)


def evaluate(model: str, data: Path, *options: str) -> Usage:
    flags = ["--data", data, "--label", "fraud", "--slice", "month", *options]
    return usage(*ESTRATA, "evaluate", model, *flags)


def beside_tfma(model: str, data: Path) -> list[str]:
    peer = [peer_python("tfma"), HERE / "peers/tfma_evaluate.py", model, f"{data}/*"]
    turns = []
    for turn in range(REPEATS):
        result = data.parent / f"{turn}.json"
        ours, theirs = evaluate(model, data, "-o", str(result)), usage(*peer, f"{result}.tfma")
        figures, loss = json.loads(theirs.output.splitlines()[-1]), json.loads(result.read_text())
        assert figures["slices"] == len(loss["slices"]["month"]) == 12
        assert abs(figures["log_loss"] - loss["metrics"]["log_loss"]["value"]) < 1e-4
        turns.append((ours.cpu, theirs.cpu))
    return _row("100,000 rows, beside TFMA, CPU s", turns)


def _row(title: str, turns: Sequence[tuple[float, float]]) -> list[str]:
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    return [title, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.3f}"]


def main(folder: Path) -> None:
    model, records = train(folder / "model"), payments(1)
    one, tenth, whole = (write_files(folder / str(n), records, n) for n in (1, FILES // 10, FILES))
    rows = [beside_tfma(model, one)]
    predict = [*ESTRATA, "predict", model, whole, "-o", folder / "predictions.parquet"]
    for title, options in (("", ()), (" by user", ("--group", "user"))):
        turns = [
            (evaluate(model, whole, *options), usage(*predict), evaluate(model, tenth, *options))
            for _ in range(REPEATS)
        ]
        cpu = [(ours.cpu, theirs.cpu) for ours, theirs, _ in turns]
        memory = [(ours.megabytes, fewer.megabytes) for ours, _, fewer in turns]
        rows.append(_row(f"5 million rows{title}, beside `predict`, CPU s", cpu))
        rows.append(_row(f"5 million rows{title}, beside 500,000, MB", memory))
    print_table(["", "`evaluate`", "Peer", "Ratio"], rows)
