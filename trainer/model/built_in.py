"""The built-in model: the network's batches, loss, train op, and choice of weights to serve."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.columns.statistics import Statistics
from estrata.lifecycle.curves import KEPT_LOSS, VALIDATION_LOSS
from estrata.types import Tensor
from trainer.data.schema import Schema
from trainer.model import hooks, optimizer, tables, threads
from trainer.model.encoding import Columns, Encoder, as_tensors
from trainer.model.network import Network, initial_weights
from trainer.model.network_inputs import CachedInputs, Inputs, by_step, split
from trainer.model.plan import Plan
from trainer.tasks.head import Head

SERVED, QUANTILE_SHIFTS = "served_weights", "quantile_shifts"
# The newest weights are served unless validation finds them this many standard errors worse.
OVERFIT_STANDARD_ERRORS = 1.5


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


def loss_summary(tag: str, losses: Tensor, row_weights: Tensor) -> Tensor:
    """Returns a TensorBoard summary of the weighted mean of [rows, 1] losses."""
    total = tf.reduce_sum(losses * row_weights[:, None])
    mean = tf.math.divide_no_nan(total, tf.reduce_sum(row_weights))
    return tf.raw_ops.ScalarSummary(tags=tag, values=mean)


class BuiltInModel:
    """Builds the training and prediction graphs of the network, for the job's model_fn."""

    def __init__(
        self,
        schema: Schema,
        statistics: Statistics,
        plan: Plan,
        read_validation: Callable[[], tuple[Any, ...]] | None = None,
    ) -> None:
        self._head, self._statistics, self._plan = schema.head, statistics, plan
        self._read_validation = read_validation
        self.encoder = Encoder(schema, statistics, plan.numbers)
        self.network = Network.create(self.encoder, plan, self._head.outputs)
        self.layout = tables.Layout.create(
            self.encoder.sparse_counts,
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
            inputs = inputs._replace(
                coefficients=inputs.coefficients * self._dropout_mask(row_seeds)
            )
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
        whole_epochs = max(self._plan.steps // self._plan.steps_per_epoch, 1)
        return tf.cast(tf.minimum(steps // self._plan.steps_per_epoch, whole_epochs - 1), tf.int32)

    def outputs(self, weights: Tensor, table: tables.Table | None, inputs: Inputs) -> Tensor:
        return self.network(weights, inputs, table.pooled(inputs.bags) if table else None)

    def _table(self, name: str) -> tables.Table | None:
        return tables.Table.zeros(name, self.layout) if self.layout.rows else None

    def _dropout_mask(self, row_seeds: Tensor) -> Tensor:
        """Hashes each row's seed, so a resumed or distributed run drops the very same inputs."""
        random = np.random.default_rng(self._plan.seed)
        multipliers = random.integers(2**31, 2**32, self.encoder.input_count, np.uint32)
        odd_multipliers = multipliers | np.uint32(1)
        noise = tf.reshape(row_seeds, [1, -1]) * odd_multipliers[:, None]  # Wraps around.
        kept = noise >= np.uint32(self._plan.dropout * 2**32)
        scales = tf.cast(kept, tf.float32) / (1 - self._plan.dropout)
        knots, ids = scales[: self.encoder.quantity_count], scales[self.encoder.quantity_count :]
        return tf.concat([knots, knots, tf.ones_like(knots), ids], 0)  # A number keeps its value.

    def _zeros(self, name: str) -> tf.Variable:
        size = self._plan.members * sum(self.network.sizes)
        return tf.Variable(lambda: tf.zeros([size]), trainable=False, name=name)

    def _served_outputs(self, columns: Columns) -> Tensor:
        served = self._zeros(SERVED), self._table(tables.SERVED)
        return self.outputs(*served, self.encoder.inputs(columns))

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

    def train(self, features: Any, labels: Any, config: tf.estimator.RunConfig) -> hooks.Training:
        plan, global_step = self._plan, tf.compat.v1.train.get_global_step()
        weights = tf.Variable(self.initial_weights(), name="weights")
        with tf.compat.v1.colocate_with(weights):
            state = optimizer.State(weights, self._zeros("adam_m"), self._zeros("adam_v"))
        start = global_step.read_value()
        count = tf.clip_by_value(plan.steps - start, 0, tf.shape(features["weights"], tf.int64)[0])
        step_offsets = tf.range(count)
        if config.num_ps_replicas:  # Meanwhile the other trainers take steps too.
            step_offsets *= config.num_worker_replicas
        else:  # All-reduce averages over trainers, each of which holds a part of the batch.
            features = features | {"weights": features["weights"] * config.num_worker_replicas}
        table_steps, initialised, parts = None, [], threads.batch_part_sizes(plan, config)
        if self.layout.rows:
            learner = tables.Learner.create(
                self.layout, config.num_ps_replicas, self.first_table_values
            )
            passes = (
                self.passes(start + step_offsets)
                if plan.steps >= 2 * plan.steps_per_epoch
                else None
            )
            batch_rows = tf.shape(features["weights"])[-2]
            table_steps = tables.TableSteps(
                learner, features["lookups"], batch_rows, plan.batch_size, passes
            )
            initialised = [learner.begin(tf.constant(0))]
        with tf.control_dependencies(initialised):
            totals = optimizer.take_steps(
                state,
                self.network.members,
                functools.partial(
                    step_loss, self._head, self._statistics, self.network, features, parts=parts
                ),
                *optimizer.schedule(plan, tf.cast(start + 1 + step_offsets, tf.float64)),
                table_steps,
            )
        steps_taken = tf.size(totals, tf.int64)
        with tf.control_dependencies([totals]):
            advance = global_step.assign_add(steps_taken, read_value=False)
        with tf.control_dependencies([advance]):
            losses, step = totals / plan.members, global_step.read_value()
        choose = self._choose_weights(weights, table_steps.learner.weights if table_steps else None)
        tf.compat.v1.add_to_collection(hooks.CHOOSE_WEIGHTS, choose)
        # The guard, not Estimator's own check, reports a loss that is not finite.
        total = tf.reduce_sum(tf.where(tf.math.is_finite(losses), losses, 0.0))
        loss = tf.math.divide_no_nan(total, tf.cast(steps_taken, tf.float32))
        guard = hooks.DivergenceGuard(losses, step, plan)
        spec = tf.estimator.EstimatorSpec(
            "train", loss=loss, train_op=step.op, training_hooks=[guard]
        )
        return hooks.Training(spec, losses, step)

    def _choose_weights(self, weights: tf.Variable, table: tables.Table | None) -> Any:
        """Serves the newest weights, unless validation rows show that they have overfitted."""
        served = self._zeros(SERVED)
        newest = tf.identity(weights.read_value())
        shifts = self._quantile_shifts() if self._head.quantiles else None
        served_tables = tables.ServedTables.create(table, has_best=bool(self._read_validation))
        if not self._read_validation:
            return tf.group(served.assign(newest, read_value=False), served_tables.serve(True))
        *columns, labels, row_weights = as_tensors(self._read_validation())
        inputs, targets = self.encode(Columns(*columns), labels)
        outputs = self.network.mean(self.outputs(newest, table, inputs))
        losses = self._head.losses(outputs, targets, self._statistics)
        rows, best = labels.shape[0], self._zeros("best_weights")
        best_losses = tf.Variable(lambda: tf.fill([rows, 1], 1e15), False, name="best_losses")
        excess = (losses - best_losses) * row_weights[:, None]
        mean_excess = tf.reduce_mean(excess)
        standard_error = tf.math.reduce_std(excess) / rows**0.5
        serves_newest = mean_excess <= OVERFIT_STANDARD_ERRORS * standard_error
        summary = functools.partial(loss_summary, row_weights=row_weights)
        new_best = (
            tf.where(mean_excess < 0, newest, best),
            tf.where(mean_excess < 0, losses, best_losses),
        )
        with tf.control_dependencies(new_best):
            remember = tf.group(best.assign(new_best[0]), best_losses.assign(new_best[1]))
        with tf.control_dependencies([remember, served_tables.remember(mean_excess < 0)]):
            tf.compat.v1.add_to_collection(hooks.REMEMBER_BEST, summary(VALIDATION_LOSS, losses))
        chosen = tf.where(serves_newest, newest, best)
        choose = [served.assign(chosen, read_value=False), served_tables.serve(serves_newest)]
        if shifts is not None:
            with tf.control_dependencies(choose):
                outputs = self.outputs(chosen, served_tables.served, inputs)
            scores = self._head.scores(outputs, self._statistics)
            calibration = self.network.mean(scores), labels, row_weights, self._statistics
            choose.append(shifts.assign(self._head.quantile_shifts(*calibration), read_value=False))
        with tf.control_dependencies(choose):
            kept = summary(KEPT_LOSS, tf.where(serves_newest, losses, best_losses))
        return tf.raw_ops.MergeSummary(inputs=[summary(VALIDATION_LOSS, losses), kept])
