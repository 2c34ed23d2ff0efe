"""Damaged shards and warm starts: the run works, or its error names the path and the remedy."""

import numpy as np
import pytest
import tensorflow as tf

from estrata import train_and_evaluate
from estrata.errors import ModelError
from tests.estrata.lifecycle.test_lifecycle import counter, receiver, rows


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 0xFF]) + data[middle + 1 :]


def cut(data):
    return data[: len(data) // 2 + 30]


@pytest.mark.parametrize(
    ("use", "damage", "compression"),
    [("train", flipped, ""), ("train", cut, "GZIP"), ("eval", cut, ""), ("eval", flipped, "ZLIB")],
)
def test_a_damaged_shard_is_named(tmp_path, use, damage, compression):
    for index in range(4):
        with tf.io.TFRecordWriter(str(tmp_path / f"part-{index}"), compression) as writer:
            for record in np.random.default_rng(index).random((20, 30)):
                writer.write(record.tobytes())
    (tmp_path / "part-2").write_bytes(damage((tmp_path / "part-2").read_bytes()))

    def shards():
        names = tf.data.Dataset.list_files(f"{tmp_path}/part-*")
        records = names.interleave(lambda name: tf.data.TFRecordDataset(name, compression))
        return records.map(lambda _: 1.0).batch(10)

    train, evaluate = (shards, rows) if use == "train" else (rows, shards)
    specs = tf.estimator.TrainSpec(train), tf.estimator.EvalSpec(evaluate)
    with pytest.raises(tf.errors.DataLossError, match="part-2 is corrupt or cut short"):
        train_and_evaluate(counter(tmp_path / "model"), *specs)


def test_warm_start_settings_take_an_export_and_explain_a_path_with_no_checkpoint(tmp_path):
    def total(folder, source):
        settings = tf.estimator.WarmStartSettings(str(source), ["total"])
        estimator = tf.estimator.Estimator(first.model_fn, str(folder), warm_start_from=settings)
        specs = tf.estimator.TrainSpec(rows), tf.estimator.EvalSpec(rows)
        return train_and_evaluate(estimator, *specs)[0]["loss"]

    first = counter(tmp_path / "first")
    exporter = tf.estimator.FinalExporter("final", receiver)
    _, (export,) = train_and_evaluate(
        first, tf.estimator.TrainSpec(rows), tf.estimator.EvalSpec(rows, exporters=exporter)
    )
    assert total(tmp_path / "second", export.decode()) == 2222
    with pytest.raises(ModelError, match=f"no checkpoint to warm-start from .* {export.decode()}"):
        total(tmp_path / "third", tmp_path / "first/export/final")
    with pytest.raises(ModelError, match=r"no checkpoint to warm-start from at .*missing"):
        total(tmp_path / "third", tmp_path / "missing")
