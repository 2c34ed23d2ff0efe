"""Reads a partitioned search's folder: its index, and each partition's result and model."""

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
from estrata.columns.arrow import cast_to_text
from estrata.columns.kinds import AnyColumn, Column
from estrata.errors import JobError
from estrata.validation import FrozenModel
from trainer.data.manifest import FORMAT, SourceFile, read_stored
from trainer.data.schema import Schema
from trainer.runs.results import RESULT, stored_json

SEARCH_INDEX = "search.json"
Key = tuple[str | None, ...]
_FIELDS_BY_STATUS: dict[str, dict[str, type]] = {
    "done": dict.fromkeys(("settings", "rows", "validation", "test"), dict),
    "failed": {"error": str},
    "empty": {},
}


class SearchIndex(FrozenModel):
    """The contents of `search.json`."""

    format: int = FORMAT
    settings: dict[str, Any]
    sources: dict[str, tuple[SourceFile, ...]]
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


def partition_folder(job_dir: str, key: Key) -> str:
    """Names a partition's folder by its key's letters and digits, and a digest for uniqueness."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(value or "" for value in key))[:40]
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:12]
    return os.path.join(job_dir, "partitions", f"{readable.strip('_') or 'all'}-{digest}")


def _key_text(values: pa.Array) -> pa.Array:
    """Formats key values. A grid's float32 latitude becomes 52.1, as in a table, not 52.099998."""
    if not pa.types.is_floating(values.type):
        return cast_to_text(values)
    narrow = values.cast(pa.float32(), safe=False)
    is_float32 = pc.equal(narrow.cast(values.type), values)
    return pc.if_else(is_float32, cast_to_text(narrow), cast_to_text(values))


def group_by_partition(
    rows: pa.RecordBatch, columns: Sequence[Column]
) -> Iterator[tuple[Key, np.ndarray]]:
    """Yields each partition's key, and the indices of its rows."""
    if not columns:
        yield (), np.arange(rows.num_rows)
        return
    keys = {f"k{i}": _key_text(rows.column(column.name)) for i, column in enumerate(columns)}
    table = pa.table(keys | {"index": np.arange(rows.num_rows)})
    groups = table.group_by(list(keys), use_threads=False).aggregate([("index", "list")])
    distinct = zip(*(groups[name].to_pylist() for name in keys), strict=True)
    for key, indices in zip(distinct, groups["index_list"], strict=True):
        yield key, indices.values.to_numpy()


def read_index(job_dir: str) -> SearchIndex | None:
    path = os.path.join(job_dir, SEARCH_INDEX)
    remedy = "Move it away, and `estrata search` starts anew."
    if (index := read_stored(SearchIndex, path, remedy)) is None and storage.exists(path):
        raise JobError(f"{path} is damaged, or is not estrata's. {remedy}")
    return index


def read_partition_result(folder: str) -> dict[str, Any] | None:
    """Returns a partition's `result.json`, or None if it is missing or damaged."""
    stored = stored_json(folder, RESULT)
    if not isinstance(stored, dict) or str(stored.get("status")) not in _FIELDS_BY_STATUS:
        return None
    fields = _FIELDS_BY_STATUS[stored["status"]]
    return stored if all(isinstance(stored.get(n), kind) for n, kind in fields.items()) else None


def partition_result(folder: str) -> dict[str, Any]:
    """Returns a partition's result. Its status is "missing" if the result or model is gone."""
    result = read_partition_result(folder) or {"status": "missing"}
    graph = os.path.join(folder, "model", "saved_model.pb")
    if result["status"] == "done" and not storage.exists(graph):
        return {"status": "missing"}
    return result
