"""`estrata init`: inspects the first rows of the data, and writes a commented job file."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.columns.kinds import KINDS
from estrata.data.files import small_files
from estrata.data.files.discovery import find_files
from estrata.data.files.reader import TypedFile, open_file
from estrata.errors import DataError, JobError
from estrata.formatting import printable
from trainer.data import advice
from trainer.data.preparation.inference import infer_schema
from trainer.data.schema import Schema
from trainer.data.splitting import choice
from trainer.data.splitting.splitter import LocatedRows
from trainer.job import validate
from trainer.runs.outputs import is_job_file, require_replaceable
from trainer.settings import Job

_INSPECTED_ROWS = 50_000
_MIN_TO_SPLIT = 5
_YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off")
_CHECK = "  # Check these columns, and ignore any that will not be known when you predict:"
_OPTIONS = """
eval:
  sample_size: 10000  # rows in the stratified evaluation sample
  # slices: [COLUMN]  # also report metrics for each value of these columns
  # group: COLUMN  # also report how well each user's or query's rows are ranked

# Left unset, these follow the size of the data.
# train:
#   batch_size: 256
#   epochs: 10        # or max_steps

seed: 0
"""


def _yaml(value: str | Sequence[str]) -> str:
    if not isinstance(value, str):
        return _yaml(value[0]) if len(value) == 1 else _yaml_list(value)
    is_plain = re.fullmatch(r"[A-Za-z_./][\w./*-]*", value) and value.lower() not in _YAML_WORDS
    return value if is_plain else json.dumps(value, ensure_ascii=not value.isprintable())


def _yaml_list(values: Sequence[str]) -> str:
    return f"[{', '.join(map(_yaml, values))}]"


def _first_rows(schema: Schema, paths: Sequence[str]) -> pa.Table:
    batches: list[pa.RecordBatch] = []
    tables = (TypedFile(open_file(p, schema.read_options), schema.columns) for p in paths)
    for reads in small_files.read_together(tables):
        batches.append(small_files.concatenate(reads, paths).cells)
        if sum(map(len, batches)) >= _INSPECTED_ROWS:
            break
    if not sum(map(len, batches)):
        raise DataError(f"{paths[0]} has no rows.")
    return pa.Table.from_batches(batches)


def _split_line(job: Job, schema: Schema, key: str | None, rows: pa.Table) -> str:
    """Returns the `split:` line. It is commented out if unread rows could change the choice."""
    read_all = rows.num_rows < _INSPECTED_ROWS
    if key and not schema.key:
        features = tuple(column for column in schema.features if column.name != key)
        schema = schema.model_copy(update={"features": features})
    for label in schema.labels:
        rows = rows.filter(rows[label.name].is_valid())
    undecided = "  # split: random  # or {time: COLUMN} or {group: COLUMN}; inferred from every row"
    if rows.num_rows < _MIN_TO_SPLIT:
        return undecided
    sample = LocatedRows(rows, np.arange(rows.num_rows, dtype=np.uint64))
    split = choice.SplitChooser(job, schema, sample, rows.num_rows).choose()
    times = choice.time_columns(schema)
    if split.time and (read_all or len(times) == 1):
        why = "the latest rows are held out; or {group: COLUMN}, or random"
    elif split.rule == "group" and (read_all or not times):
        why = "it repeats, so whole groups are held out; or {time: COLUMN}, or random"
    elif not split.notes and (read_all or not (times or schema.key)):
        return "  split: random  # if rows share a person or a place, use {group: COLUMN}"
    else:
        return undecided
    return f"  split: {{{split.rule}: {_yaml(str(split.column))}}}  # {why}"


def _render(
    job: Job, schema: Schema, key: str | None, split: str, warnings: Mapping[str, str], folder: str
) -> str:
    def relative(path: str) -> str:
        is_fixed = storage.is_remote(path) or os.path.isabs(path)
        return path if is_fixed else os.path.relpath(path, folder)

    data = job.data
    lines = ["# An estrata job. Paths are relative to this file."]
    inferred = f"# task: {schema.task}  # inferred; uncomment to set it"
    lines += [f"task: {schema.task}" if job.task else inferred, "", "data:"]
    lines.append(f"  train: {_yaml([relative(path) for path in data.train])}")
    lines.append("  # eval: FILE  # without it, about 20% of the training rows are held out")
    lines.append(split)
    lines.append(f"  label: {_yaml(data.label)}")
    if key:
        lines.append(f"  key: {_yaml(key)}  # an id: not a feature, but copied to predictions")
    else:
        lines.append("  # key: COLUMN  # an id to copy to predictions")
    for name in ("columns", "missing", "delimiter", "decimal", "date_format", "encoding", "ignore"):
        if name in data.model_fields_set:
            lines.append(f"  {name}: {_yaml(getattr(data, name))}")
    if warnings:
        lines.append(_CHECK)
    for name, why in warnings.items():
        lines.append(f"  #   {_yaml(name)}: {' '.join(printable(why).split())}")
    lines.append(f"  # ignore: {_yaml_list([*data.ignore, *warnings])}")
    *kinds, last = KINDS
    lines.append(f"  kinds:  # as inferred; change any to {', '.join(kinds)} or {last}")
    lines += [f"    {_yaml(c.name)}: {c.kind}" for c in schema.features if c.name != key]
    return "\n".join(lines) + "\n" + _OPTIONS


def write_job_file(settings: dict[str, Any], output: str, force: bool) -> list[list[str]]:
    """Writes the job file. Returns each column's name, kind, missing share and note."""
    job = validate(settings, "init")
    paths = find_files(job.data.train)
    require_replaceable(output, "a job file", is_job_file, paths)
    if storage.exists(output) and not force:
        raise JobError(
            f"{output} already exists. Add --force to replace it, or name another file with -o."
        )
    schema = infer_schema(job, paths)
    rows = _first_rows(schema, paths)
    ids = advice.ids(schema, rows)
    key = job.data.key or (ids[0] if ids and len(schema.features) > 1 else None)
    leaks = advice.leaks(schema, rows)
    warnings = {name: f"may give the label away: {why}" for name, why in leaks.items()}
    warnings |= dict.fromkeys(ids, "looks like an id: every row has its own value")
    notes = warnings | {label.name: f"label ({schema.task})" for label in schema.labels}
    if key:
        notes[key] = "key: looks like an id" if key in ids else "key"
        warnings.pop(key, None)
    split = _split_line(job, schema, key, rows)
    text = _render(job, schema, key, split, warnings, os.path.dirname(output) or ".")
    storage.write_bytes(output, text.encode())
    return [
        [c.name, c.kind, f"{rows[c.name].null_count / rows.num_rows:.0%}", notes.get(c.name, "")]
        for c in schema.columns
    ]
