"""`push --export` judges real Estimators: by their recorded metrics, or on labelled rows."""

import os
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

import estrata as library
from estrata.errors import DataError, JobError, ServingError
from estrata.lifecycle import recorded_metrics
from tests.serving.test_any_model import estrata
from tests.serving.test_serving import adder
from tests.support import run

pytestmark = pytest.mark.usefixtures("in_process")
NAMES = ("x", "in_oslo")


def trips(count, seed):
    rng = np.random.default_rng(seed)
    x, city = rng.normal(size=count), rng.choice(["Oslo", *"abcdefghijklmnopqrs"], count)
    late = (rng.random(count) < 1 / (1 + np.exp(-1.5 * x))).astype(int)
    return pd.DataFrame({"x": x, "in_oslo": x * (city == "Oslo"), "city": city, "late": late})


def trained(folder, rows):
    def batches(frame):
        features = {name: frame[name].to_numpy(np.float32) for name in NAMES}
        return lambda: tf.data.Dataset.from_tensors((features, frame["late"].to_numpy()))

    columns = list(map(tf.feature_column.numeric_column, NAMES))
    spec = tf.feature_column.make_parse_example_spec(columns)
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    optimizer = tf.compat.v1.train.AdamOptimizer(0.2)
    _, (export,) = library.train_and_evaluate(
        tf.compat.v1.estimator.LinearClassifier(columns, str(folder), optimizer=optimizer),
        tf.estimator.TrainSpec(lambda: batches(rows)().repeat(), 60),
        tf.estimator.EvalSpec(
            batches(trips(4000, 0)), exporters=tf.estimator.FinalExporter("final", receiver)
        ),
    )
    return os.fsdecode(export)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("models"), trips(4000, 2)
    trips(4000, 0).to_csv(folder / "eval.csv", index=False)
    data = {"good": trips(4000, 1), "equal": rows, "useless": rows.assign(x=0, in_oslo=0)}
    data["broken"] = rows.assign(late=rows["late"] ^ (rows["city"] == "Oslo"))
    found = {name: trained(folder / name, each) for name, each in data.items()}
    return found | {"rows": ["--data", folder / "eval.csv", "--label", "late", "--slice", "city"]}


@pytest.fixture
def push(tmp_path, capsys):
    def push(model, *options):
        estrata("push", "--export", model, "--to", tmp_path / "base", *options)
        return capsys.readouterr().out

    return push


def test_recorded_metrics_keep_out_a_useless_model(models, push, tmp_path):
    rows, recorded = trips(4000, 0), recorded_metrics.read(models["good"])[""]
    assert recorded["auc"] == pytest.approx(roc_auc_score(rows["late"], rows["x"]), abs=0.002)
    with pytest.raises(ServingError, match=r"auc is 0\.8\d+, but must be >= 0\.9"):
        push(models["good"], "--require", "auc>=0.9")
    assert "not compared: no version is live" in push(models["good"], "--require", "auc>=0.7")
    moved = shutil.copytree(models["useless"], tmp_path / "moved")
    with pytest.raises(ServingError, match=r"average_loss is 0\.69(.|\n)*auc is 0\.5.* 0\.8"):
        push(moved)
    assert os.listdir(tmp_path / "base") == ["1"]
    assert "Compared the recorded metrics" in push(models["equal"])
    assert "not checked, because of --force" in push(moved, "--force", "--require", "auc>=0.7")


def test_an_export_with_no_record_takes_its_model_dirs_log_or_says_so(models, push, tmp_path):
    model_dir = shutil.copytree(models["good"].partition("/export/")[0], tmp_path / "run")
    (record,) = model_dir.glob(f"export/*/*/{recorded_metrics.FILE}")
    record.unlink()
    push(model_dir)
    carried = recorded_metrics.read(str(tmp_path / "base/1"))[""]
    assert carried["auc"] == recorded_metrics.read(models["good"])[""]["auc"]
    assert "is this model already" in push(model_dir)
    bare = shutil.copytree(models["equal"], tmp_path / "bare")
    (bare / recorded_metrics.FILE).write_text("[1]")
    with pytest.raises(ServingError, match="--require needs --data"):
        push(bare, "--require", "auc>=0.7")
    assert "not compared: the model has no recorded metrics" in push(bare)


def test_on_rows_a_useless_or_broken_model_is_refused_and_an_equal_one_is_not(models, push):
    rows = models["rows"]
    with pytest.raises(ServingError, match=r"late/auc is 0\.8\d+, but must be >= 0\.9"):
        push(models["good"], *rows, "--require", "late/auc>=0.9")
    push(models["good"])
    with pytest.raises(ServingError, match=r"worse than .*/1:\n  late/auc is 0\.5.*against 0\.8"):
        push(models["useless"], *rows)
    with pytest.raises(ServingError, match=r"late/log_loss is .* where city = Oslo \(\d+ rows\)"):
        push(models["broken"], *rows)
    shown = push(models["equal"], *rows, "--require", "log_loss<=0.6")
    assert "decisions on late flip" in shown and "It meets log_loss<=0.6" in shown
    assert shown.endswith("/2\n")


def test_a_live_model_that_cannot_be_evaluated_is_told_from_bad_rows(models, push, tmp_path):
    push(adder(tmp_path, 1))
    given = [models["good"], "--allow-signature-change", *models["rows"]]
    with pytest.raises(ServingError, match=r"cannot be compared with .*/1: .* Add --force"):
        push(*given)
    with pytest.raises(DataError, match="absent"):
        push(*given, "--weight", "absent")
    assert os.listdir(tmp_path / "base") == ["1"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["--label", "late"], "--label applies to --data only"),
        (["--require", "auc"], "a metric and a bound"),
        (["--data", "absent.csv", "--label", "late", "--require", "acu>0.5"], "no metric 'acu'"),
    ],
)
def test_a_mistake_is_named_before_any_scoring(models, push, given, cause):
    with pytest.raises(JobError, match=cause):
        push(models["good"], *given)


SCRIPT = """
import sys, tensorflow as tf
columns = [tf.feature_column.numeric_column("x")]
rows = lambda: tf.data.Dataset.from_tensors(({"x": [1.0, 2.0]}, [1.0, 3.0]))
estimator = tf.compat.v1.estimator.LinearRegressor(columns, sys.argv[1] + "/run")
estimator.train(rows, steps=1).evaluate(rows, name="test")
loss = estimator.train(rows, steps=1).evaluate(rows, name="test")["average_loss"]
spec = tf.feature_column.make_parse_example_spec(columns)
receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
print(float(loss), estimator.export_saved_model(sys.argv[1] + "/out", receiver).decode())
"""


@pytest.mark.slow
def test_a_scripts_own_export_carries_its_checkpoints_evaluation(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = run(sys.executable, "-m", "estrata", tmp_path / "train.py", tmp_path)
    loss, export = done.stdout.split()[-2:]
    assert recorded_metrics.read(export)["test"]["average_loss"] == pytest.approx(float(loss))
