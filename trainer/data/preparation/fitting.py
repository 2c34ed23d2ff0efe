"""The pipeline steps that fit statistics, vocabularies and the pilot model on the training rows."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pyarrow as pa

from estrata import storage
from estrata.columns.statistics import Statistics
from estrata.data import runner
from estrata.data.arrow_files import read_arrow, write_arrow
from estrata.data.files.remote import for_each_file
from estrata.evaluation.profile import add_vocabularies, build_profile
from estrata.sampling.pilot import Pilot
from trainer.data import advice
from trainer.data.manifest import Prepared
from trainer.data.parts import Part
from trainer.data.preparation.counting import IdCounter, id_candidates
from trainer.data.preparation.split import RowAssignment
from trainer.data.preparation.warm_start import WarmStart
from trainer.data.schema import Schema
from trainer.data.stored import fit_statistics

_FIT_ROWS = 250_000
_FIT_CELLS = 10_000_000
_POSITION = "__position__"


class FitResult(NamedTuple):
    statistics: Statistics
    pilot: Pilot | None


@dataclasses.dataclass(frozen=True)
class Fitter:
    """Fits on the first training positions, a uniform sample. Ids are counted over every row."""

    schema: Schema
    prepared: Prepared
    scratch: str
    parts: list[Part]
    assignment: RowAssignment
    fit_pilot: Callable[[Statistics, pa.Table], Pilot | None]
    earlier_statistics: Statistics | None  # A trained model's. Only the pilot is then fitted.
    warm_start: WarmStart | None

    @functools.cached_property
    def fitted(self) -> FitResult:
        """The result, which can be read once `finish` has run."""
        return runner.load(os.path.join(self.scratch, "fitted.pickle"))

    @property
    def _counter(self) -> IdCounter:
        rows = self.assignment.total - self.assignment.held_out
        known = self.warm_start.earlier.statistics.large if self.warm_start else None
        folder = self.prepared.vocabularies
        return IdCounter(self.schema, self.scratch, folder, len(self.parts), rows, known)

    def select_rows(self, part: Part) -> runner.Pairs:
        wanted = min(_FIT_ROWS, max(_FIT_CELLS // self.schema.cells_per_row, 100))
        positions, first = self.assignment.positions(part), self.assignment.held_out
        mask = (positions >= first) & (positions < first + wanted)
        rows = part.read(mask).append_column(_POSITION, pa.array(positions[mask]))
        write_arrow(part.side_file("fit"), rows)
        return [(runner.ALL, None)]

    def fit(self, *_: Any) -> runner.Pairs:
        """Saves all that the sample decides. Gives each part the columns whose ids it counts."""
        batches = for_each_file(read_arrow, [part.side_file("fit") for part in self.parts])
        rows = pa.Table.from_batches(batches).sort_by(_POSITION)
        time = self.assignment.splitter.split.time if self.assignment.splitter else None
        profiles, names = None, tuple[str, ...]()
        with runner.saving_errors(self.scratch, "fit"), ThreadPoolExecutor(1) as pool:
            statistics = self.earlier_statistics or fit_statistics(self.schema, rows)
            if self.warm_start:
                statistics = self.warm_start.adapt_statistics(self.schema, statistics)
            pilot = pool.submit(self.fit_pilot, statistics, rows)  # The other workers are idle.
            if not self.earlier_statistics:
                features, labels = self.schema.features, self.schema.labels
                leaks = advice.leaks(self.schema, rows)
                profiles = build_profile(features, labels, statistics, rows, time, leaks)
            if self.warm_start:
                names = tuple(self.warm_start.earlier.statistics.large)
            elif not self.earlier_statistics:
                names = id_candidates(self.schema, rows, time)
            fitted = FitResult(statistics, pilot.result())
        runner.save(os.path.join(self.scratch, "sampled.pickle"), (fitted, profiles, names))
        return [(index, names) for index in range(len(self.parts) if names else 1)]

    def count_ids(self, index: int, values: Iterable[tuple[str, ...]]) -> runner.Pairs:
        (names,) = values
        if not names:
            return [((), None)]  # The later steps run only if something reaches them.
        is_training = self.assignment.positions(self.parts[index]) >= self.assignment.held_out
        self._counter.count(index, self.parts[index].read(is_training), names)
        return runner.keys(itertools.product(names, range(self._counter.groups)))

    def merge_ids(self, name_and_group: tuple[Any, ...], _: Any) -> runner.Pairs:
        if name_and_group:
            self._counter.merge(*name_and_group)
        return [(runner.ALL, None)]

    def finish(self, next_keys: range, *_: Any) -> runner.Pairs:
        """Writes the vocabularies and the profile, and starts the next step for `next_keys`."""
        fitted, profiles, names = runner.load(os.path.join(self.scratch, "sampled.pickle"))
        self._counter.write_vocabularies(names, fitted.statistics)
        if profiles is not None:
            profiles = add_vocabularies(self.schema.features, fitted.statistics, profiles)
            storage.write_json(self.prepared.profile_path, profiles)
        runner.save(os.path.join(self.scratch, "fitted.pickle"), fitted)
        return runner.keys(next_keys)
