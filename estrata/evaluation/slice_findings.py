"""Finds the slices on which a model does badly, allowing for how many slices were looked at."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from estrata.evaluation.classification import Binary, Classification
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.estimates import SampleDesign
from estrata.evaluation.slices import CROSS
from estrata.evaluation.task import Outcomes, Task
from estrata.formatting import first_few, number
from estrata.types import Rows

_FALSE_ALARM_RATE = 0.01  # For all slices together.
# Against the other slices, how many times the loss, and the shortfall from a perfect score.
_LOSS_RATIO, _SHORTFALL_RATIO, _MIN_SHORTFALL = 1.25, 1.5, 0.05
_BASELINE_RATIO = 1.1


def _judged(config: EvalConfig, result: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the slices that are large enough. A label's own slices always differ in loss."""
    return {
        key: {value: each for value, each in result["slices"][key].items() if not each["too_small"]}
        for key, columns in config.slice_columns.items()
        if set(columns).isdisjoint(config.labels)
    }


def _widened(estimate: Mapping[str, float], tests: int) -> tuple[float, float]:
    """Widens a 95% interval so that it holds for all the tests at once (Bonferroni)."""
    quantile, value = statistics.NormalDist().inv_cdf, estimate["value"]
    scale = quantile(1 - _FALSE_ALARM_RATE / tests) / quantile(0.975)
    low, high = (
        value + (estimate[end] - value) * scale for end in ("new_data_low", "new_data_high")
    )
    return low, high


def _listed(config: EvalConfig, found: Mapping[tuple[str, str], str]) -> str:
    """Names slices, each with its note. Leaves out a crossed slice that lies in a named one."""
    names = []
    for (key, value), note in found.items():
        columns = config.slice_columns[key]
        if len(columns) == 1 or found.keys().isdisjoint(
            zip(columns, value.split(CROSS), strict=False)
        ):
            names.append(f"{key} = {value}{note}")
    return first_few(names, 3)


def _score_metric(task: Task) -> str:
    """A metric that is 1 at best, and that does not grow with the labels' scale."""
    if isinstance(task, Classification):
        return "auc" if isinstance(task, Binary) else "accuracy"
    return "r2"


def _weak_values(
    slices: Mapping[str, Any], loss: str, score: str, tests: int
) -> Iterator[tuple[str, float, float]]:
    """Yields each weak slice's value, its score and the other slices' mean score.

    A high loss may only mean large labels, and a low score labels that hardly vary, so both count.
    """
    slices = {v: each for v, each in slices.items() if {loss, score} <= each["metrics"].keys()}
    rows = sum(each["rows"] for each in slices.values())
    totals = {
        name: sum(each["rows"] * each["metrics"][name]["value"] for each in slices.values())
        for name in (loss, score)
    }
    for value, each in slices.items():
        if (other_rows := rows - each["rows"]) < each["rows"] / 10:
            continue
        own = each["metrics"]
        rest = {n: (totals[n] - each["rows"] * own[n]["value"]) / other_rows for n in totals}
        shortfall, usual = 1 - _widened(own[score], tests)[1], 1 - rest[score]
        is_costly = _widened(own[loss], tests)[0] > _LOSS_RATIO * rest[loss]
        if is_costly and shortfall > max(_SHORTFALL_RATIO * usual, usual + _MIN_SHORTFALL):
            yield value, own[score]["value"], rest[score]


def worse_than_the_rest(config: EvalConfig, result: Mapping[str, Any]) -> Iterator[str]:
    judged = _judged(config, result)
    tests = sum(map(len, judged.values())) * len(config.tasks)
    for task in config.tasks:
        loss, score = (config.prefix(task) + m for m in (task.loss_metric, _score_metric(task)))
        if found := {
            (key, value): f" ({number(own)} against {number(rest)})"
            for key, slices in judged.items()
            for value, own, rest in sorted(
                _weak_values(slices, loss, score, tests), key=lambda weak: weak[1]
            )
        }:
            yield f"The model's {score} is much worse than elsewhere for {_listed(config, found)}."


def worse_than_the_baseline(
    config: EvalConfig,
    result: Mapping[str, Any],
    rows: Rows,
    design: SampleDesign,
    outcomes: Sequence[Outcomes],
) -> Iterator[str]:
    judged = _judged(config, result)
    tests = sum(map(len, judged.values())) * len(outcomes)
    slices = [each for each in config.slice_rows(rows) if each[1] in judged.get(each[0], ())]
    for each in outcomes:
        task, found = each.task, {}
        loss, shown = task.loss_metric, config.prefix(task) + task.loss_metric
        for key, value, indices in slices if task.baseline else ():
            if own := judged[key][value]["metrics"].get(shown):
                baseline = task.baseline_outcomes(each.truth[indices])
                constant = design.estimate_all(baseline, [loss], indices).get(loss)
                if (
                    constant
                    and own["value"] > _BASELINE_RATIO * constant.value
                    and _widened(own, tests)[0] > _widened(constant._asdict(), tests)[1]
                ):
                    found[key, value] = ""
        if found:
            yield (
                f"The model's {shown} is worse than that of always predicting the "
                f"{task.baseline_name} for {_listed(config, found)}."
            )
