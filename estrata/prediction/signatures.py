"""Rows through one signature of any SavedModel, and its outputs as columns."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa
import tensorflow as tf

from estrata.data.files.formats import Format, Split
from estrata.errors import DataError, JobError, suggest
from estrata.prediction.inputs import Inputs
from estrata.prediction.read_progress import advancing
from estrata.prediction.row_calls import RowCalls
from estrata.prediction.saved_model import DEFAULT_SIGNATURE, SavedModel, cause_of
from estrata.prediction.values import Values
from estrata.progress import Progress

_MOST_ROWS_A_CALL = 256  # Few enough for a model of images.


class SignatureCall:
    def __init__(self, model: SavedModel, name: str | None) -> None:
        names = sorted(model.signatures)
        self._name = name or (names[0] if len(names) == 1 else DEFAULT_SIGNATURE)
        if not names:
            raise JobError(f"{model.path} has no signature. Export it with one.")
        if self._name not in names:
            raise JobError(
                f"{model.path} has no signature {self._name!r}; choose one with --signature. "
                + suggest(self._name, names, "signatures")
            )
        self._signature = model.signatures[self._name]
        self.outputs = sorted(self._signature.outputs)
        for alias, info in [*self._signature.inputs.items(), *self._signature.outputs.items()]:
            is_array = info.name and tf.as_dtype(info.dtype).is_numpy_compatible
            if not is_array or tf.as_dtype(info.dtype).is_complex:
                raise JobError(
                    f"{alias!r} of {self._name} is not a dense tensor of numbers or text."
                )
        if not self._signature.inputs:
            raise JobError(f"{self._name} has no input, so it cannot be given rows.")
        self.inputs = Inputs(model, self._name)
        run = functools.partial(model.run, self._name)
        self._calls = RowCalls(self._signature, run, _MOST_ROWS_A_CALL)

    def _run(self, feeds: dict[str, Values], start: int, end: int) -> pa.Table:
        return self._calls.columns(
            {
                alias: values.of_rows(start, end).reshape(end - start, *values.shapes[start])
                for alias, values in feeds.items()
            }
        )

    def _runs(self, feeds: dict[str, Values]) -> Iterator[tuple[int, int]]:
        """Runs of rows with the same shapes, since padding could change what a model answers."""
        start = 0
        for _, run in itertools.groupby(zip(*(v.shapes for v in feeds.values()), strict=True)):
            end = start + len(list(run))
            for first in range(start, end, _MOST_ROWS_A_CALL):
                yield first, min(first + _MOST_ROWS_A_CALL, end)
            start = end

    def _refusal(self, feeds: dict[str, Values], start: int, end: int) -> tuple[int, str]:
        """The first row that the model refuses by itself, and why."""
        for row in range(start, end):
            try:
                self._run(feeds, row, row + 1)
            except tf.errors.OpError as error:
                return row, cause_of(error)
        return start, ""

    def on_split(self, file: Format, split: Split = Split()) -> Iterator[pa.RecordBatch]:
        for batch in file.read(split):
            if not batch.cells.num_rows:
                continue
            feeds, answers = self.inputs.feeds(file, batch), []
            for start, end in self._runs(feeds):
                try:
                    answers.append(self._run(feeds, start, end))
                except tf.errors.OpError as error:
                    row, why = self._refusal(feeds, start, end)
                    cause = why or cause_of(error)
                    raise DataError(
                        f"{file.path}, {batch.place(row)}: the model refuses this row: {cause}"
                    ) from None
            yield from pa.concat_tables(answers).combine_chunks().to_batches()

    def on_files(self, files: Sequence[Format], progress: Progress) -> Iterator[pa.RecordBatch]:
        is_empty = True
        for file in files:
            for answers in advancing(progress, self.on_split(file), file):
                is_empty = False
                yield answers
        if is_empty:
            raise DataError(f"{files[0].path} has no rows.")
