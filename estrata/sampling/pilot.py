"""A cheap model that says how hard each evaluation row is."""

import numpy as np
import pyarrow as pa

from estrata.columns.column import ARRAYS, CODES
from estrata.columns.statistics import Statistics
from estrata.sampling import boosting
from estrata.types import Floats, Reals, Rows
from trainer.data import stored
from trainer.data.schema import Schema

MOST_TREES = 300
_ROWS = 100_000
_CELLS, _OUTPUT_CELLS = 2_000_000, 400_000
_TREE_OUTPUTS = 1500
_ROWS_PER_JUDGE = 10
_PRIOR_ROWS = 20
_LEADING_OUTPUTS = 3
_WIDEST_SCORE, _LARGEST = 30.0, 1e150


def _ridge(terms: Floats, targets: Reals) -> Floats:
    penalty = np.eye(len(terms)) * (_PRIOR_ROWS + len(terms))
    return np.asarray(np.linalg.solve(terms @ terms.T + penalty, terms @ targets), float)


class _Linear:
    """Ridge regression on the quantities, and on the mean error at each category's value.

    Trees follow a slope, or tell hundreds of values apart, only in many small steps.
    """

    def __init__(self, quantities: Floats, codes: np.ndarray, targets: Reals, ids: int) -> None:
        known = np.ma.masked_invalid(quantities)
        self._centres = known.mean(1, keepdims=True).filled(0)
        self._scales = np.maximum(known.std(1, keepdims=True).filled(1), 1 / _LARGEST)
        terms, leading = self._terms(quantities, []), targets[:, :_LEADING_OUTPUTS]
        left = leading.T - _ridge(terms, leading).T @ terms
        self._means = []
        for own in codes:  # Each explains what those before it have left.
            counts = np.bincount(own, minlength=ids) + _PRIOR_ROWS
            self._means.append(np.array([np.bincount(own, each, ids) for each in left]) / counts)
            left -= self._means[-1].take(own, 1)
        self._weights = _ridge(self._terms(quantities, self.means(codes)), targets)

    def means(self, codes: np.ndarray) -> list[Floats]:
        return [table.take(own, 1) for own, table in zip(codes, self._means, strict=True)]

    def _terms(self, quantities: Floats, means: list[Floats]) -> Floats:
        scores = ((quantities - self._centres) / self._scales).clip(-_WIDEST_SCORE, _WIDEST_SCORE)
        scores[np.isnan(scores)] = 0
        return np.vstack([scores, *means, np.ones(quantities.shape[1])])

    def outputs(self, quantities: Floats, means: list[Floats]) -> Reals:
        # Not by BLAS, whose idle threads spin while Beam has the cores.
        found = np.einsum("tr,to->or", self._terms(quantities, means), self._weights)
        return np.ascontiguousarray(found.T, np.float32)


class Pilot:
    """Boosted trees on top of a linear model, for other rows than those that they are fitted on."""

    def __init__(
        self,
        schema: Schema,
        statistics: Statistics,
        rows: pa.Table,
        seed: int,
        most_trees: int = MOST_TREES,
    ) -> None:
        self._schema, self._statistics = schema.with_ids(()), statistics
        outputs = schema.head.pilot_outputs
        rows = rows[: min(_ROWS, _CELLS // max(len(schema.features), 1), _OUTPUT_CELLS // outputs)]
        quantities, codes, truth = self._columns(rows)
        slopes = schema.head.pilot_slopes(truth, statistics)
        slope, curvature = slopes(np.zeros((len(truth), outputs), np.float32))
        judges = np.arange(1, len(truth) + 1) % _ROWS_PER_JUDGE == 0
        ids = max((column.id_count(statistics) for column in schema.in_form(CODES)), default=0)
        self._linear = _Linear(quantities[:, ~judges], codes[:, ~judges], -slope[~judges], ids)
        values, linear = self._values(quantities, codes)
        # The trees start from as much of it as helps the rows that it has not learnt.
        helps, costs = (-slope * linear)[judges].sum(), (curvature * linear**2)[judges].sum()
        self._share = np.float32(np.clip(helps / (costs + 1e-30), 0, 1))
        start = self._share * linear
        self._forest, _ = boosting.boost(
            values,
            len(values) - len(codes),
            lambda added: slopes(start + added),
            outputs,
            np.ones(len(truth), np.float32),
            judges[None],
            max(min(most_trees, _TREE_OUTPUTS // outputs), 1),
            seed,
        )
        mean_losses = self._losses(rows[:20_000]).mean(0)
        self._mean_losses = np.maximum(mean_losses, schema.head.least_pilot_loss)

    def _columns(self, rows: Rows) -> tuple[Floats, np.ndarray, Floats]:
        """The quantities and the codes, as [columns, rows]; and the labels."""
        records = stored.encode(self._schema, self._statistics, rows).records
        columns, start = list(stored.quantities_of(self._schema, records).values()), 0
        # Of an array, the pilot sees only the mean of each of its first channels.
        for array in self._schema.in_form(ARRAYS):
            values = records[ARRAYS][:, start : start + array.size]
            columns += list(values.reshape(rows.num_rows, -1, array.shape[-1])[..., :32].mean(1).T)
            start += array.size
        quantities = np.array(columns, np.float64).reshape(len(columns), rows.num_rows)
        return quantities.clip(-_LARGEST, _LARGEST), records[CODES].T, records["labels"]

    def _values(self, quantities: Floats, codes: np.ndarray) -> tuple[Floats, Reals]:
        """What the trees read, and the linear model's outputs."""
        means = self._linear.means(codes)
        linear = self._linear.outputs(quantities, means)
        known = np.fmax(quantities, -np.inf)  # That replaces NaN.
        return np.vstack([known, *means, linear.T[:_LEADING_OUTPUTS], codes]), linear

    def _losses(self, rows: Rows) -> Floats:
        quantities, codes, truth = self._columns(rows)
        values, linear = self._values(quantities, codes)
        outputs = self._share * linear + boosting.outputs_of(self._forest, values)
        with np.errstate(over="ignore"):  # A wild label is then infinitely hard.
            slope, _ = self._schema.head.pilot_slopes(truth, self._statistics)(outputs)
            return self._schema.head.pilot_losses(slope, truth, self._statistics)

    def relative_loss(self, rows: Rows) -> Floats:
        """Each row's loss as a multiple of the mean, averaged over outputs."""
        return (self._losses(rows) / self._mean_losses).mean(1)
