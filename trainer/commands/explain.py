"""The command that explains single predictions."""

from typing import Annotated

from typer import Argument, Option

from estrata.prediction.threads import claim_thread_pools
from trainer.commands import options, terminal


def explain(
    model: options.Model,
    rows: Annotated[list[str], Argument(metavar="ROWS", help="Files of the rows to explain.")],
    file: Annotated[
        str, Option("-o", metavar="FILE", help="A .csv or .parquet file, or - for stdout.")
    ] = "explanations.csv",
    reference: Annotated[
        list[str] | None,
        Option(metavar="FILES", help="Typical rows to compare with. A job's export needs none."),
    ] = None,
    output: Annotated[
        str | None, Option(metavar="NAME", help="The output, class, or OUTPUT:CLASS to explain.")
    ] = None,
    signature: options.Signature = None,
    columns: options.Columns = None,
    date_format: options.DateFormat = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
) -> None:
    """Split each row's prediction among its inputs, as Shapley values."""
    claim_thread_pools()
    from trainer.prediction.explain import explain

    reading = options.read_options(columns, date_format, decimal, encoding)
    done = explain(model, rows, file, reading, reference or [], output, signature, terminal.warn)
    if file == "-":
        terminal.warn(f"Each row adds up to {done.target}.")
    else:
        terminal.say(f"Wrote {done.rows:,} explanations to {file}. Each adds up to {done.target}.")
