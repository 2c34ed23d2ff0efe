"""The pipeline steps that fit statistics, vocabularies and the pilot model on the training rows."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa

from estrata import storage
from estrata.columns.statistics import Statistics
from estrata.data import runner
from estrata.data.arrow_files import from_bytes, to_bytes
from estrata.evaluation.profile import build_profile, with_large
from estrata.sampling.pilot import Pilot
from trainer.data import advice
from trainer.data.manifest import Prepared
from trainer.data.parts import Part
from trainer.data.preparation.assignment import RowAssignment
from trainer.data.preparation.counting import IdCounter, id_candidates
from trainer.data.preparation.warm_start import WarmStart
from trainer.data.schema import Schema
from trainer.data.stored import fit_statistics

_FIT_ROWS = 250_000
_FIT_CELLS = 10_000_000
_POSITION = "__position__"


class Fitted(NamedTuple):
    statistics: Statistics
    pilot: Pilot | None


@dataclasses.dataclass(frozen=True)
class Fitter:
    """Fits on the first training positions, a uniform sample. Ids are counted over every row.

    Attributes:
        earlier_statistics: Those of a trained model. They are kept, and only the pilot is fitted.
    """

    schema: Schema
    prepared: Prepared
    scratch: str
    parts: list[Part]
    assignment: RowAssignment
    fit_pilot: Callable[[Statistics, pa.Table], Pilot | None]
    earlier_statistics: Statistics | None = None
    warm_start: WarmStart | None = None

    def add_steps(self, pipeline: beam.Pipeline, next_keys: range) -> beam.PCollection:
        """Returns a collection of `next_keys`, which arrive once `fitted` can be read."""
        steps = runner.by_file(
            self.scratch,
            select=self._select_rows,
            fit=functools.partial(self._fit, next_keys),
            count=self._count_ids,
            add_up=self._add_up_ids,
            finish=functools.partial(self._finish, next_keys),
        )
        fitted = (
            pipeline
            | "SelectRows" >> runner.for_each(self.parts, steps["select"])
            | "Fit" >> runner.per_key(steps["fit"])
        )
        if not self._needs_counting_pass:
            return fitted
        return (
            fitted
            | "CountIds" >> runner.per_key(steps["count"])
            | "AddUpIds" >> runner.per_key(steps["add_up"])
            | "WriteVocabularies" >> runner.per_key(steps["finish"])
        )

    @functools.cached_property
    def fitted(self) -> Fitted:
        return runner.load(os.path.join(self.scratch, "fitted.pickle"))

    @property
    def _training_rows(self) -> int:
        return self.assignment.total - self.assignment.held_out

    @property
    def _fit_rows(self) -> int:
        return min(_FIT_ROWS, max(_FIT_CELLS // self.schema.cells_per_row, 100))

    @property
    def _needs_counting_pass(self) -> bool:
        """False if `_fit` sees every training row, and so can count the ids itself."""
        return not self.earlier_statistics and self._training_rows > self._fit_rows

    @property
    def _counter(self) -> IdCounter:
        parts = len(self.parts) if self._needs_counting_pass else 1
        known = self.warm_start.earlier.statistics.large if self.warm_start else None
        folder = self.prepared.vocabularies
        return IdCounter(self.schema, self.scratch, folder, parts, self._training_rows, known)

    def _select_rows(self, part: Part) -> runner.Pairs:
        positions, first = self.assignment.positions(part), self.assignment.held_out
        mask = (positions >= first) & (positions < first + self._fit_rows)
        rows = part.read(mask).append_column(_POSITION, pa.array(positions[mask]))
        return [(runner.ALL, to_bytes(rows))]

    def _fit(self, next_keys: range, _: Any, batches: Iterable[bytes]) -> runner.Pairs:
        rows = pa.concat_tables(map(from_bytes, batches)).sort_by(_POSITION)
        with runner.reporting(self.scratch, "fit"):
            names = self._fit_on_sample(rows)
        if self._needs_counting_pass:
            return [(index, names) for index in range(len(self.parts) if names else 1)]
        self._counter.count(0, rows, names)
        for name, group in itertools.product(names, range(self._counter.groups)):
            self._counter.add_up(name, group)
        return self._finish(next_keys, runner.ALL, names)

    def _fit_on_sample(self, rows: pa.Table) -> tuple[str, ...]:
        """Saves all that the sample decides. Returns the columns whose ids are to be counted."""
        statistics = self.earlier_statistics or fit_statistics(self.schema, rows)
        if self.warm_start:
            statistics = self.warm_start.adapt_statistics(self.schema, statistics)
        time = self.assignment.splitter.split.time if self.assignment.splitter else None
        profiles, names = None, tuple[str, ...]()
        with ThreadPoolExecutor(1) as pool:  # The other workers are idle during this step.
            pilot = pool.submit(self.fit_pilot, statistics, rows)
            if not self.earlier_statistics:
                features, labels = self.schema.features, self.schema.labels
                leaks = advice.leaks(self.schema, rows)
                profiles = build_profile(features, labels, statistics, rows, time, leaks)
            if self.warm_start:
                names = tuple(self.warm_start.earlier.statistics.large)
            elif not self.earlier_statistics:
                names = id_candidates(self.schema, rows, time)
        fitted = Fitted(statistics, pilot.result())
        runner.save(os.path.join(self.scratch, "sampled.pickle"), (fitted, profiles))
        return names

    def _count_ids(self, index: int, values: Iterable[tuple[str, ...]]) -> runner.Pairs:
        (names,) = values
        if not names:
            return [((), None)]  # The later steps run only if something reaches them.
        is_training = self.assignment.positions(self.parts[index]) >= self.assignment.held_out
        self._counter.count(index, self.parts[index].read(is_training), names)
        return runner.keys(itertools.product(names, range(self._counter.groups)))

    def _add_up_ids(self, name_and_group: tuple[Any, ...], _: Any) -> runner.Pairs:
        if not name_and_group:
            return [(runner.ALL, None)]
        self._counter.add_up(*name_and_group)
        return [(runner.ALL, name_and_group[0])]

    def _finish(self, next_keys: range, _: Any, names: Iterable[str | None]) -> runner.Pairs:
        fitted, profiles = runner.load(os.path.join(self.scratch, "sampled.pickle"))
        self._counter.write_vocabularies(filter(None, names), fitted.statistics)
        if profiles is not None:
            profiles = with_large(self.schema.features, fitted.statistics, profiles)
            storage.write_json(self.prepared.profile_path, profiles)
        runner.save(os.path.join(self.scratch, "fitted.pickle"), fitted)
        return runner.keys(next_keys)
