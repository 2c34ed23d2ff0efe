"""Loading a job file: its overrides, its paths, and what to say of a mistake in it."""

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
from trainer.settings.text import as_text, override, settings_in


def _keys(section: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + (field.alias or name))
        for inner in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                keys += _keys(inner, f"{prefix}{name}.")
    return keys


def _explain(problem: Any) -> str:
    where = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        section, _, key = where.rpartition(".")
        known = _keys(Job)
        if elsewhere := [name for name in known if name.rpartition(".")[2] == key]:
            return f"unknown key {where!r}. Did you mean {elsewhere[0]!r}?"
        siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section]
        return f"unknown key {where!r}. {suggest(key, siblings, 'keys there')}"
    if problem["type"] == "missing":
        return f"{where} is required."
    if problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}.".removeprefix(": ")
    if problem["type"] == "model_type":
        return f"{where} must hold keys and values, not {problem['input']!r}."
    return f"{where}: {problem['msg'].lower()}, not {problem['input']!r}."


def validate(settings: dict[str, Any], source: str = "job") -> Job:
    try:
        return Job.model_validate(settings)
    except pydantic.ValidationError as error:
        # A misspelt key also makes the right one missing; the suggestion says more.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise JobError(f"{source}: {_explain(problems[0])}") from None


def read_settings(path: str) -> dict[str, Any]:
    """A job file's settings as they are written."""
    if not storage.exists(path) or storage.is_folder(path):
        raise JobError(f"No such job file: {path}. `estrata init DATA --label COLUMN` writes one.")
    settings = settings_in(storage.read_bytes(path), path)
    if not isinstance(settings, dict):
        raise JobError(f"{path} is not a job file: it needs at least data.train and data.label.")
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
    """Reads a job file, applies `section.key=value` overrides, and makes its paths absolute."""
    settings = read_settings(path)
    for assignment in overrides:
        override(settings, assignment)
    if "data" not in settings and "module" in (settings.get("cloud") or ()):
        raise JobError(
            f"{path} has no data section: it is for `estrata cloud`. To run cloud.module here, "
            "use `estrata launch -- python -m MODULE`."
        )
    job = validate(settings, path)
    resolve = functools.partial(_resolve, path)
    paths = {name: tuple(map(resolve, getattr(job.data, name))) for name in ("train", "eval")}
    model = job.model
    if model.model_fn and model.file:
        model = model.model_copy(update={"model_fn": resolve(model.model_fn)})
    if model.warm_start:
        model = model.model_copy(update={"warm_start": resolve(model.warm_start)})
    return job.model_copy(update={"data": job.data.model_copy(update=paths), "model": model})


def dump_job(job: Job) -> str:
    return as_text(job.model_dump(mode="json", exclude_defaults=True))


def setting_named(name: str) -> str:
    """The full name of a setting, given that or its last part, as tuning parameters spell it."""
    name = name.replace("-", "_")
    keys = [key for key in _keys(Job) if not key.startswith(("cloud", "search"))]
    if name in keys or name.startswith("model.params."):
        return name
    if len(matches := [key for key in keys if key.endswith(f".{name}")]) == 1:
        return matches[0]
    raise JobError(f"{name!r} is not a setting. {suggest(name, keys, 'settings')}")


def load_cloud(path: str, overrides: Sequence[str] = ()) -> Cloud:
    """The `cloud` section alone, which is all that a job needs to run the user's own module."""
    written = read_settings(path)
    for assignment in overrides:
        override(written, assignment)
    settings = {}
    if "trainingInput" not in written:  # Any other unknown section is a misspelt one.
        settings = {name: value for name, value in written.items() if name not in Job.model_fields}
    settings |= {"data": {"train": "-", "label": "-"}, "cloud": written.get("cloud", {})}
    cloud = validate(settings, path).cloud
    if not cloud.package:
        return cloud
    return cloud.model_copy(update={"package": tuple(_resolve(path, p) for p in cloud.package)})
