"""Computes exact metrics over every row on Beam, in bounded memory.

The first step scores the rows, and writes them to scratch files. The second adds up the totals of
pieces that hold whole groups. Local runners would keep a GroupByKey of the rows in memory.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import apache_beam as beam
import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.data import runner
from estrata.data.arrow_files import from_bytes, to_bytes
from estrata.data.reserved import ROW_ID, UNIT
from estrata.errors import EstrataError
from estrata.evaluation import scored_rows, totals
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.scored_rows import AGAINST, MODEL, Shards, Spill
from estrata.prediction.predictor import Predictor
from estrata.sums import sum_by_key
from estrata.types import Rows

_Part = TypeVar("_Part")
_PIECE_ROWS = 200_000
_PIECE_BYTES = 64 << 20


class RowCountError(EstrataError):
    """A pass counted more or fewer rows than its parts should hold."""


class ExactFigures(NamedTuple):
    """The fields of `result.json`, and a uniform `sample` of the scored rows."""

    figures: dict[str, Any]
    config: EvalConfig
    sample: pa.Table


def _joined(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Joins consecutive batches until they are worth a file."""
    held: list[pa.Table] = []
    rows = size = 0
    for batch in filter(len, batches):
        held.append(batch)
        rows, size = rows + batch.num_rows, size + batch.nbytes
        if rows >= _PIECE_ROWS or size >= _PIECE_BYTES:
            yield pa.concat_tables(held, promote_options="permissive")
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held, promote_options="permissive")


@dataclasses.dataclass(frozen=True)
class FullPass:
    """Measures scored rows: those of `config.columns`, with outputs from `MODEL.attach`.

    Rows that also have outputs from `AGAINST.attach` give a comparison.

    Attributes:
        config: The tasks, weights, slices and groups.
        scratch: A folder that every worker can write to.
        complete: Returns the config to measure by, given a uniform sample of the rows. It may add
            what the data decides, such as baselines and bins.
    """

    config: EvalConfig
    scratch: str
    complete: Callable[[EvalConfig, pa.Table], EvalConfig] = lambda config, sample: config

    def _path(self, name: str) -> str:
        return os.path.join(self.scratch, "scored", name)

    def spill(self, name: str, batches: Iterable[pa.Table]) -> runner.Pairs:
        """Stores one task's scored rows. Names must be unique, and the same if it is retried."""
        spills = []
        for number, rows in enumerate(_joined(batches)):
            ids = np.asarray(rows[ROW_ID]) if ROW_ID in rows.schema.names else np.arange(len(rows))
            groups = self.config.groups(rows) if self.config.group else None
            spills.append(Spill.write(self._path(f"{name}-{number:06d}.arrow"), rows, ids, groups))
        return [(runner.ALL, spill) for spill in spills]

    def _plan(self, _: Any, spills: Iterable[Spill]) -> runner.Pairs:
        ordered = sorted(spills, key=lambda spill: spill.path)
        sample = scored_rows.read_sample(ordered)
        with runner.saving_errors(self.scratch, "plan"):
            runner.save(self._path("plan"), (self.complete(self.config, sample), to_bytes(sample)))
        rows = min(_PIECE_ROWS, max(_PIECE_BYTES * sample.num_rows // sample.nbytes, 1))
        return list(enumerate(scored_rows.divide(ordered, rows)))

    def _measure(self, _: Any, pieces: Iterable[Shards]) -> Iterator[totals.Totals]:
        config, _ = runner.load(self._path("plan"))
        for rows in filter(len, map(Shards.read, pieces)):
            with runner.saving_errors(self.scratch, "measure"):
                yield totals.from_rows(config, rows, MODEL(rows), AGAINST(rows) or None)

    def _write(self, merged: totals.Totals) -> None:
        config, _ = runner.load(self._path("plan"))
        with runner.saving_errors(self.scratch, "summary"):
            runner.save(self._path("figures"), totals.summarise(config, merged))

    def run(
        self,
        source: beam.PTransform,
        beam_arguments: Sequence[str] = (),
        pieces: int = 1,
        paths: Sequence[str] = (),
    ) -> ExactFigures | None:
        """Runs the pipeline that `source` starts, by calling `spill`. Returns None for no rows.

        `pieces` and `paths` are as in `runner.run`.
        """

        def build(pipeline: beam.Pipeline) -> None:
            _ = (
                pipeline
                | "Score" >> source
                | "Plan" >> runner.per_key(self._plan)
                | "Measure" >> runner.per_key(self._measure)
                | "Merge" >> beam.CombineGlobally(_AddTotals()).without_defaults()
                | "Write" >> beam.Map(lambda merged: self._write(merged))
            )

        try:
            runner.run(build, beam_arguments, self.scratch, pieces, paths)
            if not storage.exists(self._path("figures")):
                return None
            config, sample = runner.load(self._path("plan"))
            return ExactFigures(runner.load(self._path("figures")), config, from_bytes(sample))
        finally:
            storage.discard(self._path(""))


class _AddTotals(beam.CombineFn):
    """Adds each part as it comes. Given a plain function, Beam would hold ten at a time."""

    def create_accumulator(self) -> Any:
        return {}

    def add_input(self, merged: Any, part: Any) -> Any:
        return sum_by_key([merged, part])

    def merge_accumulators(self, parts: Any) -> Any:
        return sum_by_key(parts)

    def extract_output(self, merged: Any) -> Any:
        return merged


def _score_part(
    full_pass: FullPass,
    predictor: Predictor,
    against: Predictor | None,
    read: Callable[[_Part], Rows],
    numbered: tuple[int, _Part],
) -> runner.Pairs:
    number, part = numbered
    if not (rows := read(part)).num_rows:
        return []
    wanted = {*full_pass.config.columns, ROW_ID, UNIT}
    kept = pa.table(rows).select([name for name in rows.schema.names if name in wanted])
    scored = AGAINST.attach(MODEL.attach(kept, predictor(rows)), against(rows) if against else {})
    return full_pass.spill(f"{number:06d}", [scored])


def evaluate_parts(
    config: EvalConfig,
    predictor: Predictor,
    parts: Sequence[_Part],
    read: Callable[[_Part], Rows],
    *,
    expected_rows: int,
    scratch: str,
    beam_arguments: Sequence[str] = (),
    against: Predictor | None = None,
) -> dict[str, Any]:
    """Scores every part, adds up their totals, and returns the metrics as `result.json` has them.

    Args:
        config: The tasks, weights, slices and groups. A group may be spread over any parts.
        predictor: The model. It is pickled to the workers, as are `parts` and `read`.
        parts: The units of work, such as file names. Any worker may take any of them.
        read: Returns the rows of one part, which must fit in memory.
        expected_rows: The rows in all the parts. Counting any other number is an error.
        scratch: A folder that every worker can write to.
        beam_arguments: Beam's options. With none, the work runs on this process's threads.
        against: A model to compare with, whose outputs have the same names and class order.

    Example:
        evaluate_parts(config, model, paths, read_parquet, expected_rows=10**6, scratch="/tmp/eval")
    """
    full_pass = FullPass(config, scratch)
    score = functools.partial(_score_part, full_pass, predictor, against, read)
    exact = full_pass.run(runner.for_each(enumerate(parts), score), beam_arguments, len(parts))
    counted = exact.figures["rows"]["eval"] if exact else 0
    if not exact or counted != expected_rows:
        raise RowCountError(
            f"The evaluation counted {counted:,} of {expected_rows:,} rows. Either their files "
            f"have changed, or a Beam worker cannot read and write {scratch}."
        )
    return exact.figures
