"""Reads the data once and writes it out by partition, so that a worker reads only its own rows."""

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
from trainer.runs.partitions import Key, SearchIndex, group_by_partition, key_rows, partition_folder
from trainer.settings import Job
from trainer.tasks.labels import LabelSummaries

_BUFFER_BYTES = 256 << 20
Coordinates = dict[Key, tuple[float | None, ...]]


def search_settings(job: Job) -> dict[str, Any]:
    """Returns the settings that must stay the same for a search to resume."""
    sections = {"task", "seed", "data", "search", "train", "model"}
    return job.model_dump(
        mode="json", include=sections, exclude={"data": {"train"}}, exclude_defaults=True
    )


def _coordinates(job: Job, names: Sequence[str]) -> tuple[str, ...]:
    if job.search.coordinates or not job.search.partition:
        return job.search.coordinates or ()
    usual = [("lat", "lon"), ("latitude", "longitude")]
    return next((pair for pair in usual if set(pair) <= set(names)), ())


def _schema(job: Job, first_rows: reader.FirstRows) -> Schema:
    """Infers the schema. By default, partition, time and coordinate columns are not features."""
    data, time = job.data, job.search.time
    used = (*data.features, *data.label, data.key)
    left_out = [name for name in first_rows.samples if name not in used]
    data = data.model_copy(update={"ignore": (*data.ignore, *left_out)})
    schema = infer_schema(job.model_copy(update={"data": data}), first_rows.paths)
    for column in schema.features:
        if column.form == ARRAYS:
            raise JobError(f"A search cannot use the {column.kind} column {column.name!r}.")
    extras = first_rows.with_formats([first_rows.column(n, data.kinds.get(n)) for n in left_out])
    extras = [*extras, *(column for column in schema.extras if column.name not in left_out)]
    # Sorted by name, so that a table and a grid of the same data give the same model.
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
) -> tuple[tuple[Coordinates, collections.Counter[str]], LabelSummaries]:
    """Writes the rows. Returns each partition's coordinates, and the row count of each class."""
    storage.remove(os.path.join(job_dir, "partitions"))
    buffers: dict[Key, list[pa.RecordBatch]] = collections.defaultdict(list)
    locations: Coordinates = {}
    seen = collections.Counter[str]()
    buffered, flushes = 0, itertools.count()

    def flush() -> None:
        name = f"{next(flushes):05d}.parquet"
        for key, batches in buffers.items():
            path = os.path.join(partition_folder(job_dir, key), "rows", name)
            write_parquet(path, pa.Table.from_batches(batches))
        buffers.clear()

    for path in paths:
        for rows, _ in reader.TypedFile.with_labels(schema, path).read():
            for name in schema.class_labels:
                counted = pc.value_counts(rows.column(name).drop_null()).to_pylist()
                seen.update({each["values"]: each["counts"] for each in counted})
                # Raises as soon as there are too many classes.
                schema.label_reader.find_classes([seen], path, inferred=False)
            for key, members in group_by_partition(rows, schema.named(job.search.partition)):
                buffers[key].append(subset := rows.take(members))
                if None in locations.get(key, (None,)):
                    locations[key] = tuple(pc.mean(subset[name]).as_py() for name in coordinates)
            if (buffered := buffered + rows.nbytes) > _BUFFER_BYTES:
                flush()
                buffered = 0
    flush()
    if not locations:
        raise DataError(f"{paths[0]} has no rows.")
    return (locations, seen), [seen]


def stage(job: Job, job_dir: str, paths: Sequence[str]) -> SearchIndex:
    sources = {"train": tuple(map(provenance.describe_file, paths))}
    first = reader.open_file(paths[0], read_options(job))
    coordinates = _coordinates(job, first.names)
    names = dict.fromkeys([*job.search.partition, *coordinates, *filter(None, [job.search.time])])
    first_rows = reader.FirstRows(first, paths, list(names))
    schema, (locations, class_rows) = read_labelled(
        job,
        paths[0],
        lambda job: _schema(job, first_rows),
        lambda schema: _write_partitions(schema, job, job_dir, paths, coordinates),
    )
    # Use one positive class for all the partitions, so that their metrics can be compared.
    schema = schema.with_positive(job.data.positive, [class_rows[name] for name in schema.classes])
    columns, keys = schema.named(job.search.partition), list(locations)
    if columns:
        order = pc.sort_indices(key_rows(keys, columns), [(c.name, "ascending") for c in columns])
        keys = [keys[index] for index in order.to_pylist()]
    return SearchIndex(
        settings=search_settings(job),
        sources=sources,
        table=schema,
        partition_columns=tuple(columns),
        keys=tuple(keys),
        coordinate_names=coordinates,
        coordinates=tuple(locations[key] for key in keys),
    )
