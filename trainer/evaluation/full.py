"""`estrata evaluate --full`: a Beam pass of the export over every evaluation row."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import apache_beam as beam
import numpy as np

from estrata import storage
from estrata.errors import EstrataError
from serving.batch import Predict
from trainer.basics import Rows, added_up
from trainer.data import runner
from trainer.data.manifest import FORMAT, Manifest, Prepared, read_parquet
from trainer.evaluation import summary
from trainer.evaluation.estimates import Estimate
from trainer.evaluation.metrics import METRICS, Metric
from trainer.tasks.task import Outcomes

Totals = dict[summary.Key, Any]
_ROWS = summary.Key(())


def _totals(
    manifest: Manifest, slices: Sequence[str], rows: Rows, outputs: Mapping[str, np.ndarray]
) -> Totals:
    outcomes, weights = manifest.table.head.outcomes(rows, outputs), np.ones(rows.num_rows)

    def totals(metric: Metric, own: Outcomes, chosen: Any) -> Any:
        return metric.totals(own, weights[chosen])

    found = summary.measure(manifest, slices, rows, outcomes, weights, totals)
    return found | {_ROWS: rows.num_rows}


def _summarise(manifest: Manifest, totals: Totals) -> dict[str, Any]:
    figures = {key: figure for key, figure in totals.items() if key != _ROWS}
    for key in figures:
        if key.metric:
            value = METRICS[key.metric].value(totals[key])
            figures[key] = None if np.isnan(value) else Estimate(value, value, value)
    return {"rows": {"eval": totals[_ROWS]}, **summary.summarise(manifest, figures)}


def evaluate_fully(
    job_dir: str,
    export_dir: str,
    slices: Sequence[str],
    beam_arguments: Sequence[str],
    scratch: str,
) -> dict[str, Any]:
    """`export_dir` is relative to the job folder. Returns what `result-full.json` is to hold."""
    prepared = Prepared(job_dir)
    manifest = prepared.require_manifest()
    files = [prepared.eval_file(index) for index in range(manifest.eval_files)]
    summary_path = os.path.join(scratch, "summary.json")
    with runner.running(beam_arguments, scratch, len(files)) as pipeline:
        _ = (
            runner.spread_out(pipeline, "Files", files)
            | "Read" >> runner.each(lambda path: read_parquet(path).to_batches())
            | "Score"
            >> Predict(
                os.path.join(job_dir, export_dir),
                finish=lambda rows, outputs: _totals(manifest, slices, rows, outputs),
            )
            | "Merge" >> beam.CombineGlobally(lambda parts: added_up(parts)).without_defaults()
            | "Write"
            >> beam.Map(
                lambda totals: storage.write_json(summary_path, _summarise(manifest, totals))
            )
        )
    figures = storage.read_json(summary_path)
    counted = figures["rows"]["eval"] if figures else 0
    if counted != manifest.rows.eval:
        raise EstrataError(
            f"The pass counted {counted:,} of {manifest.rows.eval:,} evaluation rows. "
            f"Can every Beam worker read and write {job_dir}?"
        )
    return {"format": FORMAT, "export_dir": export_dir, **figures}
