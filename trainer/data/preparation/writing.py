"""The pipeline that fits statistics, and writes the shards, the evaluation rows and the sample.

It is one chain with no side inputs or tagged outputs, which some runners lack.
"""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence

import apache_beam as beam
import numpy as np
import pyarrow as pa

from estrata.data import runner
from estrata.data.arrow_files import read_parquet, write_parquet
from estrata.data.pipeline_progress import Tally, tallying
from estrata.data.reserved import STRATUM
from estrata.sampling.strata import LEFT_OUT, Design
from trainer.data.parts import Part, decode_dictionaries
from trainer.data.preparation.fitting import Fitter
from trainer.data.preparation.shards import ShardWriter, Span
from trainer.data.sampler import sample_transform

# For the progress display: a row takes about this many times as long to scatter as to gather.
_SCATTER_COST = 3
_SHARD, _EVAL_FILE = "shard", "eval"


@dataclasses.dataclass(frozen=True)
class WritePipeline:
    """Writes a job's prepared data. For a trained model, it leaves the shards as they are.

    Attributes:
        eval_parts: The rows of `data.eval`, if the job has any.
        samples: The name of each sample to draw.
    """

    fitter: Fitter
    shards: ShardWriter
    design: Design
    eval_parts: Sequence[Part]
    samples: Sequence[str]

    def run(self, beam_arguments: Sequence[str]) -> None:
        fitter, rows = self.fitter, self.fitter.assignment
        work = _SCATTER_COST * (rows.total + sum(part.rows for part in self.eval_parts))
        if not fitter.earlier_statistics:
            work += rows.total - rows.held_out
        with tallying("Shuffling", work, fitter.scratch) as tally:
            build, places = functools.partial(self._build, tally), [fitter.prepared.folder]
            runner.run(build, beam_arguments, fitter.scratch, len(fitter.parts), places)

    def _build(self, tally: Tally, pipeline: beam.Pipeline) -> None:
        fitter, design = self.fitter, self.design
        steps = runner.by_file(
            fitter.scratch,
            scatter=functools.partial(self._scatter, tally),
            gather=functools.partial(self._gather, tally),
            spread=design.spread if fitter.fit_pilot else design.relative_weight,
            floor=design.floor,
            write=self._write_sample,
        )
        eval_rows = (
            fitter.add_steps(pipeline, range(len(fitter.parts) + len(self.eval_parts)))
            | "Scatter" >> runner.per_key(steps["scatter"])
            | "Gather" >> runner.per_key(steps["gather"])
        )
        writes = []
        for draw, name in enumerate(self.samples, 1):
            seed = fitter.assignment.seed + (draw << 32)
            sampler = sample_transform(design, steps["spread"], steps["floor"], seed)
            write = functools.partial(steps["write"], name)
            writes.append(eval_rows | name >> sampler | f"Write {name}" >> beam.Map(write))
        _ = writes | beam.Flatten()  # The Dask runner computes only a pipeline's last step.

    def _scatter(self, tally: Tally, index: int, _: object) -> runner.Pairs:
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
        tally.add(f"part-{index}", part.rows, _SCATTER_COST * part.rows)
        return tasks

    def _gather(
        self, tally: Tally, task: tuple[str, int], spans: Iterable[Span]
    ) -> list[pa.RecordBatch]:
        """Writes a shard, or returns the rows of an evaluation file for the sampler."""
        kind, index = task
        if kind == _EVAL_FILE:
            return read_parquet(self._sampler_input(index)).to_batches()
        tally.add(f"shard-{index}", 0, self.shards.write(index, spans))
        return []

    def _write_eval_file(self, index: int, part: Part, rows: pa.RecordBatch) -> runner.Pairs:
        assignment, fitted = self.fitter.assignment, self.fitter.fitted
        rows = decode_dictionaries(part.with_units(rows, assignment.splitter))
        seed = assignment.seed + (3 << 32)  # The samples use 1 << 32 and 2 << 32.
        loss = fitted.pilot.relative_loss if fitted.pilot else None
        strata = (
            self.design.assign(rows, fitted.statistics, loss, seed) if len(rows) else np.zeros(0)
        )
        rows = rows.append_column(STRATUM, pa.array(strata, pa.int32()))
        write_parquet(self.fitter.prepared.eval_file(index), rows)
        if self.design.parts:
            write_parquet(self._sampler_input(index), rows.filter(strata != LEFT_OUT))
        return [((_EVAL_FILE, index), None)]

    def _sampler_input(self, index: int) -> str:
        if self.design.parts:  # The sample is drawn from a random subset of the evaluation rows.
            return os.path.join(self.fitter.scratch, "part", f"{index:06d}.parquet")
        return self.fitter.prepared.eval_file(index)

    def _write_sample(self, name: str, sample: pa.RecordBatch) -> None:
        rows = sum(part.rows for part in self.eval_parts) or self.fitter.assignment.held_out
        path = os.path.join(self.fitter.prepared.folder, f"{name}.parquet")
        write_parquet(path, self.design.for_all_rows(sample, rows))
