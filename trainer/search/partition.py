"""One partition's search: its folds, its trials, its export and its test."""

import functools
import math
import os
import zlib
from typing import Any

import numpy as np
import optuna
import pyarrow as pa
import pyarrow.compute as pc
import scipy.stats

from estrata.data.arrow_files import read_parquet
from estrata.errors import DataError
from estrata.evaluation import metrics
from estrata.evaluation.scoring import outcomes_of
from trainer.data import stored
from trainer.data.schema import Schema
from trainer.data.splitting import choice
from trainer.data.splitting.splitter import LocatedRows, Splitter
from trainer.runs.recognition import named
from trainer.search import space
from trainer.search.trials import Trial
from trainer.settings import Job, Train
from trainer.tasks.task import Outcomes

_FEWEST_ROWS = 20
_RANDOM_FOLDS = 5
_EPOCHS = 15
_FEWEST_STEPS = 300


def _correlation(pair: np.ndarray, weights: np.ndarray) -> float | None:
    if not np.ptp(pair, axis=1).all():
        return None
    covariance = np.cov(pair, aweights=weights)
    return float(covariance[0, 1] / np.sqrt(covariance.diagonal().prod()))


def errors(
    schema: Schema, outcomes: Outcomes, weights: np.ndarray
) -> dict[str, dict[str, float | None]]:
    """By output, in the label's own units."""
    weights, found = weights.astype(np.float64), {}
    for place, label in enumerate(schema.labels):
        own = outcomes.output(place) if len(schema.labels) > 1 else outcomes
        headline = metrics.headline(own, weights)
        values: dict[str, float | None] = {n: m.value for n, m in headline.items() if n != "r2"}
        if "rmse" in values:
            pair = np.hstack([own.truth, own.predicted]).T
            values["pearson"] = _correlation(pair, weights)
            values["spearman"] = _correlation(scipy.stats.rankdata(pair, axis=1), weights)
        found[label.name] = values
    return found


def _split(
    job: Job, schema: Schema, rows: pa.Table, random: np.random.Generator
) -> tuple[pa.Table, pa.Table, np.ndarray]:
    """The rows to learn from, the test rows, and each learning row's fold."""
    search = job.search
    if search.split_date:
        is_test = rows[search.time].to_numpy() >= np.datetime64(search.split_date)
    elif job.data.split and job.data.split.column:
        placed = LocatedRows(rows, np.arange(rows.num_rows, dtype=np.uint64))
        splitter = Splitter(schema, choice.choose(job, schema, placed, rows.num_rows))
        is_test = splitter.is_held_out(splitter.ranks(placed))
    else:
        is_test = random.permutation(rows.num_rows) < job.data.eval_fraction * rows.num_rows
    learning = rows.filter(~is_test)
    if learning.num_rows < _FEWEST_ROWS:
        raise DataError(f"{learning.num_rows} rows to learn from; a search needs {_FEWEST_ROWS}.")
    if (search.validation or ("years" if search.time else "random")) == "random":
        return learning, rows.filter(is_test), random.permutation(learning.num_rows) % _RANDOM_FOLDS
    years, folds = np.unique(pc.year(learning[search.time]), return_inverse=True)
    if len(years) < 2:
        raise DataError(
            f"Only {years[0]} is left to learn from, so no year can be left out. Set "
            "search.validation: random."
        )
    return learning, rows.filter(is_test), folds


def _suggest(asked: optuna.Trial, job: Job, held_out: np.ndarray) -> Job:
    """The job as `run` would take it, with all that the search decides filled in."""
    suggested, rows = space.suggest(asked, job.search.space), int((~held_out).sum(1).max())
    batch_size = min(suggested["train"]["batch_size"], rows)
    steps = max(_FEWEST_STEPS, math.ceil((job.train.epochs or _EPOCHS) * rows / batch_size))
    lengths = {"batch_size": batch_size, "max_steps": job.train.max_steps or steps}
    train = Train(**suggested["train"] | lengths)
    model = suggested["model"] | {
        "numbers": job.model.numbers or job.search.scaling,
        "shortcut": job.model.shortcut is not False,
        "members": len(held_out),
    }
    return job.model_copy(update={"train": train, "model": job.model.model_copy(update=model)})


def _best_trial(
    job: Job, schema: Schema, rows: pa.Table, folds: np.ndarray, seed: int
) -> tuple[Trial, dict[str, Any]]:
    """Also returns its place in `search.space`."""
    statistics = stored.fit_statistics(schema, rows)
    if schema.positive is None:  # A search that 0.2.0 staged chose none.
        schema = schema.with_positive(job.data.positive, statistics.class_rows)
    encoded = stored.encode(schema, statistics, rows)
    held_out = folds == np.arange(folds.max() + 1).repeat(job.model.networks)[:, None]
    study = space.study(seed, job.search.trials)
    best, lowest = None, np.inf
    for number in range(job.search.trials):
        tried = _suggest(asked := study.ask(), job, held_out)
        tried = tried.model_copy(update={"seed": seed + number})
        trial = Trial(tried, schema, statistics, encoded, held_out)
        study.tell(asked, trial.loss if np.isfinite(trial.loss) else np.inf)
        if trial.loss < lowest:
            best, lowest = (trial, asked.params), trial.loss
    if best is None:
        raise DataError("Every trial diverged.")
    return best


def search_partition(job: Job, schema: Schema, folder: str) -> dict[str, Any]:
    files = [os.path.join(folder, name) for name in named(folder, "rows", r"\d{5}\.parquet")]
    rows = pa.concat_tables(map(read_parquet, files))
    needed = [*(label.name for label in schema.labels), *filter(None, [job.search.time])]
    rows = rows.filter(functools.reduce(pc.and_, (rows[name].is_valid() for name in needed)))
    if not rows.num_rows:
        return {"status": "empty"}
    if not np.isfinite(schema.head.truth(rows)).all():
        raise DataError("A label is infinite.")
    schema.check_weights(rows, lambda _: "A row")
    # A fixed order, whatever order the source gave.
    names = dict.fromkeys([*reversed(needed), *(column.name for column in schema.features)])
    rows = rows.sort_by([(name, "ascending") for name in names])
    seed = zlib.crc32(os.path.basename(folder).encode(), job.seed)
    learning, test, folds = _split(job, schema, rows, np.random.default_rng(seed))
    schema = schema.with_floors(schema.head.seen_in(learning, lambda _: "A row"))
    if test.num_rows:
        schema.head.seen_in(test, lambda _: "A test row")
    best, settings = _best_trial(job, schema, learning, folds, seed)
    schema = schema.model_copy(update={"positive": best.outcomes.task.positive})
    result = {
        "status": "done",
        "settings": settings,
        "run_settings": best.job.model_dump(
            mode="json", include={"model", "train"}, exclude_defaults=True
        ),
        "rows": {"train": learning.num_rows, "test": test.num_rows},
        "validation": errors(schema, best.outcomes, best.row_weights),
    }
    best.export(result, model := os.path.join(folder, "model"))
    if not test.num_rows:
        return result | {"test": {}}
    tested = errors(schema, outcomes_of(model, schema, test), schema.row_weights(test))
    return result | {"test": tested}
