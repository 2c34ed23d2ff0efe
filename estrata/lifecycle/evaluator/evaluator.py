"""Evaluates checkpoints, each at most once for an `EvalSpec`, and hands results to exporters."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estrata.lifecycle.coordination import checkpoints, paths
from estrata.lifecycle.coordination.checkpoints import Checkpoint
from estrata.lifecycle.coordination.ledger import Ending, Ledger
from estrata.lifecycle.coordination.presence import Timing
from estrata.lifecycle.evaluator import sample, sample_input, shares
from estrata.lifecycle.evaluator.eval_steps import InputLength
from estrata.lifecycle.evaluator.exporting import Exporters
from estrata.lifecycle.evaluator.passes import (
    EvaluationCancelledError,
    EvaluationPass,
    with_input_context,
)
from estrata.lifecycle.training.identity import identify
from estrata.lifecycle.training.inputs import accepts

FinalResult = tuple[dict[str, Any] | None, list[Any]]


def _call_input_fn(
    original: tf.estimator.Estimator, config: tf.estimator.RunConfig, input_fn: Any, mode: str
) -> Any:
    """Calls it on the original Estimator, which a TPUEstimator's model_fn checks for input."""
    if accepts(input_fn, "config") and "config" not in getattr(input_fn, "keywords", {}):
        input_fn = functools.partial(input_fn, config=copy.deepcopy(config))
    return original._call_input_fn(input_fn, mode)


class Evaluation:
    """Evaluates and exports checkpoints for one `EvalSpec`."""

    def __init__(
        self,
        estimator: tf.estimator.Estimator,
        spec: tf.estimator.EvalSpec,
        ledger: Ledger,
        exporters: Exporters,
    ) -> None:
        self.estimator, self.spec = estimator, spec
        self._ledger, self.exporters = ledger, exporters
        self._not_before = 0.0
        self._last_step = 0
        self._input_length: InputLength | None = None
        if isinstance(drawn := getattr(spec.input_fn, "sample", None), sample.Sample):
            drawn.require_current()  # A stale sample fails now, and not after training.

    def build_input(self) -> Any:
        return self.estimator._call_input_fn(with_input_context(self.spec.input_fn, None), "eval")

    @functools.cached_property
    def identity(self) -> str:
        def checked() -> Any:
            """Raises for an unusable sample, so that no recorded result is returned for it."""
            return sample_input.find_sample(self.spec.input_fn, self.build_input)[0]

        return f"{identify(self.spec.input_fn, checked)}:{self.spec.steps}"

    def recorded(self, global_step: int) -> dict[str, Any] | None:
        return self._ledger.evaluation(global_step, self.spec.name)

    def has_record_of_other_input(self, global_step: int) -> bool:
        """Whether an earlier call evaluated this step on another input.

        Only for an earlier call's records: within one run, each role's input may differ.
        """
        evaluated = self._ledger.evaluated_input(global_step, self.spec.name)
        return evaluated is not None and evaluated != self.identity

    def delay_start(self) -> None:
        self._not_before = time.monotonic() + self.spec.start_delay_secs

    def is_delay_over(self) -> bool:
        return time.monotonic() >= self._not_before

    def is_due(self, global_step: int) -> bool:
        return self.is_delay_over() and global_step != self._last_step

    def evaluate_and_export(
        self, checkpoint: Checkpoint, check_cancelled: Callable[[], None]
    ) -> None:
        began = time.monotonic()
        metrics = self.evaluate(checkpoint, check_cancelled)
        ending = self._ledger.ending()
        if ending is None or ending.global_step != checkpoint.global_step:
            self.exporters.run(checkpoint, metrics)
        self._last_step = checkpoint.global_step
        self._not_before = began + self.spec.throttle_secs

    def evaluate(
        self,
        checkpoint: Checkpoint,
        check_cancelled: Callable[[], None],
        records: Sequence[shares.ShareResult] = (),
    ) -> dict[str, Any]:
        """Merges the `records` of shares if it can, and otherwise reads the input."""
        if recorded := self.recorded(checkpoint.global_step):
            return recorded
        one_pass = shares.merge_pass(self.spec, records) or EvaluationPass(
            self.spec, check_cancelled
        )
        one_pass.input_length = self._input_length
        metrics: dict[str, Any] = one_pass.run(self.estimator, checkpoint.path)
        self._input_length = one_pass.input_length
        step = checkpoint.global_step
        self._ledger.record_evaluation(step, metrics, self.spec.name, self.identity)
        return metrics

    def is_shared(self, final: Checkpoint) -> bool:
        """Whether the roles should share it. A cheap input_fn opts out with `shared = False`."""
        return getattr(self.spec.input_fn, "shared", True) and not self.recorded(final.global_step)


class Evaluations:
    """Runs every `EvalSpec`: in the evaluator, or in the chief when there is no evaluator."""

    def __init__(
        self,
        estimator: tf.estimator.Estimator,
        specs: Sequence[tf.estimator.EvalSpec],
        config: tf.estimator.RunConfig,
        scratch: str,
        max_steps: int | None,
    ) -> None:
        self._ledger, self._scratch = Ledger(estimator.config.model_dir), scratch
        self._max_steps = max_steps
        evaluating = copy.copy(estimator)
        evaluating._config, evaluating._session_config = config, config.session_config
        evaluating._eval_distribution = None
        evaluating._call_input_fn = functools.partial(_call_input_fn, estimator, config)
        self.each: list[Evaluation] = []
        for spec in specs:
            exporters = Exporters(evaluating, spec, self._ledger, scratch, lambda: self.on_batch())
            self.each.append(Evaluation(evaluating, spec, self._ledger, exporters))
        for evaluation in self.each[1:]:  # As in stock, a lone process does not delay the first.
            evaluation.delay_start()
        self.on_batch: Callable[[], None] = lambda: None

    def delay_start(self) -> None:
        self.each[0].delay_start()

    def has_record_of_other_input(self, global_step: int) -> bool:
        return any(evaluation.has_record_of_other_input(global_step) for evaluation in self.each)

    def forget_records_of_other_inputs(self) -> None:
        """Drops the newest checkpoint's results on other inputs. No older one is evaluated."""
        if newest := checkpoints.latest(self._ledger.model_dir):
            for evaluation in self.each:
                if evaluation.has_record_of_other_input(newest.global_step):
                    self._ledger.forget_evaluation(newest.global_step, evaluation.spec.name)

    def evaluate_newest(self, cancelled: Callable[[int], bool], in_step: bool = False) -> None:
        """Evaluates and exports the newest checkpoint, if it is new and the throttle allows.

        With `in_step`, training waits meanwhile. Otherwise this works on a copy of the checkpoint,
        since the chief may delete the original.
        """
        if not any(each.is_delay_over() for each in self.each):
            return
        newest = checkpoints.latest(self._ledger.model_dir)
        if newest is None or not 0 < newest.global_step < (self._max_steps or float("inf")):
            return
        if not (due := [each for each in self.each if each.is_due(newest.global_step)]):
            return

        timing = Timing.for_folder(self._ledger.model_dir)
        is_cancelled = timing.throttled(functools.partial(cancelled, newest.global_step))

        def check_cancelled() -> None:
            self.on_batch()
            if is_cancelled():
                raise EvaluationCancelledError

        pinned = checkpoints.pinned(newest, self._scratch)
        kept = contextlib.nullcontext(newest) if in_step else pinned
        with contextlib.suppress(EvaluationCancelledError), kept as checkpoint:
            if checkpoint is not None:
                for evaluation in due:
                    evaluation.evaluate_and_export(checkpoint, check_cancelled)

    def final_checkpoint(self, ending: Ending) -> Checkpoint:
        path = tf.io.gfile.join(paths.literal(self._ledger.model_dir), ending.checkpoint)
        return Checkpoint(path, ending.global_step)

    def conclude(self, ending: Ending, plan: shares.SharingPlan | None = None) -> None:
        """Evaluates and exports the final checkpoint, from the shares of a `plan` if any."""
        checkpoint = self.final_checkpoint(ending)
        for spec_index, evaluation in enumerate(self.each):
            records = plan.read(spec_index) if plan else ()
            metrics = evaluation.evaluate(checkpoint, self.on_batch, records)
            evaluation.exporters.conclude(checkpoint, metrics, ending)

    def outcome(self, ending: Ending) -> FinalResult | None:
        """The final metrics and exports, if all of them are there."""
        found: dict[str, Any] = {}
        for evaluation in self.each:
            metrics = evaluation.recorded(ending.global_step)
            if metrics is None or evaluation.exporters.unfinished(ending):
                return None
            found = found or dict(metrics)
            if len(self.each) > 1 and evaluation.spec.name:
                found |= {f"{evaluation.spec.name}/{name}": x for name, x in metrics.items()}
        exports = []
        for evaluation in self.each:
            exports += evaluation.exporters.results(ending)
        return found, exports
