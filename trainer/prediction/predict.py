"""`estrata predict`: streams files through an export, in order."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from estrata import storage
from estrata.data.files.discovery import find_files
from estrata.data.files.remote import size_of
from estrata.errors import JobError
from estrata.prediction import output_files
from estrata.prediction.input_files import InputBatch
from estrata.prediction.outputs import OutputSpec
from estrata.prediction.saved_model import complete_versions, find_saved_model, read_record
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.progress import Progress
from trainer.data.exports import export_schema
from trainer.prediction.drift_monitor import DriftMonitor
from trainer.prediction.routing import routed_predictions
from trainer.runs.outputs import check_output_path, column_names, require_replaceable
from trainer.runs.partitions import read_index
from trainer.runs.results import RESULT, read_result, require_result

_MONITORED_ROWS = 10_000
_MAX_WARNINGS = 10


def find_export(path: str) -> str:
    """Finds a job folder's export, or else as `find_saved_model` does."""
    if storage.is_folder(path) and not storage.holds_model(path):
        if result := read_result(path):
            return os.path.join(path, result["export_dir"])
        if storage.exists(os.path.join(path, RESULT)) and not complete_versions(path):
            require_result(path)  # Raises, and says why the result cannot be read.
    return find_saved_model(path)


def _require_room(
    output: str, paths: Sequence[str], predictor: SavedModelPredictor, keep: Sequence[str]
) -> None:
    """Raises unless `output` is new, or holds earlier predictions."""
    if predictor.schema:
        check_output_path(output, paths, read_record(predictor.path) or {})
    elif output != "-":
        names = sorted(predictor.signature.outputs)

        def is_earlier_output(path: str) -> bool:
            return [name for name in column_names(path) if name not in keep] == names

        require_replaceable(output, "a file of predictions", is_earlier_output, paths)


def _predictions(
    predictor: SavedModelPredictor, batches: Iterable[InputBatch], warn: Callable[[str], None]
) -> Iterator[pa.RecordBatch]:
    """Yields predictions. For a model from `estrata run`, then warns of columns that drifted."""
    export_dir, monitor = predictor.path, None
    if predictor.schema:
        monitor = DriftMonitor(export_dir, export_schema(export_dir), _MONITORED_ROWS)
    for batch in batches:
        if monitor:
            monitor.add(batch.rows)
        yield batch.predict(predictor.predict_columns)
    changes = monitor.changes(distributions=False) if monitor else []
    for change in changes[:_MAX_WARNINGS]:
        warn(f"Warning: {change}.")
    if len(changes) > _MAX_WARNINGS:
        warn(f"`estrata drift` lists {len(changes) - _MAX_WARNINGS:,} more such columns.")


def predict(
    model_path: str,
    data: Sequence[str],
    output: str,
    options: Mapping[str, Any],
    warn: Callable[[str], None] = warnings.warn,
    signature: str | None = None,
    copies_keys: bool = True,
    keep: Sequence[str] = (),
) -> int:
    """Writes a prediction for each row of the files, and returns their number.

    With `copies_keys`, the key and any partition columns come before the predictions. So do the
    columns of `keep`, as they are written.
    """
    paths = find_files(data)
    progress = Progress("Predicting", sum(map(size_of, paths)))
    notes: list[str] = []  # Shown once the progress bar has gone.
    spec: OutputSpec | None
    may_be_search = storage.is_folder(model_path) and not read_result(model_path)
    if may_be_search and (index := read_index(model_path)):
        if signature:
            raise JobError("--signature needs one model, not a search's folder.")
        training_files = [source.path for source in index.sources["train"]]
        check_output_path(output, [*paths, *training_files], {})
        spec = index.table.output_spec
        predicted = routed_predictions(
            model_path, index, paths, options, notes.append, progress, keep
        )
    else:
        predictor = SavedModelPredictor(find_export(model_path), signature)
        _require_room(output, paths, predictor, keep)
        batches = predictor.input_files(options, keep=keep).read(paths, progress, warn)
        _ = predictor.model  # Load now, so that the progress bar's speed excludes loading.
        spec, predicted = predictor.output_spec, _predictions(predictor, batches, notes.append)
    if spec and not copies_keys:
        predicted = (batch.select([*keep, *spec.schema.names]) for batch in predicted)
    is_on_screen = output == "-" and sys.stdout.isatty()
    with contextlib.nullcontext() if is_on_screen else progress:
        written = output_files.write_output(output, predicted)
    for note in notes:
        warn(note)
    return written
