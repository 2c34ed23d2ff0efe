import itertools
import os
from typing import Annotated, Any

from typer import Argument, Option

from estrata import storage
from estrata.errors import JobError
from estrata.formatting import short_path
from estrata.prediction.threads import claim_thread_pools
from trainer.commands import options, terminal
from trainer.commands.comparison import show_comparison


def _label_map(text: str) -> dict[str, str]:
    import pydantic

    try:
        return pydantic.TypeAdapter(dict[str, str]).validate_json(text)
    except pydantic.ValidationError:
        raise JobError(f'--label-map takes JSON such as {{"yes.": "yes"}}, not {text!r}.') from None


def _show_new_data(result: dict[str, Any], against: str | None) -> None:
    rows = result["rows"]
    terminal.show_metrics(result)
    left_out = f"; {rows['unlabelled']:,} more have no label" if rows["unlabelled"] else ""
    terminal.say(f"Evaluated all {rows['eval']:,} labelled rows{left_out}.")
    if against:
        show_comparison(f"This job's model, compared with {against}", result)
        if rows["compared"] < rows["eval"]:
            terminal.say(f"The comparison is on {rows['compared']:,} of them, taken at random.")


def evaluate(
    job_dir: options.JobDir,
    rest: Annotated[
        list[str] | None,
        Argument(metavar="[FILES] [-- BEAM_OPTIONS]", help="More --data files, and Beam options."),
    ] = None,
    full: Annotated[bool, Option("--full", help="Use every evaluation row.")] = False,
    against: Annotated[
        str | None,
        Option(metavar="SAVED_MODEL", help="Compare with another export on the same rows."),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="FILES", help="Evaluate on these labelled files, globs or folders."),
    ] = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="A new JSON file for the metrics of --data."),
    ] = None,
    label_map: Annotated[
        str | None, Option(metavar="JSON", help="Map label values to the training classes.")
    ] = None,
    columns: options.Columns = None,
    date_format: options.DateFormat = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
) -> None:
    """Evaluate a finished job's export."""
    # The shell expands `--data *.csv` into several words.
    words = rest or []
    more_files = list(itertools.takewhile(lambda w: not w.startswith("-"), words)) if data else []
    beam_options = words[len(more_files) :]
    read_options = options.read_options(columns, date_format, decimal, encoding)
    data_flags = [*read_options, *options.given(output=output, label_map=label_map)]
    if data_flags and not data:
        raise JobError(f"--{data_flags[0].replace('_', '-')} applies to --data only.")
    if against and full and not data:
        raise JobError("--against compares on the sample, so it cannot be used with --full.")
    if beam_options and not full and not data:
        raise JobError(f"Beam options ({beam_options[0]}) apply to --full and --data only.")
    if output and storage.exists(output):
        raise JobError(f"{output} exists already. Choose another --output.")
    claim_thread_pools()
    from trainer.prediction.predict import find_export
    from trainer.runs.finished import FinishedRun
    from trainer.runs.results import FULL_RESULT

    run = FinishedRun(storage.absolute(job_dir))
    other_export = against and find_export(against)
    if data:
        files, labels = [*data, *more_files], _label_map(label_map or "{}")
        result = run.evaluate_files(files, other_export, read_options, labels, beam_options)
        _show_new_data(result, against)
        if output:
            storage.write_json(storage.absolute(output), result)
    elif other_export:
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
