"""Each numbered fault of stock `train_and_evaluate` in docs/symptoms.md, with real processes."""

import json
import shutil
import signal
import sys

import numpy as np
import pytest
import tensorflow as tf

from estrata import normalise_tf_config
from estrata.errors import EXIT_INTERRUPTED, EXIT_RESTART
from tests.clusters import EAGER_EVALUATION, PS_ROLES, RING_ROLES, Roles
from tests.support import ROOT, run, snapshot, wait_for

slow = pytest.mark.slow
BOTH_MODES = pytest.mark.parametrize("trainers", [PS_ROLES, RING_ROLES], ids=["ps", "all_reduce"])
OFTEN = {"save_checkpoints_steps": 20}
PACED = {"chief": 0.02, "worker-0": 0.02}


@pytest.mark.every_tensorflow
def test_01_02_05_without_an_evaluator_the_chief_exports_and_no_role_idles(tmp_path):
    with Roles(tmp_path, PS_ROLES, max_steps=200, step_secs=PACED) as job:
        job.start().finish()
    assert job.steps_of("evaluated", "chief") == [job.variable("global_step")]
    assert [note["role"] for note in job.notes("started") if note["is_chief"]] == ["chief"]
    # The chief alone needs 4 s, so a worker that slept for stock's 5 s would get no step.
    assert len(job.notes("step", "worker-0")) > 0


@slow
@pytest.mark.parametrize(
    "roles",
    [("chief",), (*PS_ROLES, "evaluator"), (*RING_ROLES, "evaluator")],
    ids=["alone", "ps", "all_reduce"],
)
@pytest.mark.parametrize("ending", ["input", "hook", "early_stopping"])
def test_03_every_ending_exports(tmp_path, roles, ending):
    options = {
        "input": {"max_steps": None, "epochs": 1},
        "hook": {"max_steps": 10**9, "stop_hook": roles[min(1, len(roles) - 1)]},
        "early_stopping": {
            "max_steps": None,
            "early_stopping": True,
            "eval_loss": "rising",
            "config": OFTEN,
            "eval_spec": EAGER_EVALUATION,
            "step_secs": PACED,
        },
    }[ending]
    with Roles(tmp_path, roles, **options) as job:
        job.start().finish()
    assert set(job.rows_evaluated().values()) == {100}
    assert max(job.rows_evaluated()) == job.variable("global_step")


def test_04_10_default_specs_export_at_once_and_the_chief_outlives_the_export(tmp_path):
    with Roles(tmp_path, ("chief", "evaluator"), export_secs=2, start_secs={"chief": 2}) as job:
        assert job.start().exit_code("chief") == 0
        job.check_final_export()  # At the moment when a platform would end the other roles.
        job.finish()
    assert [note["role"] for note in job.notes("exporting")] == ["evaluator"]
    assert [note["exports"] for note in job.notes("returned")] == [[str(job.exports()[0])]] * 2


@slow
def test_06_the_last_checkpoint_waits_for_a_late_and_slow_worker(tmp_path):
    options = {
        "max_steps": None,
        "epochs": 1,
        "step_secs": {"worker-0": 0.05},
        "start_secs": {"worker-0": 4},
    }
    with Roles(tmp_path, PS_ROLES, **options) as job:
        job.start().finish()
    assert (job.variable("seen") == 1).all()


@pytest.mark.every_tensorflow
@pytest.mark.parametrize(
    "optimizer",
    ["v1", *(pytest.param(name, marks=slow) for name in ("legacy", "v1_sum", "by_hand"))],
)
def test_07_21_all_reduce_gives_the_weights_of_one_process(tmp_path, optimizer):
    # 100 rows end in a batch of 4, which one trainer reads while the other has none.
    options = {
        "input": "ordered",
        "optimizer": optimizer,
        "rows": 100,
        "epochs": 1,
        "max_steps": None,
    }
    (tmp_path / "one").mkdir()
    with (
        Roles(tmp_path, RING_ROLES, batch=8, **options) as two,
        Roles(tmp_path / "one", batch=16, **options) as one,
    ):
        two.start().finish()
        one.start().finish()
    assert two.variable("global_step") == one.variable("global_step") == 7
    for name in ("first", "last", "table"):
        np.testing.assert_allclose(two.variable(name), one.variable(name), atol=1e-6)


@slow
def test_08_09_a_slow_evaluator_survives_deleted_checkpoints_and_skips_step_0(tmp_path):
    options = {
        "config": {"save_checkpoints_steps": 5, "keep_checkpoint_max": 1},
        "eval_spec": EAGER_EVALUATION,
    }
    with Roles(
        tmp_path,
        ("chief", "evaluator"),
        max_steps=400,
        step_secs=PACED,
        eval_secs=1.5,
        exporters=["final", "latest"],
        start_secs={"chief": 2},
        **options,
    ) as job:
        job.start().finish()
    evaluated = job.steps_of("evaluated", "evaluator")
    assert 1 < len(evaluated) == len(set(evaluated)) < len(job.notes("saved")) / 4
    assert 0 not in evaluated
    assert len(job.exports("latest")) == min(len(evaluated), 5)


def test_11_sigterm_saves_and_a_restart_reads_on_from_there(tmp_path):
    with Roles(tmp_path, max_steps=None, epochs=1, step_secs={"chief": 0.05}) as job:
        job.start().await_note("step", count=20)
        job.processes["chief"].send_signal(signal.SIGTERM)
        assert job.exit_code("chief") == EXIT_INTERRUPTED
        assert job.variable("global_step") == len(job.notes("step"))
        assert not job.exports()
        job.start().finish()
    assert sorted(job.rows_read("chief")) == list(range(640))


@slow
def test_12_roles_fail_by_name_when_the_chief_is_gone_for_good(tmp_path):
    environment = {"ESTRATA_WAIT_SECS": "15"}
    with Roles(tmp_path, (*PS_ROLES, "evaluator"), environment, max_steps=10**9) as job:
        job.start().await_note("step", "worker-0")
        job.kill("chief")
        for role in ("worker-0", "ps-0", "evaluator"):
            assert job.exit_code(role) == 1
            assert f"{role} waited 15 s for chief" in job.log(role)


@slow
@pytest.mark.parametrize(
    ("victim", "how"),
    [("ps-0", "SIGKILL"), ("chief", "SIGKILL"), ("worker-0", "SIGKILL"), ("ps-0", "SIGTERM")],
)
def test_13_a_restarted_role_rejoins_and_no_row_is_lost(tmp_path, victim, how):
    with Roles(
        tmp_path,
        PS_ROLES,
        max_steps=None,
        epochs=1,
        rows=2400,
        config={"save_checkpoints_steps": 70},
        step_secs=PACED,
    ) as job:
        job.start().await_note("saved")
        job.processes[victim].send_signal(getattr(signal, how))
        job.exit_code(victim)
        job.start(victim).finish()
    seen = job.variable("seen")
    assert seen.min() == 1
    # A position is at most one heartbeat old; a ps that was warned loses nothing.
    assert (seen > 1).sum() <= (0 if how == "SIGTERM" else 600)
    assert "seconds for recovery" not in job.log("worker-0")


def test_14_a_finished_job_is_only_read_and_a_missing_export_is_repaired(tmp_path):
    with Roles(tmp_path, ("chief", "evaluator")) as job:
        before = snapshot(job.start().finish().model_dir)
        assert snapshot(job.start().finish().model_dir) == before
        shutil.rmtree(job.exports()[0])
        job.start().finish()
    assert job.rows_evaluated() == {60: 100}
    assert len(job.notes("step")) == 60
    assert {note["step"] for note in job.notes("returned")} == {60}


@slow
def test_15_a_best_exporter_remembers_across_restarts(tmp_path):
    with Roles(tmp_path, exporters=["best"], eval_loss="rising", max_steps=20) as job:
        assert job.start().exit_code("chief") == 0
        best = job.exports("best")
        job.options["max_steps"] = 40
        assert job.start().exit_code("chief") == 0
    assert job.steps_of("evaluated") == [20, 40]
    assert job.exports("best") == best
    assert len(best) == 1


def as_platform(job, variable, names):
    """Has the roles' variables spelled as a platform spells them."""
    cluster = {}
    for role in job.roles:
        address = "localhost:1" if role == "evaluator" else job.cluster[role.split("-")[0]][0]
        if role != "evaluator" or "evaluator" in names:
            cluster.setdefault(names.get(role, role.split("-")[0]), []).append(address)

    def variables(role):
        kind = names.get(role, role.split("-")[0])
        index = int(kind == names.get("chief") and role != "chief")
        return {variable: json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}

    job.variables = variables
    return job


@slow
@pytest.mark.parametrize(
    ("variable", "roles", "names"),
    [
        ("TF_CONFIG", (*PS_ROLES, "evaluator"), {"chief": "master"}),
        (
            "CLUSTER_SPEC",
            (*PS_ROLES, "evaluator"),
            {role: f"workerpool{i}" for i, role in enumerate((*PS_ROLES, "evaluator"))},
        ),
        ("TF_CONFIG", RING_ROLES, {"chief": "worker"}),
    ],
    ids=["master", "worker_pools", "workers_only"],
)
def test_16_each_platforms_spelling_works(tmp_path, variable, roles, names):
    with as_platform(Roles(tmp_path, roles), variable, names) as job:
        job.start().finish()
    assert {note["role"] for note in job.notes("returned")} == set(roles)


def test_16_17_stock_misreads_what_estrata_rewrites(monkeypatch):
    def config_of(cluster, kind, rewritten):
        task = {"type": kind, "index": 0}
        addresses = {name: [f"localhost:{port}"] for port, name in enumerate(cluster, 1)}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": addresses, "task": task}))
        if rewritten:
            normalise_tf_config()
        return tf.estimator.RunConfig()

    for kind in ("worker", "workerpool0"):
        with pytest.raises(ValueError, match="must have one"):
            config_of([kind], kind, rewritten=False)
        assert config_of([kind], kind, rewritten=True).is_chief
    listed = ["chief", "evaluator", "worker"]
    assert config_of(listed, "worker", rewritten=False).global_id_in_cluster == 2
    assert config_of(listed, "worker", rewritten=True).global_id_in_cluster == 1


@slow
def test_17_an_evaluator_in_the_cluster_breaks_neither_sharding_nor_a_bare_session_config(tmp_path):
    options = {
        "input": "by_config",
        "epochs": 1,
        "max_steps": None,
        "config": {"bare_session_config": True},
    }
    with as_platform(
        Roles(tmp_path, (*PS_ROLES, "evaluator"), **options),
        "TF_CONFIG",
        {"evaluator": "evaluator"},
    ) as job:
        job.start().finish()
    assert (job.variable("seen") == 1).all()


@slow
@BOTH_MODES
@pytest.mark.parametrize(
    "source",
    ["plain", "tensors", [400, 176, 64], [640]],
    ids=["unsharded", "tensors", "uneven_files", "one_file"],
)
def test_18_22_trainers_read_disjoint_shards_that_cover_every_row(tmp_path, trainers, source):
    with Roles(tmp_path, trainers, input=source, epochs=1, max_steps=None) as job:
        job.start().finish()
    chief = job.rows_read("chief")
    worker = job.rows_read("worker-0")
    if trainers == RING_ROLES:
        # A trainer that has run out keeps in step on an old batch, with a weight of zero.
        worker = worker[: 640 - len(chief)]
    assert sorted(chief + worker) == list(range(640))
    assert len(chief) == (320 if isinstance(source, str) else sum(source[::2]))


def test_19_a_localhost_cluster_is_not_open_to_the_network(tmp_path):
    with Roles(tmp_path, PS_ROLES) as job:
        job.start("ps-0")
        wait_for(lambda: list(job.model_dir.glob(".estrata/members/ps*")), "the ps")
        port = job.cluster["ps"][0].rpartition(":")[2]
        assert f"%lo:{port}" in run("ss", "-Hltn", f"sport = :{port}").stdout


@slow
def test_20_a_script_that_gives_every_role_the_strategy_works(tmp_path):
    options = {"strategy": "tf.distribute.MultiWorkerMirroredStrategy()", "early_stopping": True}
    with Roles(tmp_path, (*RING_ROLES, "evaluator"), **options) as job:
        job.start().finish()
    assert job.variable("global_step") == 60


def test_21_a_new_keras_optimizer_is_refused_by_name(tmp_path):
    with Roles(tmp_path, optimizer="new") as job:
        assert job.start().exit_code("chief") == 1
    assert "tf.keras.optimizers.legacy" in job.log("chief").splitlines()[-1]


@slow
def test_23_all_reduce_saves_by_time_with_listeners_and_no_summaries(tmp_path):
    config = {"save_summary_steps": 0, "save_checkpoints_secs": 1}
    with Roles(tmp_path, RING_ROLES, max_steps=150, config=config, step_secs=PACED) as job:
        job.start().finish()
    assert len(job.steps_of("saved", "chief")) >= 3
    assert not job.notes("saved", "worker-0")


@slow
def test_24_all_reduce_trainers_restart_together(tmp_path):
    with Roles(tmp_path, RING_ROLES, max_steps=150, config=OFTEN, step_secs=PACED) as job:
        job.start().await_note("saved")
        job.kill("worker-0")
        assert job.exit_code("chief") == EXIT_RESTART
        assert "chief lost worker-0" in job.log("chief")
        job.start().finish()
    assert job.variable("global_step") == 150


@pytest.fixture(scope="module")
def metrics(tmp_path_factory):
    output = run(
        sys.executable, ROOT / "tests/scripts/metric_cases.py", tmp_path_factory.mktemp("metrics")
    ).stdout
    return json.loads(output)


def test_25_loss_is_a_mean_over_rows(metrics):
    assert metrics["short_last_batch"]["loss"] == pytest.approx(1 / 11)
    assert metrics["short_last_batch"]["logged_loss"] == pytest.approx(1 / 11)


def test_26_twenty_million_rows_are_all_counted(metrics):
    assert metrics["many_rows"]["count"] == 20_000_000
    assert metrics["many_rows"]["keras_mean"] == pytest.approx(1, abs=1e-7)


def test_27_empty_input_is_an_error(metrics):
    assert "evaluation input_fn gave no rows" in metrics["empty"]
    assert "training input_fn gave no rows" in metrics["empty_training"]


def test_28_the_default_steps_read_the_whole_input_if_it_ends(metrics):
    expected = {
        "default_steps": 500,
        "repeated": 200,
        "seven_steps": 14,
        "taken": 900,
        "one_shot": 200,
    }
    assert {name: metrics[name]["count"] for name in expected} == expected
    assert metrics["endless_generator"]["count"] == 100
