"""`estrata drift`."""

from typing import Annotated

from typer import Exit, Option

from estrata.prediction.threads import claim_thread_pools
from trainer.commands import options, terminal

_DRIFT_EXIT_CODE = 3  # 1 means an error, and 2 a bad command line.


def drift(
    model: options.Model,
    data: options.Data,
    ignore: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column that is expected to change.")
    ] = None,
    columns: options.Columns = None,
    date_format: options.DateFormat = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
) -> None:
    """Compare new rows with an export's training rows. Exits with 3 if a column has drifted."""
    claim_thread_pools()
    from trainer.prediction.drift_monitor import monitor_files
    from trainer.prediction.predict import find_export

    reading = options.read_options(columns, date_format, decimal, encoding)
    monitor = monitor_files(find_export(model), data, reading, ignore or [])
    rows = f"{monitor.rows:,} rows"
    if monitor.kept_rows < monitor.rows:
        rows = f"a random {monitor.kept_rows:,} of {rows}"
    compared = f"{len(monitor.outlines):,} columns, judged on {rows}"
    if not (changes := monitor.changes()):
        terminal.say(f"No drift in {compared}.")
        return
    terminal.say(f"Drift in {len(changes):,} of {compared}:")
    for change in changes:
        terminal.say(f"  {change}")
    raise Exit(_DRIFT_EXIT_CODE)
