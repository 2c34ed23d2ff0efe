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
