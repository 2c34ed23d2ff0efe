"""`estrata batch-predict`: `predict` as a Beam pipeline, for inputs beyond one machine."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from estrata import storage
from estrata.data import pipelines, runner
from estrata.data.files.discovery import find_files
from estrata.data.files.remote import size_of
from estrata.data.pipeline_progress import ProgressReporter, show_progress
from estrata.errors import JobError
from estrata.prediction import output_files
from estrata.prediction.pieces import Piece, read_piece
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from trainer.prediction.predict import find_export
from trainer.runs.recognition import list_matching

_SUCCESS_FILE = "_SUCCESS"


def batch_predict(
    model_path: str,
    data: Sequence[str],
    folder: str,
    file_format: str,
    options: Mapping[str, Any],
    beam_arguments: Sequence[str],
    warn: Callable[[str], None] = warnings.warn,
    signature: str | None = None,
    keep: Sequence[str] = (),
) -> int:
    """Writes part files in input order, then `_SUCCESS`. Returns the number of part files."""
    if file_format not in ("csv", "parquet"):
        raise JobError(f"--format is csv or parquet, not {file_format!r}.")
    export_dir = storage.absolute(find_export(model_path))
    folder = storage.absolute(folder)
    paths = [storage.absolute(p) for p in find_files(data)]
    if storage.list_folder(folder):
        raise JobError(f"{folder} is not empty. Name a new folder for the predictions.")
    predictor = SavedModelPredictor(export_dir, signature)
    files = predictor.input_files(options, keep=keep)
    files.open_all(paths[:1], warn)  # Fail early on a missing column. Workers check the rest.
    part_pattern = rf"part-\d{{6}}-\d{{6}}\.{file_format}"

    def write(piece: Piece, reporter: ProgressReporter) -> None:
        path = os.path.join(folder, f"part-{piece.name}.{file_format}")
        with runner.saving_errors(folder, piece.name), storage.open_write(path) as stream:
            inputs = read_piece(files, piece, reporter)
            batches = (batch.predict(predictor.predict_columns) for batch in inputs)
            rows = output_files.write_batches(stream, batches, file_format == "parquet")
        if not rows:
            storage.remove(path)

    try:
        progress = show_progress("Predicting", sum(map(size_of, paths)), folder)
        with contextlib.closing(predictor), progress as reporter:
            write_piece = functools.partial(write, reporter=reporter)
            piece_reader = pipelines.PieceReader(
                files.open, write_piece, folder, groups_small_files=True
            )
            read = pipelines.ReadTable(paths, piece_reader=piece_reader)
            pieces = pipelines.count_pieces(paths)
            runner.run(lambda pipeline: pipeline | read, beam_arguments, folder, pieces, paths)
    except BaseException:
        for name in list_matching(folder, subfolder="", pattern=part_pattern):
            storage.discard(os.path.join(folder, name))
        raise
    storage.write_bytes(os.path.join(folder, _SUCCESS_FILE), b"")
    return len(list_matching(folder, subfolder="", pattern=part_pattern))
