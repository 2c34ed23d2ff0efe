"""The library's entry point: from a model and labelled rows to a result."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.columns.kinds import Column
from estrata.errors import DataError, ModelError
from estrata.evaluation import comparison, drift, findings, importance
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.estimates import SampleDesign
from estrata.evaluation.profile import Profile
from estrata.evaluation.summary import measure, summarise
from estrata.evaluation.task import Outcomes
from estrata.prediction.predictor import Predictor


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A result with the fields of `result.json`, and the scored rows that a report plots.

    `drifts` is None if there was no profile to compare the rows with.
    """

    result: dict[str, Any]
    config: EvalConfig
    design: SampleDesign
    outcomes: Sequence[Outcomes]
    drifts: Sequence[drift.ColumnDrift] | None


def evaluate(
    model: Predictor,
    rows: pa.Table,
    config: EvalConfig,
    *,
    against: Predictor | None = None,
    exact_figures: Mapping[str, Any] | None = None,
    features: Sequence[Column] = (),
    importance_budget: int = importance.MIN_PREDICTIONS,
    profile: Profile | None = None,
    profiled_columns: Sequence[Column] = (),
) -> Evaluation:
    """Measures a model on labelled rows: metrics with intervals, slices and findings.

    Args:
        model: Any function from Arrow rows to named outputs, such as a loaded SavedModel.
        rows: The whole evaluation set, or a stratified sample of it with the columns
            `__stratum__` and `__weight__`.
        config: The labels, outputs, slices, weights and groups.
        against: A model to compare with, whose outputs have the same names and class order. The
            result then has `changes` (this model minus that one) and `flips`.
        exact_figures: What `totals.summarise` gave for the whole set. These replace the estimates
            and changes from `rows`, which then serve only the plots, drift and importance.
        features: Columns whose permutation importance to measure, by the first task's loss.
        importance_budget: About how many predictions that may take.
        profile: The training rows' profile, to check `rows` for drift.
        profiled_columns: The columns of the profile to check. By default, `features`.

    Example:
        def model(rows):
            return {"fare": 2.5 + 1.6 * rows["km"].to_numpy()}

        evaluation = evaluate(model, trips, EvalConfig([Regression("fare")], slices=["city"]))
        print(evaluation.result["slices"]["city"]["Oslo"]["metrics"]["rmse"])
    """
    if not rows.num_rows:
        raise DataError("There are no rows to evaluate.")
    outcomes, design = _outcomes(model, rows, config, "The model"), config.design(rows)
    if not design.full_weights.any():
        raise DataError(f"The weight {config.weight!r} is 0 in every row.")
    total = exact_figures["rows"]["eval"] if exact_figures else round(design.weights.sum())
    counts = {"eval": total, "sample": len(rows), "final": total if exact_figures else len(rows)}
    figures = exact_figures or summarise(
        config, measure(config, rows, outcomes, design.weights, design.estimate_all)
    )
    result = {**_describe_tasks(config), **figures, "rows": counts}
    if against and not exact_figures:
        old = _outcomes(against, rows, config, "The other model")
        comparison.estimate_changes(result, config, rows, old, outcomes)
    observed, drifts = [], None
    if profile is not None:
        observed = drift.observe(profiled_columns or features, profile, rows, design.weights)
        drifts = drift.detect(observed, design.weights, design.units)
        result["drift"] = drift.distances(drifts)
    result["findings"] = findings.find(
        config, result, rows, design, outcomes, observed, drifts or ()
    )
    if features:
        result["importance"] = importance.permutation_importance(
            model, config, rows, outcomes[0], features, importance_budget
        )
    return Evaluation(result, config, design, outcomes, drifts)


def _outcomes(model: Predictor, rows: pa.Table, config: EvalConfig, who: str) -> list[Outcomes]:
    outcomes = config.outcomes(rows, model(rows))
    for each in outcomes:
        for value in each.predicted[~np.isfinite(each.predicted)][:1]:
            raise ModelError(f"{who} predicts {value} for {each.task.name!r} in a row.")
    return outcomes


def _describe_tasks(config: EvalConfig) -> dict[str, Any]:
    labels = [label for task in config.tasks for label in task.labels]
    tasks = {task.name: {"task": task.kind, **task.decision_rule()} for task in config.tasks}
    if len(tasks) == 1:
        return {"labels": labels, **tasks[config.tasks[0].name]}
    return {"labels": labels, "task": "evaluation", "tasks": tasks}
