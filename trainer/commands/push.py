"""The commands that publish and serve versions of a model."""

import os
from typing import Annotated, Any, cast

from typer import Argument, Context, Option

import estrata
from estrata import storage
from estrata.errors import JobError
from estrata.formatting import short_path
from estrata.prediction.threads import claim_thread_pools
from trainer.commands import options, terminal
from trainer.commands.comparison import show_comparison


def push(
    to: Annotated[str, Option(metavar="BASE_PATH", help="The folder of numbered versions.")],
    arguments: options.BeamOptions = None,
    job_dir: Annotated[
        str | None, Option("--job-dir", metavar="DIR", help="A finished job, whose model to push.")
    ] = None,
    export: Annotated[
        str | None, Option(metavar="SAVED_MODEL", help="Any SavedModel, in place of a job's.")
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="FILES", help="Labelled files, or a sample, to judge an --export on."),
    ] = None,
    label: options.Labels = None,
    slices: options.Slices = None,
    group: options.Group = None,
    weight: options.Weight = None,
    require: Annotated[
        list[str] | None,
        Option(metavar="'auc>=0.8'", help="Refuse a model that misses this bound on a metric."),
    ] = None,
    force: Annotated[
        bool,
        Option("--force", help="Push a model whatever its quality."),
    ] = False,
    allow_signature_change: Annotated[
        bool,
        Option("--allow-signature-change", help="Push a model that breaks the live one's clients."),
    ] = False,
    signature: options.Signature = None,
    task: options.Task = None,
    label_map: options.LabelMap = None,
    columns: options.Columns = None,
    date_format: options.DateFormat = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
) -> None:
    """Check a model, and publish it as the next served version."""
    if bool(job_dir) == bool(export):
        raise JobError("Name the model with either --job-dir or --export.")
    if job_dir and data:
        raise JobError(f"--job-dir uses the job's own rows. For --data, give --export {job_dir}.")
    more_files, beam_options = options.split_beam_options(arguments)
    read_options = options.read_options(columns, date_format, decimal, encoding)
    if not data:
        measured = options.given(label=label, slice=slices, group=group, weight=weight, task=task)
        for name in (
            measured | options.given(signature=signature, label_map=label_map) | read_options
        ):
            raise JobError(f"--{name.replace('_', '-')} applies to --data only.")
        if arguments:
            raise JobError(f"{arguments[0]} applies to --data only.")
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

        def evaluate(against: str | None) -> Any:
            from estrata.model_analysis.analysis import AnalysisOptions, analyse

            wanted = AnalysisOptions(
                label or (),
                options.crossed(slices),
                group,
                weight,
                signature,
                cast(Any, task),  # AnalysisOptions checks it.
                options.label_map(label_map),
                read_options,
                beam_options,
            )
            return analyse(model, [*(data or ()), *more_files], wanted, against, terminal.warn)

        def judge(live: str | None) -> None:
            if force:
                return
            if data:
                gate.judge_on_rows(evaluate, live)
            else:
                gate.judge_by_records(model, live)

        if data:
            claim_thread_pools()
            for requirement in requirements:
                requirement.check_name([each.partition("=")[0] for each in label or ()])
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
