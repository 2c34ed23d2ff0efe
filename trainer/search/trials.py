"""One trial: the built-in model, with members for each fold, trained without an Estimator.

Every size is an argument of the traced function, so a process traces once for each depth and
activation, and does not grow from one trial to the next.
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
from trainer.data.stored import Stored, weights_of
from trainer.model import export, optimizer, tables
from trainer.model.built_in import QUANTILE_SHIFTS, SERVED, BuiltInModel, step_loss
from trainer.model.encoding import Columns, as_arrays, from_raw
from trainer.model.network import Network
from trainer.model.plan import plan_for
from trainer.model.terms import Inputs
from trainer.settings import Job
from trainer.tasks.task import Task

_BLOCK_CELLS = 2**22


@functools.cache
def _state(thread: int) -> optimizer.State:
    """A thread's trials share these, since TensorFlow never frees the whole of a variable."""
    return optimizer.State(*(tf.Variable([], shape=[None]) for _ in optimizer.State._fields))


@functools.cache
def _table_state(thread: int) -> tuple[tf.Variable, ...]:
    """As `tables.Learner` lists them."""
    return *(tf.Variable([[]], shape=[None, None]) for _ in range(2)), tf.Variable(-1)


def _learner(layout: tables.Layout, state: tuple[tf.Variable, ...]) -> tables.Learner:
    weights, squares, begun = state
    return tables.Learner(tables.Table(layout, (weights,)), tables.Table(layout, (squares,)), begun)


@functools.cache
def _stepper(head: Task) -> Any:
    def take_steps(
        states: Any, network: Network, fitted: Any, batch: Any, schedule: Any, sparse: Any
    ) -> Tensor:
        (state, table_state), run = states, None
        if sparse:
            layout, lanes, passes = sparse
            run = tables.Run(_learner(layout, table_state), batch["lookups"], lanes, lanes, passes)
        loss = functools.partial(
            step_loss, head, Statistics.model_construct(**fitted), network, batch
        )
        rates, decays = schedule
        return optimizer.take_steps(state, network.members, loss, rates, decays, run)

    return tf.function(take_steps, autograph=False)


def _call_for_any_size(function: Any, state: Any, *arguments: Any) -> None:
    """Only text, the ranks of numbers and how they are nested choose the graph."""
    values = tf.nest.map_structure(
        lambda x: x if isinstance(x, str) else tf.convert_to_tensor(x), arguments
    )
    specs = tf.nest.map_structure(
        lambda x: x if isinstance(x, str) else tf.TensorSpec([None] * x.ndim, x.dtype), values
    )
    # The tables' step has a branch, which in that executor waits for ever on a worker's one thread.
    _, table_state = state
    with tf.experimental.function_executor_type("" if table_state else "SINGLE_THREADED_EXECUTOR"):
        function.get_concrete_function(state, *specs)(state, *values)


class Trial:
    """`held_out` is [members, rows], and true where a member must not learn from a row."""

    def __init__(
        self,
        job: Job,
        schema: Schema,
        statistics: Statistics,
        rows: Stored,
        held_out: np.ndarray,
    ) -> None:
        self.job, self._schema, self._statistics = job, schema, statistics
        self._plan = plan_for(job, schema, statistics, len(rows.records))
        self._model = BuiltInModel(schema, statistics, self._plan)
        *columns, truth = as_arrays(rows)
        inputs, targets = self._model.encode(Columns(*columns), truth)
        row_weights = weights_of(rows.records)
        self._weights, self._table = self._train(inputs, targets, row_weights, ~held_out)
        # Each row is predicted only by the members that did not learn from it.
        judged = np.flatnonzero(held_out.any(0))
        outputs = self._model.outputs(self._weights, self._table, inputs.take(tf.constant(judged)))
        scores = np.reshape(
            schema.head.scores(outputs, statistics), (len(held_out), len(judged), -1)
        )
        predicted = np.einsum(
            "mr,mro->ro", held_out[:, judged] / held_out[:, judged].sum(0), scores
        )
        self._saved = {SERVED: self._weights, "global_step": np.int64(self._plan.steps)}
        if self._table:
            self._saved[tables.SERVED] = self._table.shards[0]
        if schema.quantiles:
            fitting = predicted, truth[judged], row_weights[judged], statistics
            shifts = self._saved[QUANTILE_SHIFTS] = schema.head.quantile_shifts(*fitting)
            predicted = schema.head.shifted(predicted, shifts, statistics).numpy()
        self.outcomes = schema.head.scored(truth[judged], predicted)
        self.row_weights = row_weights[judged] / row_weights[judged].mean()
        self.losses = schema.head.score_losses(self.outcomes, statistics) * self.row_weights
        self.loss = float(self.losses.mean())

    def _train(
        self, inputs: Inputs, targets: Tensor, row_weights: np.ndarray, learns: np.ndarray
    ) -> tuple[Tensor, tables.Table | None]:
        plan, model, count = self._plan, self._model, len(targets)
        state = _state(threading.get_ident())
        state.weights.assign(start := model.initial_weights())
        state.first.assign(np.zeros_like(start))
        state.second.assign(np.zeros_like(start))
        table_state = _table_state(threading.get_ident()) if model.layout.rows else ()
        if table_state:
            table_state[-1].assign(-1)
        member_weights = (learns / learns.mean(1, keepdims=True)).astype(np.float32)
        fitted = {n: np.array(getattr(self._statistics, n)) for n in ("label_mean", "label_scale")}
        random = np.random.default_rng(plan.seed)
        epochs = math.ceil(plan.steps * plan.batch_size / count)
        order = np.concatenate([random.permutation(count) for _ in range(epochs)])
        order = order[: plan.steps * plan.batch_size].reshape(plan.steps, plan.batch_size)
        cells_per_step = plan.batch_size * (self._schema.cells_per_row + plan.members)
        length = max(1, _BLOCK_CELLS // cells_per_step)
        for done in range(0, plan.steps, length):
            rows = order[done : done + length]
            places = tf.constant(rows.ravel())
            tickets = random.integers(1, 2**32, rows.shape, np.uint32)
            weights = member_weights.take(rows, 1).swapaxes(0, 1)
            batch = model.batch(
                inputs.take(places),
                tf.gather(targets, places),
                row_weights[rows.ravel()],
                tickets,
                weights,
            )
            schedule = optimizer.schedule(plan, tf.constant(done + 1.0 + np.arange(len(rows))))
            stepper = _stepper(self._schema.head)
            sparse: Any = ()
            if table_state:
                sparse = model.layout, plan.batch_size, model.passes(done + np.arange(len(rows)))
            states = state, table_state
            _call_for_any_size(stepper, states, model.network, fitted, batch, schedule, sparse)
        table = tables.Table(model.layout, (table_state[0].read_value(),)) if table_state else None
        return state.weights.read_value(), table

    def export(self, record: dict[str, Any], target: str) -> None:
        def model_fn(features: Any, config: tf.estimator.RunConfig) -> tf.estimator.EstimatorSpec:
            scores = self._model.scores(from_raw(self._schema, self._statistics, features), config)
            return export.prediction_spec(self._schema, features, scores)

        with tempfile.TemporaryDirectory() as folder:
            checkpoint = os.path.join(folder, "checkpoint")
            tf.raw_ops.SaveV2(
                prefix=checkpoint,
                tensor_names=list(self._saved),
                shape_and_slices=[""] * len(self._saved),
                tensors=list(self._saved.values()),
            )
            # Optimising the graphs that restore and save one variable would take longest of all.
            plain = tf.compat.v1.ConfigProto()
            plain.graph_options.rewrite_options.disable_meta_optimizer = True
            config = tf.estimator.RunConfig(folder, session_config=plain)
            estimator = tf.estimator.Estimator(model_fn, config=config)
            staged = export.export_model(estimator, checkpoint, self._schema, record, folder)
            storage.copy_model(
                staged.decode(), target
            )  # The folder may also hold the user's files.
