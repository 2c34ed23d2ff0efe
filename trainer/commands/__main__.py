"""The `estrata` command. It parses and calls; each command imports only what it needs."""

import io
import logging
import sys
import warnings
from typing import Annotated

import typer

import estrata
from cloudml.errors import CloudError
from estrata.process.startup import collect_garbage_less
from serving.errors import ServingError
from trainer.commands import shipping
from trainer.commands.options import (
    Address,
    BeamOptions,
    Columns,
    Data,
    DateFormat,
    Decimal,
    Encoding,
    EngineName,
    JobDir,
    JobFile,
    Model,
    Overrides,
    Ps,
    Restart,
    Workers,
    given,
    quiet_tensorflow,
)

app = typer.Typer(
    help="Train, evaluate and ship TensorFlow Estimator models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"estrata {estrata.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    # Beam and Google's clients warn, on import, about matters that the user cannot act on.
    logging.getLogger().setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module="google")


@app.command()
def init(
    data: Data,
    label: Annotated[
        list[str],
        typer.Option(metavar="COLUMN", help="The column to predict; repeat it for several."),
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", help="The job file to write.")
    ] = "job.yaml",
    task: Annotated[
        str | None, typer.Option(help="regression or classification; inferred if absent.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="An id to copy to predictions.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column to leave out.")
    ] = None,
    kind: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=KIND", help="Override a column's kind.")
    ] = None,
    missing: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Another spelling of a missing value.")
    ] = None,
    columns: Columns = None,
    date_format: DateFormat = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing job file.")] = False,
) -> None:
    """Write a commented job file from the data."""
    from trainer.commands import scaffold, terminal

    kinds = dict(pair.rpartition("=")[::2] for pair in kind or [])
    reading = given(
        columns=columns,
        date_format=date_format,
        decimal=decimal,
        encoding=encoding,
        missing=missing,
    )
    settings = given(
        task=task,
        data=given(train=data, label=label, key=key, ignore=ignore, kinds=kinds) | reading,
    )
    scaffold.write_job_file(settings, output, force)
    terminal.say(f"Wrote {output}\nNext: {terminal.command('run', output, '--job-dir', 'run')}")


@app.command()
def run(
    job_file: JobFile,
    job_dir: JobDir,
    workers: Workers = 0,
    ps: Ps = 0,
    engine: EngineName = "local",
    address: Address = None,
    overrides: Overrides = None,
    restart: Restart = False,
) -> None:
    """Prepare, train, evaluate and export. Run it again to resume."""
    from estrata.engines import Engine
    from estrata.engines.layout import Layout
    from trainer.commands import terminal
    from trainer.job import load_job
    from trainer.runs.run import run_job

    job = load_job(job_file, overrides or [])
    result = run_job(job, job_dir, Layout(workers, ps), restart, Engine(engine, address))
    terminal.show_result(result, job_dir, (job.data.eval or job.data.train)[0])


@app.command()
def launch(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND", help="Such as: python my_script.py")
    ],
    workers: Workers = 0,
    ps: Ps = 0,
    engine: EngineName = "local",
    address: Address = None,
    evaluator: Annotated[bool, typer.Option(help="Without one, the chief evaluates.")] = True,
    log_dir: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="For each role's log; a new temporary folder if absent."),
    ] = None,
    max_restarts: Annotated[
        int, typer.Option(min=0, help="How often a killed role is restarted.")
    ] = 3,
) -> None:
    """Run your own script once per role, under TF_CONFIG."""
    from estrata.engines import Engine
    from estrata.engines.layout import Layout
    from trainer.runs.run import launch_script

    launch_script(
        command, Layout(workers, ps, evaluator), log_dir, max_restarts, Engine(engine, address)
    )


@app.command()
def prepare(
    job_file: JobFile,
    job_dir: JobDir,
    beam_options: BeamOptions = None,
    overrides: Overrides = None,
    restart: Restart = False,
) -> None:
    """Only prepare the data, on any Beam runner."""
    from trainer.job import load_job
    from trainer.runs.run import prepare_job

    prepare_job(load_job(job_file, overrides or []), job_dir, beam_options or [], restart)


@app.command()
def evaluate(
    job_dir: JobDir,
    beam_options: BeamOptions = None,
    full: Annotated[
        bool, typer.Option("--full", help="Use every evaluation row, in Beam.")
    ] = False,
    against: Annotated[
        str | None,
        typer.Option(metavar="SAVED_MODEL", help="Compare with another export on the same rows."),
    ] = None,
) -> None:
    """Evaluate a finished job's export."""
    quiet_tensorflow()
    from trainer.commands.evaluate import evaluate

    evaluate(job_dir, full, against, beam_options or [])


@app.command()
def predict(
    model: Model,
    data: Data,
    output: Annotated[
        str,
        typer.Option("--output", "-o", help="A .csv or .parquet file, or - for standard output."),
    ] = "predictions.csv",
    columns: Columns = None,
    date_format: DateFormat = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
) -> None:
    """Predict every row of a file, in order."""
    quiet_tensorflow()
    from trainer.commands import terminal
    from trainer.prediction.predict import predict

    rows = predict(
        model,
        data,
        output,
        given(columns=columns, date_format=date_format, decimal=decimal, encoding=encoding),
    )
    if output != "-":
        terminal.say(f"Wrote {rows:,} predictions to {output}")


@app.command()
def search(
    job_file: JobFile,
    job_dir: JobDir,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="A Dask scheduler; local processes if absent."),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Tune one model for each partition of the data. Run it again to do what is missing."""
    quiet_tensorflow()
    from estrata.process.extras import require
    from trainer.job import load_job

    for module in ("distributed", "optuna", "xarray"):
        require(module, "search")
    from trainer.search.driver import run_search

    run_search(load_job(job_file, overrides or []), job_dir, scheduler)


app.add_typer(shipping.commands)
app.add_typer(shipping.cloud, name="cloud")


def main() -> None:
    collect_garbage_less()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot spell is no error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="estrata")
    except (estrata.EstrataError, ServingError, CloudError, OSError) as error:
        from trainer.commands.terminal import printable
        from trainer.errors import explain

        exit_code = getattr(error, "exit_code", 1)
        print("Error: " * (exit_code == 1) + printable(explain(error)), file=sys.stderr)
        sys.exit(exit_code)


if __name__ == "__main__":
    main()
