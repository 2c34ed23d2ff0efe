"""The commands that publish and serve versions of a model."""

import os
from typing import Annotated

from typer import Argument, Context, Option

import estrata
from estrata import storage
from estrata.errors import JobError
from estrata.formatting import short_path
from trainer.commands import terminal
from trainer.commands.comparison import show_comparison


def push(
    to: Annotated[str, Option(metavar="BASE_PATH", help="The folder of numbered versions.")],
    job_dir: Annotated[
        str | None, Option("--job-dir", metavar="DIR", help="A finished job, whose model to push.")
    ] = None,
    export: Annotated[
        str | None, Option(metavar="SAVED_MODEL", help="Any SavedModel, in place of a job's.")
    ] = None,
    require: Annotated[
        list[str] | None,
        Option(metavar="'auc>=0.8'", help="Refuse a model that misses this bound on a metric."),
    ] = None,
    force: Annotated[
        bool,
        Option("--force", help="Push a model that is worse than the live one or the baseline."),
    ] = False,
    allow_signature_change: Annotated[
        bool,
        Option("--allow-signature-change", help="Push a model that breaks the live one's clients."),
    ] = False,
) -> None:
    """Check a model, and publish it as the next served version."""
    if bool(job_dir) == bool(export):
        raise JobError("Name the model with either --job-dir or --export.")
    from estrata.evaluation.gate import Requirement

    requirements = list(map(Requirement.parse, require or []))
    from serving.push import push_export
    from trainer.prediction.predict import find_export
    from trainer.runs.push import Gate, push_job

    base_path, gate = storage.absolute(to), Gate(requirements, show_comparison, terminal.say)
    if job_dir:
        pushed = push_job(job_dir, base_path, allow_signature_change, None if force else gate)
    else:
        model = find_export(str(export))

        def judge(live: str | None) -> None:
            if not force:
                gate.judge_by_records(model, live)

        # As in 0.2.0, --force also lets an --export change its signature.
        is_forced = force or allow_signature_change
        pushed = push_export(model, base_path, is_forced, terminal.warn, judge)
    if force and pushed.is_new:
        terminal.say("Quality was not checked, because of --force.")
    where = short_path(os.path.join(base_path, str(pushed.version)))
    terminal.say(f"Pushed to {where}" if pushed.is_new else f"{where} is this model already.")


def rollback(
    base_path: Annotated[
        str, Argument(metavar="BASE_PATH", help="The folder of numbered versions.")
    ],
    version: Annotated[
        int | None,
        Option(
            metavar="N", help="The version to restore. By default, the one before the live one."
        ),
    ] = None,
) -> None:
    """Serve an earlier version again."""
    from serving.push import roll_back

    terminal.say("Restored version {} as version {}".format(*roll_back(base_path, version)))


def serve(context: Context) -> None:
    """Serve SavedModels locally, as TF Serving does."""
    from serving.server.main import serve

    serve(context.args, estrata.__version__)
