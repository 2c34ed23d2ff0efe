"""The pipeline that fits statistics, and writes the shards, the evaluation rows and the sample.

Each part is written to a spill file, sorted by shard. Each shard then collects its rows from every
spill file. Rows move through files because local runners keep a GroupByKey in memory.
"""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence

import apache_beam as beam
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.data import runner
from estrata.data.files.remote import for_each_file
from estrata.data.pipeline_progress import ProgressReporter, show_progress
from trainer.data.parts import Part, decode_dictionaries
from trainer.data.preparation.fitting import Fitter
from trainer.data.sampler import Sampler
from trainer.data.schema import Schema
from trainer.data.stored import EncodedRows, encode, record_type, row_bytes

_SHARD_BYTES = 32 << 20
# For the progress display: a row takes about this many times as long to scatter as to gather.
_SCATTER_COST = 3
_SHARD, _EVAL_FILE = "shard", "eval"
_POSITION = "__position__"
_POSITION_FIELD = [(_POSITION, "<i8")]

# The rows of one spill file that belong to one shard: the part's index, the first row, the count.
Span = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class WritePipeline:
    """Writes a job's prepared data. For a trained model, it leaves the shards as they are."""

    fitter: Fitter
    sampler: Sampler
    eval_parts: Sequence[Part]  # The rows of `data.eval`, if the job has any.

    @functools.cached_property
    def schema(self) -> Schema:
        """The job's schema, with the id columns that fitting found."""
        return self.fitter.schema.with_ids(self.fitter.fitted.statistics.large)

    @functools.cached_property
    def shard_rows(self) -> int:
        return max(1, _SHARD_BYTES // row_bytes(self.schema))

    def run(self, beam_arguments: Sequence[str]) -> None:
        fitter, rows = self.fitter, self.fitter.assignment
        work = _SCATTER_COST * (rows.total + sum(part.rows for part in self.eval_parts))
        if not fitter.earlier_statistics:
            work += rows.total - rows.held_out
        with show_progress("Shuffling", work, fitter.scratch) as reporter:
            build, places = functools.partial(self._build, reporter), [fitter.prepared.folder]
            runner.run(build, beam_arguments, fitter.scratch, len(fitter.parts), places)

    def _build(self, reporter: ProgressReporter, pipeline: beam.Pipeline) -> None:
        """One chain with no side inputs or tagged outputs, which some runners lack."""
        fitter = self.fitter
        part_numbers = range(len(fitter.parts) + len(self.eval_parts))
        eval_rows = runner.chain(
            pipeline,
            fitter.scratch,
            fitter.parts,
            SelectRows=fitter.select_rows,
            Fit=fitter.fit,
            CountIds=fitter.count_ids,
            AddUpIds=fitter.merge_ids,
            WriteVocabularies=functools.partial(fitter.finish, part_numbers),
            Scatter=functools.partial(self._scatter, reporter),
            Gather=functools.partial(self._gather, reporter),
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
                tasks += self._spill(index, rows, positions)
        reporter.add(f"part-{index}", part.rows, _SCATTER_COST * part.rows)
        return tasks

    def _gather(
        self, reporter: ProgressReporter, task: tuple[str, int], spans: Iterable[Span]
    ) -> list[pa.RecordBatch]:
        """Writes a shard, or returns the rows of an evaluation file for the sampler."""
        kind, index = task
        if kind == _EVAL_FILE:
            return self.sampler.read_scored(index)
        reporter.add(f"shard-{index}", 0, self._write_shard(index, spans))
        return []

    def _write_eval_file(self, index: int, part: Part, rows: pa.RecordBatch) -> runner.Pairs:
        assignment, fitted = self.fitter.assignment, self.fitter.fitted
        rows = decode_dictionaries(part.with_units(rows, assignment.splitter))
        self.sampler.write_eval_file(index, rows, fitted.statistics, fitted.pilot)
        return [((_EVAL_FILE, index), None)]

    def _spill_path(self, index: int) -> str:
        return os.path.join(self.fitter.scratch, "spill", f"{index:06d}.bin")

    def _shard_starts(self) -> NDArray[np.int64]:
        """The position at which each shard begins, followed by the end of the last one."""
        rows = self.fitter.assignment
        starts = np.arange(rows.held_out + rows.validation, rows.total, self.shard_rows)
        return np.array([rows.held_out, *starts, rows.total])

    def _spill(
        self, index: int, rows: pa.RecordBatch, positions: NDArray[np.int64]
    ) -> runner.Pairs:
        """Writes one part's spill file, and returns each shard's span in it."""
        starts, folds = self._shard_starts(), self.fitter.assignment.folds
        # Held-out rows get the key 0, and shard n the key n + 2. Small integers sort quickly.
        keys = np.maximum((positions - starts[1]) // self.shard_rows + 2, 1)
        keys = (keys * (positions >= starts[0])).astype(np.min_scalar_type(len(starts)))
        order = np.argsort(keys, kind="stable")
        offsets = np.searchsorted(keys[order], np.arange(1, len(starts) + 1, dtype=keys.dtype))
        spill = encode(self.schema, self.fitter.fitted.statistics, rows, _POSITION_FIELD)
        spill.records[_POSITION] = positions
        if folds:
            spill.records["fold"][:, 0] = folds.assign(self.fitter.parts[index].locate(rows))
        spill.take(order[offsets[0] :]).write(self._spill_path(index))
        spans = zip((offsets[:-1] - offsets[0]).tolist(), np.diff(offsets).tolist(), strict=True)
        return [((_SHARD, shard), (index, *span)) for shard, span in enumerate(spans, -1)]

    def _write_shard(self, shard: int, spans: Iterable[Span]) -> int:
        """Writes one shard, and returns its number of rows. Shard -1 holds the validation rows."""
        spill_type = record_type(self.schema, _POSITION_FIELD)
        shard_type = record_type(self.schema)
        ranges = {self._spill_path(index): (first, n) for index, first, n in sorted(spans) if n}
        pieces = for_each_file(
            lambda path: EncodedRows.read(path, spill_type, *ranges[path]), [*ranges]
        )
        pieces = pieces or [EncodedRows(np.zeros(0, spill_type))]
        first_position = self._shard_starts()[shard + 1]
        indices = [piece.records[_POSITION] - first_position for piece in pieces]
        rows = EncodedRows.scatter(
            [piece.drop_extra_fields(shard_type) for piece in pieces], indices
        )
        rows.write(self.fitter.prepared.shard(shard))
        return len(rows.records)
