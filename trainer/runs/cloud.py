"""`estrata cloud`: turns a job file into a Vertex AI or Kubeflow job, using `cloudml`."""

import io
import os
import time
import uuid
from collections.abc import Sequence
from typing import Any

import yaml

from cloudml import kubeflow, specs
from cloudml.package import build_package, build_sdist
from estrata import storage
from estrata.data.files.discovery import find_files
from estrata.data.files.formats import partition_folders
from estrata.errors import CloudError, JobError
from estrata.process.extras import require
from trainer.job import dump_job
from trainer.runs.cloud_job import CloudJob, load_cloud_job, timestamp
from trainer.settings import Job


def _with_model_file(job: Job, path: str) -> Job:
    function = str(job.model.model_fn).rpartition(":")[2]
    return job.updated(model={"model_fn": f"{path}:{function}"})


def _uploads(path: str, uri: str) -> dict[str, str]:
    """Maps URIs to local files. A Zarr store is a folder, and its hidden files are needed too."""
    if not os.path.isdir(path):
        return {uri: path}
    files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    return {f"{uri}/{os.path.relpath(file, path)}": file for file in sorted(files)}


def _is_local(path: str) -> bool:
    # Vertex AI mounts buckets under /gcs.
    return not storage.is_remote(path) and not path.startswith("/gcs/")


def _stage(job: Job, folder: str, upload_data: bool) -> tuple[Job, dict[str, str]]:
    """Returns the job with bucket paths, and the local files to upload, keyed by their URIs."""
    files, data = dict[str, str](), {}
    for role in ("train", "eval"):
        paths = list(getattr(job.data, role))
        local = list(filter(_is_local, paths))
        if local and not upload_data:
            raise CloudError(
                f"data.{role} names the local path {local[0]}, which replicas cannot read. Use "
                "a gs:// path, or submit with --upload-data."
            )
        data[role] = tuple(path for path in paths if path not in local)
        for number, path in enumerate(find_files(local)):
            name = f"{number:05d}-{os.path.basename(path)}"
            uri = "/".join([folder, "data", role, *partition_folders(path), name])
            files |= _uploads(path, uri)
            data[role] += (uri,)
    if (earlier := job.model.warm_start) and _is_local(earlier):
        raise CloudError(
            f"model.warm_start names the local folder {earlier}, which replicas cannot read. Copy "
            "it to a bucket, and use its gs:// path."
        )
    if job.model.file and not storage.is_remote(job.model.file):
        files[f"{folder}/model_fn.py"] = job.model.file
        job = _with_model_file(job, f"{folder}/model_fn.py")
    return job.updated(data=data), files


def _archives(packages: Sequence[str]) -> dict[str, bytes]:
    """Builds the user's local packages, and returns their archives by file name."""
    archives: dict[str, bytes] = {}
    for path in packages:
        if not storage.is_remote(path):
            name, content = build_package(path)
            if name in archives:
                raise CloudError(f"cloud.package gives {name} twice.")
            archives[name] = content
        elif not path.startswith("gs://"):
            raise CloudError(f"cloud.package must be local or a gs:// archive, not {path!r}.")
    return archives


class Submission:
    """A job for Vertex AI and the files to upload. Nothing leaves this machine before `send`."""

    def __init__(self, job: CloudJob, upload_data: bool = False) -> None:
        self._cloud = cloud = job.cloud
        if not (given := cloud.required("output")).startswith("gs://"):
            raise CloudError(f"On Vertex AI, cloud.output must be a gs:// folder, not {given!r}.")
        self.output = job.folder
        if cloud.tuning:  # Every study numbers its trials from 1, and Vertex AI resumes none.
            self.output += f"/study-{timestamp()}-{uuid.uuid4().hex[:4]}"
        self.staging = f"{self.output}/staging"
        self.generated: dict[str, bytes] = {}  # Content by URI.
        self.files: dict[str, str] = {}  # Local paths by URI.
        if job.settings:
            staged, self.files = _stage(job.settings, self.staging, upload_data)
            self._add("job.yaml", dump_job(staged).encode())
        elif upload_data:
            raise CloudError(
                "--upload-data copies a job file's data. Give your own module gs:// paths instead."
            )
        estrata = self._add(*build_sdist()) if job.settings or cloud.module else None
        packages = [path for path in cloud.package if storage.is_remote(path)]
        for name, content in _archives(cloud.package).items():
            packages.append(self._add(f"packages/{name}", content))
        program = job.program(self.staging, job.vertex_job_dir(), estrata, packages)
        make_spec = specs.tuning_job if cloud.tuning else specs.custom_job
        self.spec = make_spec(cloud, job.name, program, self.output)

    def _add(self, name: str, content: bytes) -> str:
        uri = f"{self.staging}/{name}"
        self.generated[uri] = content
        return uri

    def check(self) -> None:
        """Validates the settings as `send` would, without making a request."""
        self._cloud.required("project")
        self._cloud.required("region")
        vertex_api().as_message(self.spec)

    def send(self, emulator: str | None) -> str:
        """Uploads the files, starts the job, and returns its full name."""
        vertex = vertex_api().Vertex(self._cloud.project, self._cloud.region, emulator)
        for uri, path in self.files.items():
            _upload(vertex, path, uri)
        for uri, content in self.generated.items():
            vertex.upload(io.BytesIO(content), uri)
        return vertex.submit(self.spec)


def _tf_job(job: CloudJob) -> list[dict[str, Any]]:
    if job.is_converted:
        raise CloudError("An AI Platform config converts to a Vertex AI job only.")
    if remote := [path for path in job.cloud.package if storage.is_remote(path)]:
        raise CloudError(f"A TFJob's pods cannot install {remote[0]}. Name a local copy of it.")
    files: dict[str, str | bytes] = {**_archives(job.cloud.package)}
    packages = [f"{kubeflow.FOLDER}/{name}" for name in files]
    if settings := job.settings:
        if settings.model.file:
            files["model_fn.py"] = storage.read_bytes(settings.model.file).decode()
            settings = _with_model_file(settings, "model_fn.py")
        files["job.yaml"] = dump_job(settings)
    program = job.program(kubeflow.FOLDER, job.folder, None, packages)
    return kubeflow.tf_job(job.cloud, job.name, program, files)


def as_yaml(documents: Sequence[Any]) -> str:
    return yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True, width=1000)


def render_spec(
    job_file: str, kind: str | None, name: str | None, overrides: Sequence[str]
) -> tuple[str, list[str]]:
    """Returns YAML, and notes for the user. The file may also be an AI Platform config."""
    if kind not in (None, "custom-job", "tuning-job", "tfjob"):
        raise CloudError(f"--kind is custom-job, tuning-job or tfjob, not {kind!r}.")
    job = load_cloud_job(job_file, name, overrides)
    if kind == "tuning-job":
        job.cloud.required("tuning")
    elif kind and job.cloud.tuning:
        raise JobError(f"cloud.tuning does nothing with --kind {kind}. Remove one of them.")
    if kind == "tfjob":
        note = "Every pod must be able to reach the data paths and cloud.output."
        return as_yaml(_tf_job(job)), [*job.notes, note]
    submission, notes = Submission(job), list(job.notes)
    if submission.generated:
        notes.append(
            f"The job needs files in {submission.staging}. `estrata cloud submit` uploads its "
            "files and starts it."
        )
    return as_yaml([submission.spec]), notes


def vertex_api() -> Any:
    """Imports `cloudml.vertex`, which needs the `vertex` extra."""
    require("google.cloud.aiplatform_v1", "vertex")
    from cloudml import vertex

    return vertex


def _upload(vertex: Any, path: str, uri: str) -> None:
    with storage.open_read(path) as file:
        vertex.upload(file, uri)


def upload_model(vertex: Any, export: str, prefix: str, image: str) -> tuple[str, str]:
    """Uploads an export. Returns the folder for Vertex AI to register, and the model's folder."""
    from estrata.prediction.saved_model import SavedModel, read_record
    from serving.missing_marker import with_marker

    def upload(path: str, uri: str) -> None:
        if os.path.basename(path) == "saved_model.pb" and read_record(export):
            vertex.upload(io.BytesIO(with_marker(storage.read_bytes(path))), uri)
        else:
            _upload(vertex, path, uri)

    if "serving_default" not in SavedModel(export).signatures:
        raise CloudError(f"{export} has no serving_default signature, which Vertex AI needs.")
    artifact = f"{prefix}-{time.time_ns()}"
    # Google's images want the model itself; plain TF Serving wants numbered versions.
    target = artifact if "/vertex-ai/prediction/" in image else f"{artifact}/1"
    storage.copy_model(export, target, upload)
    return artifact, target
