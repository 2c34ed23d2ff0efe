"""The second pass: hold out, learn statistics, shuffle into shards, and draw the sample.

Each labelled row has a position. The first positions are the held-out evaluation rows, the next
are the validation rows, and the rest, which are shuffled, are the shards in order.
Rows change hands through files, because local runners keep a GroupByKey in memory.
"""

import dataclasses
import functools
import itertools
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata import storage
from estrata.columns.statistics import Statistics
from estrata.data import runner
from estrata.data.arrow_files import packed, read_parquet, unpacked, write_parquet
from estrata.data.files.remote import for_each_file
from estrata.data.pipeline_progress import Tally, tallying
from estrata.data.reserved import STRATUM
from estrata.evaluation.profile import profile, with_large
from estrata.sampling.pilot import Pilot
from estrata.sampling.strata import LEFT_OUT, Design
from trainer.data.manifest import Prepared
from trainer.data.parts import Part, uncoded
from trainer.data.preparation.counting import Counting, candidates
from trainer.data.preparation.divide import Division
from trainer.data.preparation.warm_start import Inheritance
from trainer.data.sampler import fit_pilot, sample_transform
from trainer.data.schema import Schema
from trainer.data.stored import Stored, encode, fit_statistics, record_type, row_bytes

_FIT_ROWS = 250_000
_FIT_CELLS = 10_000_000
_SHARD_BYTES = 32 << 20
_SCATTERING = 3  # About how many times as long a row takes to scatter as to gather.
_POSITION = "__position__"
_POSITION_FIELD = [(_POSITION, "<i8")]


class Fitted(NamedTuple):
    statistics: Statistics
    pilot: Pilot | None


class _Piece(NamedTuple):
    """The rows of one spill file that belong to one shard."""

    spill: int
    first: int
    last: int


@dataclasses.dataclass(frozen=True)
class Arrangement:
    schema: Schema
    prepared: Prepared
    scratch: str
    design: Design
    seed: int
    train: Sequence[Part]
    given_eval: Sequence[Part]
    division: Division
    uses_pilot: bool
    learnt: Statistics | None = None  # Given these, only the evaluation rows are made.
    inheritance: Inheritance | None = None

    @property
    def held_out(self) -> int:
        return self.division.held_out

    @property
    def total(self) -> int:
        return self.train[-1].first_row + self.train[-1].rows

    @functools.cached_property
    def stored_schema(self) -> Schema:
        return self.schema.with_ids(self.fitted.statistics.large)

    @functools.cached_property
    def shard_rows(self) -> int:
        return max(1, _SHARD_BYTES // row_bytes(self.stored_schema))

    @property
    def _fit_rows(self) -> int:
        return min(_FIT_ROWS, max(_FIT_CELLS // self.schema.cells_per_row, 100))

    @property
    def _counts_by_part(self) -> bool:
        """Otherwise the rows to fit are all the rows, and the pipeline is spared some stages."""
        return not self.learnt and self.total - self.held_out > self._fit_rows

    @property
    def _counting(self) -> Counting:
        parts, rows = len(self.train) if self._counts_by_part else 1, self.total - self.held_out
        known = self.inheritance.earlier.statistics.large if self.inheritance else None
        return Counting(self.schema, self.scratch, self.prepared.vocabularies, parts, rows, known)

    @functools.cached_property
    def fitted(self) -> Fitted:
        return Fitted(*pickle.loads(storage.read_bytes(self._scratch("fitted.pickle"))))

    def _scratch(self, name: str) -> str:
        return os.path.join(self.scratch, name)

    def _spill(self, index: int) -> str:
        return self._scratch(f"spill/{index:06d}.bin")

    def _shard_starts(self) -> NDArray[np.int64]:
        """The position at which the validation rows, and then each shard, begin; and the end."""
        shards = np.arange(self.held_out + self.division.validation, self.total, self.shard_rows)
        return np.array([self.held_out, *shards, self.total])

    def _rows_to_fit(self, part: Part) -> list[bytes]:
        positions = self.division.positions(part)
        chosen = (positions >= self.held_out) & (positions < self.held_out + self._fit_rows)
        return [packed(part.numbered(chosen).append_column(_POSITION, pa.array(positions[chosen])))]

    def _pilot(self, statistics: Statistics, rows: pa.Table) -> Pilot | None:
        if not self.uses_pilot:
            return None
        return fit_pilot(self.schema, self.design, statistics, rows, self.seed)

    def _fit(self, pieces: Iterable[bytes]) -> Iterable[Any]:
        rows = pa.concat_tables(map(unpacked, pieces)).sort_by(_POSITION)
        statistics = self.learnt or fit_statistics(self.schema, rows)
        if self.inheritance:
            statistics = self.inheritance.statistics(self.schema, statistics)
        time = self.division.sides.split.time if self.division.sides else None
        with ThreadPoolExecutor(1) as beside:  # The other workers have nothing to do yet.
            pilot = beside.submit(self._pilot, statistics, rows)
            outlines = None if self.learnt else profile(self.schema, statistics, rows, time)
            if self.inheritance:
                names = tuple(self.inheritance.earlier.statistics.large)
            else:
                names = () if self.learnt else candidates(self.schema, rows, time)
        sampled = pickle.dumps((statistics, pilot.result(), outlines))
        storage.write_bytes(self._scratch("sampled.pickle"), sampled)
        if self._counts_by_part:
            return [(index, names) for index in range(len(self.train) if names else 1)]
        self._counting.count(0, rows, names)
        return self._finish_fitting(
            n for task in self._plan_adding([names]) for n in self._add(task)
        )

    def _count(self, task: tuple[int, tuple[str, ...]]) -> list[tuple[str, ...]]:
        index, names = task
        if names:
            is_trained = self.division.positions(self.train[index]) >= self.held_out
            self._counting.count(index, self.train[index].numbered(is_trained), names)
        return [names]

    def _plan_adding(self, counted: Iterable[tuple[str, ...]]) -> list[tuple[str, int] | None]:
        """None keeps the chain going if there is nothing to add up."""
        groups = range(self._counting.groups)
        return [None, *itertools.product(next(iter(counted)), groups)]

    def _add(self, task: tuple[str, int] | None) -> list[str | None]:
        if task:
            self._counting.add_up(*task)
        return [task[0] if task else None]

    def _finish_fitting(self, counted: Iterable[str | None]) -> range:
        sampled = storage.read_bytes(self._scratch("sampled.pickle"))
        statistics, pilot, outlines = pickle.loads(sampled)
        self._counting.finish(filter(None, counted), statistics)
        if outlines is not None:
            outlines = with_large(self.schema, statistics, outlines)
            storage.write_json(self.prepared.profile_path, outlines)
        storage.write_bytes(self._scratch("fitted.pickle"), pickle.dumps((statistics, pilot)))
        return range(len(self.train) + len(self.given_eval))

    def _scatter(self, tally: Tally, index: int) -> Iterator[tuple[int, list[int]]]:
        """Writes a part's rows, and yields where each shard's begin in its spill file."""
        part = [*self.train, *self.given_eval][index]
        rows = part.coded()
        if index >= len(self.train):
            self._write_eval(index - len(self.train), rows, self.fitted)
        else:
            positions = self.division.positions(part)
            if self.held_out:
                self._write_eval(index, rows.filter(positions < self.held_out), self.fitted)
            yield index, [] if self.learnt else self._write_spill(index, rows, positions)
        tally.add(f"part-{index}", part.rows, _SCATTERING * part.rows)

    def _write_spill(
        self, index: int, rows: pa.RecordBatch, positions: NDArray[np.int64]
    ) -> list[int]:
        starts = self._shard_starts()
        # Held-out rows are 0, validation rows 1, and the shards follow. Small keys sort quickly.
        places = np.maximum((positions - starts[1]) // self.shard_rows + 2, 1)
        places = (places * (positions >= self.held_out)).astype(np.min_scalar_type(len(starts)))
        order = np.argsort(places, kind="stable")
        offsets = np.searchsorted(places[order], np.arange(1, len(starts) + 1, dtype=places.dtype))
        spill = encode(self.stored_schema, self.fitted.statistics, rows, _POSITION_FIELD)
        spill.records[_POSITION] = positions
        if self.division.folds:
            spill.records["fold"][:, 0] = self.division.folds.of(self.train[index].placed(rows))
        spill.take(order[offsets[0] :]).write(self._spill(index))
        return list(map(int, offsets - offsets[0]))

    def _write_eval(self, index: int, rows: pa.RecordBatch, fitted: Fitted) -> None:
        rows = uncoded(self.division.with_units((self.given_eval or self.train)[index], rows))
        seed = self.seed + (3 << 32)  # Those of the draws come before it.
        loss = fitted.pilot.relative_loss if fitted.pilot else None
        strata = (
            self.design.assign(rows, fitted.statistics, loss, seed) if len(rows) else np.zeros(0)
        )
        rows = rows.append_column(STRATUM, pa.array(strata, pa.int32()))
        write_parquet(self.prepared.eval_file(index), rows)
        if self.design.parts:
            write_parquet(self._to_draw_from(index), rows.filter(strata != LEFT_OUT))

    def _to_draw_from(self, index: int) -> str:
        if self.design.parts:
            return self._scratch(f"part/{index:06d}.parquet")
        return self.prepared.eval_file(index)

    def _write_sample(self, name: str, sample: pa.RecordBatch) -> None:
        rows = sum(part.rows for part in self.given_eval) or self.held_out
        path = f"{self.prepared.folder}/{name}.parquet"
        write_parquet(path, self.design.for_all_rows(sample, rows))

    def _plan_gathering(
        self, offsets: Iterable[tuple[int, list[int]]]
    ) -> Iterator[tuple[int, list[_Piece] | None]]:
        """Yields each shard with its pieces, and each evaluation file with None."""
        spills = sorted(offsets)
        for place in range(0 if self.learnt else len(self._shard_starts()) - 1):
            pieces = [_Piece(spill, *bounds[place : place + 2]) for spill, bounds in spills]
            yield place, [piece for piece in pieces if piece.last > piece.first]
        yield from ((index, None) for index in range(len(self.given_eval or self.train)))

    def _gather(self, tally: Tally, task: tuple[int, list[_Piece] | None]) -> list[pa.RecordBatch]:
        place, pieces = task
        if pieces is None:
            return read_parquet(self._to_draw_from(place)).to_batches()
        dtype = record_type(self.stored_schema, _POSITION_FIELD)
        spans = {self._spill(spill): (first, last - first) for spill, first, last in pieces}
        read = for_each_file(lambda path: Stored.read(path, dtype, *spans[path]), list(spans))
        read, kept = read or [Stored(np.zeros(0, dtype))], record_type(self.stored_schema)
        first = self._shard_starts()[place]
        places = [piece.records[_POSITION] - first for piece in read]
        rows = Stored.placed([piece.narrowed(kept) for piece in read], places)
        rows.write(self.prepared.shard(place - 1))
        tally.add(f"shard-{place}", 0, len(rows.records))
        return []

    def run(self, draws: int, beam_arguments: Sequence[str]) -> None:
        work = _SCATTERING * (self.total + sum(part.rows for part in self.given_eval))
        work += 0 if self.learnt else self.total - self.held_out
        with tallying("Shuffling", work, self.scratch) as tally:
            self._run(tally, draws, beam_arguments)

    def _run(self, tally: Tally, draws: int, beam_arguments: Sequence[str]) -> None:
        """One chain with no side inputs or tagged outputs, which not every runner has."""
        steps: dict[str, Any] = {"RowsToFit": self._rows_to_fit, "Fit": self._fit}
        if self._counts_by_part:
            steps |= {"Count": self._count, "Counted": self._plan_adding}
            steps |= {"AddUp": self._add, "Vocabularies": self._finish_fitting}
        items = self.train
        if not beam_arguments:
            items, steps = runner.in_rounds_here(items, self.scratch, **steps), {}
        places = [self.prepared.folder]
        with runner.running(beam_arguments, self.scratch, len(self.train), places) as pipeline:
            steps |= {"Scatter": functools.partial(self._scatter, tally)}
            steps |= {
                "Plan": self._plan_gathering,
                "Gather": functools.partial(self._gather, tally),
            }
            design = self.design
            stored = runner.by_file(
                self.scratch,
                **steps,
                spread=design.spread if self.uses_pilot else design.relative_weight,
                floor=design.floor,
                write=self._write_sample,
            )
            parts = runner.spread_out(pipeline, "Parts", items)
            rows = runner.in_rounds(parts, **{name: stored[name] for name in steps})
            writes = []
            for draw, name in enumerate(["sample", "sample-final"][:draws], 1):
                seed = self.seed + (draw << 32)
                sampler = sample_transform(design, stored["spread"], stored["floor"], seed)
                write = functools.partial(stored["write"], name)
                writes.append(rows | name >> sampler | f"Write {name}" >> beam.Map(write))
            _ = writes | beam.Flatten()  # The Dask runner computes only a pipeline's last step.
