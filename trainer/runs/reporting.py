"""Evaluates a finished run's export, and builds its `result.json` and HTML report."""

import contextlib
import dataclasses
from typing import Any

from estrata.evaluation.evaluate import evaluate
from estrata.evaluation.importance import prediction_budget
from estrata.evaluation.plots import LearningCurves
from estrata.evaluation.profile import read_profile
from estrata.evaluation.report import render_report
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.lifecycle.curves import VALIDATION_LOSS, kept_step, read_curves
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from trainer.data.exports import export_schema
from trainer.data.manifest import FORMAT, Prepared
from trainer.model.final_figures import FinalPass
from trainer.settings import Job


def _add_advice(result: dict[str, Any]) -> None:
    """Appends to each finding the job file setting that addresses it, if there is one."""
    advice = {"leak": " If that is not known when you predict, list it in data.ignore."}
    if result["positive"] is not None:
        kinds = ("class_never_predicted", "class_rarely_found")
        advice |= dict.fromkeys(kinds, " eval.threshold trades precision for recall.")
    for finding in result["findings"]:
        finding["message"] += advice.get(finding["kind"], "")


def _learning_curves(job_dir: str, global_step: int, loss_title: str) -> LearningCurves:
    ledger, curves = Ledger(job_dir), read_curves(job_dir)
    evaluations = {step: ledger.evaluation(step) for step in ledger.evaluated_steps()}
    return LearningCurves(
        training=curves["loss"],
        validation=curves[VALIDATION_LOSS],
        evaluation={step: metrics["loss"] for step, metrics in evaluations.items() if metrics},
        kept_step=kept_step(curves, global_step),
        loss_title=loss_title,
    )


def result_and_report(
    job: Job, job_dir: str, export_dir: str, global_step: int, is_exact: bool = False
) -> tuple[dict[str, Any], bytes]:
    """Returns the result and its HTML. With `is_exact`, metrics use every evaluation row."""
    prepared = Prepared(job_dir)
    manifest = prepared.require_manifest()
    schema, final_pass = manifest.table, FinalPass(job_dir, manifest, job.eval.slices)
    with contextlib.closing(SavedModelPredictor(export_dir)) as model:
        evaluation = evaluate(
            model,
            prepared.read_sample(final=True),
            manifest.eval_config(job.eval.slices, export_schema(export_dir).threshold),
            exact_figures=final_pass.figures(export_dir) if is_exact else None,
            features=schema.features,
            importance_budget=prediction_budget(manifest.rows.train, schema.cells_per_row),
            profile=read_profile(prepared.profile_path, prepared.vocabularies) or {},
            profiled_columns=schema.columns,
        )
    sample_metrics = evaluation.design.estimate_all(evaluation.outcomes[0])
    result = {
        "format": FORMAT,
        "global_step": global_step,
        "export_dir": export_dir.removeprefix(job_dir).lstrip("/"),
        "split": manifest.stated_split,
        "sample_loss": sample_metrics[schema.eval_task.loss_metric].value,
        **evaluation.result,
        "rows": manifest.rows.model_dump() | {"final": evaluation.result["rows"]["final"]},
    }
    _add_advice(result)
    if manifest.start:
        stated = {"folder", "global_step", "learnt_rows"}
        result["warm_start"] = manifest.start.model_dump(include=stated)
    curves = _learning_curves(job_dir, global_step, schema.head.curve_title)
    evaluation = dataclasses.replace(evaluation, result=result)
    return result, render_report(evaluation, curves, manifest.strata)
