"""Detects label leakage: feature columns that give the label away."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.columns.kinds import Column
from estrata.columns.statistics import as_floats, magnitude
from estrata.types import Floats

# The share of a label's variance that counts as a leak: for one column, several, or a class.
_LEAK_ALONE = 0.93
_LEAK_TOGETHER = 0.985
_LEAK_OF_CLASS = 0.97
_MAX_LABEL_VALUES = 10
# A feature's value gives a label's value away if three things hold. First, its rows have at most
# this share of the exceptions that chance would give them.
_MAX_EXCEPTION_SHARE = 0.02
# Second, the probability of that happening by chance is under exp(-_SURPRISE).
_SURPRISE = 25
# Third, it covers this share of the rows with that label. The bar is higher for a majority label,
# since harmless features often predict part of it.
_COVER_BY_BEING_FILLED, _COVER, _COVER_OF_MAJORITY = 0.25, 0.5, 0.9


def explained_by_lookup(levels: NDArray[np.int64], label: Floats) -> float:
    """Returns the R² of predicting each label by the mean of the other rows at its level."""
    counts = np.bincount(levels)[levels]
    sums = np.bincount(levels, label)[levels]
    guesses = np.where(counts > 1, (sums - label) / np.maximum(counts - 1, 1), label.mean())
    return float(1 - ((label - guesses) ** 2).mean() / label.var())


def _explained_linearly(columns: list[Floats], label: Floats) -> float:
    design = np.column_stack([np.ones(len(label)), *columns])
    residuals = label - design @ np.linalg.lstsq(design, label, rcond=None)[0]
    return float(1 - residuals.var() / label.var() * len(label) / (len(label) - design.shape[1]))


def _smallest_formula(numbers: Mapping[str, Floats], label: Floats) -> list[str]:
    """Returns a few columns whose weighted sum is the label, as in fare = total - tip - tolls."""

    def explained(names: Sequence[str]) -> float:
        return _explained_linearly([numbers[name] for name in names], label)

    chosen: list[str] = []
    for _ in range(min(4, len(numbers))):
        fits = {name: explained([*chosen, name]) for name in numbers if name not in chosen}
        chosen.append(max(fits, key=fits.__getitem__))
        if fits[chosen[-1]] >= _LEAK_TOGETHER + 0.005 * (len(chosen) > 1):
            without = {name: [other for other in chosen if other != name] for name in chosen}
            return [name for name in chosen if explained(without[name]) < _LEAK_TOGETHER]
    return []


def _common_label_masks(label: pa.Array) -> dict[Any, NDArray[np.bool_]]:
    encoded = label.dictionary_encode()
    indices = encoded.indices.to_numpy()
    counts = np.bincount(indices)
    commonest = np.argsort(-counts, kind="stable")[:_MAX_LABEL_VALUES]
    return {encoded.dictionary[index].as_py(): indices == index for index in commonest}


def _leaking_value(
    values: pa.Array, levels: NDArray[np.int64], label: str, masks: Mapping[Any, Any]
) -> str | None:
    """Describes a value that gives the label away, such as a filled date of cancellation."""
    is_filled = np.asarray(values.is_valid())
    sizes = np.append(np.bincount(levels), is_filled.sum())
    for label_value, mask in reversed(list(masks.items())):  # The rarest label first.
        share = mask.mean()
        hits = np.append(np.bincount(levels, mask), mask[is_filled].sum())
        cover = np.full(len(sizes), _COVER_OF_MAJORITY if share > 0.5 else _COVER)
        cover[-1] = _COVER_BY_BEING_FILLED
        is_leak = (
            (sizes - hits <= _MAX_EXCEPTION_SHARE * (1 - share) * sizes)
            & (hits >= 10)
            & (-np.log(share) * hits >= _SURPRISE)
            & (hits >= cover * mask.sum())
        )
        for level in np.flatnonzero(is_leak)[-1:]:
            where = "filled"
            if level < len(sizes) - 1:
                value = values[int(np.argmax(levels == level))].as_py()
                where = "missing" if value is None else repr(str(value)[:40])
            return f"where it is {where}, {label} is nearly always {label_value!r}"
    return None


def class_leaks(rows: pa.Table, label: Column, features: Sequence[Column]) -> dict[str, str]:
    """Maps each feature that leaks a class label to an explanation."""
    masks = _common_label_masks(rows[label.name].combine_chunks())
    reasons = {}
    for column in features:
        values = rows[column.name].combine_chunks()
        levels = column.levels(values)
        if reason := _leaking_value(values, levels, label.name, masks):
            reasons[column.name] = reason
        elif all(
            explained_by_lookup(levels, o.astype(float)) >= _LEAK_OF_CLASS for o in masks.values()
        ):
            reasons[column.name] = f"it alone gives {label.name} almost exactly"
    return reasons


def numeric_leaks(rows: pa.Table, label: Column, features: Sequence[Column]) -> dict[str, str]:
    """Maps each feature that leaks a numeric label to an explanation."""
    truth, reasons, numbers = as_floats(rows[label.name]), {}, {}
    masks = _common_label_masks(rows[label.name].combine_chunks())
    masks = {value: mask for value, mask in masks.items() if mask.mean() >= 0.02}
    truth = truth / magnitude(truth)
    for column in features:
        values = rows[column.name].combine_chunks()
        levels = column.levels(values)
        explained = explained_by_lookup(levels, truth)
        amounts = as_floats(values) if column.is_amount else np.empty(0)
        if (known := np.isfinite(amounts)).any():
            amounts = amounts / magnitude(amounts)
            filled = np.where(known, amounts, np.median(amounts[known]))
            numbers[column.name] = (filled - filled.mean()) / (filled.std() or 1)
            explained = max(explained, _explained_linearly([numbers[column.name]], truth))
        if explained >= _LEAK_ALONE:
            reasons[column.name] = f"it alone explains {explained:.0%} of {label.name}"
        elif reason := _leaking_value(values, levels, label.name, masks):
            reasons[column.name] = reason
    formula = _smallest_formula(dict(list(numbers.items())[:200]), truth)
    together = f"{', '.join(formula)} together give {label.name} almost exactly"
    return dict.fromkeys(formula, together) | reasons
