"""The whole set's metrics, with 95% intervals, from the sums over each file of a sample."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from estrata.evaluation import stratified
from estrata.lifecycle.coordination import reports
from estrata.lifecycle.evaluator import accumulators
from estrata.lifecycle.evaluator.accumulators import ROWS, Accumulators, Totals
from estrata.lifecycle.evaluator.sample_input import SampleReader
from estrata.lifecycle.training import graphs
from estrata.sampling.strata import Stratum

# The finite-difference step, as a share of all rows: small, but well above float32's noise.
_STEP = 0.002
# Where the ranges of shares, percentages, errors and correlations end.
_FLOORS, _CEILINGS = (0, -1), (1, 100)
_ROUNDING = 1e-5


def margins(strata: Sequence[Stratum], influence: np.ndarray) -> np.ndarray:
    """Half a 95% interval for each metric. `influence` is [files, metrics], per row of the file."""
    codes = np.array([code for code, stratum in enumerate(strata) for _ in stratum.files])
    weights = np.array([stratum.weight for stratum in strata])[codes]
    sizes = np.array([part.rows for stratum in strata for part in stratum.files])
    found = []
    for of_metric in influence.T:
        plain = stratified.margin(*stratified.variance(of_metric, codes, weights, sizes=sizes))
        largest = np.abs(of_metric[weights > 1]).max(initial=0)
        found.append(np.hypot(plain, stratified.missed_rows_margin(largest, weights, sizes)))
    return np.array(found)


def _interval(value: Any, margin: float, of_files: Callable[[], np.ndarray]) -> tuple[Any, Any]:
    """An interval within its metric's range, which is inferred, since the metric is the user's.

    One file varies far more than the whole sample does. So if the interval crosses a usual limit
    that no single file's metric crosses, that limit bounds the metric.
    """
    low, high = value - margin, value + margin
    for floor in _FLOORS:
        if low < floor < high and np.nanmin(of_files()) >= floor - _ROUNDING:
            low = floor
    for ceiling in _CEILINGS:
        if low < ceiling < high and np.nanmax(of_files()) <= ceiling * (1 + _ROUNDING):
            high = ceiling
    # Rounding may have left the estimate itself just outside.
    return np.float32(min(low, value)), np.float32(max(high, value))


def estimate(
    strata: Sequence[Stratum], totals: Totals, values: Callable[[Totals], dict[str, Any]]
) -> dict[str, Any]:
    """The whole set's metrics, with `NAME/low` and `NAME/high` for each scalar one.

    `totals` has a row for each file of the strata, and `values` turns any totals into metrics.
    """
    weights = np.array([stratum.weight for stratum in strata for _ in stratum.files])
    sizes = [part.rows for stratum in strata for part in stratum.files]
    whole = {name: weights @ each for name, each in totals.items()}
    found = values(whole)
    scalars = [
        name
        for name, value in found.items()
        if np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fiu" and name != "global_step"
    ]
    rows = sum(stratum.rows for stratum in strata)
    step_rows = max(_STEP * rows, 1.0)
    influence = np.zeros((len(sizes), len(scalars)))
    for file in np.flatnonzero(weights > 1):
        scale = step_rows / sizes[file]
        moved = values({name: whole[name] + scale * totals[name][file] for name in whole})
        influence[file] = [(float(moved[n]) - float(found[n])) / step_rows for n in scalars]

    @functools.cache
    def of_each_file() -> list[dict[str, Any]]:
        """The metrics if the whole set were like one file. A trace of the rest avoids 0 / 0."""
        return [
            values({name: rows / size * totals[name][file] + 1e-9 * whole[name] for name in whole})
            for file, size in enumerate(sizes)
        ]

    def of_files(name: str) -> np.ndarray:
        return np.array([each[name] for each in (found, *of_each_file())], np.float64)

    for name, margin in zip(scalars, margins(strata, influence), strict=True):
        low, high = _interval(found[name], margin, functools.partial(of_files, name))
        found |= {f"{name}/low": low, f"{name}/high": high}
    return found


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True))


def _batch_dependent(probe: Totals) -> set[str]:
    """The sums that change when the same rows come in other batches, and not merely by chance."""
    return {
        name
        for name, (whole, again, *parts) in probe.items()
        if _agree(whole, again) and not _agree(whole, np.sum(parts, 0))
    }


def weighted_metrics(
    sums: Accumulators, session: graphs.Session, totals: Totals, sample_reader: SampleReader
) -> dict[str, Any]:
    """Estimates every metric that can be weighted. `totals` has a row for each file read."""
    sample, files = sample_reader.sample, len(sample_reader.sample.parts)
    batch_dependent = _batch_dependent({name: each[files:] for name, each in totals.items()})
    if sums.loss_is_sum:
        whole_batches = np.ceil(sample.rows / sample_reader.batch_size(session))
        totals = accumulators.rebatched(totals, totals[ROWS] * whole_batches / sample.rows)
    left_out = {name for name in sums.metrics if sums.variables[name] & batch_dependent}
    left_out.update(sums.not_sums)
    quotient = {accumulators.NUMERATORS, accumulators.DENOMINATORS}
    is_pooled = quotient <= totals.keys() and not quotient & batch_dependent
    if accumulators.ROW_LOSSES in batch_dependent and not sums.loss_is_sum and not is_pooled:
        left_out.add("loss")
    if left_out:
        reports.warn_once(
            "These metrics are not sums over rows, so they cannot be weighted to the whole "
            f"evaluation set, and are left out: {', '.join(sorted(left_out))}"
        )
    kept = [name for name in sums.metrics if name not in left_out]
    drawn = {name: each[:files] for name, each in totals.items()}

    def values(whole: Totals) -> dict[str, Any]:
        found = sums.values(session, whole, kept)
        if is_pooled and "loss" in found:
            found["loss"] = np.float32(accumulators.pooled_loss(whole))
        return found

    return estimate(sample.strata, drawn, values)
