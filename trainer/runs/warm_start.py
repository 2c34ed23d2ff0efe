"""`model.warm_start`: checks that a job can continue an earlier run, and copies its weights."""

import hashlib
import os
import tempfile

from estrata import storage
from estrata.errors import JobError
from estrata.logging import quiet
from trainer.data.changes import Change, OtherChange
from trainer.data.exports import export_record
from trainer.data.manifest import Manifest, Prepared, WarmStartRecord
from trainer.data.preparation.seen_rows import SeenRows
from trainer.data.preparation.warm_start import CannotContinueError, WarmStart
from trainer.job import load_job
from trainer.model.plan import base_plan, has_rare_ids, make_plan
from trainer.runs.results import SETTINGS, read_result, require_result
from trainer.settings import Job

# The fields of a plan that decide the weights' shapes and meaning.
_NETWORK = ("hidden_units", "activation", "numbers", "shortcut", "embedding_size", "lstm_units")


def _checkpoint(job_dir: str, global_step: int) -> str:
    return os.path.join(job_dir, f"model.ckpt-{global_step}")


def _weights_digest(job_dir: str) -> str | None:
    """Hashes a finished run's checkpoint index, which holds a checksum of every tensor."""
    if not (result := read_result(job_dir)):
        return None
    index = f"{_checkpoint(job_dir, result['global_step'])}.index"
    return hashlib.sha256(storage.read_bytes(index)).hexdigest() if storage.exists(index) else None


def earlier_folder(job: Job) -> str | None:
    return storage.absolute(job.model.warm_start).rstrip("/") if job.model.warm_start else None


def changes(manifest: Manifest, job: Job) -> list[Change]:
    """Reports a change if `model.warm_start` has different weights, but not if it only moved."""
    if not (manifest.start and (folder := earlier_folder(job))):
        return []
    digest = _weights_digest(folder)
    if digest == manifest.start.digest or (digest is None and folder == manifest.start.folder):
        return []
    return [OtherChange(f"model.warm_start, {folder}, is not the run that this one began from")]


class EarlierRun:
    """The run that a warm start continues. Raises if the job is incompatible with that run."""

    def __init__(self, job: Job, folder: str) -> None:
        self._job, self._folder, self._prepared = job, folder, Prepared(folder)
        try:
            self._result = require_result(folder)
            self._manifest = self._prepared.require_manifest()
            earlier_job = load_job(os.path.join(folder, SETTINGS))
        except JobError as error:
            raise JobError(f"model.warm_start: {error}") from None
        if earlier_job.model.model_fn:
            raise CannotContinueError("it trained a model_fn, not the built-in model.")
        if not (digest := _weights_digest(folder)):
            raise CannotContinueError(f"its last checkpoint is gone from {folder}.")
        self._digest, self._plan = digest, make_plan(earlier_job, self._manifest)
        self.warm_start = WarmStart(self._manifest, earlier_job)
        self._require_same_network()

    def _require_same_network(self) -> None:
        table, model = self._manifest.table, self._job.model
        plan = base_plan(self._job, table, self._manifest.statistics, self._manifest.rows.train)
        pairs = {name: (getattr(self._plan, name), getattr(plan, name)) for name in _NETWORK}
        pairs["loss"] = (table.loss or "squared", model.loss or "squared")
        pairs["quantiles"] = (table.quantiles, model.quantiles)
        if model.members == "folds" and not self._plan.has_folds:
            pairs["members"] = (self._plan.members, model.members)
        elif plan.members > self._plan.members:
            pairs["members"] = (self._plan.members, plan.members)
        for name, pair in pairs.items():
            was, now = (list(value) if isinstance(value, tuple) else value for value in pair)
            if was != now:
                raise CannotContinueError(f"model.{name} was {was} and is now {now}.")

    def _start(self, first_id_counts: tuple[int, ...]) -> WarmStartRecord:
        record = export_record(os.path.join(self._folder, self._result["export_dir"]))
        earlier = {"split": record.get("split"), "data": {"train": record["data"]["train"]}}
        return WarmStartRecord(
            folder=self._folder,
            digest=self._digest,
            global_step=self._result["global_step"],
            weight_decay=self._plan.weight_decay,
            has_folds=self._plan.has_folds,
            ancestors=(*record.get("continues", ()), earlier),
            positive=self._manifest.table.positive,
            first_id_counts=first_id_counts,
        )

    def _require_unseen_evaluation(
        self, seen: list[SeenRows], draft: Prepared, manifest: Manifest
    ) -> None:
        assert manifest.start
        remedy = "Set data.eval to rows that it has not seen, or train afresh."
        files = (file for run in manifest.start.ancestors for file in run["data"]["train"])
        trained = {(file["size"], file["digest"]) for file in files if file["digest"]}
        for source in manifest.sources["eval"]:
            if (source.size, source.digest) in trained:
                raise CannotContinueError(
                    f"it was trained on {source.path}, which would bias the metrics. {remedy}"
                )
        if share := max(each.share_trained_on(draft, manifest) for each in seen):
            raise CannotContinueError(
                f"it was trained on about {share:.0%} of these evaluation rows, which would "
                f"bias the metrics. {remedy}"
            )

    def _copy_weights(self, draft: Prepared, manifest: Manifest) -> None:
        from estrata.lifecycle.coordination.checkpoints import Checkpoint, pinned
        from trainer.model.built_in import BuiltInModel
        from trainer.model.warm_start_weights import carry_over

        before, step = self._manifest, self._result["global_step"]
        earlier = BuiltInModel(before.table, before.statistics, self._plan)
        model = BuiltInModel(manifest.table, manifest.statistics, make_plan(self._job, manifest))
        with (
            tempfile.TemporaryDirectory(prefix="estrata-") as scratch,
            pinned(Checkpoint(_checkpoint(self._folder, step), step), scratch) as copy,
        ):
            if copy is None:
                raise CannotContinueError(f"its last checkpoint is gone from {self._folder}.")
            carry_over(copy.path, earlier, model, draft)

    @quiet()  # This is the first use of TensorFlow in `estrata run`.
    def finish_preparation(self, draft: Prepared, manifest: Manifest) -> Manifest:
        """Adapts the prepared rows to those the earlier run saw, and writes initial weights."""
        rounded = manifest.statistics.float32_columns
        seen = SeenRows(self._prepared, self._manifest, self._plan.has_folds, rounded)
        ancestors = seen.with_ancestors()
        start = self._start(ancestors.id_counts)
        manifest = manifest.model_copy(update={"start": start})
        self._require_unseen_evaluation([seen, ancestors], draft, manifest)
        ancestors.save_as_ancestors(draft)
        # A rare id's embedding memorises its rows' labels, so a second pass over them overfits.
        memorises = has_rare_ids(manifest.statistics, manifest.rows.train)
        if make_plan(self._job, manifest).has_folds:
            seen.restore_folds(draft, manifest)
        elif memorises and self._plan.steps >= self._plan.steps_per_epoch:
            removed = seen.remove_from_shards(draft, manifest)
            start = start.model_copy(update={"learnt_rows": removed})
            manifest = manifest.model_copy(update={"start": start})
        self._copy_weights(draft, manifest)
        return manifest
