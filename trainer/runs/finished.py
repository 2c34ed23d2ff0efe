"""A finished run's export, measured again: on its own rows or new ones, or against another."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from estrata import storage
from estrata.evaluation.comparison import compare
from estrata.evaluation.estimates import Estimate
from estrata.evaluation.summary import estimate_figures
from trainer.data.exports import export_record, export_schema, outputs_of
from trainer.data.manifest import FORMAT, Prepared
from trainer.data.splitting.overlap import Comparable, comparable_rows
from trainer.job import load_job
from trainer.model.final_figures import FinalPass
from trainer.runs.ownership import owning
from trainer.runs.results import FULL_RESULT, SETTINGS, require_result
from trainer.settings import Job


class FinishedRun:
    def __init__(self, job_dir: str) -> None:
        self.path, self.result = job_dir, require_result(job_dir)
        self.export_dir = os.path.join(job_dir, self.result["export_dir"])
        self.manifest = Prepared(job_dir).require_manifest()

    @functools.cached_property
    def sample(self) -> pa.Table:
        return Prepared(self.path).read_sample(final=True)

    def _job(self) -> Job:
        return load_job(os.path.join(self.path, SETTINGS))

    @property
    def final_rows(self) -> int:
        return int(self.result["rows"].get("final", self.manifest.rows.sample))

    def evaluate(self) -> dict[str, Any]:
        """On the rows that the run's own figures come from."""
        job = self._job()
        if self.final_rows > self.manifest.rows.sample:
            return FinalPass(self.path, self.manifest, job.eval.slices).run(self.export_dir)
        outputs = outputs_of(self.export_dir, self.manifest.table, self.sample)
        return estimate_figures(self.manifest.eval_config(job.eval.slices), self.sample, outputs)

    def rows_to_compare(self, reference: str) -> Comparable:
        return comparable_rows(self.manifest, self.sample, export_record(reference))

    def compare(self, reference: str, sample: pa.Table | None = None) -> dict[str, Estimate]:
        """This run's metrics minus the reference's, with paired intervals; on its own sample."""
        rows, exports = self.sample if sample is None else sample, (reference, self.export_dir)
        theirs, ours = (outputs_of(each, self.manifest.table, rows) for each in exports)
        return compare(self.manifest.eval_config(), rows, theirs, ours)

    def evaluate_fully(self, beam_arguments: Sequence[str]) -> dict[str, Any]:
        """Scores every evaluation row, and returns what it writes to `result-full.json`."""
        final_pass = FinalPass(self.path, self.manifest, self._job().eval.slices)
        with owning(self.path, "run") as written, written.drafts() as drafts:
            written.require_free([FULL_RESULT])
            result = {"format": FORMAT, "export_dir": self.result["export_dir"]}
            result |= final_pass.run(self.export_dir, beam_arguments, drafts)
            storage.write_json(os.path.join(drafts, FULL_RESULT), result)
            written.publish(drafts, [FULL_RESULT])
        return result

    @contextlib.contextmanager
    def _scratch(self, beam_arguments: Sequence[str]) -> Iterator[str]:
        """The job folder is written to only if workers elsewhere must reach the place."""
        from estrata.data.runner import is_local

        if is_local(beam_arguments):
            with tempfile.TemporaryDirectory(prefix="estrata-") as folder:
                yield folder
        else:
            with owning(self.path, "run") as written, written.drafts() as drafts:
                yield drafts

    def evaluate_files(
        self,
        paths: Sequence[str],
        against: str | None = None,
        read_options: Mapping[str, Any] | None = None,
        label_map: Mapping[str, str] | None = None,
        beam_arguments: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Exact figures on other labelled files, globs or folders, shaped as in `result.json`.

        With the export `against`, "changes" has this run's metrics minus that one's.
        """
        from trainer.runs.new_data import NewRows, Reading  # Beam takes a second to import.

        reading = Reading(read_options or {}, label_map or {}, beam_arguments)
        theirs = export_schema(against).features if against else ()
        with self._scratch(beam_arguments) as scratch:
            rows = NewRows(self.manifest, self._job().eval.slices, paths, reading, scratch, theirs)
            result = {
                "format": FORMAT,
                **{name: self.result[name] for name in ("task", "labels", "export_dir")},
                "data": list(map(str, rows.files)),
                **rows.figures(self.export_dir),
            }
            if against:
                sample = rows.sample()
                changes = self.compare(against, sample)
                result["rows"]["compared"] = sample.num_rows
                result["changes"] = {name: change._asdict() for name, change in changes.items()}
        return result
