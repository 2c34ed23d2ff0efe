"""A Beam pass of the export over every row, for `estrata evaluate`."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa

from estrata import storage
from estrata.data import runner
from estrata.data.arrow_files import read_parquet
from estrata.errors import EstrataError
from estrata.evaluation import totals
from estrata.sums import added_up
from serving.batch import Predict
from trainer.data.manifest import Manifest, Prepared

Read = Callable[[Any], Iterable[pa.RecordBatch]]


def figures_of(
    manifest: Manifest,
    export_dir: str,
    slices: Sequence[str],
    parts: Sequence[Any],
    read: Read,
    rows: int,
    beam_arguments: Sequence[str],
    scratch: str,
) -> dict[str, Any]:
    """Exact figures of the `rows` that `read` finds in all the `parts`."""
    summary_path = os.path.join(scratch, "summary.json")
    with runner.running(beam_arguments, scratch, len(parts)) as pipeline:
        _ = (
            runner.spread_out(pipeline, "Files", parts)
            | "Read" >> runner.each(read)
            | "Score"
            >> Predict(
                export_dir,
                finish=lambda rows, outputs: totals.of_rows(manifest, slices, rows, outputs),
            )
            | "Merge" >> beam.CombineGlobally(lambda parts: added_up(parts)).without_defaults()
            | "Write"
            >> beam.Map(
                lambda sums: storage.write_json(summary_path, totals.summarise(manifest, sums))
            )
        )
    figures: dict[str, Any] = storage.read_json(summary_path)
    counted = figures["rows"]["eval"] if figures else 0
    if counted != rows:
        raise EstrataError(
            f"The pass counted {counted:,} of {rows:,} evaluation rows. "
            f"Can every Beam worker read and write {scratch}?"
        )
    return figures


def of_prepared(
    job_dir: str,
    export_dir: str,
    slices: Sequence[str],
    beam_arguments: Sequence[str],
    scratch: str,
) -> dict[str, Any]:
    """Exact figures of a job's own evaluation rows."""
    prepared = Prepared(job_dir)
    manifest = prepared.require_manifest()
    return figures_of(
        manifest,
        export_dir,
        slices,
        [prepared.eval_file(index) for index in range(manifest.eval_files)],
        lambda path: read_parquet(path).to_batches(),
        manifest.rows.eval,
        beam_arguments,
        scratch,
    )
