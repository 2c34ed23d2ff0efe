"""How a job's training settings differ from those stored in its folder."""

import hashlib
import os
from typing import Any

from estrata import storage
from estrata.errors import JobError
from trainer.data.changes import Change, OtherChange, changed_settings, excluding
from trainer.data.preparation import provenance
from trainer.runs.unused_settings import unused_in_training
from trainer.settings import Job

FINAL = "eval.final"
_SAMPLE_SETTINGS = ("eval.sample_size", "eval.slices", "eval.strata", provenance.REDRAWING)
# These change the export's `prediction` and the metrics, but not the weights.
DECISION_SETTINGS = ("data.positive", "eval.threshold")


def _training_settings(job: Job) -> dict[str, Any]:
    included: Any = {
        "train": True,
        "model": True,
        "eval": {"stop_after", "threshold", "final"},
        "data": {"positive"},
    }
    settings = job.model_dump(mode="json", include=included, exclude_defaults=True)
    settings.get("model", {}).pop("warm_start", None)  # It is compared by its weights' digest.
    if job.model.model_fn:  # The folder that holds the user's file may move.
        settings["model"]["model_fn"] = os.path.basename(job.model.model_fn)
    return settings


def harmless_settings(job: Job) -> list[str]:
    """The settings that can change without invalidating a trained model."""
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


def training_changes(stored: Job, stored_digest: str | None, job: Job) -> list[Change]:
    changed = changed_settings(_training_settings(stored), _training_settings(job))
    found = excluding(changed, unused_in_training(job))
    is_same_file = stored_digest == model_digest(job)
    if not is_same_file and not excluding(found, harmless_settings(job)):
        found.append(OtherChange("the file of model.model_fn has changed"))
    return found
