"""Reads the data once and writes each partition apart, so that a worker reads only its own."""

import collections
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
from serving import cells
from trainer.data.files import reader
from trainer.data.manifest import FORMAT, Source, write_parquet
from trainer.data.preparation import provenance
from trainer.data.preparation.inference import (
    classes_are_a_guess,
    infer_schema,
    numbers_name_classes,
    read_options,
)
from trainer.data.schema import Column, Schema, describe, infer_kind
from trainer.errors import DataError, JobError
from trainer.job import Job, Section
from trainer.limits import MAX_CLASSES

Key = tuple[str | None, ...]
_BUFFER_BYTES = 256 << 20


class Index(Section):
    """What `search.json` holds."""

    format: int = FORMAT
    settings: dict[str, Any]
    sources: dict[str, tuple[Source, ...]]
    table: Schema
    partition_columns: tuple[Column, ...]
    keys: tuple[Key, ...]
    coordinate_names: tuple[str, ...]
    coordinates: tuple[tuple[float | None, ...], ...]


def folder_of(job_dir: str, key: Key) -> str:
    """Only letters and digits of a value reach the path; the digest keeps values apart."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(value or "" for value in key))[:40]
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:12]
    return os.path.join(job_dir, "partitions", f"{readable.strip('_') or 'all'}-{digest}")


def _spelled(values: pa.Array) -> pa.Array:
    """A grid's float32 latitude is spelled 52.1, as a table would have it, not 52.099998..."""
    if not pa.types.is_floating(values.type):
        return values.cast(pa.string())
    narrow = values.cast(pa.float32(), safe=False)
    was_narrow = pc.and_(
        pc.equal(narrow.cast(pa.float64()), values), pc.not_equal(pc.floor(values), values)
    )
    return pc.if_else(was_narrow, narrow.cast(pa.string()), values.cast(pa.string()))


def grouped(rows: pa.RecordBatch, columns: Sequence[Column]) -> Iterator[tuple[Key, np.ndarray]]:
    """Yields each partition's key, and the places of its rows."""
    if not columns:
        yield (), np.arange(rows.num_rows)
        return
    keys = {f"k{i}": _spelled(rows.column(column.name)) for i, column in enumerate(columns)}
    groups = (
        pa.table(keys | {"place": np.arange(rows.num_rows)})
        .group_by(list(keys), use_threads=False)
        .aggregate([("place", "list")])
    )
    for key, places in zip(
        zip(*(groups[name].to_pylist() for name in keys), strict=True),
        groups["place_list"],
        strict=True,
    ):
        yield key, places.values.to_numpy()


def settings_of(job: Job) -> dict[str, Any]:
    shaping = {"task", "seed", "data", "search", "train"}
    return job.model_dump(
        mode="json", include=shaping, exclude={"data": {"train"}}, exclude_defaults=True
    )


def _schema(job: Job, paths: Sequence[str]) -> tuple[Schema, list[Column], list[str]]:
    search, data = job.search, job.data
    first = reader.open_file(paths[0], read_options(job))
    located = [
        [y, x] for y, x in (("lat", "lon"), ("latitude", "longitude")) if {y, x} <= set(first.names)
    ]
    coordinates = list(search.coordinates or (located[0] if located and search.partition else ()))
    aside = list(dict.fromkeys([*search.partition, *coordinates, *filter(None, [search.time])]))
    reader.require_columns(first, aside)
    ignored = tuple(name for name in aside if name not in (*data.features, *data.label, data.key))
    schema = infer_schema(
        job.model_copy(
            update={"data": data.model_copy(update={"ignore": (*data.ignore, *ignored)})}
        ),
        paths,
    )
    if schema.of_kind("array"):
        raise JobError(f"A search cannot use the array column {schema.of_kind('array')[0].name!r}.")
    known = {column.name: column for column in schema.columns}
    samples = reader.sample_columns([first], aside)
    for name in ignored:
        kind = data.kinds.get(name) or infer_kind(samples[name], data)
        known[name] = describe(name, kind, samples[name], data.missing)
    learnt = reader.with_spellings([known[name] for name in ignored], samples, first, paths)
    known |= {column.name: column for column in learnt}
    if search.time and known[search.time].kind != "timestamp":
        raise JobError(
            f"search.time must name a column of dates, and {search.time!r} holds a "
            f"{known[search.time].kind}."
        )
    # By name, so that a table and a grid of the same data give the same model.
    features = tuple(sorted(schema.features, key=lambda column: column.name))
    schema = schema.model_copy(
        update={"features": features, "extras": tuple(known[name] for name in ignored)}
    )
    return schema, [known[name] for name in search.partition], coordinates


def stage(job: Job, job_dir: str, paths: Sequence[str]) -> Index:
    sources = {"train": tuple(map(provenance.describe_file, paths))}
    schema, partition_columns, coordinates = _schema(job, paths)
    buffers: dict[Key, list[pa.RecordBatch]] = collections.defaultdict(list)
    places: dict[Key, tuple[float | None, ...]] = {}
    classes: set[str] = set()
    buffered = flushes = 0

    def flush() -> None:
        nonlocal buffered, flushes
        for key, batches in buffers.items():
            write_parquet(
                os.path.join(folder_of(job_dir, key), "rows", f"{flushes:05d}.parquet"),
                pa.Table.from_batches(batches),
            )
        buffers.clear()
        buffered, flushes = 0, flushes + 1

    for path in paths:
        maps = {label.name: schema.label_map for label in schema.labels}
        for rows, _ in reader.Table(
            reader.open_file(path, schema.read_options), schema.columns, maps
        ).read():
            if schema.task == "classification":
                classes.update(
                    pc.unique(rows.column(schema.labels[0].name)).drop_null().to_pylist()
                )
                if len(classes) > MAX_CLASSES and classes_are_a_guess(job, schema):
                    return _as_regression(job, job_dir, paths)
                if len(classes) > MAX_CLASSES:
                    raise DataError(
                        f"{path}: the label has more than {MAX_CLASSES:,} classes, the limit. "
                        "If it is a quantity, set task: regression."
                    )
            for key, members in grouped(rows, partition_columns):
                buffers[key].append(own := rows.take(members))
                if None in places.get(key, (None,)):
                    places[key] = tuple(pc.mean(own.column(name)).as_py() for name in coordinates)
            if (buffered := buffered + rows.nbytes) > _BUFFER_BYTES:
                flush()
    if classes_are_a_guess(job, schema) and not numbers_name_classes(classes):
        return _as_regression(job, job_dir, paths)
    flush()
    if not places:
        raise DataError(f"{paths[0]} has no rows.")
    keys = sorted(
        places,
        key=lambda key: [
            _order(column, value) for column, value in zip(partition_columns, key, strict=True)
        ],
    )
    return Index(
        settings=settings_of(job),
        sources=sources,
        table=schema.model_copy(update={"classes": cells.in_natural_order(list(classes))}),
        partition_columns=tuple(partition_columns),
        keys=tuple(keys),
        coordinate_names=tuple(coordinates),
        coordinates=tuple(places[key] for key in keys),
    )


def _as_regression(job: Job, job_dir: str, paths: Sequence[str]) -> Index:
    storage.remove(os.path.join(job_dir, "partitions"))
    index = stage(job.model_copy(update={"task": "regression"}), job_dir, paths)
    return index.model_copy(update={"settings": settings_of(job)})


def _order(column: Column, value: str | None) -> tuple[bool, float, str]:
    return value is None, float(value) if value and column.kind == "number" else 0.0, value or ""
