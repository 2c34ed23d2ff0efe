"""What `python -m estrata` does on Vertex AI, around the user's program."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support import run, wait_for

COUNTED = "import os, sys; open('starts', 'a').write('.'); starts = os.path.getsize('starts'); "
# In place of training: exports are folders that hold a graph file.
CALLED = """
import os, pathlib, sys
from estrata.lifecycle import handover
def export(folder, graph):
    pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
    pathlib.Path(folder, "saved_model.pb").write_text(graph)
    return folder.encode()
def call(*exports):
    handover.record_call("run", {"auc": 0.75, "global_step": 9, "curve": b"x"}, exports)
"""


@pytest.fixture
def replica(tmp_path):
    def options(**variables):
        variables |= {"AIP_MODEL_DIR": "model/", "CLOUD_ML_HP_METRIC_FILE": "tuning/metrics"}
        return {"cwd": tmp_path, "env": os.environ | variables}

    def start(code, **variables):
        return run(sys.executable, "-m", "estrata", "-c", code, check=False, **options(**variables))

    start.options = options
    return start


@pytest.mark.parametrize(
    ("ending", "code", "starts"),
    [
        ("os._exit([175, 143, 0][starts - 1])", 0, 3),
        ("sys.exit(3)", 3, 1),
        ("os.kill(os.getpid(), 9)", 137, 1),
        pytest.param("sys.exit(175)", 134, 21, marks=pytest.mark.slow),
    ],
)
def test_only_a_role_that_asks_for_it_starts_again(replica, tmp_path, ending, code, starts):
    assert replica(COUNTED + ending).returncode == code
    assert (tmp_path / "starts").stat().st_size == starts


@pytest.mark.parametrize(("how", "code"), [("terminate", 134), ("kill", -9)])
def test_a_stopped_replica_takes_its_program_along(replica, tmp_path, how, code):
    program = COUNTED + "import time; print(os.getpid(), flush=True); time.sleep(60)"
    command = [sys.executable, "-m", "estrata", "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **replica.options()) as process:
        child = psutil.Process(int(process.stdout.readline()))
        getattr(process, how)()
        assert process.wait(30) == code

    def has_gone():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_gone, "the program to end", 10)
    assert (tmp_path / "starts").stat().st_size == 1


def test_a_later_run_replaces_estratas_copy_but_never_the_programs_own(replica, tmp_path):
    graph = tmp_path / "model/saved_model.pb"
    replica(CALLED + "call(None, export('run/export/final/1', 'first')); sys.exit(0)")
    assert graph.read_text() == "first"
    replica(CALLED + "export('run/export/best/20', 'best'); call(None)")
    assert graph.read_text() == "best"
    replica(CALLED + "call(export('run/export/final/30', 'last')); export('model', 'own')")
    assert graph.read_text() == "own"


def test_a_trial_without_its_metric_fails_unless_the_program_reports(replica, tmp_path):
    trial = {"CLOUD_ML_TRIAL_ID": "4", "ESTRATA_TUNING_METRIC": "lift"}
    failed = replica(CALLED + "call()", **trial)
    assert failed.returncode == 1
    assert "is lift, but this job reports auc" in failed.stderr
    own = "import hypertune; hypertune.HyperTune().report_hyperparameter_tuning_metric('auc', 2)"
    trial["ESTRATA_TUNING_METRIC"] = "auc"
    assert replica(CALLED + f"call(); {own}", **trial).returncode == 0
    assert json.loads((tmp_path / "tuning/metrics").read_text())["auc"] == "2.0"


EXPORTS_AFTERWARDS = """
import tensorflow as tf
columns = [tf.feature_column.numeric_column("x")]
rows = lambda: tf.data.Dataset.from_tensors(({"x": [[1.0]]}, [[2.0]]))
model = tf.estimator.LinearRegressor(columns, "run")
tf.estimator.train_and_evaluate(model, tf.estimator.TrainSpec(rows, 1), tf.estimator.EvalSpec(rows))
spec = tf.feature_column.make_parse_example_spec(columns)
model.export_saved_model("own", tf.estimator.export.build_parsing_serving_input_receiver_fn(spec))
"""


@pytest.mark.slow
def test_an_export_made_after_the_call_is_handed_over(replica, tmp_path):
    done = replica(EXPORTS_AFTERWARDS)
    assert done.returncode == 0, done.stderr
    (graph,) = tmp_path.glob("own/*/saved_model.pb")
    assert (tmp_path / "model/saved_model.pb").read_bytes() == graph.read_bytes()
