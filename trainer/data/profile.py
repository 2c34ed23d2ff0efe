"""Each column's distribution over training rows, kept to show drift in the evaluation rows."""

from typing import Any

import numpy as np
import pyarrow as pa

from trainer.basics import Floats
from trainer.data.schema import Schema
from trainer.kinds import Column


def _counts(column: Column, rows: pa.Table, cuts: list[Any], weights: Floats | None) -> Any:
    """The first bin is for missing values."""
    values = rows.column(column.name)
    bins = np.where(np.asarray(values.is_null()), 0, column.bins(values, cuts) + 1)
    return np.bincount(bins, weights, len(cuts) + 2)


def profile(schema: Schema, rows: pa.Table) -> dict[str, Any]:
    profiles = {}
    for column in (*schema.features, *schema.labels):
        if (cuts := column.cuts(rows.column(column.name))) is not None:
            counts = _counts(column, rows, cuts, None)
            profiles[column.name] = {"cuts": cuts, "counts": counts.tolist()}
    return profiles


def drift(
    schema: Schema, profiles: dict[str, Any], sample: pa.Table, weights: Floats
) -> dict[str, float]:
    """For each column that drifted, the share of rows that would have to change bin to undo it.

    That is the total variation distance. It counts as drift when it is at least 0.1 and twice
    what chance alone would give with this many rows.
    """
    effective_rows = weights.sum() ** 2 / (weights**2).sum()
    distances = {}
    for column, stored in zip(schema.named(list(profiles)), profiles.values(), strict=True):
        counts = np.array(stored["counts"])
        train = counts / counts.sum()
        evaluation = _counts(column, sample, stored["cuts"], weights) / weights.sum()
        variances = train * (1 - train) * (1 / counts.sum() + 1 / effective_rows)
        noise = np.sqrt(variances / (2 * np.pi)).sum()
        if (distance := np.abs(train - evaluation).sum() / 2) >= max(0.1, 2 * noise):
            distances[column.name] = float(distance)
    return dict(sorted(distances.items(), key=lambda item: -item[1]))
