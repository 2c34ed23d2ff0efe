"""Turns a job's files into training shards, evaluation rows and a weighted sample."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence

from estrata.data.scratch import with_scratch
from estrata.errors import DataError, JobError
from trainer.data.manifest import Manifest, Prepared, RowCounts
from trainer.data.pipelines import PartSet, ingest
from trainer.data.preparation import provenance
from trainer.data.preparation.fitting import Fitter
from trainer.data.preparation.inference import infer_schema, read_labelled
from trainer.data.preparation.split import SplitPipeline
from trainer.data.preparation.warm_start import WarmStart
from trainer.data.preparation.writing import WritePipeline
from trainer.data.sampler import Sampler
from trainer.data.schema import Schema
from trainer.data.splitting.folds import FOLDS
from trainer.settings import Job
from trainer.tasks.labels import LabelSummaries

_MIN_ROWS = 5


def _describe_files(paths: Sequence[str]) -> str:
    return paths[0] + (f" (and {len(paths) - 1} more)" if len(paths) > 1 else "")


@dataclasses.dataclass(frozen=True)
class Preparation:
    job: Job
    prepared: Prepared
    files: Mapping[str, Sequence[str]]  # The paths of the "train" and the "eval" files.
    beam_arguments: Sequence[str]
    on_stage: Callable[[str], None]  # Called with a line of text as each stage begins.
    earlier: Manifest | None  # A trained model's. Only evaluation rows and the sample are written.
    warm_start: WarmStart | None

    def run(self) -> Manifest:
        """Writes the prepared data, and returns its manifest for the caller to write."""
        inputs = [*self.files["train"], *self.files["eval"]]
        return with_scratch(self._run_in, self.prepared.scratch, inputs, self.beam_arguments)

    def _ingest(self, schema: Schema, role: str, scratch: str) -> PartSet:
        paths, folder = self.files[role], os.path.join(scratch, role)
        found = ingest(schema, paths, self.job.eval.slices, folder, self.beam_arguments)
        where, names = _describe_files(paths), ", ".join(repr(c.name) for c in schema.labels)
        if not found.rows and found.unlabelled:
            raise DataError(
                f"{where}: the label {names} is missing in all {found.unlabelled:,} rows."
            )
        if not found.rows:
            raise DataError(f"{where} has no rows.")
        return found

    def _ingest_training(self, job: Job, scratch: str) -> tuple[Schema, PartSet]:
        paths, warm_start = self.files["train"], self.warm_start
        where = _describe_files(paths)

        def infer(job: Job) -> Schema:
            schema = infer_schema(job, paths)
            return warm_start.adapt_features(job, schema) if warm_start else schema

        def read(schema: Schema) -> tuple[PartSet, LabelSummaries]:
            found = self._ingest(schema, "train", scratch)
            return found, found.seen

        schema, found = read_labelled(job, where, infer, read)
        if warm_start:
            schema = warm_start.adapt_classes(schema)
        if found.rows < _MIN_ROWS:
            raise DataError(
                f"{where} has {found.rows} labelled rows; training needs at least {_MIN_ROWS}."
            )
        schema.label_reader.check_learnable(found.seen, where)
        schema.check_positive(job.data.positive)
        return schema.with_floors(found.seen), found

    def _with_new_slices(self, earlier: Manifest) -> Schema:
        """A trained model's schema, with the slice and group columns that the job now names."""
        extras = {c.name: c for c in infer_schema(self.job, self.files["train"]).extras}
        if earlier.split:  # The job file may no longer name the column.
            extras |= {c.name: c for c in earlier.table.extras if c.name == earlier.split.column}
        return earlier.table.model_copy(update={"extras": tuple(extras.values())})

    def _run_in(self, scratch: str) -> Manifest:
        files, earlier, warm_start = self.files, self.earlier, self.warm_start
        job = warm_start.adapt_job(self.job) if warm_start else self.job
        sources = {role: provenance.describe_in_background(paths) for role, paths in files.items()}
        where = _describe_files(files["train"])
        self.on_stage(f"Reading {where}")
        if earlier:
            schema = self._with_new_slices(earlier)
            train = self._ingest(schema, "train", scratch)
        else:
            schema, train = self._ingest_training(job, scratch)
        given = PartSet()
        if files["eval"]:
            self.on_stage(f"Reading {_describe_files(files['eval'])}")
            given = self._ingest(schema, "eval", scratch)
        split = SplitPipeline(job, schema, scratch, train, given, earlier, warm_start)
        assignment = split.run(self.beam_arguments)
        if assignment.folds:
            schema = schema.model_copy(update={"folds": FOLDS})
        train_rows, eval_rows = train.rows - assignment.held_out, given.rows or assignment.held_out
        if earlier and (train_rows, eval_rows) != (earlier.rows.train, earlier.rows.eval):
            raise JobError(
                f"{where} now gives other rows than the model was trained on, so the sample "
                "cannot be drawn again. Add --restart to discard that run."
            )
        pool = given if files["eval"] else train
        shares = {
            name: {value: count / pool.rows for value, count in counts.items()}
            for name, counts in pool.counts.items()
        }
        sampler = Sampler.plan(job, schema, self.prepared, scratch, shares, eval_rows)
        fit_pilot = functools.partial(sampler.fit_pilot, schema)
        kept = earlier.statistics if earlier else None
        fitter = Fitter(
            schema, self.prepared, scratch, train.parts, assignment, fit_pilot, kept, warm_start
        )
        self.on_stage("Shuffling, and drawing the evaluation sample")
        writer = WritePipeline(fitter, sampler, given.parts)
        writer.run(self.beam_arguments)
        return Manifest(
            settings=provenance.preparation_settings(self.job),
            sources={role: wait() for role, wait in sources.items()},
            table=writer.schema,
            statistics=fitter.fitted.statistics,
            rows=RowCounts(
                train=train_rows,
                eval=eval_rows,
                sample=min(job.eval.sample_size, eval_rows),
                unlabelled=train.unlabelled + given.unlabelled,
                validation=earlier.rows.validation if earlier else assignment.validation,
            ),
            shard_rows=earlier.shard_rows if earlier else writer.shard_rows,
            split=assignment.splitter.split if assignment.splitter else None,
            group=job.eval.group,
            start=earlier.start if earlier else None,
            eval_files=len(pool.parts),
            **sampler.manifest_fields(pool.binned),
        )
