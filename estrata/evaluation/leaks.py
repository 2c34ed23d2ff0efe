"""Spots columns that give the label away."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.columns.kinds import Column
from estrata.columns.statistics import as_floats, magnitude
from estrata.types import Floats

_LEAK_ALONE = 0.93
_LEAK_TOGETHER = 0.985
_LEAK_OF_CLASS = 0.97
_MOST_OUTCOMES = 10
# One value gives an outcome away if it has this share of the exceptions that chance would give it,
_EXCEPTIONS = 0.02
# if chance would do so once in e to this power,
_SURPRISE = 25
# and if it marks this much of the outcome's rows. A commonplace outcome has many harmless signs.
_COVER_BY_BEING_FILLED, _COVER, _COVER_OF_MAJORITY = 0.25, 0.5, 0.9


def explained_by_lookup(codes: NDArray[np.int64], label: Floats) -> float:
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


def _common_outcomes(label: pa.Array) -> dict[Any, NDArray[np.bool_]]:
    """The rows of each of the label's commonest values."""
    coded = label.dictionary_encode()
    codes = coded.indices.to_numpy()
    counts = np.bincount(codes)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_OUTCOMES]
    return {coded.dictionary[code].as_py(): codes == code for code in commonest}


def _telling_value(
    values: pa.Array, levels: NDArray[np.int64], label: str, outcomes: Mapping[Any, Any]
) -> str | None:
    """Such as a date of cancellation, which is filled only for those who cancelled."""
    is_filled = np.asarray(values.is_valid())
    sizes = np.append(np.bincount(levels), is_filled.sum())
    for outcome, has_it in reversed(list(outcomes.items())):  # The rarest says most.
        share = has_it.mean()
        hits = np.append(np.bincount(levels, has_it), has_it[is_filled].sum())
        cover = np.full(len(sizes), _COVER_OF_MAJORITY if share > 0.5 else _COVER)
        cover[-1] = _COVER_BY_BEING_FILLED
        tells = (
            (sizes - hits <= _EXCEPTIONS * (1 - share) * sizes)
            & (hits >= 10)
            & (-np.log(share) * hits >= _SURPRISE)
            & (hits >= cover * has_it.sum())
        )
        for level in np.flatnonzero(tells)[-1:]:
            where = "filled"
            if level < len(sizes) - 1:
                value = values[int(np.argmax(levels == level))].as_py()
                where = "missing" if value is None else repr(str(value)[:40])
            return f"where it is {where}, {label} is nearly always {outcome!r}"
    return None


def of_classes(rows: pa.Table, label: Column, features: Sequence[Column]) -> dict[str, str]:
    outcomes = _common_outcomes(rows[label.name].combine_chunks())
    found = {}
    for column in features:
        values = rows[column.name].combine_chunks()
        codes = column.levels(values)
        if reason := _telling_value(values, codes, label.name, outcomes):
            found[column.name] = reason
        elif all(
            explained_by_lookup(codes, o.astype(float)) >= _LEAK_OF_CLASS for o in outcomes.values()
        ):
            found[column.name] = f"it alone gives {label.name} almost exactly"
    return found


def of_quantity(rows: pa.Table, label: Column, features: Sequence[Column]) -> dict[str, str]:
    truth, found, numbers = as_floats(rows[label.name]), {}, {}
    outcomes = _common_outcomes(rows[label.name].combine_chunks())
    outcomes = {value: has_it for value, has_it in outcomes.items() if has_it.mean() >= 0.02}
    truth = truth / magnitude(truth)
    for column in features:
        values = rows[column.name].combine_chunks()
        codes = column.levels(values)
        explained = explained_by_lookup(codes, truth)
        if (amounts := column.amounts(values)) is not None and (
            known := np.isfinite(amounts)
        ).any():
            amounts = amounts / magnitude(amounts)
            filled = np.where(known, amounts, np.median(amounts[known]))
            numbers[column.name] = (filled - filled.mean()) / (filled.std() or 1)
            explained = max(explained, _explained_linearly([numbers[column.name]], truth))
        if explained >= _LEAK_ALONE:
            found[column.name] = f"it alone explains {explained:.0%} of {label.name}"
        elif reason := _telling_value(values, codes, label.name, outcomes):
            found[column.name] = reason
    formula = _smallest_formula(dict(list(numbers.items())[:200]), truth)
    together = f"{', '.join(formula)} together give {label.name} almost exactly"
    return dict.fromkeys(formula, together) | found
