from typing import Annotated

from typer import Option

from trainer.commands import options, terminal
from trainer.commands.options import given

Names = list[str] | None


def init(
    data: options.Data,
    label: Annotated[
        list[str], Option(metavar="COLUMN", help="The column to predict; repeat it for several.")
    ],
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="The job file to write.")
    ] = "job.yaml",
    task: Annotated[
        str | None,
        Option(metavar="TASK", help="regression or classification. By default, inferred."),
    ] = None,
    key: Annotated[
        str | None, Option(metavar="COLUMN", help="An id column to copy to predictions.")
    ] = None,
    ignore: Annotated[Names, Option(metavar="COLUMN", help="A column to leave out.")] = None,
    kind: Annotated[Names, Option(metavar="COLUMN=KIND", help="Override a column's kind.")] = None,
    missing: options.Missing = None,
    columns: options.Columns = None,
    date_format: options.DateFormat = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    force: Annotated[bool, Option("--force", help="Replace an existing job file.")] = False,
) -> None:
    """Write a commented job file from the data."""
    from trainer.runs.job_template import write_job_file

    kinds = dict(pair.rpartition("=")[::2] for pair in kind or [])
    section = given(train=data, label=label, key=key, ignore=ignore, kinds=kinds, missing=missing)
    section |= options.read_options(columns, date_format, decimal, encoding)
    table = write_job_file(given(task=task, data=section), output, force)
    terminal.show_table(["column", "kind", "missing", "note"], table, numbers_from=4)
    terminal.say(f"Wrote {output}\nNext: {terminal.command('run', output, '--job-dir', 'run')}")
