"""Vertex AI and Kubeflow job specifications, as plain data in the APIs' own field names."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from cloudml.errors import CloudError
from cloudml.settings import Cloud, Parameter

# The package is "$0" and the arguments are "$@", so neither is ever read as shell text.
_INSTALL_FIRST = 'pip install --quiet --no-deps --no-build-isolation "$0"'
_INSTALL_NEXT = 'pip install --quiet --no-deps "$1" && shift'
_JOB_FOLDER = "/etc/estrata"


@dataclasses.dataclass(frozen=True)
class Program:
    """What each replica runs. Without packages, the image holds the code."""

    module: str
    arguments: Sequence[str]
    packages: Sequence[str] = ()


def _invocation(command: Sequence[str], arguments: Sequence[str]) -> dict[str, list[str]]:
    """Both platforms expand $(NAME) in a container's arguments, unless the sign is doubled."""
    return {
        "command": [word.replace("$(", "$$(") for word in command],
        "args": [word.replace("$(", "$$(") for word in arguments],
    }


def _code(image: str, program: Program) -> dict[str, Any]:
    if "/vertex-ai/training/" in image:  # Google's images install packages themselves.
        spec = {
            "executorImageUri": image,
            "packageUris": list(program.packages),
            "pythonModule": program.module,
        }
        return {"pythonPackageSpec": spec | {"args": list(program.arguments)}}
    command = ["python", "-m", program.module]
    if program.packages:
        mounted = [package.replace("gs://", "/gcs/", 1) for package in program.packages]
        steps = [_INSTALL_FIRST, *(_INSTALL_NEXT for _ in mounted[1:]), 'exec python -m "$@"']
        command = ["sh", "-c", " && ".join(steps), *mounted, program.module]
    return {"containerSpec": {"imageUri": image} | _invocation(command, program.arguments)}


def _job_spec(cloud: Cloud, program: Program, output: str) -> dict[str, Any]:
    pools: list[dict[str, Any]] = []
    for role, count in cloud.replicas.items():
        machine = cloud.machine_of(role)
        hardware: dict[str, Any] = {"machineType": machine.type}
        if machine.accelerator:
            hardware["acceleratorType"] = machine.accelerator
            hardware["acceleratorCount"] = machine.accelerator_count
        code = _code(cloud.required("image"), program)
        pool = {"machineSpec": hardware, "replicaCount": count, **code}
        pools.append(pool if count else {})
    while not pools[-1]:
        pools.pop()
    # All-reduce trainers can only restart together.
    scheduling: dict[str, Any] = {"restartJobOnWorkerRestart": bool(cloud.workers and not cloud.ps)}
    if cloud.spot:
        scheduling["strategy"] = "SPOT"
    if cloud.timeout_hours:
        scheduling["timeout"] = f"{round(cloud.timeout_hours * 3600)}s"
    spec = {
        "workerPoolSpecs": pools,
        "scheduling": scheduling,
        "baseOutputDirectory": {"outputUriPrefix": output},
    }
    return spec | ({"serviceAccount": cloud.service_account} if cloud.service_account else {})


def custom_job(cloud: Cloud, name: str, program: Program, output: str) -> dict[str, Any]:
    return {"displayName": name, "jobSpec": _job_spec(cloud, program, output)}


def _parameter(name: str, parameter: Parameter) -> dict[str, Any]:
    if parameter.values:
        return {"parameterId": name, "categoricalValueSpec": {"values": list(parameter.values)}}
    kind, number = ("integerValueSpec", int) if parameter.integer else ("doubleValueSpec", float)
    bounds = {"minValue": number(parameter.min or 0), "maxValue": number(parameter.max or 0)}
    return {"parameterId": name, kind: bounds, "scaleType": f"UNIT_{parameter.scale.upper()}_SCALE"}


def tuning_job(cloud: Cloud, name: str, program: Program, output: str) -> dict[str, Any]:
    tuning = cloud.required("tuning")
    study: dict[str, Any] = {
        "metrics": [{"metricId": tuning.metric, "goal": tuning.goal.upper()}],
        "parameters": [_parameter(*item) for item in tuning.parameters.items()],
    }
    if tuning.algorithm != "bayesian":
        study["algorithm"] = f"{tuning.algorithm.upper()}_SEARCH"
    return {
        "displayName": name,
        "studySpec": study,
        "maxTrialCount": tuning.max_trials,
        "parallelTrialCount": min(tuning.parallel_trials, tuning.max_trials),
        "trialJobSpec": _job_spec(cloud, program, output),
    }


def tf_job(cloud: Cloud, name: str, files: dict[str, str], output: str) -> list[dict[str, Any]]:
    """A ConfigMap of `files`, which include job.yaml, and the TFJob that mounts it."""
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,48}[a-z0-9])?", name):
        raise CloudError(
            f"A TFJob's name is up to 50 lower-case letters, digits and hyphens, not {name!r}."
        )
    arguments = ["--job", f"{_JOB_FOLDER}/job.yaml", "--job-dir", output]
    replicas = {}
    for role, count in cloud.replicas.items():
        machine = cloud.machine_of(role)
        container = {
            "name": "tensorflow",
            "image": cloud.required("image"),
            **_invocation(["python", "-m", "trainer.task"], arguments),
            "volumeMounts": [{"name": "job", "mountPath": _JOB_FOLDER}],
        }
        if machine.accelerator:
            container["resources"] = {"limits": {"nvidia.com/gpu": machine.accelerator_count}}
        pod = {
            "containers": [container],
            "volumes": [{"name": "job", "configMap": {"name": name}}],
            "terminationGracePeriodSeconds": 120,  # Time for a last checkpoint.
        }
        if count:
            kind = "PS" if role == "ps" else role.capitalize()
            replicas[kind] = {"replicas": count, "restartPolicy": "ExitCode"}
            replicas[kind]["template"] = {"spec": pod}
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": files},
        {
            "apiVersion": "kubeflow.org/v1",
            "kind": "TFJob",
            "metadata": {"name": name},
            "spec": {"runPolicy": {"cleanPodPolicy": "Running"}, "tfReplicaSpecs": replicas},
        },
    ]
