"""Predicts each row with the model of its own partition."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata import storage
from trainer.data.manifest import read_stored
from trainer.errors import JobError
from trainer.runs.recognition import RESULT, SEARCH_INDEX, stored_json
from trainer.search.staging import Index, Key, folder_of, grouped

_MODELS_IN_MEMORY = 256
_FIELDS: dict[str, dict[str, type]] = {
    "done": dict.fromkeys(("settings", "rows", "validation", "test"), dict),
    "failed": {"error": str},
    "empty": {},
}


def read_index(job_dir: str) -> Index | None:
    path = os.path.join(job_dir, SEARCH_INDEX)
    remedy = "Move it away, and `estrata search` starts anew."
    if (index := read_stored(Index, path, remedy)) is None and storage.exists(path):
        raise JobError(f"{path} is damaged, or is not estrata's. {remedy}")
    return index


def read_outcome(folder: str) -> dict[str, Any] | None:
    """A partition's result, if it is there and whole."""
    stored = stored_json(folder, RESULT)
    if not isinstance(stored, dict) or (fields := _FIELDS.get(str(stored.get("status")))) is None:
        return None
    return stored if all(isinstance(stored.get(n), kind) for n, kind in fields.items()) else None


def outcome_of(folder: str) -> dict[str, Any]:
    outcome = read_outcome(folder) or {"status": "missing"}
    has_model = outcome["status"] != "done" or storage.exists(
        os.path.join(folder, "model", "saved_model.pb")
    )
    return outcome if has_model else {"status": "missing"}


def routed_predictions(
    job_dir: str, paths: Sequence[str], options: Mapping[str, Any]
) -> Iterator[pa.RecordBatch]:
    """A row whose partition has no model keeps its place, with empty predictions."""
    from serving.saved_model import SavedModel
    from trainer.prediction import predict

    index = read_index(job_dir)
    assert index is not None
    schema, keys = index.table, index.partition_columns
    known = {column.name for column in (*schema.features, *filter(None, [schema.key]))}
    placing = [column for column in keys if column.name not in known]
    to_read = schema.model_copy(update={"features": (*schema.features, *placing)})

    @functools.lru_cache(_MODELS_IN_MEMORY)
    def model_of(key: Key) -> SavedModel | None:
        folder = folder_of(job_dir, key)
        return (
            SavedModel(os.path.join(folder, "model"))
            if outcome_of(folder)["status"] == "done"
            else None
        )

    stored_keys = {key: index.keys[own[0]] for key, own in grouped(index.key_rows, keys)}
    unserved = 0
    for rows in predict.read_all(to_read, paths, options):
        places, pieces = np.full(rows.num_rows, -1), []
        for key, own in grouped(rows, keys):
            if model := model_of(stored_keys.get(key, key)):
                places[own] = places.max() + 1 + np.arange(len(own))
                pieces.append(schema.head.output_columns(model.run_rows(rows.take(own))))
        unserved += int((places < 0).sum())
        predicted = pa.Table.from_batches(pieces, schema.head.output_schema)
        predicted = predicted.take(pa.array(places, mask=places < 0))
        named = [
            c.name
            for c in dict.fromkeys([*([schema.key] if schema.key else []), *keys])
            if c.name in rows.schema.names
        ]
        yield pa.record_batch(
            {n: rows.column(n) for n in named}
            | {n: predicted[n].combine_chunks() for n in predicted.schema.names}
        )
    if unserved:
        print(
            f"{unserved:,} rows belong to no partition with a model; their predictions are empty.",
            file=sys.stderr,
        )
