"""A table's feature columns together: their statistics, and the numeric inputs they give."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.columns import personal_data
from estrata.columns.arrow import unchunk
from estrata.columns.column import NUMBERS, Column, grouped
from estrata.columns.kinds import hashed_vocabulary
from estrata.columns.statistics import NumericStats, Statistics, as_floats
from estrata.types import Floats, Rows


def in_form(features: Sequence[Column], form: str) -> list[Column]:
    return [column for column in features if column.form == form]


def encode_column(column: Column, statistics: Statistics, rows: Rows) -> Any:
    return column.encode(unchunk(rows[column.name]), statistics)


def derive_numerics(features: Sequence[Column], numbers: Any) -> dict[str, Any]:
    """Returns the numeric inputs by name: each column, its parts, and gaps between columns.

    `numbers` has the encoded values of each numeric column, in float64 arrays or tensors.
    """
    columns = in_form(features, NUMBERS)
    derived = {column.name: numbers[i] for i, column in enumerate(columns)}
    with np.errstate(invalid="ignore"):
        for column in columns:
            derived |= column.derived_inputs(derived[column.name])
        for same_kind in grouped(columns, lambda column: column.kind):
            for earlier, later in itertools.pairwise(same_kind):
                derived |= later.relative_inputs(earlier, derived)
    return derived


def numeric_inputs(features: Sequence[Column], statistics: Statistics, rows: Rows) -> list[Floats]:
    numbers = [encode_column(column, statistics, rows) for column in in_form(features, NUMBERS)]
    return list(derive_numerics(features, numbers).values())


def _hide_private_values(column: Column, rows: pa.Table, statistics: Statistics) -> None:
    """Hashes private categories, and rounds card numbers, which knots and trees would reveal."""
    name = column.name
    if name in statistics.vocabularies:
        statistics.vocabularies[name] = hashed_vocabulary(column, statistics.vocabularies[name])
    elif column.is_amount and personal_data.are_cards(as_floats(rows[name])).any():
        statistics.float32_columns += (name,)


def fit_features(features: Sequence[Column], rows: pa.Table, statistics: Statistics) -> None:
    """Adds the features' vocabularies, scales and knots to `statistics`."""
    kind_counts = collections.Counter(column.kind for column in features)
    for column in features:
        column.fit(rows.column(column.name), statistics, kind_counts[column.kind])
        _hide_private_values(column, rows, statistics)
    statistics.quantities = tuple(map(NumericStats.fit, numeric_inputs(features, statistics, rows)))
