"""How a job's training differs from that of the job which a folder holds."""

import hashlib
import os
from typing import Any

from estrata import storage
from estrata.errors import JobError
from trainer.data.preparation import provenance
from trainer.runs.unused_settings import unused_in_training
from trainer.settings import Job

FINAL = "eval.final"
_SAMPLE_SETTINGS = ("eval.sample_size", "eval.slices", "eval.strata", provenance.REDRAWING)
# They change the export's `prediction`, and what is measured, but not the weights.
DECISION_SETTINGS = ("data.positive", "eval.threshold")


def _training_settings(job: Job) -> dict[str, Any]:
    shaping: Any = {
        "train": True,
        "model": True,
        "eval": {"stop_after", "threshold", "final"},
        "data": {"positive"},
    }
    settings = job.model_dump(mode="json", include=shaping, exclude_defaults=True)
    settings.get("model", {}).pop("warm_start", None)  # The manifest knows it by its weights.
    if job.model.model_fn:  # The folder that holds the user's file may move.
        settings["model"]["model_fn"] = os.path.basename(job.model.model_fn)
    return settings


def harmless_settings(job: Job) -> list[str]:
    """Those that cannot change the model."""
    always = ["train.steps_per_run", FINAL, *DECISION_SETTINGS]
    if job.eval.stop_after:  # The sample, at each checkpoint, decides when training stops.
        return always
    return [*always, "train.checkpoint_steps", *_SAMPLE_SETTINGS]


def model_digest(job: Job) -> str | None:
    if not (source := job.model.file):
        return None
    if not storage.exists(source):
        raise JobError(f"model.model_fn: no such file: {source}")
    return hashlib.sha256(storage.read_bytes(source)).hexdigest()


def training_changes(stored: Job, stored_digest: str | None, job: Job) -> list[str]:
    changed = provenance.changed_settings(_training_settings(stored), _training_settings(job))
    found = provenance.apart_from(changed, unused_in_training(job))
    is_same_file = stored_digest == model_digest(job)
    if not is_same_file and not provenance.apart_from(found, harmless_settings(job)):
        found.append("the file of model.model_fn has changed")
    return found
