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
from estrata.evaluation.task import Outcomes
from trainer.data import stored
from trainer.data.exports import outcomes_of
from trainer.data.schema import Schema
from trainer.data.splitting import choice
from trainer.data.splitting.splitter import LocatedRows, Splitter
from trainer.runs.recognition import list_matching
from trainer.search import space
from trainer.search.trials import Trial
from trainer.settings import Job, Train

_MIN_ROWS = 20
_RANDOM_FOLDS = 5
_EPOCHS = 15
_MIN_STEPS = 300


def _correlation(pair: np.ndarray, weights: np.ndarray) -> float | None:
    if not np.ptp(pair, axis=1).all():
        return None
    covariance = np.cov(pair, aweights=weights)
    return float(covariance[0, 1] / np.sqrt(covariance.diagonal().prod()))


def _metrics_by_label(
    schema: Schema, outcomes: Outcomes, weights: np.ndarray
) -> dict[str, dict[str, float | None]]:
    """Returns each label's metrics, in the label's units."""
    weights, by_label = weights.astype(np.float64), {}
    for index, label in enumerate(schema.labels):
        output = outcomes.output(index) if len(schema.labels) > 1 else outcomes
        headline = metrics.linearise_all(output, weights)
        values: dict[str, float | None] = {
            name: each.value for name, each in headline.items() if name not in ("r2", "calibration")
        }
        if "rmse" in values:
            pair = np.hstack([output.truth, output.predicted]).T
            values["pearson"] = _correlation(pair, weights)
            values["spearman"] = _correlation(scipy.stats.rankdata(pair, axis=1), weights)
        by_label[label.name] = values
    return by_label


def _split(
    job: Job, schema: Schema, rows: pa.Table, random: np.random.Generator
) -> tuple[pa.Table, pa.Table, np.ndarray]:
    """Returns the training rows, the test rows, and each training row's fold."""
    search = job.search
    if search.split_date:
        is_test = rows[search.time].to_numpy() >= np.datetime64(search.split_date)
    elif job.data.split and job.data.split.column:
        placed = LocatedRows(rows, np.arange(rows.num_rows, dtype=np.uint64))
        split = choice.SplitChooser(job, schema, placed, rows.num_rows).choose()
        splitter = Splitter(schema, split)
        is_test = splitter.is_held_out(splitter.ranks(placed))
    else:
        is_test = random.permutation(rows.num_rows) < job.data.eval_fraction * rows.num_rows
    train_rows = rows.filter(~is_test)
    if train_rows.num_rows < _MIN_ROWS:
        raise DataError(f"{train_rows.num_rows} training rows; a search needs {_MIN_ROWS}.")
    if (search.validation or ("years" if search.time else "random")) == "random":
        folds = random.permutation(train_rows.num_rows) % _RANDOM_FOLDS
        return train_rows, rows.filter(is_test), folds
    years, folds = np.unique(pc.year(train_rows[search.time]), return_inverse=True)
    if len(years) < 2:
        raise DataError(
            f"Only {years[0]} is left to train on, so no year can be left out. Set "
            "search.validation: random."
        )
    return train_rows, rows.filter(is_test), folds


def _suggest(optuna_trial: optuna.Trial, job: Job, held_out: np.ndarray) -> Job:
    """Draws a trial, and returns it as a job that `estrata run` could train."""
    suggested, rows = space.suggest(optuna_trial, job.search.space), int((~held_out).sum(1).max())
    batch_size = min(suggested["train"]["batch_size"], rows)
    steps = max(_MIN_STEPS, math.ceil((job.train.epochs or _EPOCHS) * rows / batch_size))
    lengths = {"batch_size": batch_size, "max_steps": job.train.max_steps or steps}
    train = Train(**suggested["train"] | lengths)
    model = suggested["model"] | {
        "numbers": job.model.numbers or job.search.scaling,
        "shortcut": job.model.shortcut is not False,
        "members": len(held_out),
    }
    return job.updated(model=model).model_copy(update={"train": train})


def _best_trial(
    job: Job, schema: Schema, rows: pa.Table, folds: np.ndarray, seed: int
) -> tuple[Trial, dict[str, Any]]:
    """Runs all the trials. Returns the best one, and its values from `search.space`."""
    statistics = stored.fit_statistics(schema, rows)
    if schema.positive is None:  # Backward compatibility: 0.2.0 did not store it, so choose it.
        schema = schema.with_positive(job.data.positive, statistics.class_rows)
    encoded = stored.encode(schema, statistics, rows)
    held_out = folds == np.arange(folds.max() + 1).repeat(job.model.networks)[:, None]
    study = space.create_study(seed, job.search.trials)
    best, best_loss = None, np.inf
    for number in range(job.search.trials):
        trial_job = _suggest(optuna_trial := study.ask(), job, held_out)
        trial_job = trial_job.model_copy(update={"seed": seed + number})
        trial = Trial(trial_job, schema, statistics, encoded, held_out)
        study.tell(optuna_trial, trial.loss if np.isfinite(trial.loss) else np.inf)
        if trial.loss < best_loss:
            best, best_loss = (trial, optuna_trial.params), trial.loss
    if best is None:
        raise DataError("Every trial diverged.")
    return best


def search_partition(job: Job, schema: Schema, folder: str) -> dict[str, Any]:
    """Tunes and exports one partition's model, and returns what its `result.json` holds."""
    files = list_matching(folder, "rows", r"\d{5}\.parquet")
    rows = pa.concat_tables(read_parquet(os.path.join(folder, name)) for name in files)
    required = [*(label.name for label in schema.labels), *filter(None, [job.search.time])]
    rows = rows.filter(functools.reduce(pc.and_, (rows[name].is_valid() for name in required)))
    if not rows.num_rows:
        return {"status": "empty"}
    if not np.isfinite(schema.eval_task.truth(rows)).all():
        raise DataError("A label is infinite.")
    schema.check_weights(rows, lambda _: "A row")
    # Sort, so that the result does not depend on the order of the source's rows.
    names = dict.fromkeys([*reversed(required), *(column.name for column in schema.features)])
    rows = rows.sort_by([(name, "ascending") for name in names])
    seed = zlib.crc32(os.path.basename(folder).encode(), job.seed)
    train_rows, test, folds = _split(job, schema, rows, np.random.default_rng(seed))
    schema = schema.with_floors(schema.label_reader.check_rows(train_rows, lambda _: "A row"))
    if test.num_rows:
        schema.label_reader.check_rows(test, lambda _: "A test row")
    best, settings = _best_trial(job, schema, train_rows, folds, seed)
    schema = schema.model_copy(update={"positive": best.outcomes.task.decision_rule()["positive"]})
    result = {
        "status": "done",
        "settings": settings,
        "run_settings": best.job.model_dump(
            mode="json", include={"model", "train"}, exclude_defaults=True
        ),
        "rows": {"train": train_rows.num_rows, "test": test.num_rows},
        "validation": _metrics_by_label(schema, best.outcomes, best.row_weights),
    }
    best.export(result, model := os.path.join(folder, "model"))
    if not test.num_rows:
        return result | {"test": {}}
    outcomes = outcomes_of(model, schema, test)
    return result | {"test": _metrics_by_label(schema, outcomes, schema.row_weights(test))}
