"""Lists the settings that a command would ignore, so that it can reject them by name."""

from collections.abc import Iterable, Mapping

from estrata.errors import JobError
from trainer.settings import Eval, Job, Model, SplitBy
from trainer.tasks.regression import TweedieHead


def _unused_by_loss(job: Job) -> dict[str, str]:
    if job.model.loss == TweedieHead.loss:
        return {}
    return {"model.tweedie_power": f"without model.loss: {TweedieHead.loss}"}


def unused_in_training(job: Job) -> dict[str, str]:
    """Maps each setting that `run`, `prepare` and a replica would ignore to the reason."""
    unused = _unused_by_loss(job)
    if job.model.model_fn:
        built_in = [f"model.{n}" for n in Model.model_fields if n not in ("model_fn", "params")]
        why = "with model.model_fn, whose own settings go in model.params"
        unused |= dict.fromkeys(built_in, why)
        if job.model.members == 1:
            del unused["model.members"]
        unused["train.steps_per_run"] = "with model.model_fn, which takes one step per session.run"
    else:
        unused["model.params"] = "without model.model_fn"
    if job.data.eval:
        unused["data.eval_fraction"] = "with data.eval, since no rows are held out"
        unused["data.split.from"] = unused["data.eval_fraction"]
    elif job.data.split and job.data.split.start:
        unused["data.eval_fraction"] = "with data.split.from"
    return unused


def _unused_in_trials(job: Job) -> dict[str, str]:
    tuned = ("model.hidden_units", "model.activation", "train.learning_rate", "train.batch_size")
    unused = dict.fromkeys(tuned, "in a search, which tunes it within search.space")
    unused["model.warm_start"] = "in a search, whose trials are networks of other sizes"
    if job.model.numbers:
        unused["search.scaling"] = "with model.numbers"
    own_model = ("model.model_fn", "model.params")
    return unused | dict.fromkeys(own_model, "in a search, which tunes the built-in network")


def _splits_by_search_time(job: Job) -> bool:
    """Whether `data.split` only repeats `search.time`, as it may in a file from `init`."""
    return job.data.split == SplitBy(time=job.search.time)


def unused_in_tuning(job: Job) -> dict[str, str]:
    """Like `unused_in_training`, for a search with no partition: trials, and then one run."""
    unused = unused_in_training(job) | _unused_in_trials(job)
    unused["search.validation"] = (
        "with no partition, where the job's validation rows score the trials"
    )
    unused["search.coordinates"] = "with no partition"
    if job.search.time and not _splits_by_search_time(job):
        unused["data.split"] = "with search.time, which splits by that column"
    return unused


def unused_in_search(job: Job) -> dict[str, str]:
    """Like `unused_in_training`, for a partitioned search."""
    unused = _unused_in_trials(job) | _unused_by_loss(job)
    pauses = ("train.checkpoint_steps", "train.steps_per_run")
    unused |= dict.fromkeys(pauses, "in a search, whose trials run without a pause")
    unused |= {
        f"eval.{name}": "in a search, which tests each partition on all its test rows"
        for name in Eval.model_fields
    }
    unused["data.eval"] = "in a search, where search.split_date sets the test rows apart"
    if job.model.members == "folds":
        unused["model.members"] = "as folds in a partitioned search, which has folds of its own"
    unused["tracking"] = "in a search, which logs nothing to MLflow"
    if job.search.split_date:
        unused["data.eval_fraction"] = "with search.split_date"
        if not _splits_by_search_time(job):
            unused["data.split"] = "with search.split_date"
    elif job.data.split and job.data.split.start:
        unused["data.eval_fraction"] = "with data.split.from"
    return unused


def reject_unused(job: Job, unused: Mapping[str, str], tuned: Iterable[str] = ()) -> None:
    """Raises an error if the job sets or tunes an `unused` setting. A default value is allowed."""
    given = set()
    for section, values in job.model_dump(exclude_defaults=True).items():
        given.add(section)
        if isinstance(values, dict):
            given.update(f"{section}.{name}" for name in values)
    if job.data.split and job.data.split.start:
        given.add("data.split.from")
    given.update(".".join(name.split(".")[:2]) for name in tuned)
    if rejected := [name for name in unused if name in given]:
        reasons = "; ".join(f"{name} does nothing {unused[name]}" for name in rejected)
        raise JobError(f"{reasons}. Remove {'them' if len(rejected) > 1 else 'it'}.")
