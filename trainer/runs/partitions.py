"""What a search's folder holds: an index, and each partition's rows, result and model."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata import storage
from estrata.columns.arrow import spelled
from estrata.columns.kinds import AnyColumn, Column
from estrata.errors import JobError
from estrata.validation import FrozenModel
from trainer.data.manifest import FORMAT, Source, read_stored
from trainer.data.schema import Schema
from trainer.runs.results import RESULT, stored_json

SEARCH_INDEX = "search.json"
Key = tuple[str | None, ...]
_FIELDS: dict[str, dict[str, type]] = {
    "done": dict.fromkeys(("settings", "rows", "validation", "test"), dict),
    "failed": {"error": str},
    "empty": {},
}


class Index(FrozenModel):
    """What `search.json` holds."""

    format: int = FORMAT
    settings: dict[str, Any]
    sources: dict[str, tuple[Source, ...]]
    table: Schema
    partition_columns: tuple[AnyColumn, ...]
    keys: tuple[Key, ...]
    coordinate_names: tuple[str, ...]
    coordinates: tuple[tuple[float | None, ...], ...]

    @property
    def key_rows(self) -> pa.RecordBatch:
        return key_rows(self.keys, self.partition_columns)


def key_rows(keys: Sequence[Key], columns: Sequence[Column]) -> pa.RecordBatch:
    texts = [pa.array(values, pa.string()) for values in zip(*keys, strict=True)]
    return pa.record_batch(
        {c.name: text.cast(c.arrow_type) for c, text in zip(columns, texts, strict=True)}
    )


def folder_of(job_dir: str, key: Key) -> str:
    """Only letters and digits of a value reach the path; the digest keeps values apart."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(value or "" for value in key))[:40]
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:12]
    return os.path.join(job_dir, "partitions", f"{readable.strip('_') or 'all'}-{digest}")


def _spelled(values: pa.Array) -> pa.Array:
    """A grid's float32 latitude is spelled 52.1, as a table would have it, not 52.099998..."""
    if not pa.types.is_floating(values.type):
        return spelled(values)
    narrow = values.cast(pa.float32(), safe=False)
    return pc.if_else(pc.equal(narrow.cast(values.type), values), spelled(narrow), spelled(values))


def grouped(rows: pa.RecordBatch, columns: Sequence[Column]) -> Iterator[tuple[Key, np.ndarray]]:
    """Yields each partition's key, and the places of its rows."""
    if not columns:
        yield (), np.arange(rows.num_rows)
        return
    keys = {f"k{i}": _spelled(rows.column(column.name)) for i, column in enumerate(columns)}
    table = pa.table(keys | {"place": np.arange(rows.num_rows)})
    groups = table.group_by(list(keys), use_threads=False).aggregate([("place", "list")])
    distinct = zip(*(groups[name].to_pylist() for name in keys), strict=True)
    for key, places in zip(distinct, groups["place_list"], strict=True):
        yield key, places.values.to_numpy()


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
    graph = os.path.join(folder, "model", "saved_model.pb")
    if outcome["status"] == "done" and not storage.exists(graph):
        return {"status": "missing"}
    return outcome
