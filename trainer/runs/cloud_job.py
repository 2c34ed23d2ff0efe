"""What a cloud job runs: `trainer.task`, the user's own module, or an AI Platform config."""

import dataclasses
import os
import re
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from cloudml import legacy, specs
from cloudml.settings import Cloud
from estrata.errors import CloudError, JobError
from estrata.evaluation.metrics import METRICS
from estrata.lifecycle import handover
from trainer.job import full_setting_name, load_cloud, load_job, read_settings
from trainer.runs.unused_settings import reject_unused, unused_in_training
from trainer.settings import Job


@dataclasses.dataclass(frozen=True)
class CloudJob:
    name: str
    cloud: Cloud
    settings: Job | None = None  # None if the job runs the user's own code.
    notes: Sequence[str] = ()
    is_converted: bool = False  # Whether it came from an AI Platform config.

    @property
    def folder(self) -> str:
        """The job's output folder: `cloud.output`/NAME, or a converted config's own jobDir."""
        output = self.cloud.required("output").rstrip("/")
        return output if self.is_converted else f"{output}/{self.name}"

    def vertex_job_dir(self) -> str | None:
        """Returns the job folder to pass to replicas, or None if they use AIP_CHECKPOINT_DIR."""
        if self.settings or (self.cloud.module and self.cloud.tuning):
            return None
        return self.folder if self.is_converted else f"{self.folder}/checkpoints"

    def program(
        self, files: str, job_dir: str | None, estrata: str | None, packages: Sequence[str]
    ) -> specs.Program:
        """Returns what each replica runs. `files` is the folder that holds its job file."""
        cloud, env = self.cloud, dict(self.cloud.env)
        if self.settings:
            arguments = ["--job", f"{files}/job.yaml"]
            if job_dir:
                arguments += ["--job-dir", job_dir]
            return specs.Program("trainer.task", arguments, env, estrata)
        arguments = list(cloud.args)
        if cloud.job_dir_flag != "none" and cloud.given_job_dir is None:
            if job_dir:
                arguments += [cloud.job_dir_flag, job_dir]
            else:
                env[handover.JOB_DIR_FLAG] = cloud.job_dir_flag
        if not cloud.module:
            return specs.Program(None, arguments, env)
        if cloud.tuning:
            env[handover.METRIC] = cloud.tuning.metric
        arguments = [*(["--tf1"] if cloud.tf1 else []), "-m", cloud.module, *arguments]
        return specs.Program("estrata", arguments, env, estrata, packages)


def timestamp() -> str:
    return time.strftime("%Y%m%d-%H%M%S", time.gmtime())


def _default_name(job_file: str) -> str:
    stem = os.path.basename(job_file).rpartition(".")[0].lower()
    stem = re.sub(r"[^a-z0-9]+", "-", stem).strip("-")
    return f"{stem[:30] if stem[:1].isalpha() else 'job'}-{timestamp()}"


def _with_goal(cloud: Cloud) -> Cloud:
    """Fills in the tuning's goal, if its metric is a known one."""
    if not cloud.tuning or cloud.tuning.goal:
        return cloud
    metric = cloud.tuning.metric
    if metric in METRICS and METRICS[metric].goal != "neither":
        goal = "minimize" if METRICS[metric].lower_is_better else "maximize"
    elif metric in ("loss", "average_loss"):
        goal = "minimize"
    else:
        raise CloudError(f"Set cloud.tuning.goal to say whether to minimize or maximize {metric}.")
    return cloud.model_copy(update={"tuning": cloud.tuning.model_copy(update={"goal": goal})})


def _load_trainer_job(job_file: str, overrides: Sequence[str]) -> Job:
    job = load_job(job_file, overrides)
    tuning = job.cloud.tuning
    tuned = map(full_setting_name, tuning.parameters if tuning else {})
    reject_unused(job, unused_in_training(job), tuned)
    if tuning and tuning.metric not in METRICS:
        known = ", ".join(METRICS)
        raise CloudError(f"cloud.tuning.metric must be one of {known}, not {tuning.metric!r}.")
    if job.tracking and urlsplit(job.tracking.mlflow).password:
        raise CloudError(
            "tracking.mlflow holds a password, which would be stored with the job. Give "
            "replicas MLflow's own variables instead, with cloud.env."
        )
    return job


def _check_own_module(cloud: Cloud, overrides: Sequence[str]) -> None:
    for assignment in overrides:
        if not assignment.startswith(("cloud.", "cloud=")):
            name = assignment.partition("=")[0]
            raise JobError(f"--set {name} does nothing for your own code; only cloud.* applies.")
    if cloud.beam_options:
        raise JobError("cloud.beam_options does nothing for your own code. Remove it.")
    if cloud.module and cloud.tuning and cloud.given_job_dir is not None:
        raise CloudError(
            f"With {cloud.job_dir_flag} among the arguments, all trials would share one folder. "
            "Remove it, and each gets its own under cloud.output."
        )


def _convert(training_input: Any, given: Cloud) -> tuple[Cloud, list[str]]:
    if not isinstance(training_input, dict):
        raise CloudError(f"trainingInput must hold keys and values, not {training_input!r}.")
    overrides = {name: getattr(given, name) for name in given.model_fields_set}
    return legacy.convert(training_input, overrides)


def load_cloud_job(job_file: str, name: str | None, overrides: Sequence[str]) -> CloudJob:
    name = name or _default_name(job_file)
    sections, cloud = read_settings(job_file), load_cloud(job_file, overrides)
    if is_converted := "trainingInput" in sections:
        cloud, notes = _convert(sections["trainingInput"], cloud)
        others = [section for section in sections if section not in ("trainingInput", "cloud")]
        notes += [f"{section} is not carried over." for section in others]
    elif cloud.module:
        others = [section for section in sections if section != "cloud"]
        notes = [f"cloud.module runs your own code, without {section}." for section in others]
    else:
        for setting in ("package", "args", "job_dir_flag", "tf1"):
            if getattr(cloud, setting) != Cloud.model_fields[setting].default:
                raise JobError(f"cloud.{setting} needs cloud.module, such as trainer.task.")
        job = _load_trainer_job(job_file, overrides)
        return CloudJob(name, _with_goal(cloud), job)
    _check_own_module(cloud, overrides)
    return CloudJob(name, _with_goal(cloud), notes=notes, is_converted=is_converted)
