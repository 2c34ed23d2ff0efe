"""The commands that run an export on new rows."""

from typing import Annotated

from typer import Argument, Exit, Option

from estrata.prediction.threads import claim_thread_pools
from trainer.commands import options, terminal

_DRIFT_EXIT_CODE = 3  # 1 means an error, and 2 a bad command line.


def predict(
    model: options.Model,
    data: options.Data,
    output: Annotated[
        str,
        Option("--output", "-o", metavar="FILE", help="A .csv or .parquet file, or - for stdout."),
    ] = "predictions.csv",
    signature: options.Signature = None,
    columns: options.Columns = None,
    date_format: options.DateFormat = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
) -> None:
    """Predict every row of a file, in order."""
    claim_thread_pools()
    from trainer.prediction.predict import predict

    reading = options.read_options(columns, date_format, decimal, encoding)
    rows = predict(model, data, output, reading, terminal.warn, signature)
    if output != "-":
        terminal.say(f"Wrote {rows:,} predictions to {output}")


def batch_predict(
    model: options.Model,
    data: Annotated[str, Argument(metavar="DATA", help="A file, glob or folder.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="DIR", help="A new folder for the predictions.")
    ],
    beam_options: options.BeamOptions = None,
    file_format: Annotated[
        str, Option("--format", metavar="csv|parquet", help="The output format.")
    ] = "csv",
    signature: options.Signature = None,
    columns: options.Columns = None,
    date_format: options.DateFormat = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
) -> None:
    """Predict with Beam, for data too large for one machine."""
    claim_thread_pools()
    from trainer.prediction.batch import batch_predict

    reading = options.read_options(columns, date_format, decimal, encoding)
    files = batch_predict(
        model, [data], output, file_format, reading, beam_options or [], terminal.warn, signature
    )
    terminal.say(f"Wrote {files:,} files to {output}")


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
    from trainer.prediction.predict import monitor_files

    reading = options.read_options(columns, date_format, decimal, encoding)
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
    raise Exit(_DRIFT_EXIT_CODE)
