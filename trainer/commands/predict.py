"""The commands that run an export on new rows."""

from typing import Annotated

from typer import Argument, Option

from estrata.prediction.threads import claim_thread_pools
from trainer.commands import options, terminal

_Keep = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="An input column to copy to the output.")
]


def predict(
    model: options.Model,
    data: options.Data,
    output: Annotated[
        str,
        Option("--output", "-o", metavar="FILE", help="A .csv or .parquet file, or - for stdout."),
    ] = "predictions.csv",
    keep: _Keep = None,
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
    rows = predict(model, data, output, reading, terminal.warn, signature, keep=keep or [])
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
    keep: _Keep = None,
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
        model,
        [data],
        output,
        file_format,
        reading,
        beam_options or [],
        terminal.warn,
        signature,
        keep or [],
    )
    terminal.say(f"Wrote {files:,} files to {output}")
