"""A search with no partition: trials of the job's own model, and then a run of the best.

Trials are judged on the job's validation rows, so the evaluation rows have no part in the choice.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.errors import DataError
from trainer.data.manifest import Prepared
from trainer.data.stored import training_rows
from trainer.job import validate
from trainer.prediction.tables import write_output
from trainer.runs.folder import JobFolder
from trainer.runs.unused_settings import idle_in_tuning, refuse_idle
from trainer.search import space
from trainer.settings import Job

TRIALS = "trials.csv"
_NOTE = "tuning.json"
_MOST_CELLS = 10_000_000
_WIDTHS = (32, 256)
# Calls a function with some arguments, here or on a cluster.
Call = Callable[..., Any]
Tried = dict[str, Any]


def _as_run(job: Job) -> Job:
    """The job with what `search` says of its rows and its numbers put where `run` looks."""
    settings, search = job.model_dump(exclude_unset=True), job.search
    if search.time:
        settings["data"]["split"] = {"time": search.time, "from": search.split_date}
    if "scaling" in search.model_fields_set and not job.model.numbers:
        settings.setdefault("model", {})["numbers"] = search.scaling
    return validate(settings, "the job")


def _with(job: Job, settings: dict[str, dict[str, Any]]) -> Job:
    sections = {
        name: getattr(job, name).model_validate(getattr(job, name).model_dump() | values)
        for name, values in settings.items()
    }
    return job.model_copy(update=sections)


def _validation_losses(job: Job, job_dir: str) -> list[float]:
    from trainer.search.trials import Trial

    prepared = Prepared(job_dir)
    manifest = prepared.require_manifest()
    most = max(_MOST_CELLS // manifest.table.cells_per_row, 1000)
    rows = training_rows(prepared, manifest, most)
    is_held_out = np.arange(len(rows.records)) < manifest.rows.validation
    held_out = np.tile(is_held_out, (job.model.networks, 1))
    trial = Trial(job, manifest.table, manifest.statistics, rows, held_out)
    return list(map(float, trial.losses))


def _ask(study: Any, job: Job) -> tuple[Any, dict[str, dict[str, Any]]]:
    """What `search.space` leaves unsaid suits the job's model, not a partition's small one."""
    ranges = job.search.space
    if "width" not in ranges.model_fields_set:
        ranges = ranges.model_copy(update={"width": _WIDTHS})
    settings = space.suggest(asked := study.ask(), ranges)
    if "batch_size" not in ranges.model_fields_set:
        del settings["train"]["batch_size"]
    return asked, settings


def _compared(losses: list[float], defaults: list[float]) -> dict[str, float]:
    changes = np.subtract(losses, defaults)
    return {"loss": float(np.mean(losses)), "noise": float(changes.std() / len(changes) ** 0.5)}


def _best(trials: list[Tried]) -> int:
    """The defaults stay unless a trial beats them by more than its standard error."""
    defaults = np.nan_to_num(trials[0]["loss"], nan=np.inf)
    clear = [n for n, trial in enumerate(trials) if trial["loss"] + trial["noise"] < defaults]
    return min(clear, key=lambda number: trials[number]["loss"], default=0)


def _try_the_rest(folder: JobFolder, note: dict[str, Any], call: Call) -> None:
    """The sampler is seeded, so it asks again for the trials that the note already has."""
    job, trials = folder.job, note["trials"]
    study = space.study(job.seed, job.search.trials)
    for number in range(job.search.trials + 1):
        asked, settings = _ask(study, job) if number else (None, {})
        if number == len(trials):
            losses = call(_validation_losses, _with(job, settings), folder.path)
            defaults = note.setdefault("default_losses", losses)
            trials.append({"settings": settings, **_compared(losses, defaults)})
            storage.write_json(folder.ledger.path(_NOTE), note)
            name = f"Trial {number} of {job.search.trials}" if number else "The defaults"
            folder.say(f"{name}: validation loss {trials[number]['loss']:.4g}")
        if asked:
            study.tell(asked, np.nan_to_num(trials[number]["loss"], nan=np.inf))


def _write_trials(folder: JobFolder, trials: list[Tried]) -> None:
    rows = [
        {
            "trial": number,
            "validation_loss": trial["loss"],
            "standard_error_of_change": trial["noise"],
            "chosen": number == _best(trials),
            "run_settings": json.dumps(trial["settings"]),
        }
        for number, trial in enumerate(trials)
    ]
    with folder.written.drafts() as drafts:
        write_output(os.path.join(drafts, TRIALS), pa.Table.from_pylist(rows).to_batches())
        folder.written.publish(drafts)


def _folder_of_best(folder: JobFolder, trials: list[Tried]) -> JobFolder:
    job = _with(folder.job, trials[_best(trials)]["settings"])
    return JobFolder(job, folder.path, folder.say, folder.beam_arguments)


def _call_here(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def tuned_folder(
    job: Job, job_dir: str, say: Callable[[str], None], restart: bool, call: Call = _call_here
) -> JobFolder:
    """Does the trials that are missing, and gives the folder in which to run the best."""
    refuse_idle(job, idle_in_tuning(job))
    folder = JobFolder(_as_run(job), job_dir, say)
    shaping = {"search", "train", "model"}
    settings = folder.job.model_dump(mode="json", include=shaping, exclude_defaults=True)
    note = None if restart else storage.read_json(folder.ledger.path(_NOTE))
    if not isinstance(note, dict) or note.get("settings") != settings:
        note = {"settings": settings, "trials": []}
    is_done = len(note["trials"]) > folder.job.search.trials
    if is_done and (best := _folder_of_best(folder, note["trials"])).is_ready():
        return best
    if not folder.is_ready():  # Any trials were on other data.
        note = {"settings": settings, "trials": []}
    with folder.owned():
        folder.written.require_free([TRIALS])
        folder.reconcile(restart)
        storage.write_json(folder.ledger.path(_NOTE), note)
        if not folder.prepare().rows.validation:
            raise DataError("There are too few training rows to set any aside for judging trials.")
        _try_the_rest(folder, note, call)
        _write_trials(folder, note["trials"])
    best = _folder_of_best(folder, note["trials"])
    chosen = note["trials"][_best(note["trials"])]["settings"]
    folder.say(f"Chose {json.dumps(chosen)}" if chosen else "No trial clearly beat the defaults.")
    return best
