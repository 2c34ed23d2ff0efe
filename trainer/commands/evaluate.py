import os
from typing import Annotated

from typer import Option

from estrata import storage
from trainer.commands import options, terminal
from trainer.errors import JobError
from trainer.wording import short_path


def evaluate(
    job_dir: options.JobDir,
    beam_options: options.BeamOptions = None,
    full: Annotated[bool, Option("--full", help="Use every evaluation row, in Beam.")] = False,
    against: Annotated[
        str | None,
        Option(metavar="SAVED_MODEL", help="Compare with another export on the same rows."),
    ] = None,
) -> None:
    """Evaluate a finished job's export."""
    if against and full:
        raise JobError("--against compares on the sample, so it cannot be used with --full.")
    if beam_options and not full:
        raise JobError(f"Beam options ({beam_options[0]}) apply to --full only.")
    options.quiet_tensorflow()
    from trainer.prediction.predict import find_export
    from trainer.runs.finished import FinishedRun
    from trainer.runs.results import FULL_RESULT

    run = FinishedRun(storage.absolute(job_dir))
    if against:
        changes = run.compare(find_export(against))
        terminal.show_comparison(f"This job's model, compared with {against}", changes)
    elif full:
        result = run.evaluate_fully(beam_options or [])
        terminal.show_metrics(result)
        written = short_path(os.path.join(run.path, FULL_RESULT))
        terminal.say(f"Evaluated all {result['rows']['eval']:,} rows; wrote {written}")
    else:
        terminal.show_metrics(run.evaluate())
        rows = run.manifest.rows
        terminal.say(f"From {rows.sample:,} of {rows.eval:,} evaluation rows.")
