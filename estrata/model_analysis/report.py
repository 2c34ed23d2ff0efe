"""The HTML report of any model's evaluation, with the curves of the run that trained it."""

import dataclasses

from estrata import storage
from estrata.errors import JobError
from estrata.evaluation.evaluate import Evaluation
from estrata.evaluation.plots import LearningCurves
from estrata.evaluation.report import render_report
from estrata.formatting import short_path
from estrata.lifecycle import curves

# A job's own report lacks this, and so is never replaced by a report on other data.
_GENERATOR = "estrata evaluate"
_HEAD_BYTES = 1024


def check_report_path(path: str) -> None:
    """Raises unless `path` is new, empty or an earlier report of `write_report`."""
    if storage.is_folder(path):
        raise JobError(f"{path} is a folder. Name a file with --report.")
    if not storage.exists(path):
        return
    if storage.is_plain_file(path):
        with storage.open_read(path) as file:
            head = file.read(_HEAD_BYTES)
        if not head or f'<meta name="generator" content="{_GENERATOR}">'.encode() in head:
            return
    raise JobError(
        f"{path} exists and is not an earlier report of `estrata evaluate`, so it is left alone. "
        "Name another file with --report."
    )


def _learning_curves(model_path: str) -> LearningCurves | None:
    if (model_dir := curves.find_model_dir(model_path)) is None:
        return None
    training = curves.read_curves(model_dir)
    evaluations = curves.evaluation_losses(model_dir)
    return LearningCurves(training["loss"], training[curves.VALIDATION_LOSS], {}, named=evaluations)


def report_page(evaluation: Evaluation, model_path: str) -> bytes:
    """Returns the page that `write_report` writes."""
    result = evaluation.result | {"export_dir": model_path}
    result |= {key: short_path(result[key]) for key in ("export_dir", "against") if key in result}
    named = dataclasses.replace(evaluation, result=result)
    return render_report(named, _learning_curves(model_path), generator=_GENERATOR)


def write_report(evaluation: Evaluation, path: str, model_path: str) -> bytes:
    """Writes one page that needs no other file, and returns it.

    Args:
        evaluation: What was measured.
        path: A new file, or an earlier report.
        model_path: The SavedModel. If it is a `model_dir` or lies in one, the page has its curves.

    Example:
        write_report(analyse("models/fraud", ["eval-*"], options), "report.html", "models/fraud")
    """
    check_report_path(path)
    page = report_page(evaluation, model_path)
    storage.write_bytes(storage.absolute(path), page)
    return page
