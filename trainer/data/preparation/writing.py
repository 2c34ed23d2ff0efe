"""The pipeline that fits statistics, and writes the shards, the evaluation rows and the sample.

It is one chain with no side inputs or tagged outputs, which some runners lack.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import apache_beam as beam
import pyarrow as pa

from estrata.data import runner
from estrata.data.pipeline_progress import ProgressReporter, show_progress
from trainer.data.parts import Part, decode_dictionaries
from trainer.data.preparation.fitting import Fitter
from trainer.data.preparation.shards import ShardWriter, Span
from trainer.data.sampler import Sampler

# For the progress display: a row takes about this many times as long to scatter as to gather.
_SCATTER_COST = 3
_SHARD, _EVAL_FILE = "shard", "eval"


@dataclasses.dataclass(frozen=True)
class WritePipeline:
    """Writes a job's prepared data. For a trained model, it leaves the shards as they are.

    Attributes:
        eval_parts: The rows of `data.eval`, if the job has any.
    """

    fitter: Fitter
    shards: ShardWriter
    sampler: Sampler
    eval_parts: Sequence[Part]

    def run(self, beam_arguments: Sequence[str]) -> None:
        fitter, rows = self.fitter, self.fitter.assignment
        work = _SCATTER_COST * (rows.total + sum(part.rows for part in self.eval_parts))
        if not fitter.earlier_statistics:
            work += rows.total - rows.held_out
        with show_progress("Shuffling", work, fitter.scratch) as reporter:
            build, places = functools.partial(self._build, reporter), [fitter.prepared.folder]
            runner.run(build, beam_arguments, fitter.scratch, len(fitter.parts), places)

    def _build(self, reporter: ProgressReporter, pipeline: beam.Pipeline) -> None:
        fitter = self.fitter
        steps = runner.by_file(
            fitter.scratch,
            scatter=functools.partial(self._scatter, reporter),
            gather=functools.partial(self._gather, reporter),
        )
        eval_rows = (
            fitter.add_steps(pipeline, range(len(fitter.parts) + len(self.eval_parts)))
            | "Scatter" >> runner.per_key(steps["scatter"])
            | "Gather" >> runner.per_key(steps["gather"])
        )
        self.sampler.draw(eval_rows)

    def _scatter(self, reporter: ProgressReporter, index: int, _: object) -> runner.Pairs:
        """Writes a part's evaluation rows and its spill file. Returns the work for `_gather`."""
        fitter, held_out = self.fitter, self.fitter.assignment.held_out
        part = [*fitter.parts, *self.eval_parts][index]
        rows, tasks = part.read_encoded(), []
        if index >= len(fitter.parts):
            tasks += self._write_eval_file(index - len(fitter.parts), part, rows)
        else:
            positions = fitter.assignment.positions(part)
            if held_out:
                tasks += self._write_eval_file(index, part, rows.filter(positions < held_out))
            if not fitter.earlier_statistics:
                spans = self.shards.spill(index, rows, positions)
                tasks += [((_SHARD, shard), span) for shard, span in spans.items()]
        reporter.add(f"part-{index}", part.rows, _SCATTER_COST * part.rows)
        return tasks

    def _gather(
        self, reporter: ProgressReporter, task: tuple[str, int], spans: Iterable[Span]
    ) -> list[pa.RecordBatch]:
        """Writes a shard, or returns the rows of an evaluation file for the sampler."""
        kind, index = task
        if kind == _EVAL_FILE:
            return self.sampler.read_scored(index)
        reporter.add(f"shard-{index}", 0, self.shards.write(index, spans))
        return []

    def _write_eval_file(self, index: int, part: Part, rows: pa.RecordBatch) -> runner.Pairs:
        assignment, fitted = self.fitter.assignment, self.fitter.fitted
        rows = decode_dictionaries(part.with_units(rows, assignment.splitter))
        self.sampler.write_eval_file(index, rows, fitted.statistics, fitted.pilot)
        return [((_EVAL_FILE, index), None)]
