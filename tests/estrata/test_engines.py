"""Real Spark, Ray and MLflow. Run these where only loopback exists."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest

import estrata as library
from estrata.engines import Engine
from estrata.process.extras import require
from serving.client import Client
from tests.servers import Server
from tests.support import (
    ESTRATA,
    ROOT,
    estrata,
    export_of,
    logged,
    processes_using,
    result_of,
    run,
    trips,
    wait_for,
    write_job,
)

slow = pytest.mark.slow


def test_a_missing_extra_gets_the_install_command():
    with pytest.raises(library.EstrataError, match=r'pip install "\.\[spark\]"'):
        require("no_such_package.inner", "spark")


def test_a_function_runs_once_a_role_and_gives_the_chiefs_result(tmp_path):
    def who():
        (tmp_path / str(library.current_role())).touch()
        return {"chief": library.is_chief()}

    assert Engine().call(who, workers=1, log_dir=str(tmp_path / "logs")) == {"chief": True}
    assert {path.name for path in tmp_path.iterdir()} == {"chief", "worker-0", "evaluator", "logs"}


@slow
def test_four_spark_slots_give_one_mlflow_run_and_one_model(tmp_path):
    pytest.importorskip("pyspark")
    mlflow = pytest.importorskip("mlflow")
    output = run(
        sys.executable, ROOT / "examples/spark_mlflow.py", tmp_path, cwd=tmp_path, timeout=280
    ).stdout
    print(output.splitlines()[-1])
    assert float(output.rpartition("accuracy: ")[2]) >= 0.95
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    (only,) = client.search_runs(experiments)
    (model,) = client.search_logged_models(experiments)
    assert (only.info.status, only.data.params["data.label"], model.source_run_id) == (
        "FINISHED",
        "['target']",
        only.info.run_id,
    )
    assert only.data.metrics["auc"] == result_of(tmp_path / "run")["metrics"]["auc"]["value"]
    assert len(client.get_metric_history(only.info.run_id, "train_loss")) > 1
    assert "report.html" in [artifact.path for artifact in client.list_artifacts(only.info.run_id)]
    assert len(mlflow.models.Model.load(model.artifact_location).signature.inputs) == 30
    assert len(list((tmp_path / "run/logs").glob("*.log"))) == 4


SPARK_CALLS = """
import sys, estrata
from pyspark.sql import SparkSession
from estrata.engines import Engine
SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
def attempt(function, **layout):
    try:
        print(Engine("spark").call(function, log_dir=sys.argv[1], **layout))
    except estrata.EstrataError as error:
        print(str(error).replace("\\n", " "))
attempt(lambda: str(estrata.current_role()))
attempt(print, workers=1)
attempt(lambda: 1 / estrata.is_chief())
attempt(lambda: sys.exit(-1), evaluator=False)
"""


@slow
def test_spark_returns_the_chiefs_result_and_explains_failures(tmp_path):
    pytest.importorskip("pyspark")
    result, too_few, bug, exited = run(
        sys.executable, "-c", SPARK_CALLS, tmp_path, cwd=tmp_path
    ).stdout.splitlines()
    assert result == "chief"
    assert "needs 3 Spark slots" in too_few
    assert bug.startswith("evaluator exited with 1")
    assert "ZeroDivisionError" in bug
    assert exited.startswith("chief exited with 255")


@slow
def test_a_resumed_job_continues_its_mlflow_run(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    command = [
        *ESTRATA,
        "run",
        write_job(tmp_path, trips(500), train={"max_steps": 12_000}, tracking={"mlflow": uri}),
        "--job-dir",
        tmp_path / "run",
    ]
    with subprocess.Popen(command, cwd=tmp_path) as first:
        wait_for((tmp_path / "run/checkpoint").exists, "a checkpoint")
        first.terminate()
    client = mlflow.MlflowClient(uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    assert [each.info.status for each in client.search_runs(experiments)] == ["KILLED"]
    run(*command, cwd=tmp_path)
    assert [each.info.status for each in client.search_runs(experiments)] == ["FINISHED"]
    (model,) = client.search_logged_models(experiments)
    rows = trips(200)
    # Whole numbers, gaps, booleans and times, as pandas holds them.
    rows["distance (km)"] = np.arange(200)
    assert (
        mlflow.pyfunc.load_model(model.artifact_location).predict(rows)["prediction"].notna().all()
    )


# Every Python process that Ray starts notes, and refuses, any connection beyond this machine.
WATCH_NETWORK = """
import os, sys
def watch(event, arguments):
    host = {"socket.getaddrinfo": lambda: arguments[0]}.get(event, str)()
    if "metadata" in str(host) or "169.254" in str(host) or "ray.io" in str(host):
        open(os.environ["NETWORK_LOG"], "a").write(f"{host}\\n")
        raise OSError("refused by the test")
sys.addaudithook(watch)
open(os.environ["NETWORK_LOG"] + ".seen", "a").write(" ".join(sys.orig_argv)[:300] + "\\n")
"""


def ray_worker_of(role, driver):
    for process in psutil.Process(driver.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error, KeyError):
            if json.loads(process.environ()["TF_CONFIG"])["task"][
                "type"
            ] == role and "trainer.task" in " ".join(process.cmdline()):
                return next(
                    parent for parent in process.parents() if "ray::" in parent.cmdline()[0]
                )
    return None


@slow
@pytest.mark.timeout(1000)
def test_sequences_on_ray_survive_a_killed_worker_and_serve(tmp_path):
    pytest.importorskip("ray")
    from examples.ray_sequences import shard

    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(WATCH_NETWORK)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    paths = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    environment |= {
        "RAY_worker_niceness": "0",
        "HOME": str(tmp_path),
        "PYTHONPATH": paths,
        "NETWORK_LOG": str(tmp_path / "network"),
    }
    job_dir = tmp_path / "run"
    with (
        open(tmp_path / "output", "w") as output,
        subprocess.Popen(
            [sys.executable, ROOT / "examples/ray_sequences.py", job_dir, "50"],
            env=environment,
            stdout=output,
            stderr=output,
        ) as driver,
    ):
        try:
            wait_for(
                lambda: (job_dir / "checkpoint").exists() or driver.poll() is not None,
                "a checkpoint",
                400,
            )
            assert driver.poll() is None, (tmp_path / "output").read_text()[-3000:]
            ray_worker_of("worker", driver).kill()
            assert driver.wait(400) == 0, (tmp_path / "output").read_text()[-3000:]
        finally:
            driver.kill()
    result = result_of(job_dir)
    print((tmp_path / "output").read_text().splitlines()[-1])
    assert result["rows"]["train"] + result["rows"]["eval"] == 1023
    assert result["metrics"]["rmse"]["value"] < 0.5 * result["baseline"]["metrics"]["rmse"]["value"]
    assert "Restoring parameters" in (job_dir / "logs/chief.log").read_text()
    assert [path.parent for path in job_dir.rglob("saved_model.pb")] == [export_of(job_dir)]
    assert list(job_dir.glob(f"logs/ray-*/checkpoint*/model.ckpt-{result['global_step']}.index"))
    assert "dashboard" in (tmp_path / "network.seen").read_text(), (
        "the process that would ask was watched"
    )
    assert not (tmp_path / "network").exists()
    wait_for(lambda: not processes_using(job_dir), "every role to end", 10)
    fresh = shard(50, 9)
    with Server(f"--model_base_path={job_dir}/export/final") as server:
        served = Client(server.grpc).predict(pd.DataFrame({"sensors": list(fresh["sensors"])}))
    assert np.corrcoef(served["prediction"], fresh["rise"])[0, 1] > 0.85


@slow
@pytest.mark.parametrize(("engine", "package"), [("spark", "pyspark"), ("ray", "ray")])
def test_launch_starts_a_local_engine(tmp_path, engine, package):
    pytest.importorskip(package)
    script = (
        "import estrata, os, sys; assert 'estrata.lifecycle.swap' in sys.modules; "
        "os.environ['TF_CPP_MIN_LOG_LEVEL'] = '3'; "
        "assert not estrata.is_chief() or __import__('tensorflow', globals()).contrib.crf; "
        "print(estrata.current_role(), "
        "os.environ['TF_CONFIG'].count('127.0.0.1'))"
    )
    done = estrata(
        "launch",
        "--tf1",
        "--engine",
        engine,
        "--ps",
        1,
        "--log-dir",
        tmp_path,
        "--",
        sys.executable,
        "-c",
        script,
        cwd=tmp_path,
    )
    assert "chief 2" in done.stdout
    assert "never called Estimator.train" in done.stdout + done.stderr
    lines = {line for log in tmp_path.glob("*.log") for line in logged(log).splitlines()}
    assert lines >= {"chief 2", "ps-0 2", "evaluator 2"}
