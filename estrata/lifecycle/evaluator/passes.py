"""One pass of `Estimator.evaluate` that counts every row, once and equally, for any `model_fn`."""

import contextlib
import copy
import functools
import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from tensorflow_estimator.python.estimator import estimator as stock

from estrata.errors import ModelError
from estrata.lifecycle.evaluator import runtime_check, sample_input, weighting
from estrata.lifecycle.evaluator.accumulators import ROWS, Accumulators, BatchTensors
from estrata.lifecycle.training import graphs, summaries
from estrata.optimization import rewrites
from estrata.optimization.inputs import stages
from estrata.optimization.stepping import FastSteps

_CHECK_SECS = 0.2
_MAX_EXACT_FLOAT32 = 2**24
_DEFAULT_STEPS = 100  # `EvalSpec`'s default. Here it limits only an endless input.
# An input of unknown length counts as endless after this many batches.
MAX_BATCHES_IF_UNKNOWN = 10_000

InputLength = Literal["finite", "endless", "unknown"]


class EvaluationCancelledError(Exception):
    """The result no longer matters, as when training has ended with a later checkpoint."""


class ExactSteps(tf.estimator.EvalSpec):
    """The spec of a direct `evaluate` call. Its `steps` has no default, so 100 means 100."""


def has_default_steps(spec: tf.estimator.EvalSpec) -> bool:
    return spec.steps == _DEFAULT_STEPS and not isinstance(spec, ExactSteps)


def _repeats_for_ever(nodes: Sequence[Any]) -> bool:
    """Whether the nodes of a graph, or of one function, call `repeat()` with no count."""
    constants = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
    for node in nodes:
        if node.op == "RepeatDataset" or node.op.startswith("ShuffleAndRepeatDataset"):
            count = node.input[1 if node.op == "RepeatDataset" else 4].partition(":")[0]
            if count in constants and tf.make_ndarray(constants[count]) < 0:
                return True
    return False


def _input_length(session: graphs.Session, length: tf.Tensor | None) -> InputLength:
    """Whether the session's input ends. `length` is its cardinality, if it is a dataset."""
    batches = tf.data.UNKNOWN_CARDINALITY if length is None else session.run(length)
    if batches != tf.data.UNKNOWN_CARDINALITY:
        return "finite" if batches >= 0 else "endless"
    graph = session.graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    op_types = {node.op for body in bodies for node in body if not stages.is_own(node)}
    if session.graph.get_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS):
        return "unknown"
    if any(map(_repeats_for_ever, bodies)):
        return "unknown" if "TakeDataset" in op_types else "endless"
    if "IteratorGetNext" not in op_types:
        return "endless"
    open_ended = ("GeneratorDataset", "RandomDataset")
    return "unknown" if any(op.startswith(open_ended) for op in op_types) else "finite"


def with_input_context(
    input_fn: Callable[..., Any], context: tf.distribute.InputContext | None
) -> Any:
    """Binds an input_fn's `input_context`, if it has one. None keeps the parameter's default."""
    parameter = inspect.signature(input_fn).parameters.get("input_context")
    if parameter is None or "input_context" in getattr(input_fn, "keywords", {}):
        return input_fn
    if context is None and parameter.default is not parameter.empty:
        return input_fn
    return functools.partial(input_fn, input_context=context or tf.distribute.InputContext())


def is_pass_estimator(estimator: tf.estimator.Estimator) -> bool:
    """Whether this is the copy of the user's Estimator that an `EvaluationPass` is evaluating."""
    return "_evaluate_run" in vars(estimator)


class EvaluationPass(tf.estimator.SessionRunHook):
    """Runs `Estimator.evaluate` with its own loop over the batches, and float64 sums.

    `check_cancelled` is called a few times a second, and raises to end the pass.
    """

    is_reported = True
    with_checksum = False

    def __init__(self, spec: tf.estimator.EvalSpec, check_cancelled: Callable[[], None]) -> None:
        self.spec, self._check_cancelled = spec, check_cancelled
        self.input_fn = with_input_context(spec.input_fn, None)
        self.steps: int | None = spec.steps
        self.input_length: InputLength | None = None
        self.sample_reader: sample_input.SampleReader | None = None
        self.result: Any = None
        self.batches = 0
        self._next_check = 0.0

    def run(self, estimator: tf.estimator.Estimator, checkpoint_path: str | None) -> Any:
        # Estimator forbids overriding these in a subclass, so they are wrapped on a copy.
        wrapped = copy.copy(estimator)
        wrapped._eval_distribution = None
        wrapped._call_input_fn = functools.partial(self.call_input_fn, wrapped._call_input_fn)
        wrapped._call_model_fn = functools.partial(self._call_model_fn, wrapped._call_model_fn)
        wrapped._evaluate_run = functools.partial(self._evaluate_run, wrapped.config.session_config)
        reported = wrapped.evaluate(
            self.input_fn,
            hooks=self.spec.hooks,
            checkpoint_path=checkpoint_path,
            name=self.spec.name,
        )
        return reported if self.is_reported else self.result

    def call_input_fn(self, original: Callable[..., Any], *arguments: Any) -> Any:
        call = functools.partial(original, *arguments)
        batches, sample, constants = sample_input.find_sample(self.spec.input_fn, call)
        if sample:
            self.sample_reader = sample_input.SampleReader(sample, batches, constants, call)
            return self.sample_reader.batch
        self._length = batches.cardinality() if isinstance(batches, tf.data.Dataset) else None
        return batches

    def _call_model_fn(self, original: Any, features: Any, labels: Any, *others: Any) -> Any:
        # A model_fn may take features out of its dictionary.
        given = copy.copy(features) if isinstance(features, dict) else features
        spec = original(features, labels, *others)
        self.batch = BatchTensors(given, labels, spec.loss)
        return spec

    def _refusal(self, folder: str) -> ModelError | None:
        return None if self.sample_reader else sample_input.refusal(folder)

    def hooks(self, user_hooks: list[Any]) -> list[Any]:
        return [*user_hooks, self, FastSteps()]

    def _evaluate_run(
        self,
        session_config: Any,
        checkpoint_path: str | None,
        scaffold: Any,
        update_op: tf.Operation,
        eval_dict: dict[str, Any],
        all_hooks: list[Any],
        output_dir: str,
    ) -> Any:
        tf.get_logger().info("Starting evaluation of %s", checkpoint_path)
        self.sums = Accumulators(eval_dict, update_op, self.batch, self.with_checksum)
        creator = tf.compat.v1.train.ChiefSessionCreator(
            scaffold, config=session_config, checkpoint_filename_with_path=checkpoint_path
        )
        with (
            runtime_check.rejecting_samples(self._refusal),
            tf.compat.v1.train.MonitoredSession(creator, self.hooks(all_hooks)) as monitored,
        ):
            self.consume(monitored)
        if not self.is_reported:
            return {}
        # Keeps Estimator's order of metrics, since a script may print them as columns.
        self.result = {name: None for name in eval_dict if name in self.result} | self.result
        summaries.spool(output_dir)
        step = self.result["global_step"]
        stock._write_dict_to_summary(output_dir, self.result, step)
        if checkpoint_path:
            stock._write_checkpoint_path_to_summary(output_dir, checkpoint_path, step)
        return self.result

    def begin(self) -> None:
        rewrites.finish()

    def after_create_session(self, session: graphs.Session, coord: Any) -> None:
        self.session = session
        self.sums.start(session)
        if has_default_steps(self.spec) and not self.sample_reader:
            self.input_length = self.input_length or _input_length(session, self._length)
            self.steps = self.steps if self.input_length == "endless" else None

    def step(self, monitored: Any) -> float:
        """Evaluates a batch, and returns its number of rows."""
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + _CHECK_SECS
            self._check_cancelled()
        rows: float = monitored.run(self.sums.update)
        self.batches += 1
        return rows

    def consume(self, monitored: Any) -> None:
        """Evaluates the batches. The session swallows the `OutOfRangeError` at the input's end."""
        if self.sample_reader:
            self._consume_sample(monitored, self.sample_reader)
            return
        while not monitored.should_stop() and self.batches != self.steps:
            self.step(monitored)
            if self.input_length == "unknown" and self.batches == _DEFAULT_STEPS:
                self.result = self.finish()  # Reported, as by Estimator, if the input is endless.
            if self.input_length == "unknown" and self.batches == MAX_BATCHES_IF_UNKNOWN:
                self.input_length, self.steps = "endless", self.batches

    def _consume_sample(self, monitored: Any, sample_reader: sample_input.SampleReader) -> None:
        running_totals = []
        for part in sample_reader.parts:
            sample_reader.open(self.session, part)
            rows = 0.0
            with contextlib.suppress(tf.errors.OutOfRangeError):
                while not monitored.should_stop():
                    rows += self.step(monitored)
                    sample_reader.check(part, rows)
                raise ModelError("A hook ended the evaluation before the sample had been read.")
            running_totals.append(self.sums.totals(self.session))
        totals = {
            name: np.diff([each[name] for each in running_totals], axis=0, prepend=0)
            for name in running_totals[0]
        }
        _require_rows(totals[ROWS].sum())
        self.result = weighting.weighted_metrics(self.sums, self.session, totals, sample_reader)

    def end(self, session: graphs.Session) -> None:
        has_result = self.sample_reader or (self.input_length == "endless" and self.result)
        if not has_result:
            self.result = self.finish()

    def finish(self) -> Any:
        totals = self.sums.totals(self.session)
        _require_rows(rows := totals[ROWS].item())
        for name, variable in self.sums.other_state.items():
            if variable.dtype.base_dtype == tf.float32 and rows > _MAX_EXACT_FLOAT32:
                raise ModelError(
                    f"{name} is a float32 metric accumulator, which cannot count the {rows:,.0f} "
                    "evaluation rows. Make it float64, or evaluate a sample."
                )
        return self.sums.values(self.session, totals)


def _require_rows(rows: float) -> None:
    if not rows:
        raise ModelError("The evaluation input_fn gave no rows, so there are no metrics.")
