"""Reads a job folder's result files, and checks that they are complete."""

import os
from typing import Any

import pydantic

from estrata import storage
from estrata.errors import JobError
from trainer.data.manifest import reject_newer

SETTINGS = "settings.yaml"
RESULT = "result.json"
REPORT = "report.html"
FULL_RESULT = "result-full.json"


class _Estimate(pydantic.BaseModel):
    value: float
    low: float
    high: float


class _Baseline(pydantic.BaseModel):
    predicts: str
    metrics: dict[str, _Estimate]


class _FullResult(pydantic.BaseModel):
    metrics: dict[str, _Estimate] = pydantic.Field(min_length=1)
    format: int
    export_dir: str
    rows: dict[str, int]
    baseline: _Baseline
    slices: dict[str, Any]


class _Result(_FullResult):
    task: str
    labels: list[str]
    global_step: int
    drift: Any


def _is_valid(model: type[pydantic.BaseModel], stored: Any) -> bool:
    try:
        model.model_validate(stored)
    except pydantic.ValidationError:
        return False
    return True


def is_full_result(stored: Any) -> bool:
    return _is_valid(_FullResult, stored)


def is_result(stored: Any) -> bool:
    return _is_valid(_Result, stored) and {"train", "eval", "sample"} <= stored["rows"].keys()


def stored_json(folder: str, name: str) -> Any:
    """Reads a JSON file. Returns None for a missing or damaged file, a link or a folder."""
    path = os.path.join(folder, name)
    return storage.read_json(path) if storage.is_plain_file(path) else None


def read_result(job_dir: str) -> dict[str, Any] | None:
    """Returns `result.json`, or None if it is missing or damaged, or its export is gone."""
    result: dict[str, Any] = stored_json(job_dir, RESULT)
    reject_newer(result, job_dir)
    if not is_result(result):
        return None
    graph = os.path.join(job_dir, result["export_dir"], "saved_model.pb")
    return result if storage.exists(graph) else None


def require_result(job_dir: str) -> dict[str, Any]:
    if result := read_result(job_dir):
        return result
    path = os.path.join(job_dir, RESULT)
    if storage.exists(path) and not is_result(stored_json(job_dir, RESULT)):
        raise JobError(
            f"{path} is damaged, or is not the result of a run. Move it away, and `estrata run` "
            "with this --job-dir makes it again."
        )
    raise JobError(f"{job_dir} holds no finished run. Run `estrata run` with this --job-dir first.")
