"""Evaluates checkpoints, each at most once, and hands the results to the exporters."""

import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estrata.coordination import checkpoints, paths
from estrata.coordination.checkpoints import Checkpoint
from estrata.coordination.ledger import Ending, Ledger
from estrata.evaluation.accumulators import EvaluationCancelledError, ExactMetrics
from estrata.evaluation.exporting import Exporters
from estrata.training.inputs import call_with_accepted

Outcome = tuple[dict[str, Any] | None, list[Any]]


class Evaluations:
    """The evaluator's work, which the chief does when there is no evaluator."""

    def __init__(
        self,
        estimator: tf.estimator.Estimator,
        spec: tf.estimator.EvalSpec,
        config: tf.estimator.RunConfig,
        scratch: str,
    ) -> None:
        self._estimator, self._spec, self._config = estimator, spec, config
        self._ledger = Ledger(estimator.config.model_dir)
        self._scratch = scratch
        self._exporters = Exporters(
            self._derived(estimator.model_fn), spec.exporters, self._ledger, scratch
        )
        self._not_before = 0.0
        self._last_step = 0
        self.on_batch: Callable[[], None] = lambda: None

    def _derived(self, model_fn: Callable[..., Any]) -> tf.estimator.Estimator:
        def without_params(features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
            return model_fn(features, labels, mode, config)

        return tf.estimator.Estimator(
            without_params, config=self._config, params=self._estimator.params
        )

    def delay_start(self) -> None:
        self._not_before = time.monotonic() + self._spec.start_delay_secs

    def follow(self, cancelled: Callable[[int], bool]) -> None:
        """Evaluates and exports the newest checkpoint, if it is new and the throttle allows."""
        if time.monotonic() < self._not_before:
            return
        newest = checkpoints.latest(self._ledger.model_dir)
        if newest is None or newest.global_step in (0, self._last_step):
            return
        began = time.monotonic()
        try:
            with checkpoints.pinned(newest, self._scratch) as checkpoint:
                if checkpoint is None:
                    return
                metrics = self._evaluate(checkpoint, lambda: cancelled(newest.global_step))
                ending = self._ledger.ending()
                if ending is None or ending.global_step != newest.global_step:
                    self._exporters.run(checkpoint, metrics)
        except EvaluationCancelledError:
            return
        self._last_step = newest.global_step
        self._not_before = began + self._spec.throttle_secs

    def conclude(self, ending: Ending) -> None:
        path = tf.io.gfile.join(paths.literal(self._ledger.model_dir), ending.checkpoint)
        checkpoint = Checkpoint(path, ending.global_step)
        self._exporters.conclude(checkpoint, self._evaluate(checkpoint, lambda: False), ending)

    def outcome(self, ending: Ending) -> Outcome | None:
        """The final metrics and exports, if all of them are there."""
        metrics = self._ledger.evaluation(ending.global_step)
        if metrics is None or self._exporters.unconcluded(ending):
            return None
        return metrics, self._exporters.results(ending)

    def _evaluate(self, checkpoint: Checkpoint, cancelled: Callable[[], bool]) -> dict[str, Any]:
        if recorded := self._ledger.evaluation(checkpoint.global_step):
            return recorded
        next_look = time.monotonic()

        def on_batch() -> None:
            nonlocal next_look
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + 0.2
                self.on_batch()
                if cancelled():
                    raise EvaluationCancelledError

        exact = ExactMetrics(self._spec.steps, on_batch)

        def model_fn(features: Any, labels: Any, mode: str, config: Any) -> Any:
            spec = self._estimator.model_fn(features, labels, mode, config)
            exact.watch((features, labels), spec.loss)
            return spec

        metrics: dict[str, Any] = self._derived(model_fn).evaluate(
            lambda mode, params, config: exact.watch_input(
                call_with_accepted(self._spec.input_fn, mode=mode, params=params, config=config)
            ),
            hooks=[exact, *self._spec.hooks],
            checkpoint_path=checkpoint.path,
            name=self._spec.name,
        )
        self._ledger.record_evaluation(checkpoint.global_step, metrics)
        return metrics
