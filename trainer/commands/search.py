from typing import Annotated

from typer import Option

from estrata import storage
from estrata.process.extras import require
from trainer.commands import options, terminal
from trainer.wording import number, short_path


def search(
    job_file: options.JobFile,
    job_dir: options.JobDir,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler; local processes if absent.")
    ] = None,
    overrides: options.Overrides = None,
) -> None:
    """Tune one model for each partition of the data. Run it again to do what is missing."""
    options.quiet_tensorflow()
    for module in ("distributed", "optuna", "xarray"):
        require(module, "search")
    from trainer.job import load_job
    from trainer.search.driver import run_search

    job_dir = storage.absolute(job_dir)
    medians = run_search(load_job(job_file, overrides or []), job_dir, scheduler, terminal.say)
    rows = [[name, *map(number, medians[name])] for name in medians]
    terminal.show_table(["median over partitions", *medians.index], rows)
    terminal.say(f"Results: {short_path(job_dir)}/results.csv, results.nc and report.html")
