"""Each feature's distribution over training rows, kept to show drift in the evaluation rows."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from serving import cells
from trainer.data.schema import Schema
from trainer.data.stored import as_floats

_BINS = 10


def _bin(values: pa.ChunkedArray, cuts: list[Any], is_text: bool) -> NDArray[np.int64]:
    """Bin 0 is for missing values."""
    if is_text:
        text = values.cast(pa.string()).fill_null("")
        distinct, known = pc.unique(text), pa.array(cuts, pa.string())
        alike = pc.index_in(*(pa.array(cells.folded(x), pa.string()) for x in (distinct, known)))
        places = pc.coalesce(pc.index_in(distinct, known), alike).fill_null(len(cuts))
        bins = np.asarray(places.take(pc.index_in(text, distinct)))
    else:
        bins = np.searchsorted(cuts, as_floats(values))
    return np.where(np.asarray(values.is_null()), 0, bins + 1)


def profile(schema: Schema, rows: pa.Table) -> dict[str, Any]:
    profiles = {}
    for column in (c for c in (*schema.features, *schema.labels) if c.kind != "array"):
        values = rows.column(column.name)
        is_text = column.kind in ("category", "boolean")
        if is_text:
            counted = pc.value_counts(values.drop_null().cast(pa.string()))
            order = np.argsort(-np.asarray(counted.field("counts")), kind="stable")[: 2 * _BINS]
            common = counted.take(order).to_pylist()
            cuts = [item["values"] for item in common if item["counts"] > 4]
        else:
            known = as_floats(values)[np.isfinite(as_floats(values))]
            cuts = (
                np.unique(np.quantile(known / 2, np.arange(1, _BINS) / _BINS) * 2).tolist()
                if len(known)
                else []
            )
        counts = np.bincount(_bin(values, cuts, is_text), minlength=len(cuts) + 2)
        profiles[column.name] = {"is_text": is_text, "cuts": cuts, "counts": counts.tolist()}
    return profiles


def drift(
    profiles: dict[str, Any], sample: pa.Table, weights: NDArray[np.float64]
) -> dict[str, float]:
    """For each column that drifted, the share of rows that would have to change bin to undo it.

    That is the total variation distance. It counts as drift when it is at least 0.1 and twice
    what chance alone would give with this many rows.
    """
    effective_rows = weights.sum() ** 2 / (weights**2).sum()
    distances = {}
    for name, stored in profiles.items():
        counts = np.array(stored["counts"])
        bins = _bin(sample.column(name), stored["cuts"], stored["is_text"])
        train = counts / counts.sum()
        evaluation = np.bincount(bins, weights, len(counts)) / weights.sum()
        noise = np.sqrt(
            train * (1 - train) * (1 / counts.sum() + 1 / effective_rows) / (2 * np.pi)
        ).sum()
        if (distance := np.abs(train - evaluation).sum() / 2) >= max(0.1, 2 * noise):
            distances[name] = float(distance)
    return dict(sorted(distances.items(), key=lambda item: -item[1]))
