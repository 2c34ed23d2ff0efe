from typing import Annotated

from typer import Option

from trainer.commands import options, terminal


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
    options.only_run_exports()
    from trainer.prediction.predict import predict

    reading = options.reading(columns, date_format, decimal, encoding)
    rows = predict(model, data, output, reading, terminal.warn, signature)
    if output != "-":
        terminal.say(f"Wrote {rows:,} predictions to {output}")
