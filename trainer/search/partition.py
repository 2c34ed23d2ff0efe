"""One partition's search: its folds, its trials, its export and its test."""

import dataclasses
import functools
import os
import tempfile
import zlib
from typing import Any

import numpy as np
import optuna
import pyarrow as pa
import pyarrow.compute as pc
import scipy.stats
import tensorflow as tf

from estrata import storage
from trainer.data import stored as stats
from trainer.data.manifest import FORMAT, read_parquet
from trainer.data.schema import Schema
from trainer.errors import DataError
from trainer.evaluation import metrics
from trainer.evaluation.scoring import outcomes_of
from trainer.job import Job
from trainer.kinds.category import FIRST_VALUE
from trainer.model import export
from trainer.model.encoding import from_raw
from trainer.runs.recognition import named
from trainer.search import ensemble
from trainer.search.ensemble import Settings
from trainer.tasks.task import Outcomes

_FEWEST_ROWS = 20
_RANDOM_FOLDS = 5
_EPOCHS = 15
_MOST_CATEGORIES = 100
_FURTHEST_INPUT = 30.0


@dataclasses.dataclass(frozen=True)
class Scaler:
    """[folds, 1, columns] each, fitted on each fold's training rows alone."""

    fill: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, training_rows: list[np.ndarray], scaling: str) -> "Scaler":
        parts = []
        for rows in training_rows:
            own = np.ma.masked_invalid(values[rows])
            mean, low, high = (part.filled(0) for part in (own.mean(0), own.min(0), own.max(0)))
            centre, scale = (
                (mean, own.std(0).filled(0))
                if scaling == "standard"
                else ((high + low) / 2, (high - low) / 2)
            )
            parts.append([mean, centre, np.where(high > low, scale, 1.0)])
        return cls(*np.array(parts).transpose(1, 0, 2)[:, :, None])

    def apply(self, values: np.ndarray) -> np.ndarray:
        scaled = (np.where(np.isnan(values), self.fill, values) - self.centre) / self.scale
        return np.clip(scaled, -_FURTHEST_INPUT, _FURTHEST_INPUT).astype(np.float32)


def errors(schema: Schema, outcomes: Outcomes) -> dict[str, dict[str, float | None]]:
    """By output, in the label's own units."""
    weights, found = np.ones(len(outcomes.truth)), {}
    for place, label in enumerate(schema.labels):
        own = outcomes.output(place) if len(schema.labels) > 1 else outcomes
        values: dict[str, float | None] = {
            name: metric.value
            for name, metric in metrics.headline(own, weights).items()
            if name != "r2"
        }
        if "rmse" in values:
            pair = np.hstack([own.truth, own.predicted]).T
            varies = np.ptp(pair, axis=1).all()
            for name, series in (
                ("pearson", pair),
                ("spearman", scipy.stats.rankdata(pair, axis=1)),
            ):
                values[name] = float(np.corrcoef(series)[0, 1]) if varies else None
        found[label.name] = values
    return found


def _split(
    job: Job, rows: pa.Table, random: np.random.Generator
) -> tuple[pa.Table, pa.Table, np.ndarray]:
    """The rows to learn from, the test rows, and each learning row's fold."""
    search = job.search
    if search.split_date:
        is_test = rows[search.time].to_numpy() >= np.datetime64(search.split_date)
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


class _Problem:
    def __init__(self, job: Job, schema: Schema, rows: pa.Table, folds: np.ndarray) -> None:
        self.schema, self._job, self._folds = schema, job, folds
        fitted = stats.fit_statistics(schema, rows)
        vocabularies = {
            name: values[:_MOST_CATEGORIES] for name, values in fitted.vocabularies.items()
        }
        self.statistics = fitted.model_copy(update={"vocabularies": vocabularies})
        self._widths = [FIRST_VALUE + len(values) for values in vocabularies.values()]
        records = stats.encode(schema, self.statistics, rows).records
        one_hot = [
            np.eye(width)[codes]
            for width, codes in zip(self._widths, records["codes"].T, strict=True)
        ]
        matrix = np.column_stack(
            [*stats.derive_quantities(schema, records["numbers"].T).values(), *one_hot]
        )
        self._truth = records["labels"]
        self._training_rows = [np.flatnonzero(folds != fold) for fold in range(folds.max() + 1)]
        self._of_inputs = Scaler.fit(matrix, self._training_rows, job.search.scaling)
        self._of_labels = Scaler.fit(self._truth, self._training_rows, "standard")
        self._inputs = self._of_inputs.apply(matrix)
        self._targets = self._of_labels.apply(self._truth)
        if schema.classes:
            one_of = np.eye(len(schema.classes), dtype=np.float32)[self._truth[:, 0].astype(int)]
            self._targets = np.broadcast_to(
                one_of, (len(self._training_rows), *one_of.shape)
            ).copy()

    def fit(self, settings: Settings, seed: list[int]) -> list[np.ndarray]:
        epochs = self._job.train.epochs or _EPOCHS
        return ensemble.fit(
            settings,
            self._inputs,
            self._targets,
            self._training_rows,
            epochs,
            bool(self.schema.classes),
            seed,
        )

    def _scores(self, weights: list[np.ndarray], inputs: Any, activation: str) -> tf.Tensor:
        outputs = ensemble.forward(
            list(map(tf.constant, weights)), tf.convert_to_tensor(inputs), activation
        )
        if self.schema.classes:
            return tf.nn.softmax(outputs)
        return tf.cast(outputs, tf.float64) * self._of_labels.scale + self._of_labels.centre

    def validate(self, settings: Settings, weights: list[np.ndarray]) -> tuple[float, Outcomes]:
        """Each row is predicted by the one network that did not learn from it."""
        scores = self._scores(weights, self._inputs, settings.activation).numpy()
        outcomes = Outcomes(
            self._truth,
            scores[self._folds, np.arange(len(self._folds))].astype(np.float64),
            self.schema.head,
        )
        return float(self.schema.head.score_losses(outcomes, self.statistics).mean()), outcomes

    def export(
        self, settings: Settings, weights: list[np.ndarray], record: dict[str, Any], target: str
    ) -> None:
        """The model is the mean of the folds' networks."""
        with (
            tempfile.TemporaryDirectory() as folder,
            tf.Graph().as_default(),
            tf.compat.v1.Session() as session,
        ):
            raw = export.serving_inputs(self.schema).features
            columns = from_raw(self.schema, self.statistics, raw)
            one_hot = [
                tf.one_hot(columns.codes[i], width, dtype=tf.float64)
                for i, width in enumerate(self._widths)
            ]
            derived = [
                values[:, None]
                for values in stats.derive_quantities(self.schema, columns.numbers).values()
            ]
            matrix = tf.concat([*derived, *one_hot], 1)
            scaler = self._of_inputs
            scaled = (
                tf.where(tf.math.is_nan(matrix), scaler.fill, matrix) - scaler.centre
            ) / scaler.scale
            inputs = tf.cast(
                tf.clip_by_value(scaled, -_FURTHEST_INPUT, _FURTHEST_INPUT), tf.float32
            )
            scores = tf.reduce_mean(self._scores(weights, inputs, settings.activation), 0)
            signatures = {
                name: s.as_signature_def(None)
                for name, s in export.signatures(self.schema, raw, scores).items()
            }
            builder = tf.compat.v1.saved_model.Builder(staged := os.path.join(folder, "model"))
            builder.add_meta_graph_and_variables(
                session,
                ["serve"],
                signatures,
                main_op=tf.compat.v1.tables_initializer(),
                strip_default_attrs=True,
            )
            builder.save()
            export.write_assets(self.schema, record, os.path.join(staged, "assets.extra"))
            # File by file, since the folder may also hold the user's. The graph goes last.
            for name in sorted(storage.files_under(staged), key=lambda n: n == "saved_model.pb"):
                storage.copy(os.path.join(staged, name), os.path.join(target, name))


def _suggest(trial: optuna.Trial, job: Job) -> Settings:
    space = job.search.space
    return Settings(
        trial.suggest_int("layers", *space.layers),
        trial.suggest_int("width", *space.width, log=True),
        trial.suggest_float("learning_rate", *space.learning_rate, log=True),
        str(trial.suggest_categorical("activation", space.activation)),
        int(trial.suggest_categorical("batch_size", space.batch_size)),
    )


def _best_trial(
    job: Job, problem: _Problem, seed: int
) -> tuple[Settings, list[np.ndarray], Outcomes]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(
        seed=seed, n_startup_trials=min(10, max(3, job.search.trials // 3))
    )
    study = optuna.create_study(sampler=sampler)
    best = None
    lowest = np.inf
    for number in range(job.search.trials):
        settings = _suggest(trial := study.ask(), job)
        weights = problem.fit(settings, [seed, number])
        loss, outcomes = problem.validate(settings, weights)
        study.tell(trial, loss if np.isfinite(loss) else np.inf)
        if loss < lowest:
            best, lowest = (settings, weights, outcomes), loss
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
    # A fixed order, whatever order the source gave.
    rows = rows.sort_by(
        [
            (name, "ascending")
            for name in dict.fromkeys([*reversed(needed), *(c.name for c in schema.features)])
        ]
    )
    seed = zlib.crc32(os.path.basename(folder).encode(), job.seed)
    learning, test, folds = _split(job, rows, np.random.default_rng(seed))
    problem = _Problem(job, schema, learning, folds)
    settings, weights, validated = _best_trial(job, problem, seed)
    result = {
        "status": "done",
        "settings": settings._asdict(),
        "rows": {"train": learning.num_rows, "test": test.num_rows},
        "validation": errors(schema, validated),
    }
    model = os.path.join(folder, "model")
    problem.export(settings, weights, {"format": FORMAT, **result}, model)
    return result | {
        "test": errors(schema, outcomes_of(model, schema, test)) if test.num_rows else {}
    }
