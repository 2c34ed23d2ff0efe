"""`estrata.evaluate`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from estrata.data.arrow_files import frame_as_file
from estrata.logging import quiet
from estrata.model_analysis.analysis import AnalysisOptions, analyse

Path = str | bytes | os.PathLike[str]


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | bytes | os.PathLike) else list(value)


@quiet(native=False)
def evaluate(
    model: Path,
    data: Any,
    label: str | Sequence[str] | Mapping[str, str] = (),
    slices: str | Sequence[str | Sequence[str]] = (),
    group: str | None = None,
    weight: str | None = None,
    against: Path | None = None,
    *,
    report: Path | None = None,
    signature: str | None = None,
    task: str | None = None,
    label_map: Mapping[str, str] | None = None,
    read_options: Mapping[str, Any] | None = None,
    beam_arguments: Sequence[str] = (),
) -> dict[str, Any]:
    """Evaluates any SavedModel on labelled rows, as `estrata evaluate` does.

    Args:
        model: A SavedModel, a folder of versions, or a `model_dir` with one exporter.
        data: A pandas DataFrame; a file, glob or folder, or a list of them; or a sample's folder.
        label: The label's column, or several. `"COLUMN=OUTPUT"`, or a dict of columns and outputs,
            names the output that predicts it. A job's export knows its labels.
        slices: Columns for whose every value to give the metrics. A tuple of columns crosses them.
        group: A column whose rows are ranked against each other, such as a user or a query.
        weight: A column that says how much each row counts.
        against: Another model. The result then has `changes` (this one minus that) and `flips`.
        report: An HTML file to write.
        signature: The signature to call.
        task: "classification" or "regression", if the labels do not show which.
        label_map: Replaces values of the labels, such as `{"cat": "0"}`.
        read_options: A CSV file's `columns`, `decimal` or `encoding`.
        beam_arguments: Beam's options. With none, the work runs on this machine.

    Returns:
        The fields of `result.json`.

    Example:
        >>> result = estrata.evaluate("run", "eval-*.tfrecord", label="fraud", slices=["country"])
        >>> result["slices"]["country"]["NO"]["metrics"]["auc"]["value"]
    """
    labels = [f"{k}={v}" for k, v in label.items()] if isinstance(label, Mapping) else label
    options = AnalysisOptions(
        _listed(labels),
        [each if isinstance(each, str) else tuple(each) for each in _listed(slices)],
        group,
        weight,
        signature,
        task,
        label_map or {},
        read_options or {},
        beam_arguments,
    )
    if report:
        from estrata.model_analysis import report as reports  # Matplotlib is slow to import.

        reports.check_report_path(os.fsdecode(report))
    are_paths = isinstance(data, str | bytes | os.PathLike | list | tuple)
    with contextlib.nullcontext(data) if are_paths else frame_as_file(data) as files:
        paths = list(map(os.fsdecode, _listed(files)))
        other = None if against is None else os.fsdecode(against)
        evaluation = analyse(os.fsdecode(model), paths, options, other)
    result = evaluation.result
    if not are_paths:
        result["data"] = []
    if report:
        reports.write_report(evaluation, os.fsdecode(report), result["export_dir"])
    return result
