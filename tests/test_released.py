"""What each release stored, on TensorFlow 2.15, opened by today's commands on the newest."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from estrata.process.environment import variables
from serving import missing_marker
from tests.support import (
    ROOT,
    estrata,
    export_of,
    install,
    python_with_tensorflow,
    result_of,
    run,
    snapshot,
    trips,
    wait_for,
)

pytestmark = pytest.mark.slow

COMMITS = {"0.1.0": "ba6f8da", "0.2.0": "82d28e5"}
STEPS = 3000
SCRIPT = ROOT / "tests/scripts/stoppable.py"
LOAD_WITH_MLFLOW = """
import json, sys, mlflow, pandas
rows = pandas.read_json("new.jsonl", lines=True, dtype=False, convert_dates=False)
if sys.argv[2] == "text":
    rows["rider"] = rows["rider"].map(json.dumps)
if sys.argv[2] == "fields":
    rows = rows.join(pandas.json_normalize(rows.pop("rider").tolist()).add_prefix("rider."))
mlflow.pyfunc.load_model(sys.argv[1]).predict(rows).to_csv("mlflow.csv")
"""
ON_A_SAMPLE = """
import json, tempfile, estrata, tensorflow as tf
v1 = tf.compat.v1
def model_fn(features, labels, mode):
    step = v1.train.get_global_step().assign_add(1)
    metrics = {"share": v1.metrics.mean(labels)}
    return tf.estimator.EstimatorSpec(mode, None, tf.reduce_mean(features), step, metrics)
read = lambda files: tf.data.experimental.CsvDataset(files, [0.0, 0.0], header=True).batch(64)
metrics, _ = estrata.train_and_evaluate(
    tf.estimator.Estimator(model_fn, tempfile.mkdtemp(dir=".")),
    tf.estimator.TrainSpec(lambda: read(["rare.csv"]), max_steps=1),
    tf.estimator.EvalSpec(estrata.Sample("sample").input_fn(read)),
)
print(json.dumps({name: float(value) for name, value in metrics.items()}))
"""


@pytest.fixture(scope="module", autouse=True)
def same_rounding():
    """Only today's jobs choose oneDNN, whose last digits thousands of steps would magnify."""
    with variables({"TF_ENABLE_ONEDNN_OPTS": "0"}):
        yield


class Release:
    """Runs a release in a folder that holds the data."""

    def __init__(self, version, folder, installed):
        self.version, self.folder = version, folder
        path = os.pathsep.join([str(installed), str(ROOT / "tests/site")])
        self.options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": path}}
        self.command = [installed / "bin/estrata"]

    def python(self, *arguments, **options):
        return run(python_with_tensorflow("2.15"), *arguments, **self.options, **options)

    def estrata(self, *arguments):
        return run(*self.command, *arguments, **self.options)

    def today(self, *arguments):
        return estrata(*arguments, cwd=self.folder)

    def predictions(self, estrata, model, data="new.jsonl"):
        output = self.folder / "predictions.csv"
        estrata("predict", model, data, "-o", output)
        table = pd.read_csv(output)
        output.unlink()
        return table


def write_rows(path, rows, seed):
    """Every kind of column, a nested one, and -999 for a missing number."""
    random = np.random.default_rng(seed)
    frame = trips(rows, seed).drop(columns=["minutes", "tipped", "size"])
    frame["start"] = frame["start"].dt.strftime("%Y-%m-%d %H:%M:%S")
    frame["shared"] = frame["shared"].astype("boolean")
    frame["wind"] = np.where(random.random(rows) < 0.1, -999, random.integers(0, 30, rows))
    frame["route"] = random.normal(size=(rows, 3)).round(2).tolist()
    frame["rider"] = [
        {"tier": "abc"[i], "age": 20 + 10 * i} for i in random.choice(3, rows).tolist()
    ]
    frame["fare"] += [rider["age"] / 5 for rider in frame["rider"]]
    frame["city"] = random.choice(["Oslo", "Rome"], rows)
    frame.to_json(path, orient="records", lines=True)


def weights(model_dir):
    reader = tf.train.load_checkpoint(str(model_dir))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def assert_same_weights(model_dir, expected_dir):
    found, expected = weights(model_dir), weights(expected_dir)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-5, err_msg=name)


def assert_same_predictions(found, expected):
    assert expected["prediction"].nunique() > 50
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5, atol=1e-5)


def only(version):
    return pytest.mark.parametrize("release", [version], indirect=True)


@pytest.fixture(scope="module", params=COMMITS)
def release(request, tmp_path_factory):
    commit = COMMITS[request.param]
    if run("git", "cat-file", "-e", f"{commit}^{{commit}}", cwd=ROOT, check=False).returncode:
        pytest.skip(f"this clone lacks commit {commit}")
    base = tmp_path_factory.mktemp("released")
    run("git", "archive", "--prefix=source/", "-o", base / "source.tar.gz", commit, cwd=ROOT)
    install(base / "source.tar.gz", base / "installed", python_with_tensorflow("2.15"))
    folder = base / "work"
    folder.mkdir()
    write_rows(folder / "train.jsonl", 2000, seed=0)
    write_rows(folder / "new.jsonl", 100, seed=1)
    return Release(request.param, folder, base / "installed")


@pytest.fixture(scope="module")
def jobs(release):
    """Makes job.yaml, the job `stopped`, and its resumed copy `finished`. Gives its predictions."""
    folder = release.folder
    release.estrata("init", "train.jsonl", "--label", "fare", "--key", "id", "--missing=-999")
    arguments = ["run", "job.yaml", "--set", f"train.max_steps={STEPS}", "--job-dir"]
    with subprocess.Popen([*release.command, *arguments, "stopped"], **release.options) as process:
        try:
            wait_for((folder / "stopped/.estrata/progress.json").exists, "training to begin")
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 143
        finally:
            process.kill()
    assert 0 < weights(folder / "stopped")["global_step"] < STEPS
    shutil.copytree(folder / "stopped", folder / "finished")
    release.estrata(*arguments, "finished", "--set", "tracking.mlflow=sqlite:///mlflow.db")
    return release.predictions(release.estrata, "finished")


def resume(release, job_dir):
    release.today("run", "job.yaml", "--set", f"train.max_steps={STEPS}", "--job-dir", job_dir)


def test_a_finished_job_predicts_and_evaluates(release, jobs):
    job_dir = release.folder / "finished"
    schema = json.loads((export_of(job_dir) / "assets.extra/estrata.json").read_text())["schema"]
    kinds = {column["kind"] for column in schema["features"]}
    assert kinds == {"number", "category", "boolean", "timestamp", "array"}
    assert_same_predictions(release.predictions(release.today, "finished"), jobs)

    shown = release.estrata("evaluate", "--job-dir", "finished").stdout.splitlines()
    (rmse,) = [line.split()[:2] for line in shown if line.split()[:1] == ["rmse"]]
    shown = release.today("evaluate", "--job-dir", "finished").stdout.splitlines()
    assert rmse in [line.split()[:2] for line in shown]

    release.today("evaluate", "--job-dir", "finished", "--full")
    full = json.loads((job_dir / "result-full.json").read_text())
    for name in ("rmse", "mae"):  # The sample holds every row of so small a table.
        recorded = result_of(job_dir)["metrics"][name]["value"]
        assert full["metrics"][name]["value"] == pytest.approx(recorded, rel=1e-4)


def test_an_mlflow_model_loads(release, jobs):
    (description,) = release.folder.glob("mlruns/**/MLmodel")
    arguments = ["-c", LOAD_WITH_MLFLOW, description.parent]
    # The model's stored signature says how it takes a nested column.
    forms = {"0.1.0": ["text", "objects"], "0.2.0": ["fields"]}[release.version]
    release.python(*arguments, forms[0])
    expected = pd.read_csv(release.folder / "mlflow.csv")
    for nested_as in forms:
        run(sys.executable, *arguments, nested_as, cwd=release.folder)
        assert_same_predictions(pd.read_csv(release.folder / "mlflow.csv"), expected)


def test_a_stopped_job_resumes_is_compared_and_replaces_a_pushed_model(release, jobs):
    folder = release.folder
    saved = tf.train.latest_checkpoint(str(folder / "stopped"))
    resume(release, "stopped")
    logs = "".join(log.read_text() for log in folder.glob("stopped/logs/chief*"))
    assert f"Restoring parameters from {saved}\n" in logs
    assert_same_weights(folder / "stopped", folder / "finished")

    release.estrata("push", "--job-dir", "finished", "--to", "served")
    live = snapshot(folder / "served/1")
    shown = release.today("evaluate", "--job-dir", "stopped", "--against", "served/1").stdout
    (change,) = [line.split()[1] for line in shown.splitlines() if line.split()[:1] == ["rmse"]]
    assert float(change) == pytest.approx(0, abs=1e-4)

    assert "Compared with" in release.today("push", "--job-dir", "stopped", "--to", "served").stdout
    assert "Restored version 1 as version 3" in release.today("rollback", "served").stdout
    assert snapshot(folder / "served/1") == live
    assert_same_predictions(release.predictions(release.today, "served/3"), jobs)


def served(export, wind, zone):
    """One row's prediction, straight from the graph, as a server gives it."""
    row = {
        "distance (km)": 3.0,
        "zone/área": zone,
        "shared": "true",
        "start": "2024-02-01 10:00:00",
        "wind": wind,
        "route": [0.0, 0.0, 0.0],
        "rider": '{"tier": "a", "age": 20}',
        "city": "Oslo",
    }
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(export))
        signature = graph.signature_def["serving_default"]
        feed = {info.name: [row[name]] for name, info in signature.inputs.items()}
        return session.run(signature.outputs["prediction"].name, feed).item()


@only("0.1.0")
def test_an_export_takes_the_marker_of_a_missing_number_once_deployed(release, jobs, tmp_path):
    old = export_of(release.folder / "finished")
    graph = shutil.copytree(old, tmp_path / "deployed") / "saved_model.pb"
    graph.write_bytes(missing_marker.with_marker(graph.read_bytes()))
    expected = served(old, np.nan, "south")
    assert served(graph.parent, -1e38, "south") == expected != served(old, -1e38, "south")


@only("0.1.0")
def test_a_deleted_export_is_made_anew_without_training(release, jobs):
    job_dir = shutil.copytree(release.folder / "finished", release.folder / "exported")
    checkpoints = {path: path.stat().st_mtime_ns for path in job_dir.glob("model.ckpt-*")}
    shutil.rmtree(export_of(job_dir))
    resume(release, "exported")
    assert checkpoints == {path: path.stat().st_mtime_ns for path in job_dir.glob("model.ckpt-*")}

    new, old = export_of(job_dir), export_of(release.folder / "finished")
    expected = served(old, np.nan, "south")
    assert served(old, -999, "SOUTH") != pytest.approx(expected, abs=1e-4)
    assert served(new, -999, "SOUTH") == pytest.approx(expected, abs=1e-4)
    assert_same_predictions(release.predictions(release.today, "exported"), jobs)


def test_a_search_predicts_and_does_only_its_unfinished_partition(release):
    folder = release.folder
    data = {"train": "train.jsonl", "label": "fare", "key": "id", "missing": ["-999"]}
    data["ignore"] = ["route"]  # 0.1.0 searched over no arrays.
    search = {"partition": ["city"], "trials": 1}
    (folder / "search.yaml").write_text(json.dumps({"data": data, "search": search}))
    arguments = ["search", "search.yaml", "--job-dir", "search"]
    release.estrata(*arguments)
    expected = release.predictions(release.estrata, "search")
    assert_same_predictions(release.predictions(release.today, "search"), expected)

    before = pd.read_csv(folder / "search/results.csv").set_index("city")
    oslo, rome = sorted(folder.glob("search/partitions/*"))
    (rome / "result.json").unlink()
    (rome / "model/saved_model.pb").unlink()
    kept = snapshot(oslo)
    assert "2 partitions, 1 to search" in release.today(*arguments).stdout
    assert snapshot(oslo) == kept
    after = pd.read_csv(folder / "search/results.csv").set_index("city")
    assert list(after["status"]) == ["done", "done"]
    assert after["test_rmse"]["Oslo"] == before["test_rmse"]["Oslo"]
    assert after["test_rmse"]["Rome"] < 1.25 * before["test_rmse"]["Rome"]
    found = release.predictions(release.today, "search")
    in_oslo = pd.read_json(folder / "new.jsonl", lines=True)["city"] == "Oslo"
    np.testing.assert_allclose(found["prediction"][in_oslo], expected["prediction"][in_oslo], 1e-5)
    assert found["prediction"].notna().all()


def test_the_model_dir_of_a_users_estimator_resumes_or_stays_finished(release):
    stopped, finished = release.folder / "own-stopped", release.folder / "own-finished"
    assert release.python(SCRIPT, stopped, 30, check=False).returncode == 143
    assert 0 < weights(stopped)["global_step"] < 80
    shutil.copytree(stopped, finished)
    expected = json.loads(release.python(SCRIPT, finished).stdout)

    # The release did not record what it evaluated, so the evaluation is done once more.
    before = snapshot(finished / "export")
    assert json.loads(run(sys.executable, SCRIPT, finished).stdout) == expected
    assert snapshot(finished / "export") == before

    resumed = json.loads(run(sys.executable, SCRIPT, stopped).stdout)
    assert resumed["metrics"] == pytest.approx(expected["metrics"], rel=1e-6)
    assert_same_weights(stopped, finished)
    assert [str(path) for path in stopped.glob("export/final/*")] == [resumed["export"]]


@only("0.2.0")
def test_a_finished_job_is_continued_by_a_warm_start(release, jobs):
    folder = release.folder
    write_rows(folder / "later.jsonl", 500, seed=2)
    settings = ["model.warm_start=finished", "data.train=later.jsonl", "train.max_steps=20"]
    release.today("run", "job.yaml", "--job-dir", "warm", *(f"--set={each}" for each in settings))
    found = release.predictions(release.today, "warm")["prediction"]
    # Twenty steps from random weights would have learnt little.
    assert (found - jobs["prediction"]).std() < 0.2 * jobs["prediction"].std()


@only("0.2.0")
def test_a_sample_gives_the_releases_weighted_metrics(release):
    random = np.random.default_rng(0)
    x = random.normal(size=6000)
    rows = pd.DataFrame({"x": x, "y": (x + random.normal(size=6000) > 2.5).astype(int)})
    rows.to_csv(release.folder / "rare.csv", index=False)
    release.estrata("sample", "rare.csv", "-o", "sample", "--label", "y", "--size", 600)
    arguments = ["-c", ON_A_SAMPLE]
    expected = json.loads(release.python(*arguments).stdout)
    found = json.loads(run(sys.executable, *arguments, cwd=release.folder).stdout)
    assert found == pytest.approx(expected, rel=1e-5)
    assert found["share/low"] <= rows["y"].mean() <= found["share/high"] < 0.1
