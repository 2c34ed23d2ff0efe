"""Predicts each row with the model of its own partition."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.prediction.input_files import SchemaFiles
from estrata.prediction.kept_columns import require_no_clash, with_kept
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.progress import Progress
from trainer.runs.partitions import (
    Key,
    SearchIndex,
    group_by_partition,
    partition_folder,
    partition_result,
)

_MODELS_IN_MEMORY = 256


def routed_predictions(
    job_dir: str,
    index: SearchIndex,
    paths: Sequence[str],
    options: Mapping[str, Any],
    warn: Callable[[str], None],
    progress: Progress,
    keep: Sequence[str] = (),
) -> Iterator[pa.RecordBatch]:
    """Yields predictions in input order. They are empty for a partition with no model."""
    schema, spec, keys = index.table, index.table.output_spec, index.partition_columns
    known = [column.name for column in (*schema.features, schema.key) if column]
    extras = tuple(column for column in keys if column.name not in known)
    with_keys = schema.model_copy(update={"extras": extras})
    require_no_clash(keep, spec.schema.names)
    files = SchemaFiles(with_keys, options, [column.name for column in keys], keep)
    copied = [column.name for column in (schema.key, *keys) if column]

    @functools.lru_cache(_MODELS_IN_MEMORY)
    def predictor_for(key: Key) -> SavedModelPredictor | None:
        folder = partition_folder(job_dir, key)
        is_done = partition_result(folder)["status"] == "done"
        return SavedModelPredictor(os.path.join(folder, "model")) if is_done else None

    stored_keys = {key: index.keys[ids[0]] for key, ids in group_by_partition(index.key_rows, keys)}
    skipped = 0
    for rows, _ in files.read(paths, progress):
        order, pieces = np.full(rows.num_rows, -1), []
        for key, members in group_by_partition(rows, keys):
            if predictor := predictor_for(stored_keys.get(key, key)):
                order[members] = order.max() + 1 + np.arange(len(members))
                pieces.append(spec.columns(predictor(rows.take(members))))
        skipped += int((order < 0).sum())
        predicted = pa.Table.from_batches(pieces, spec.schema)
        predicted = predicted.take(pa.array(order, mask=order < 0))
        columns = pa.record_batch(
            {n: rows.column(n) for n in copied if n in rows.schema.names}
            | {n: predicted[n].combine_chunks() for n in predicted.schema.names}
        )
        yield with_kept(columns, rows, len(spec.schema))
    if skipped:
        warn(f"{skipped:,} rows belong to no partition with a model; their predictions are empty.")
