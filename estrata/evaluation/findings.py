"""Finds problems with a model or its data, and lists the most serious first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from estrata.evaluation import drift
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.estimates import SampleDesign
from estrata.evaluation.task import Outcomes
from estrata.formatting import first_few, number

NO_BETTER = "no_better_than_baseline"
_MAJORITY = 0.5
_LOW_RECALL = 0.2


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
        change = design.difference(task.baseline_outcomes(each.truth), each)[task.loss_metric]
        model, baseline = result["metrics"][name], result["baseline"]["metrics"][name]
        # Metrics over every row can show a gain that is too small for the sample to prove.
        if change.new_data_high < 0 or model["new_data_high"] < baseline["new_data_low"]:
            continue
        how = "worse" if change.new_data_low > 0 else "not clearly better"
        yield (
            f"The model is {how} than the baseline, which always predicts the {task.baseline_name}"
            f": its {name} is {number(model['value'])} against {number(baseline['value'])}."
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


def find(
    config: EvalConfig,
    result: Mapping[str, Any],
    design: SampleDesign,
    outcomes: Sequence[Outcomes],
    observed: Sequence[drift.ObservedColumn],
    drifts: Sequence[drift.ColumnDrift],
) -> list[dict[str, str]]:
    """Returns each finding's `kind` and `message`."""
    missing = {each.column.name: each.bins[0] for each in observed}
    unseen = {o.column.name: o.unseen for o in observed if not o.column.has_ordered_bins}
    classes = result.get("classes", {})
    messages = {
        NO_BETTER: _no_better_than_baseline(config, result, design, outcomes),
        "leak": _leaks(observed),
        "class_never_predicted": _never_predicted(classes),
        "class_rarely_found": _rarely_found(classes),
        "mostly_unseen": _mostly("a value that training saw too rarely to learn", unseen),
        "mostly_missing": _mostly("no value", missing),
        "drift": _drifted(drifts, result["labels"]),
    }
    return [{"kind": kind, "message": text} for kind, texts in messages.items() for text in texts]
