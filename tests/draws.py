"""Draws a job's sample again and again, to see how its estimates behave."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from estrata.data.arrow_files import read_parquet
from estrata.data.reserved import ROW_ID, STRATUM
from estrata.evaluation import metrics
from estrata.evaluation.estimates import SampleDesign
from estrata.evaluation.jackknife import ONE_BUCKET
from estrata.sampling.loss_strata import LossStrata
from estrata.sampling.randomness import priorities
from estrata.sampling.strata import allocate
from tests.support import export_of
from trainer.data.exports import outcomes_of
from trainer.data.manifest import Prepared
from trainer.data.sampler import sampling_target


class Behaviour(NamedTuple):
    gain: float  # A simple random sample's variance over this one's.
    bias: float  # In standard deviations of one estimate.
    coverage: float


def stored_design(manifest):
    schema, by_loss = manifest.table, manifest.strata[0].relative_loss is not None
    weight = schema.weight and schema.weight.name
    return LossStrata(sampling_target(schema), weight, by_loss, **manifest.design)


def draw(ids, strata, design, seed):
    """The rows and weights that StratifiedSample gives, without starting a pipeline."""
    names, codes, counts = np.unique(strata, return_inverse=True, return_counts=True)
    plans = [design.describe(name) for name in names]
    spreads, floors = np.array([(plan.spread, plan.floor) for plan in plans], float).T
    sizes = allocate(counts * 1.0, counts * spreads, floors, design.size)
    order = np.argsort(priorities(ids, seed))
    order = order[np.argsort(codes[order].astype(np.int16), kind="stable")]
    rows = order[
        np.arange(len(order)) - (np.cumsum(counts) - counts)[codes[order]] < sizes[codes[order]]
    ]
    return rows, (counts / sizes)[codes[rows]]


def values(outcomes, weights):
    found, totals = {}, {}
    for name, metric in metrics.metrics_of(outcomes.task).items():
        if metric.totals_key not in totals:
            totals[metric.totals_key] = metric.totals(outcomes, weights, ONE_BUCKET)
        if not np.isnan(value := metric.value(totals[metric.totals_key])):
            found[name] = value
    if "rmse" in found:
        found["squared error"] = (
            weights @ ((outcomes.truth - outcomes.predicted) ** 2).mean(1) / weights.sum()
        )
    return found


def behaviour(outcomes, ids, strata, design, draws):
    truth = values(outcomes, np.ones(len(ids)))
    ours = []
    plain = []
    covered = []
    for seed in range(draws):
        rows, weights = draw(ids, strata, design, seed)
        ours.append(values(outcomes.take(rows), weights))
        intervals = SampleDesign(strata[rows], weights).estimate_all(outcomes.take(rows))
        covered.append(
            {
                name: e.low - 1e-12 <= truth[name] <= e.high + 1e-12
                for name, e in intervals.items()
                if name in truth
            }
        )
        rows = np.random.default_rng(seed).choice(len(ids), design.size, replace=False)
        plain.append(values(outcomes.take(rows), np.ones(design.size)))
    found = {}
    for name, value in truth.items():
        a, b = (
            np.array([each[name] for each in series if name in each]) for series in (ours, plain)
        )
        hits = [each.get(name.replace("squared error", "rmse"), False) for each in covered]
        found[name] = Behaviour(
            (b.var() + 1e-24) / (a.var() + 1e-24),
            (a.mean() - value) / (a.std() + 1e-12),
            np.mean(hits),
        )
    return found


def population(job_dir):
    prepared = Prepared(str(job_dir))
    manifest = prepared.require_manifest()
    rows = pa.concat_tables(read_parquet(prepared.eval_file(i)) for i in range(manifest.eval_files))
    return manifest, rows, outcomes_of(str(export_of(job_dir)), manifest.table, rows)


def study(job_dir, draws):
    manifest, rows, outcomes = population(job_dir)
    design = stored_design(manifest)
    return behaviour(outcomes, rows[ROW_ID].to_numpy(), rows[STRATUM].to_numpy(), design, draws)
