"""`estrata batch-predict`: `predict` as a Beam pipeline, for inputs beyond one machine."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from estrata import storage
from estrata.data import pipelines, runner
from estrata.data.files.discovery import find_files
from estrata.data.files.remote import fetch_beginnings
from estrata.data.options import ReadOptions
from estrata.data.pipeline_progress import ProgressReporter, show_progress
from estrata.errors import JobError
from estrata.prediction import read_progress
from estrata.prediction.saved_model import SavedModel, read_record
from estrata.prediction.signatures import SignatureCall
from estrata.prediction.sources import open_source
from serving.batch import load_once
from trainer.data.exports import export_schema
from trainer.prediction import tables
from trainer.prediction.predict import find_export
from trainer.runs.recognition import list_matching

DONE = "_SUCCESS"
# How to open a file, and how to predict a piece of it.
_Steps = tuple[Callable[[str], Any], Callable[[Any], Iterator[pa.RecordBatch]]]


def _by_schema(export_dir: str, options: Mapping[str, Any]) -> _Steps:
    schema = export_schema(export_dir)
    spec = schema.output_spec
    open_table = functools.partial(tables.open_for_prediction, schema, options=options)

    def predict_piece(piece: pipelines.Piece | pipelines.Bundle) -> Iterator[pa.RecordBatch]:
        if isinstance(piece, pipelines.Bundle):
            fetch_beginnings(piece.paths)
            batches = tables.read_small_files(tables.open_all(schema, piece.paths, options), None)
        else:
            batches = tables.read_rows(piece.table, piece.split, schema.coded_text)
        for rows in batches:
            yield tables.predictions(spec, load_once(export_dir), rows)

    return open_table, predict_piece


def _warm_up(export_dir: str) -> None:
    """TensorFlow compiles a graph at its first call. Any fault shows again with the real rows."""
    columns = {c.name: pa.nulls(0, c.arrow_type) for c in export_schema(export_dir).features}
    with contextlib.suppress(Exception):
        load_once(export_dir).run_rows(pa.record_batch(columns))


def _by_signature(
    export_dir: str,
    signature: str | None,
    options: Mapping[str, Any],
    first_path: str,
    warn: Callable[[str], None],
) -> _Steps:
    reading = ReadOptions(**options)
    with contextlib.closing(SavedModel(export_dir)) as model:  # Faults show before the pipeline.
        SignatureCall(model, signature).inputs.check(open_source(first_path, reading).file, warn)

    def predict_piece(piece: pipelines.Piece) -> Iterator[pa.RecordBatch]:
        call = SignatureCall(load_once(export_dir), signature)
        call.inputs.check(piece.table.file, lambda note: None)
        yield from call.on_split(piece.table.file, piece.split)

    return functools.partial(open_source, options=reading), predict_piece


def _report_progress(
    batches: Iterator[pa.RecordBatch],
    piece: pipelines.Piece | pipelines.Bundle,
    reporter: ProgressReporter,
) -> Iterator[pa.RecordBatch]:
    if isinstance(piece, pipelines.Piece) and piece.split.length is None:  # It may take long.
        for place, (batch, size) in enumerate(read_progress.with_bytes(batches, piece.table.file)):
            yield batch
            reporter.add(f"{piece.name}-{place}", batch.num_rows, size)
        return
    rows = 0
    for batch in batches:
        rows += batch.num_rows
        yield batch
    reporter.add(piece.name, rows, piece.size)


def batch_predict(
    model_path: str,
    data: Sequence[str],
    folder: str,
    file_format: str,
    options: Mapping[str, Any],
    beam_arguments: Sequence[str],
    warn: Callable[[str], None] = warnings.warn,
    signature: str | None = None,
) -> int:
    """Writes files whose names sort in the input's order, then a marker. Returns their count."""
    if file_format not in ("csv", "parquet"):
        raise JobError(f"--format is csv or parquet, not {file_format!r}.")
    export_dir = storage.absolute(find_export(model_path))
    folder = storage.absolute(folder)
    paths = [storage.absolute(p) for p in find_files(data)]
    if storage.list_folder(folder):
        raise JobError(f"{folder} is not empty. Name a new folder for the predictions.")
    is_by_schema = not signature and bool(read_record(export_dir))
    if not is_by_schema:
        open_table, predict_piece = _by_signature(export_dir, signature, options, paths[0], warn)
    else:
        open_table, predict_piece = _by_schema(export_dir, options)
        if not beam_arguments:  # This process does the work, once it has split the files.
            threading.Thread(target=_warm_up, args=[export_dir]).start()
    parts = rf"part-\d{{6}}-\d{{6}}\.{file_format}"

    def write(piece: pipelines.Piece | pipelines.Bundle, reporter: ProgressReporter) -> None:
        path = os.path.join(folder, f"part-{piece.name}.{file_format}")
        with runner.reporting(folder, piece.name), storage.open_write(path) as stream:
            batches = _report_progress(predict_piece(piece), piece, reporter)
            rows = tables.write_batches(stream, batches, file_format == "parquet")
        if not rows:
            storage.remove(path)

    try:
        with show_progress(
            read_progress.TITLE, read_progress.total_bytes(paths), folder
        ) as reporter:
            predict = functools.partial(write, reporter=reporter)
            piece_reader = pipelines.PieceReader(open_table, predict, folder, is_by_schema)
            read = pipelines.ReadTable(paths, piece_reader=piece_reader)
            pieces = pipelines.count_pieces(paths)
            runner.run(lambda pipeline: pipeline | read, beam_arguments, folder, pieces, paths)
    except BaseException:
        for name in list_matching(folder, "", parts):
            storage.discard(os.path.join(folder, name))
        raise
    storage.write_bytes(os.path.join(folder, DONE), b"")
    return len(list_matching(folder, "", parts))
