from typing import Annotated

from typer import Argument, Option

from trainer.commands import options, terminal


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
    options.only_run_exports()
    from trainer.prediction.batch import batch_predict

    reading = options.reading(columns, date_format, decimal, encoding)
    files = batch_predict(
        model, [data], output, file_format, reading, beam_options or [], terminal.warn, signature
    )
    terminal.say(f"Wrote {files:,} files to {output}")
