"""Vertex AI's job specifications, as plain data in the API's own field names."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from cloudml.settings import Cloud, Parameter, Tuning
from estrata.errors import CloudError


@dataclasses.dataclass(frozen=True)
class Program:
    """The module, arguments and packages that each replica runs on top of its image."""

    module: str | None  # None for the image's own entry point.
    arguments: Sequence[str]
    env: Mapping[str, str]
    estrata: str | None = None  # The URI of the estrata archive to install.
    packages: Sequence[str] = ()


def _escape(text: str) -> str:
    """Escapes dollar signs, since Vertex AI and Kubernetes expand $(NAME) and read $$ as $."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _environment(program: Program) -> dict[str, Any]:
    listed = [{"name": name, "value": _escape(value)} for name, value in program.env.items()]
    return {"env": listed} if listed else {}


def _command(module: str, program: Program) -> list[str]:
    """Returns the command that installs the packages and then runs the module.

    Paths and arguments are passed as positional parameters, so the shell never interprets them.
    """
    steps, packages = [], []
    if program.estrata:  # The image has estrata's build tools, so this needs no network.
        steps.append('pip install --quiet --no-build-isolation "$1" && shift')
        packages.append(program.estrata)
    if count := len(program.packages):
        parameters = " ".join(f'"${{{number + 1}}}"' for number in range(count))
        steps.append(f"pip install --quiet {parameters} && shift {count}")
        packages += program.packages
    if not steps:
        return ["python", "-m", module]
    mounted = [re.sub("^gs://", "/gcs/", package) for package in packages]
    return ["sh", "-c", " && ".join([*steps, 'exec python -m "$@"']), "sh", *mounted, module]


def container_fields(program: Program) -> dict[str, Any]:
    """Returns a container's command, arguments and environment, on Vertex AI or Kubernetes."""
    fields = {}
    if program.module:
        fields["command"] = list(map(_escape, _command(program.module, program)))
    fields["args"] = list(map(_escape, program.arguments))
    return fields | _environment(program)


def _code_spec(image: str, program: Program) -> dict[str, Any]:
    # Google's images install packages themselves.
    if "/vertex-ai/training/" in image and program.estrata:
        spec = {
            "executorImageUri": image,
            "packageUris": [program.estrata, *program.packages],
            "pythonModule": program.module,
            "args": list(program.arguments),
        }
        return {"pythonPackageSpec": spec | _environment(program)}
    return {"containerSpec": {"imageUri": image} | container_fields(program)}


def to_seconds(hours: float) -> int:
    return max(round(hours * 3600), 1)


def _job_spec(cloud: Cloud, program: Program, output: str) -> dict[str, Any]:
    pools: list[dict[str, Any]] = []
    for role, count in cloud.replicas.items():
        machine = cloud.machine_for(role)
        hardware: dict[str, Any] = {"machineType": machine.type}
        if machine.accelerator:
            hardware["acceleratorType"] = machine.accelerator
            hardware["acceleratorCount"] = machine.accelerator_count
        code = _code_spec(cloud.required("image"), program)
        pool = {"machineSpec": hardware, "replicaCount": count, **code}
        pools.append(pool if count else {})
    while not pools[-1]:
        pools.pop()
    # A restarted role rejoins the others, so the whole job need not restart.
    scheduling: dict[str, Any] = {"restartJobOnWorkerRestart": False}
    if cloud.spot:
        scheduling["strategy"] = "SPOT"
    if cloud.timeout_hours:
        scheduling["timeout"] = f"{to_seconds(cloud.timeout_hours)}s"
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


def _check_ranges(tuning: Tuning) -> None:
    for name, parameter in tuning.parameters.items():
        if parameter.values:
            continue
        if tuning.algorithm == "grid" and not parameter.integer:
            raise CloudError(
                f"A grid cannot cover {name}, a range of floats. List its values, or choose "
                "another cloud.tuning.algorithm."
            )
        if parameter.integer and any((bound or 0) % 1 for bound in (parameter.min, parameter.max)):
            raise CloudError(f"{name} is an integer, so its min and max must be whole numbers.")


def tuning_job(cloud: Cloud, name: str, program: Program, output: str) -> dict[str, Any]:
    tuning = cloud.required("tuning")
    _check_ranges(tuning)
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
