"""Which settings would do nothing for a command, so that it can refuse them by name."""

from collections.abc import Iterable, Mapping

from estrata.errors import JobError
from trainer.settings import Eval, Job, Model, SplitBy
from trainer.tasks.deviance import Tweedie


def _idle_for_loss(job: Job) -> dict[str, str]:
    if job.model.loss == Tweedie.loss:
        return {}
    return {"model.tweedie_power": f"without model.loss: {Tweedie.loss}"}


def idle_in_training(job: Job) -> dict[str, str]:
    """Each setting that `run`, `prepare` and a replica would not use, with the reason."""
    idle = _idle_for_loss(job)
    if job.model.model_fn:
        built_in = [f"model.{n}" for n in Model.model_fields if n not in ("model_fn", "params")]
        why = "with model.model_fn, whose own settings go in model.params"
        idle |= dict.fromkeys(built_in, why)
        if job.model.members == 1:
            del idle["model.members"]
        idle["train.steps_per_run"] = "with model.model_fn, which takes one step a run"
    else:
        idle["model.params"] = "without model.model_fn"
    if job.data.eval:
        idle["data.eval_fraction"] = "with data.eval, since no rows are held out"
        idle["data.split.from"] = idle["data.eval_fraction"]
    elif job.data.split and job.data.split.start:
        idle["data.eval_fraction"] = "with data.split.from"
    return idle


def _idle_in_trials(job: Job) -> dict[str, str]:
    tuned = ("model.hidden_units", "model.activation", "train.learning_rate", "train.batch_size")
    idle = dict.fromkeys(tuned, "in a search, which tunes it within search.space")
    idle["model.warm_start"] = "in a search, whose trials are networks of other sizes"
    if job.model.numbers:
        idle["search.scaling"] = "with model.numbers"
    own_model = ("model.model_fn", "model.params")
    return idle | dict.fromkeys(own_model, "in a search, which tunes the built-in network")


def _splits_by_search_time(job: Job) -> bool:
    """As `init` writes it, which says no more than `search.time` does."""
    return job.data.split == SplitBy(time=job.search.time)


def idle_in_tuning(job: Job) -> dict[str, str]:
    """A search with no partition is a run, after its trials."""
    idle = idle_in_training(job) | _idle_in_trials(job)
    idle["search.validation"] = "with no partition, where the job's validation rows judge trials"
    idle["search.coordinates"] = "with no partition"
    if job.search.time and not _splits_by_search_time(job):
        idle["data.split"] = "with search.time, which splits by that column"
    return idle


def idle_in_search(job: Job) -> dict[str, str]:
    idle = _idle_in_trials(job) | _idle_for_loss(job)
    pauses = ("train.checkpoint_steps", "train.steps_per_run")
    idle |= dict.fromkeys(pauses, "in a search, whose trials run without a pause")
    idle |= {
        f"eval.{name}": "in a search, which tests each partition on all its test rows"
        for name in Eval.model_fields
    }
    idle["data.eval"] = "in a search, where search.split_date sets the test rows apart"
    if job.model.members == "folds":
        idle["model.members"] = "as folds in a partitioned search, which has folds of its own"
    idle["tracking"] = "in a search, which logs nothing to MLflow"
    if job.search.split_date:
        idle["data.eval_fraction"] = "with search.split_date"
        if not _splits_by_search_time(job):
            idle["data.split"] = "with search.split_date"
    elif job.data.split and job.data.split.start:
        idle["data.eval_fraction"] = "with data.split.from"
    return idle


def refuse_idle(job: Job, idle: Mapping[str, str], tuned: Iterable[str] = ()) -> None:
    """A setting that is spelled out at its default, as `init` does, asks for nothing."""
    given = set()
    for section, values in job.model_dump(exclude_defaults=True).items():
        given.add(section)
        if isinstance(values, dict):
            given.update(f"{section}.{name}" for name in values)
    if job.data.split and job.data.split.start:
        given.add("data.split.from")
    given.update(".".join(name.split(".")[:2]) for name in tuned)
    if found := [name for name in idle if name in given]:
        faults = "; ".join(f"{name} does nothing {idle[name]}" for name in found)
        raise JobError(f"{faults}. Remove {'them' if found[1:] else 'it'}.")
