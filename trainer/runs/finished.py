"""Evaluates a finished run's export on its own rows or new ones, and compares it with others."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from estrata import storage
from estrata.data.files.discovery import find_files
from estrata.evaluation.comparison import estimate_changes
from estrata.evaluation.summary import estimate_figures
from trainer.data.exports import export_record, export_schema, outputs_of
from trainer.data.manifest import FORMAT, Prepared
from trainer.data.splitting.overlap import ComparableRows, comparable_rows
from trainer.job import load_job
from trainer.model.final_figures import FinalPass
from trainer.runs.ownership import owning
from trainer.runs.results import FULL_RESULT, SETTINGS, require_result


class FinishedRun:
    """A job folder whose run has finished.

    Args:
        job_dir: The folder that was given to `estrata run`.

    Example:
        figures = FinishedRun("runs/fares").evaluate_files(["june-*.csv"])
        print(figures["metrics"]["rmse"]["value"])
    """

    def __init__(self, job_dir: str) -> None:
        self.path, self.result = job_dir, require_result(job_dir)
        self.export_dir = os.path.join(job_dir, self.result["export_dir"])
        self.manifest = Prepared(job_dir).require_manifest()

    @functools.cached_property
    def sample(self) -> pa.Table:
        return Prepared(self.path).read_sample(final=True)

    @property
    def _slices(self) -> Sequence[str]:
        return load_job(os.path.join(self.path, SETTINGS)).eval.slices

    @property
    def evaluated_rows(self) -> int:
        return int(self.result["rows"].get("final", self.manifest.rows.sample))

    def evaluate(self) -> dict[str, Any]:
        """Recomputes the run's final metrics from the same rows."""
        if self.evaluated_rows > self.manifest.rows.sample:
            return FinalPass(self.path, self.manifest, self._slices).run(self.export_dir)
        outputs = outputs_of(self.export_dir, self.manifest.table, self.sample)
        return estimate_figures(self.manifest.eval_config(self._slices), self.sample, outputs)

    def rows_to_compare(self, reference: str) -> ComparableRows:
        return comparable_rows(self.manifest, self.sample, export_record(reference))

    def compare(self, reference: str, rows: pa.Table | None = None) -> dict[str, Any]:
        """Returns this run's figures on `rows` (by default, the sample), with their `changes`."""
        rows = self.sample if rows is None else rows
        config, exports = self.manifest.eval_config(self._slices), (reference, self.export_dir)
        theirs, ours = (outputs_of(each, self.manifest.table, rows) for each in exports)
        result = estimate_figures(config, rows, ours)
        estimate_changes(result, config, rows, *(config.outcomes(rows, o) for o in (theirs, ours)))
        return result

    def evaluate_fully(self, beam_arguments: Sequence[str]) -> dict[str, Any]:
        """Scores every evaluation row, and returns what it writes to `result-full.json`."""
        final_pass = FinalPass(self.path, self.manifest, self._slices)
        with owning(self.path, "run") as written, written.drafts() as drafts:
            written.require_free([FULL_RESULT])
            result = {"format": FORMAT, "export_dir": self.result["export_dir"]}
            result |= final_pass.run(self.export_dir, beam_arguments, drafts)
            storage.write_json(os.path.join(drafts, FULL_RESULT), result)
            written.publish(drafts, [FULL_RESULT])
        return result

    @contextlib.contextmanager
    def _scratch(self, beam_arguments: Sequence[str]) -> Iterator[str]:
        """Yields a temporary folder, inside the job folder if remote workers must reach it."""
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
        """Returns exact metrics on other labelled files, with the fields of `result.json`.

        Args:
            paths: Files, globs or folders.
            against: An export to compare with. "changes" then holds this run's metrics minus its.
            read_options: Replace the job's `columns`, `date_format`, `decimal` or `encoding`.
            label_map: Maps label values to training classes, in addition to `data.label_map`.
            beam_arguments: Beam's pipeline options.
        """
        from trainer.runs.new_data import NewRows  # Beam takes a second to import.

        with self._scratch(beam_arguments) as scratch:
            rows = NewRows(
                self.manifest,
                self._slices,
                find_files(paths),
                read_options or {},
                label_map or {},
                export_schema(against).features if against else (),
                scratch,
                beam_arguments,
            )
            return {
                "format": FORMAT,
                **{name: self.result[name] for name in ("task", "labels", "export_dir")},
                "data": list(map(str, rows.files)),
                **rows.figures(self.export_dir, against),
            }
