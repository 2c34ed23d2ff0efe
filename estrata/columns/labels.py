"""Label columns: whether they hold classes, their values as numbers, and their statistics."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import cast_to_text
from estrata.columns.statistics import Statistics, as_floats
from estrata.types import Floats, Rows

_MAX_NUMBERED_CLASSES = 10


def numbers_are_classes(texts: Collection[str]) -> bool:
    """True for two values, for booleans, or for a few consecutive integers from 0 or 1."""
    if len(texts) <= 2 or not cells.parse_booleans(pa.array(list(texts))).null_count:
        return True
    numbers = set(cells.parse_numbers(pa.array(list(texts)[:100]), ".").to_pylist())
    consecutive = (set(range(first, first + len(numbers))) for first in (0, 1))
    return len(texts) <= _MAX_NUMBERED_CLASSES and numbers in consecutive


def numeric_labels(rows: Rows, names: Sequence[str]) -> Floats:
    """Returns the named columns as [rows, labels]."""
    return np.column_stack([as_floats(rows.column(name)) for name in names])


def class_ids(rows: Rows, name: str, classes: Sequence[str]) -> Floats:
    """Returns each row's index in `classes`, as [rows, 1]."""
    return as_floats(pc.index_in(cast_to_text(rows.column(name)), pa.array(classes)))[:, None]


def fit_numeric_labels(labels: Floats, weights: Floats) -> Statistics:
    """Returns each label's weighted mean and standard deviation. A constant gets a scale of 1."""
    mean = np.average(labels, 0, weights)
    deviation = np.sqrt(np.average((labels - mean) ** 2, 0, weights))
    scale = np.where(np.ptp(labels[weights > 0], axis=0) > 0, deviation, 1.0)
    return Statistics(label_mean=tuple(mean), label_scale=tuple(scale))


def fit_classes(labels: Floats, weights: Floats, class_count: int) -> Statistics:
    """Returns each class's weighted share, smoothed so that none is 0, and its row count."""
    ids = labels[:, 0].astype(int)
    counts = np.bincount(ids, weights, class_count) + 0.5
    rows = tuple(np.bincount(ids, minlength=class_count).tolist())
    return Statistics(label_mean=tuple(counts / counts.sum()), label_scale=(1.0,), class_rows=rows)
