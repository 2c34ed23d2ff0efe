"""The table of metrics. A metric added here appears in every result, report and comparison."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from estrata.evaluation.calibration import Calibration
from estrata.evaluation.classification import (
    Binary,
    Classification,
    is_correct,
    is_positive,
    is_predicted_positive,
    log_losses,
)
from estrata.evaluation.group_metrics import GroupMetric
from estrata.evaluation.jackknife import ONE_BUCKET
from estrata.evaluation.metric_types import (
    AreaUnderRoc,
    AveragePrecision,
    MacroF1,
    Mask,
    Metric,
    MomentMetric,
    Ratio,
)
from estrata.evaluation.regression import (
    Poisson,
    Regression,
    Tweedie,
    deviances,
    pinball_losses,
    predicted_quantiles,
)
from estrata.evaluation.task import Outcomes, Task
from estrata.types import Floats


def _errors(outcomes: Outcomes) -> Floats:
    return outcomes.predicted - outcomes.truth


def _is_true_positive(outcomes: Outcomes) -> Mask:
    return is_predicted_positive(outcomes) & is_positive(outcomes)


def _is_below(outcomes: Outcomes) -> Mask:
    """Whether each label is at or below its highest quantile."""
    return outcomes.truth <= predicted_quantiles(outcomes)[..., -1]


def _is_covered(outcomes: Outcomes) -> Mask:
    return _is_below(outcomes) & (outcomes.truth >= predicted_quantiles(outcomes)[..., 0])


def _ranking_metric(of: str) -> GroupMetric:
    return GroupMetric(
        (Binary, Regression), "proportion", of, needs=lambda task: len(task.labels) == 1
    )


# The first metric that applies to a task is its main one, and is shown first.
METRICS: dict[str, Metric] = {
    "poisson_deviance": MomentMetric(Poisson, "positive", lambda o: [deviances(o)]),
    "tweedie_deviance": MomentMetric(Tweedie, "positive", lambda o: [deviances(o)]),
    "rmse": MomentMetric(
        Regression, "positive", lambda o: [_errors(o) ** 2], lambda mean, _: np.sqrt(mean[0])
    ),
    "mae": MomentMetric(Regression, "positive", lambda o: [np.abs(_errors(o))]),
    "r2": MomentMetric(
        Regression,
        "below_one",
        lambda o: [_errors(o) ** 2, o.truth],
        lambda mean, variance: 1 - mean[0] / variance[1],
    ),
    "pinball_loss": MomentMetric(
        Regression, "positive", lambda o: [pinball_losses(o)], needs=lambda task: task.quantiles
    ),
    "coverage": Ratio(
        Regression,
        "proportion",
        lambda o: (_is_covered(o).mean(1), 1),
        goal="neither",
        needs=lambda task: len(task.quantiles) > 1,
    ),
    "band_width": MomentMetric(
        Regression,
        "positive",
        lambda o: [np.ptp(predicted_quantiles(o), axis=-1)],
        goal="neither",
        needs=lambda task: len(task.quantiles) > 1,
    ),
    "share_below": Ratio(
        Regression,
        "proportion",
        lambda o: (_is_below(o).mean(1), 1),
        goal="neither",
        needs=lambda task: len(task.quantiles) == 1,
    ),
    "pr_auc": AveragePrecision(Binary, "proportion"),
    "auc": AreaUnderRoc(Binary, "proportion"),
    "f1": Ratio(
        Binary,
        "proportion",
        lambda o: (_is_true_positive(o), 0.5 * is_predicted_positive(o) + 0.5 * is_positive(o)),
        0,
    ),
    "precision": Ratio(
        Binary, "proportion", lambda o: (_is_true_positive(o), is_predicted_positive(o)), 0
    ),
    "recall": Ratio(Binary, "proportion", lambda o: (_is_true_positive(o), is_positive(o))),
    "macro_f1": MacroF1(Classification, "proportion", needs=lambda task: len(task.classes) > 2),
    "accuracy": Ratio(Classification, "proportion", lambda o: (is_correct(o), 1)),
    "log_loss": MomentMetric(
        Classification, "positive", lambda o: [log_losses(o)], min_error_loss=float(np.log(2))
    ),
    "false_positive_rate": Ratio(
        Binary,
        "proportion",
        lambda o: (is_predicted_positive(o) & ~is_positive(o), ~is_positive(o)),
        goal="lower",
    ),
    "selection_rate": Ratio(
        Binary, "proportion", lambda o: (is_predicted_positive(o), 1), goal="neither"
    ),
    "calibration": Calibration((Binary, Regression), "positive", goal="neither"),
    "group_auc": GroupMetric(Binary, "proportion", "auc"),
    "ndcg@10": _ranking_metric("ndcg"),
    "recall@10": _ranking_metric("recall"),
    "mrr": _ranking_metric("mrr"),
}


def metrics_of(task: Task, has_groups: bool = False) -> dict[str, Metric]:
    """Returns the metrics that apply to a task. Some need rows that hold whole groups."""
    return {
        name: metric
        for name, metric in METRICS.items()
        if isinstance(task, metric.task)
        and metric.needs(task)
        and (has_groups or not metric.needs_groups)
    }


class Linearised(NamedTuple):
    """A metric's value and each row's influence on it. See `Metric` for `pools` and `support`."""

    value: float
    influence: Floats
    pools: list[Mask]
    support: float


def linearise_all(
    outcomes: Outcomes, weights: Floats, names: Iterable[str] = ()
) -> dict[str, Linearised]:
    """Computes the named metrics, or else all the task's. Skips any that is undefined here.

    A row with no label has no influence, and is in no pool.
    """
    is_labelled, total_weight = outcomes.is_labelled, weights.sum()
    if not (is_complete := is_labelled.all()):
        outcomes, weights = outcomes.take(is_labelled), weights[is_labelled]
    if not weights.any():
        return {}

    def for_every_row(values: NDArray[Any]) -> NDArray[Any]:
        if is_complete:
            return values
        scattered = np.zeros(len(is_labelled), values.dtype)
        scattered[is_labelled] = values
        return scattered

    by_name, shared = {}, {}
    for name in names or metrics_of(outcomes.task, outcomes.groups is not None):
        metric = METRICS[name]
        if metric.totals_key not in shared:
            shared[metric.totals_key] = metric.totals(outcomes, weights, ONE_BUCKET)
        totals = shared[metric.totals_key]
        if not np.isnan(value := metric.value(totals)):
            influence = for_every_row(metric.influence(outcomes, totals))
            pools = list(map(for_every_row, metric.pools(outcomes)))
            by_name[name] = Linearised(
                value, influence, pools, metric.support(totals, total_weight)
            )
    return by_name
