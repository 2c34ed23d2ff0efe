"""Shapley values for single rows of any `Predictor`. Imports no TensorFlow."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from estrata.errors import DataError
from estrata.prediction.call_size import CALL_BYTES
from estrata.prediction.coalitions import Coalitions, choose_coalitions, tries_all
from estrata.prediction.predictor import Predictor, RowError
from estrata.prediction.targets import Target
from estrata.progress import Progress
from estrata.types import Floats, Rows

MAX_INPUTS = 1000
_MAX_REFERENCE_ROWS, _MAX_REFERENCE_BYTES = 1 << 15, 128 << 20
BASE, CLASS = "base", "class"
_MIN_ORDERS, _PILOT_ORDERS, _MAX_ORDERS = 32, 2048, 1 << 15
_FEW_INPUTS, _WANTED_ERROR = 8, 0.004  # Up to so many, aim at this share of the values' spread.
_ORDERS_TIMES_INPUTS_SQUARED = 1 << 17  # With more, keep the work for a row about level.
_BYTES_PER_EXPLANATION = 256 << 20
_CANDIDATES_PER_ORDER, _PROBES, _PILOT_ROWS = 8, 2, 8
_MAX_CALL_ROWS = 1 << 14


def require_few_inputs(count: int) -> None:
    if count > MAX_INPUTS:
        raise DataError(f"The model has {count:,} inputs; explain's limit is {MAX_INPUTS:,}.")


def column_names(inputs: list[str], target: Target) -> list[str]:
    """Returns an explanation's columns. An input called `base` becomes `base_input`."""
    names = [CLASS, BASE] if target.index is None else [BASE]
    own, taken = set(names), {*names, *inputs}
    for name in inputs:
        if name in own:
            while name in taken:
                name += "_input"
            taken.add(name)
        names.append(name)
    return names


def _most_orders(inputs: int, row_bytes: int) -> int:
    """Returns how many orders of the inputs one row can afford, as a power of two."""
    orders = _MAX_ORDERS if inputs <= _FEW_INPUTS else _ORDERS_TIMES_INPUTS_SQUARED // inputs**2
    orders = min(orders, _BYTES_PER_EXPLANATION // (inputs * row_bytes))
    return 1 << max(orders, _MIN_ORDERS).bit_length() - 1


def most_reference_rows(inputs: int, row_bytes: int) -> int:
    """Returns how large a random sample of the reference is worth choosing rows from."""
    useful = min(_CANDIDATES_PER_ORDER * _most_orders(inputs, row_bytes), _MAX_REFERENCE_ROWS)
    return max(min(useful, _MAX_REFERENCE_BYTES // row_bytes), 1)


def _balanced_half(features: Floats) -> np.ndarray:
    """Keeps one of each two rows: the one that leaves the kept and dropped rows' sums closer."""
    kept, gap = np.arange(0, len(features) - 1, 2), np.zeros(features.shape[1])
    for pair, difference in enumerate(features[kept] - features[kept + 1]):
        takes_second = gap @ difference > 0
        gap += -difference if takes_second else difference
        kept[pair] += takes_second
    return kept


class Explainer:
    """Splits a row's output among its inputs, by comparing the row with reference rows.

    The value of input i is its interventional Shapley value: the mean, over reference rows and
    orders of the inputs, of the change in the output when i switches from the reference row's value
    to the row's own. `base` is the reference rows' mean output, so `base + sum(values)` is the
    row's output. Every row is compared with the same reference rows, in the same orders.

    Args:
        predictor: Takes rows with the columns of `reference`.
        reference: Typical rows, with one column for each input and no other.
        target: The output to explain.
        seed: Chooses the reference rows and the orders, if there are too many to use them all.
        warn: Is told of reference rows whose output is not a number, which are left out.

    Example:
        def area(rows):
            return {"area": rows["width"].to_numpy() * rows["height"].to_numpy()}

        reference = pa.table({"width": [1.0, 2.0], "height": [1.0, 3.0]})
        Explainer(area, reference, Target("area"))(pa.table({"width": [4.0], "height": [5.0]}))
    """

    def __init__(
        self,
        predictor: Predictor,
        reference: Rows,
        target: Target,
        seed: int = 0,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        require_few_inputs(inputs := reference.num_columns)
        if not reference.num_rows or not inputs:
            raise DataError("The reference has no rows, or the model has no inputs.")
        self._predictor, self._target, self._schema = predictor, target, reference.schema
        random = np.random.default_rng(seed)
        self._row_bytes = reference.nbytes // reference.num_rows
        self._row_bytes += sum(
            np.asarray(each).nbytes for each in predictor(reference[:1]).values()
        )
        limit = most_reference_rows(inputs, self._row_bytes)
        shuffled = random.permutation(reference.num_rows)[:limit]
        self._set_reference(pa.table(reference).take(shuffled), warn)
        orders = _most_orders(inputs, self._row_bytes)
        if orders > _PILOT_ORDERS:
            is_exact = tries_all(inputs, self._reference.num_rows, _PILOT_ORDERS)
            orders = _PILOT_ORDERS if is_exact else min(orders, self._orders_needed(random))
        self._coalitions = self._draw(orders, random)

    def _call_rows(self, row_bytes: int = 0) -> int:
        return int(np.clip(CALL_BYTES // (self._row_bytes + row_bytes), 1, _MAX_CALL_ROWS))

    def _scores(self, rows: pa.Table) -> Floats:
        return self._target.scores(self._predictor(rows))

    def _set_reference(self, rows: pa.Table, warn: Callable[[str], None]) -> None:
        size = self._call_rows()
        starts = range(0, rows.num_rows, size)
        scores = np.concatenate([self._scores(rows[start : start + size]) for start in starts])
        is_finite = np.isfinite(scores).all(1)
        problem = f"The output {self._target.output!r} is not a number for"
        if not is_finite.any():
            raise DataError(f"{problem} any reference row.")
        if not is_finite.all():
            warn(f"{problem} {1 - is_finite.mean():.1%} of the reference rows. They are left out.")
        self._reference, self._reference_scores = rows.filter(is_finite), scores[is_finite]

    def _mixed_outputs(
        self, row: pa.Table, column: int, members: np.ndarray, references: np.ndarray
    ) -> Floats:
        """Predicts rows that have the `members` from `row`, and the rest from the `references`."""
        sources = pa.concat_tables([self._reference, row]).combine_chunks().columns
        size, outputs = self._call_rows(row.nbytes), np.empty(len(references))
        for start in range(0, len(references), size):
            part = slice(start, start + size)
            indices = np.where(members[:, part], self._reference.num_rows, references[part])
            mixed = [source.take(each) for source, each in zip(sources, indices, strict=True)]
            try:
                outputs[part] = self._scores(pa.table(mixed, self._schema))[:, column]
            except RowError as error:
                raise DataError(
                    "Explaining mixes the inputs of two rows, which this model does not take: "
                    + error.problem
                ) from None
        return outputs

    @functools.cached_property
    def _effects(self) -> Floats:
        """Each reference row's output, and those of a few fixed rows given one input from it."""
        count, inputs = self._reference.num_rows, self._reference.num_columns
        members = np.repeat(~np.eye(inputs, dtype=bool), count, 1)
        references, effects = np.tile(np.arange(count), inputs), []
        for probe in range(min(_PROBES, count)):
            row, column = self._reference.take([probe]), int(self._reference_scores[probe].argmax())
            outputs = self._mixed_outputs(row, column, members, references)
            effects += [*outputs.reshape(inputs, count), self._reference_scores[:, column]]
        return np.nan_to_num(np.stack(effects, 1), posinf=0, neginf=0)

    def _draw(self, orders: int, random: np.random.Generator) -> Coalitions:
        """Draws about `orders` orders. Halves the reference until each row of it can have two."""
        kept = random.permutation(self._reference.num_rows)
        while len(kept) > 0.75 * orders:  # Unlike a random half, it keeps each input's mean effect.
            kept = kept[_balanced_half(self._effects[kept])]
        coalitions = choose_coalitions(self._reference.num_columns, len(kept), orders, random)
        return coalitions._replace(references=kept[coalitions.references])

    def _orders_needed(self, random: np.random.Generator) -> int:
        """Measures the error of a few rows' values, which falls as the root of the orders."""
        rows = range(min(_PILOT_ROWS, self._reference.num_rows))
        first, second = (
            np.array(
                [
                    self._explain_row(
                        self._reference.take([row]), self._reference_scores[row], drawn
                    )
                    for row in rows
                ]
            )[:, 1:]
            for drawn in (self._draw(_PILOT_ORDERS, random), self._draw(_PILOT_ORDERS, random))
        )
        variance, wanted = np.mean((first - second) ** 2) / 2, _WANTED_ERROR**2 * first.var()
        if variance <= wanted:
            return _PILOT_ORDERS
        return int(np.fmin(_PILOT_ORDERS * variance / wanted, _MAX_ORDERS))

    def _explain_row(self, row: pa.Table, scores: Floats, coalitions: Coalitions) -> Floats:
        """Returns the base, and then each input's value."""
        members, references, column = (
            coalitions.members,
            coalitions.references,
            int(scores.argmax()),
        )
        is_full, is_empty = members.all(0), ~members.any(0)
        outputs = np.where(is_full, scores[column], self._reference_scores[references, column])
        is_mixed = ~is_empty & ~is_full
        outputs[is_mixed] = self._mixed_outputs(
            row, column, members[:, is_mixed], references[is_mixed]
        )
        return np.append(outputs[is_empty].mean(), coalitions.values(outputs))

    def __call__(
        self, rows: Rows, progress: Progress | None = None, threads: int = 1
    ) -> pa.RecordBatch:
        """Returns a row for each row, with the columns of `column_names`.

        With several `threads`, the predictor is called from that many at once.
        """
        table = pa.table(rows).select(self._schema.names).cast(self._schema)
        values = np.empty((table.num_rows, 1 + table.num_columns))
        likeliest, size = np.empty(table.num_rows, np.int64), self._call_rows()

        def explain(index: int, scores: Floats) -> None:
            values[index] = self._explain_row(table[index : index + 1], scores, self._coalitions)
            likeliest[index] = scores.argmax()
            if progress:
                progress.advance(1)

        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, table.num_rows, size):
                scores = self._scores(table[start : start + size])
                list(pool.map(explain, range(start, table.num_rows), scores))
        columns = list(values.T)
        if self._target.index is None:
            columns.insert(0, pa.array(self._target.classes, pa.string()).take(likeliest))
        return pa.record_batch(columns, column_names(self._schema.names, self._target))
