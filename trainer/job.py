"""Loads a job file: applies overrides, resolves paths, and explains mistakes."""

import functools
import os
import typing
from collections.abc import Sequence
from typing import Any

import pydantic
from pydantic import BaseModel

from cloudml.settings import Cloud
from estrata import storage
from estrata.errors import JobError, suggest
from trainer.settings import Job
from trainer.settings.text import apply_override, dump_yaml, parse_yaml


def _keys(section: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + (field.alias or name))
        for inner in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                keys += _keys(inner, f"{prefix}{name}.")
    return keys


def _explain(problem: Any) -> str:
    setting = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        section, _, key = setting.rpartition(".")
        known = _keys(Job)
        if elsewhere := [name for name in known if name.rpartition(".")[2] == key]:
            return f"unknown key {setting!r}. Did you mean {elsewhere[0]!r}?"
        siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section]
        return f"unknown key {setting!r}. {suggest(key, siblings, 'keys there')}"
    if problem["type"] == "missing":
        return f"{setting} is required."
    if problem["type"] == "value_error":
        return f"{setting}: {problem['ctx']['error']}.".removeprefix(": ")
    if problem["type"] == "model_type":
        return f"{setting} must hold keys and values, not {problem['input']!r}."
    return f"{setting}: {problem['msg'].lower()}, not {problem['input']!r}."


def validate(settings: dict[str, Any], source: str = "job") -> Job:
    """Builds a `Job`, or raises a `JobError` that starts with `source` and names one mistake."""
    try:
        return Job.model_validate(settings)
    except pydantic.ValidationError as error:
        # A misspelt key also makes the right key missing. Report the misspelling.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise JobError(f"{source}: {_explain(problems[0])}") from None


def read_settings(path: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Returns a job file's settings with the overrides applied, and not yet validated."""
    if not storage.exists(path) or storage.is_folder(path):
        raise JobError(f"No such job file: {path}. `estrata init DATA --label COLUMN` writes one.")
    settings = parse_yaml(storage.read_bytes(path), path)
    if not isinstance(settings, dict):
        raise JobError(f"{path} is not a job file: it needs at least data.train and data.label.")
    for assignment in overrides:
        apply_override(settings, assignment)
    return settings


def _resolve(job_file: str, relative: str) -> str:
    folder = os.path.dirname(storage.absolute(job_file))
    if storage.is_remote(relative):
        storage.require_reachable(relative)
        return relative
    if storage.is_remote(folder) and not os.path.isabs(relative):
        scheme, _, inside = os.path.join(folder, relative).partition("://")
        return f"{scheme}://{os.path.normpath(inside)}"
    return storage.absolute(os.path.join(folder, os.path.expanduser(relative)))


def load_job(path: str, overrides: Sequence[str] = ()) -> Job:
    """Reads and validates a job file, and makes its paths absolute.

    Args:
        path: The job file, local or on `gs://`.
        overrides: Settings to change, each as `section.key=value`, like `--set`.

    Raises:
        JobError: The file is missing, or a setting is wrong. The message names the setting.

    Example:
        >>> job = load_job("job.yaml", ["train.epochs=5"])
        >>> job.train.epochs
        5.0
    """
    settings = read_settings(path, overrides)
    if "data" not in settings and "module" in (settings.get("cloud") or ()):
        raise JobError(
            f"{path} has no data section: it is for `estrata cloud`. To run cloud.module here, "
            "use `estrata launch -- python -m MODULE`."
        )
    job = validate(settings, path)
    resolve = functools.partial(_resolve, path)
    paths = {name: tuple(map(resolve, getattr(job.data, name))) for name in ("train", "eval")}
    model = {}
    if job.model.model_fn and job.model.file:
        model["model_fn"] = resolve(job.model.model_fn)
    if job.model.warm_start:
        model["warm_start"] = resolve(job.model.warm_start)
    return job.updated(data=paths, model=model)


def dump_job(job: Job) -> str:
    return dump_yaml(job.model_dump(mode="json", exclude_defaults=True))


def full_setting_name(name: str) -> str:
    """Expands a tuning parameter such as `learning-rate` to `train.learning_rate`."""
    name = name.replace("-", "_")
    keys = [key for key in _keys(Job) if not key.startswith(("cloud", "search"))]
    if name in keys or name.startswith("model.params."):
        return name
    if len(matches := [key for key in keys if key.endswith(f".{name}")]) == 1:
        return matches[0]
    raise JobError(f"{name!r} is not a setting. {suggest(name, keys, 'settings')}")


def load_cloud(path: str, overrides: Sequence[str] = ()) -> Cloud:
    """Loads only the `cloud` section, which is all that running the user's own module needs."""
    sections = read_settings(path, overrides)
    settings = {}
    if "trainingInput" not in sections:  # Keep unknown sections, so that validation reports them.
        settings = {name: value for name, value in sections.items() if name not in Job.model_fields}
    settings |= {"data": {"train": "-", "label": "-"}, "cloud": sections.get("cloud", {})}
    cloud = validate(settings, path).cloud
    if not cloud.package:
        return cloud
    return cloud.model_copy(update={"package": tuple(_resolve(path, p) for p in cloud.package)})
