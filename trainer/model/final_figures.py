"""Computes a job's exact final metrics, by scoring its export on every evaluation row."""

import contextlib
import dataclasses
import functools
import os
import tempfile
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from estrata import storage
from estrata.data.pipeline_progress import ProgressReporter, watch_progress
from estrata.errors import JobError
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.prediction.saved_model import RECORD
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.types import Rows
from trainer.data.manifest import Manifest, Prepared
from trainer.settings import Job

# The unit of cost is training on one row. Preparing a row costs about the same.
_SCORING_COST = 0.4
_STARTUP_CELLS = 50_000_000  # Starting a job costs as much as training on this many cells.
_LARGEST_SHARE_OF_JOB = 0.1

_CACHE = "final.json"


def needs_pass(job: Job, manifest: Manifest, rows_trained_on: int) -> bool:
    """Whether to score all evaluation rows, rather than only the sample."""
    if manifest.group:  # The sample holds rows, not whole groups.
        return True
    rows = manifest.rows
    if rows.eval == rows.sample or job.eval.final == "sample":
        return False
    startup = _STARTUP_CELLS / manifest.table.cells_per_row
    rest_of_job = startup + rows.train + rows.eval + rows_trained_on
    is_cheap = _SCORING_COST * rows.eval <= _LARGEST_SHARE_OF_JOB * rest_of_job
    return job.eval.final == "full" or is_cheap


@dataclasses.dataclass(frozen=True)
class FinalPass:
    """Scores an export on all of a job's evaluation rows."""

    job_dir: str
    manifest: Manifest
    slices: Sequence[str]

    def _read(self, reporter: ProgressReporter, index: int) -> Rows:
        rows = Prepared(self.job_dir).read_eval_file(self.manifest, index)
        reporter.add(index, rows.num_rows, rows.num_rows)
        return rows

    def run(
        self,
        export_dir: str,
        beam_arguments: Sequence[str] = (),
        scratch: str | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> dict[str, Any]:
        """Returns the evaluation result. Remote Beam workers need a shared `scratch` folder."""
        from estrata.evaluation.full import RowCountError, evaluate_parts  # Beam imports slowly.

        with (
            contextlib.closing(SavedModelPredictor(export_dir)) as predictor,
            tempfile.TemporaryDirectory(prefix="estrata-") as local_scratch,
            watch_progress(on_progress, local_scratch) as reporter,
        ):
            _ = predictor.model  # A model that does not load fails here, with a plain message.
            try:
                return evaluate_parts(
                    self.manifest.eval_config(self.slices),
                    predictor,
                    range(self.manifest.eval_files),
                    functools.partial(self._read, ProgressReporter(None) if scratch else reporter),
                    expected_rows=self.manifest.rows.eval,
                    scratch=scratch or local_scratch,
                    beam_arguments=beam_arguments,
                )
            except RowCountError as error:
                raise JobError(f"{error} `estrata run --restart` writes them again.") from None

    def record_figures(self, staged_dir: str, on_progress: Callable[[], None]) -> None:
        """Puts exact metrics in a staged export's record, and caches all the figures."""
        record_path = os.path.join(staged_dir, RECORD)
        figures = self.run(staged_dir, on_progress=on_progress)
        record = storage.read_json(record_path)
        record["metrics"] = {name: each["value"] for name, each in figures["metrics"].items()}
        record["rows"]["final"] = self.manifest.rows.eval
        storage.write_json(record_path, record)
        cache = {"of": self._cache_key(staged_dir), "figures": figures}
        storage.write_json(Ledger(self.job_dir).path(_CACHE), cache)

    def figures(self, export_dir: str) -> dict[str, Any]:
        """Returns the cached result of `run`. Reruns it if the export or the data has changed."""
        cache = storage.read_json(Ledger(self.job_dir).path(_CACHE))
        is_current = cache and cache["of"] == self._cache_key(export_dir)
        return dict(cache["figures"]) if is_current else self.run(export_dir)

    def _cache_key(self, export_dir: str) -> int:
        record = storage.read_bytes(os.path.join(export_dir, RECORD))
        return zlib.crc32(record + self.manifest.model_dump_json().encode())
