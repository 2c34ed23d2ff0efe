"""Between the two passes: choose the split from a sample, then give every row its side."""

import dataclasses
import functools
import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata import storage
from estrata.data import runner
from estrata.data.arrow_files import packed, unpacked
from estrata.data.pipeline_progress import Tally, tallying
from estrata.data.reserved import UNIT
from estrata.errors import DataError
from estrata.sampling.randomness import shuffled_positions
from trainer.data.manifest import Manifest, Split
from trainer.data.parts import Part
from trainer.data.pipelines import Ingested
from trainer.data.preparation.warm_start import Inheritance
from trainer.data.schema import Schema
from trainer.data.splitting.choice import choose
from trainer.data.splitting.folds import Folds
from trainer.data.splitting.row_hashes import Hashes
from trainer.data.splitting.sides import EVALUATION, GRADIENT, VALIDATION, Placed, Sides, lots
from trainer.settings import Job

T = TypeVar("T")
_SAMPLE_ROWS = 200_000
_SAMPLE_CELLS = 10_000_000
_MOST_VALIDATION_ROWS = 5_000
_MOST_VALIDATION_CELLS = 2_000_000
_ENOUGH_LATEST_ROWS = 250


@dataclasses.dataclass(frozen=True)
class Division:
    """Gives each row a position: first the held-out rows, then validation rows, then the rest.

    Attributes:
        sides: None for a folder from before there was a choice, which one shuffle divided.
        firsts: By a part's first row, how many rows of each side come before it.
    """

    seed: int
    counts: tuple[int, ...]
    sides: Sides | None = None
    firsts: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    folds: Folds | None = None

    @property
    def held_out(self) -> int:
        return self.counts[EVALUATION]

    @property
    def validation(self) -> int:
        return self.counts[VALIDATION]

    def positions(self, part: Part) -> NDArray[np.int64]:
        if not self.sides:
            rows = np.arange(part.first_row, part.first_row + part.rows)
            return shuffled_positions(rows, sum(self.counts), self.seed)
        sides = np.frombuffer(storage.read_bytes(_sides_path(part)), np.int8)
        positions = np.zeros(part.rows, np.int64)  # Held-out rows keep their files' order.
        for side in (VALIDATION, GRADIENT):
            rows = np.flatnonzero(sides == side)
            numbers = self.firsts[part.first_row][side] + np.arange(len(rows))
            shuffled = shuffled_positions(numbers, self.counts[side], self.seed)
            positions[rows] = sum(self.counts[:side]) + shuffled
        return positions

    def with_units(self, part: Part, rows: pa.RecordBatch) -> pa.RecordBatch:
        """`rows` are some of the part's, with their numbers."""
        if not self.sides:
            return rows
        return rows.append_column(UNIT, pa.array(self.sides.units(part.placed(rows)), pa.uint64()))


class _Counted(NamedTuple):
    rows: list[int]
    trained_classes: set[str]


def _sides_path(part: Part) -> str:
    return f"{part.path}.sides"


def _sample_of(share: float, part: Part) -> tuple[bytes, Hashes]:
    numbers = np.arange(part.first_row, part.first_row + part.rows, dtype=np.uint64)
    rows, places = part.placed(part.numbered(lots(numbers, 0) < share))
    return packed(rows), places


def _count(sides: Sides, tally: Tally, part: Part) -> _Counted:
    rows = part.coded()
    found = sides.of(part.placed(rows))
    storage.write_bytes(_sides_path(part), found.tobytes())
    classes: set[str] = set()
    for name in sides.schema.class_labels:
        classes.update(pc.unique(rows.column(name).filter(found == GRADIENT)).to_pylist())
    tally.add(part.first_row, part.rows, part.rows)
    return _Counted([int(np.count_nonzero(found == side)) for side in range(3)], classes)


def _validation_rows(sides: Sides, training_rows: int) -> int:
    cells = sides.schema.cells_per_row
    most = min(_MOST_VALIDATION_ROWS, max(_MOST_VALIDATION_CELLS // cells, 20))
    if sides.split.time:  # They are the latest, and so the most like tomorrow's.
        most = min(most, max(training_rows // 20, _ENOUGH_LATEST_ROWS))
    return min(most, training_rows // 10) if training_rows >= 50 else 0


@dataclasses.dataclass(frozen=True)
class Divider:
    job: Job
    schema: Schema
    scratch: str
    beam_arguments: Sequence[str]
    inheritance: Inheritance | None = None

    def _for_each(self, work: Callable[[Part], T], parts: Sequence[Part]) -> list[T]:
        """The results come in the order of the parts, and must be small."""
        if len(parts) == 1 or not self.beam_arguments:
            return runner.in_rounds_here(parts, self.scratch, Work=lambda part: [work(part)])
        path = os.path.join(self.scratch, "results.pickle")
        stored = runner.by_file(self.scratch, work=work)["work"]

        def keep(results: Iterable[tuple[int, T]]) -> list[Any]:
            storage.write_bytes(path, pickle.dumps(dict(results)))
            return []

        with runner.running(self.beam_arguments, self.scratch, len(parts)) as pipeline:
            runner.in_rounds(
                runner.spread_out(pipeline, "Parts", parts),
                Work=lambda part: [(part.first_row, stored(part))],
                Keep=keep,
            )
        results = pickle.loads(storage.read_bytes(path))
        return [results[part.first_row] for part in parts]

    def _sample(self, found: Ingested) -> Placed:
        wanted = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // self.schema.cells_per_row, 200))
        pieces = self._for_each(functools.partial(_sample_of, wanted / found.rows), found.parts)
        rows, places = zip(*pieces, strict=True)
        return Placed(
            pa.concat_tables(map(unpacked, rows)).combine_chunks(), np.concatenate(places)
        )

    def _sides(
        self, sample: Placed, train: Ingested, given: Ingested, split: Split | None
    ) -> Sides:
        split = split or choose(
            self.job, self.schema, sample, train.rows, lambda: self._sample(given).rows
        )
        if self.inheritance:
            split = self.inheritance.split(self.job, split)
        sides = Sides(self.schema, split)
        is_held = sides.is_held_out(sides.ranks(sample))
        scale = train.rows / len(is_held)
        wanted = _validation_rows(sides, round(scale * int((~is_held).sum())))
        if wanted and not self.job.model.model_fn:
            sides = sides.with_validation(sample.filter(~is_held), max(round(wanted / scale), 1))
        if not sides.split.time:
            return sides
        return sides.with_periods(
            (self._sample(given) if given.rows else sample.filter(is_held)).rows
        )

    def _checked(self, split: Split, counts: Sequence[int], trained_classes: set[str]) -> Split:
        held_out, training = counts[EVALUATION], counts[VALIDATION] + counts[GRADIENT]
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

    def divide(self, train: Ingested, given: Ingested, earlier: Manifest | None) -> Division:
        """After `earlier`, its split holds, whatever would be chosen now."""
        if earlier and not earlier.split:
            held_out, validation = train.rows - earlier.rows.train, earlier.rows.validation
            return Division(self.job.seed, (held_out, validation, earlier.gradient_rows))
        sample = self._sample(train)
        sides = self._sides(sample, train, given, earlier.split if earlier else None)
        with tallying("Splitting", train.rows, self.scratch) as tally:
            counted = self._for_each(functools.partial(_count, sides, tally), train.parts)
        *starts, counts = np.cumsum([[0, 0, 0], *(each.rows for each in counted)], 0).tolist()
        if not earlier:
            classes = set().union(*(each.trained_classes for each in counted))
            sides = dataclasses.replace(sides, split=self._checked(sides.split, counts, classes))
        firsts = {part.first_row: start for part, start in zip(train.parts, starts, strict=True)}
        folds = None
        if counts[VALIDATION] and not earlier:
            training = sample.filter(~sides.is_held_out(sides.ranks(sample)))
            folds = Folds.fit(sides, training, train.rows - counts[EVALUATION])
        return Division(self.job.seed, tuple(counts), sides, firsts, folds)
