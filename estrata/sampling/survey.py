"""The first pass of `estrata sample`: parses the files, and fits the strata on a survey of them.

The survey is a random part of the rows. The columns that the strata need, and each record's
location, are kept in Arrow files, so that the files are parsed only once.
"""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa

from estrata.data import pipelines, runner
from estrata.data.arrow_files import read_arrow, write_arrow
from estrata.data.files import formats
from estrata.data.files.discovery import open_copyable
from estrata.data.files.formats import CopyableFormat, Split
from estrata.data.files.small_files import file_groups
from estrata.data.options import ReadOptions
from estrata.data.reserved import ROW_ID
from estrata.errors import DataError
from estrata.sampling.randomness import priorities
from estrata.sampling.scalars import Scalar, choose_scalars, source_names
from estrata.sampling.survey_strata import ColumnStrata, SurveyStrata

LENGTH = "__length__"  # The column of each record's length.
OFFSET_BITS = 42  # A row's id is its file's number, followed by its offset in the file.
ORDER = "__order__"
_SURVEY_ROWS = 200_000
_SURVEY_CELLS = 4_000_000
_FileSplit = tuple[int, CopyableFormat, Split]  # With its file's number.
FittedStrata = ColumnStrata | SurveyStrata


@dataclasses.dataclass(frozen=True)
class SampleOptions:
    size: int = 10_000
    by: Sequence[str] = ()
    label: str | None = None
    seed: int = 0
    read_options: ReadOptions = ReadOptions()

    @property
    def draw_seed(self) -> int:
        """The draw's seed. The survey and the pilots use the next two, to be independent of it."""
        return 3 * self.seed


@dataclasses.dataclass(frozen=True)
class Survey:
    """The pipeline of the first pass."""

    paths: Sequence[str]
    request: SampleOptions
    first: CopyableFormat  # The first file that has a record. The others must have its format.
    named: Sequence[Scalar]  # The label, if there is one, and then the `by` columns.
    features: Sequence[Scalar]
    scratch: str

    @classmethod
    def plan(cls, paths: Sequence[str], request: SampleOptions, scratch: str) -> "Survey":
        for path in paths:
            file = open_copyable(path, request.read_options)
            if file and any(len(located.starts) for located in file.locate(Split(), [])):
                named, features = choose_scalars(file, request.label, request.by)
                return cls(paths, request, file, named, features, scratch)
        raise DataError(f"{paths[0]} has no rows.")

    def run(self, beam_arguments: Sequence[str]) -> tuple[list[str], FittedStrata]:
        """Returns the Arrow files that hold every row, and the strata."""

        def build(pipeline: beam.Pipeline) -> None:
            _ = (
                pipeline
                | "Split" >> runner.for_each(file_groups(self.paths), self._split)
                | "Parse" >> runner.per_key(self._parse)
                | "Count" >> runner.per_key(self._count)
                | "Select" >> runner.per_key(self._select)
                | "Fit" >> runner.per_key(self._fit)
            )

        pieces = pipelines.count_pieces(self.paths)
        runner.run(build, beam_arguments, self.scratch, pieces, self.paths)
        return runner.load(os.path.join(self.scratch, "fitted.pickle"))

    def open_file(self, number: int) -> CopyableFormat | None:
        return open_copyable(self.paths[number], self.request.read_options, self.first)

    def _split(self, numbers: range) -> runner.Pairs:
        """Divides files into tasks. Small files share one task, since each task has an overhead."""
        pieces: list[_FileSplit] = []
        for number in numbers:
            with runner.saving_errors(self.scratch, f"{number:06d}"):
                if file := self.open_file(number):
                    pieces += [(number, file, split) for split in file.splits(formats.CHUNK_BYTES)]
        tasks = [pieces] if len(numbers) > 1 else [[piece] for piece in pieces]
        return [((numbers.start, index), task) for index, task in enumerate(tasks)]

    def _read(self, piece: _FileSplit) -> Iterator[pa.RecordBatch]:
        number, file, split = piece
        scalars = [*self.named, *self.features]
        with runner.saving_errors(self.scratch, f"{number:06d}-{split.start:015d}"):
            for arrays, starts, lengths in file.locate(split, source_names(scalars)):
                if len(starts):
                    columns = {s.column.name: s.values(arrays, len(starts)) for s in scalars}
                    ids = (number << OFFSET_BITS) + starts
                    yield pa.record_batch(columns | {ROW_ID: ids, LENGTH: lengths})

    def _parse(self, _: Any, tasks: Iterable[list[_FileSplit]]) -> Iterator[tuple[int, Any]]:
        (pieces,) = tasks
        batches: Iterable[pa.RecordBatch] = itertools.chain.from_iterable(map(self._read, pieces))
        if pieces[1:] and (batches := list(batches)):
            batches = [pa.concat_batches(batches)]
        for rows in batches:
            path = os.path.join(self.scratch, f"{rows[ROW_ID][0].as_py():020d}.arrow")
            write_arrow(path, rows)
            yield runner.ALL, (path, rows.num_rows)

    def _count(self, _: Any, parts: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
        rows = dict(parts)
        total = sum(rows.values())
        return [(path, total) for path in rows]

    def _select(self, path: str, totals: Iterable[int]) -> runner.Pairs:
        rows, (total,) = read_arrow(path), totals
        share = min(_SURVEY_ROWS, _SURVEY_CELLS // rows.num_columns) / total
        order = priorities(rows.column(ROW_ID).to_numpy(), self.request.draw_seed + 1)
        rows = rows.append_column(ORDER, pa.array(order)).filter(order / 2**64 <= share)
        return [(runner.ALL, (path, total, rows))]

    def _fit(self, _: Any, surveyed: Iterable[tuple[str, int, pa.RecordBatch]]) -> None:
        paths, totals, batches = zip(*surveyed, strict=True)
        survey, size = pa.Table.from_batches(batches).sort_by(ORDER), self.request.size
        named = [scalar.column for scalar in self.named]
        with runner.saving_errors(self.scratch, "survey"):
            for column in named:
                if survey[column.name].null_count == survey.num_rows:
                    raise DataError(f"{self.first.path}: the column {column.name!r} is empty.")
        strata: FittedStrata
        if totals[0] <= size:
            strata = ColumnStrata([], survey, size)
        elif self.request.label:
            by = ColumnStrata(named[1:], survey, size) if named[1:] else None
            features = [scalar.column for scalar in self.features]
            seed = self.request.draw_seed + 2
            strata = SurveyStrata(named[0], features, by, survey, totals[0], size, seed)
        else:
            strata = ColumnStrata(named, survey, size)
        runner.save(os.path.join(self.scratch, "fitted.pickle"), (sorted(paths), strata))
