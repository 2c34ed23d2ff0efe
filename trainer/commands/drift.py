from typing import Annotated

from typer import Exit, Option

from trainer.commands import options, terminal

_DRIFTED = 3  # 1 is an error, and 2 a mistake in the command line.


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
    options.only_run_exports()
    from trainer.prediction.predict import monitor_files

    reading = options.reading(columns, date_format, decimal, encoding)
    monitor = monitor_files(model, data, reading, ignore or [])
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
    raise Exit(_DRIFTED)
