"""Permutation importance (Breiman, "Random forests", 2001), at a bounded cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.columns.kinds import Column
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.estimates import SampleDesign
from estrata.evaluation.leaks import explained_by_lookup
from estrata.evaluation.task import Outcomes
from estrata.prediction.predictor import Predictor
from estrata.types import Floats

# With many features, only a short list of them is shuffled one by one.
_SHORT_LIST_ABOVE = 40
_SHORT_LIST_SIZE = 20
MIN_PREDICTIONS, _MAX_PREDICTIONS, _MAX_CELLS = 60_000, 400_000, 20_000_000
_MIN_ROWS, _MAX_ROWS = 100, 10_000
_SCREENED_ROWS = 1000


def prediction_budget(training_rows: int, cells_per_row: int) -> int:
    """Returns how many predictions all the shuffles may take, to stay cheap beside training."""
    predictions = min(max(training_rows // 2, MIN_PREDICTIONS), _MAX_PREDICTIONS)
    return min(predictions, _MAX_CELLS // cells_per_row)


def _short_list(features: Sequence[Column], rows: pa.Table, predicted: Floats) -> list[str]:
    """Returns the columns that the predictions follow most closely, without calling the model."""
    if len(features) <= _SHORT_LIST_ABOVE:
        return [column.name for column in features]
    most_varied = predicted[:, predicted.std(0).argmax()]

    def closeness(column: Column) -> float:
        if not column.is_scalar or not most_varied.var():
            return np.inf
        values = rows[column.name]
        cuts = column.bin_edges(values)
        levels = (
            column.bin_indices(values, cuts) if cuts else column.levels(values.combine_chunks())
        )
        return explained_by_lookup(np.where(values.is_null(), 0, levels + 1), most_varied)

    return [column.name for column in sorted(features, key=closeness)[-_SHORT_LIST_SIZE:]]


def permutation_importance(
    model: Predictor,
    config: EvalConfig,
    sample: pa.Table,
    outcomes: Outcomes,
    features: Sequence[Column],
    budget: int,
) -> dict[str, Any]:
    """Measures how much one task's loss rises when each column is shuffled.

    Features that are not on the short list are shuffled together, and reported as `rest`.
    """
    task, sample_design, random = outcomes.task, config.design(sample), np.random.default_rng(0)
    order = random.permutation(np.flatnonzero(sample_design.full_weights * outcomes.is_labelled))
    screened = order[:_SCREENED_ROWS]
    names = _short_list(features, sample.take(screened), outcomes.predicted[screened])
    chosen = order[: np.clip(budget // (len(names) + 1), _MIN_ROWS, _MAX_ROWS)]
    rows, weights = sample.take(chosen), sample_design.full_weights[chosen]
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    units = None if sample_design.units is None else sample_design.units[chosen]
    design = SampleDesign(np.zeros(len(chosen)), np.ones(len(chosen)), weights, units)

    def loss_increase(shuffled: list[str]) -> dict[str, float]:
        # Donors are drawn by weight, since the sample holds more than its share of unusual rows.
        donors = random.choice(len(chosen), len(chosen), p=weights / weights.sum())
        outputs = model(pa.table(columns | {name: columns[name].take(donors) for name in shuffled}))
        changes = design.difference(
            outcomes.take(chosen)._replace(groups=None), task.outcomes(rows, outputs)
        )
        change = changes[task.loss_metric]
        return {"value": change.value, "low": change.new_data_low, "high": change.new_data_high}

    increases = {name: loss_increase([name]) for name in names}
    importance = {
        "metric": config.prefix(task) + task.loss_metric,
        "rows": len(chosen),
        "columns": dict(sorted(increases.items(), key=lambda item: -item[1]["value"])),
    }
    if rest := [column.name for column in features if column.name not in increases]:
        importance["rest"] = loss_increase(rest) | {"columns": len(rest)}
    return importance
