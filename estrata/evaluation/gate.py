"""Decides whether a model may replace the live one. Each check returns its reasons to refuse.

A change counts only if it is both clear and large. Two runs of one program never give the same
model, and enough rows would prove one of them worse.
"""

import math
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from estrata.errors import JobError, suggest
from estrata.evaluation.comparison import Change, is_deciding, margin, slice_changes
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.metrics import METRICS
from estrata.formatting import number

# What retraining may cost: a share of a loss, and a drop in a score that ends at 1, such as AUC.
LOSS_TOLERANCE, SCORE_TOLERANCE = 0.02, 0.01
# A slice is learnt from fewer rows, so its tolerance grows as 1 / sqrt(its share), up to this.
_MAX_GROWTH = 25.0
_MIN_SLICE_ROWS = 30
# Recorded metrics have no intervals, and may be of other weeks' rows.
RECORDED_LOSS_TOLERANCE, RECORDED_AUC_TOLERANCE = 0.1, 0.05
_MEAN_LOSSES = ("average_loss", "log_loss", "poisson_deviance", "tweedie_deviance", "rmse")
_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


class Requirement(NamedTuple):
    """A bound on a metric, such as `auc>=0.8` or `fare/rmse<=3`."""

    name: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        number_pattern = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
        if not (
            match := re.fullmatch(rf"\s*([^<>]*[^<>\s=])\s*([<>]=?)\s*({number_pattern})\s*", text)
        ):
            raise JobError(
                f"--require takes a metric and a bound, in quotes, such as 'auc>=0.8' or "
                f"'fare/rmse<=3', not {text!r}."
            )
        return cls(match[1], match[2], float(match[3]))

    def __str__(self) -> str:
        return f"{self.name}{self.sign}{self.bound:g}"

    def check_name(self, labels: Collection[str]) -> None:
        """Raises if no evaluation of these labels could give the metric. They may be unknown."""
        label, _, metric = self.name.rpartition("/")
        if metric not in METRICS:
            hint = suggest(metric, METRICS, "metrics")
            raise JobError(f"--require: there is no metric {metric!r}. {hint}")
        if (
            label and labels and not any(label.startswith(each) for each in labels)
        ):  # Such as "fare[0]".
            hint = suggest(label, labels, "labels")
            raise JobError(f"--require: there is no label {label!r}. {hint}")

    def misses(self, values: Mapping[str, float]) -> Iterator[str]:
        """Describes each miss. A metric with no label is required of every label that has it."""
        names = [self.name] if self.name in values else []
        names = names or [name for name in values if name.endswith(f"/{self.name}")]
        if not names:
            hint = suggest(self.name, values, "metrics") if values else ""
            yield f"{self.name} is required, but was not measured. {hint}".strip()
        for name in names:
            if not _OPERATORS[self.sign](values[name], self.bound):
                yield f"{name} is {values[name]:g}, but must be {self.sign} {self.bound:g}"


def missed(
    requirements: Collection[Requirement], result: Mapping[str, Any], labels: Collection[str]
) -> list[str]:
    """Describes each requirement that a result of evaluating `labels` misses."""
    values = {name: each["value"] for name, each in result["metrics"].items()}
    for label, metrics in result.get("outputs", {}).items():
        values |= {f"{label}/{name}": each["value"] for name, each in metrics.items()}
    if len(labels) == 1:
        values |= {f"{label}/{name}": values[name] for label in labels for name in values}
    return [miss for each in requirements for miss in each.misses(values)]


def _least_loss(name: str, result: Mapping[str, Any]) -> float:
    """A smaller loss is allowed as much as this one, since next to nothing doubles easily."""
    overall = result["changes"][name]["old"]
    baseline = result.get("baseline", {}).get("metrics", {}).get(name, {}).get("value", 0)
    # A regression's slices may rightly differ in scale.
    return float(max(overall if name.endswith("log_loss") else overall / 4, baseline / 10))


def _is_worse(name: str, change: Change, tests: int, growth: float, least_loss: float) -> bool:
    metric = name.rpartition("/")[2]
    if METRICS[metric].lower_is_better:
        harm, tolerance = change.value, LOSS_TOLERANCE * max(change.old, least_loss)
    else:
        harm, tolerance = -change.value, SCORE_TOLERANCE * (2 if metric == "r2" else 1)
    tolerance *= growth
    return harm > tolerance and harm - margin(change, tests) > tolerance / 2


def _describe(name: str, old: float, new: float) -> str:
    return f"{name} is {number(new)}, against {number(old)}"


def regressions(config: EvalConfig, result: Mapping[str, Any]) -> list[str]:
    """Describes where the model is measurably worse than the one that it was compared with.

    Args:
        config: What was evaluated.
        result: A result with `changes`, from `evaluate(against=...)` or `totals.summarise`.

    Example:
        regressions(config, evaluate(new, rows, config, against=live).result)
        # ["late/log_loss is 0.9, against 0.41, where city = Oslo (250 rows)"]
    """
    changes = {name: Change(**change) for name, change in result["changes"].items()}
    losses = [config.prefix(task) + task.loss_metric for task in config.tasks]
    reasons = [f"{name} cannot be measured for both" for name in losses if name not in changes]
    label = f"{config.tasks[0].name}/" if len(config.tasks) == 1 else ""

    def describe(name: str, change: Change) -> str:
        return _describe(
            name if "/" in name else label + name, change.old, change.old + change.value
        )

    # A weak regression can lose all that it explains while its RMSE barely moves, hence R².
    deciding = [n for n in changes if is_deciding(n, changes) or n.rpartition("/")[2] == "r2"]
    for name in deciding:
        if _is_worse(name, changes[name], len(deciding), 1, _least_loss(name, result)):
            reasons.append(describe(name, changes[name]))
    # A slice with too few rows of a class for its AUC still has a loss.
    judged = [
        each
        for each in slice_changes(result)
        if each.name in changes
        and (not each.too_small or (each.rows >= _MIN_SLICE_ROWS and each.name in losses))
    ]
    for each in sorted(judged, key=lambda each: -each.rows):
        growth = min(each.share**-0.5, _MAX_GROWTH)
        if _is_worse(each.name, each.change, len(judged), growth, _least_loss(each.name, result)):
            where = f"where {each.slice} ({each.rows:,} rows)"
            reasons.append(f"{describe(each.name, each.change)}, {where}")
    return reasons


class RecordedChange(NamedTuple):
    name: str
    old: float
    new: float
    is_worse: bool

    def __str__(self) -> str:
        return _describe(self.name, self.old, self.new)


def _entropy(metrics: Mapping[str, float], head: str) -> float | None:
    """The loss of always predicting the share of positives, if a canned classifier recorded it."""
    share = metrics.get(f"label/mean{head}", math.nan)
    if f"auc{head}" not in metrics or not 0 < share < 1:
        return None
    return -share * math.log(share) - (1 - share) * math.log(1 - share)


def recorded_changes(old: Mapping[str, float], new: Mapping[str, float]) -> list[RecordedChange]:
    """Compares two runs' own metrics: the loss and AUC, of each head if there are several."""
    shared = [name for name in new if name in old]

    def named(metric: str) -> list[str]:
        return [
            name for name in shared if metric in (name.partition("/")[0], name.rpartition("/")[2])
        ]

    changes = []
    # A canned Estimator's `loss` may be a sum over a batch, but it has an `average_loss` too.
    losses = _MEAN_LOSSES if named("average_loss") else ("loss", *_MEAN_LOSSES)
    for name in [name for metric in losses for name in named(metric)]:
        # More positives raise any model's log loss, so it is scaled to this week's share of them.
        before, after = (_entropy(each, name.removeprefix("average_loss")) for each in (old, new))
        expected = old[name] * (after / before if before and after else 1)
        limit = expected + RECORDED_LOSS_TOLERANCE * abs(expected)
        is_worse = new[name] > limit or not math.isfinite(new[name])
        changes.append(RecordedChange(name, old[name], new[name], is_worse))
    for name in named("auc"):
        is_worse = new[name] < old[name] - RECORDED_AUC_TOLERANCE
        changes.append(RecordedChange(name, old[name], new[name], is_worse))
    return changes
