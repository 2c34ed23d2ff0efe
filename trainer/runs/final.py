"""A run's final figures from every evaluation row: when they are worth it, and their shares."""

import logging
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.errors import JobError
from estrata.evaluation import totals
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.sums import added_up
from estrata.types import Floats
from trainer.data.manifest import Manifest, Prepared
from trainer.settings import Job
from trainer.tasks.task import Outcomes

# Rows to the outputs of the default signature.
Score = Callable[[pa.Table], Mapping[str, np.ndarray]]

# Costs, in that of training on one row. Preparing a row costs about the same.
_SCORING = 0.4
_STARTING_CELLS = 50_000_000  # Every job's start, in rows times their cells.
_MOST_OF_A_JOB = 0.1

_MOST_FILES_AT_ONCE = 4
_NOTE = "final.json"
_CHECKED_SCORES = 200_000
_TOLERANCE = 1e-3  # As a share of the scores' spread.
_log = logging.getLogger(__name__)


def needs_pass(job: Job, manifest: Manifest, rows_trained_on: int) -> bool:
    """Whether the final figures come from more rows than the sample's."""
    rows = manifest.rows
    if rows.eval == rows.sample or job.eval.final == "sample":
        return False
    starting = _STARTING_CELLS / manifest.table.cells_per_row
    rest_of_job = starting + rows.train + rows.eval + rows_trained_on
    return job.eval.final == "full" or _SCORING * rows.eval <= _MOST_OF_A_JOB * rest_of_job


def values_of(figures: Mapping[str, Any]) -> dict[str, float]:
    return {name: estimate["value"] for name, estimate in figures["metrics"].items()}


def _correct_record(export_dir: str, figures: Mapping[str, Any]) -> None:
    from estrata.prediction.saved_model import RECORD

    path = os.path.join(export_dir, RECORD)
    storage.write_json(path, storage.read_json(path) | {"metrics": values_of(figures)})


def _answers(outcomes: Outcomes) -> Floats:
    decided = [] if outcomes.decided is None else [outcomes.decided]
    return np.column_stack([outcomes.predicted, *decided])


class FinalPass:
    def __init__(self, job_dir: str, manifest: Manifest, slices: Sequence[str]) -> None:
        self._prepared, self._manifest, self._slices = Prepared(job_dir), manifest, slices
        self._note_path = Ledger(job_dir).path(_NOTE)

    def share(self, score: Score, index: int = 0, count: int = 1) -> totals.Totals:
        files = range(index, self._manifest.eval_files, count)

        def of_file(number: int) -> totals.Totals:
            if not (rows := self._prepared.read_eval_file(self._manifest, number)).num_rows:
                return {}
            return totals.of_rows(self._manifest, self._slices, rows, score(rows))

        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_FILES_AT_ONCE)) as pool:
            return added_up(pool.map(of_file, files))

    def figures(self, shares: Iterable[totals.Totals]) -> dict[str, Any]:
        figures = totals.summarise(self._manifest, added_up(shares))
        if (counted := figures.pop("rows")["eval"]) != self._manifest.rows.eval:
            raise JobError(
                f"{self._prepared.folder} holds {counted:,} of {self._manifest.rows.eval:,} "
                "evaluation rows. Run the job again with --restart."
            )
        return figures

    def through_export(self, export_dir: str) -> dict[str, Any]:
        from estrata.prediction.saved_model import SavedModel

        model = SavedModel(export_dir)
        try:
            return self.figures([self.share(model.run_rows)])
        finally:
            model.close()

    def _checked_rows(self) -> np.ndarray:
        scores = self._manifest.rows.sample * len(self._manifest.table.head.score_names)
        return np.arange(0, self._manifest.rows.sample, -(-scores // _CHECKED_SCORES))

    def evidence(self, score: Score) -> list[Any]:
        """The sample's scores by the road that the shares took, to hold against the export's."""
        rows = self._prepared.read_sample(final=True).take(self._checked_rows())
        return list(_answers(self._manifest.table.head.outcomes(rows, score(rows))).tolist())

    def _subject(self, global_step: int) -> list[int]:
        return [global_step, zlib.crc32(self._manifest.model_dump_json().encode())]

    def note(self, global_step: int, figures: dict[str, Any], evidence: list[Any]) -> None:
        noted = {"of": self._subject(global_step), "figures": figures, "evidence": evidence}
        storage.write_json(self._note_path, noted)

    def confirmed(self, export_dir: str, global_step: int, of_sample: Outcomes) -> dict[str, Any]:
        """The noted figures, if the export gives the sample the same scores; or else its own."""
        noted = storage.read_json(self._note_path)
        if not noted or noted["of"] != self._subject(global_step):  # The export is from before.
            return self.through_export(export_dir)
        served = _answers(of_sample)[self._checked_rows()]
        if np.allclose(noted["evidence"], served, 1e-6, _TOLERANCE * served.std(0)):
            return dict(noted["figures"])
        _log.warning("The export scores the sample otherwise, so it now scores every row itself.")
        figures = self.through_export(export_dir)
        _correct_record(export_dir, figures)
        return figures
