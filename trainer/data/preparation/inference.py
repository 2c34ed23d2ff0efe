"""Infers a job's schema from its settings and the first rows of its training data."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import pyarrow as pa

from estrata.columns import cells
from estrata.columns.arrow import is_text, match_names
from estrata.columns.kinds import Array, Category, Column
from estrata.data.files import reader
from estrata.data.files.columnar import Columnar
from estrata.data.files.formats import Format, folder_values
from estrata.data.options import ReadOptions
from estrata.errors import DataError, JobError
from trainer.data.schema import Schema
from trainer.settings import Job, SplitBy
from trainer.tasks import TASKS
from trainer.tasks.labels import LabelSummaries, NotClassesError, NumericLabels, infer_task

Result = TypeVar("Result")


def read_options(job: Job) -> ReadOptions:
    return ReadOptions(**job.data.model_dump(include=set(ReadOptions.model_fields)))


def _shared_folders(first: Format, paths: Sequence[str]) -> list[str]:
    """The partition columns, such as `split=train`, that have one value for every file."""
    return [
        name
        for name, value in first.folder_cells.items()
        if all(folder_values(path).get(name) == value for path in paths)
    ]


def _expand_fields(
    first: Format, names: Sequence[str], kept_whole: Collection[str] = ()
) -> list[str]:
    """Replaces an object's name, such as `user`, by those of its fields, such as `user.age`."""
    found = []
    for name in names:
        found += [name] if name in kept_whole else first.fields_of(name) or [name]
    return list(dict.fromkeys(found))


def _check_time(split: SplitBy, column: Column | None) -> None:
    """Raises unless the column can order rows. It is None for the key, which is read as text."""
    if column is None:
        raise JobError(f"data.split: {split.time!r} is the key, so it cannot also be the time.")
    if pa.types.is_timestamp(column.arrow_type) or (column.is_amount and not split.start):
        return
    needed = "dates" if split.start else "dates or numbers"
    raise JobError(
        f"data.split needs {needed} in {split.time!r}, which is read as a {column.kind}. If they "
        "are dates, set data.date_format."
    )


def infer_schema(job: Job, paths: Sequence[str]) -> Schema:
    """Infers the schema, except for its classes, which need a pass over every row."""
    data, options = job.data, read_options(job)
    first = reader.open_file(paths[0], options)
    key = [data.key] if data.key else []
    weight = [data.weight] if data.weight else []
    if not first.names:
        raise DataError(f"{first.path} has no rows.")
    chosen = _expand_fields(first, data.features, kept_whole=data.kinds)
    ignored = _expand_fields(first, data.ignore)
    named = [*data.label, *key, *chosen, *job.eval.slices, *ignored, *data.kinds, *data.shapes]
    split = data.split or SplitBy()
    split_by = [split.column] if split.column else []
    group = [job.eval.group] if job.eval.group else []
    if job.eval.group in data.label:
        raise JobError(f"eval.group: {job.eval.group!r} is the label, so it cannot group the rows.")
    named += [*weight, *split_by, *group]
    dividers = [*job.eval.slices, *split_by, *group]
    reader.require_columns(first, named)
    # Use the job's spelling of each column's name.
    renamed = {found: name for name, found in match_names(named, first.names).items()}
    present = [renamed.get(name, name) for name in first.names]
    taken = {"", *data.label, *key, *weight, *ignored, *_shared_folders(first, paths)}
    # An object is used whole only where the job says so, and then its fields are not.
    taken.update(name for name in first.objects if renamed.get(name) not in data.kinds)
    taken.update(_expand_fields(first, [*data.label, *key]), data.ignore)
    taken.update(set(_expand_fields(first, list(data.kinds))) - set(data.kinds))
    features = [name for name in chosen or present if name in data.features or name not in taken]
    if not features:
        raise DataError(f"{first.path} has no column left to learn from.")
    used = [*features, *data.label, *weight]
    extras = [n for n in dict.fromkeys(dividers) if n not in (*used, *key)]
    first_rows = reader.FirstRows(first, paths, [*used, *extras])
    if not first_rows.samples:
        raise DataError(f"{first.path} has no rows.")

    def column(name: str) -> Column:
        if name in data.shapes:
            shaped = Array(name=name, shape=data.shapes[name], missing=data.missing)
            return shaped.infer_settings(first_rows.samples[name])
        # As numbers, long ids would be rounded together.
        is_only_group = name in group and name not in (*used, *job.eval.slices, split.time)
        kind = data.kinds.get(name, "category" if is_only_group else None)
        return first_rows.column(name, kind, name not in (*data.label, *job.eval.slices, *split_by))

    labels = [column(name) for name in data.label]
    for found in (*labels, *map(column, set(dividers) - set(key))):
        if not found.is_scalar:
            raise JobError(f"{found.name!r} holds {found.kind}s, so it can only be a feature.")
    name = labels[0].name
    task = TASKS.get(job.stated_task or "") or infer_task(
        labels, first_rows.samples[name], name in data.kinds
    )
    labels = [task.label_column(label, first_rows.column) for label in labels]
    described = [*map(column, features), *labels, *map(column, extras)]
    described += [first_rows.column(name, "number") for name in weight]
    columns = {c.name: c for c in first_rows.with_formats(described)}
    if split.column in data.label:
        raise JobError(f"data.split: {split.column!r} is the label, so it cannot choose the rows.")
    if split.time:
        _check_time(split, columns.get(split.time))
    return Schema(
        task=task.task,
        features=tuple(columns[name] for name in features),
        labels=tuple(columns[name] for name in data.label),
        key=Category(name=data.key) if data.key else None,
        weight=columns[data.weight] if data.weight else None,
        extras=tuple(columns[name] for name in extras),
        loss=job.model.loss,
        tweedie_power=job.model.tweedie_power,
        quantiles=job.model.quantiles,
        read_options=options,
        label_map=data.label_map,
        # In CSV and its like, every cell is text whatever it means.
        label_is_text=isinstance(first, Columnar) and is_text(first_rows.samples[name].type),
    )


def read_labelled(
    job: Job,
    where: str,
    infer: Callable[[Job], Schema],
    read: Callable[[Schema], tuple[Result, LabelSummaries]],
) -> tuple[Schema, Result]:
    """Reads every row, and reads again if they show that the task was inferred wrongly."""
    schema = infer(job)
    label = schema.labels[0]
    was_not_text = label.missing[: len(cells.MISSING_VALUE)] == cells.MISSING_VALUE
    is_a_guess = was_not_text and not job.stated_task and label.name not in job.data.kinds
    try:
        found, seen = read(schema)
        classes = schema.label_reader.find_classes(seen, where, is_a_guess)
    except NotClassesError:
        if not is_a_guess:
            raise
        regression = job.model_copy(update={"task": NumericLabels.task})
        return read_labelled(regression, where, infer, read)
    return schema.model_copy(update={"classes": classes}), found
