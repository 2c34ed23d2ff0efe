"""Runs `estrata evaluate SAVED_MODEL`: the figures, and any drift, report and MLflow run."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from estrata import storage
from estrata.errors import JobError
from estrata.formatting import short_path
from estrata.model_analysis import drift
from estrata.model_analysis.analysis import AnalysisOptions, analyse
from estrata.model_analysis.tracking import MlflowRun
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from trainer.commands import terminal
from trainer.commands.comparison import show_comparison


class Destinations(NamedTuple):
    """Where a result goes, besides the terminal."""

    json: str | None
    report: str | None
    mlflow: str | None


def _show(result: Mapping[str, Any]) -> None:
    for label, output in result["predicted_by"].items():
        kind = result.get("tasks", {}).get(label, result)["task"]
        terminal.say(f"{kind.capitalize()} of {label!r}, by the output {output!r}")
    terminal.show_result(result)
    if against := result.get("against"):
        show_comparison(f"Compared with {short_path(against)}", result)
    terminal.say_rows(result["rows"])


def _params(
    result: Mapping[str, Any], data: Sequence[str], options: AnalysisOptions
) -> dict[str, Any]:
    params = {
        "model": result["export_dir"],
        "data": " ".join(data),
        "labels": " ".join(options.labels),
        "slices": ", ".join(result["slices"]),
        "group": options.group,
        "weight": options.weight,
        "signature": options.signature,
        "against": result.get("against"),
        "rows": result["rows"]["eval"],
    }
    return {name: value for name, value in params.items() if value}


def run_analysis(
    model: str,
    data: Sequence[str],
    options: AnalysisOptions,
    against: str | None,
    reference: Sequence[str],
    to: Destinations,
) -> None:
    """Evaluates the SavedModel `model`. Whatever else can fail is tried before the evaluation."""
    if to.report or to.mlflow:
        from estrata.model_analysis import report  # Matplotlib is slow to import.
    if to.report:
        report.check_report_path(to.report)
        if to.json and storage.absolute(to.json) == storage.absolute(to.report):
            raise JobError("--report and --output name the same file.")
    run = MlflowRun(to.mlflow, short_path(os.path.normpath(model))) if to.mlflow else None
    if run:
        run.check()
    found = None
    if reference:
        with contextlib.closing(SavedModelPredictor(model, options.signature)) as predictor:
            reading = options.read_options
            found = drift.compare_files(predictor, data, reference, reading, warn=terminal.warn)
    evaluation = analyse(model, data, options, against, terminal.warn)
    if found:
        evaluation = drift.with_drift(evaluation, found.changes)
    result, page = evaluation.result, None
    _show(result)
    if to.json:
        storage.write_json(storage.absolute(to.json), result)
    if to.report:
        page = report.write_report(evaluation, to.report, model)
        terminal.say(f"Report: {to.report}")
    if run:
        from trainer import pyfunc

        page = page or report.report_page(evaluation, model)
        save = functools.partial(pyfunc.save, model, signature=options.signature)
        run_id = run.log_evaluation(result, page, _params(result, data, options), save)
        terminal.say(f"MLflow: run {run_id}")
