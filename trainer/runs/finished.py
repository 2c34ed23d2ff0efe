"""A finished run's export, measured again: on the sample, on every row, or against another."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from estrata import storage
from trainer.data.manifest import Prepared, read_parquet
from trainer.evaluation import scoring
from trainer.evaluation.estimates import Estimate
from trainer.evaluation.result import summarise
from trainer.job import Job, load_job
from trainer.runs.ownership import owning
from trainer.runs.results import FULL_RESULT, SETTINGS, require_result
from trainer.tasks.task import Outcomes


class FinishedRun:
    def __init__(self, job_dir: str) -> None:
        self.path, self.result = job_dir, require_result(job_dir)
        self.export_dir = os.path.join(job_dir, self.result["export_dir"])
        self.manifest = Prepared(job_dir).require_manifest()

    @functools.cached_property
    def sample(self) -> pa.Table:
        return read_parquet(Prepared(self.path).sample_path(final=True))

    def _job(self) -> Job:
        return load_job(os.path.join(self.path, SETTINGS))

    def outcomes_of(self, export_dir: str) -> Outcomes:
        return scoring.outcomes_of(export_dir, self.manifest.table, self.sample)

    def evaluate(self) -> dict[str, Any]:
        return summarise(self._job(), self.manifest, self.sample, self.outcomes_of(self.export_dir))

    def compare(self, reference: str) -> dict[str, Estimate]:
        """This run's metrics minus the reference's, on the sample, with paired intervals."""
        theirs, ours = self.outcomes_of(reference), self.outcomes_of(self.export_dir)
        return scoring.design_of(self.sample).difference(theirs, ours)

    def evaluate_fully(self, beam_arguments: Sequence[str]) -> dict[str, Any]:
        from trainer.evaluation.full import evaluate_fully  # Beam takes a second to import.

        export, slices = self.result["export_dir"], self._job().eval.slices
        with owning(self.path, "run") as written, written.drafts() as drafts:
            written.require_free([FULL_RESULT])
            result = evaluate_fully(self.path, export, slices, beam_arguments, drafts)
            storage.write_json(os.path.join(drafts, FULL_RESULT), result)
            written.publish(drafts, [FULL_RESULT])
        return result
