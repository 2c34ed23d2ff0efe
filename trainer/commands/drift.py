"""`estrata drift`."""

from typing import Annotated

from typer import Exit, Option

from estrata.errors import JobError
from estrata.prediction.threads import claim_thread_pools
from trainer.commands import options, terminal

_DRIFT_EXIT_CODE = 3  # 1 means an error, and 2 a bad command line.


def drift(
    model: options.Model,
    data: options.Data,
    reference: options.Reference = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column that is expected to change.")
    ] = None,
    signature: options.Signature = None,
    columns: options.Columns = None,
    date_format: options.DateFormat = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
) -> None:
    """Compare new rows with a model's training rows. Exits with 3 if a column has drifted."""
    reading = options.read_options(columns, date_format, decimal, encoding)
    if signature and not reference:
        raise JobError("--signature applies to --reference only.")
    claim_thread_pools()
    from estrata.model_analysis.drift import Drift, compare_files
    from estrata.prediction.saved_model_predictor import SavedModelPredictor
    from trainer.prediction.drift_monitor import monitor_files
    from trainer.prediction.predict import find_export

    if reference:
        predictor = SavedModelPredictor(find_export(model), signature)
        found = compare_files(predictor, data, reference, reading, ignore or [], terminal.warn)
    else:
        monitor = monitor_files(find_export(model), data, reading, ignore or [])
        sample = monitor.sample
        found = Drift(monitor.changes(), len(monitor.outlines), sample.kept_rows, sample.rows)
    rows = f"{found.rows:,} rows"
    if found.compared_rows < found.rows:
        rows = f"a random {found.compared_rows:,} of {rows}"
    compared = f"{found.columns:,} columns, judged on {rows}"
    if not found.changes:
        terminal.say(f"No drift in {compared}.")
        return
    terminal.say(f"Drift in {len(found.changes):,} of {compared}:")
    for change in found.changes:
        terminal.say(f"  {change}")
    raise Exit(_DRIFT_EXIT_CODE)
