"""A job's hyperparameters and step counts, with defaults that suit the data's size."""

import dataclasses
import math

import numpy as np

from estrata.columns.column import CODES, NUMBERS
from estrata.columns.statistics import Statistics
from estrata.errors import JobError
from trainer.data.manifest import Manifest
from trainer.data.schema import Schema
from trainer.settings import Job

_LEARNING_RATE = 4e-3
_SUMMARY_STEPS = 100
# Over a whole run, weight decay alone would shrink a weight by about exp(-_TOTAL_DECAY).
_TOTAL_DECAY = 1.5
_SMALL_ROWS = 100_000
_WARM_START_FACTOR = 1 / 3  # It scales the default epochs and learning rate.
# With fewer rows per id than this, the ids carry most of the signal and one epoch learns them.
_ROWS_PER_RARE_ID = 50
_STEPS_WITH_RARE_IDS = 4000  # With rare ids, training ends with the epoch that reaches this step.
_MAX_BLOCK_CELLS = 2**23
_MIN_ROUNDS = 50
# Limits on the forest's size (rounds * outputs) and on its cost (rounds * outputs * rows).
_MAX_TREE_OUTPUTS, _MAX_TREE_WORK = 3000, 25_000_000


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    batch_size: int
    steps_per_epoch: int
    steps: int
    steps_per_run: int  # Steps per `Session.run`.
    steps_per_block: int  # A block is the rows that are read and encoded together.
    checkpoint_steps: int
    summary_steps: int
    validation_steps: int
    learning_rate: float
    weight_decay: float
    dropout: float
    embedding_size: int
    hidden_units: tuple[int, ...]
    lstm_units: int
    activation: str
    numbers: str  # How numeric features are encoded, as in `model.numbers`.
    shortcut: bool  # Whether a linear skip connection joins the inputs to the outputs.
    members: int  # The number of networks in the ensemble.
    seed: int
    has_folds: bool = False  # Each member leaves out a fold, and every training row is used.
    tree_rounds: int = 0

    @property
    def rows(self) -> int:
        """The number of rows trained on, over all epochs."""
        return self.steps * self.batch_size


def _round_up(value: float, unit: int) -> int:
    return max(1, math.ceil(value / unit)) * unit


def _interpolate_log(rows: int, points: dict[int, float]) -> float:
    """Interpolates between {rows: value} points, on a log scale for both."""
    known_rows, values = np.log(list(points.items())).T
    return float(np.exp(np.interp(np.log(rows), known_rows, values)))


def has_rare_ids(statistics: Statistics, rows: int) -> bool:
    return _ROWS_PER_RARE_ID * sum(each.size for each in statistics.large.values()) > rows


def _has_folds(job: Job, manifest: Manifest) -> bool:
    schema = manifest.table
    if job.model.members == "folds" and not schema.folds:
        raise JobError(
            "model.members: these rows have no folds. Folds need a small or medium table with no "
            "sequence column, prepared by estrata 0.2.0 or later. Remove the setting."
        )
    if job.model.members is not None:
        return job.model.members == "folds"
    if manifest.start:  # Only a member that never trained on a fold can be validated on it.
        return bool(schema.folds) and manifest.start.has_folds
    # A job that sets epochs or max_steps has a time budget, which five members would exceed.
    return bool(schema.folds) and not (job.train.epochs or job.train.max_steps)


def _tree_rounds(schema: Schema, rows: int, max_rounds: int | None) -> int:
    if not schema.head.has_derivatives or not (schema.in_form(NUMBERS) or schema.in_form(CODES)):
        return 0
    affordable = min(_MAX_TREE_OUTPUTS, _MAX_TREE_WORK // rows) // schema.head.outputs
    wanted = round(_interpolate_log(rows, {5_000: 500, 15_000: 250}))
    rounds = min(wanted, affordable, rows // 2, max_rounds or wanted)
    return rounds if rounds >= _MIN_ROUNDS else 0


def make_plan(job: Job, manifest: Manifest) -> TrainingPlan:
    schema, rows = manifest.table, manifest.rows.train
    if manifest.start and job.model.weight_decay is None:
        # The default decay of a short run is strong enough to erase the carried weights.
        job = job.updated(model={"weight_decay": manifest.start.weight_decay})
    if not _has_folds(job, manifest):
        return base_plan(job, schema, manifest.statistics, manifest.gradient_rows)
    plan = base_plan(job, schema, manifest.statistics, rows)
    # A warm start takes few steps but grows its trees from scratch, so steps do not limit them.
    rounds = _tree_rounds(schema, rows, max_rounds=None if manifest.start else plan.steps)
    return dataclasses.replace(plan, members=schema.folds, has_folds=True, tree_rounds=rounds)


def base_plan(job: Job, schema: Schema, statistics: Statistics, rows: int) -> TrainingPlan:
    """Fills in the defaults for training on `rows` rows. `make_plan` adds folds and trees."""
    train, model = job.train, job.model
    default_batch = _interpolate_log(rows, {1_000: 32, 30_000: 256, 500_000: 256, 8_000_000: 1024})
    batch_size = train.batch_size or 2 ** round(math.log2(default_batch))
    steps_per_epoch = math.ceil(rows / batch_size)
    default_epochs = _interpolate_log(
        rows, {100: 100, 300: 80, 5_000: 30, 30_000: 15, 300_000: 20, 30_000_000: 1}
    )
    are_ids_rare = has_rare_ids(statistics, rows)
    if model.warm_start:
        default_epochs = 1 if are_ids_rare else max(default_epochs * _WARM_START_FACTOR, 1)
    elif are_ids_rare:
        default_epochs = min(default_epochs, math.ceil(_STEPS_WITH_RARE_IDS / steps_per_epoch))
    steps = train.max_steps or math.ceil((train.epochs or round(default_epochs)) * steps_per_epoch)
    if model.warm_start and are_ids_rare and steps > steps_per_epoch:
        steps -= steps % steps_per_epoch  # In a partial epoch, rare ids would overfit.
    # About ten points on the learning curve, but never more than a few minutes' work at risk.
    default_checkpoint = min(max(steps / 10, 300), 10_000_000 / batch_size)
    checkpoint_steps = train.checkpoint_steps or _round_up(default_checkpoint, _SUMMARY_STEPS)
    # A `Session.run` must end wherever a checkpoint or summary is due.
    boundary = math.gcd(checkpoint_steps, _SUMMARY_STEPS)
    max_block_steps = max(1, _MAX_BLOCK_CELLS // (batch_size * schema.cells_per_row))
    longest = min(train.steps_per_run, max_block_steps)
    steps_per_run = max(n for n in range(1, min(longest, boundary) + 1) if boundary % n == 0)
    default_rate = _LEARNING_RATE * (_WARM_START_FACTOR if model.warm_start else 1)
    learning_rate = train.learning_rate or default_rate
    # The schedule's mean rate is half its peak. The cap keeps a short run's decay per step small.
    decay = min(2 * _TOTAL_DECAY / (learning_rate * steps), _LEARNING_RATE / learning_rate)
    inputs = len(statistics.quantities) + len(statistics.vocabularies)
    # Dropping one input of a handful would leave too little to predict from.
    dropout = 0.1 if rows < _SMALL_ROWS and inputs > 4 else 0.0
    return TrainingPlan(
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        steps=steps,
        steps_per_run=1 if model.model_fn else steps_per_run,
        steps_per_block=steps_per_run,
        checkpoint_steps=checkpoint_steps,
        summary_steps=_SUMMARY_STEPS,
        validation_steps=_round_up(steps / 20, _SUMMARY_STEPS),
        learning_rate=learning_rate,
        weight_decay=decay if model.weight_decay is None else model.weight_decay,
        dropout=dropout if model.dropout is None else model.dropout,
        embedding_size=model.embedding_size or (8 if inputs <= 64 else 4),
        hidden_units=model.hidden_units,
        lstm_units=model.lstm_units,
        activation=model.activation,
        numbers=model.numbers or "embedded",
        shortcut=bool(model.shortcut),
        members=model.networks,
        seed=job.seed,
    )
