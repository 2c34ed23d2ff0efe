"""A sample is refused once its data has changed, and only then."""

import json
import os
import shutil

import pytest
import tensorflow as tf

import estrata
from estrata import storage
from estrata.sampling import staleness
from estrata.sampling.draw import draw_sample
from estrata.sampling.survey import SampleOptions
from tests.estrata.lifecycle.evaluator import models

ROWS = "id\n" + "".join(f"{row}\n" for row in range(100, 130))


def described(root, pattern):
    """A manifest, as if a sample had been drawn from two files."""
    paths = [f"{root}/data/{name}.csv" for name in "ab"]
    for path in paths:
        storage.write_bytes(path, ROWS.encode())
    return json.loads(json.dumps(staleness.describe_data([f"{root}/{pattern}"], paths)))


@pytest.fixture(params=["local", pytest.param("bucket", marks=pytest.mark.slow)])
def root(request, tmp_path):
    if request.param == "local":
        return str(tmp_path / "old [1]")
    request.getfixturevalue("bucket")
    return "gs://bucket/stale"


@pytest.mark.parametrize("pattern", ["data", "data/*"])
def test_each_change_to_the_data_is_named(root, pattern):
    manifest = described(root, pattern)
    harmless = {"a.csv": ROWS, "_SUCCESS": "", "empty.csv": ""}
    for name, text in (harmless | ({"notes.md": "1"} if pattern == "data" else {})).items():
        storage.write_bytes(f"{root}/data/{name}", text.encode())
    assert staleness.changes("", manifest) == []
    storage.remove(f"{root}/data/a.csv")
    storage.write_bytes(f"{root}/data/b.csv", ROWS.replace("115", "999").encode())
    storage.write_bytes(f"{root}/data/c.csv", ROWS.encode())
    assert staleness.changes("", manifest) == [
        f"{root}/data/{change}"
        for change in ("c.csv was added", "a.csv was removed", "b.csv has changed")
    ]
    storage.remove(f"{root}/data")
    assert staleness.changes("", manifest) is None


def test_a_stale_sample_is_stopped_and_a_moved_one_is_not(tmp_path, caplog):
    def read(files):
        return models.batches(tf.data.experimental.CsvDataset(files, [tf.int64], header=True))

    def evaluate(name, folder="sample"):
        files = estrata.Sample(tmp_path / folder).filenames
        specs = tf.estimator.TrainSpec(models.whole, 1), tf.estimator.EvalSpec(lambda: read(files))
        return estrata.train_and_evaluate(models.estimator(tmp_path / name), *specs)[0]["loss"]

    (data := tmp_path / "eval.csv").write_text(ROWS)
    manifest = draw_sample([str(data)], str(tmp_path / "sample"), SampleOptions(10))
    shutil.copytree(tmp_path / "sample", tmp_path / "released")
    released = {key: manifest[key] for key in manifest.keys() - {"patterns", "versions"}}
    (tmp_path / "released/sample.json").write_text(json.dumps(released))
    loss = evaluate("model")
    estrata.Sample(tmp_path / "released").require_current()

    data.write_text(ROWS.replace("115", "999"))
    with pytest.raises(estrata.EstrataError, match=r"older than its data: .*eval\.csv has changed"):
        evaluate("model")  # Whose recorded result is now the old data's.
    spec = tf.estimator.EvalSpec(estrata.Sample(tmp_path / "released").input_fn(read))
    with pytest.raises(estrata.EstrataError, match=r"eval\.csv is newer than"):
        estrata.train_and_evaluate(
            models.estimator(tmp_path / "unused"), tf.estimator.TrainSpec(models.whole, 1), spec
        )
    assert not list(tmp_path.glob("unused/*.index"))

    os.remove(data)
    assert evaluate("moved", "released") == loss
    assert "cannot be reached from here" in caplog.text
