"""A search with no partition: trials of the job's own model, and then a run of the best.

Trials are scored on the job's validation rows, so the evaluation rows have no part in the choice.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.errors import DataError
from estrata.prediction.output_files import write_output
from trainer.data.manifest import Prepared
from trainer.data.stored import training_rows
from trainer.job import validate
from trainer.runs.folder import JobFolder
from trainer.runs.unused_settings import reject_unused, unused_in_tuning
from trainer.search import space
from trainer.settings import Job

TRIALS = "trials.csv"
_STATE = "tuning.json"
_MAX_CELLS = 10_000_000
_DEFAULT_WIDTHS = (32, 256)
# Calls a function with some arguments, here or on a cluster.
Call = Callable[..., Any]
TrialRecord = dict[str, Any]


def _as_run_settings(job: Job) -> Job:
    """Copies the search's time split and scaling to `data.split` and `model.numbers`."""
    settings, search = job.model_dump(exclude_unset=True), job.search
    if search.time:
        settings["data"]["split"] = {"time": search.time, "from": search.split_date}
    if "scaling" in search.model_fields_set and not job.model.numbers:
        settings.setdefault("model", {})["numbers"] = search.scaling
    return validate(settings, "the job")


def _with_settings(job: Job, settings: dict[str, dict[str, Any]]) -> Job:
    sections = {
        name: getattr(job, name).model_validate(getattr(job, name).model_dump() | values)
        for name, values in settings.items()
    }
    return job.model_copy(update=sections)


def _validation_losses(job: Job, job_dir: str) -> list[float]:
    from trainer.search.trials import Trial

    prepared = Prepared(job_dir)
    manifest = prepared.require_manifest()
    max_rows = max(_MAX_CELLS // manifest.table.cells_per_row, 1000)
    rows = training_rows(prepared, manifest, max_rows)
    is_held_out = np.arange(len(rows.records)) < manifest.rows.validation
    held_out = np.tile(is_held_out, (job.model.networks, 1))
    trial = Trial(job, manifest.table, manifest.statistics, rows, held_out)
    return list(map(float, trial.losses))


def _ask(study: Any, job: Job) -> tuple[Any, dict[str, dict[str, Any]]]:
    """Draws a trial. Overrides the default width and batch size, which suit small partitions."""
    ranges = job.search.space
    if "width" not in ranges.model_fields_set:
        ranges = ranges.model_copy(update={"width": _DEFAULT_WIDTHS})
    settings = space.suggest(optuna_trial := study.ask(), ranges)
    if "batch_size" not in ranges.model_fields_set:
        del settings["train"]["batch_size"]
    return optuna_trial, settings


def _compare(losses: list[float], defaults: list[float]) -> dict[str, float]:
    """Returns the mean loss, and the standard error of its change from the defaults' loss."""
    changes = np.subtract(losses, defaults)
    return {"loss": float(np.mean(losses)), "noise": float(changes.std() / len(changes) ** 0.5)}


def _best_trial(trials: list[TrialRecord]) -> int:
    """Returns the best trial that beats the defaults by over a standard error, or 0 (defaults)."""
    defaults = np.nan_to_num(trials[0]["loss"], nan=np.inf)
    better = [n for n, trial in enumerate(trials) if trial["loss"] + trial["noise"] < defaults]
    return min(better, key=lambda number: trials[number]["loss"], default=0)


def _run_missing_trials(folder: JobFolder, state: dict[str, Any], call: Call) -> None:
    """Replays the recorded trials to the seeded sampler, and runs the rest."""
    job, trials = folder.job, state["trials"]
    study = space.create_study(job.seed, job.search.trials)
    for number in range(job.search.trials + 1):
        optuna_trial, settings = _ask(study, job) if number else (None, {})
        if number == len(trials):
            losses = call(_validation_losses, _with_settings(job, settings), folder.path)
            defaults = state.setdefault("default_losses", losses)
            trials.append({"settings": settings, **_compare(losses, defaults)})
            storage.write_json(folder.ledger.path(_STATE), state)
            name = f"Trial {number} of {job.search.trials}" if number else "The defaults"
            folder.say(f"{name}: validation loss {trials[number]['loss']:.4g}")
        if optuna_trial:
            study.tell(optuna_trial, np.nan_to_num(trials[number]["loss"], nan=np.inf))


def _write_trials(folder: JobFolder, trials: list[TrialRecord]) -> None:
    rows = [
        {
            "trial": number,
            "validation_loss": trial["loss"],
            "standard_error_of_change": trial["noise"],
            "chosen": number == _best_trial(trials),
            "run_settings": json.dumps(trial["settings"]),
        }
        for number, trial in enumerate(trials)
    ]
    with folder.written.drafts() as drafts:
        write_output(os.path.join(drafts, TRIALS), pa.Table.from_pylist(rows).to_batches())
        folder.written.publish(drafts)


def _folder_for_best(folder: JobFolder, trials: list[TrialRecord]) -> JobFolder:
    job = _with_settings(folder.job, trials[_best_trial(trials)]["settings"])
    return JobFolder(job, folder.path, folder.say, folder.beam_arguments)


def _call_here(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def tune(
    job: Job, job_dir: str, say: Callable[[str], None], restart: bool, call: Call = _call_here
) -> JobFolder:
    """Runs any missing trials, and returns the job folder with the best trial's settings."""
    reject_unused(job, unused_in_tuning(job))
    folder = JobFolder(_as_run_settings(job), job_dir, say)
    sections = {"search", "train", "model"}
    settings = folder.job.model_dump(mode="json", include=sections, exclude_defaults=True)
    state = None if restart else storage.read_json(folder.ledger.path(_STATE))
    if not isinstance(state, dict) or state.get("settings") != settings:
        state = {"settings": settings, "trials": []}
    is_done = len(state["trials"]) > folder.job.search.trials
    if is_done and (best := _folder_for_best(folder, state["trials"])).is_ready():
        return best
    if not folder.is_ready():  # Any recorded trials used other data.
        state = {"settings": settings, "trials": []}
    with folder.owned():
        folder.written.require_free([TRIALS])
        folder.reconcile(restart)
        storage.write_json(folder.ledger.path(_STATE), state)
        if not folder.prepare().rows.validation:
            raise DataError("There are too few training rows to hold any out for scoring trials.")
        _run_missing_trials(folder, state, call)
        _write_trials(folder, state["trials"])
    best = _folder_for_best(folder, state["trials"])
    chosen = state["trials"][_best_trial(state["trials"])]["settings"]
    folder.say(f"Chose {json.dumps(chosen)}" if chosen else "No trial clearly beat the defaults.")
    return best
