"""Scripts that call train(), evaluate() and predict() themselves, under `python -m estrata`."""

import json
import os
import re
import signal
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.clusters import PS_ROLES, RING_ROLES, Roles
from tests.support import ROOT, estrata, logged, run

pytestmark = pytest.mark.slow

COUNTING = """
import sys
import tensorflow as tf
v1 = tf.compat.v1

def model_fn(features, mode):  # It leaves the global step alone.
    top = v1.get_variable("top", [], tf.int64, v1.zeros_initializer(), trainable=False)
    return tf.estimator.EstimatorSpec(mode, loss=tf.zeros([]), train_op=top.assign(features[-1]))

rows = lambda: tf.data.Dataset.range(1000).batch(10)
"""
ALONE = f"""{COUNTING}
import multiprocessing, time

def loop(name, input_fn, calls=3, **options):
    print(name, file=sys.stderr)
    model = tf.estimator.Estimator(model_fn, name)
    for _ in range(calls):
        model.train(input_fn, **options)
    print(name, *map(model.get_variable_value, ["global_step", "top"]))

def from_a_child():
    ready = multiprocessing.Event()
    child = multiprocessing.Process(target=lambda: (ready.set(), time.sleep(20)))
    child.start()
    ready.wait()
    child.terminate()
    child.join()
    yield [child.exitcode]

numbers = iter(range(1000))
loop("epochs", rows, 2)
loop("shuffled", lambda: tf.data.Dataset.range(1000).shuffle(1000).batch(10), 2, steps=2)
generated = lambda: tf.data.Dataset.from_generator(lambda: numbers, tf.int64).batch(9)
loop("generator", generated, 2, steps=2)
loop("child", lambda: tf.data.Dataset.from_generator(from_a_child, tf.int64, [1]), 1)
loop("whole", lambda: tf.data.Dataset.range(20).repeat().batch(10), 2, steps=2)
loop("rereading", rows, steps=10)
open("rereading/model.ckpt-30.data-00000-of-00001", "w").close()
loop("rereading", rows, 1, max_steps=25)
sys.modules["estrata.lifecycle.coordination.reports"].print_once.cache_clear()
loop("buffer", lambda: tf.data.Dataset.range(1000).repeat().shuffle(50).batch(10), 2, steps=2)
"""
OWN_LOOP = """
import tensorflow as tf
config = tf.estimator.RunConfig()
tf.compat.v1.Session().close()
try:
    tf.compat.v1.Session(config.master)
except ValueError as error:
    print(error)
"""
OWN_SERVER = f"""{COUNTING}
import os, time
model = tf.estimator.Estimator(model_fn, "model")
role = model.config.task_type
server = tf.distribute.Server(model.config.cluster_spec, role, 0, start=False)
from estrata.lifecycle.training.server import confine_to_loopback
confine_to_loopback(sys.modules["estrata.lifecycle.cluster"].read_cluster())
server.start()
if role == "chief":
    model.train(rows)
    print("saved", *map(model.get_variable_value, ["global_step", "top"]))
    os.mkdir("done")
while not os.path.exists("done"):
    time.sleep(0.1)
"""
SIDECAR = f"""{COUNTING}
model = tf.estimator.Estimator(model_fn, "model")
if model.config.is_chief:
    model.train(rows)
else:
    for path in tf.train.checkpoints_iterator("model"):
        sys.exit(print("evaluated", model.evaluate(rows, checkpoint_path=path)["global_step"]))
"""
REPLICA = f"""{COUNTING}
import os
model = tf.estimator.LinearRegressor([tf.feature_column.numeric_column("x")], "model")
points = lambda: tf.data.Dataset.from_tensors(({{"x": [1.0]}}, [2.0]))
for _ in range(2):
    print(model.train(points, steps=1).evaluate(points)["global_step"], flush=True)
    if not os.path.exists("restarted"):
        os.mkdir("restarted")
        os._exit(175)
features = {{"x": tf.io.FixedLenFeature([], tf.float32)}}
receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(features)
model.export_saved_model("export", receiver)
"""


def launch(folder, *words, check=True, **variables):
    *layout, program = words
    command = ["launch", *layout, "--log-dir", "logs", "--", sys.executable, program, folder]
    return estrata(*command, cwd=folder, check=check, env=os.environ | variables, timeout=200)


def written(folder, text):
    (folder / "script.py").write_text(text)
    return "script.py"


def test_alone_steps_advance_damage_is_passed_over_and_rereading_is_told_once(tmp_path):
    done = run(sys.executable, "-m", "estrata", written(tmp_path, ALONE), cwd=tmp_path)
    lines = done.stdout.splitlines()
    assert [lines[0], *lines[-3:-1]] == ["epochs 200 999", "rereading 30 99", "rereading 25 49"]
    assert f"child 1 {-signal.SIGTERM}" in lines  # It does not inherit the wait for a checkpoint.
    parts = re.split(r"^(?:rereading|buffer)$", done.stderr, flags=re.MULTILINE)
    assert [part.count("rereads the same first rows") for part in parts] == [0, 1, 0, 1]
    assert "model.ckpt-30 is damaged" in parts[2]
    assert "never called" not in done.stderr


@pytest.mark.parametrize(
    "ps", [0, pytest.param(1, marks=pytest.mark.every_tensorflow)], ids=["all_reduce", "ps"]
)
def test_trainers_share_every_call_and_idle_roles_end_with_the_chief(tmp_path, ps):
    script = ROOT / "tests/scripts/own_calls.py"
    launch(tmp_path, "--workers", 1, "--ps", ps, script, THEN_BOTH="" if ps else "1")
    logs = {path.stem: logged(path) for path in (tmp_path / "logs").iterdir()}
    seen = {
        role: json.loads(line)
        for role, log in logs.items()
        for line in log.splitlines()
        if line.startswith('{"')
    }
    chief, worker, x = seen["chief"], seen["worker-0"], np.arange(100) / 100
    weight = tf.train.load_variable(str(tmp_path / "model"), "weight")
    if ps:
        assert sorted(seen) == ["chief", "worker-0"]
        assert chief["whole"]["global_step"] in (6, 7)
    else:
        remainder = np.prod([1 - np.mean(batch**2) for batch in x[:60].reshape(6, 10)])
        assert weight == pytest.approx(2 - 2 * remainder, rel=1e-5)
        assert chief["keras"] == {"loss": pytest.approx(1), "global_step": 1}
        assert seen["evaluator"]["whole"] == chief["whole"]
        assert all("returned from both" in log for log in logs.values())
    assert (worker["whole"], worker["keras"]) == (chief["whole"], chief["keras"])
    assert worker["hooked"] == chief["hooked"] == pytest.approx(chief["whole"])
    assert [each["batches"] for each in seen.values()] == [13] * len(seen)
    assert chief["whole"]["loss"] == pytest.approx(np.mean(((weight - 2) * x) ** 2), rel=1e-5)
    means = [chief["listener"], chief["own"], worker["own"], chief["whole"]["x"]]
    assert means == pytest.approx([x[:rows].mean() for rows in (8, 16, 24, 100)])
    assert [chief["predicted"], worker["predicted"]] == pytest.approx([weight * x[-1]] * 2)
    assert chief["export"] != worker["export"]
    for export in (chief["export"], worker["export"]):
        assert tf.train.load_variable(f"{export}/variables/variables", "weight") == weight


def test_a_program_with_its_own_loop_is_told_and_never_waits_for_a_server(tmp_path):
    said = launch(tmp_path, "--workers", 1, "--no-evaluator", written(tmp_path, OWN_LOOP)).stdout
    assert "but has started no server" in said
    assert "never called Estimator.train" in said and "Every role ran the whole program" in said


def test_a_program_with_its_own_servers_trains_as_in_stock(tmp_path):
    said = launch(tmp_path, "--ps", 1, "--no-evaluator", written(tmp_path, OWN_SERVER)).stdout
    assert "starts TensorFlow's server itself" in said
    assert "saved 0 " in said  # Nothing has advanced the step.


def test_an_evaluator_may_follow_the_checkpoints_by_itself(tmp_path):
    launch(tmp_path, written(tmp_path, SIDECAR), ESTRATA_SILENCE_SECS="2")
    assert "evaluated 100" in logged(tmp_path / "logs/evaluator.log")


def test_a_lone_replica_catches_up_after_a_restart_and_hands_over_its_export(tmp_path):
    environment = os.environ | {"AIP_MODEL_DIR": str(tmp_path / "handed")}
    command = [sys.executable, "-m", "estrata", written(tmp_path, REPLICA)]
    assert run(*command, cwd=tmp_path, env=environment).stdout.split() == ["1", "1", "2"]
    assert tf.train.load_variable(str(tmp_path / "handed/variables/variables"), "global_step") == 2


@pytest.mark.parametrize("before", ["", ".train(rows, steps=1)"], ids=["first", "second"])
def test_a_train_that_only_the_chief_calls_is_an_error(tmp_path, before):
    calls = f"model = tf.estimator.Estimator(model_fn, 'model'){before}\n"
    calls += "import time; time.sleep(2)\n"  # A record from a process's first second is doubted.
    calls += "if model.config.is_chief: model.train(rows, steps=1)"
    script = written(tmp_path, COUNTING + calls)
    done = launch(tmp_path, "--workers", 1, "--no-evaluator", script, check=False)
    assert done.returncode == 1
    assert "worker-0 has ended without the call of train()" in done.stdout + done.stderr


def metrics_by_call(job, role):
    return {note["call"]: note["metrics"] for note in job.notes("metrics", role)}


def finish(job):
    for role in job.roles:
        assert job.exit_code(role) == 0, job.log(role)[-4000:]
    assert metrics_by_call(job, "chief") == metrics_by_call(job, "worker-0")
    return [metrics["global_step"] for metrics in metrics_by_call(job, "chief").values()]


def test_an_interrupted_loop_resumes_at_its_call_and_a_finished_one_trains_again(tmp_path):
    options = {"calls": 2, "max_steps": 40, "input": "ordered", "step_secs": {"chief": 0.05}}
    with Roles(tmp_path, RING_ROLES, **options) as job:
        job.start().await_note("step", "chief", count=25)
        job.processes["chief"].send_signal(signal.SIGTERM)
        assert [job.exit_code(role) for role in RING_ROLES] == [143, 175]
        assert finish(job.start()) == [20, 40]
        assert sorted(job.rows_read("*")) == sorted([*range(320)] * 2)
        assert job.rows_evaluated() == {20: 100, 40: 100}
        assert {note["role"] for note in job.notes("evaluated")} == set(RING_ROLES)
        assert metrics_by_call(job, "chief")[1]["loss"] == pytest.approx(job.true_loss(100), 1e-5)
        job.options |= {"calls": 1, "max_steps": 20, "step_secs": {}}
        assert finish(job.start())[0] == 60


def test_a_restarted_chief_catches_up_with_roles_that_are_in_a_later_call(tmp_path):
    slowly = {"step_secs": {"chief": 0.05, "worker-0": 0.05}}
    with Roles(tmp_path, PS_ROLES, calls=2, max_steps=60, exporters=["latest"], **slowly) as job:
        job.start().await_note("metrics", "chief")
        job.await_note("step", count=40)
        job.kill("chief")
        first, second = finish(job.start("chief"))
        exports = [str(export / "variables/variables") for export in job.exports("latest")]
        assert [tf.train.load_variable(path, "global_step") for path in exports] == [first, second]
        assert first in (30, 31) and second - first in (30, 31)
        assert len({json.dumps(n["metrics"]) for n in job.notes("metrics") if not n["call"]}) == 1
