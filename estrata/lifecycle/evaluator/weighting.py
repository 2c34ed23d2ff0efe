"""Estimates full-set metrics and 95% confidence intervals from a sample's per-file sums."""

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
# Common bounds of metrics: 0 or -1 below, and 1 or 100 above.
_FLOORS, _CEILINGS = (0, -1), (1, 100)
_ROUNDING = 1e-5


def margins(strata: Sequence[Stratum], influence: np.ndarray) -> np.ndarray:
    """Returns each metric's 95% margin of error, by the delta method.

    `influence[file, metric]` is the change in the metric per added draw like that file's. A draw
    is a row, or a whole group.
    """
    stratum_ids = np.array([index for index, stratum in enumerate(strata) for _ in stratum.files])
    weights = np.array([stratum.weight for stratum in strata])[stratum_ids]
    sizes = np.array([part.draws for stratum in strata for part in stratum.files])
    return np.array(
        [stratified.margin_of_files(each, stratum_ids, weights, sizes) for each in influence.T]
    )


def _interval(value: Any, margin: float, file_values: Callable[[], np.ndarray]) -> tuple[Any, Any]:
    """An interval within its metric's range, which is inferred, since the metric is the user's.

    One file varies far more than the whole sample does. So if the interval crosses a usual limit
    that no single file's metric crosses, that limit bounds the metric.
    """
    low, high = value - margin, value + margin
    for floor in _FLOORS:
        if low < floor < high and np.nanmin(file_values()) >= floor - _ROUNDING:
            low = floor
    for ceiling in _CEILINGS:
        if low < ceiling < high and np.nanmax(file_values()) <= ceiling * (1 + _ROUNDING):
            high = ceiling
    # Rounding may have left the estimate itself just outside.
    return np.float32(min(low, value)), np.float32(max(high, value))


def estimate(
    strata: Sequence[Stratum], totals: Totals, to_metrics: Callable[[Totals], dict[str, Any]]
) -> dict[str, Any]:
    """Returns the full set's metrics, with `NAME/low` and `NAME/high` for each scalar one.

    `totals` has one row per sample file, and `to_metrics` turns any totals into metrics.
    """
    weights = np.array([stratum.weight for stratum in strata for _ in stratum.files])
    sizes = [part.draws for stratum in strata for part in stratum.files]
    full = {name: weights @ each for name, each in totals.items()}
    metrics = to_metrics(full)
    scalars = [
        name
        for name, value in metrics.items()
        if np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fiu" and name != "global_step"
    ]
    draws = float(weights @ sizes)  # In the full set.
    step = max(_STEP * draws, 1.0)
    influence = np.zeros((len(sizes), len(scalars)))
    for file in np.flatnonzero(weights > 1):
        scale = step / sizes[file]
        moved = to_metrics({name: full[name] + scale * totals[name][file] for name in full})
        influence[file] = [(float(moved[n]) - float(metrics[n])) / step for n in scalars]

    @functools.cache
    def metrics_by_file() -> list[dict[str, Any]]:
        """Scales each file up to the full set. Adding 1e-9 of the overall totals avoids 0 / 0."""
        return [
            to_metrics(
                {name: draws / size * totals[name][file] + 1e-9 * full[name] for name in full}
            )
            for file, size in enumerate(sizes)
        ]

    def file_values(name: str) -> np.ndarray:
        return np.array([each[name] for each in (metrics, *metrics_by_file())], np.float64)

    for name, margin in zip(scalars, margins(strata, influence), strict=True):
        low, high = _interval(metrics[name], margin, functools.partial(file_values, name))
        metrics |= {f"{name}/low": low, f"{name}/high": high}
    return metrics


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True))


def _batch_dependent(probe: Totals) -> set[str]:
    """The sums that change when the same rows come in other batches, and not merely by chance."""
    return {
        name
        for name, (once, again, *parts) in probe.items()  # In `SampleReader.parts`' order.
        if _agree(once, again) and not _agree(once, np.sum(parts, 0))
    }


def weighted_metrics(
    sums: Accumulators, session: graphs.Session, totals: Totals, sample_reader: SampleReader
) -> dict[str, Any]:
    """Estimates every metric that can be weighted. `totals` has a row per file, then per probe."""
    sample, files = sample_reader.sample, len(sample_reader.sample.parts)
    batch_dependent = _batch_dependent({name: each[files:] for name, each in totals.items()})
    if sums.loss_is_sum:  # A summed loss is reported per batch, so use the full set's batch count.
        full_set_batches = np.ceil(sample.rows / sample_reader.batch_size(session))
        totals = accumulators.rebatched(totals, totals[ROWS] * full_set_batches / sample.rows)
    left_out = {name for name in sums.metrics if sums.variables[name] & batch_dependent}
    left_out.update(sums.not_sums)
    # A weighted mean loss is recomputed from its numerator and denominator, if both are sums.
    quotient = {accumulators.NUMERATORS, accumulators.DENOMINATORS}
    is_pooled = quotient <= totals.keys() and not quotient & batch_dependent
    if accumulators.ROW_LOSSES in batch_dependent and not sums.loss_is_sum and not is_pooled:
        left_out.add("loss")
    if left_out:
        reports.warn_once(
            "These metrics are not sums over rows, so they cannot be weighted to the whole "
            f"evaluation set, and are left out: {', '.join(sorted(left_out))}"
        )
    weighable = [name for name in sums.metrics if name not in left_out]
    drawn = {name: each[:files] for name, each in totals.items()}

    def to_metrics(full: Totals) -> dict[str, Any]:
        metrics = sums.values(session, full, weighable)
        if is_pooled and "loss" in metrics:
            metrics["loss"] = np.float32(accumulators.pooled_loss(full))
        return metrics

    return estimate(sample.strata, drawn, to_metrics)
