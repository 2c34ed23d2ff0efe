"""Paired comparison of two models on the same rows."""

from estrata.evaluation.config import EvalConfig
from estrata.evaluation.estimates import Estimate
from estrata.evaluation.metrics import METRICS
from estrata.prediction.predictor import Outputs
from estrata.types import Rows


def compare(config: EvalConfig, rows: Rows, old: Outputs, new: Outputs) -> dict[str, Estimate]:
    """Returns each metric of the new model minus that of the old one, with paired intervals."""
    pairs = zip(config.outcomes(rows, old), config.outcomes(rows, new), strict=True)
    design = config.design(rows)
    return {
        config.prefix(after.task) + name: change
        for before, after in pairs
        for name, change in design.difference(before, after).items()
    }


def verdict(name: str, change: Estimate) -> str:
    """Describes a change in a metric. It is clear only if its interval for new data excludes 0."""
    metric = METRICS[name.rpartition("/")[2]]
    if change.new_data_low <= 0 <= change.new_data_high:
        return "no clear difference"
    if metric.goal == "neither":
        return "lower" if change.value < 0 else "higher"
    return "better" if (change.value < 0) == metric.lower_is_better else "worse"
