"""`Experiment`, `learn_runner.run` and their `RunConfig`, built on `train_and_evaluate`."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.util import function_utils

Metrics = dict[str, Any] | None
_UNSET = 0  # The default of `save_checkpoints_secs`, where None means "do not save".
_NEVER_SECS = 10**9


class ModeKeys:
    """The same values as `tf.estimator.ModeKeys`, whose PREDICT is INFER here."""

    TRAIN = "train"
    EVAL = "eval"
    INFER = "infer"


class TaskType:
    MASTER = "master"
    PS = "ps"
    WORKER = "worker"


class RunConfig(tf.estimator.RunConfig):
    def __init__(
        self,
        master: str | None = None,
        num_cores: int = 0,
        log_device_placement: bool = False,
        gpu_memory_fraction: float = 1,
        tf_random_seed: int | None = None,
        save_summary_steps: int = 100,
        save_checkpoints_secs: float | None = _UNSET,
        save_checkpoints_steps: int | None = None,
        keep_checkpoint_max: int = 5,
        keep_checkpoint_every_n_hours: float = 10000,
        log_step_count_steps: int = 100,
        protocol: str | None = None,
        evaluation_master: str = "",
        model_dir: str | None = None,
        session_config: tf.ConfigProto | None = None,
        session_creation_timeout_secs: float = 7200,
    ) -> None:
        if save_checkpoints_steps is not None:
            save_checkpoints_secs = None
        elif save_checkpoints_secs == _UNSET:
            save_checkpoints_secs = 600
        super().__init__(
            model_dir=model_dir,
            tf_random_seed=tf_random_seed,
            save_summary_steps=save_summary_steps,
            save_checkpoints_steps=save_checkpoints_steps,
            save_checkpoints_secs=save_checkpoints_secs,
            session_config=session_config,
            keep_checkpoint_max=keep_checkpoint_max,
            keep_checkpoint_every_n_hours=keep_checkpoint_every_n_hours,
            log_step_count_steps=log_step_count_steps,
            protocol=protocol,
            session_creation_timeout_secs=session_creation_timeout_secs,
        )
        self._master: str = master or self._master
        self._evaluation_master: str = evaluation_master or self._evaluation_master
        # As in 1.15, a `tf.estimator.Estimator` does not read this.
        self.tf_config: Any = tf.ConfigProto(
            log_device_placement=log_device_placement,
            inter_op_parallelism_threads=num_cores,
            intra_op_parallelism_threads=num_cores,
            gpu_options={"per_process_gpu_memory_fraction": gpu_memory_fraction},
        )


def make_export_strategy(
    serving_input_fn: Callable[[], Any],
    default_output_alternative_key: str | None = None,
    assets_extra: Mapping[str, str] | None = None,
    as_text: bool = False,
    exports_to_keep: int | None = 5,
    strip_default_attrs: bool | None = None,
) -> Any:
    """Exports to `export/Servo`. Default attributes are always stripped."""
    if default_output_alternative_key is not None:
        raise ValueError("Choose the default output with the model's export_outputs.")
    return tf.estimator.LatestExporter(
        "Servo", serving_input_fn, assets_extra, as_text, exports_to_keep
    )


class _FinalExporter(tf.estimator.Exporter):
    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter

    @property
    def name(self) -> str:
        return self._exporter.name

    def export(
        self,
        estimator: Any,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> bytes | None:
        if not is_the_final_export:
            return None
        return self._exporter.export(estimator, export_path, checkpoint_path, eval_result, True)


@dataclasses.dataclass(eq=False)
class Experiment:
    """Each checkpoint is evaluated, unless `min_eval_frequency` is 0. No role waits to start."""

    estimator: Any
    train_input_fn: Callable[..., Any]
    eval_input_fn: Callable[..., Any]
    eval_metrics: Any = None
    train_steps: int | None = None
    eval_steps: int | None = 100
    train_monitors: Sequence[Any] | None = None
    eval_hooks: Sequence[Any] | None = None
    local_eval_frequency: int | None = None
    eval_delay_secs: float = 120
    continuous_eval_throttle_secs: float = 60
    min_eval_frequency: int | None = None
    delay_workers_by_global_step: bool = False
    export_strategies: Any = None
    train_steps_per_iteration: int | None = None
    checkpoint_and_export: bool = False
    saving_listeners: Sequence[Any] | None = None
    check_interval_secs: float = 5

    def __post_init__(self) -> None:
        if self.eval_metrics is not None:
            raise ValueError("Put eval_metrics in the model's eval_metric_ops, or use add_metrics.")
        self._exporters = tf.nest.flatten(self.export_strategies or [])

    def extend_train_hooks(self, additional_hooks: Sequence[Any]) -> None:
        self.train_monitors = [*(self.train_monitors or ()), *additional_hooks]

    def _train(self, **limit: int | None) -> Any:
        return self.estimator.train(
            self.train_input_fn,
            self.train_monitors,
            saving_listeners=self.saving_listeners,
            **limit,
        )

    def _export(self, metrics: Metrics) -> list[Any]:
        if not self.estimator.config.is_chief:
            return []
        folder = os.path.join(self.estimator.model_dir, "export")
        checkpoint = self.estimator.latest_checkpoint()
        return [
            each.export(self.estimator, os.path.join(folder, each.name), checkpoint, metrics, True)
            for each in self._exporters
        ]

    def train(self, delay_secs: float | None = None) -> Any:
        return self._train(max_steps=self.train_steps)

    def evaluate(self, delay_secs: float | None = None, name: str | None = None) -> Metrics:
        return self.estimator.evaluate(
            self.eval_input_fn, self.eval_steps, self.eval_hooks, name=name or "one_pass"
        )

    def train_and_evaluate(self) -> tuple[Metrics, list[Any]]:
        """On a cluster, every role calls this."""
        train_spec = tf.estimator.TrainSpec(
            self.train_input_fn, self.train_steps, self.train_monitors, self.saving_listeners
        )
        export_all = self.checkpoint_and_export
        eval_spec = tf.estimator.EvalSpec(
            self.eval_input_fn,
            self.eval_steps,
            hooks=self.eval_hooks,
            exporters=[each if export_all else _FinalExporter(each) for each in self._exporters],
            start_delay_secs=0,
            throttle_secs=_NEVER_SECS if self.min_eval_frequency == 0 and not export_all else 0,
        )
        return tf.estimator.train_and_evaluate(self.estimator, train_spec, eval_spec)

    local_run = train_and_evaluate

    def continuous_train_and_eval(
        self, continuous_eval_predicate_fn: Callable[..., bool] | None = None
    ) -> tuple[Metrics, list[Any]]:
        """Trains, evaluates and exports in turn, for as long as `predicate(metrics)` is true."""
        default_steps = max(self.train_steps // 10, 1) if self.train_steps else 1000
        metrics, exports = None, []
        while self._should_continue(metrics, continuous_eval_predicate_fn):
            self._train(steps=self.train_steps_per_iteration or default_steps)
            metrics = self.evaluate()
            exports = self._export(metrics)
        return metrics, exports

    def _should_continue(self, metrics: Metrics, predicate: Callable[..., bool] | None) -> bool:
        if metrics and self.train_steps and metrics["global_step"] >= self.train_steps:
            return False
        if predicate and "checkpoint_path" in function_utils.fn_args(predicate):
            checkpoint = metrics and self.estimator.latest_checkpoint()
            return predicate(metrics, checkpoint_path=checkpoint)
        return not predicate or predicate(metrics)

    def test(self) -> Metrics:
        """Trains for one step, evaluates for one step, and exports."""
        self._train(steps=1)
        metrics = self.estimator.evaluate(self.eval_input_fn, 1, name="one_pass")
        self._export(metrics)
        return metrics


_SCHEDULES = "train_and_evaluate continuous_train_and_eval evaluate local_run test train"


def run(
    experiment_fn: Callable[..., Experiment],
    output_dir: str | None = None,
    schedule: str | None = None,
    run_config: Any = None,
    hparams: Any = None,
) -> Any:
    """Makes an `Experiment`, and calls its method named `schedule`."""
    if bool(output_dir) == (run_config is not None) or (output_dir and hparams is not None):
        raise ValueError("Give either output_dir, or run_config and perhaps hparams.")
    experiment = experiment_fn(output_dir) if output_dir else experiment_fn(run_config, hparams)
    if not isinstance(experiment, Experiment):
        raise TypeError(f"experiment_fn must return an Experiment, not {experiment!r}.")
    if not hasattr(experiment, schedule := schedule or "train_and_evaluate"):
        raise ValueError(f"schedule must be one of {_SCHEDULES.split()}, not {schedule!r}.")
    return getattr(experiment, schedule)()
