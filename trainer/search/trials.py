"""One trial: the built-in model, with members for each fold, trained without an Estimator.

Every size is an argument of the traced training function. So a process traces it once for each
depth and activation, and its memory does not grow from one trial to the next.
"""

import functools
import math
import os
import tempfile
import threading
from typing import Any

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.columns.statistics import Statistics
from estrata.types import Tensor
from trainer.data.schema import Schema
from trainer.data.stored import EncodedRows, record_weights
from trainer.model import export, optimizer, tables
from trainer.model.built_in import QUANTILE_SHIFTS, SERVED, BuiltInModel, step_loss
from trainer.model.encoding import from_raw
from trainer.model.network import Network
from trainer.model.network_inputs import Inputs
from trainer.model.optimizer import AdamState
from trainer.model.plan import base_plan
from trainer.settings import Job
from trainer.tasks.head import Head

_BLOCK_CELLS = 2**22


@functools.cache
def _state(thread: int) -> AdamState:
    """The optimizer's variables. A thread's trials reuse them, since each new variable leaks."""
    return AdamState(*(tf.Variable([], shape=[None]) for _ in AdamState._fields))


@functools.cache
def _table_state(thread: int) -> tuple[tf.Variable, ...]:
    """The sparse tables' variables: the weights, Adagrad's accumulators, and the pass."""
    return *(tf.Variable([[]], shape=[None, None]) for _ in range(2)), tf.Variable(-1)


@functools.cache
def _train_function(head: Head) -> Any:
    def take_steps(
        states: Any, network: Network, label_stats: Any, batch: Any, schedule: Any, sparse: Any
    ) -> Tensor:
        (state, table_state), table_steps = states, None
        if sparse:
            layout, batch_rows, passes = sparse
            weights, squares = (tables.IdTable(layout, (each,)) for each in table_state[:2])
            learner = tables.TableTrainer(weights, squares, table_state[2])
            table_steps = tables.TableSteps(
                learner, batch["lookups"], batch_rows, batch_rows, passes
            )
        statistics = Statistics.model_construct(**label_stats)
        loss = functools.partial(step_loss, head, statistics, network, batch)
        rates, decays = schedule
        return optimizer.take_steps(state, network.members, loss, rates, decays, table_steps)

    return tf.function(take_steps, autograph=False)


def _call_for_any_size(function: Any, state: Any, *arguments: Any) -> None:
    """Calls a `tf.function` with all sizes unknown, so that only ranks and strings retrace it."""
    values = tf.nest.map_structure(
        lambda x: x if isinstance(x, str) else tf.convert_to_tensor(x), arguments
    )
    specs = tf.nest.map_structure(
        lambda x: x if isinstance(x, str) else tf.TensorSpec([None] * x.ndim, x.dtype), values
    )
    # The single-threaded executor is faster, but hangs on the `tf.cond` of the sparse tables.
    _, table_state = state
    with tf.experimental.function_executor_type("" if table_state else "SINGLE_THREADED_EXECUTOR"):
        function.get_concrete_function(state, *specs)(state, *values)


class Trial:
    """Trains a model with the job's settings, and scores it on the held-out rows.

    `held_out` is [members, rows], and true where a member must not train on a row.

    Attributes:
        outcomes: The labels and predictions of the rows that some member held out.
        row_weights: Those rows' weights, scaled to a mean of 1.
        losses: Those rows' weighted losses. `loss` is their mean.
    """

    def __init__(
        self,
        job: Job,
        schema: Schema,
        statistics: Statistics,
        rows: EncodedRows,
        held_out: np.ndarray,
    ) -> None:
        self.job, self._schema, self._statistics = job, schema, statistics
        self._plan = base_plan(job, schema, statistics, len(rows.records))
        self._model = BuiltInModel(schema, statistics, self._plan)
        inputs, targets = self._model.encode_rows(rows)
        row_weights = record_weights(rows.records)
        weights, table = self._train(inputs, targets, row_weights, ~held_out)
        # Each row is predicted only by the members that did not learn from it.
        scored_rows = np.flatnonzero(held_out.any(0))
        truth, row_weights = rows.records["labels"][scored_rows], row_weights[scored_rows]
        outputs = self._model.outputs(weights, table, inputs.take(tf.constant(scored_rows)))
        scores = schema.head.scores(outputs, statistics)
        scores = np.reshape(scores, (len(held_out), len(scored_rows), -1))
        averaging = held_out[:, scored_rows] / held_out[:, scored_rows].sum(0)
        predicted = np.einsum("mr,mro->ro", averaging, scores)
        self._checkpoint_values = {SERVED: weights, "global_step": np.int64(self._plan.steps)}
        if table:
            self._checkpoint_values[tables.SERVED] = table.shards[0]
        if schema.quantiles:
            shifts = schema.head.quantile_shifts(predicted, truth, row_weights, statistics)
            self._checkpoint_values[QUANTILE_SHIFTS] = shifts
            predicted = schema.head.shifted(predicted, shifts, statistics).numpy()
        self.outcomes = schema.eval_task.scored(truth, predicted)
        self.row_weights = row_weights / row_weights.mean()
        self.losses = schema.head.score_losses(self.outcomes, statistics) * self.row_weights
        self.loss = float(self.losses.mean())

    def _train(
        self, inputs: Inputs, targets: Tensor, row_weights: np.ndarray, in_training: np.ndarray
    ) -> tuple[Tensor, tables.IdTable | None]:
        plan, model, count = self._plan, self._model, len(targets)
        state = _state(threading.get_ident())
        state.weights.assign(start := model.initial_weights())
        state.first.assign(np.zeros_like(start))
        state.second.assign(np.zeros_like(start))
        table_state = _table_state(threading.get_ident()) if model.layout.rows else ()
        if table_state:
            table_state[-1].assign(-1)
        member_weights = (in_training / in_training.mean(1, keepdims=True)).astype(np.float32)
        label_stats = {
            n: np.array(getattr(self._statistics, n)) for n in ("label_mean", "label_scale")
        }
        random = np.random.default_rng(plan.seed)
        epochs = math.ceil(plan.steps * plan.batch_size / count)
        order = np.concatenate([random.permutation(count) for _ in range(epochs)])
        order = order[: plan.steps * plan.batch_size].reshape(plan.steps, plan.batch_size)
        cells_per_step = plan.batch_size * (self._schema.cells_per_row + plan.members)
        steps_per_block = max(1, _BLOCK_CELLS // cells_per_step)
        for first_step in range(0, plan.steps, steps_per_block):
            rows = order[first_step : first_step + steps_per_block]
            steps = first_step + np.arange(len(rows))
            indices = tf.constant(rows.ravel())
            row_seeds = random.integers(1, 2**32, rows.shape, np.uint32)
            weights = member_weights.take(rows, 1).swapaxes(0, 1)
            taken = inputs.take(indices), tf.gather(targets, indices), row_weights[rows.ravel()]
            batch = model.batch(*taken, row_seeds, weights)
            schedule = optimizer.schedule(plan, tf.constant(steps + 1.0))
            sparse = (model.layout, plan.batch_size, model.passes(steps)) if table_state else ()
            train = _train_function(self._schema.head)
            states = state, table_state
            _call_for_any_size(train, states, model.network, label_stats, batch, schedule, sparse)
        shards = (table_state[0].read_value(),) if table_state else ()
        table = tables.IdTable(model.layout, shards) if shards else None
        return state.weights.read_value(), table

    def export(self, record: dict[str, Any], target: str) -> None:
        """Writes the mean of the members as a SavedModel, with `record` in its assets."""

        def model_fn(features: Any, config: tf.estimator.RunConfig) -> tf.estimator.EstimatorSpec:
            scores = self._model.scores(from_raw(self._schema, self._statistics, features), config)
            return export.prediction_spec(self._schema, features, scores)

        with tempfile.TemporaryDirectory() as folder:
            checkpoint = os.path.join(folder, "checkpoint")
            tf.raw_ops.SaveV2(
                prefix=checkpoint,
                tensor_names=list(self._checkpoint_values),
                shape_and_slices=[""] * len(self._checkpoint_values),
                tensors=list(self._checkpoint_values.values()),
            )
            # Grappler would take longer on these tiny graphs than the rest of the export.
            unoptimised = tf.compat.v1.ConfigProto()
            unoptimised.graph_options.rewrite_options.disable_meta_optimizer = True
            config = tf.estimator.RunConfig(folder, session_config=unoptimised)
            estimator = tf.estimator.Estimator(model_fn, config=config)
            export_dir = export.export_model(estimator, checkpoint, self._schema, record, folder)
            # Copy instead of moving: the target may also hold the user's files.
            storage.copy_model(export_dir.decode(), target)
