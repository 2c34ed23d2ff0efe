"""Evaluates checkpoints, each at most once for an `EvalSpec`, and hands results to exporters."""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estrata.lifecycle.coordination import checkpoints, paths
from estrata.lifecycle.coordination.checkpoints import Checkpoint
from estrata.lifecycle.coordination.ledger import Ending, Ledger
from estrata.lifecycle.coordination.presence import Timing
from estrata.lifecycle.evaluator import passes, sample, sample_input, shares
from estrata.lifecycle.evaluator.exporting import ExportRunner
from estrata.lifecycle.evaluator.passes import EvaluationCancelledError, EvaluationPass
from estrata.lifecycle.training.identity import identify
from estrata.lifecycle.training.inputs import accepts
from estrata.process import memory

FinalResult = tuple[dict[str, Any] | None, list[Any]]


def _call_input_fn(
    original: tf.estimator.Estimator, config: tf.estimator.RunConfig, input_fn: Any, mode: str
) -> Any:
    """Calls `input_fn` through the original Estimator, since TPUEstimator checks that it did."""
    if accepts(input_fn, "config") and "config" not in getattr(input_fn, "keywords", {}):
        input_fn = functools.partial(input_fn, config=copy.deepcopy(config))
    return original._call_input_fn(input_fn, mode)


@dataclasses.dataclass
class SpecEvaluator:
    """Evaluates and exports checkpoints for one `EvalSpec`."""

    estimator: tf.estimator.Estimator
    spec: tf.estimator.EvalSpec
    ledger: Ledger
    exporters: list[ExportRunner]
    not_before: float = 0.0
    last_step: int = 0
    input_length: passes.InputLength | None = None

    def __post_init__(self) -> None:
        if isinstance(eval_sample := getattr(self.spec.input_fn, "sample", None), sample.Sample):
            eval_sample.require_current()  # A stale sample fails now, and not after training.

    def build_input(self) -> Any:
        input_fn = passes.with_input_context(self.spec.input_fn, None)
        return self.estimator._call_input_fn(input_fn, "eval")

    @functools.cached_property
    def identity(self) -> str:
        def checked() -> Any:
            """Raises for an unusable sample, so that no recorded result is returned for it."""
            return sample_input.find_sample(self.spec.input_fn, self.build_input)[0]

        return f"{identify(self.spec.input_fn, checked)}:{self.spec.steps}"

    def recorded(self, global_step: int) -> dict[str, Any] | None:
        return self.ledger.evaluation(global_step, self.spec.name)

    def has_record_of_other_input(self, global_step: int) -> bool:
        """Whether an earlier call evaluated this step on a different input.

        Use it only on an earlier call's records: within one run, each role's input may differ.
        """
        evaluated = self.ledger.evaluated_input(global_step, self.spec.name)
        return evaluated is not None and evaluated != self.identity

    def delay_start(self) -> None:
        self.not_before = time.monotonic() + self.spec.start_delay_secs

    def evaluate_and_export(
        self, checkpoint: Checkpoint, check_cancelled: Callable[[], None]
    ) -> None:
        began = time.monotonic()
        metrics = self.evaluate(checkpoint, check_cancelled)
        ending = self.ledger.ending()
        if ending is None or ending.global_step != checkpoint.global_step:
            for exporter in self.exporters:
                exporter.run(checkpoint, metrics, ending=None)
        self.last_step = checkpoint.global_step
        self.not_before = began + self.spec.throttle_secs

    def evaluate(
        self,
        checkpoint: Checkpoint,
        check_cancelled: Callable[[], None],
        records: Sequence[shares.ShareResult] = (),
    ) -> dict[str, Any]:
        """Merges the `records` of shares if it can, and otherwise reads the input."""
        if recorded := self.recorded(checkpoint.global_step):
            return recorded
        memory.release_if_grown()
        merging = shares.merge_pass(self.spec, records)
        one_pass = merging or EvaluationPass(self.spec, check_cancelled)
        one_pass.input_length = self.input_length
        metrics: dict[str, Any] = one_pass.run(self.estimator, checkpoint.path)
        self.input_length = one_pass.input_length
        self.ledger.record_evaluation(
            checkpoint.global_step, metrics, self.spec.name, self.identity
        )
        return metrics

    def is_shared(self, final: Checkpoint) -> bool:
        """Whether to split the final evaluation among the roles. `input_fn.shared` can opt out."""
        return getattr(self.spec.input_fn, "shared", True) and not self.recorded(final.global_step)


class Evaluator:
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

        def report_progress() -> None:
            self.on_batch()

        self.each: list[SpecEvaluator] = []
        for spec in specs:
            exporters = [
                ExportRunner(each, evaluating, spec.name, self._ledger, scratch, report_progress)
                for each in spec.exporters
            ]
            self.each.append(SpecEvaluator(evaluating, spec, self._ledger, exporters))
        for evaluation in self.each[1:]:  # As in tf.estimator, only a cluster delays the first.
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
        ready = [each for each in self.each if time.monotonic() >= each.not_before]
        if not ready:
            return
        newest = checkpoints.latest(self._ledger.model_dir)
        if newest is None or not 0 < newest.global_step < (self._max_steps or float("inf")):
            return
        if not (due := [each for each in ready if each.last_step != newest.global_step]):
            return

        timing = Timing.for_folder(self._ledger.model_dir)
        is_cancelled = timing.throttled(functools.partial(cancelled, newest.global_step))

        def check_cancelled() -> None:
            self.on_batch()
            if is_cancelled():
                raise EvaluationCancelledError

        pinned = checkpoints.pinned(newest, self._scratch)
        protected = contextlib.nullcontext(newest) if in_step else pinned
        with contextlib.suppress(EvaluationCancelledError), protected as checkpoint:
            if checkpoint is not None:
                for evaluation in due:
                    evaluation.evaluate_and_export(checkpoint, check_cancelled)

    def final_checkpoint(self, ending: Ending) -> Checkpoint:
        path = tf.io.gfile.join(paths.literal(self._ledger.model_dir), ending.checkpoint)
        return Checkpoint(path, ending.global_step)

    def export_final(self, ending: Ending, plan: shares.SharingPlan | None = None) -> None:
        """Evaluates and exports the final checkpoint, from the shares of a `plan` if any."""
        checkpoint = self.final_checkpoint(ending)
        for spec_index, evaluation in enumerate(self.each):
            records = plan.read(spec_index) if plan else ()
            metrics = evaluation.evaluate(checkpoint, self.on_batch, records)
            for exporter in evaluation.exporters:
                exporter.export_final(checkpoint, metrics, ending)

    def outcome(self, ending: Ending) -> FinalResult | None:
        """Returns the final metrics and exports, or None if any is still missing."""
        all_metrics: dict[str, Any] = {}
        for evaluation in self.each:
            metrics = evaluation.recorded(ending.global_step)
            if metrics is None or not all(x.has_final_export(ending) for x in evaluation.exporters):
                return None
            all_metrics = all_metrics or dict(metrics)
            if len(self.each) > 1 and evaluation.spec.name:
                all_metrics |= {f"{evaluation.spec.name}/{name}": x for name, x in metrics.items()}
        return all_metrics, [x.result(ending) for each in self.each for x in each.exporters]
