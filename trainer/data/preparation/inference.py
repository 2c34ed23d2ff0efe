"""Works out a job's schema from its settings and the start of its training data."""

from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from serving import cells
from serving.columns import matched
from trainer.data.files import reader
from trainer.data.files.formats import Format, folder_values
from trainer.data.schema import Column, Schema, describe, infer_kind
from trainer.errors import DataError, JobError
from trainer.job import Job, ReadOptions, Task

_MOST_NUMBERED_CLASSES = 10


def read_options(job: Job) -> ReadOptions:
    return ReadOptions(**job.data.model_dump(include=set(ReadOptions.model_fields)))


def numbers_name_classes(spellings: Collection[str]) -> bool:
    """True for two values, or for a few whole numbers that count up from 0 or 1."""
    if len(spellings) <= 2 or not cells.parse_booleans(pa.array(list(spellings))).null_count:
        return True
    numbers = set(cells.parse_numbers(pa.array(list(spellings)[:100]), ".").to_pylist())
    counted = (set(range(first, first + len(numbers))) for first in (0, 1))
    return len(spellings) <= _MOST_NUMBERED_CLASSES and numbers in counted


def classes_are_a_guess(job: Job, schema: Schema) -> bool:
    """A sorted quantity can open with a few small numbers, and so pass for classes."""
    label = schema.labels[0]
    was_not_text = label.missing[: len(cells.MISSING_VALUE)] == cells.MISSING_VALUE
    return (
        schema.task == "classification"
        and not job.task
        and label.name not in job.data.kinds
        and was_not_text
    )


def _task(job: Job, labels: Sequence[Column], samples: dict[str, pa.Array]) -> Task:
    if job.task or len(labels) > 1:
        return job.task or "regression"
    (label,) = labels
    if label.kind == "timestamp":
        raise JobError(
            f"The label {label.name!r} is a time. Use a number, or set task: classification."
        )
    if label.kind != "number":
        return "classification"
    spellings = pc.unique(cells.as_text(samples[label.name], label.missing)).drop_null()
    is_declared = label.name in job.data.kinds
    return (
        "classification"
        if not is_declared and numbers_name_classes(spellings.to_pylist())
        else "regression"
    )


def _shared_folders(first: Format, paths: Sequence[str]) -> list[str]:
    """A folder that holds every file, such as `split=train`, is no feature."""
    return [
        name
        for name, value in first.folder_cells.items()
        if all(folder_values(path).get(name) == value for path in paths)
    ]


def _with_fields(
    first: Format, names: Sequence[str], kept_whole: Collection[str] = ()
) -> list[str]:
    """Puts `user.age` and the other fields in the place of `user`."""
    found = []
    for name in names:
        found += [name] if name in kept_whole else first.fields_of(name) or [name]
    return list(dict.fromkeys(found))


def infer_schema(job: Job, paths: Sequence[str]) -> Schema:
    """The schema, without its classes: those need every row."""
    data, options = job.data, read_options(job)
    first = reader.open_file(paths[0], options)
    key = [data.key] if data.key else []
    if not first.names:
        raise DataError(f"{first.path} has no rows.")
    chosen = _with_fields(first, data.features, kept_whole=data.kinds)
    ignored = _with_fields(first, data.ignore)
    named = [*data.label, *key, *chosen, *job.eval.slices, *ignored, *data.kinds, *data.shapes]
    reader.require_columns(first, named)
    # A column goes by the job's spelling of its name.
    renamed = {found: name for name, found in matched(named, first.names).items()}
    present = [renamed.get(name, name) for name in first.names]
    taken = {"", *data.label, *key, *ignored, *_shared_folders(first, paths)}
    # An object is used whole only where the job says so, and then its fields are not.
    taken.update(name for name in first.objects if renamed.get(name) not in data.kinds)
    taken.update(_with_fields(first, [*data.label, *key]), data.ignore)
    taken.update(set(_with_fields(first, list(data.kinds))) - set(data.kinds))
    features = [name for name in chosen or present if name in data.features or name not in taken]
    if not features:
        raise DataError(f"{first.path} has no column left to learn from.")
    extras = [name for name in job.eval.slices if name not in (*features, *data.label, *key)]
    names = [*features, *data.label, *extras]
    later_files = (reader.open_file(path, options) for path in paths[1:])
    samples = reader.sample_columns((f for files in ([first], later_files) for f in files), names)
    if not samples:
        raise DataError(f"{first.path} has no rows.")

    def column(name: str) -> Column:
        if name in data.shapes:
            return Column(name=name, kind="array", shape=data.shapes[name], missing=data.missing)
        kind = data.kinds.get(name) or infer_kind(samples[name], options)
        return describe(name, kind, samples[name], options.missing)

    labels = [column(name) for name in data.label]
    for found in (*labels, *map(column, set(job.eval.slices) - set(key))):
        if found.kind == "array":
            raise JobError(f"{found.name!r} holds arrays, so it can only be a feature.")
    task = _task(job, labels, samples)
    if task == "regression":
        labels = [describe(c.name, "number", samples[c.name], options.missing) for c in labels]
    elif labels[0].kind != "category":  # Read as text, so that each class keeps its spelling.
        labels = [labels[0].model_copy(update={"kind": "category"})]
    described = [*map(column, features), *labels, *map(column, extras)]
    learnt = {c.name: c for c in reader.with_spellings(described, samples, first, paths)}
    return Schema(
        task=task,
        features=tuple(learnt[name] for name in features),
        labels=tuple(learnt[name] for name in data.label),
        key=Column(name=data.key, kind="category") if data.key else None,
        extras=tuple(learnt[name] for name in extras),
        read_options=options,
        label_map=data.label_map,
    )
