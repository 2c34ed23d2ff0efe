"""`estrata evaluate --full`: a Beam pass of the export over every evaluation row."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.errors import EstrataError
from serving.batch import Predict
from trainer.data import pipelines
from trainer.data.manifest import FORMAT, Manifest, Prepared, read_parquet
from trainer.data.sampling.strata import slice_values
from trainer.evaluation.estimates import FEWEST_ROWS_TO_JUDGE
from trainer.evaluation.scoring import as_outcomes
from trainer.evaluation.totals import totals_of
from trainer.runs.folder import owning
from trainer.runs.recognition import FULL_RESULT

# Totals by (column, value); the whole set's and the baseline's have keys of their own.
Totals = dict[tuple[str, ...], Any]
_MODEL, _BASELINE = ("model",), ("baseline",)


def _totals(
    manifest: Manifest,
    slices: Sequence[str],
    rows: pa.RecordBatch,
    outputs: Mapping[str, np.ndarray],
) -> Totals:
    outcomes = as_outcomes(manifest.table, rows, outputs)
    constant = np.broadcast_to(manifest.statistics.label_mean, outcomes.predicted.shape)
    totals: Totals = {
        _MODEL: totals_of(outcomes),
        _BASELINE: totals_of(outcomes._replace(predicted=constant)),
    }
    for column in slices:
        values = slice_values(rows, column).dictionary_encode()
        codes = values.indices.to_numpy()
        for code, value in enumerate(values.dictionary.to_pylist()):
            totals[column, value] = totals_of(outcomes.take(codes == code))
    return totals


def _merge(parts: Iterable[Totals]) -> Totals:
    merged: Totals = {}
    for part in parts:
        for key, totals in part.items():
            merged[key] = merged[key] + totals if key in merged else totals
    return merged


def _exact(metrics: Mapping[str, float]) -> dict[str, dict[str, float]]:
    return {name: {"value": value, "low": value, "high": value} for name, value in metrics.items()}


def _group(rows: int, metrics: Mapping[str, float]) -> dict[str, Any]:
    return {
        "rows": rows,
        "sample": rows,
        "too_small": rows < FEWEST_ROWS_TO_JUDGE,
        "metrics": _exact(metrics),
    }


def _summarise(manifest: Manifest, slices: Sequence[str], totals: Totals) -> dict[str, Any]:
    schema, whole = manifest.table, totals[_MODEL]
    summary: dict[str, Any] = {
        "rows": {"eval": whole.rows},
        "metrics": _exact(whole.metrics()),
        "baseline": {
            "predicts": "majority" if schema.classes else "mean",
            "metrics": _exact(totals[_BASELINE].metrics()),
        },
        "slices": {
            column: {
                key[1]: _group(totals[key].rows, totals[key].metrics())
                for key in sorted(totals)
                if len(key) == 2 and key[0] == column
            }
            for column in slices
        },
    }
    if schema.classes:
        summary["classes"] = {
            name: _group(int(whole.counts[0, code]), whole.class_metrics(code))
            for code, name in enumerate(schema.classes)
        }
    elif len(schema.labels) > 1:
        summary["outputs"] = {
            label.name: _exact(whole.metrics(i)) for i, label in enumerate(schema.labels)
        }
    return summary


def evaluate_fully(
    job_dir: str, export_dir: str, slices: Sequence[str], beam_arguments: Sequence[str] = ()
) -> dict[str, Any]:
    """`export_dir` is relative to the job folder. Returns what it writes to `result-full.json`."""
    with owning(job_dir, "run") as written, written.drafts() as drafts:
        written.require_free([FULL_RESULT])
        summary = _run_pass(job_dir, export_dir, slices, beam_arguments, drafts)
        result = {"format": FORMAT, "export_dir": export_dir, **summary}
        storage.write_json(os.path.join(drafts, FULL_RESULT), result)
        written.publish(drafts, [FULL_RESULT])
    return result


def _run_pass(
    job_dir: str,
    export_dir: str,
    slices: Sequence[str],
    beam_arguments: Sequence[str],
    scratch: str,
) -> dict[str, Any]:
    prepared = Prepared(job_dir)
    manifest = prepared.require_manifest()
    files = [prepared.eval_file(index) for index in range(manifest.eval_files)]
    summary_path = os.path.join(scratch, "summary.json")
    with pipelines.running(beam_arguments, scratch, len(files)) as pipeline:
        _ = (
            pipelines.spread_out(pipeline, "Files", files)
            | "Read" >> pipelines.each(lambda path: read_parquet(path).to_batches())
            | "Score"
            >> Predict(
                os.path.join(job_dir, export_dir),
                finish=lambda rows, outputs: _totals(manifest, slices, rows, outputs),
            )
            | "Merge" >> beam.CombineGlobally(lambda parts: _merge(parts)).without_defaults()
            | "Write"
            >> beam.Map(
                lambda totals: storage.write_json(
                    summary_path, _summarise(manifest, slices, totals)
                )
            )
        )
    summary = storage.read_json(summary_path)
    counted = summary["rows"]["eval"] if summary else 0
    if counted != manifest.rows.eval:
        raise EstrataError(
            f"The pass counted {counted:,} of {manifest.rows.eval:,} evaluation rows. "
            f"Can every Beam worker read and write {job_dir}?"
        )
    return dict(summary)
