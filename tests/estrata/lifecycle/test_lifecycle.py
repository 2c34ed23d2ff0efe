"""The life cycle beyond the stock faults: other Estimators, rival runs, stores and networks."""

import os
import random
import shutil
import signal
import sys
import time

import numpy as np
import pytest
import tensorflow as tf

from estrata import storage, train_and_evaluate
from estrata.errors import FolderInUseError, ModelError
from estrata.lifecycle.coordination.presence import Presence
from estrata.lifecycle.evaluator.exporting import publish
from estrata.lifecycle.training.inputs import needs_sharding
from tests.clusters import PS_ROLES, RING_ROLES, Roles
from tests.support import ROOT, estrata, prepare, public_job, result_of, run, trips, write_job

slow = pytest.mark.slow
MODES = {"ps": ["--workers", 1, "--ps", 1], "all_reduce": ["--workers", 1]}


def launch_python(mode, log_dir, *arguments):
    return estrata("launch", *MODES[mode], "--log-dir", log_dir, "--", sys.executable, *arguments)


def test_an_export_is_copied_with_its_graph_last_where_rename_is_not_atomic(tmp_path, monkeypatch):
    names = ["assets/a", "saved_model.pb", "variables/variables.index"]
    for name in names:
        storage.write_bytes(str(tmp_path / "staged" / name), name.encode())
    copied, rename = [], tf.io.gfile.rename
    monkeypatch.setattr(
        tf.io.gfile,
        "rename",
        lambda *paths, **how: (copied.append(paths[1]), rename(*paths, **how)),
    )
    publish(f"file://{tmp_path}/staged", f"file://{tmp_path}/1")
    assert copied[-1].endswith("saved_model.pb")
    assert [(tmp_path / "1" / name).read_text() for name in names] == names


def test_a_claim_from_another_machine_stands_while_it_beats_and_lapses_when_silent(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ESTRATA_SILENCE_SECS", "2")
    monkeypatch.setattr(
        "estrata.lifecycle.coordination.presence._pid_namespace", lambda: os.urandom(8).hex()
    )
    with Presence(str(tmp_path), "chief") as first:
        first.claim("it")
        with pytest.raises(FolderInUseError), Presence(str(tmp_path), "chief") as second:
            second.claim("it")
        with first._writing, Presence(str(tmp_path), "chief") as third:  # As if it were suspended.
            third.claim("it")
            with pytest.raises(FolderInUseError, match="took over"):
                first.check_claim("it")


def test_a_second_run_in_the_folder_is_refused_and_the_first_is_unharmed(tmp_path):
    with (
        Roles(tmp_path, max_steps=10**9, step_secs={"chief": 0.01}) as first,
        Roles(tmp_path, RING_ROLES) as second,
    ):
        first.start().await_note("step")
        second.start()
        assert (second.exit_code("chief"), second.exit_code("worker-0")) == (1, 1)
        assert "Another run" in second.log("chief")
        first.processes["chief"].send_signal(signal.SIGTERM)
        first.exit_code("chief")
    assert first.variable("global_step") == len(first.notes("step"))


@slow
def test_the_ending_of_an_earlier_run_does_not_end_a_longer_one(tmp_path):
    with Roles(tmp_path, (*PS_ROLES, "evaluator"), max_steps=20) as job:
        job.start().finish()
        shutil.rmtree(job.exports()[0])
        job.options |= {"max_steps": 60, "start_secs": {"chief": 4}}
        job.start().finish()
    assert job.variable("global_step") >= 60
    assert [note["role"] for note in job.notes("exporting")] == ["evaluator"] * 2


@slow
@pytest.mark.fresh_python  # No process can pass on SIGSTOP.
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_chief_takes_over_from_an_evaluator_that_dies_or_freezes_mid_export(tmp_path, how):
    with Roles(
        tmp_path,
        ("chief", "evaluator"),
        {"ESTRATA_SILENCE_SECS": "5"},
        export_secs=2,
        start_secs={"chief": 2},
    ) as job:
        job.start().await_note("exporting", "evaluator")
        job.processes["evaluator"].send_signal(how)
        assert job.exit_code("chief") == 0
        if how == signal.SIGSTOP:
            job.processes["evaluator"].send_signal(signal.SIGCONT)
            assert job.exit_code("evaluator") == 0
        job.check_final_export()
    assert job.rows_evaluated() == {60: 100}


@slow
def test_a_role_that_never_comes_is_named(tmp_path):
    with Roles(tmp_path, PS_ROLES, {"ESTRATA_WAIT_SECS": "2"}) as job:
        assert job.start("chief").exit_code("chief") == 1
    assert "chief waited 2 s for worker-0, ps-0 to join" in job.log("chief")


@slow
@pytest.mark.parametrize("roles", [PS_ROLES, RING_ROLES], ids=["ps", "all_reduce"])
def test_one_roles_error_ends_the_others_with_its_name(tmp_path, roles):
    with Roles(tmp_path, roles, max_steps=10**9, fail_in="worker-0") as job:
        job.start()
        assert [job.exit_code(role) for role in roles] == [1] * len(roles)
    assert "worker-0 failed with ZeroDivisionError" in job.log("chief")


@slow
@pytest.mark.parametrize("roles", [PS_ROLES, RING_ROLES], ids=["ps", "all_reduce"])
def test_a_worker_that_is_slow_to_close_its_session_still_exits_0(tmp_path, roles):
    with Roles(tmp_path, roles, step_secs={"chief": 0.02}, end_secs={"worker-0": 6}) as job:
        job.start().finish()
    assert job.notes("returned", "worker-0")


@slow
def test_a_mirrored_strategy_on_one_machine_still_applies(tmp_path):
    with Roles(
        tmp_path, optimizer="legacy", strategy="tf.distribute.MirroredStrategy(['/cpu:0'])"
    ) as job:
        job.start().finish()
    assert job.variable("global_step") == 60


def counter(folder):
    """An Estimator whose one variable sums the rows that it is given. That sum is its loss."""

    def model_fn(features, mode):
        total = tf.Variable(0.0, trainable=False, name="total")
        train_op = total.assign_add(tf.reduce_sum(features)) if mode == "train" else None
        return tf.estimator.EstimatorSpec(mode, features + total, tf.identity(total), train_op)

    return tf.estimator.Estimator(model_fn, str(folder))


def rows():
    return tf.data.Dataset.from_tensor_slices([1.0, 10.0, 100.0, 1000.0]).batch(1)


def receiver():
    return tf.estimator.export.TensorServingInputReceiver(
        *[tf.compat.v1.placeholder(tf.float32)] * 2
    )


def test_raising_max_steps_reads_on_and_starts_again_at_the_end_of_the_input(tmp_path):
    specs = [
        (tf.estimator.TrainSpec(rows, steps), tf.estimator.EvalSpec(rows)) for steps in (2, 4, 6)
    ]
    assert [train_and_evaluate(counter(tmp_path), *pair)[0]["loss"] for pair in specs] == [
        11,
        1111,
        1122,
    ]


def test_exporters_may_keep_state_and_move_their_export(tmp_path):
    class Counting(tf.estimator.BestExporter):
        calls = 0

        def export(self, *arguments, **keywords):
            self.calls += 1
            return super().export(*arguments, **keywords)

    class Moving(tf.estimator.FinalExporter):
        def export(self, *arguments, **keywords):
            shutil.rmtree(tmp_path / "moved", ignore_errors=True)
            return shutil.move(super().export(*arguments, **keywords).decode(), tmp_path / "moved")

    best = Counting("best", receiver)
    spec = tf.estimator.EvalSpec(rows, exporters=[best, Moving("final", receiver)])
    for steps in (1, 2):
        _, exports = train_and_evaluate(
            counter(tmp_path / "model"), tf.estimator.TrainSpec(rows, steps), spec
        )
    assert (best.calls, exports) == (2, [None, tmp_path / "moved"])


def test_trainers_that_partly_overlap_are_refused():
    assert (needs_sharding(["a", "a"]), needs_sharding(["a", "b", None, None])) == (True, False)
    with pytest.raises(ModelError, match="would read the same rows"):
        needs_sharding(["a", "a", "b"])


@slow
@pytest.mark.parametrize("mode", MODES)
def test_the_sine_example_fits(tmp_path, mode):
    done = launch_python(mode, tmp_path, ROOT / "examples/sine.py", tmp_path / "model")
    (export,) = (tmp_path / "model/export/final").iterdir()
    x = np.linspace(-3, 3, 50, dtype=np.float32)
    fitted = tf.saved_model.load(str(export)).signatures["serving_default"](x=tf.constant(x))
    assert np.abs(fitted["prediction"] - np.sin(x)).mean() < 0.15
    assert str(export) in done.stdout


@slow
@pytest.mark.parametrize("mode", MODES)
def test_the_canned_example_reads_the_weighted_sample(tmp_path, mode):
    prepare(public_job("flights", tmp_path), overrides=["eval.strata=label"])
    done = launch_python(
        mode, tmp_path, ROOT / "examples/canned.py", tmp_path / "run", tmp_path / "model"
    )
    # A straight line through the departure delay leaves an RMSE of 18.
    assert float(done.stdout.partition("RMSE ")[2].partition(",")[0]) == pytest.approx(18, abs=1.5)


FROM_KERAS = """
import sys, numpy as np, tensorflow as tf, estrata
layers = tf.keras.layers
model = tf.keras.Sequential([layers.Input(2, name="x"), layers.BatchNormalization()])
model.add(layers.Dense(1))
model.compile(tf.keras.optimizers.legacy.SGD(0.1), "mse", ["mae"])
estimator = tf.keras.estimator.model_to_estimator(model, model_dir=sys.argv[1])
x = np.random.default_rng(0).normal(size=(4096, 2)).astype("f4")
rows = lambda: tf.data.Dataset.from_tensor_slices(({"x": x}, x @ [[2.0], [-1.0]])).batch(256)
serve = lambda: tf.estimator.export.ServingInputReceiver(
    *[{"x": tf.compat.v1.placeholder(tf.float32, [None, 2])}] * 2)
metrics, exports = estrata.train_and_evaluate(
    estimator, tf.estimator.TrainSpec(lambda: rows().repeat(), 200),
    tf.estimator.EvalSpec(rows, exporters=tf.estimator.FinalExporter("final", serve)))
print(metrics and metrics["mae"] < 0.3)
"""


@slow
@pytest.mark.parametrize("mode", MODES)
def test_an_estimator_from_keras(tmp_path, mode):
    done = launch_python(mode, tmp_path, "-c", FROM_KERAS, tmp_path / "model")
    assert "True" in done.stdout.splitlines()
    assert len(list(tmp_path.rglob("saved_model.pb"))) == 1


@slow
def test_the_built_in_model_by_all_reduce_equals_one_process(tmp_path):
    job = write_job(
        tmp_path,
        trips(1000),
        train={"max_steps": 130, "batch_size": 33},
        model={"activation": "tanh", "dropout": 0.1},
    )
    estrata("run", job, "--job-dir", tmp_path / "one")
    estrata("run", job, "--job-dir", tmp_path / "two", "--workers", 1)
    one, two = (tf.train.load_variable(str(tmp_path / name), "weights") for name in ("one", "two"))
    np.testing.assert_allclose(one, two, atol=1e-4)


@slow
def test_the_built_in_model_with_a_ps_takes_exactly_its_steps(tmp_path):
    estrata(
        "run",
        write_job(tmp_path, trips(3000), train={"max_steps": 1234}),
        "--job-dir",
        tmp_path / "run",
        *MODES["ps"],
    )
    result = result_of(tmp_path / "run")
    assert result["global_step"] == 1234
    assert result["metrics"]["r2"]["value"] > 0.85


@pytest.mark.parametrize(
    "mode", [[], pytest.param(MODES["all_reduce"], marks=slow)], ids=["alone", "all_reduce"]
)
def test_a_job_can_name_its_own_model_fn(tmp_path, mode):
    shutil.copy(ROOT / "examples/own_model.py", tmp_path)
    job = write_job(
        tmp_path,
        trips(3000),
        train={"epochs": 10},
        model={"model_fn": "own_model.py:model_fn", "params": {"width": 32}},
    )
    estrata("run", job, "--job-dir", tmp_path / "run", *mode)
    assert result_of(tmp_path / "run")["metrics"]["r2"]["value"] > 0.85
    assert tf.train.load_variable(str(tmp_path / "run"), "dense/kernel").shape[1] == 32


@pytest.fixture
def hosts():
    """Four network namespaces on a bridge, which lives in a fifth."""
    names = [f"estrata-{os.getpid()}-{i}" for i in range(5)]
    if not shutil.which("ip") or run("ip", "netns", "add", names[0], check=False).returncode:
        pytest.skip("cannot make network namespaces")
    try:
        switch = ["ip", "-n", names[0], "link"]
        run(*switch, "add", "name", "br0", "up", "type", "bridge")
        for i, name in enumerate(names[1:], 1):
            run("ip", "netns", "add", name)
            run(*switch, "add", f"port{i}", "type", "veth", "peer", "eth0", "netns", name)
            run(*switch, "set", f"port{i}", "master", "br0", "up")
            run("ip", "-n", name, "address", "add", f"10.77.0.{i}/24", "dev", "eth0")
            for device in ("eth0", "lo"):
                run("ip", "-n", name, "link", "set", device, "up")
        yield names[1:]
    finally:
        for name in names:
            run("ip", "netns", "delete", name, check=False)


@slow
@pytest.mark.parametrize("trainers", [PS_ROLES, RING_ROLES], ids=["ps", "all_reduce"])
def test_roles_on_separate_hosts_started_in_any_order(tmp_path, hosts, trainers):
    roles = (*trainers, "evaluator")
    # A file:// folder goes through gfile, as a bucket would: no rename, and slower polling.
    with Roles(tmp_path, roles, scheme="file://", max_steps=None, epochs=1) as job:
        job.cluster = {
            role.split("-")[0]: [f"10.77.0.{i}:2222"] for i, role in enumerate(trainers, 1)
        }
        for role in random.Random(len(roles)).sample(roles, len(roles)):
            # With process ids of its own too, only heartbeats show that a role is alive.
            job.start(
                role,
                prefix=[
                    "ip",
                    "netns",
                    "exec",
                    hosts[roles.index(role)],
                    "unshare",
                    "--pid",
                    "--kill-child",
                    "--mount-proc",
                ],
            )
            time.sleep(1)
        job.finish()
    assert sorted(job.rows_read("chief") + job.rows_read("worker-0")) == list(range(640))
