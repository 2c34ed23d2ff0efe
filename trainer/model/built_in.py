"""The built-in model: the network's batches, loss, train op, and choice of weights to serve."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata.columns.statistics import Statistics
from estrata.lifecycle.curves import KEPT_LOSS, VALIDATION_LOSS
from estrata.types import Tensor
from trainer.data.schema import Schema
from trainer.data.stored import EncodedRows, record_weights
from trainer.model import hooks, optimizer, tables, threads
from trainer.model.encoding import Columns, Encoder, as_arrays, as_tensors
from trainer.model.network import Network, initial_weights
from trainer.model.network_inputs import CachedInputs, Inputs, by_step, split
from trainer.model.plan import TrainingPlan
from trainer.tasks.head import Head

SERVED, QUANTILE_SHIFTS = "served_weights", "quantile_shifts"
# The newest weights are served unless validation finds them this many standard errors worse.
_OVERFIT_STANDARD_ERRORS = 1.5


def step_loss(
    head: Head,
    statistics: Statistics,
    network: Network,
    batch: Any,
    weights: Tensor,
    step: Tensor,
    pooled: Tensor = None,
    parts: tuple[int, ...] = (),
) -> Tensor:
    """Returns the members' total loss at one step of a `batch`.

    The rows go through the network in `parts` of these sizes, which can run on separate threads.
    """
    parameters, pooled = network.unpacked(weights), split(pooled, parts, -2)
    targets, row_weights = (
        split(tf.gather(batch[name], step), parts, -2) for name in ("targets", "weights")
    )
    totals = []
    for part, inputs in enumerate(batch["inputs"].parts(step, parts)):
        outputs = network.outputs(parameters, inputs, pooled[part])
        losses = head.losses(outputs, network.for_each_member(targets[part]), statistics)
        totals.append(tf.reduce_sum(losses * row_weights[part]))
    return tf.add_n(totals)


def _loss_summary(tag: str, losses: Tensor, row_weights: Tensor) -> Tensor:
    """Returns a TensorBoard summary of the weighted mean of [rows, 1] losses."""
    total = tf.reduce_sum(losses * row_weights[:, None])
    mean = tf.math.divide_no_nan(total, tf.reduce_sum(row_weights))
    return tf.raw_ops.ScalarSummary(tags=tag, values=mean)


class Weights(NamedTuple):
    """One copy of all that is learnt: the network's flat vector, and any sparse table."""

    vector: Tensor
    table: tables.IdTable | None

    def choose(self, use_first: Tensor, first: "Weights", second: "Weights") -> Any:
        """Assigns `first` where `use_first`, [members or 1, 1], is true, and `second` elsewhere."""
        vectors = (tf.reshape(each.vector, [tf.size(use_first), -1]) for each in (first, second))
        chosen = tf.reshape(tf.where(use_first, *vectors), [-1])
        copies = [self.vector.assign(chosen, read_value=False)]
        if self.table and first.table and second.table:
            copies.append(self.table.choose(use_first, first.table, second.table))
        return tf.group(copies)


class BuiltInModel:
    """Builds the training and prediction graphs of the network, for the job's model_fn."""

    def __init__(
        self,
        schema: Schema,
        statistics: Statistics,
        plan: TrainingPlan,
        read_validation: Callable[[], EncodedRows] | None = None,
    ) -> None:
        self._head, self._statistics, self._plan = schema.head, statistics, plan
        self._read_validation = read_validation
        self.encoder = Encoder(schema, statistics, plan.numbers)
        self.network = Network.create(self.encoder, plan, self._head.outputs)
        self.layout = tables.TableShape.create(
            self.encoder.sparse_vocab_sizes,
            self.network.members,
            plan.embedding_size,
            self._head.outputs,
            plan.seed,
        )
        self.first_weights: Callable[[], np.ndarray] | None = None  # Set by a warm start.
        self.first_table_values: tables.FirstValues | None = None  # Set by a warm start.

    def initial_weights(self) -> np.ndarray:
        if self.first_weights:
            return self.first_weights()
        return initial_weights(self.encoder, self._plan, self._head.outputs)

    def encode(self, columns: Columns, labels: Tensor) -> tuple[Inputs, Tensor]:
        return self.encoder.inputs(columns), self._head.targets(labels, self._statistics)

    def encode_rows(self, rows: EncodedRows) -> tuple[Inputs, Tensor]:
        *columns, labels = as_tensors(as_arrays(rows))
        return self.encode(Columns(*columns), labels)

    def training_batches(
        self, inputs: Inputs | CachedInputs, targets: Tensor, row_weights: Tensor, row_seeds: Tensor
    ) -> tf.data.Dataset:
        """Returns one element, since one `Session.run` takes all of a block's steps."""
        return tf.data.Dataset.from_tensors(self.batch(inputs, targets, row_weights, row_seeds))

    def batch(
        self,
        inputs: Inputs | CachedInputs,
        targets: Tensor,
        row_weights: Tensor,
        row_seeds: Tensor,
        member_weights: Tensor = None,
    ) -> Any:
        """Arranges a block's rows by step.

        `member_weights`, [steps, members, batch_rows], is zero where a member holds a row out.
        """
        batch_rows, bags = row_seeds.shape[1], inputs.bags
        if self._plan.dropout and self.encoder.input_count:
            assert isinstance(inputs, Inputs)
            coefficients = inputs.coefficients * self._dropout_mask(row_seeds)
            inputs = inputs._replace(coefficients=coefficients)
        weights = tf.where(row_seeds > 0, by_step(row_weights, batch_rows), 0.0)
        weights *= 1 / self._plan.batch_size
        if member_weights is not None:
            weights = weights[:, None] * member_weights
        batch = {
            "inputs": inputs.by_step(batch_rows),
            "targets": by_step(targets, batch_rows),
            "weights": weights[..., None],
        }
        return batch | {"lookups": self.layout.by_step(bags, batch_rows)} if bags else batch

    def passes(self, steps: Tensor) -> Tensor:
        """Returns each step's epoch, from 0. A partial last epoch counts as the one before."""
        full_epochs = max(self._plan.steps // self._plan.steps_per_epoch, 1)
        return tf.cast(tf.minimum(steps // self._plan.steps_per_epoch, full_epochs - 1), tf.int32)

    def outputs(self, weights: Tensor, table: tables.IdTable | None, inputs: Inputs) -> Tensor:
        return self.network(weights, inputs, table.pooled(inputs.bags) if table else None)

    def _dropout_mask(self, row_seeds: Tensor) -> Tensor:
        """Hashes each row's seed, so that a resumed or distributed run drops the same inputs."""
        random = np.random.default_rng(self._plan.seed)
        multipliers = random.integers(2**31, 2**32, self.encoder.input_count, np.uint32)
        odd_multipliers = multipliers | np.uint32(1)
        noise = tf.reshape(row_seeds, [1, -1]) * odd_multipliers[:, None]  # Wraps around.
        is_kept = noise >= np.uint32(self._plan.dropout * 2**32)
        scales = tf.cast(is_kept, tf.float32) / (1 - self._plan.dropout)
        knots, ids = scales[: self.encoder.numeric_count], scales[self.encoder.numeric_count :]
        return tf.concat([knots, knots, tf.ones_like(knots), ids], 0)  # A number keeps its value.

    def _zeros(self, name: str) -> tf.Variable:
        size = self._plan.members * sum(self.network.sizes)
        return tf.Variable(lambda: tf.zeros([size]), trainable=False, name=name)

    def _zeros_like(self, other: Weights, name: str, table_name: str) -> Weights:
        shards = len(other.table.shards) if other.table else 0
        table = tables.IdTable.zeros(table_name, self.layout, shards) if shards else None
        return Weights(self._zeros(name), table)

    def _served_outputs(self, columns: Columns) -> Tensor:
        table = tables.IdTable.zeros(tables.SERVED, self.layout) if self.layout.rows else None
        return self.outputs(self._zeros(SERVED), table, self.encoder.inputs(columns))

    def scores(self, columns: Columns, config: tf.estimator.RunConfig) -> Tensor:
        """Returns the served model's predictions, averaged over the members."""
        outputs = self._served_outputs(columns)
        scores = self.network.mean(self._head.scores(outputs, self._statistics))
        if self._head.quantiles:
            return self._head.shifted(scores, self._quantile_shifts(), self._statistics)
        return scores

    def _quantile_shifts(self) -> tf.Variable:
        shape = len(self._head.labels), len(self._head.quantiles)
        return tf.Variable(np.zeros(shape), trainable=False, name=QUANTILE_SHIFTS)

    def _calibrate(self, scores: Tensor, records: np.ndarray) -> Any:
        """Returns the op that fits the quantiles' shifts to these held-out records."""
        labels, row_weights = as_tensors((records["labels"].copy(), record_weights(records)))
        shifts = self._head.quantile_shifts(scores, labels, row_weights, self._statistics)
        return self._quantile_shifts().assign(shifts, read_value=False)

    def train(self, features: Any, labels: Any, config: tf.estimator.RunConfig) -> hooks.TrainOps:
        plan, global_step = self._plan, tf.compat.v1.train.get_global_step()
        weights = tf.Variable(self.initial_weights(), name="weights")
        with tf.compat.v1.colocate_with(weights):
            state = optimizer.AdamState(weights, self._zeros("adam_m"), self._zeros("adam_v"))
        start = global_step.read_value()
        count = tf.clip_by_value(plan.steps - start, 0, tf.shape(features["weights"], tf.int64)[0])
        step_offsets = tf.range(count)
        if config.num_ps_replicas:  # Meanwhile the other trainers take steps too.
            step_offsets *= config.num_worker_replicas
        else:  # All-reduce averages over trainers, each of which holds a part of the batch.
            features = features | {"weights": features["weights"] * config.num_worker_replicas}
        table_steps, initialised = None, []
        parts = threads.batch_part_sizes(plan, config)
        if self.layout.rows:
            servers = config.num_ps_replicas
            learner = tables.TableTrainer.create(self.layout, servers, self.first_table_values)
            has_passes = plan.steps >= 2 * plan.steps_per_epoch
            passes = self.passes(start + step_offsets) if has_passes else None
            batch_rows = tf.shape(features["weights"])[-2]
            table_steps = tables.TableSteps(
                learner, features["lookups"], batch_rows, plan.batch_size, passes
            )
            initialised = [learner.begin(tf.constant(0))]
        loss_of_step = functools.partial(
            step_loss, self._head, self._statistics, self.network, features, parts=parts
        )
        with tf.control_dependencies(initialised):
            rates, decays = optimizer.schedule(plan, tf.cast(start + 1 + step_offsets, tf.float64))
            totals = optimizer.take_steps(
                state, self.network.members, loss_of_step, rates, decays, table_steps
            )
        steps_taken = tf.size(totals, tf.int64)
        with tf.control_dependencies([totals]):
            advance = global_step.assign_add(steps_taken, read_value=False)
        with tf.control_dependencies([advance]):
            losses, step = totals / plan.members, global_step.read_value()
        table = table_steps.learner.weights if table_steps else None
        newest = Weights(tf.identity(weights.read_value()), table)
        choose = self._choose_weights(newest, self._zeros_like(newest, SERVED, tables.SERVED))
        tf.compat.v1.add_to_collection(hooks.CHOOSE_WEIGHTS, choose)
        # DivergenceGuard reports a non-finite loss, so hide it from Estimator's own check.
        total = tf.reduce_sum(tf.where(tf.math.is_finite(losses), losses, 0.0))
        loss = tf.math.divide_no_nan(total, tf.cast(steps_taken, tf.float32))
        guard = hooks.DivergenceGuard(losses, step, plan)
        spec = tf.estimator.EstimatorSpec(
            "train", loss=loss, train_op=step.op, training_hooks=[guard]
        )
        return hooks.TrainOps(spec, losses, step)

    def _choose_weights(self, newest: Weights, served: Weights) -> Any:
        """Returns the op that fills `served` at a checkpoint."""
        if not self._read_validation:
            if self._head.quantiles:
                self._quantile_shifts()  # They stay zero, but an export restores them.
            return served.choose(tf.constant([[True]]), newest, newest)
        rows = self._read_validation()
        inputs, targets = self.encode_rows(rows)
        outputs = self.network.mean(self.outputs(*newest, inputs))
        losses = self._head.losses(outputs, targets, self._statistics)
        held_out = np.ones((len(rows.records), 1), bool)
        row_weights = record_weights(rows.records)
        curve, (served_losses,) = self._stop_early(newest, served, held_out, row_weights, losses)
        calibrated = []
        if self._head.quantiles:
            with tf.control_dependencies([curve]):
                outputs = self.outputs(served.vector.read_value(), served.table, inputs)
            scores = self.network.mean(self._head.scores(outputs, self._statistics))
            calibrated = [self._calibrate(scores, rows.records)]
        with tf.control_dependencies(calibrated):
            kept_loss = _loss_summary(KEPT_LOSS, served_losses, row_weights)
        return tf.raw_ops.MergeSummary(inputs=[curve, kept_loss])

    def _stop_early(
        self,
        newest: Weights,
        served: Weights,
        held_out: np.ndarray,
        row_weights: np.ndarray,
        losses: Tensor,
        others: Sequence[tuple[Tensor, tf.Variable]] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """Serves the newest weights, unless held-out rows show that they have overfitted.

        `held_out` is [rows, members], or [rows, 1] to decide for all members at once. `others` are
        more per-row values, each paired with a variable that stores them for the best weights.
        Returns the summary of `losses`, and a list of the served weights' losses and other values.
        """
        folds, count = held_out.argmax(1), held_out.shape[1]
        best = self._zeros_like(newest, "best_weights", tables.BEST)
        best_losses = tf.Variable(lambda: tf.fill([len(folds), 1], 1e15), False, name="best_losses")
        sizes = np.maximum(held_out.sum(0), 1).astype(np.float32)[:, None]
        excess = (losses - best_losses) * row_weights[:, None]
        mean_excess = tf.math.unsorted_segment_sum(excess, folds, count) / sizes
        squares = tf.square(excess - tf.gather(mean_excess, folds))
        standard_error = tf.sqrt(tf.math.unsorted_segment_sum(squares, folds, count)) / sizes

        summary = functools.partial(_loss_summary, VALIDATION_LOSS, losses, row_weights)
        pairs = [(losses, best_losses), *others]
        is_better = mean_excess < 0
        remember = [best.choose(is_better, newest, best)]
        for values, best_values in pairs:
            better = tf.where(tf.gather(is_better, folds), values, best_values)
            remember.append(best_values.assign(better, read_value=False))
        with tf.control_dependencies(remember):
            tf.compat.v1.add_to_collection(hooks.REMEMBER_BEST, summary())
        serves_newest = mean_excess <= _OVERFIT_STANDARD_ERRORS * standard_error
        with tf.control_dependencies([served.choose(serves_newest, newest, best)]):
            return summary(), [tf.where(tf.gather(serves_newest, folds), *pair) for pair in pairs]
