"""Converts a `trainingInput` of AI Platform Training, which has shut down, to `cloud` settings."""

import copy
from collections.abc import Mapping
from typing import Any

from cloudml.settings import Cloud
from estrata.errors import CloudError

_K80 = "NVIDIA_TESLA_K80"
# AI Platform's own machine names: the machine type, and its accelerators.
_MACHINES: dict[str, tuple[Any, ...]] = {
    "standard": ("n1-standard-4",),
    "large_model": ("n1-highmem-8",),
    "complex_model_s": ("n1-highcpu-8",),
    "complex_model_m": ("n1-highcpu-16",),
    "complex_model_l": ("n1-highcpu-32",),
    "standard_gpu": ("n1-standard-8", _K80, 1),
    "complex_model_m_gpu": ("n1-standard-16", _K80, 4),
    "complex_model_l_gpu": ("n1-standard-32", _K80, 8),
    "standard_p100": ("n1-standard-8", "NVIDIA_TESLA_P100", 1),
    "complex_model_m_p100": ("n1-standard-16", "NVIDIA_TESLA_P100", 4),
    "standard_v100": ("n1-standard-8", "NVIDIA_TESLA_V100", 1),
    "large_model_v100": ("n1-highmem-8", "NVIDIA_TESLA_V100", 1),
    "complex_model_m_v100": ("n1-standard-16", "NVIDIA_TESLA_V100", 4),
    "complex_model_l_v100": ("n1-standard-32", "NVIDIA_TESLA_V100", 8),
}
_TIERS: dict[str, dict[str, Any]] = {
    "CUSTOM": {},
    "BASIC": {"masterType": "standard"},
    "BASIC_GPU": {"masterType": "standard_gpu"},
    "STANDARD_1": {
        "masterType": "complex_model_s",
        "workerType": "complex_model_s",
        "workerCount": 4,
        "parameterServerType": "standard",
        "parameterServerCount": 3,
    },
    "PREMIUM_1": {
        "masterType": "complex_model_m",
        "workerType": "complex_model_m",
        "workerCount": 19,
        "parameterServerType": "large_model",
        "parameterServerCount": 11,
    },
}
_ALGORITHMS = {"GRID_SEARCH": "grid", "RANDOM_SEARCH": "random"}
_ROLES = {"master": "chief", "worker": "worker", "parameterServer": "ps", "evaluator": "evaluator"}


def _machine(name: str, config: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    fields = ("type", "accelerator", "accelerator_count")
    machine = dict(zip(fields, _MACHINES.get(name, (name,)), strict=False))
    if given := config.get("acceleratorConfig"):
        machine |= {"accelerator": given["type"], "accelerator_count": given.get("count", 1)}
    if "tpu" in f"{name} {machine.get('accelerator')}".lower():
        raise CloudError("TPU jobs cannot be converted.")
    if machine.get("accelerator") == _K80:
        notes.append("K80 GPUs are retired, so T4s replace them, up to four per machine.")
        machine["accelerator"] = "NVIDIA_TESLA_T4"
        machine["accelerator_count"] = min(int(machine["accelerator_count"]), 4)
    return machine


def _parameter(old: Mapping[str, Any]) -> dict[str, Any]:
    if values := old.get("categoricalValues") or old.get("discreteValues"):
        return {"values": values}
    scale = old.get("scaleType", "NONE").removeprefix("UNIT_").removesuffix("_SCALE").lower()
    return {
        "min": old["minValue"],
        "max": old["maxValue"],
        "integer": old["type"] == "INTEGER",
        "scale": scale.replace("none", "linear"),
    }


def _tuning(old: dict[str, Any]) -> dict[str, Any]:
    return {
        "metric": old.pop("hyperparameterMetricTag", "training/hptuning/metric"),
        "goal": old.pop("goal", "MAXIMIZE").lower(),
        "max_trials": old.pop("maxTrials", 1),
        "parallel_trials": old.pop("maxParallelTrials", 1),
        "algorithm": _ALGORITHMS.get(old.pop("algorithm", ""), "bayesian"),
        "parameters": {each["parameterName"]: _parameter(each) for each in old.pop("params")},
    }


def _settings(old: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Returns `cloud` settings, and pops each field that it converts from `old`."""
    tier = old.pop("scaleTier", "BASIC")
    if tier not in _TIERS:
        raise CloudError(f"The scale tier {tier} cannot be converted.")
    old |= _TIERS[tier]
    counts = {name: int(old.pop(f"{name}Count", 0)) for name in _ROLES}
    configs = {name: old.pop(f"{name}Config", {}) for name in _ROLES}
    types = {name: old.pop(f"{name}Type") for name in _ROLES if f"{name}Type" in old}
    if counts["evaluator"] > 1:
        notes.append("TensorFlow uses one evaluator, so the others are dropped.")
    settings = {
        "workers": counts["worker"],
        "ps": counts["parameterServer"],
        "evaluator": counts["evaluator"] > 0,
        "machines": {
            _ROLES[name]: _machine(kind, configs[name], notes) for name, kind in types.items()
        },
        "image": configs["master"].get("imageUri"),
        "region": old.pop("region", None),
        "service_account": old.pop("serviceAccount", None),
        "output": old.pop("jobDir", None),
        "package": old.pop("packageUris", ()),
        "module": old.pop("pythonModule", None),
        "args": old.pop("args", ()),
    }
    if str(old.get("runtimeVersion")).startswith("1."):
        settings["tf1"] = True
        del old["runtimeVersion"]
    if limit := old.get("scheduling", {}).pop("maxRunningTime", None):
        settings["timeout_hours"] = float(limit.removesuffix("s")) / 3600
    if old.get("hyperparameters"):
        settings["tuning"] = _tuning(old["hyperparameters"])
    return {name: value for name, value in settings.items() if value is not None}


def convert(
    training_input: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[Cloud, list[str]]:
    """Returns the settings, and notes on whatever did not carry over."""
    old: dict[str, Any] = copy.deepcopy(dict(training_input))
    notes: list[str] = []
    try:
        cloud = Cloud(**_settings(old, notes) | dict(overrides))
    except KeyError as error:
        raise CloudError(f"The trainingInput lacks {error}.") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise CloudError(f"The trainingInput cannot be converted: {error}") from None
    if cloud.package and not cloud.module:
        cloud = cloud.model_copy(update={"module": "trainer.task"})
    if not cloud.module:
        notes.append(
            "The config names no module, so the image's own entry point runs, without estrata "
            "and with one --job-dir for all trials. Otherwise, set cloud.package and cloud.module."
        )
    job_dir, others = cloud.split_args()
    if job_dir and cloud.output in (None, job_dir):  # Treat the flag as jobDir.
        cloud = cloud.model_copy(update={"output": job_dir, "args": others})
    for field, value in old.items():
        dropped = [f"{field}.{inner}" for inner in value] if isinstance(value, dict) else [field]
        notes += [f"{each} is not carried over." for each in dropped]
    return cloud, list(dict.fromkeys(notes))
