"""Specifications, and the real SDK against a loopback stand-in."""

import base64
import io
import json
import re
import shutil
import sys
import tarfile

import pytest
import yaml

from cloudml.package import build_package
from estrata.errors import CloudError, JobError
from serving.missing_marker import with_marker
from tests.support import ROOT, estrata, export_of, run, trips, write_job
from trainer.commands import cloud
from trainer.job import dump_job, load_job
from trainer.runs.cloud import render_spec

slow = pytest.mark.slow
CLOUD = {"project": "p", "region": "r1", "output": "gs://bucket/runs", "image": "registry/estrata"}
TUNING = {
    "metric": "r2",
    "parameters": {
        "train.learning_rate": {"min": 0.001, "max": 0.1, "scale": "log"},
        "batch_size": {"values": [32, 64]},
    },
}


@pytest.fixture
def job_file(tmp_path):
    return str(write_job(tmp_path, data={"train": "gs://bucket/trips-*.csv"}, cloud=CLOUD))


@pytest.fixture
def own_job(tmp_path):
    """Its package is a bare folder, which takes no time to build."""
    shutil.copytree(ROOT / "examples/cloud_ml/trainer", tmp_path / "own/trainer")
    own = {"package": "trainer", "module": "trainer.task", "args": ["--train-steps", 10]}
    (tmp_path / "own/job.yaml").write_text(yaml.safe_dump({"cloud": CLOUD | own}))
    return str(tmp_path / "own/job.yaml")


def rendered(job_file, *overrides, kind=None):
    return list(yaml.safe_load_all(render_spec(job_file, kind, "n", overrides)[0]))


def first_container(job_file, *overrides):
    (job,) = rendered(job_file, *overrides)
    pool = job.get("jobSpec", job.get("trialJobSpec"))["workerPoolSpecs"][0]
    return pool.get("containerSpec") or pool["pythonPackageSpec"]


def parsed(job_file, *overrides):
    pytest.importorskip("google.cloud.aiplatform_v1")
    from cloudml.vertex import as_message

    return as_message(yaml.safe_load(render_spec(job_file, None, "n", overrides)[0]))


@slow
@pytest.mark.parametrize(
    ("overrides", "counts"),
    [
        ([], [1, 0, 0, 1]),
        (["cloud.workers=3", "cloud.ps=2"], [1, 3, 2, 1]),
        (["cloud.workers=3", "cloud.evaluator=false"], [1, 3]),
    ],
)
def test_roles_are_in_their_pools(job_file, overrides, counts):
    spec = parsed(
        job_file,
        "cloud.machine.accelerator=NVIDIA_TESLA_T4",
        "cloud.spot=true",
        "cloud.timeout_hours=2",
        *overrides,
    ).job_spec
    assert [pool.replica_count for pool in spec.worker_pool_specs] == counts
    assert [pool.machine_spec.accelerator_count for pool in spec.worker_pool_specs] == [
        min(n, 1) * (i < 2) for i, n in enumerate(counts)
    ]
    assert spec.base_output_directory.output_uri_prefix == "gs://bucket/runs/n"
    assert not spec.scheduling.restart_job_on_worker_restart


@slow
def test_a_tuning_job_and_a_prebuilt_image(job_file):
    job = parsed(
        job_file,
        f"cloud.tuning={json.dumps(TUNING)}",
        "cloud.image=us-docker.pkg.dev/vertex-ai/training/tf-cpu.2-15.py310",
    )
    assert job.study_spec.metrics[0].goal.name == "MAXIMIZE"
    assert job.study_spec.parameters[0].scale_type.name == "UNIT_LOG_SCALE"
    assert (
        job.trial_job_spec.worker_pool_specs[0].python_package_spec.python_module == "trainer.task"
    )
    with pytest.raises(JobError, match="Did you mean"):
        parsed(job_file, f"cloud.tuning={json.dumps(TUNING).replace('learning', 'lerning')}")


@slow
def test_an_ai_platform_config_converts(tmp_path):
    old = {
        "scaleTier": "CUSTOM",
        "masterType": "standard_gpu",
        "workerType": "n1-highcpu-16",
        "workerCount": 4,
        "evaluatorType": "standard",
        "evaluatorCount": 1,
        "runtimeVersion": "2.11",
        "jobDir": "gs://b/old",
        "pythonModule": "mine.task",
        "packageUris": ["gs://b/mine.tar.gz"],
        "args": ["--note", "$(HOME)"],
        "hyperparameters": {
            "goal": "MINIMIZE",
            "hyperparameterMetricTag": "loss",
            "maxTrials": 9,
            "params": [{"parameterName": "depth", "type": "INTEGER", "minValue": 1, "maxValue": 5}],
        },
    }
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump({"trainingInput": old}))
    job = parsed(str(path), "cloud.image=registry/mine")
    pools = job.trial_job_spec.worker_pool_specs
    assert [(pool.replica_count, pool.machine_spec.machine_type) for pool in pools] == [
        (1, "n1-standard-8"),
        (4, "n1-highcpu-16"),
        (0, ""),
        (1, "n1-standard-4"),
    ]
    container = pools[0].container_spec
    assert list(container.command[-2:]) == ["/gcs/b/mine.tar.gz", "estrata"]
    assert list(container.args) == ["-m", "mine.task", "--note", "$$(HOME)"]
    assert {variable.name: variable.value for variable in container.env} == {
        "ESTRATA_JOB_DIR_FLAG": "--job-dir",
        "ESTRATA_TUNING_METRIC": "loss",
    }
    assert job.trial_job_spec.base_output_directory.output_uri_prefix.startswith("gs://b/old/study")
    assert (job.max_trial_count, job.study_spec.parameters[0].integer_value_spec.max_value) == (
        9,
        5,
    )
    notes = " ".join(render_spec(str(path), None, "n", ["cloud.image=i"])[1])
    assert "runtimeVersion is not carried over" in notes
    assert "K80" in notes
    tuned = ["cloud.tuning.metric=auc", "cloud.tuning.parameters={depth: {min: 1, max: 2}}"]
    assert parsed(str(path), "cloud.image=i", *tuned).study_spec.metrics[0].goal.name == "MAXIMIZE"


def test_a_tfjob_mounts_its_job_file(job_file, tmp_path):
    config, job = yaml.safe_load_all(
        estrata(
            "cloud", "spec", job_file, "--kind", "tfjob", "--name", "trips", "--set", "cloud.ps=2"
        ).stdout
    )
    replicas = job["spec"]["tfReplicaSpecs"]
    assert {kind: (spec["replicas"], spec["restartPolicy"]) for kind, spec in replicas.items()} == {
        "Chief": (1, "ExitCode"),
        "PS": (2, "ExitCode"),
        "Evaluator": (1, "ExitCode"),
    }
    assert {spec["template"]["spec"]["containers"][0]["name"] for spec in replicas.values()} == {
        "tensorflow"
    }
    (tmp_path / "mounted.yaml").write_text(config["data"]["job.yaml"])
    assert load_job(str(tmp_path / "mounted.yaml")).data == load_job(job_file).data


@slow
def test_submit_status_and_cancel(stand_in, tmp_path):
    job_file = str(write_job(tmp_path, trips(20), cloud=CLOUD))
    with pytest.raises(CloudError, match="--upload-data"):
        cloud.submit(job_file, "n", [], False, False, stand_in.url)
    cloud.submit(job_file, "n", [], True, True, stand_in.url)
    assert not stand_in.objects
    name = estrata(
        "cloud", "submit", job_file, "--name", "n", "--upload-data", "--emulator", stand_in.url
    ).stdout.split()[1]
    (data,) = yaml.safe_load(stand_in.objects["gs://bucket/runs/n/staging/job.yaml"])["data"][
        "train"
    ]
    assert stand_in.objects[data] == (tmp_path / "train.csv").read_bytes()
    assert stand_in.calls["customJobs"]["displayName"] == "n"
    cloud.status(name, stand_in.url)
    cloud.cancel(name, stand_in.url)
    assert "cancel" in stand_in.calls
    stand_in.job |= {"state": "JOB_STATE_FAILED", "error": {"message": "replica 0 exited with 1"}}
    with pytest.raises(CloudError, match="has failed: replica 0"):
        cloud.status(name, stand_in.url)


@slow
@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [("/o", 403, "Cannot upload gs://"), ("Jobs", 429, "Cannot create the job")],
)
def test_a_refused_submission_is_explained(stand_in, job_file, ending, status, message):
    stand_in.failures[ending] = status
    with pytest.raises(CloudError, match=f"{message}.*{status}"):
        cloud.submit(job_file, "n", [], False, False, stand_in.url)
    assert not stand_in.calls


@slow
def test_deploy_makes_an_endpoint_once_and_explains_a_failure(stand_in, finished):
    job_dir = finished("regression") / "run"
    arguments = (
        str(job_dir),
        "p",
        "r1",
        "fares",
        "registry/serve",
        "gs://bucket/models",
        None,
        "n1-standard-2",
        1,
        stand_in.url,
    )
    cloud.deploy(*arguments)
    cloud.deploy(*arguments)
    model = stand_in.calls["upload"]["model"]
    assert stand_in.objects[f"{model['artifactUri']}/1/saved_model.pb"] == with_marker(
        (export_of(job_dir) / "saved_model.pb").read_bytes()
    )
    assert model["containerSpec"]["predictRoute"] == "/v1/models/model:predict"
    assert (len(stand_in.endpoints), stand_in.calls["deployModel"]["trafficSplit"]) == (
        1,
        {"0": 100},
    )
    stand_in.failures[":deployModel"] = "operation"
    with pytest.raises(CloudError, match=r"registered model .*models/7.*never became ready"):
        cloud.deploy(*arguments)


@pytest.mark.parametrize(
    ("overrides", "after"),
    [
        ([], ["--train-steps", "10", "--job-dir", "gs://bucket/runs/n/checkpoints"]),
        (["cloud.args=--job_dir=gs://b/x 'a b'"], ["--job_dir=gs://b/x", "a b"]),
        (["cloud.args=", "cloud.job_dir_flag=-o"], ["-o", "gs://bucket/runs/n/checkpoints"]),
        (["cloud.args=[007, 1e3]", "cloud.job_dir_flag=none"], ["007", "1e3"]),
    ],
)
def test_an_own_module_is_told_its_folder_once(own_job, overrides, after):
    assert first_container(own_job, *overrides)["args"] == ["-m", "trainer.task", *after]


def test_googles_image_installs_estrata_and_then_the_users_packages(own_job):
    image = "cloud.image=us-docker.pkg.dev/vertex-ai/training/tf-cpu.2-15.py310"
    code = first_container(own_job, image, "cloud.package=[trainer, 'gs://b/dependency.whl']")
    names = [uri.rpartition("/")[2] for uri in code["packageUris"]]
    assert names[0].startswith("estrata-")
    assert names[1:] == ["dependency.whl", "trainer-0.tar.gz"]
    assert (code["pythonModule"], code["args"][:2]) == ("estrata", ["-m", "trainer.task"])


def tuning(parameter, **others):
    return f"cloud.tuning={json.dumps({'metric': 'auc', 'parameters': {'x': parameter}} | others)}"


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        (None, [tuning({"min": 0.1, "max": 1}, algorithm="grid")], "grid cannot cover x"),
        (None, [tuning({"min": 0.5, "max": 3, "integer": True})], "whole numbers"),
        (None, [tuning({"values": [1], "min": 0, "max": 1})], "either values, or a min"),
        (None, [tuning({"values": [1]}, metric="lift")], "cloud.tuning.goal"),
        (None, [tuning({"values": [1]}), "cloud.args=--job-dir d"], "share one folder"),
        ("custom-job", [tuning({"values": [1]})], "cloud.tuning does nothing"),
        ("tuning-job", [], "needs cloud.tuning"),
        (None, ["cloud.module="], "cloud.package needs cloud.module"),
        (None, ["cloud.module=trainer/task.py"], "such as trainer.task"),
        (None, ["cloud.package=absent"], "no such file or folder"),
        (None, ["cloud.package=job.yaml"], "must be a folder with"),
        (None, ["cloud.env.TF_CONFIG=x"], "the platform sets TF_CONFIG"),
        (None, ["cloud.env.A-B=x"], "not the name of an environment variable"),
        (None, ["train.epochs=2"], "train.epochs does nothing"),
        ("tfjob", ["cloud.service_account=a@p.iam.gserviceaccount.com"], "Kubernetes service"),
        ("tfjob", ["cloud.package=gs://b/p.tar.gz"], "cannot install"),
    ],
)
def test_a_job_that_would_go_wrong_is_refused(own_job, kind, overrides, message):
    with pytest.raises((CloudError, JobError), match=message):
        rendered(own_job, *overrides, kind=kind)


def test_a_file_with_only_a_cloud_section_leads_run_to_launch(own_job):
    with pytest.raises(JobError, match="estrata launch"):
        load_job(own_job)


def test_variables_reach_replicas_as_text_and_are_in_no_stored_file(job_file):
    setting = "cloud.env.PASSWORD=a$$b$(HOME)$c"
    (variable,) = first_container(job_file, setting)["env"]
    assert variable == {"name": "PASSWORD", "value": "a$$$b$$(HOME)$c"}
    assert "PASSWORD" not in dump_job(load_job(job_file, [setting]))


def test_a_float_with_a_bare_exponent_is_a_number_unless_it_is_quoted(job_file, tmp_path):
    written = ["a=5e-05", "b=-1E3", "c='5e-05'", "d=[1.5e3, e5]"]
    job = load_job(job_file, [f"model.params.{each}" for each in written])
    assert job.model.params == {"a": 0.00005, "b": -1000.0, "c": "5e-05", "d": [1500.0, "e5"]}
    (tmp_path / "again.yaml").write_text(dump_job(job).replace("5.0e-05", "5e-05"))
    assert load_job(str(tmp_path / "again.yaml")).model.params == job.model.params


def test_a_converted_config_keeps_its_folder_and_its_arguments_spelling(tmp_path):
    (path := tmp_path / "config.yaml").write_text(
        "trainingInput: {args: [--rate, 0.00001, --job-dir, 'gs://b/old'], "
        "masterConfig: {imageUri: mine}}"
    )
    arguments = ["--rate", "0.00001", "--job-dir", "gs://b/old"]
    assert first_container(str(path)) == {"imageUri": "mine", "args": arguments}
    swapped = first_container(str(path), "cloud.module=mine.task")
    assert swapped["args"] == ["-m", "mine.task", *arguments]


def test_a_tfjobs_pods_are_valid_and_honour_every_setting(own_job):
    from kubernetes_validate import validate

    config, job = rendered(
        own_job,
        "cloud.machine={type: n1-highmem-8, accelerator: NVIDIA_TESLA_T4}",
        "cloud.spot=true",
        "cloud.timeout_hours=2",
        "cloud.service_account=trainer",
        "cloud.env.A=1",
        kind="tfjob",
    )
    validate(config, "1.31", strict=True)
    assert job["spec"]["runPolicy"]["activeDeadlineSeconds"] == 7200
    pods = {role: each["template"] for role, each in job["spec"]["tfReplicaSpecs"].items()}
    for pod in pods.values():
        validate({"apiVersion": "v1", "kind": "Pod", **pod}, "1.31", strict=True)
        assert pod["metadata"]["annotations"] == {"sidecar.istio.io/inject": "false"}
        assert pod["spec"]["serviceAccountName"] == "trainer"
    common = {
        "node.kubernetes.io/instance-type": "n1-highmem-8",
        "cloud.google.com/gke-spot": "true",
    }
    gpu = {"cloud.google.com/gke-accelerator": "nvidia-tesla-t4"}
    assert pods["Chief"]["spec"]["nodeSelector"] == common | gpu
    assert pods["Evaluator"]["spec"]["nodeSelector"] == common
    (container,) = pods["Chief"]["spec"]["containers"]
    assert container["env"] == [{"name": "A", "value": "1"}]
    assert container["command"][-2:] == ["/etc/estrata/trainer-0.tar.gz", "estrata"]
    archive = io.BytesIO(base64.b64decode(config["binaryData"]["trainer-0.tar.gz"]))
    with tarfile.open(fileobj=archive) as opened:
        assert "trainer-0/trainer/task.py" in opened.getnames()


def test_a_default_tfjob_fits_any_node_and_has_a_deadline(job_file):
    _, job = rendered(job_file, "cloud.machine.accelerator=any", kind="tfjob")
    assert job["spec"]["runPolicy"]["activeDeadlineSeconds"] == 7 * 24 * 3600
    for replica in job["spec"]["tfReplicaSpecs"].values():
        assert "nodeSelector" not in replica["template"]["spec"]


@slow
def test_a_project_that_does_not_build_says_why(tmp_path):
    (tmp_path / "setup.py").write_text("raise SystemExit('no version file')")
    with pytest.raises(CloudError, match="no version file"):
        build_package(str(tmp_path))


@slow
def test_submitting_again_uploads_only_what_has_changed(stand_in, tmp_path):
    job_file = str(write_job(tmp_path, trips(20), data={"eval": "held.zarr"}, cloud=CLOUD))
    (tmp_path / "held.zarr/fare").mkdir(parents=True)
    (tmp_path / "held.zarr/fare/.zarray").write_text("{}")

    def submit():
        stand_in.uploads.clear()
        cloud.submit(job_file, "n", [], True, False, stand_in.url)
        return [uri.removeprefix("gs://bucket/runs/n/staging/") for uri in stand_in.uploads]

    assert "data/eval/00000-held.zarr/fare/.zarray" in submit()
    assert submit() == []
    (tmp_path / "train.csv").write_text((tmp_path / "train.csv").read_text().replace("1", "2"))
    assert submit() == ["data/train/00000-train.csv"]


@slow
def test_two_studies_of_one_name_share_no_folder(stand_in, job_file):
    folders = set()
    for _ in range(2):
        cloud.submit(
            job_file, "n", [f"cloud.tuning={json.dumps(TUNING)}"], False, False, stand_in.url
        )
        spec = stand_in.calls["hyperparameterTuningJobs"]["trialJobSpec"]
        folders.add(folder := spec["baseOutputDirectory"]["outputUriPrefix"])
        assert f"{folder}/staging/job.yaml" in stand_in.objects
    assert len(folders) == 2


IN_MEMORY = """
import sys, tensorflow as tf
from trainer import task
from trainer.runs.finished import FinishedRun
from trainer.runs.results import require_result
from trainer.prediction.predict import predict
from serving.push import push
for name in ("job.yaml", "train.csv"):
    tf.io.gfile.makedirs("ram://bucket")
    tf.io.gfile.copy(name, "ram://bucket/" + name)
assert task.main(["--job", "ram://bucket/job.yaml", "--job-dir", "ram://bucket/run"]) == 0
export = require_result("ram://bucket/run")["export_dir"]
assert FinishedRun("ram://bucket/run").evaluate_fully([])["rows"]["eval"] == 200
assert push("ram://bucket/run/" + export, "ram://bucket/base").version == 1
print(predict("ram://bucket/base", ["ram://bucket/*.csv"], "ram://bucket/out/rows.csv", {}))
"""


@slow
def test_a_whole_job_runs_on_a_file_system_that_only_gfile_can_reach(tmp_path):
    write_job(tmp_path, trips(1000), train={"epochs": 3})
    assert run(sys.executable, "-c", IN_MEMORY, cwd=tmp_path).stdout.split()[-1] == "1000"
    assert {path.name for path in tmp_path.iterdir()} == {"job.yaml", "train.csv"}


def test_the_dataflow_image_has_the_pinned_beam():
    constraints = (ROOT / "constraints.txt").read_text()
    (pinned,) = re.findall(r"apache-beam==(\S+) ; python_full_version >= '3.11'", constraints)
    assert f"_sdk:{pinned} " in (ROOT / "cloudml/docker/Dockerfile.dataflow").read_text()


@slow
@pytest.mark.parametrize(
    ("runtime", "overrides", "flags"),
    [("1.15", [], ["--tf1"]), (1.4, [], ["--tf1"]), ("2.1", [], []), ("1.15", ["tf1=false"], [])],
)
def test_a_runtime_of_tensorflow_1_turns_its_api_on(tmp_path, runtime, overrides, flags):
    old = {"runtimeVersion": runtime, "jobDir": "gs://b/old", "pythonModule": "mine.task"}
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump({"trainingInput": old}))
    job = parsed(str(path), "cloud.image=i", *(f"cloud.{each}" for each in overrides))
    arguments = list(job.job_spec.worker_pool_specs[0].container_spec.args)
    assert arguments[: arguments.index("mine.task")] == [*flags, "-m"]
