"""`estrata evaluate`: on the sample, on every row, or against another export."""

import os
from collections.abc import Mapping, Sequence

from estrata import storage
from trainer.commands import terminal
from trainer.data.manifest import Prepared, read_parquet
from trainer.errors import JobError
from trainer.evaluation import scoring
from trainer.evaluation.estimates import Estimate
from trainer.evaluation.result import summarise
from trainer.job import load_job
from trainer.runs.folder import require_result
from trainer.runs.recognition import FULL_RESULT, SETTINGS


def show_comparison(changes: Mapping[str, Estimate]) -> None:
    terminal.show_table(
        ["metric", "change", "95% interval", "verdict"],
        (
            [
                name,
                terminal.number(change.value),
                terminal.interval(change._asdict()),
                scoring.verdict(name, change),
            ]
            for name, change in changes.items()
        ),
    )


def evaluate(job_dir: str, full: bool, against: str | None, beam_arguments: Sequence[str]) -> None:
    if against and full:
        raise JobError("--against compares on the sample, so it cannot be used with --full.")
    if beam_arguments and not full:
        raise JobError(f"Beam options ({beam_arguments[0]}) apply to --full only.")
    job_dir = storage.absolute(job_dir)
    relative = require_result(job_dir)["export_dir"]
    export_dir = os.path.join(job_dir, relative)
    job = load_job(os.path.join(job_dir, SETTINGS))
    if against:
        from trainer.prediction.predict import find_export

        changes = scoring.compare(job_dir, find_export(against), export_dir)
        terminal.say(f"This job's model, compared with {against} on the same rows:")
        show_comparison(changes)
    elif full:
        from trainer.evaluation.full import evaluate_fully

        result = evaluate_fully(job_dir, relative, job.eval.slices, beam_arguments)
        terminal.show_metrics(result)
        written = terminal.short_path(os.path.join(job_dir, FULL_RESULT))
        terminal.say(f"Evaluated all {result['rows']['eval']:,} rows; wrote {written}")
    else:
        prepared = Prepared(job_dir)
        manifest = prepared.require_manifest()
        sample = read_parquet(prepared.sample_path(final=True))
        outcomes = scoring.outcomes_of(export_dir, manifest.table, sample)
        terminal.show_metrics(summarise(job, manifest, sample, outcomes))
        terminal.say(f"From {manifest.rows.sample:,} of {manifest.rows.eval:,} evaluation rows.")
