"""What is wrong with a model or its data, the gravest first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from estrata.evaluation import drift
from estrata.evaluation.estimates import Sample
from estrata.formatting import first_few, number
from trainer.data.manifest import Manifest
from trainer.tasks.task import Outcomes

NO_BETTER = "no_better_than_baseline"
_MOSTLY, _RARELY = 0.5, 0.2


def _no_better(
    manifest: Manifest, result: Mapping[str, Any], design: Sample, outcomes: Outcomes
) -> Iterator[str]:
    task, metric = outcomes.task, outcomes.task.loss_metric
    change = design.difference(outcomes.of_baseline(manifest.statistics), outcomes)[metric]
    ours, theirs = (found["metrics"][metric] for found in (result, result["baseline"]))
    # Figures from every row can show a gain that is too slight for the sample to prove.
    if change.new_data_high < 0 or ours["new_data_high"] < theirs["new_data_low"]:
        return
    how = "worse" if change.new_data_low > 0 else "not clearly better"
    yield (
        f"The model is {how} than the baseline, which always predicts the {task.baseline}: its "
        f"{metric} is {number(ours['value'])} against {number(theirs['value'])}."
    )


def _threshold_hint(result: Mapping[str, Any]) -> str:
    if result["positive"] is None:
        return ""
    return " eval.threshold trades precision for recall."


def _never_predicted(result: Mapping[str, Any]) -> Iterator[str]:
    """Precision is undefined for just those classes."""
    if names := [
        f"{name!r} ({group['rows']:,} evaluation rows)"
        for name, group in result.get("classes", {}).items()
        if group.get("rows") and "precision" not in group["metrics"]
    ]:
        yield f"The model never predicts {first_few(names)}.{_threshold_hint(result)}"


def _rarely_found(result: Mapping[str, Any]) -> Iterator[str]:
    names = []
    for name, group in result.get("classes", {}).items():
        found = group["metrics"]
        if {"precision", "recall"} <= set(found) and found["recall"]["new_data_high"] < _RARELY:
            names.append(f"{found['recall']['value']:.0%} of {name!r}")
    if names:
        yield f"The model finds only {first_few(names)}.{_threshold_hint(result)}"


def _leaks(observed: Sequence[drift.Observed]) -> Iterator[str]:
    reasons: dict[str, list[str]] = {}
    for seen in observed:
        if seen.outline.leak:
            reasons.setdefault(seen.outline.leak, []).append(repr(seen.column.name))
    for reason, names in reasons.items():
        yield (
            f"{first_few(names)} may give the label away: {reason}. If that is not known when you "
            "predict, list it in data.ignore."
        )


def _mostly(what: str, shares: Mapping[str, float]) -> Iterator[str]:
    worst = sorted((name for name in shares if shares[name] > _MOSTLY), key=lambda n: -shares[n])
    if worst:
        listed = first_few([f"{name!r} ({shares[name]:.0%})" for name in worst])
        yield f"Most evaluation rows have {what} in {listed}."


def _drifted(changes: Sequence[drift.Change], labels: Sequence[str]) -> Iterator[str]:
    columns = [change.column for change in drift.one_for_each_column(changes)]
    names = [f"the label {name!r}" for name in columns if name in labels]
    if names := names + [repr(name) for name in columns if name not in labels]:
        yield f"Training and evaluation rows differ in {first_few(names)}."


def findings(
    manifest: Manifest,
    result: Mapping[str, Any],
    design: Sample,
    outcomes: Outcomes,
    observed: Sequence[drift.Observed],
    changes: Sequence[drift.Change],
) -> list[dict[str, str]]:
    missing = {seen.column.name: seen.bins[0] for seen in observed}
    unseen = {s.column.name: s.strange for s in observed if not s.column.has_ordered_bins}
    messages = {
        NO_BETTER: _no_better(manifest, result, design, outcomes),
        "leak": _leaks(observed),
        "class_never_predicted": _never_predicted(result),
        "class_rarely_found": _rarely_found(result),
        "mostly_unseen": _mostly("a value that training saw too rarely to learn", unseen),
        "mostly_missing": _mostly("no value", missing),
        "drift": _drifted(changes, result["labels"]),
    }
    return [{"kind": kind, "message": text} for kind, texts in messages.items() for text in texts]
