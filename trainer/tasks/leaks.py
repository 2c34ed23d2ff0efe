"""Spots columns that a model should not see: ids, and columns that give the label away."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.schema import ID_NAME, Column, Schema
from trainer.data.stored import as_floats, magnitude

_FEWEST_ROWS = 20
_LEAK_ALONE = 0.93
_LEAK_TOGETHER = 0.985
_LEAK_OF_CLASS = 0.97


def looks_like_id(column: Column, values: pa.Array) -> bool:
    known = values.drop_null()
    if (
        column.kind == "array"
        or len(known) < _FEWEST_ROWS
        or len(pc.unique(known)) < 0.98 * len(known)
    ):
        return False
    if column.kind != "number":
        return column.kind == "category"
    numbers = as_floats(known)
    counts_up = numbers.max() < numbers.min() + 1.5 * len(numbers)
    return bool((numbers == np.round(numbers)).all() and (counts_up or ID_NAME.search(column.name)))


def _codes(column: Column, values: pa.Array) -> NDArray[np.int64]:
    if column.kind in ("number", "timestamp") and len(pc.unique(values)) > 64:
        numbers = as_floats(values)
        levels = np.linspace(0, 1, min(64, len(values) // 10 + 2))
        return np.searchsorted(np.nanquantile(numbers, levels, method="nearest"), numbers)
    return values.dictionary_encode(null_encoding="encode").indices.to_numpy().astype(np.int64)


def _explained_by_lookup(codes: NDArray[np.int64], label: NDArray[np.float64]) -> float:
    """The share of the label's variance that the other rows with the same code explain."""
    counts = np.bincount(codes)[codes]
    sums = np.bincount(codes, label)[codes]
    guesses = np.where(counts > 1, (sums - label) / np.maximum(counts - 1, 1), label.mean())
    return float(1 - ((label - guesses) ** 2).mean() / label.var())


def _explained_linearly(columns: list[NDArray[np.float64]], label: NDArray[np.float64]) -> float:
    design = np.column_stack([np.ones(len(label)), *columns])
    residuals = label - design @ np.linalg.lstsq(design, label, rcond=None)[0]
    return float(1 - residuals.var() / label.var() * len(label) / (len(label) - design.shape[1]))


def _smallest_formula(
    numbers: Mapping[str, NDArray[np.float64]], label: NDArray[np.float64]
) -> list[str]:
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


def leaks(schema: Schema, rows: pa.Table) -> dict[str, str]:
    """For each suspect column, the reason."""
    found: dict[str, str] = {}
    for target in schema.labels:
        known = rows.filter(rows[target.name].is_valid())[:20_000]
        columns = {
            column: known[column.name].combine_chunks()
            for column in schema.features
            if column.kind != "array"
        }
        truth = known[target.name].combine_chunks()
        if len(truth) < _FEWEST_ROWS or len(pc.unique(truth)) < 2:
            continue
        if schema.task == "classification":
            classes = _codes(target, truth)
            members = [(classes == code) * 1.0 for code in np.argsort(-np.bincount(classes))[:10]]
            for column, values in columns.items():
                if (
                    min(_explained_by_lookup(_codes(column, values), member) for member in members)
                    >= _LEAK_OF_CLASS
                ):
                    found[column.name] = f"it alone gives {target.name} almost exactly"
            continue
        label = as_floats(truth)
        numbers = {}
        for column, values in columns.items():
            explained = _explained_by_lookup(_codes(column, values), label)
            if column.kind == "number" and np.isfinite(floats := as_floats(values)).any():
                floats = floats / magnitude(floats)
                filled = np.where(
                    np.isfinite(floats), floats, np.median(floats[np.isfinite(floats)])
                )
                numbers[column.name] = (filled - filled.mean()) / (filled.std() or 1)
                explained = max(explained, _explained_linearly([numbers[column.name]], label))
            if explained >= _LEAK_ALONE:
                found[column.name] = f"it alone explains {explained:.0%} of {target.name}"
        formula = _smallest_formula(dict(list(numbers.items())[:200]), label)
        for name in formula:
            found.setdefault(
                name, f"{', '.join(formula)} together give {target.name} almost exactly"
            )
    return found
