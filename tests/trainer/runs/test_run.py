"""`estrata run`, `init` and `predict`, as a user runs them."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

from tests.support import (
    ESTRATA,
    estrata,
    export_of,
    processes_using,
    result_of,
    run,
    snapshot,
    trips,
    wait_for,
    write_job,
)
from tests.trainer.model.test_model import logged
from trainer.job import load_job


def scikit_learn_metrics(name, truth, predicted):
    if name in ("regression", "outputs"):
        y = truth[["fare", "minutes"] if name == "outputs" else ["fare"]]
        p = predicted[
            ["prediction_fare", "prediction_minutes"] if name == "outputs" else ["prediction"]
        ]
        return {
            "rmse": sk.root_mean_squared_error(y, p),
            "mae": sk.mean_absolute_error(y, p),
            "r2": sk.r2_score(y, p),
            "calibration": np.mean(p.sum().to_numpy() / y.sum().to_numpy()),
        }
    y = truth["tipped" if name == "binary" else "size"]
    chances = predicted[[f"probability_{value}" for value in sorted(set(y))]].to_numpy(np.float32)
    found = {
        "accuracy": sk.accuracy_score(y, predicted["prediction"]),
        "log_loss": sk.log_loss(y, chances),
    }
    if name == "classes":
        return found | {"macro_f1": sk.f1_score(y, predicted["prediction"], average="macro")}
    y, given, chance = y == "Yes!", predicted["prediction"] == "Yes!", chances[:, 0]  # The rarer.
    return found | {
        "pr_auc": sk.average_precision_score(y, chance),
        "auc": sk.roc_auc_score(y, chance),
        "f1": sk.f1_score(y, given),
        "precision": sk.precision_score(y, given),
        "recall": sk.recall_score(y, given),
        "false_positive_rate": given[~y].mean(),
        "selection_rate": given.mean(),
        "calibration": chance.mean() / y.mean(),
    }


@pytest.mark.parametrize("name", ["regression", "outputs", "binary", "classes"])
def test_reported_metrics_equal_scikit_learns_on_the_predictions(finished, tmp_path, name):
    folder = finished(name)
    estrata("predict", export_of(folder / "run"), folder / "eval.csv", "-o", tmp_path / "out.csv")
    truth, predicted = (
        pd.read_csv(path, dtype={"id": str}) for path in (folder / "eval.csv", tmp_path / "out.csv")
    )
    assert list(predicted["id"]) == list(truth["id"])
    expected = scikit_learn_metrics(name, truth, predicted)
    result = result_of(folder / "run")
    assert {metric: found["value"] for metric, found in result["metrics"].items()} == pytest.approx(
        expected, abs=1e-5
    )
    for metric, value in expected.items():  # What the evaluator showed TensorBoard.
        shown = logged(folder / "run/eval", metric)[result["global_step"]]
        assert shown == pytest.approx(value, abs=1e-3 if "auc" in metric else 1e-5)
    assert expected.get("r2", expected.get("accuracy")) > 0.83


@pytest.mark.every_tensorflow
def test_a_run_has_one_export_a_log_per_role_and_quiet_output(finished):
    folder = finished("regression")
    files = snapshot(folder / "run")
    assert [path.parent for path in files if path.name == "saved_model.pb"] == [
        export_of(folder / "run")
    ]
    assert {path.name for path in files if path.suffix == ".log"} == {"chief.log", "evaluator.log"}
    assert "Starting evaluation" in (folder / "run/logs/evaluator.log").read_text()
    assert "Starting evaluation" not in (folder / "run/logs/chief.log").read_text()
    outputs = [path for path in files if path.suffix != ".log" and path.name != "written.json"]
    assert max(outputs, key=files.get).name == "result.json"
    output = (folder / "output.txt").read_text()
    for expected in ("baseline (mean)", "rows/s", "estrata predict"):
        assert expected in output
    for noise in ("tensorflow", "WARNING", "\x1b"):
        assert noise not in output


def test_a_complete_run_is_left_alone_and_a_lost_export_is_made_again(finished, tmp_path):
    folder = shutil.copytree(finished("regression"), tmp_path / "moved")
    before, result = snapshot(folder), result_of(folder / "run")
    assert (
        "already complete"
        in estrata("run", folder / "job.yaml", "--job-dir", folder / "run").stdout
    )
    assert snapshot(folder) == before
    shutil.rmtree(export_of(folder / "run"))
    estrata("run", folder / "job.yaml", "--job-dir", folder / "run")
    assert result_of(folder / "run") == result
    assert (export_of(folder / "run") / "saved_model.pb").exists()


ONLY_TENSORFLOW = """
import json, sys
for name in ("estrata", "trainer", "serving", "apache_beam"):
    sys.modules[name] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
out = model.signatures["serving_default"](**{
    "distance (km)": tf.constant([1.0, 12.0, float("nan")], tf.float64),
    "zone/área": tf.constant(["north", "never seen", ""]),
    "shared": tf.constant(["true", "False", ""]),
    "start": tf.constant(["2024-02-01T09:00:00", "2024-02-01 20:00", ""])})
classes = [name.decode() for name in out["prediction"].numpy()]
print(json.dumps([classes, out["probabilities"].numpy().tolist()]))
"""


@pytest.mark.fresh_python
def test_the_export_needs_only_tensorflow_and_no_job_folder(finished, tmp_path):
    folder = shutil.copytree(finished("classes") / "run", tmp_path / "run")
    shutil.move(export_of(folder), tmp_path / "model")
    shutil.rmtree(folder)
    assert str(finished("classes")).encode() not in (tmp_path / "model/saved_model.pb").read_bytes()
    classes, probabilities = json.loads(
        run(sys.executable, "-c", ONLY_TENSORFLOW, tmp_path / "model").stdout
    )
    assert classes[:2] == ["S", "L"]
    assert np.sum(probabilities, 1) == pytest.approx(1, abs=1e-5)


def test_ctrl_c_leaves_no_process_and_the_same_command_resumes(tmp_path):
    job = write_job(tmp_path, trips(2000), train={"max_steps": 12_000, "checkpoint_steps": 100_000})
    terminal, screen = pty.openpty()
    command = [*ESTRATA, "run", job, "--job-dir", tmp_path / "run"]
    with subprocess.Popen(
        command,
        stdout=screen,
        stderr=screen,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            shown = b""
            while b"rows/s" not in shown:
                shown += os.read(terminal, 4096)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert "━".encode() in shown
    wait_for(lambda: not processes_using(tmp_path), "the roles to end", 5)
    (saved,) = (tmp_path / "run").glob("*.index")
    assert not (tmp_path / "run/result.json").exists()
    run(*command)
    assert (
        f"Restoring parameters from {saved.with_suffix('')}"
        in (tmp_path / "run/logs/chief.log").read_text()
    )
    assert result_of(tmp_path / "run")["global_step"] == 12_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "has no rows"),
        ("x,y\n", "has no rows"),
        ("x,why\n1,2\n", "has no column 'y'"),
        ("x,y\n" + "1,a\n" * 20, "only one class, 'a'"),
        ("x,y\n" + "1,\n" * 20, "missing in all 20 rows"),
        ("x,y\n" + "1,2.5\n2,3\n" * 20 + "3\n", "line 42: the row has 1 cells"),
        ("y\n1\n2\n", "no column left to learn from"),
    ],
)
def test_bad_input_gets_one_message_and_no_traceback(tmp_path, text, message):
    job = write_job(tmp_path, label="y")
    if text is not None:
        (tmp_path / "train.csv").write_text(text)
    done = estrata("run", job, "--job-dir", tmp_path / "run", check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert message in done.stderr
    assert not processes_using(tmp_path)


def test_an_unwritable_folder_is_named(tmp_path):
    done = estrata(
        "run", write_job(tmp_path, trips(50)), "--job-dir", tmp_path / "train.csv/run", check=False
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "Cannot write to the job folder" in done.stderr


def test_a_diverging_loss_stops_the_run_and_says_what_to_change(tmp_path):
    done = estrata(
        "run",
        write_job(tmp_path, trips(500)),
        "--job-dir",
        tmp_path / "run",
        "--set",
        "train.learning_rate=1000",
        check=False,
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "Training diverged" in done.stderr
    assert not (tmp_path / "run/export").exists()


def test_help_imports_neither_tensorflow_nor_beam():
    done = run(sys.executable, "-X", "importtime", "-m", "trainer.commands", "--help")
    assert "predict" in done.stdout
    assert "tensorflow" not in done.stderr
    assert "apache_beam" not in done.stderr
    assert "numpy" not in done.stderr


def test_init_shows_kinds_and_points_out_ids_and_leaks(tmp_path):
    frame = trips(800).drop(columns=["minutes", "tipped", "size"])
    frame["tip"] = np.random.default_rng(1).gamma(1, 8, len(frame)).round(2)
    frame["total"] = frame["fare"] + frame["tip"]
    frame["no"] = np.arange(len(frame)) % 7
    frame.to_csv(tmp_path / "rows.csv", index=False)
    shown = estrata(
        "init",
        "rows.csv",
        "--label",
        "fare",
        "--kind",
        "no=category",
        "-o",
        "jobs/a.yaml",
        cwd=tmp_path,
    ).stdout
    job = load_job(str(tmp_path / "jobs/a.yaml"))
    assert (job.data.train, job.data.key) == ((str(tmp_path / "rows.csv"),), "id")
    assert job.data.kinds == {
        "distance (km)": "number",
        "zone/área": "category",
        "shared": "boolean",
        "start": "timestamp",
        "tip": "number",
        "total": "number",
        "no": "category",
    }
    assert {line.split()[0] for line in shown.splitlines() if "give the label away" in line} == {
        "tip",
        "total",
    }
    again = estrata(
        "init", "rows.csv", "--label", "fare", "-o", "jobs/a.yaml", cwd=tmp_path, check=False
    )
    assert "already exists" in again.stderr


def test_predictions_keep_text_as_text_and_a_bad_file_leaves_the_output_alone(finished, tmp_path):
    keys = ["=1+1", "@x", "-5", "007", "+cmd|calc"]
    trips(5).assign(id=keys).to_csv(tmp_path / "rows.csv", index=False)
    arguments = (
        "predict",
        finished("regression") / "run",
        tmp_path / "rows.csv",
        "-o",
        tmp_path / "out.csv",
    )
    estrata(*arguments)
    written = (tmp_path / "out.csv").read_text()
    assert list(pd.read_csv(tmp_path / "out.csv", dtype=str)["id"]) == [
        "'=1+1",
        "'@x",
        "-5",
        "007",
        "'+cmd|calc",
    ]
    trips(5).assign(shared="perhaps").to_csv(tmp_path / "rows.csv", index=False)
    assert (
        "line 2: 'perhaps' in column 'shared' is not a boolean"
        in estrata(*arguments, check=False).stderr
    )
    assert (tmp_path / "out.csv").read_text() == written
