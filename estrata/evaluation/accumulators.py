"""Makes `Estimator.evaluate` count every row, once and equally, for any `model_fn`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.errors import ModelError
from estrata.training import graphs
from estrata.training.graphs import Session

_STOCK_DEFAULT_STEPS = 100
_UNKNOWABLE_INPUT_BATCHES = 10_000
_FLOAT32_EXACT = 2**24
_DRAIN_ROWS = 2**15
_SUMS = ("sum", tf.compat.v1.losses.Reduction.SUM)
_ADDS = {"AssignAddVariableOp", "AssignAdd"}


class EvaluationCancelledError(Exception):
    """Training has ended, so this earlier checkpoint no longer matters."""


def _has_endless_source(nodes: Sequence[Any]) -> bool:
    """Given the nodes of a graph, or of one of its functions."""
    constants = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
    for node in nodes:
        if node.op == "RepeatDataset" or node.op.startswith("ShuffleAndRepeatDataset"):
            place = 1 if node.op == "RepeatDataset" else 4
            count = constants.get(node.input[place].partition(":")[0])
            if count is not None and tf.make_ndarray(count) < 0:
                return True
    return False


def _pure_sums(variables: list[tf.Variable]) -> list[tf.Variable]:
    """The float32 accumulators that are only added to, and never read, by an update."""
    added = []
    for variable in variables:
        for update in graphs.writers(variable):
            added += [tensor.op for tensor in update.inputs[1:]]
    feeding = graphs.upstream(added, through_control=False)
    return [
        variable
        for variable in variables
        if variable.dtype.base_dtype == tf.float32
        and all(op.type in _ADDS for op in graphs.writers(variable))
        and not feeding.intersection(graphs.users(variable))
    ]


class ExactMetrics(tf.estimator.SessionRunHook):
    """Corrects the loss, keeps sums in float64, and decides how much of the input to read."""

    def __init__(self, steps: int | None, on_batch: Callable[[], None]) -> None:
        self._steps, self._on_batch = steps, on_batch
        self._batches = self._rows = self._undrained_rows = 0
        self._loss_sum = 0.0

    def watch_input(self, batches: Any) -> Any:
        self._length = batches.cardinality() if isinstance(batches, tf.data.Dataset) else None
        return batches

    def watch(self, batch: Any, loss: tf.Tensor) -> None:
        self._fetches = (graphs.batch_rows(batch), loss)
        # tf.compat.v1.losses notes its reduction on the graph, and nowhere public.
        self._loss_is_sum = loss.graph._last_loss_reduction in _SUMS

    def begin(self) -> None:
        graph = tf.compat.v1.get_default_graph()
        # Estimator adds its mean of batch means last, as a total and a count.
        self._stock_loss = graph.get_collection(tf.compat.v1.GraphKeys.METRIC_VARIABLES)[-2:]
        stock = {variable.name for variable in self._stock_loss}
        local = {v.name: v for v in tf.compat.v1.local_variables() if v.name not in stock}
        self._sums = _pure_sums(list(local.values()))
        self._totals = [np.zeros(variable.shape, np.float64) for variable in self._sums]
        drained = {variable.name for variable in self._sums}
        self._undrainable = [
            variable
            for name, variable in local.items()
            if variable.dtype.base_dtype == tf.float32 and name not in drained
        ]
        self._must_end_by: int | None = None

    def after_create_session(self, session: Session, coord: Any) -> None:
        """Takes the default of 100 batches to mean the whole input, if that has an end."""
        if self._steps != _STOCK_DEFAULT_STEPS:
            return
        batches = tf.data.UNKNOWN_CARDINALITY if self._length is None else session.run(self._length)
        if batches != tf.data.UNKNOWN_CARDINALITY:
            self._steps = None if batches >= 0 else self._steps
            return
        graph = session.graph.as_graph_def()
        bodies = [graph.node, *(function.node_def for function in graph.library.function)]
        kinds = {node.op for body in bodies for node in body}
        has_queue = bool(session.graph.get_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS))
        is_endless = any(map(_has_endless_source, bodies))
        has_input = has_queue or "IteratorGetNext" in kinds
        if not has_input or (is_endless and "TakeDataset" not in kinds):
            return
        self._steps = None
        is_opaque = any("PyFunc" in kind or "RandomDataset" in kind for kind in kinds)
        if has_queue or is_endless or is_opaque:
            self._must_end_by = _UNKNOWABLE_INPUT_BATCHES

    def before_run(self, run_context: Any) -> tf.estimator.SessionRunArgs:
        return tf.estimator.SessionRunArgs(self._fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        rows, loss = run_values.results
        self._batches += 1
        self._rows += int(rows)
        self._undrained_rows += int(rows)
        if rows:
            self._loss_sum += float(loss) * int(rows)
        if self._undrained_rows >= _DRAIN_ROWS:
            self._drain(run_context.session)
        self._on_batch()
        if self._batches == self._steps:
            run_context.request_stop()
        if self._batches == self._must_end_by:
            raise ModelError(
                f"EvalSpec.steps is at its default of 100, and the evaluation input has not ended "
                f"after {self._batches:,} batches. Set steps=None to read it all, or, if it is "
                "endless, any number of batches other than 100."
            )

    def _drain(self, session: Session) -> None:
        self._undrained_rows = 0
        for total, part in zip(self._totals, session.run(self._sums), strict=True):
            total += part
        _load(session, self._sums, [np.zeros_like(total) for total in self._totals])

    def end(self, session: Session) -> None:
        if not self._rows:
            raise ModelError("The evaluation input_fn gave no rows, so there are no metrics.")
        if self._rows > _FLOAT32_EXACT and self._undrainable:
            raise ModelError(
                f"{self._undrainable[0].op.name} is a float32 metric accumulator, which cannot "
                f"count the {self._rows:,} evaluation rows. Make it float64, or evaluate a sample."
            )
        # Estimator reads its results after this hook ends, and so reports and logs these.
        self._drain(session)
        _load(session, self._sums, self._totals)
        if not self._loss_is_sum:
            _load(session, self._stock_loss, [self._loss_sum / self._rows, 1.0])


def _load(session: Session, variables: list[tf.Variable], values: list[Any]) -> None:
    """Sets variables through their initializers, since the graph takes no new operations."""
    feed = {v.initializer.inputs[1]: x for v, x in zip(variables, values, strict=True)}
    session.run([variable.initializer for variable in variables], feed)
