"""Manages a job folder, the `--job-dir` that holds a run's data, checkpoints and results."""

import contextlib
import dataclasses
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from estrata import storage
from estrata.data.files.discovery import find_files
from estrata.errors import JobError
from estrata.lifecycle.coordination.ledger import Ledger
from trainer.data.changes import (
    Change,
    OtherChange,
    changed_settings,
    describe,
    excluding,
    includes,
)
from trainer.data.manifest import Manifest, Prepared
from trainer.data.preparation import provenance
from trainer.job import dump_job, load_job
from trainer.model.plan import make_plan
from trainer.model.thresholds import threshold_rule
from trainer.runs import warm_start
from trainer.runs.ownership import owning
from trainer.runs.recognition import CHECKPOINT_FILE, list_matching
from trainer.runs.results import FULL_RESULT, REPORT, RESULT, SETTINGS, read_result
from trainer.runs.tracking import MLFLOW_RUN
from trainer.runs.unused_settings import reject_unused, unused_in_training
from trainer.settings import Job

_DIGEST = "model_fn.json"
# Regular expressions for the trained model's files, and for TensorBoard's.
_MODEL_FILES = r"checkpoint|model\.ckpt-.*|export/.*"
_EVENT_FILES = r"(eval/)?events\..*"
_FINAL = "eval.final"
_SAMPLE_SETTINGS = (
    "eval.sample_size",
    "eval.slices",
    "eval.group",
    "eval.strata",
    provenance.REDRAWING,
)
# These change the export's `prediction` and the metrics, but not the weights.
_DECISION_SETTINGS = ("data.positive", "eval.threshold")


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


def _harmless_settings(job: Job) -> list[str]:
    """Returns the settings that can change without invalidating a trained model."""
    always = ["train.steps_per_run", _FINAL, *_DECISION_SETTINGS]
    if job.eval.stop_after:  # The sample, at each checkpoint, decides when training stops.
        return always
    return [*always, "train.checkpoint_steps", *_SAMPLE_SETTINGS]


def _model_digest(job: Job) -> str | None:
    if not (source := job.model.file):
        return None
    if not storage.exists(source):
        raise JobError(f"model.model_fn: no such file: {source}")
    return hashlib.sha256(storage.read_bytes(source)).hexdigest()


@dataclasses.dataclass
class JobFolder:
    """A job and its folder. Call `reconcile` and then `prepare`, inside `owned`."""

    job: Job
    path: str
    say: Callable[[str], None] = lambda message: None
    beam_arguments: Sequence[str] = ()

    def __post_init__(self) -> None:
        reject_unused(self.job, unused_in_training(self.job))
        self.path = storage.absolute(self.path).rstrip("/")
        self.prepared = Prepared(self.path)
        self.ledger = Ledger(self.path)
        self.settings_path = os.path.join(self.path, SETTINGS)
        data = self.job.data
        self.files = {"train": find_files(data.train), "eval": find_files(data.eval)}
        for role, paths in self.files.items():
            if any(path.startswith(self.prepared.folder + "/") for path in paths):
                raise JobError(
                    f"data.{role} includes files in the job folder {self.path}. Keep the two apart."
                )
        if shared := [path for path in self.files["eval"] if path in self.files["train"]]:
            raise JobError(
                f"{shared[0]} is in both data.train and data.eval, so the metrics would be too "
                "optimistic."
            )
        if storage.exists(self.path) and not storage.is_folder(self.path):
            raise JobError(f"The job folder {self.path} is a file.")
        self._earlier_folder = warm_start.earlier_folder(self.job)
        own_folder = os.path.realpath(self.path)
        if self._earlier_folder and os.path.realpath(self._earlier_folder) == own_folder:
            raise JobError(
                "model.warm_start names this job's own folder. Choose another --job-dir."
            )

    def _earlier_run(self) -> warm_start.EarlierRun | None:
        folder = self._earlier_folder
        return warm_start.EarlierRun(self.job, folder) if folder else None

    def _data_changes(self) -> list[Change]:
        if not (manifest := self.prepared.manifest()):
            return []
        changes = provenance.changes(manifest, self.job, self.files)
        changes += warm_start.changes(manifest, self.job)
        return excluding(changes, unused_in_training(self.job))

    def _stored_job(self) -> Job | None:
        try:
            return load_job(self.settings_path)
        except JobError:
            return None

    def _training_changes(self) -> list[Change]:
        if (stored := self._stored_job()) is None:
            return [OtherChange(f"its {SETTINGS} is damaged or gone")]
        if self.job.model.members == 1 and stored.model.members is None:
            # `members: 1` is no change if the stored run trained one network by default.
            manifest = self.prepared.manifest()
            if not manifest or not make_plan(stored, manifest).has_folds:
                stored = stored.updated(model={"members": 1})
        changed = changed_settings(_training_settings(stored), _training_settings(self.job))
        changes = excluding(changed, unused_in_training(self.job))
        is_same_file = storage.read_json(self.ledger.path(_DIGEST)) == _model_digest(self.job)
        if not is_same_file and not excluding(changes, _harmless_settings(self.job)):
            changes.append(OtherChange("the file of model.model_fn has changed"))
        return changes

    def is_ready(self) -> bool:
        """True if the folder holds prepared data and settings, and both are this job's."""
        is_prepared = self.prepared.manifest() is not None
        return is_prepared and not self._training_changes() and not self._data_changes()

    def result(self) -> dict[str, Any] | None:
        result = read_result(self.path)
        return result if result and self.is_ready() else None

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        with owning(self.path, "run") as self.written:
            yield

    def check_training_paths(self, roles: Iterable[object]) -> None:
        """Raises if training, or a role's log, would overwrite a file of the user's."""
        logs = [] if storage.is_remote(self.path) else [f"logs/{role}.log" for role in roles]
        checkpoints = list_matching(self.path, "", CHECKPOINT_FILE)
        names = [RESULT, REPORT, "checkpoint", *checkpoints, *logs]
        self.written.require_free(names, ["eval", "export/final"])

    def _require_room_to_prepare(self) -> None:
        names = list_matching(self.path, "prepared", r"(manifest|profile)\.json")
        names += list_matching(self.path, "prepared", r"sample(-final)?\.parquet")
        names += list_matching(self.path, "prepared/train", r"(validation|shard-\d{5})\.bin")
        names += list_matching(self.path, "prepared/eval", r"part-\d{5}\.parquet")
        self.written.require_free(names, ["prepared/train", "prepared/eval"])

    def _has_damaged_settings(self) -> bool:
        was_ours = any(map(self.written.is_recorded, [SETTINGS, provenance.MANIFEST]))
        return was_ours and storage.is_plain_file(self.settings_path) and self._stored_job() is None

    def _is_trained(self) -> bool:
        has_state = storage.exists(self.written.path("checkpoint"))
        has_model = bool(self.written.names(_MODEL_FILES))
        return has_model or (has_state and any(self.ledger.position_steps()))

    def _discard_training(self, keeps_tracking: bool) -> None:
        self.written.remove_named([RESULT, REPORT, FULL_RESULT])
        self.written.remove(f"{_MODEL_FILES}|{_EVENT_FILES}")
        self.ledger.reopen(-1)  # Forgets every step's records.
        storage.remove_file(self.ledger.path("progress.json"))
        if not keeps_tracking:
            storage.remove_file(self.ledger.path(MLFLOW_RUN))

    def _discard_export(self) -> None:
        self.written.remove_named([RESULT, REPORT, FULL_RESULT])
        self.written.remove("export/.*")
        for step in self.ledger.evaluated_steps()[-1:]:  # The last one stores the threshold.
            self.ledger.forget_evaluation(step, None)
        storage.remove_file(self.ledger.path(MLFLOW_RUN))

    def _save_positive_class(self) -> None:
        manifest = self.prepared.manifest()
        if manifest and (named := manifest.with_positive(self.job.data.positive)) != manifest:
            self.written.write(provenance.MANIFEST, json.dumps(named.model_dump()).encode())

    def _convert_positions(self, manifest: Manifest) -> None:
        """Rescales the saved input positions, which are in units of `steps_per_run`."""
        old_unit = make_plan(self._stored_job() or self.job, manifest).steps_per_run
        new_unit = make_plan(self.job, manifest).steps_per_run
        for step in self.ledger.position_steps() if old_unit != new_unit else []:
            _, runs = self.ledger.positions(step)
            self.ledger.record_positions(step, [count * old_unit // new_unit for count in runs])

    def reconcile(self, restart: bool = False) -> None:
        """Discards files that do not match this job. Discarding a trained model needs `restart`."""
        manifest, data_changes = self.prepared.manifest(), self._data_changes()
        changes = data_changes + [c for c in self._training_changes() if c not in data_changes]
        is_trained = self._is_trained()
        if is_trained and manifest is None:
            changes.append(OtherChange("its prepared data is damaged or gone"))
        incompatible = excluding(changes, _harmless_settings(self.job))
        if incompatible and is_trained and not restart:
            raise JobError(
                f"{self.path} holds a run with other data or settings: {describe(incompatible)}. "
                "Choose another --job-dir, or add --restart to discard that run."
            )
        has_new_decision = includes(changes, _DECISION_SETTINGS)
        # A trained model keeps its positive class, even if the default would now differ.
        keeps_positive = is_trained and not restart and not includes(changes, ["data.positive"])
        # Run every check that can raise before anything is discarded.
        if manifest and has_new_decision and not incompatible:
            decided = manifest if keeps_positive else manifest.with_positive(self.job.data.positive)
            threshold_rule(self.job, self.prepared, decided)
        if manifest is None or (data_changes and (restart or not is_trained)):
            self._earlier_run()
        if data_changes or manifest is None:
            self._require_room_to_prepare()
        if self._has_damaged_settings():
            aside = f"{self.settings_path}.damaged-{uuid.uuid4().hex[:8]}"
            storage.copy(self.settings_path, aside)
            storage.remove(self.settings_path)
            self.say(f"{SETTINGS} was damaged; what it held is in {aside}.")
        self.written.require_free([SETTINGS])
        if restart or not is_trained:
            self._discard_training(keeps_tracking=not restart and not changes)
            if data_changes:
                self.say(f"Preparing again: {describe(data_changes)}.")
                self.written.remove_named([provenance.MANIFEST])
        elif manifest:
            if data_changes:
                self.say(f"Keeping the model, and drawing again: {describe(data_changes)}.")
                self._prepare(earlier=manifest)
            self._convert_positions(manifest)
            if has_new_decision:
                self.say("Keeping the model, and exporting it with the new threshold or class.")
                self._discard_export()
        if not keeps_positive:
            self._save_positive_class()
        if read_result(self.path) is None or includes(changes, [_FINAL]):
            self.written.remove_named([RESULT, REPORT])
            if not self.written.names(r"export/.*/saved_model\.pb"):
                self.written.remove("export/.*")
        storage.write_json(self.ledger.path(_DIGEST), _model_digest(self.job))
        # Leave out `tracking`, whose address may hold a password.
        settings = dump_job(self.job.model_copy(update={"tracking": None}))
        self.written.write(SETTINGS, settings.encode())

    def prepare(self) -> Manifest:
        if manifest := self.prepared.manifest():
            return manifest
        self.written.remove("prepared/.*")
        return self._prepare()

    def _prepare(self, earlier: Manifest | None = None) -> Manifest:
        """Prepares the data. Given `earlier`, replaces only the evaluation rows and the sample."""
        from trainer.data.preparation.prepare import Preparation  # Beam takes a second to import.

        with self.written.drafts() as drafts:
            draft = Prepared(drafts)
            continued = None if earlier else self._earlier_run()
            inherited = continued.warm_start if continued else None
            manifest = Preparation(
                self.job, draft, self.files, self.beam_arguments, self.say, earlier, inherited
            ).run()
            if continued:
                manifest = continued.finish_preparation(draft, manifest)
            positive = earlier.table.positive if earlier else self.job.data.positive
            manifest = manifest.with_positive(positive)
            if earlier:
                self._discard_evaluation(earlier)
            # Scratch files are deleted later with the drafts folder, while training runs.
            scratch = draft.scratch.removeprefix(f"{drafts}/") + "/"
            names = storage.files_under(drafts)
            self.written.publish(drafts, [name for name in names if not name.startswith(scratch)])
            # Write the manifest last, since it marks the preparation as complete.
            storage.write_json(draft.manifest_path, manifest.model_dump())
            self.written.publish(drafts, [provenance.MANIFEST])
        return manifest

    def _discard_evaluation(self, manifest: Manifest) -> None:
        self.written.remove_named([RESULT, REPORT, FULL_RESULT])
        unfinished = manifest.settings | {provenance.REDRAWING: True}
        marked = manifest.model_copy(update={"settings": unfinished})
        self.written.write(provenance.MANIFEST, json.dumps(marked.model_dump()).encode())
        self.written.remove("prepared/eval/.*")
