from trainer.commands import options, terminal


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
