"""Connects a replica to Vertex AI: its output folders, TensorBoard and tuning reports."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from estrata import storage
from estrata.errors import JobError
from estrata.lifecycle import handover
from trainer.runs.recognition import list_matching
from trainer.settings import Job

_MIRROR_SECS = 30


def job_dir(given: str | None) -> str:
    """Returns the replica's job folder. Each tuning trial gets a subfolder of a given one."""
    if given:
        return os.path.join(given, os.environ.get(handover.TRIAL, ""))
    if folder := os.environ.get(handover.CHECKPOINT_DIR):
        return folder
    raise JobError("Give --job-dir, or run where AIP_CHECKPOINT_DIR is set.")


def _copy_events(folder: str, copied: dict[str, int]) -> None:
    if not (target := os.environ.get("AIP_TENSORBOARD_LOG_DIR")):
        return
    for source, run in ((folder, "train"), (os.path.join(folder, "eval"), "eval")):
        for name in list_matching(source, "", r"events\.out\..*"):
            path = os.path.join(source, name)
            if (size := storage.stat(path).size) != copied.get(path):
                storage.copy(path, os.path.join(target, run, name))
                copied[path] = size


@contextlib.contextmanager
def mirroring_events(folder: str) -> Iterator[None]:
    """Keeps Vertex AI TensorBoard's folder up to date while the job runs."""
    done, copied = threading.Event(), dict[str, int]()

    def mirror() -> None:
        while not done.wait(_MIRROR_SECS):
            with contextlib.suppress(OSError):  # A later copy makes up for a failed one.
                _copy_events(folder, copied)

    thread = threading.Thread(target=mirror, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    _copy_events(folder, copied)


def check_model_dir() -> None:
    """Raises an error if AIP_MODEL_DIR holds a model that estrata did not export."""
    folder = os.environ.get(handover.MODEL_DIR)
    if not folder or not storage.exists(os.path.join(folder, "saved_model.pb")):
        return
    if not storage.exists(os.path.join(folder, "assets.extra", "estrata.json")):
        raise JobError(
            f"AIP_MODEL_DIR, {folder}, holds a saved_model.pb that is not estrata's. Move it "
            "away, or choose another output folder."
        )


def hand_over(job: Job, folder: str, result: Mapping[str, Any]) -> None:
    """Copies the export to AIP_MODEL_DIR, and reports a tuning trial's metrics."""
    if model_dir := os.environ.get(handover.MODEL_DIR):
        handover.copy_model(os.path.join(folder, result["export_dir"]), model_dir)
    if os.environ.get(handover.TRIAL):
        values = {name: metric["value"] for name, metric in result["metrics"].items()}
        metric = job.cloud.tuning.metric if job.cloud.tuning else None
        handover.report(values, result["global_step"], metric)
