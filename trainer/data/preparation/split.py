"""The pipeline that splits a job's rows into evaluation, validation and training rows.

It samples every part, chooses the split from those samples, and then applies it to every part.
"""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata import storage
from estrata.data import runner
from estrata.data.arrow_files import read_arrow, write_arrow
from estrata.data.files.remote import for_each_file
from estrata.data.pipeline_progress import ProgressReporter, show_progress
from estrata.errors import DataError
from estrata.sampling.randomness import shuffled_positions
from trainer.data.manifest import Manifest, SplitRule
from trainer.data.parts import Part
from trainer.data.pipelines import PartSet
from trainer.data.preparation.warm_start import WarmStart
from trainer.data.schema import Schema
from trainer.data.splitting.choice import SplitChooser
from trainer.data.splitting.folds import Folds, suits_folds
from trainer.data.splitting.splitter import (
    EVALUATION,
    TRAINING,
    VALIDATION,
    LocatedRows,
    Splitter,
    uniform_hashes,
)
from trainer.settings import Job

_SAMPLE_ROWS = 200_000
_SAMPLE_CELLS = 10_000_000
_MAX_VALIDATION_ROWS = 5_000
_MAX_VALIDATION_CELLS = 2_000_000
_ENOUGH_LATEST_ROWS = 250


@dataclasses.dataclass(frozen=True)
class RowAssignment:
    """Gives each row a position: held-out rows come first, then validation rows, then the rest."""

    seed: int
    held_out: int
    validation: int
    total: int
    splitter: Splitter | None = None  # None for a folder of 0.1.0, which one shuffle split.
    # For each part, by its first row, each subset's rows in the earlier parts.
    rows_before: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    folds: Folds | None = None

    def positions(self, part: Part) -> NDArray[np.int64]:
        if not self.splitter:
            return shuffled_positions(part.row_ids, self.total, self.seed)
        subsets = np.frombuffer(storage.read_bytes(part.side_file("subsets")), np.int8)
        positions = np.zeros(part.rows, np.int64)  # Held-out rows are not shuffled.
        bounds = (0, self.held_out, self.held_out + self.validation, self.total)
        for subset in (VALIDATION, TRAINING):
            rows = np.flatnonzero(subsets == subset)
            numbers = self.rows_before[part.first_row][subset] + np.arange(len(rows))
            count = bounds[subset + 1] - bounds[subset]
            positions[rows] = bounds[subset] + shuffled_positions(numbers, count, self.seed)
        return positions


def _read_sample(parts: Sequence[Part]) -> LocatedRows:
    batches = for_each_file(read_arrow, [part.side_file("sample") for part in parts])
    locations = [part.locate(rows).locations for part, rows in zip(parts, batches, strict=True)]
    return LocatedRows(pa.Table.from_batches(batches).combine_chunks(), np.concatenate(locations))


def _validation_rows(splitter: Splitter, training_rows: int) -> int:
    cells = splitter.schema.cells_per_row
    max_rows = min(_MAX_VALIDATION_ROWS, max(_MAX_VALIDATION_CELLS // cells, 20))
    if splitter.split.time:  # These are the latest rows, which are the most valuable to train on.
        max_rows = min(max_rows, max(training_rows // 20, _ENOUGH_LATEST_ROWS))
    return min(max_rows, training_rows // 10) if training_rows >= 50 else 0


@dataclasses.dataclass(frozen=True)
class SplitPipeline:
    job: Job
    schema: Schema
    scratch: str
    train: PartSet
    evaluation: PartSet  # The rows of `data.eval`, if the job has any.
    earlier: Manifest | None  # A trained model's. Its split is applied again, and none is chosen.
    warm_start: WarmStart | None

    def run(self, beam_arguments: Sequence[str]) -> RowAssignment:
        train, earlier = self.train, self.earlier
        if earlier and not earlier.split:
            held_out = train.rows - earlier.rows.train
            return RowAssignment(self.job.seed, held_out, earlier.rows.validation, train.rows)
        with show_progress("Splitting", train.rows, self.scratch) as reporter:
            build = functools.partial(
                runner.chain,
                scratch=self.scratch,
                items=range(len(train.parts) + len(self.evaluation.parts)),
                Sample=self._sample,
                Choose=self._choose,
                Apply=functools.partial(self._apply, reporter),
            )
            runner.run(build, beam_arguments, self.scratch, len(train.parts))
        return self._assignment()

    @functools.cached_property
    def _splitter(self) -> Splitter:
        return runner.load(os.path.join(self.scratch, "splitter.pickle"))

    def _sample(self, index: int) -> runner.Pairs:
        """Writes a uniform sample of one part."""
        part = [*self.train.parts, *self.evaluation.parts][index]
        total = self.train.rows if index < len(self.train.parts) else self.evaluation.rows
        wanted = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // self.schema.cells_per_row, 200))
        is_drawn = uniform_hashes(part.row_ids.view(np.uint64), 0) < wanted / total
        write_arrow(part.side_file("sample"), part.read(is_drawn))
        return [(runner.ALL, None)]

    def _choose(self, *_: Any) -> runner.Pairs:
        with runner.saving_errors(self.scratch, "split"):
            runner.save(os.path.join(self.scratch, "splitter.pickle"), self._fit_splitter())
        return runner.keys(range(len(self.train.parts)))

    def _fit_splitter(self) -> Splitter:
        sample = _read_sample(self.train.parts)
        given = _read_sample(self.evaluation.parts).rows if self.evaluation.rows else None
        chooser = SplitChooser(self.job, self.schema, sample, self.train.rows, given)
        split = (self.earlier and self.earlier.split) or chooser.choose()
        if self.warm_start:
            split = self.warm_start.adapt_split(self.job, split)
        splitter = Splitter(self.schema, split)
        is_held_out = splitter.is_held_out(splitter.ranks(sample))
        scale = self.train.rows / len(is_held_out)
        wanted = _validation_rows(splitter, round(scale * int((~is_held_out).sum())))
        if wanted and not self.job.model.model_fn:
            training = sample.filter(~is_held_out)
            splitter = splitter.with_validation(training, max(round(wanted / scale), 1))
        return splitter.with_periods(sample.filter(is_held_out).rows if given is None else given)

    def _apply(self, reporter: ProgressReporter, index: int, _: Any) -> None:
        """Writes the subset of each row of one part, and what the subsets hold."""
        part = self.train.parts[index]
        rows = part.read_encoded()
        subsets = self._splitter.subsets(part.locate(rows))
        storage.write_bytes(part.side_file("subsets"), subsets.tobytes())
        classes: list[str] = []
        for name in self.schema.class_labels:
            classes += pc.unique(rows.column(name).filter(subsets == TRAINING)).to_pylist()
        runner.save(part.side_file("counts"), (np.bincount(subsets, minlength=3), classes))
        reporter.add(part.first_row, part.rows, part.rows)

    def _assignment(self) -> RowAssignment:
        parts, splitter, folds = self.train.parts, self._splitter, None
        saved = for_each_file(runner.load, [part.side_file("counts") for part in parts])
        part_counts, part_classes = zip(*saved, strict=True)
        *starts, counts = np.cumsum([[0, 0, 0], *part_counts], 0).tolist()
        rows_before = {part.first_row: start for part, start in zip(parts, starts, strict=True)}
        if not self.earlier:
            split = self._checked(splitter.split, counts, set().union(*part_classes))
            splitter = dataclasses.replace(splitter, split=split)
            if counts[VALIDATION] and suits_folds(self.schema, sum(counts) - counts[EVALUATION]):
                sample = _read_sample(parts)
                is_held_out = splitter.is_held_out(splitter.ranks(sample))
                folds = Folds.fit(splitter, sample.filter(~is_held_out))
        sizes = (counts[EVALUATION], counts[VALIDATION], sum(counts))
        return RowAssignment(self.job.seed, *sizes, splitter, rows_before, folds)

    def _checked(
        self, split: SplitRule, counts: Sequence[int], trained_classes: set[str]
    ) -> SplitRule:
        """Refuses a split that leaves too few rows, and notes classes with no training row."""
        held_out, training = counts[EVALUATION], counts[VALIDATION] + counts[TRAINING]
        if split.cut is not None and (not held_out or training < 2):
            raise DataError(
                f"data.split leaves {training:,} rows to train on and {held_out:,} to evaluate "
                f"on. {split.description}"
            )
        if not (absent := [name for name in self.schema.classes if name not in trained_classes]):
            return split
        note = f"No row to learn from has the class {', '.join(map(repr, absent[:5]))}"
        note += f", or {len(absent) - 5:,} more." if absent[5:] else "."
        if self.job.data.split and split.column and len(trained_classes) < 2:
            raise DataError(f"data.split leaves only one class to train on. {note}")
        return split.model_copy(update={"notes": (*split.notes, note)})
