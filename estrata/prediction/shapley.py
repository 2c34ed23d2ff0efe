"""Shapley values for single rows of any `Predictor`. Imports no TensorFlow."""

import warnings
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from estrata.errors import DataError
from estrata.prediction.call_size import CALL_BYTES
from estrata.prediction.coalitions import choose_coalitions
from estrata.prediction.predictor import Predictor, RowError
from estrata.prediction.targets import Target
from estrata.progress import Progress
from estrata.types import Floats, Rows

MAX_INPUTS = 1000
MAX_REFERENCE_ROWS, MAX_REFERENCE_BYTES = 1 << 15, 128 << 20
BASE, CLASS = "base", "class"
_MIN_ORDERS, _MAX_ORDERS = 32, 4096
_ORDERS_TIMES_INPUTS_SQUARED = 1 << 18  # Keeps the work for a row about level, up to 64 inputs.
_BYTES_PER_EXPLANATION = 256 << 20
_CANDIDATES_PER_REFERENCE, _MAX_PROBES = 16, 8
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
        affordable = min(
            _ORDERS_TIMES_INPUTS_SQUARED // inputs**2,
            _BYTES_PER_EXPLANATION // (inputs * self._row_bytes),
        )
        orders = 1 << int(np.clip(affordable, _MIN_ORDERS, _MAX_ORDERS)).bit_length() - 1
        shuffled = random.permutation(reference.num_rows)[: _CANDIDATES_PER_REFERENCE * orders // 2]
        self._set_reference(pa.table(reference).take(shuffled), warn)
        if self._reference.num_rows > orders // 2:
            self._thin_reference(orders // 2)
        self._coalitions = choose_coalitions(inputs, self._reference.num_rows, orders, random)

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

    def _thin_reference(self, limit: int) -> None:
        """Halves the reference, keeping each input's mean effect. A random half would move it."""
        count, inputs = self._reference.num_rows, self._reference.num_columns
        # An input's effect is seen by swapping it alone into a few fixed rows, the probes.
        members = np.repeat(~np.eye(inputs, dtype=bool), count, 1)
        references, effects = np.tile(np.arange(count), inputs), []
        for probe in range(min(2 * _CANDIDATES_PER_REFERENCE * limit // count, _MAX_PROBES, count)):
            row, column = self._reference.take([probe]), int(self._reference_scores[probe].argmax())
            outputs = self._mixed_outputs(row, column, members, references)
            effects += [*outputs.reshape(inputs, count), self._reference_scores[:, column]]
        features, kept = np.nan_to_num(np.stack(effects, 1), posinf=0, neginf=0), np.arange(count)
        while len(kept) > limit:
            kept = kept[_balanced_half(features[kept])]
        self._reference = self._reference.take(kept)
        self._reference_scores = self._reference_scores[kept]

    def _explain_row(self, row: pa.Table, scores: Floats) -> Floats:
        """Returns the base, and then each input's value."""
        coalitions, column = self._coalitions, int(scores.argmax())
        members, references = coalitions.members, coalitions.references
        is_full, reference_outputs = members.all(0), self._reference_scores[:, column]
        outputs = np.where(is_full, scores[column], reference_outputs[references])
        is_mixed = members.any(0) & ~is_full
        outputs[is_mixed] = self._mixed_outputs(
            row, column, members[:, is_mixed], references[is_mixed]
        )
        return np.append(reference_outputs.mean(), coalitions.values(outputs))

    def __call__(self, rows: Rows, progress: Progress | None = None) -> pa.RecordBatch:
        """Returns a row for each row, with the columns of `column_names`."""
        table = pa.table(rows).select(self._schema.names).cast(self._schema)
        values = np.empty((table.num_rows, 1 + table.num_columns))
        likeliest, size = np.empty(table.num_rows, np.int64), self._call_rows()
        for start in range(0, table.num_rows, size):
            for index, scores in enumerate(self._scores(table[start : start + size]), start):
                values[index] = self._explain_row(table[index : index + 1], scores)
                likeliest[index] = scores.argmax()
                if progress:
                    progress.advance(1)
        columns = list(values.T)
        if self._target.index is None:
            columns.insert(0, pa.array(self._target.classes, pa.string()).take(likeliest))
        return pa.record_batch(columns, column_names(self._schema.names, self._target))
