"""`estrata cloud`: from a job file to the specifications and calls of `cloudml`."""

import io
import os
import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import yaml

from cloudml import legacy, specs
from cloudml.errors import CloudError
from cloudml.package import build_sdist
from estrata import storage
from estrata.process.extras import require
from trainer.commands import terminal
from trainer.data.files.finding import find_files
from trainer.data.files.formats import partition_folders
from trainer.evaluation.metrics import METRICS
from trainer.job import Job, dump_job, load_job, setting_named, validate_cloud_overrides
from trainer.runs.honoured import idle_in_training, refuse_idle


class _Staging(NamedTuple):
    """The job as replicas will see it, and the local files that it needs, by their URIs."""

    job: Job
    files: dict[str, str]


def _default_name(job_file: str) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", os.path.basename(job_file).rpartition(".")[0].lower()).strip(
        "-"
    )
    return (stem[:30] if stem[:1].isalpha() else "job") + time.strftime(
        "-%Y%m%d-%H%M%S", time.gmtime()
    )


def _load(job_file: str, overrides: Sequence[str]) -> Job:
    job = load_job(job_file, overrides)
    tuned = job.cloud.tuning.parameters if job.cloud.tuning else {}
    refuse_idle(job, idle_in_training(job), map(setting_named, tuned))
    if job.tracking and urlsplit(job.tracking.mlflow).password:
        raise CloudError(
            "tracking.mlflow holds a password, which would be stored with the job. Give "
            "replicas MLflow's own variables instead."
        )
    return job


def _uploaded_name(number: int, path: str) -> str:
    return "/".join([*partition_folders(path), f"{number:05d}-{os.path.basename(path)}"])


def _stage(job: Job, folder: str, upload_data: bool) -> _Staging:
    files, data = dict[str, str](), {}
    for role in ("train", "eval"):
        paths = list(getattr(job.data, role))
        # /gcs is where Vertex AI mounts buckets.
        local = [
            path for path in paths if not storage.is_remote(path) and not path.startswith("/gcs/")
        ]
        if local and not upload_data:
            raise CloudError(
                f"data.{role} names the local path {local[0]}, which replicas cannot read. Use "
                "a gs:// path, or submit with --upload-data."
            )
        uploads = {
            f"{folder}/data/{role}/{_uploaded_name(i, path)}": path
            for i, path in enumerate(find_files(local))
        }
        data[role] = (*(path for path in paths if path not in local), *uploads)
        files |= uploads
    model = job.model
    source, _, function = (model.model_fn or "").rpartition(":")
    if source.endswith(".py") and not storage.is_remote(source):
        files[f"{folder}/model_fn.py"] = source
        model = model.model_copy(update={"model_fn": f"{folder}/model_fn.py:{function}"})
    return _Staging(
        job.model_copy(update={"data": job.data.model_copy(update=data), "model": model}), files
    )


def _vertex_spec(job: Job, name: str, kind: str | None) -> tuple[dict[str, Any], str]:
    """The specification, and the folder in which it expects the job file and the package."""
    cloud = job.cloud
    if not cloud.required("output").startswith("gs://"):
        raise CloudError(
            f"On Vertex AI, cloud.output must be a gs:// folder, not {cloud.output!r}."
        )
    output = f"{cloud.required('output').rstrip('/')}/{name}"
    staging = f"{output}/staging"
    arguments = ["--job", f"{staging}/job.yaml"]
    program = specs.Program("trainer.task", arguments, [f"{staging}/{build_sdist()[0]}"])
    if kind == "custom-job" or (kind is None and not cloud.tuning):
        return specs.custom_job(cloud, name, program, output), staging
    tuning = cloud.required("tuning")
    if tuning.metric not in METRICS:
        raise CloudError(
            f"cloud.tuning.metric must be one of {', '.join(METRICS)}, not {tuning.metric!r}."
        )
    goal = tuning.goal or ("minimize" if METRICS[tuning.metric].lower_is_better else "maximize")
    cloud = cloud.model_copy(update={"tuning": tuning.model_copy(update={"goal": goal})})
    return specs.tuning_job(cloud, name, program, output), staging


def _as_yaml(documents: Sequence[Any]) -> str:
    return yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True, width=1000)


def render_spec(
    job_file: str, kind: str | None, name: str | None, overrides: Sequence[str]
) -> tuple[str, list[str]]:
    """Returns YAML, and notes for the user. The file may also be an AI Platform config."""
    if kind not in (None, "custom-job", "tuning-job", "tfjob"):
        raise CloudError(f"--kind is custom-job, tuning-job or tfjob, not {kind!r}.")
    name = name or _default_name(job_file)
    try:
        written = yaml.safe_load(storage.read_bytes(job_file))
    except yaml.YAMLError:
        written = None  # load_job says what is wrong with it.
    if isinstance(written, dict) and isinstance(written.get("trainingInput"), dict):
        if kind == "tfjob":
            raise CloudError("An AI Platform config converts to a Vertex AI job only.")
        spec, notes = legacy.convert(
            written["trainingInput"], name, validate_cloud_overrides(overrides)
        )
        return _as_yaml([spec]), notes
    job = _load(job_file, overrides)
    if kind == "tfjob":
        of_vertex = [f"cloud.{n}" for n in ("tuning", "spot", "timeout_hours", "service_account")]
        refuse_idle(job, dict.fromkeys(of_vertex, "in a TFJob, since it is Vertex AI's"))
        files, model = {}, job.model
        source, _, function = (model.model_fn or "").rpartition(":")
        if source.endswith(".py"):
            files["model_fn.py"] = storage.read_bytes(source).decode()
            model = model.model_copy(update={"model_fn": f"model_fn.py:{function}"})
        files["job.yaml"] = dump_job(job.model_copy(update={"model": model}))
        output = f"{job.cloud.required('output').rstrip('/')}/{name}"
        return _as_yaml(specs.tf_job(job.cloud, name, files, output)), [
            "Every pod must be able to reach the data paths and cloud.output."
        ]
    spec, staging = _vertex_spec(job, name, kind)
    _stage(job, staging, upload_data=False)
    return _as_yaml([spec]), [
        f"The job reads its job file and package from {staging}; `estrata cloud submit` puts "
        "them there."
    ]


def _vertex() -> Any:
    require("google.cloud.aiplatform_v1", "vertex")
    from cloudml import vertex

    return vertex


def submit(
    job_file: str,
    name: str | None,
    overrides: Sequence[str],
    upload_data: bool,
    dry_run: bool,
    emulator: str | None,
) -> None:
    job = _load(job_file, overrides)
    name = name or _default_name(job_file)
    spec, folder = _vertex_spec(job, name, None)
    staging = _stage(job, folder, upload_data)
    (package, content) = build_sdist()
    vertex = _vertex().Vertex(job.cloud.required("project"), job.cloud.required("region"), emulator)
    _vertex().as_message(spec)
    written = {f"{folder}/{package}": content, f"{folder}/job.yaml": dump_job(staging.job).encode()}
    if dry_run:
        print(
            _as_yaml([spec])
            + "".join(f"# Would upload {uri}\n" for uri in [*written, *staging.files]),
            end="",
        )
        return
    for uri, path in staging.files.items():
        with storage.open_read(path) as file:
            vertex.upload(file, uri)
    for uri, data in written.items():
        vertex.upload(io.BytesIO(data), uri)
    job_name = vertex.submit(spec)
    terminal.say(f"Submitted {job_name}\nOutput: {os.path.dirname(folder)}")
    terminal.say(f"Next: {terminal.command('cloud', 'status', job_name)}")


def show_status(name: str, emulator: str | None) -> None:
    job = _vertex().Vertex.of_job(name, emulator).status(name)
    state = job.state.name.removeprefix("JOB_STATE_").lower()
    if state in ("failed", "expired"):
        raise CloudError(f"{job.display_name} has {state}: {job.error.message}")
    terminal.say(f"{job.display_name}: {state}")
    for trial in getattr(job, "trials", []):
        settings = ", ".join(f"{p.parameter_id}={p.value}" for p in trial.parameters)
        measured = ", ".join(
            f"{m.metric_id} {terminal.number(m.value)}" for m in trial.final_measurement.metrics
        )
        terminal.say(f"  trial {trial.id}: {measured or trial.state.name.lower()} ({settings})")


def cancel(name: str, emulator: str | None) -> None:
    _vertex().Vertex.of_job(name, emulator).cancel(name)
    terminal.say(f"Asked Vertex AI to cancel {name}")


def deploy(
    model: str,
    staging: str,
    project: str,
    region: str,
    name: str,
    image: str,
    endpoint: str | None,
    machine_type: str,
    replicas: int,
    emulator: str | None,
) -> None:
    from serving.saved_model import SavedModel
    from trainer.prediction.predict import find_export

    if not staging.startswith("gs://"):
        raise CloudError(f"--staging must be a gs:// folder, not {staging!r}.")
    export = find_export(model)
    vertex = _vertex().Vertex(project, region, emulator)
    if "serving_default" not in SavedModel(export).signatures:
        raise CloudError(f"{export} has no serving_default signature, which Vertex AI needs.")
    artifact = f"{staging.rstrip('/')}/{name}-{time.time_ns()}"
    # Google's images want the model itself; plain TF Serving wants numbered versions.
    target = artifact if "/vertex-ai/prediction/" in image else f"{artifact}/1"
    for file in storage.files_under(export):
        with storage.open_read(os.path.join(export, file)) as content:
            vertex.upload(content, f"{target}/{file}")
    terminal.say(f"Uploaded the model to {target}. Deploying takes several minutes.")
    terminal.say(
        f"Serving on {vertex.deploy(artifact, name, image, endpoint, machine_type, replicas)}"
    )
    terminal.say(
        "Models deployed there earlier now get no traffic, but are billed until you undeploy them."
    )
