"""Turns a job's files into training shards, evaluation rows and a weighted sample."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence

from estrata.data.scratch import with_scratch
from estrata.errors import DataError, JobError
from trainer.data.manifest import Manifest, Prepared, RowCounts
from trainer.data.pipelines import Ingested, ingest
from trainer.data.preparation import provenance
from trainer.data.preparation.fitting import Fitter
from trainer.data.preparation.inference import infer_schema, read_labelled
from trainer.data.preparation.shards import ShardWriter
from trainer.data.preparation.split import SplitPipeline
from trainer.data.preparation.warm_start import WarmStart
from trainer.data.preparation.writing import WritePipeline
from trainer.data.sampler import Sampler
from trainer.data.schema import Schema
from trainer.data.splitting.folds import FOLDS
from trainer.settings import Job
from trainer.tasks.labels import Seen

_FEWEST_ROWS = 5


def _check_labels(schema: Schema, found: Ingested, where: str) -> None:
    names = ", ".join(repr(label.name) for label in schema.labels)
    if not found.rows and found.unlabelled:
        raise DataError(f"{where}: the label {names} is missing in all {found.unlabelled:,} rows.")
    if not found.rows:
        raise DataError(f"{where} has no rows.")


def _ingest_training(
    job: Job,
    paths: Sequence[str],
    folder: str,
    beam_arguments: Sequence[str],
    warm_start: WarmStart | None,
) -> tuple[Schema, Ingested]:
    where = _describe_files(paths)

    def infer(job: Job) -> Schema:
        schema = infer_schema(job, paths)
        return warm_start.adapt_features(job, schema) if warm_start else schema

    def read(schema: Schema) -> tuple[Ingested, Seen]:
        found = ingest(schema, paths, job.eval.slices, folder, beam_arguments)
        _check_labels(schema, found, where)
        return found, found.seen

    schema, found = read_labelled(job, where, infer, read)
    if warm_start:
        schema = warm_start.adapt_classes(schema)
    if found.rows < _FEWEST_ROWS:
        raise DataError(
            f"{where} has {found.rows} labelled rows; training needs at least {_FEWEST_ROWS}."
        )
    schema.label_reader.check_learnable(found.seen, where)
    schema.check_positive(job.data.positive)
    return schema.with_floors(found.seen), found


def _describe_files(paths: Sequence[str]) -> str:
    return paths[0] + (f" (and {len(paths) - 1} more)" if len(paths) > 1 else "")


def _ingest_again(
    job: Job, earlier: Manifest, paths: Sequence[str], folder: str, beam_arguments: Sequence[str]
) -> tuple[Schema, Ingested]:
    extras = {column.name: column for column in infer_schema(job, paths).extras}
    if earlier.split:  # The job file may no longer name the column.
        extras |= {c.name: c for c in earlier.table.extras if c.name == earlier.split.column}
    schema = earlier.table.model_copy(update={"extras": tuple(extras.values())})
    return schema, ingest(schema, paths, job.eval.slices, folder, beam_arguments)


def prepare(
    job: Job,
    prepared: Prepared,
    files: Mapping[str, Sequence[str]],
    beam_arguments: Sequence[str],
    on_stage: Callable[[str], None],
    earlier: Manifest | None = None,
    warm_start: WarmStart | None = None,
) -> Manifest:
    """Writes the prepared data, and returns its manifest for the caller to write.

    Args:
        files: The paths of the "train" and the "eval" files.
        on_stage: Called with a line of text as each stage begins.
        earlier: A trained model's manifest. Only the evaluation rows and the sample are written.
    """
    work = functools.partial(
        _prepare, job, prepared, files, beam_arguments, on_stage, earlier, warm_start
    )
    return with_scratch(work, prepared.scratch, [*files["train"], *files["eval"]], beam_arguments)


def _prepare(
    job: Job,
    prepared: Prepared,
    files: Mapping[str, Sequence[str]],
    beam_arguments: Sequence[str],
    on_stage: Callable[[str], None],
    earlier: Manifest | None,
    warm_start: WarmStart | None,
    scratch: str,
) -> Manifest:
    settings = provenance.preparation_settings(job)
    job = warm_start.adapt_job(job) if warm_start else job
    sources = {role: provenance.describe_in_background(paths) for role, paths in files.items()}
    on_stage(f"Reading {_describe_files(files['train'])}")
    folder = os.path.join(scratch, "train")
    if earlier:
        schema, train = _ingest_again(job, earlier, files["train"], folder, beam_arguments)
    else:
        schema, train = _ingest_training(job, files["train"], folder, beam_arguments, warm_start)
    given = Ingested()
    if files["eval"]:
        on_stage(f"Reading {_describe_files(files['eval'])}")
        folder = os.path.join(scratch, "eval")
        given = ingest(schema, files["eval"], job.eval.slices, folder, beam_arguments)
        _check_labels(schema, given, _describe_files(files["eval"]))
    split = SplitPipeline(job, schema, scratch, train, given, earlier, warm_start)
    assignment = split.run(beam_arguments)
    if assignment.folds:
        schema = schema.model_copy(update={"folds": FOLDS})
    held_out = assignment.held_out
    eval_rows, size = given.rows or held_out, job.eval.sample_size
    if earlier and (train.rows - held_out, eval_rows) != (earlier.rows.train, earlier.rows.eval):
        raise JobError(
            f"{_describe_files(files['train'])} now gives other rows than the model was trained "
            "on, so the sample cannot be drawn again. Add --restart to discard that run."
        )
    pool = given if files["eval"] else train
    shares = {
        name: {v: n / pool.rows for v, n in counts.items()} for name, counts in pool.counts.items()
    }
    sampler = Sampler.plan(job, schema, prepared, scratch, shares, eval_rows)
    fitter = Fitter(
        schema,
        prepared,
        scratch,
        train.parts,
        assignment,
        functools.partial(sampler.fit_pilot, schema),
        earlier.statistics if earlier else None,
        warm_start,
    )
    shards = ShardWriter(fitter)
    on_stage("Shuffling, and drawing the evaluation sample")
    WritePipeline(fitter, shards, sampler, given.parts).run(beam_arguments)
    return Manifest(
        settings=settings,
        sources={role: wait() for role, wait in sources.items()},
        table=shards.schema,
        statistics=fitter.fitted.statistics,
        rows=RowCounts(
            train=train.rows - held_out,
            eval=eval_rows,
            sample=min(size, eval_rows),
            unlabelled=train.unlabelled + given.unlabelled,
            validation=earlier.rows.validation if earlier else assignment.validation,
        ),
        shard_rows=earlier.shard_rows if earlier else shards.shard_rows,
        split=assignment.splitter.split if assignment.splitter else None,
        start=earlier.start if earlier else None,
        eval_files=len(pool.parts),
        **sampler.manifest_fields(pool.binned),
    )
