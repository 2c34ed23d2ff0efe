"""Finds problems with a model or its data, and lists the most serious first."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from estrata.evaluation import drift, gate, slice_findings
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.estimates import SampleDesign
from estrata.evaluation.task import Outcomes
from estrata.formatting import first_few, number
from estrata.types import Rows

NO_BETTER = "no_better_than_baseline"
_MAJORITY = 0.5
_LOW_RECALL = 0.2
# Predicted over actual totals must be this far from 1, and the whole interval half as far.
_MISCALIBRATION = 0.1


def _no_better_than_baseline(
    config: EvalConfig,
    result: Mapping[str, Any],
    design: SampleDesign,
    outcomes: Sequence[Outcomes],
) -> Iterator[str]:
    for each in outcomes:
        task, name = each.task, config.prefix(each.task) + each.task.loss_metric
        if not task.baseline:
            continue
        model, baseline = result["metrics"][name], result["baseline"]["metrics"][name]
        # Metrics over every row can show a gain that is too small for the sample to prove.
        if model["new_data_high"] < baseline["new_data_low"]:
            continue
        change = design.difference(task.baseline_outcomes(each.truth), each)[task.loss_metric]
        if change.new_data_high < 0:
            continue
        how = "worse" if change.new_data_low > 0 else "not clearly better"
        yield (
            f"The model is {how} than the baseline, which always predicts the {task.baseline_name}"
            f": its {name} is {number(model['value'])} against {number(baseline['value'])}."
        )


def _worse_than_the_other(config: EvalConfig, result: Mapping[str, Any]) -> Iterator[str]:
    if "changes" in result and (reasons := gate.regressions(config, result)):
        more = f"; and {len(reasons) - 3:,} more" if len(reasons) > 3 else ""
        yield f"The model is worse than the other model: {'; '.join(reasons[:3])}{more}."


def _miscalibrated(
    config: EvalConfig, result: Mapping[str, Any], outcomes: Sequence[Outcomes]
) -> Iterator[str]:
    for each in outcomes:
        task, e = each.task, result["metrics"].get(config.prefix(each.task) + "calibration")
        # Labels of both signs cancel, so that a small bias is a large share of their total.
        if not e or result["too_small"] or (each.truth < 0).any():
            continue
        at_least = max(e["new_data_low"] - 1, 1 - e["new_data_high"])
        if abs(e["value"] - 1) >= _MISCALIBRATION and at_least >= _MISCALIBRATION / 2:
            yield (
                f"The predictions of {task.name!r} are too {'high' if e['value'] > 1 else 'low'}: "
                f"they add up to {number(e['value'])} times the actual total."
            )


def _never_predicted(classes: Mapping[str, Any]) -> Iterator[str]:
    """Reports classes that no row is predicted as. Those are the ones with no precision."""
    if names := [
        f"{name!r} ({entry['rows']:,} evaluation rows)"
        for name, entry in classes.items()
        if entry.get("rows") and "precision" not in entry["metrics"]
    ]:
        yield f"The model never predicts {first_few(names)}."


def _rarely_found(classes: Mapping[str, Any]) -> Iterator[str]:
    names = []
    for name, entry in classes.items():
        recall = entry["metrics"].get("recall")
        if recall and "precision" in entry["metrics"] and recall["new_data_high"] < _LOW_RECALL:
            names.append(f"{recall['value']:.0%} of {name!r}")
    if names:
        yield f"The model finds only {first_few(names)}."


def _leaks(observed: Sequence[drift.ObservedColumn]) -> Iterator[str]:
    reasons: dict[str, list[str]] = {}
    for each in observed:
        if each.profile.leak:
            reasons.setdefault(each.profile.leak, []).append(repr(each.column.name))
    for reason, names in reasons.items():
        yield f"{first_few(names)} may give the label away: {reason}."


def _mostly(what: str, shares: Mapping[str, float]) -> Iterator[str]:
    worst = sorted((name for name in shares if shares[name] > _MAJORITY), key=lambda n: -shares[n])
    if worst:
        listed = first_few([f"{name!r} ({shares[name]:.0%})" for name in worst])
        yield f"Most evaluation rows have {what} in {listed}."


def _drifted(drifts: Sequence[drift.ColumnDrift], labels: Sequence[str]) -> Iterator[str]:
    columns = [each.column for each in drift.one_per_column(drifts)]
    names = [f"the label {name!r}" for name in columns if name in labels]
    if names := names + [repr(name) for name in columns if name not in labels]:
        yield f"Training and evaluation rows differ in {first_few(names)}."


def of_drift(drifts: Sequence[drift.ColumnDrift]) -> list[dict[str, str]]:
    """Returns the finding of drift that was measured apart from the evaluation, if there is one."""
    return [{"kind": "drift", "message": text} for text in _drifted(drifts, ())]


def find(
    config: EvalConfig,
    result: Mapping[str, Any],
    rows: Rows,
    design: SampleDesign,
    outcomes: Sequence[Outcomes],
    observed: Sequence[drift.ObservedColumn],
    drifts: Sequence[drift.ColumnDrift],
) -> list[dict[str, str]]:
    """Returns each finding's `kind` and `message`."""
    missing = {each.column.name: each.bins[0] for each in observed}
    unseen = {o.column.name: o.unseen for o in observed if not o.column.has_ordered_bins}
    classes = result.get("classes", {})
    no_better = list(_no_better_than_baseline(config, result, design, outcomes))
    # A model that is no better overall is of course worse on some slices.
    sliced = () if no_better else outcomes
    messages: dict[str, Iterable[str]] = {
        NO_BETTER: no_better,
        "worse_than_other_model": _worse_than_the_other(config, result),
        "leak": _leaks(observed),
        "miscalibrated": _miscalibrated(config, result, outcomes),
        "slice_worse_than_baseline": slice_findings.worse_than_the_baseline(
            config, result, rows, design, sliced
        ),
        "weak_slice": slice_findings.worse_than_the_rest(config, result),
        "class_never_predicted": _never_predicted(classes),
        "class_rarely_found": _rarely_found(classes),
        "mostly_unseen": _mostly("a value that training saw too rarely to learn", unseen),
        "mostly_missing": _mostly("no value", missing),
        "drift": _drifted(drifts, result["labels"]),
    }
    return [{"kind": kind, "message": text} for kind, texts in messages.items() for text in texts]
