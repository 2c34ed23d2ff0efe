"""The pilot: a cheap model whose loss on each evaluation row chooses that row's stratum."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from estrata.columns.column import ARRAYS, CODES, Column
from estrata.columns.features import encode_column, in_form, numeric_inputs
from estrata.columns.statistics import Statistics
from estrata.data.reserved import ROW_ID
from estrata.sampling import boosting
from estrata.sampling.randomness import priorities
from estrata.sampling.targets import Target
from estrata.types import Floats, Reals, Rows

MAX_TREES = 300
_MAX_ROWS = 100_000
_MAX_CELLS = 2_000_000
_MAX_OUTPUT_CELLS = 400_000
_MAX_TREES_TIMES_OUTPUTS = 1500
_HOLD_OUT_EVERY = 10
_PRIOR_ROWS = 20
_LEADING_OUTPUTS = 3
_MAX_Z_SCORE = 30.0
_MAX_VALUE = 1e150  # Its square is still finite.


def _ridge(terms: Floats, targets: Reals) -> Floats:
    penalty = np.eye(len(terms)) * (_PRIOR_ROWS + len(terms))
    return np.asarray(np.linalg.solve(terms @ terms.T + penalty, terms @ targets), float)


class _Linear:
    """Ridge regression on the numeric inputs, and on the mean residual of each category value.

    Trees would need many small steps to follow a slope, or to tell hundreds of values apart.
    """

    def __init__(self, numeric: Floats, category_ids: np.ndarray, targets: Reals, ids: int) -> None:
        known = np.ma.masked_invalid(numeric)
        self._centres = known.mean(1, keepdims=True).filled(0)
        self._scales = np.maximum(known.std(1, keepdims=True).filled(1), 1 / _MAX_VALUE)
        terms, leading = self._terms(numeric, []), targets[:, :_LEADING_OUTPUTS]
        residuals = leading.T - _ridge(terms, leading).T @ terms
        self._means = []
        for column in category_ids:  # Each column fits the earlier columns' residuals.
            counts = np.bincount(column, minlength=ids) + _PRIOR_ROWS
            sums = np.array([np.bincount(column, each, ids) for each in residuals])
            self._means.append(sums / counts)
            residuals -= self._means[-1].take(column, 1)
        self._weights = _ridge(self._terms(numeric, self.means(category_ids)), targets)

    def means(self, ids: np.ndarray) -> list[Floats]:
        return [table.take(column, 1) for column, table in zip(ids, self._means, strict=True)]

    def _terms(self, numeric: Floats, means: list[Floats]) -> Floats:
        scores = ((numeric - self._centres) / self._scales).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        scores[np.isnan(scores)] = 0
        return np.vstack([scores, *means, np.ones(numeric.shape[1])])

    def outputs(self, numeric: Floats, means: list[Floats]) -> Reals:
        # einsum avoids BLAS, whose idle threads would take the cores from Beam's workers.
        by_output = np.einsum("tr,to->or", self._terms(numeric, means), self._weights)
        return np.ascontiguousarray(by_output.T, np.float32)


class Pilot:
    """Boosted trees on top of a linear model. Use it only on rows that it was not trained on."""

    def __init__(
        self,
        features: Sequence[Column],
        target: Target,
        statistics: Statistics,
        rows: pa.Table,
        seed: int,
        max_trees: int = MAX_TREES,
    ) -> None:
        self._features, self._target, self._statistics = features, target, statistics
        outputs = target.outputs
        max_rows = min(_MAX_ROWS, _MAX_CELLS // max(len(features), 1), _MAX_OUTPUT_CELLS // outputs)
        rows = rows[:max_rows]
        numeric, category_ids = self._inputs(rows)
        derivatives = target.derivatives(target.labels(rows), statistics)
        gradients, hessians = derivatives(np.zeros((rows.num_rows, outputs), np.float32))
        is_held_out = np.arange(1, rows.num_rows + 1) % _HOLD_OUT_EVERY == 0
        is_trained = ~is_held_out
        ids = max((column.id_count(statistics) for column in in_form(features, CODES)), default=0)
        self._linear = _Linear(
            numeric[:, is_trained], category_ids[:, is_trained], -gradients[is_trained], ids
        )
        values, linear = self._tree_inputs(numeric, category_ids)
        # The trees start from the multiple of the linear model that is best for held-out rows.
        gain = (-gradients * linear)[is_held_out].sum()
        cost = (hessians * linear**2)[is_held_out].sum()
        self._linear_scale = np.float32(np.clip(gain / (cost + 1e-30), 0, 1))
        start = self._linear_scale * linear
        self._forest, _ = boosting.boost(
            values,
            len(values) - len(category_ids),
            lambda added: derivatives(start + added),
            outputs,
            np.ones(rows.num_rows, np.float32),
            is_held_out[None],
            max(min(max_trees, _MAX_TREES_TIMES_OUTPUTS // outputs), 1),
            seed,
        )
        self._mean_losses = np.maximum(self._losses(rows[:20_000]).mean(0), target.min_mean_loss)

    def _inputs(self, rows: Rows) -> tuple[Floats, np.ndarray]:
        """Returns the numeric inputs and the categories' ids, each as [columns, rows]."""
        features, statistics = self._features, self._statistics
        numbers = numeric_inputs(features, statistics, rows)
        # The pilot sees only the mean of each of an array's first channels.
        for array in in_form(features, ARRAYS):
            steps = encode_column(array, statistics, rows).reshape(len(rows), -1, array.shape[-1])
            numbers += list(steps[..., :32].mean(1).T)
        ids = [encode_column(column, statistics, rows) for column in in_form(features, CODES)]
        numeric = np.array(numbers, np.float64).reshape(len(numbers), len(rows))
        category_ids = np.array(ids, np.uint16).reshape(len(ids), len(rows))
        return numeric.clip(-_MAX_VALUE, _MAX_VALUE), category_ids

    def _tree_inputs(self, numeric: Floats, category_ids: np.ndarray) -> tuple[Floats, Reals]:
        """Returns the trees' input columns, and the linear model's outputs."""
        means = self._linear.means(category_ids)
        linear = self._linear.outputs(numeric, means)
        known = np.fmax(numeric, -np.inf)  # The trees take -inf for NaN.
        return np.vstack([known, *means, linear.T[:_LEADING_OUTPUTS], category_ids]), linear

    def _losses(self, rows: Rows) -> Floats:
        values, linear = self._tree_inputs(*self._inputs(rows))
        outputs = self._linear_scale * linear + boosting.predict(self._forest, values)
        with np.errstate(over="ignore"):  # An extreme label then has an infinite loss.
            return self._target.losses(outputs, self._target.labels(rows), self._statistics)

    def relative_loss(self, rows: Rows) -> Floats:
        """Returns each row's loss as a multiple of the mean loss, averaged over the labels."""
        return (self._losses(rows) / self._mean_losses).mean(1)


class CrossFittedPilot:
    """Trains a pilot on each half of the rows, and scores each half with the other half's pilot.

    A single pilot would underestimate the loss of its own training rows.
    """

    def __init__(self, fit: Callable[[pa.Table], Pilot], rows: pa.Table, seed: int) -> None:
        self._seed = seed
        others = [rows.filter(self._halves(rows) != half) for half in (0, 1)]
        self._pilots = [fit(other if len(other) else rows) for other in others]

    def _halves(self, rows: Rows) -> np.ndarray:
        return priorities(np.asarray(rows[ROW_ID]), self._seed) & np.uint64(1)

    def relative_loss(self, rows: Rows) -> Floats:
        losses, halves = np.empty(rows.num_rows), self._halves(rows)
        for half, pilot in enumerate(self._pilots):
            if (is_in_half := halves == half).any():
                losses[is_in_half] = pilot.relative_loss(rows.filter(is_in_half))
        return losses
