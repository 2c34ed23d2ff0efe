"""`estrata run`: prepares a job, runs its roles, and shows how it is going."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from estrata import storage
from estrata.engines import Engine
from estrata.engines.layout import Layout
from estrata.engines.supervisor import RoleFailedError
from estrata.errors import EstrataError
from trainer.commands import terminal
from trainer.errors import disk_full
from trainer.job import Job
from trainer.runs.folder import JobFolder, require_result
from trainer.runs.tracking import Tracker

# Unlike `-m`, this keeps a package called `trainer` in the working folder from hiding ours.
_TASK = [
    sys.executable,
    "-c",
    "import sys; sys.path.append(sys.path.pop(0)); from trainer.task import main; sys.exit(main())",
]


def prepare_job(
    job: Job, job_dir: str, beam_arguments: Sequence[str] = (), restart: bool = False
) -> None:
    folder = JobFolder(job, job_dir)
    if folder.is_ready() and not restart:
        terminal.say("Already prepared.")
    else:
        with folder.owned():
            folder.reconcile(restart, terminal.say, beam_arguments)
            folder.prepare(beam_arguments, terminal.say)
    terminal.show_data(folder.prepared.require_manifest())


def run_job(
    job: Job,
    job_dir: str,
    layout: Layout = Layout(),
    restart: bool = False,
    engine: Engine = Engine(),
) -> dict[str, Any]:
    """Runs a job to its end, or resumes it, and returns what `result.json` holds."""
    folder = JobFolder(job, job_dir)
    engine.check()
    tracker = Tracker(job, folder.path) if job.tracking else None
    if not restart and (result := folder.result()):
        terminal.say("This run is already complete.")
        if tracker:
            tracker.finish(result)
        return result
    command = [*_TASK, "--job", folder.settings_path, "--job-dir", folder.path, "--launched"]
    logs = (
        tempfile.mkdtemp(prefix="estrata-")
        if storage.is_remote(folder.path)
        else os.path.join(folder.path, "logs")
    )
    with folder.owned(), terminal.TrainingProgress(folder.ledger) as progress:
        folder.require_room_to_train(layout.roles)
        folder.reconcile(restart, terminal.say)
        if folder.result():  # What changed needs no role, so the run is complete again.
            return run_job(job, job_dir, layout, engine=engine)
        folder.open_logs(layout.roles)

        def prepare() -> None:
            terminal.show_data(folder.prepare(on_stage=terminal.say))
            terminal.say(
                f"Training with {', '.join(map(str, layout.roles))}; logs are in "
                f"{terminal.short_path(logs)}"
            )

        def tick() -> None:
            progress.refresh()
            if tracker:
                tracker.follow()

        try:
            # Local roles import TensorFlow while the data is prepared.
            with tracker.running() if tracker else contextlib.nullcontext():
                engine.launch(
                    command, layout, logs, on_start=prepare, on_tick=tick, on_event=terminal.say
                )
        except RoleFailedError as failure:
            # On a full disk, TensorFlow can fail in ways that do not name the cause.
            is_full = (
                not storage.is_remote(folder.path) and shutil.disk_usage(folder.path).free < 1 << 16
            )
            if is_full:
                raise disk_full(folder.path) from None
            if failure.explanation:
                raise EstrataError(failure.explanation) from None
            raise
    result = require_result(folder.path)
    if tracker:
        tracker.finish(result)
    return result


def launch_script(
    command: Sequence[str], layout: Layout, log_dir: str | None, max_restarts: int, engine: Engine
) -> None:
    engine.check()
    logs = storage.absolute(log_dir or tempfile.mkdtemp(prefix="estrata-"))
    terminal.say(
        f"Starting {', '.join(map(str, layout.roles))}; logs are in {terminal.short_path(logs)}"
    )
    engine.launch(
        command, layout, logs, max_restarts, on_event=terminal.say, on_chief_output=terminal.say
    )
    terminal.say("Every role has finished.")
