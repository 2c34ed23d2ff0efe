"""`estrata batch-predict`: `predict` as a Beam pipeline, for inputs beyond one machine."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import apache_beam as beam

from estrata import storage
from serving.batch import load_once
from trainer.data import pipelines, runner
from trainer.data.files.finding import find_files
from trainer.errors import JobError
from trainer.evaluation.scoring import export_schema
from trainer.prediction import tables
from trainer.prediction.predict import find_export
from trainer.runs.recognition import named

DONE = "_SUCCESS"


def batch_predict(
    model_path: str,
    data: Sequence[str],
    folder: str,
    file_format: str,
    options: Mapping[str, Any],
    beam_arguments: Sequence[str],
) -> int:
    """Writes files whose names sort in the input's order, then a marker. Returns their count."""
    if file_format not in ("csv", "parquet"):
        raise JobError(f"--format is csv or parquet, not {file_format!r}.")
    export_dir = storage.absolute(find_export(model_path))
    folder = storage.absolute(folder)
    schema = export_schema(export_dir)
    paths = [storage.absolute(p) for p in find_files(data)]
    if storage.list_folder(folder):
        raise JobError(f"{folder} is not empty. Name a new folder for the predictions.")
    open_table = functools.partial(tables.open_for_prediction, schema, options=options)
    parts = rf"part-\d{{6}}-\d{{6}}\.{file_format}"

    def write(piece: pipelines.Piece) -> None:
        model, read = load_once(export_dir), tables.read_rows(piece.table, piece.split)
        batches = (tables.predictions(schema, model, rows) for rows in read)
        path = os.path.join(folder, f"part-{piece.name}.{file_format}")
        with runner.reporting(folder, piece.name), storage.open_write(path) as stream:
            rows = tables.write_batches(stream, batches, file_format == "parquet")
        if not rows:
            storage.remove(path)

    try:
        with runner.running(beam_arguments, folder, pipelines.likely_pieces(paths)) as pipeline:
            pieces = pipelines.Pieces(paths, open_table, folder)
            _ = pipeline | pieces | "Predict" >> beam.Map(lambda piece: write(piece))
    except BaseException:
        for name in named(folder, "", parts):
            storage.discard(os.path.join(folder, name))
        raise
    storage.write_bytes(os.path.join(folder, DONE), b"")
    return len(named(folder, "", parts))
