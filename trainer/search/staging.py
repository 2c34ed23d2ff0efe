"""Reads the data once and writes each partition apart, so that a worker reads only its own."""

import collections
import itertools
import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from estrata import storage
from estrata.columns.column import ARRAYS
from estrata.data.arrow_files import write_parquet
from estrata.data.files import reader
from estrata.errors import DataError, JobError
from trainer.data.preparation import provenance
from trainer.data.preparation.inference import infer_schema, read_labelled, read_options
from trainer.data.schema import Schema
from trainer.runs.partitions import Index, Key, folder_of, grouped, key_rows
from trainer.settings import Job
from trainer.tasks.task import Seen

_BUFFER_BYTES = 256 << 20
Places = dict[Key, tuple[float | None, ...]]


def settings_of(job: Job) -> dict[str, Any]:
    shaping = {"task", "seed", "data", "search", "train", "model"}
    return job.model_dump(
        mode="json", include=shaping, exclude={"data": {"train"}}, exclude_defaults=True
    )


def _coordinates(job: Job, names: Sequence[str]) -> tuple[str, ...]:
    if job.search.coordinates or not job.search.partition:
        return job.search.coordinates or ()
    usual = [("lat", "lon"), ("latitude", "longitude")]
    return next((pair for pair in usual if set(pair) <= set(names)), ())


def _schema(job: Job, beginning: reader.FirstRows) -> Schema:
    """`beginning` has the columns that place a row. They are features only if the job says so."""
    data, time = job.data, job.search.time
    aside = [
        name for name in beginning.samples if name not in (*data.features, *data.label, data.key)
    ]
    data = data.model_copy(update={"ignore": (*data.ignore, *aside)})
    schema = infer_schema(job.model_copy(update={"data": data}), beginning.paths)
    for column in schema.features:
        if column.form == ARRAYS:
            raise JobError(f"A search cannot use the {column.kind} column {column.name!r}.")
    extras = beginning.with_spellings([beginning.column(n, data.kinds.get(n)) for n in aside])
    extras = [*extras, *(column for column in schema.extras if column.name not in aside)]
    # By name, so that a table and a grid of the same data give the same model.
    features = tuple(sorted(schema.features, key=lambda column: column.name))
    schema = schema.model_copy(update={"features": features, "extras": tuple(extras)})
    for column in schema.columns:
        if column.name == time and not pa.types.is_timestamp(column.arrow_type):
            raise JobError(
                f"search.time must name a column of dates, and {time!r} holds a {column.kind}."
            )
    return schema


def _write_partitions(
    schema: Schema, job: Job, job_dir: str, paths: Sequence[str], coordinates: Sequence[str]
) -> tuple[tuple[Places, collections.Counter[str]], Seen]:
    """Returns where each partition lies, each class's rows, and the classes that occur."""
    storage.remove(os.path.join(job_dir, "partitions"))
    buffers: dict[Key, list[pa.RecordBatch]] = collections.defaultdict(list)
    places: Places = {}
    seen = collections.Counter[str]()
    buffered, flushes = 0, itertools.count()

    def flush() -> None:
        name = f"{next(flushes):05d}.parquet"
        for key, batches in buffers.items():
            path = os.path.join(folder_of(job_dir, key), "rows", name)
            write_parquet(path, pa.Table.from_batches(batches))
        buffers.clear()

    for path in paths:
        for rows, _ in reader.Table.with_labels(schema, path).read():
            for name in schema.class_labels:
                counted = pc.value_counts(rows.column(name).drop_null()).to_pylist()
                seen.update({each["values"]: each["counts"] for each in counted})
                schema.head.settled([seen], path, is_a_guess=False)  # Refuses too many at once.
            for key, members in grouped(rows, schema.named(job.search.partition)):
                buffers[key].append(own := rows.take(members))
                if None in places.get(key, (None,)):
                    places[key] = tuple(pc.mean(own.column(name)).as_py() for name in coordinates)
            if (buffered := buffered + rows.nbytes) > _BUFFER_BYTES:
                flush()
                buffered = 0
    flush()
    if not places:
        raise DataError(f"{paths[0]} has no rows.")
    return (places, seen), [seen]


def stage(job: Job, job_dir: str, paths: Sequence[str]) -> Index:
    sources = {"train": tuple(map(provenance.describe_file, paths))}
    first = reader.open_file(paths[0], read_options(job))
    coordinates = _coordinates(job, first.names)
    placing = dict.fromkeys([*job.search.partition, *coordinates, *filter(None, [job.search.time])])
    beginning = reader.FirstRows(first, paths, list(placing))
    schema, (places, class_rows) = read_labelled(
        job,
        paths[0],
        lambda job: _schema(job, beginning),
        lambda schema: _write_partitions(schema, job, job_dir, paths, coordinates),
    )
    # One class for all the partitions, so that their figures can be compared.
    schema = schema.with_positive(job.data.positive, [class_rows[name] for name in schema.classes])
    columns, keys = schema.named(job.search.partition), list(places)
    if columns:
        order = pc.sort_indices(key_rows(keys, columns), [(c.name, "ascending") for c in columns])
        keys = [keys[place] for place in order.to_pylist()]
    return Index(
        settings=settings_of(job),
        sources=sources,
        table=schema,
        partition_columns=tuple(columns),
        keys=tuple(keys),
        coordinate_names=coordinates,
        coordinates=tuple(places[key] for key in keys),
    )
