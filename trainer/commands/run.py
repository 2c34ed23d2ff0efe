"""The commands that prepare and train a job."""

from typing import Annotated

from typer import Option

from estrata import storage
from estrata.errors import JobError
from estrata.formatting import number, short_path
from estrata.process.extras import require
from trainer.commands import options, terminal


def prepare(
    job_file: options.JobFile,
    job_dir: options.JobDir,
    beam_options: options.BeamOptions = None,
    overrides: options.Overrides = None,
    restart: options.Restart = False,
) -> None:
    """Prepare a job's data without training, on any Beam runner."""
    from trainer.job import load_job
    from trainer.runs.folder import JobFolder
    from trainer.runs.run import prepare_job

    job = load_job(job_file, overrides or [])
    prepare_job(JobFolder(job, job_dir, terminal.say, beam_options or []), restart)


def run(
    job_file: options.JobFile,
    job_dir: options.JobDir,
    workers: options.Workers = 0,
    ps: options.Ps = 0,
    engine: options.EngineName = "local",
    address: options.Address = None,
    overrides: options.Overrides = None,
    restart: options.Restart = False,
) -> None:
    """Prepare, train, evaluate and export. Run it again to resume."""
    from estrata.engines import Engine
    from estrata.engines.layout import Layout
    from trainer.commands.training_progress import show_training
    from trainer.job import load_job
    from trainer.runs.folder import JobFolder
    from trainer.runs.run import run_job

    job = load_job(job_file, overrides or [])
    folder, layout = JobFolder(job, job_dir, terminal.say), Layout(workers, ps)
    result = run_job(folder, layout, Engine(engine, address), restart, show_training)
    terminal.show_result(result)
    terminal.show_next_steps(result, job_dir, (job.data.eval or job.data.train)[0])


def search(
    job_file: options.JobFile,
    job_dir: options.JobDir,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler. By default, local processes.")
    ] = None,
    overrides: options.Overrides = None,
    restart: options.Restart = False,
) -> None:
    """Tune hyperparameters, per partition if search.partition is set. Run it again to resume."""
    for module in ("distributed", "optuna", "xarray"):
        require(module, "search")
    from estrata.engines import Engine
    from estrata.engines.layout import Layout
    from trainer.commands.training_progress import show_training
    from trainer.job import load_job
    from trainer.runs.partitions import read_index
    from trainer.runs.run import run_job
    from trainer.search.driver import dask_executor, run_search
    from trainer.search.tuning import tune

    job, job_dir = load_job(job_file, overrides or []), storage.absolute(job_dir)
    # Backward compatibility: 0.1.0 indexed every search, so those resume as partitioned ones.
    if not job.search.partition and read_index(job_dir) is None:
        if scheduler:
            with dask_executor(scheduler) as call:
                folder = tune(job, job_dir, terminal.say, restart, call)
        else:
            folder = tune(job, job_dir, terminal.say, restart)
        result = run_job(
            folder, Layout(workers=0, ps=0), Engine(), restart=False, show_progress=show_training
        )
        terminal.show_result(result)
        terminal.show_next_steps(result, job_dir, (job.data.eval or job.data.train)[0])
        return
    if restart:
        raise JobError("A partitioned search cannot use --restart. Choose another --job-dir.")
    medians = run_search(job, job_dir, scheduler, terminal.say)
    rows = [[name, *map(number, medians[name])] for name in medians]
    terminal.show_table(["median over partitions", *medians.index], rows)
    terminal.say(f"Results: {short_path(job_dir)}/results.csv, results.nc and report.html")
