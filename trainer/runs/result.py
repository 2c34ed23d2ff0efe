"""A finished run's `result.json`, from its export and its evaluation rows."""

import contextlib
from typing import Any

import pyarrow as pa

from estrata.evaluation import drift, summary
from estrata.evaluation.findings import findings
from estrata.evaluation.importance import importance
from estrata.evaluation.profile import read_profile
from estrata.evaluation.report import render_report
from estrata.evaluation.scoring import design_of, threshold_of
from trainer.data.manifest import FORMAT, Manifest, Prepared
from trainer.model.final_figures import FinalPass
from trainer.settings import Job
from trainer.tasks.task import Outcomes


def summarise(job: Job, manifest: Manifest, sample: pa.Table, outcomes: Outcomes) -> dict[str, Any]:
    design = design_of(sample, manifest.table)
    figures = summary.measure(
        manifest, job.eval.slices, sample, outcomes, design.weights, design.figure
    )
    return summary.summarise(manifest, figures)


def result_and_report(
    job: Job, job_dir: str, export_dir: str, global_step: int, is_exact: bool = False
) -> tuple[dict[str, Any], bytes]:
    from estrata.prediction.saved_model import SavedModel

    prepared = Prepared(job_dir)
    manifest = prepared.require_manifest()
    sample = prepared.read_sample(final=True)
    with contextlib.closing(SavedModel(export_dir)) as model:
        outcomes = manifest.table.head.outcomes(sample, model.run_rows(sample))
        importances = importance(model, manifest, sample, outcomes)
    design = design_of(sample, manifest.table)
    if is_exact:
        figures = FinalPass(job_dir, manifest, job.eval.slices).figures(export_dir)
        del figures["rows"]
    else:
        figures = summarise(job, manifest, sample, outcomes)
    final_rows = manifest.rows.eval if is_exact else manifest.rows.sample
    result = {
        "format": FORMAT,
        "task": manifest.table.task,
        "labels": [label.name for label in manifest.table.labels],
        "global_step": global_step,
        "export_dir": export_dir.removeprefix(job_dir).lstrip("/"),
        "split": manifest.stated_split,
        "rows": manifest.rows.model_dump() | {"final": final_rows},
        "threshold": threshold_of(export_dir),
        "sample_loss": design.headline(outcomes)[manifest.table.head.loss_metric].value,
        **figures,
    }
    if manifest.start:
        stated = {"folder", "global_step", "learnt_rows"}
        result["warm_start"] = manifest.start.model_dump(include=stated)
    outlines = read_profile(prepared.profile_path, prepared.vocabularies) or {}
    observed = drift.observe(manifest.table, outlines, sample, design.weights)
    changes = drift.changes(observed, design.weights, design.units)
    result |= {
        "findings": findings(manifest, result, design, outcomes, observed, changes),
        "drift": {c.column: c.now for c in changes if c.what == drift.DISTRIBUTION},
        "importance": importances,
    }
    return result, render_report(job_dir, manifest, result, design, outcomes, changes)
