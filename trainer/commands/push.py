import os
from typing import Annotated

from typer import Option

from estrata import storage
from trainer.commands import options, terminal
from trainer.wording import short_path


def push(
    job_dir: options.JobDir,
    to: Annotated[str, Option(metavar="BASE_PATH", help="The folder of numbered versions.")],
    force: Annotated[
        bool, Option("--force", help="Skip the comparison with the live version.")
    ] = False,
) -> None:
    """Check a job's model, and make it the next version that a server loads."""
    options.quiet_tensorflow()
    from trainer.runs.ship import push_job

    base_path = storage.absolute(to)
    pushed = push_job(job_dir, base_path, force, terminal.show_comparison)
    where = short_path(os.path.join(base_path, str(pushed.version)))
    terminal.say(f"Pushed to {where}" if pushed.is_new else f"{where} is this model already.")
