"""A job folder: who may use it, and whether what it holds belongs to this job."""

import contextlib
import dataclasses
import hashlib
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from estrata import storage
from estrata.coordination.ledger import Ledger
from estrata.coordination.presence import Presence
from estrata.errors import MissingRoleError
from trainer.data.files.finding import find_files
from trainer.data.manifest import Manifest, Prepared, refuse_newer
from trainer.data.preparation import provenance
from trainer.errors import JobError
from trainer.job import Job, dump_job, load_job
from trainer.model.plan import make_plan
from trainer.runs.honoured import idle_in_training, refuse_idle
from trainer.runs.recognition import (
    CHECKPOINT_FILE,
    FULL_RESULT,
    LOG_OPENING,
    REPORT,
    RESULT,
    SETTINGS,
    is_result,
    named,
    recognised,
    stored_json,
)
from trainer.runs.written import Written, is_plain_file

MLFLOW_RUN = "mlflow.json"
_OWNER, _COMMAND = "owner", "command.json"
_MODEL = r"checkpoint|model\.ckpt-.*|export/.*"
_CURVES = r"(eval/)?events\..*"
_SAMPLE_SETTINGS = ("eval.sample_size", "eval.slices", "eval.strata", provenance.REDRAWING)


def read_result(job_dir: str) -> dict[str, Any] | None:
    """The result of a complete run: one that is whole, and whose export is still there."""
    result: dict[str, Any] = stored_json(job_dir, RESULT)
    refuse_newer(result, job_dir)
    if not is_result(result):
        return None
    if storage.exists(os.path.join(job_dir, result["export_dir"], "saved_model.pb")):
        return result
    return None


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


def _training_settings(job: Job) -> dict[str, Any]:
    settings = job.model_dump(
        mode="json",
        include={"train": True, "model": True, "eval": {"stop_after"}},
        exclude_defaults=True,
    )
    if job.model.model_fn:  # The folder that holds the user's file may move.
        settings["model"]["model_fn"] = os.path.basename(job.model.model_fn)
    return settings


def _harmless_settings(job: Job) -> list[str]:
    """Those that cannot change the model."""
    if job.eval.stop_after:  # The sample, at each checkpoint, decides when training stops.
        return ["train.steps_per_run"]
    return ["train.steps_per_run", "train.checkpoint_steps", *_SAMPLE_SETTINGS]


def _model_digest(job: Job) -> str | None:
    source = (job.model.model_fn or "").rpartition(":")[0]
    if not source.endswith(".py"):
        return None
    if not storage.exists(source):
        raise JobError(f"model.model_fn: no such file: {source}")
    return hashlib.sha256(storage.read_bytes(source)).hexdigest()


@contextlib.contextmanager
def owning(folder: str, command: str) -> Iterator[Written]:
    """Keeps other runs out of a folder, and keeps the record of what is written there."""
    ledger = Ledger(folder)
    owner = storage.read_json(ledger.path(_COMMAND))
    if owner not in (None, command):
        raise JobError(f"{folder} belongs to `estrata {owner}`. Choose another --job-dir.")
    try:
        presence = Presence(ledger.path(_OWNER), "run").__enter__()
    except OSError as error:
        raise JobError(f"Cannot write to the job folder {folder}: {error.strerror}.") from None
    try:
        presence.claim(folder)
        presence.forget_the_dead()
        written = Written(folder)
        written.begin(recognised(folder, command), is_new=owner is None)
        storage.write_json(ledger.path(_COMMAND), command)
        is_settled = command != "search"  # Dask's workers may outlive a stopped search.
        try:
            yield written
            is_settled = True
        finally:
            with contextlib.suppress(OSError):  # The next command makes up for it.
                written.end(recognised(folder, command), is_settled)
    finally:
        presence.__exit__(None, None, None)


@dataclasses.dataclass
class JobFolder:
    job: Job
    path: str

    def __post_init__(self) -> None:
        refuse_idle(self.job, idle_in_training(self.job))
        self.path = storage.absolute(self.path).rstrip("/")
        self.prepared = Prepared(self.path)
        self.ledger = Ledger(self.path)
        self.settings_path = os.path.join(self.path, SETTINGS)
        self.files = {
            "train": find_files(self.job.data.train),
            "eval": find_files(self.job.data.eval),
        }
        for role, paths in self.files.items():
            if any(path.startswith(self.prepared.folder + "/") for path in paths):
                raise JobError(
                    f"data.{role} takes in files of the job folder {self.path}. Keep the two apart."
                )
        if shared := [path for path in self.files["eval"] if path in self.files["train"]]:
            raise JobError(
                f"{shared[0]} is in both data.train and data.eval, so the metrics would flatter "
                "the model."
            )
        if storage.exists(self.path) and not storage.is_folder(self.path):
            raise JobError(f"The job folder {self.path} is a file.")

    def _data_changes(self) -> list[str]:
        manifest = self.prepared.manifest()
        found = provenance.changes(manifest, self.job, self.files) if manifest else []
        return provenance.apart_from(found, idle_in_training(self.job))

    def _stored_job(self) -> Job | None:
        try:
            return load_job(self.settings_path)
        except JobError:
            return None

    def _training_changes(self) -> list[str]:
        if (stored := self._stored_job()) is None:
            return [f"its {SETTINGS} is damaged or gone"]
        found = provenance.apart_from(
            provenance.changed_settings(_training_settings(stored), _training_settings(self.job)),
            idle_in_training(self.job),
        )
        recorded_digest = storage.read_json(self.ledger.path("model_fn.json"))
        is_same_file = recorded_digest == _model_digest(self.job)
        if not is_same_file and not provenance.apart_from(found, _harmless_settings(self.job)):
            found.append("the file of model.model_fn has changed")
        return found

    def is_ready(self) -> bool:
        """True if the folder holds prepared data and settings, and both are this job's."""
        is_whole = self.prepared.manifest() is not None
        return is_whole and not self._training_changes() and not self._data_changes()

    def result(self) -> dict[str, Any] | None:
        result = read_result(self.path)
        return result if result and self.is_ready() else None

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        with owning(self.path, "run") as self.written:
            yield

    def require_room_to_train(self, roles: Iterable[object] = ()) -> None:
        """Refuses if a file that is not ours stands where training, or a role's log, goes."""
        logs = [] if storage.is_remote(self.path) else [f"logs/{role}.log" for role in roles]
        self.written.require_free(
            [RESULT, REPORT, "checkpoint", *named(self.path, "", CHECKPOINT_FILE), *logs],
            ["eval", "export/final"],
        )

    def open_logs(self, roles: Iterable[object]) -> None:
        """The first line shows whose file it is, should the command be killed."""
        for role in [] if storage.is_remote(self.path) else roles:
            if not storage.exists(self.written.path(name := f"logs/{role}.log")):
                self.written.write(name, LOG_OPENING + f"{role}\n".encode())

    def _require_room_to_prepare(self) -> None:
        self.written.require_free(
            [
                *named(self.path, "prepared", r"(manifest|profile)\.json|sample(-final)?\.parquet"),
                *named(self.path, "prepared/train", r"(validation|shard-\d{5})\.bin"),
                *named(self.path, "prepared/eval", r"part-\d{5}\.parquet"),
            ],
            ["prepared/train", "prepared/eval"],
        )

    def _has_damaged_settings(self) -> bool:
        was_ours = self.written.once_owned(SETTINGS) or self.written.once_owned(provenance.MANIFEST)
        return was_ours and is_plain_file(self.settings_path) and self._stored_job() is None

    def _is_trained(self) -> bool:
        has_saved = any(self.ledger.noted_steps())
        return bool(self.written.names(_MODEL)) or (
            has_saved and storage.exists(self.written.path("checkpoint"))
        )

    def _discard_training(self, keeps_tracking: bool) -> None:
        self.written.remove_named([RESULT, REPORT, FULL_RESULT])
        self.written.remove(f"{_MODEL}|{_CURVES}")
        self.ledger.reopen(-1)  # Drops the facts about every step.
        storage.remove_file(self.ledger.path("progress.json"))
        if not keeps_tracking:
            storage.remove_file(self.ledger.path(MLFLOW_RUN))

    def _convert_positions(self, manifest: Manifest) -> None:
        """The ledger counts each trainer's runs of steps, whose length the settings decide."""
        before, now = (
            make_plan(job, manifest).steps_per_run
            for job in (self._stored_job() or self.job, self.job)
        )
        for step in self.ledger.noted_steps() if before != now else []:
            _, runs = self.ledger.positions(step)
            self.ledger.record_positions(step, [count * before // now for count in runs])

    def reconcile(
        self,
        restart: bool = False,
        notify: Callable[[str], None] = lambda message: None,
        beam_arguments: Sequence[str] = (),
    ) -> None:
        """Clears whatever does not belong to this job, but never a trained model unless told to."""
        manifest, data_changes = self.prepared.manifest(), self._data_changes()
        changes = data_changes + self._training_changes()
        is_trained = self._is_trained()
        if is_trained and manifest is None:
            changes.append("its prepared data is damaged or gone")
        fatal = provenance.apart_from(changes, _harmless_settings(self.job))
        if fatal and is_trained and not restart:
            raise JobError(
                f"{self.path} holds a run with other data or settings: {'; '.join(fatal[:5])}. "
                "Choose another --job-dir, or add --restart to discard that run."
            )
        if data_changes or manifest is None:
            self._require_room_to_prepare()
        if self._has_damaged_settings():
            aside = f"{self.settings_path}.damaged-{uuid.uuid4().hex[:8]}"
            storage.copy(self.settings_path, aside)
            storage.remove(self.settings_path)
            notify(f"{SETTINGS} was damaged; what it held is in {aside}.")
        self.written.require_free([SETTINGS])
        if restart or not is_trained:
            self._discard_training(keeps_tracking=not restart and not changes)
            if data_changes:
                notify(f"Preparing again: {'; '.join(data_changes[:5])}.")
                self.written.remove_named([provenance.MANIFEST])
        elif manifest:
            if data_changes:
                from trainer.data.preparation.prepare import draw_again

                notify(f"Keeping the model, and drawing again: {'; '.join(data_changes)}.")
                draw_again(self.job, self.written, self.files, beam_arguments, notify)
            self._convert_positions(manifest)
        if read_result(self.path) is None:
            self.written.remove_named([RESULT, REPORT])
            if not self.written.names(r"export/.*/saved_model\.pb"):
                self.written.remove("export/.*")
        storage.write_json(self.ledger.path("model_fn.json"), _model_digest(self.job))
        # Without `tracking`, whose address may hold a password.
        settings = dump_job(self.job.model_copy(update={"tracking": None}))
        self.written.write(SETTINGS, settings.encode())

    def prepare(
        self,
        beam_arguments: Sequence[str] = (),
        on_stage: Callable[[str], None] = lambda stage: None,
    ) -> Manifest:
        if manifest := self.prepared.manifest():
            return manifest
        from trainer.data.preparation.prepare import prepare  # Beam takes a second to import.

        return prepare(self.job, self.written, self.files, beam_arguments, on_stage)


def await_preparation(job_dir: str, is_ready: Callable[[], bool]) -> None:
    """Waits for as long as someone owns the folder, and a bounded time when no one does."""
    if is_ready():
        return
    with Presence(Ledger(job_dir).path(_OWNER), "waiting", watched="run") as presence:
        heard = time.monotonic()
        while not is_ready():
            if any(owner.status == "alive" for owner in presence.members("run")):
                heard = time.monotonic()
            if time.monotonic() - heard > presence.timing.wait:
                raise MissingRoleError(
                    f"Waited {presence.timing.wait:g} s for the chief to prepare the data in "
                    f"{job_dir}."
                )
            time.sleep(2 * presence.timing.poll)
