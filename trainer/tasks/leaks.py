"""Spots columns that give the label away."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainer.basics import Floats
from trainer.kinds import Column
from trainer.kinds.statistics import as_floats, magnitude

_LEAK_ALONE = 0.93
_LEAK_TOGETHER = 0.985
_LEAK_OF_CLASS = 0.97


def _explained_by_lookup(codes: NDArray[np.int64], label: Floats) -> float:
    """The share of the label's variance that the other rows with the same code explain."""
    counts = np.bincount(codes)[codes]
    sums = np.bincount(codes, label)[codes]
    guesses = np.where(counts > 1, (sums - label) / np.maximum(counts - 1, 1), label.mean())
    return float(1 - ((label - guesses) ** 2).mean() / label.var())


def _explained_linearly(columns: list[Floats], label: Floats) -> float:
    design = np.column_stack([np.ones(len(label)), *columns])
    residuals = label - design @ np.linalg.lstsq(design, label, rcond=None)[0]
    return float(1 - residuals.var() / label.var() * len(label) / (len(label) - design.shape[1]))


def _smallest_formula(numbers: Mapping[str, Floats], label: Floats) -> list[str]:
    """A few columns whose weighted sum is the label, as total, tip and tolls give a fare."""
    chosen: list[str] = []
    for _ in range(min(4, len(numbers))):
        fits = {
            n: _explained_linearly([numbers[c] for c in (*chosen, n)], label)
            for n in numbers
            if n not in chosen
        }
        chosen.append(max(fits, key=fits.__getitem__))
        if fits[chosen[-1]] >= _LEAK_TOGETHER + 0.005 * (len(chosen) > 1):
            return [
                name
                for name in chosen
                if _explained_linearly([numbers[c] for c in chosen if c != name], label)
                < _LEAK_TOGETHER
            ]
    return []


def of_classes(rows: pa.Table, label: Column, features: Sequence[Column]) -> dict[str, str]:
    classes = label.levels(rows[label.name].combine_chunks())
    members = [(classes == code) * 1.0 for code in np.argsort(-np.bincount(classes))[:10]]
    found = {}
    for column in features:
        codes = column.levels(rows[column.name].combine_chunks())
        if min(_explained_by_lookup(codes, member) for member in members) >= _LEAK_OF_CLASS:
            found[column.name] = f"it alone gives {label.name} almost exactly"
    return found


def of_quantity(rows: pa.Table, label: Column, features: Sequence[Column]) -> dict[str, str]:
    truth, found, numbers = as_floats(rows[label.name]), {}, {}
    for column in features:
        values = rows[column.name].combine_chunks()
        explained = _explained_by_lookup(column.levels(values), truth)
        if (amounts := column.amounts(values)) is not None and (
            known := np.isfinite(amounts)
        ).any():
            amounts = amounts / magnitude(amounts)
            filled = np.where(known, amounts, np.median(amounts[known]))
            numbers[column.name] = (filled - filled.mean()) / (filled.std() or 1)
            explained = max(explained, _explained_linearly([numbers[column.name]], truth))
        if explained >= _LEAK_ALONE:
            found[column.name] = f"it alone explains {explained:.0%} of {label.name}"
    formula = _smallest_formula(dict(list(numbers.items())[:200]), truth)
    together = f"{', '.join(formula)} together give {label.name} almost exactly"
    return dict.fromkeys(formula, together) | found
