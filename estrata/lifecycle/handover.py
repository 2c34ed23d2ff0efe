"""Delivers a job's results to Vertex AI: the model in AIP_MODEL_DIR, and a trial's metric.

The chief does this before it exits, because Vertex AI then ends the job.
"""

import hashlib
import json
import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from estrata import storage
from estrata.errors import EstrataError
from estrata.lifecycle.cluster import is_chief

MODEL_DIR, CHECKPOINT_DIR, TRIAL = "AIP_MODEL_DIR", "AIP_CHECKPOINT_DIR", "CLOUD_ML_TRIAL_ID"
# `estrata cloud` sets these for a tuning job of the user's own module.
METRIC, JOB_DIR_FLAG = "ESTRATA_TUNING_METRIC", "ESTRATA_JOB_DIR_FLAG"
_GRAPH_FILE = "saved_model.pb"
_COPY_MARKER = ".estrata-copy.json"  # Holds the digest of the graph that estrata copied.


class _LastCall(NamedTuple):
    model_dir: str
    metrics: Mapping[str, Any]
    exports: Sequence[Any]
    is_evaluation: bool = False


_last_call = _LastCall("", {}, [])
_script_exports: list[bytes] = []


def copy_model(export: str, folder: str) -> None:
    """Replaces a folder's model. The old graph is removed first, so a mix of two never loads."""
    storage.remove(os.path.join(folder, _GRAPH_FILE))
    storage.copy_model(export, folder)


def report(values: Mapping[str, Any], global_step: int, metric: str | None) -> None:
    """Reports `metric` to the tuning service, or every value if `metric` is None."""
    import hypertune

    if metric and metric not in values:
        known = ", ".join(values) or "none"
        raise EstrataError(f"cloud.tuning.metric is {metric}, but this job reports {known}.")
    reporter = hypertune.HyperTune()
    for name in [metric] if metric else values:
        reporter.report_hyperparameter_tuning_metric(name, values[name], global_step)


def trial_arguments() -> list[str]:
    """The flag that gives a program its trial's folder, which is known only at run time."""
    flag, folder = os.environ.get(JOB_DIR_FLAG), os.environ.get(CHECKPOINT_DIR)
    return [flag, folder.rstrip("/")] if flag and folder else []


def record_call(model_dir: str, metrics: Mapping[str, Any] | None, exports: Sequence[Any]) -> None:
    global _last_call
    _last_call = _LastCall(model_dir, dict(metrics or {}), list(exports))


def record_evaluation(model_dir: str, metrics: Mapping[str, Any]) -> None:
    """Takes a trial's metric from `evaluate`, unless `train_and_evaluate` has supplied one."""
    global _last_call
    if not _last_call.model_dir or _last_call.is_evaluation:
        _last_call = _LastCall(model_dir, dict(metrics), [], is_evaluation=True)


def record_export(original: Any, *arguments: Any, **keywords: Any) -> bytes:
    """Wraps the script's own exports: many scripts use no exporter, and export at the end."""
    _script_exports.append(original(*arguments, **keywords))
    return _script_exports[-1]


def _earlier_exports() -> list[str]:
    """The exports on disk, newest first. A BestExporter may export nothing at the end."""
    if not _last_call.model_dir:
        return []
    base = os.path.join(_last_call.model_dir, "export")
    by_version = []
    for exporter in storage.list_folder(base):
        versions = filter(str.isdecimal, storage.list_folder(os.path.join(base, exporter)))
        by_version += [
            (int(version), os.path.join(base, exporter, version)) for version in versions
        ]
    return [path for _, path in sorted(by_version, reverse=True)]


def _final_export() -> str | None:
    for export in [*_last_call.exports, *reversed(_script_exports), *_earlier_exports()]:
        is_path = isinstance(export, bytes | str | os.PathLike)
        if is_path and storage.exists(os.path.join(os.fsdecode(export), _GRAPH_FILE)):
            return os.fsdecode(export)
    return None


def _graph_digest(folder: str) -> str:
    return hashlib.sha256(storage.read_bytes(os.path.join(folder, _GRAPH_FILE))).hexdigest()


def _deliver_model(folder: str) -> str:
    marker = os.path.join(folder, _COPY_MARKER)
    has_model = storage.exists(os.path.join(folder, _GRAPH_FILE))
    if has_model and storage.read_json(marker) != _graph_digest(folder):
        return f"{folder} holds a model that the program put there, which is left as it is."
    if (export := _final_export()) is None:
        return f"The program exported nothing to {folder}. Give its EvalSpec a FinalExporter."
    # Otherwise an interruption would leave an old graph that looks like the program's own.
    storage.remove(os.path.join(folder, _GRAPH_FILE))
    storage.write_json(marker, _graph_digest(export))
    copy_model(export, folder)
    return f"Copied {export} to {folder}."


def _has_reported(metric: str | None) -> bool:
    import hypertune

    path = hypertune.HyperTune().metric_path
    lines = storage.read_bytes(path).splitlines() if storage.exists(path) else []
    return any(metric is None or metric in json.loads(line) for line in lines)


def _deliver_metric(metric: str | None) -> None:
    metrics = _last_call.metrics
    values = {name: x for name, x in metrics.items() if isinstance(x, numbers.Real)}
    # A program that imports hypertune may report under a name of its own, from another role.
    reports_elsewhere = "hypertune" in sys.modules and metric not in values
    if not reports_elsewhere and not _has_reported(metric):
        report(values, int(metrics.get("global_step", 0)), metric)


def finish_program() -> None:
    """Delivers the model and the metric after a successful program, unless the program did so."""
    if (folder := os.environ.get(MODEL_DIR)) and is_chief():
        print(f"estrata: {_deliver_model(folder)}", file=sys.stderr, flush=True)
    if os.environ.get(TRIAL) and is_chief():
        _deliver_metric(os.environ.get(METRIC))
