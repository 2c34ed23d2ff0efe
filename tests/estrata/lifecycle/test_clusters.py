"""Ray and Spark on several machines that have no temporary folder in common."""

import os
import sys

import pytest

from tests.machines import Machines, ray_cluster, spark_cluster
from tests.support import ESTRATA, export_of, logged, result_of, run, trips, write_job

pytestmark = pytest.mark.slow


def job_in(folder):
    return write_job(folder, trips(1000), train={"epochs": 16})


def assert_one_good_model(job_dir):
    result = result_of(job_dir)
    assert [path.parent for path in job_dir.rglob("saved_model.pb")] == [export_of(job_dir)]
    assert result["metrics"]["rmse"]["value"] < 0.5 * result["baseline"]["metrics"]["rmse"]["value"]


def test_ray_nodes_end_with_one_model_in_a_bucket_and_the_driver_has_the_logs(tmp_path, bucket):
    pytest.importorskip("ray")
    job = job_in(tmp_path / "job")
    bucket.put("job", job.parent)
    authority = os.path.dirname(bucket.environment["CURL_CA_BUNDLE"])
    with Machines(tmp_path, [authority]) as machines:
        # No role is on the driver's node, and the three cannot all be on one.
        command = [*ray_cluster(machines, cpus=(0, 2, 1)), *ESTRATA, "run", "--engine", "ray"]
        command += [f"{bucket.url}/job/job.yaml", "--job-dir", f"{bucket.url}/run", "--workers", 1]
        output = run(*command).stdout
    assert_one_good_model(bucket.download("run", tmp_path / "run"))
    (log,) = tmp_path.glob("node-*/estrata-*/chief.log")
    assert log.is_relative_to(tmp_path / "node-2") and log.parent.name in output
    assert "Loss for final step" in logged(log)
    assert all(logged(log.with_name(f"{role}.log")) for role in ("worker-0", "evaluator"))


SPARK_DRIVER = """
import sys, time, estrata
from pyspark.sql import SparkSession
from estrata.engines import Engine
from trainer.commands.__main__ import app
address, job, job_dir, is_dynamic = sys.argv[1:]
settings = {
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.executor.cores": "1",
    "spark.dynamicAllocation.enabled": is_dynamic,
    "spark.dynamicAllocation.maxExecutors": "2",
    "spark.dynamicAllocation.executorIdleTimeout": "1s",
}
spark = SparkSession.builder.master(address).config(map=settings).getOrCreate()
if is_dynamic == "false":
    while spark._jsc.sc().getExecutorIds().size() < 2:
        time.sleep(0.1)
def attempt(*arguments):
    try:
        app(["run", job, "--engine", "spark", *arguments], standalone_mode=False)
    except estrata.EstrataError as error:
        print(error)
attempt("--job-dir", job_dir, "--workers", "1")
attempt("--job-dir", job_dir)
if is_dynamic == "false":
    attempt("--job-dir", "/tmp/own")
print("dynamic:", spark.sparkContext.getConf().get("spark.dynamicAllocation.enabled"))
"""


@pytest.mark.parametrize("is_dynamic", ["false", "true"], ids=["fixed", "dynamic"])
def test_two_spark_executors_end_with_one_model(tmp_path, is_dynamic):
    pytest.importorskip("pyspark")
    job = job_in(shared := tmp_path / "shared")
    with Machines(tmp_path, [shared], {"PYSPARK_PYTHON": sys.executable}) as machines:
        arguments = [spark_cluster(machines), job, shared / "run", is_dynamic]
        output = machines.finish("driver", sys.executable, "-c", SPARK_DRIVER, *arguments)
    assert_one_good_model(shared / "run")
    assert "needs 3 Spark slots" in output
    assert is_dynamic == "true" or "/tmp/own is not shared with 127." in output
    assert f"dynamic: {is_dynamic}" in output
