"""Permutation importance (Breiman, "Random forests", 2001) of an export, at a bounded cost."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from estrata.columns.kinds import Column
from estrata.evaluation.estimates import Sample
from estrata.evaluation.scoring import design_of
from estrata.types import Floats
from trainer.data.manifest import Manifest
from trainer.data.schema import Schema
from trainer.tasks.leaks import explained_by_lookup
from trainer.tasks.task import Outcomes

if TYPE_CHECKING:
    from estrata.prediction.saved_model import SavedModel

# Of a table with more columns than the first, only as many as the second are shuffled one by one.
_ALL_UP_TO, _SHORT_LIST = 40, 20
# Over all the shuffles: half as many predictions as there are training rows, within these bounds.
_FEWEST_PREDICTIONS, _MOST_PREDICTIONS, _MOST_CELLS = 60_000, 400_000, 20_000_000
_FEWEST_ROWS, _MOST_ROWS = 100, 10_000
_SCREENED_ROWS = 1000


def _short_list(schema: Schema, rows: pa.Table, predicted: Floats) -> list[str]:
    """The columns that the predictions follow most closely, which takes no call of the model."""
    if len(schema.features) <= _ALL_UP_TO:
        return [column.name for column in schema.features]
    liveliest = predicted[:, predicted.std(0).argmax()]

    def closeness(column: Column) -> float:
        if not column.is_scalar or not liveliest.var():
            return np.inf
        values = rows[column.name]
        cuts = column.cuts(values)
        levels = column.bins(values, cuts) if cuts else column.levels(values.combine_chunks())
        return explained_by_lookup(np.where(values.is_null(), 0, levels + 1), liveliest)

    return [column.name for column in sorted(schema.features, key=closeness)[-_SHORT_LIST:]]


def importance(
    model: "SavedModel", manifest: Manifest, sample: pa.Table, outcomes: Outcomes
) -> dict[str, Any]:
    """How far the loss rises when a column takes other rows' values. `rest` is those left over."""
    from estrata.columns.arrow import as_inputs
    from estrata.prediction.saved_model import DEFAULT_SIGNATURE

    schema, random = manifest.table, np.random.default_rng(0)
    whole = design_of(sample, schema)
    order = random.permutation(np.flatnonzero(whole.full_weights))
    screened = order[:_SCREENED_ROWS]
    names = _short_list(schema, sample.take(screened), outcomes.predicted[screened])
    predictions = np.clip(manifest.rows.train // 2, _FEWEST_PREDICTIONS, _MOST_PREDICTIONS)
    predictions = min(predictions, _MOST_CELLS // schema.cells_per_row)
    chosen = order[: np.clip(predictions // (len(names) + 1), _FEWEST_ROWS, _MOST_ROWS)]
    rows, weights = sample.take(chosen), whole.full_weights[chosen]
    units = None if whole.units is None else whole.units[chosen]
    design = Sample(np.zeros(len(chosen)), np.ones(len(chosen)), weights, units)
    inputs = as_inputs(rows, model.signatures[DEFAULT_SIGNATURE].inputs)

    def rise(shuffled: list[str]) -> dict[str, float]:
        # By weight, since the sample holds more than its share of odd rows.
        donors = random.choice(len(chosen), len(chosen), p=weights / weights.sum())
        outputs = model.run(DEFAULT_SIGNATURE, inputs | {n: inputs[n][donors] for n in shuffled})
        changes = design.difference(outcomes.take(chosen), schema.head.outcomes(rows, outputs))
        change = changes[schema.head.loss_metric]
        return {"value": change.value, "low": change.new_data_low, "high": change.new_data_high}

    rises = {name: rise([name]) for name in names}
    found = {
        "metric": schema.head.loss_metric,
        "rows": len(chosen),
        "columns": dict(sorted(rises.items(), key=lambda item: -item[1]["value"])),
    }
    if rest := [name for name in inputs if name not in rises]:
        found["rest"] = rise(rest) | {"columns": len(rest)}
    return found
