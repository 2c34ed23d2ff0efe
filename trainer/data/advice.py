"""Finds columns to warn about: ids, leaks of the label, and values that an export will hold."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.ids import has_hashes
from estrata.columns.statistics import Statistics
from estrata.evaluation.leaks import class_leaks, numeric_leaks
from trainer.data.schema import Schema

_MIN_ROWS = 20
_MAX_ROWS = 20_000
_MAX_CELLS = 1_000_000


def ids(schema: Schema, rows: pa.Table) -> list[str]:
    """Returns the names of the features that look like row ids."""
    names = []
    for column in schema.features:
        present = rows[column.name].combine_chunks().drop_null()
        if not column.is_scalar or len(present) < _MIN_ROWS:
            continue
        if len(pc.unique(present)) >= 0.98 * len(present) and column.looks_like_id(present):
            names.append(column.name)
    return names


def leaks(schema: Schema, rows: pa.Table) -> dict[str, str]:
    """Maps each feature that may leak a label to the reason."""
    reasons: dict[str, str] = {}
    features = [column for column in schema.features if column.is_scalar]
    max_rows = min(_MAX_ROWS, max(_MAX_CELLS // schema.cells_per_row // len(schema.labels), 1000))
    for label in schema.labels:
        present = rows.filter(rows[label.name].is_valid())[:max_rows]
        if len(present) >= _MIN_ROWS and len(pc.unique(present[label.name])) > 1:
            find = class_leaks if label.name in schema.class_labels else numeric_leaks
            reasons |= find(present, label, features)
    return reasons


def values_in_export(schema: Schema, statistics: Statistics | None = None) -> Iterator[str]:
    """Yields sentences that name the columns whose training values are stored in the export.

    Without `statistics`, as before a search, every text column is named.
    """
    names = [column.name for column in schema.features if column.arrow_type == pa.string()]
    hashed = []
    if statistics:
        small, large = statistics.vocabularies, statistics.large
        names = [name for name in names if small[name]]
        names = list(dict.fromkeys([*names, *large]))
        hashed = [
            name
            for name in names
            if has_hashes(pa.array(small.get(name, ()), pa.string()))
            or (name in large and large[name].has_hashes)
        ]
    names += schema.class_labels
    if names:
        yield f"The export holds values of {', '.join(map(repr, names))}."
    if hashed:
        yield f"Addresses and card numbers in {', '.join(map(repr, hashed))} are kept as hashes."
