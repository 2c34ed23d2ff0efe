"""One pass of `Estimator.evaluate` that counts every row, once and equally, for any `model_fn`."""

import contextlib
import copy
import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_estimator.python.estimator import estimator as stock

from estrata.errors import ModelError
from estrata.lifecycle.evaluator import eval_steps, runtime_check, sample_input, weighting
from estrata.lifecycle.evaluator.accumulators import ROWS, Accumulators, Batch
from estrata.lifecycle.training import graphs, summaries

_LOOK_SECS = 0.2


class EvaluationCancelledError(Exception):
    """The result no longer matters, as when training has ended with a later checkpoint."""


def with_context(input_fn: Callable[..., Any], context: tf.distribute.InputContext | None) -> Any:
    """Passes a share's context. For the whole input, it is passed only if there is no default."""
    parameter = inspect.signature(input_fn).parameters.get("input_context")
    if parameter is None or "input_context" in getattr(input_fn, "keywords", {}):
        return input_fn
    if context is None and parameter.default is not parameter.empty:
        return input_fn
    return functools.partial(input_fn, input_context=context or tf.distribute.InputContext())


def is_running(estimator: tf.estimator.Estimator) -> bool:
    """Whether this is the copy that a `Pass` evaluates."""
    return "_evaluate_run" in vars(estimator)


class Pass(tf.estimator.SessionRunHook):
    """`keep_going` is called a few times a second, and raises to end the pass."""

    is_reported = True
    with_checksum = False

    def __init__(self, spec: tf.estimator.EvalSpec, keep_going: Callable[[], None]) -> None:
        self.spec, self._keep_going = spec, keep_going
        self.input_fn = with_context(spec.input_fn, None)
        self.steps: int | None = spec.steps
        self.extent: eval_steps.Extent | None = None
        self.reading: sample_input.Reading | None = None
        self.result: Any = None
        self.batches, self._next_look = 0, 0.0

    def run(self, estimator: tf.estimator.Estimator, checkpoint_path: str | None) -> Any:
        # Estimator lets no subclass override these, so a copy of the user's own has them wrapped.
        own = copy.copy(estimator)
        own._eval_distribution = None
        own._call_input_fn = functools.partial(self._call_input_fn, own._call_input_fn)
        own._call_model_fn = functools.partial(self._call_model_fn, own._call_model_fn)
        own._evaluate_run = functools.partial(self._evaluate_run, own.config.session_config)
        reported = own.evaluate(
            self.input_fn,
            hooks=self.spec.hooks,
            checkpoint_path=checkpoint_path,
            name=self.spec.name,
        )
        return reported if self.is_reported else self.result

    def read(self, call_input_fn: Callable[[], Any]) -> Any:
        batches, self.reading = sample_input.read(self.spec.input_fn, call_input_fn)
        self._length = batches.cardinality() if isinstance(batches, tf.data.Dataset) else None
        return batches

    def _call_input_fn(self, original: Callable[..., Any], *arguments: Any) -> Any:
        return self.read(lambda: original(*arguments))

    def _call_model_fn(self, original: Any, features: Any, labels: Any, *others: Any) -> Any:
        # A model_fn may take features out of its dictionary.
        given = copy.copy(features) if isinstance(features, dict) else features
        spec = original(features, labels, *others)
        self.batch = Batch(given, labels, spec.loss)
        return spec

    def _refusal(self, folder: str) -> ModelError | None:
        return None if self.reading else sample_input.refusal(folder)

    def hooks(self, of_the_user: list[Any]) -> list[Any]:
        return [*of_the_user, self]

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
            runtime_check.refusing_samples(self._refusal),
            tf.compat.v1.train.MonitoredSession(creator, self.hooks(all_hooks)) as monitored,
        ):
            self.consume(monitored)
        if not self.is_reported:
            return {}
        # In the order of stock's, which a script may print or write as columns.
        self.result = {name: None for name in eval_dict if name in self.result} | self.result
        summaries.spool(output_dir)
        stock._write_dict_to_summary(output_dir, self.result, self.result["global_step"])
        if checkpoint_path:
            stock._write_checkpoint_path_to_summary(
                output_dir, checkpoint_path, self.result["global_step"]
            )
        return self.result

    def after_create_session(self, session: graphs.Session, coord: Any) -> None:
        self.session = session
        self.sums.start(session)
        if eval_steps.is_default(self.spec) and not self.reading:
            self.extent = self.extent or eval_steps.extent_of(session, self._length)
            self.steps = self.steps if self.extent == "endless" else None

    def step(self, monitored: Any) -> float:
        """Evaluates a batch, and returns its rows."""
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECS
            self._keep_going()
        rows: float = monitored.run(self.sums.update)
        self.batches += 1
        return rows

    def consume(self, monitored: Any) -> None:
        """The session absorbs the error that ends the input."""
        if self.reading:
            self._consume_sample(monitored, self.reading)
            return
        while not monitored.should_stop() and self.batches != self.steps:
            self.step(monitored)
            if self.extent == "unknown" and self.batches == eval_steps.DEFAULT_STEPS:
                self.result = self.finish()  # What stock reports, should there be no end.
            if self.extent == "unknown" and self.batches == eval_steps.MOST_BATCHES_OF_DOUBT:
                self.extent, self.steps = "endless", self.batches

    def _consume_sample(self, monitored: Any, sample: sample_input.Reading) -> None:
        of_files = []
        for part in sample.parts:
            sample.open(self.session, part)
            rows = 0.0
            with contextlib.suppress(tf.errors.OutOfRangeError):
                while not monitored.should_stop():
                    rows += self.step(monitored)
                    sample.check(part, rows)
                raise ModelError("A hook ended the evaluation before the sample had been read.")
            of_files.append(self.sums.totals(self.session))
        totals = {
            name: np.diff([each[name] for each in of_files], axis=0, prepend=0)
            for name in of_files[0]
        }
        _require_rows(totals[ROWS].sum())
        self.result = weighting.weighted_metrics(self.sums, self.session, totals, sample)

    def end(self, session: graphs.Session) -> None:
        is_known = self.reading or (self.extent == "endless" and self.result)
        if not is_known:
            self.result = self.finish()

    def finish(self) -> Any:
        totals = self.sums.totals(self.session)
        _require_rows(rows := totals[ROWS].item())
        for name in self.sums.inexact_variables(rows):
            raise ModelError(
                f"{name} is a float32 metric accumulator, which cannot count the {rows:,.0f} "
                "evaluation rows. Make it float64, or evaluate a sample."
            )
        return self.sums.values(self.session, totals)


def _require_rows(rows: float) -> None:
    if not rows:
        raise ModelError("The evaluation input_fn gave no rows, so there are no metrics.")
