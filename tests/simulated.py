"""Evaluation sets drawn again and again from a known source, to see what intervals cover."""

import dataclasses
import functools

import numpy as np
import pandas as pd
import pyarrow as pa

from estrata.columns.kinds import Category, Number
from estrata.columns.statistics import Statistics
from estrata.data.reserved import STRATUM, UNIT, WEIGHT
from estrata.evaluation import metrics, totals
from estrata.evaluation.classification import Binary
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.jackknife import ONE_BUCKET
from estrata.evaluation.summary import estimate_figures
from estrata.sampling.loss_strata import LossStrata
from tests.draws import draw
from trainer.data.manifest import Manifest
from trainer.data.sampler import sampling_target
from trainer.data.schema import Schema


@dataclasses.dataclass(frozen=True)
class Source:
    """Without `classes`, a regression. `odds` shifts the positive class's log odds."""

    classes: tuple[str, ...] = ()
    odds: float = 0.0
    threshold: float = 0.5
    unit_rows: int = 1
    is_weighted: bool = False
    tail: float = 1e6  # The errors' degrees of freedom, in Student's t.

    @property
    def manifest(self):
        label = Category(name="y") if self.classes else Number(name="y")
        schema = Schema(
            task="classification" if self.classes else "regression",
            features=(),
            labels=(label,),
            weight=Number(name="w") if self.is_weighted else None,
            classes=self.classes,
        )
        count = len(self.classes) or 1
        statistics = Statistics(label_mean=(1 / count,) * count, label_scale=(1.0,))
        return Manifest.model_construct(table=schema, statistics=statistics)

    def rows(self, random, count):
        """The rows, the model's outputs, and a pilot's losses."""
        units = np.arange(count)
        if self.unit_rows > 1:  # Of uneven sizes.
            units = np.cumsum(random.random(count) < 1 / self.unit_rows)

        def shared_in_part():
            return 0.8 * random.normal(size=units[-1] + 1)[units] + 0.6 * random.normal(size=count)

        signal, hidden = shared_in_part(), shared_in_part()
        weights = random.lognormal(0.3 * signal, 0.7)
        if not self.classes:
            errors = hidden / np.sqrt(random.chisquare(self.tail, count) / self.tail)
            labels, outputs = 10 + 2 * signal + errors, {"prediction": 10 + 2 * signal}
            losses = (errors + 0.5 * random.normal(size=count)) ** 2
        else:
            logits = np.column_stack([np.zeros(count), 1.5 * signal + self.odds, -signal])
            logits = logits[:, : len(self.classes)]
            luck = random.gumbel(size=logits.shape)
            luck[:, 1] += hidden
            codes = (logits + luck).argmax(1)
            chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
            given = np.array([name.encode() for name in self.classes], object)
            labels = pa.array(self.classes).take(codes)
            outputs = {
                "probabilities": chances,
                "prediction": given[(chances[:, 1] >= self.threshold).astype(int)],
            }
            losses = -np.log(chances[np.arange(count), codes]) * random.lognormal(0, 0.5, count)
        units = units.astype(np.uint64) + np.uint64(random.integers(2**62))
        return pa.table({"y": labels, "w": weights, UNIT: units}), outputs, losses


SOURCES = {
    "plain": Source(),
    "heavy tails": Source(tail=5),
    "groups": Source(unit_rows=25),
    "weights": Source(is_weighted=True),
    "two classes": Source(("a", "b")),
    "two classes, groups": Source(("a", "b"), unit_rows=25),
    "two classes, weights": Source(("a", "b"), is_weighted=True),
    "1% class": Source(("a", "b"), odds=-6.15, threshold=0.04),
    "three classes": Source(("a", "b", "c")),
}


def _exact(manifest, rows, outputs):
    found = totals.summarise(
        manifest.eval_config(), totals.from_rows(manifest.eval_config(), rows, outputs)
    )["metrics"]
    return {name: (each["new_data_low"], each["new_data_high"]) for name, each in found.items()}


def _sampled(manifest, rows, outputs, losses, size):
    schema = manifest.table
    design = LossStrata.plan(sampling_target(schema), size, {})
    outcomes = schema.eval_task.outcomes(rows, outputs)
    strata = design.levels(losses / losses.mean())
    if len(schema.classes) == 2:
        strata = strata + 100 * outcomes.truth[:, 0].astype(np.int32)
    chosen, weights = draw(np.arange(len(strata)), strata, design, int(losses[0] * 1e6))
    sample = rows.take(chosen).append_column(STRATUM, pa.array(strata[chosen]))
    sample = sample.append_column(WEIGHT, pa.array(weights))
    found = manifest.eval_config().design(sample).estimate_all(outcomes.take(chosen))
    return {name: (each.new_data_low, each.new_data_high) for name, each in found.items()}


def coverage(source, sets, rows=5000, sample=1000, truth_rows=2_000_000):
    """By path and metric, the share of the sets whose new-data interval holds the true figure."""
    random, manifest = np.random.default_rng(0), source.manifest
    many, outputs, _ = source.rows(random, truth_rows)
    outcomes, weights = (
        manifest.table.eval_task.outcomes(many, outputs),
        manifest.table.row_weights(many),
    )
    truth = {
        name: metric.value(metric.totals(outcomes, weights, ONE_BUCKET))
        for name, metric in metrics.metrics_of(outcomes.task).items()
    }
    hits = []
    for _ in range(sets):
        table, outputs, losses = source.rows(random, rows)
        paths = {
            "every row": _exact(manifest, table, outputs),
            "sample": _sampled(manifest, table, outputs, losses, sample),
        }
        hits.append(
            {
                (path, name): low <= truth[name] <= high
                for path, intervals in paths.items()
                for name, (low, high) in intervals.items()
            }
        )
    return pd.DataFrame(hits).mean().to_dict()


GROUP_METRICS = ("group_auc", "ndcg@10", "recall@10", "mrr")


def _queries(random, groups, odds):
    """Shuffled groups of uneven sizes, on some of which the model does much better."""
    user = random.permutation(np.repeat(np.arange(groups), random.geometric(1 / 15, groups)))
    signal, skill = random.normal(size=len(user)), random.normal(1.5, 1, groups)[user]
    logits = skill * signal + random.normal(odds, 1, groups)[user]
    labels = (random.logistic(size=len(user)) < logits).astype(int)
    rows = pa.table({"y": labels, "user": user + random.integers(2**50)})
    return rows, {"p": np.round(1 / (1 + np.exp(-signal)), 2)}


def group_coverage(sets, groups, odds=-2.0, true_groups=500_000):
    """By path and metric, the share of the sets whose interval holds the true group metric."""
    random, config = np.random.default_rng(0), EvalConfig([Binary("y")], group="user")
    paths = {
        "in memory": functools.partial(estimate_figures, config),
        "totals": lambda *scored: totals.summarise(config, totals.from_rows(config, *scored)),
    }
    truth, hits = paths["totals"](*_queries(random, true_groups, odds))["metrics"], []
    for _ in range(sets):
        scored = _queries(random, groups, odds)
        hits.append(
            {
                (path, name): each["new_data_low"] <= truth[name]["value"] <= each["new_data_high"]
                for path, figures in paths.items()
                for name, each in figures(*scored)["metrics"].items()
                if name in GROUP_METRICS
            }
        )
    return pd.DataFrame(hits).mean().to_dict()
