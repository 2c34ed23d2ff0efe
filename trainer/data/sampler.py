"""Assigns a job's evaluation rows to strata, and draws the evaluation sample from them."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import apache_beam as beam
import pyarrow as pa

from estrata.columns.statistics import Statistics
from estrata.data.arrow_files import read_parquet, write_parquet
from estrata.data.reserved import STRATUM, WEIGHT
from estrata.sampling.bins import fit_edges
from estrata.sampling.loss_strata import LEFT_OUT, LossStrata
from estrata.sampling.pilot import Pilot
from estrata.sampling.strata import drawn_strata
from estrata.sampling.targets import ClassTarget, NumericTarget, Target
from estrata.sampling.transform import StratifiedSample
from trainer.data.manifest import Prepared
from trainer.data.schema import Schema
from trainer.settings import Job


def sampling_target(schema: Schema) -> Target:
    names = tuple(label.name for label in schema.labels)
    return ClassTarget(names, schema.classes) if schema.class_labels else NumericTarget(names)


@dataclasses.dataclass(frozen=True)
class Sampler:
    strata: LossStrata
    prepared: Prepared
    scratch: str
    seed: int
    total_rows: int  # Of the evaluation set.
    draws: int  # 2 with early stopping, so that the final metrics get an independent sample.

    @classmethod
    def plan(
        cls,
        job: Job,
        schema: Schema,
        prepared: Prepared,
        scratch: str,
        shares: Mapping[str, Mapping[str, float]],
        total_rows: int,
    ) -> "Sampler":
        """`shares` gives each value's share of the rows, for the class and slice columns."""
        strata = LossStrata.plan(
            sampling_target(schema),
            job.eval.sample_size,
            shares,
            weight=schema.weight.name if schema.weight else None,
            by_loss=job.eval.strata == "loss" and total_rows > job.eval.sample_size,
            # If the sample gives the final metrics, score every row, for the best strata.
            total_rows=0 if job.eval.final == "sample" else total_rows,
        )
        return cls(strata, prepared, scratch, job.seed, total_rows, 2 if job.eval.stop_after else 1)

    def fit_pilot(self, schema: Schema, statistics: Statistics, rows: pa.Table) -> Pilot | None:
        """Fits the pilot, a small model that predicts each row's loss, on training rows."""
        if not self.strata.by_loss:
            return None
        pilot = functools.partial(Pilot, schema.features, self.strata.target, statistics)
        if self.strata.parts:  # Only a random subset is scored, so a better pilot gains little.
            return pilot(rows[:40_000], self.seed, max_trees=50)
        return pilot(rows, self.seed)

    def _scored_file(self, index: int) -> str:
        if self.strata.parts:
            return os.path.join(self.scratch, f"scored/{index:06d}.parquet")
        return self.prepared.eval_file(index)

    def write_eval_file(
        self, index: int, rows: pa.RecordBatch, statistics: Statistics, pilot: Pilot | None
    ) -> None:
        seed = self.seed + (3 << 32)  # The two draws add 1 << 32 and 2 << 32.
        strata = self.strata.assign(rows, statistics, pilot.relative_loss if pilot else None, seed)
        rows = rows.append_column(STRATUM, pa.array(strata, pa.int32()))
        write_parquet(self.prepared.eval_file(index), rows)
        if self.strata.parts:
            write_parquet(self._scored_file(index), rows.filter(strata != LEFT_OUT))

    def read_scored(self, index: int) -> list[pa.RecordBatch]:
        """Returns those rows of an evaluation file that may be drawn."""
        return read_parquet(self._scored_file(index)).to_batches()

    def _write_sample(self, name: str, sample: pa.RecordBatch) -> None:
        path = os.path.join(self.prepared.folder, f"{name}.parquet")
        write_parquet(path, self.strata.reweight(sample, self.total_rows))

    def draw(self, batches: beam.PCollection) -> None:
        """Adds the steps that draw and write the sample, from what `read_scored` returned."""
        writes = [
            batches
            | name >> StratifiedSample.from_strata(self.strata, self.seed + (draw << 32))
            | f"Write {name}" >> beam.Map(functools.partial(self._write_sample, name))
            for draw, name in enumerate(["sample", "sample-final"][: self.draws], 1)
        ]
        _ = writes | beam.Flatten()  # The Dask runner computes only a pipeline's last step.

    def manifest_fields(self, binned_slices: set[str]) -> dict[str, Any]:
        """Returns what the manifest says about the sample, once it has been drawn."""
        sample, design = self.prepared.read_sample(), vars(self.strata)
        weights = sample[WEIGHT].to_numpy()
        return {
            "design": {k: v for k, v in design.items() if k not in ("target", "weight", "by_loss")},
            "strata": drawn_strata(self.strata, sample[STRATUM].to_numpy(), weights),
            "slice_edges": {
                name: fit_edges(sample[name], weights) for name in sorted(binned_slices)
            },
        }
