"""The steps of a run, shared by `estrata run` and by cloud replicas."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

from estrata import storage
from estrata.engines import Engine
from estrata.engines.layout import Layout
from estrata.engines.supervisor import RoleFailedError
from estrata.engines.work import Listener, Work
from estrata.errors import EstrataError, JobError, disk_full
from estrata.formatting import short_path
from estrata.lifecycle.coordination.ledger import Ledger
from trainer.data.advice import values_in_export
from trainer.data.manifest import Manifest
from trainer.runs.folder import JobFolder
from trainer.runs.recognition import is_report
from trainer.runs.results import REPORT, RESULT, require_result
from trainer.runs.tracking import Tracker

# Moves the working folder to the end of sys.path, so a user's `trainer` cannot shadow ours.
_ROLE_COMMAND = [
    sys.executable,
    "-c",
    "import sys; sys.path.append(sys.path.pop(0)); import estrata.process.own_packages; "
    "from trainer.task import main; sys.exit(main())",
]
Tick = Callable[[], None]


def _describe(manifest: Manifest) -> str:
    schema, rows = manifest.table, manifest.rows
    text = f"{schema.eval_task}, from {len(schema.features)} columns\n"
    text += f"{rows.train:,} training rows, "
    text += f"{rows.eval:,} evaluation rows ({rows.sample:,} in the sample)"
    if rows.unlabelled:
        text += f"; {rows.unlabelled:,} rows have no label and are left out"
    if start := manifest.start:
        text += f"\nContinuing from {short_path(start.folder)}"
        if start.learnt_rows:
            text += f", which has learnt {start.learnt_rows:,} of the training rows already"
    stored_values = values_in_export(schema, manifest.statistics)
    return "\n".join([text, manifest.stated_split["description"], *stored_values])


def prepare_job(folder: JobFolder, restart: bool) -> None:
    if folder.is_ready() and not restart:
        folder.say("Already prepared.")
    else:
        with folder.owned():
            folder.reconcile(restart)
            folder.prepare()
    folder.say(_describe(folder.prepared.require_manifest()))


def write_result(job_dir: str, result: dict[str, Any], report: bytes) -> None:
    # Check again, since someone may have put a file here during training.
    for name in [RESULT] if is_report(job_dir) else [RESULT, REPORT]:
        if storage.exists(path := os.path.join(job_dir, name)):
            raise JobError(f"{path} is not estrata's. Move it away and run the command again.")
    storage.write_bytes(os.path.join(job_dir, REPORT), report)
    storage.write_json(os.path.join(job_dir, RESULT), result)


def complete(
    folder: JobFolder,
    train: Callable[[Tick], None],
    restart: bool = False,
    logged_roles: Iterable[object] = (),
) -> dict[str, Any]:
    """Runs the steps that the folder still lacks, and returns what `result.json` holds.

    `train` prepares the data and trains. It may call its argument to keep MLflow up to date.
    """
    tracker = Tracker(folder.job, folder.path) if folder.job.tracking else None
    result = None if restart else folder.result()
    if not result:
        with folder.owned():
            folder.check_training_paths(logged_roles)
            folder.reconcile(restart)
            if not (result := folder.result()):  # Reconciling may keep the result.
                with tracker.running() if tracker else contextlib.nullcontext():
                    train(tracker.log_progress if tracker else lambda: None)
    if result:
        folder.say("This run is already complete.")
    else:
        result = require_result(folder.path)
    if tracker:
        tracker.finish(result)
    return result


def run_job(
    folder: JobFolder,
    layout: Layout,
    engine: Engine,
    restart: bool,
    show_progress: Callable[[Ledger], contextlib.AbstractContextManager[None]],
) -> dict[str, Any]:
    """Launches a job's roles inside `show_progress`, and returns what `result.json` holds."""
    engine.check()
    say, is_remote = folder.say, storage.is_remote(folder.path)
    arguments = ["--job", folder.settings_path, "--job-dir", folder.path, "--launched"]

    def launch(on_tick: Tick) -> None:
        logs = tempfile.mkdtemp(prefix="estrata-") if is_remote else f"{folder.path}/logs"

        def prepare() -> None:  # Local roles import TensorFlow meanwhile.
            say(_describe(folder.prepare()))
            roles = ", ".join(map(str, layout.roles))
            say(f"Training with {roles}; logs are in {short_path(logs)}")

        try:
            with show_progress(folder.ledger):
                work = Work([*_ROLE_COMMAND, *arguments], layout, logs, shared_folder=folder.path)
                engine.launch(work, Listener(on_start=prepare, on_tick=on_tick, on_event=say))
        except RoleFailedError as failure:
            # On a full disk, TensorFlow can fail in ways that do not name the cause.
            if not is_remote and shutil.disk_usage(folder.path).free < 1 << 16:
                raise disk_full(folder.path) from None
            if failure.explanation:
                raise EstrataError(failure.explanation) from None
            raise

    return complete(folder, launch, restart, layout.roles)
