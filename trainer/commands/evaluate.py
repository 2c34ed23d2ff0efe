"""`estrata evaluate`, of any SavedModel or of a finished job."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument, Option

from estrata import storage
from estrata.errors import JobError
from estrata.formatting import short_path
from estrata.prediction.threads import claim_thread_pools
from trainer.commands import options, terminal
from trainer.commands.comparison import show_comparison

_ANY_MODEL = "`evaluate SAVED_MODEL`"


def _show_new_data(result: dict[str, Any], against: str | None) -> None:
    rows = result["rows"]
    terminal.show_metrics(result)
    terminal.say_rows(rows)
    if against:
        show_comparison(f"This job's model, compared with {against}", result)


def _evaluate_own_rows(
    job_dir: str, against: str | None, full: bool, beam_options: list[str]
) -> None:
    from trainer.prediction.predict import find_export
    from trainer.runs.finished import FinishedRun
    from trainer.runs.results import FULL_RESULT

    run = FinishedRun(storage.absolute(job_dir))
    if against:
        other_export = find_export(against)
        comparable = run.rows_to_compare(other_export)
        changes = run.compare(other_export, comparable.rows)
        show_comparison(f"This job's model, compared with {against}", changes)
        terminal.say(comparable.note)
    elif full:
        result = run.evaluate_fully(beam_options)
        terminal.show_metrics(result)
        written = short_path(os.path.join(run.path, FULL_RESULT))
        terminal.say(f"Evaluated all {result['rows']['eval']:,} rows; wrote {written}")
    else:
        terminal.show_metrics(run.evaluate())
        terminal.say(f"From {run.evaluated_rows:,} of {run.manifest.rows.eval:,} evaluation rows.")


def _refuse(flags: Mapping[str, Any], where: str) -> None:
    for name in options.given(**flags):
        raise JobError(f"--{name.replace('_', '-')} applies to {where} only.")


def evaluate(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[SAVED_MODEL] [-- BEAM_OPTIONS]",
            help="Any SavedModel, a folder of versions or a model_dir. Options for Beam follow --.",
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="FILES", help="Labelled files, globs or folders, or a sample's folder."),
    ] = None,
    label: options.Labels = None,
    slices: options.Slices = None,
    group: options.Group = None,
    weight: options.Weight = None,
    against: Annotated[
        str | None,
        Option(metavar="SAVED_MODEL", help="Compare with another model on the same rows."),
    ] = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="A new JSON file for the metrics of --data."),
    ] = None,
    reference: options.Reference = None,
    report: Annotated[str | None, Option(metavar="FILE", help="An HTML report to write.")] = None,
    mlflow: Annotated[
        str | None, Option(metavar="URI", help="Log the figures, the report and the model there.")
    ] = None,
    signature: options.Signature = None,
    task: options.Task = None,
    label_map: options.LabelMap = None,
    job_dir: Annotated[
        str | None, Option("--job-dir", metavar="DIR", help="A finished job, in place of a model.")
    ] = None,
    full: Annotated[bool, Option("--full", help="Use all of that job's evaluation rows.")] = False,
    columns: options.Columns = None,
    date_format: options.DateFormat = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
) -> None:
    """Evaluate any SavedModel on labelled files, or a finished job's export."""
    words, beam_options = options.split_beam_options(arguments)
    read_options = options.read_options(columns, date_format, decimal, encoding)
    if not job_dir and not (words and data):
        raise JobError("Name a SavedModel and its --data, or a finished job's --job-dir.")
    if output and storage.exists(output):
        raise JobError(f"{output} exists already. Choose another --output.")
    claim_thread_pools()
    from trainer.prediction.predict import find_export

    if not job_dir:
        _refuse({"full": full}, "--job-dir")
        from estrata.model_analysis.analysis import AnalysisOptions
        from trainer.commands.analysis import Destinations, run_analysis

        model, files = options.model_and_files(words, data or [])
        wanted = AnalysisOptions(
            label or (),
            options.crossed(slices),
            group,
            weight,
            signature,
            task,
            options.label_map(label_map),
            read_options,
            beam_options,
        )
        other = against and find_export(against)
        to = Destinations(output, report, mlflow)
        return run_analysis(find_export(model), files, wanted, other, reference or [], to)
    of_any_model = {"label": label, "slice": slices, "group": group, "weight": weight}
    _refuse({"reference": reference, "report": report, "mlflow": mlflow}, _ANY_MODEL)
    _refuse(of_any_model | {"signature": signature, "task": task}, _ANY_MODEL)
    if not data:
        _refuse(read_options | {"output": output, "label_map": label_map}, "--data")
        if against and full:
            raise JobError("--against compares on the sample, so it cannot be used with --full.")
        if arguments and not full:
            raise JobError(f"Beam options ({arguments[0]}) apply to --full and --data only.")
        return _evaluate_own_rows(job_dir, against, full, arguments or [])
    from trainer.runs.finished import FinishedRun

    result = FinishedRun(storage.absolute(job_dir)).evaluate_files(
        [*data, *words],  # The shell expands `--data *.csv` into several words.
        against and find_export(against),
        read_options,
        options.label_map(label_map),
        beam_options,
    )
    _show_new_data(result, against)
    if output:
        storage.write_json(storage.absolute(output), result)
