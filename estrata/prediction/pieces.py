"""Reads a Beam task's share of the files as batches for a model."""

from collections.abc import Iterator
from typing import TypeAlias

from estrata.data import pipelines
from estrata.data.files.remote import prefetch_file_heads
from estrata.data.pipeline_progress import ProgressReporter
from estrata.prediction.input_files import InputBatch, InputFiles, with_bytes_read

Piece: TypeAlias = pipelines.FilePiece | pipelines.FileGroup


def read_piece(files: InputFiles, piece: Piece, reporter: ProgressReporter) -> Iterator[InputBatch]:
    """Reads one split of a file, or a group of small files, and reports the progress."""
    if isinstance(piece, pipelines.FileGroup):
        prefetch_file_heads(piece.paths)
        # Drop warnings: the launcher has shown the first file's, and others would repeat them.
        batches = files.read_small_files(files.open_all(piece.paths, warn=lambda text: None))
    else:
        batches = files.read_split(piece.table, piece.split)
    # An unsplittable file can be large, so report its progress per batch.
    if isinstance(piece, pipelines.FilePiece) and piece.split.length is None:
        for index, (batch, size) in enumerate(with_bytes_read(batches, piece.table.file)):
            yield batch
            reporter.add(f"{piece.name}-{index}", batch.rows.num_rows, size)
        return
    rows = 0
    for batch in batches:
        rows += batch.rows.num_rows
        yield batch
    reporter.add(piece.name, rows, piece.size)
