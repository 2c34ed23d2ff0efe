"""A job's Estimator and its specs."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

import estrata
from estrata.data.reserved import WEIGHT
from estrata.errors import JobError
from trainer.data.manifest import Manifest, Prepared
from trainer.data.stored import training_rows
from trainer.model import export, hooks, inputs, threads, thresholds
from trainer.model.built_in import BuiltInModel
from trainer.model.encoding import from_raw
from trainer.model.ensemble import Ensemble
from trainer.model.eval_metrics import evaluation_spec, scores_and_threshold
from trainer.model.final_figures import FinalPass, needs_pass
from trainer.model.plan import TrainingPlan, make_plan
from trainer.model.user import UserModel
from trainer.model.warm_start_weights import init_from_carried
from trainer.settings import Job


class TrainingSetup(NamedTuple):
    """The arguments of `train_and_evaluate`."""

    estimator: tf.estimator.Estimator
    train_spec: tf.estimator.TrainSpec
    eval_spec: tf.estimator.EvalSpec


def _model_fn(
    model: inputs.Model,
    prepared: Prepared,
    manifest: Manifest,
    plan: TrainingPlan,
    rule: thresholds.ThresholdTuner | float | None,
) -> Any:
    # An ensemble trains on the validation rows, so it gives their out-of-fold scores.
    held_out = model.validation_scores if isinstance(model, Ensemble) and model.is_blended else None

    @functools.cache
    def mean_weight() -> float:
        return float(inputs.sample_weights(manifest.table, prepared.read_sample()).mean())

    def model_fn(
        features: Any, labels: Any, mode: str, config: tf.estimator.RunConfig
    ) -> tf.estimator.EstimatorSpec:
        if mode == tf.estimator.ModeKeys.TRAIN:
            if not config.num_ps_replicas and config.num_worker_replicas > plan.batch_size:
                raise JobError(
                    f"{config.num_worker_replicas} trainers cannot share a batch of "
                    f"{plan.batch_size} rows."
                )
            spec, losses, step = model.train(features, labels, config)
            reporter = hooks.ProgressHook(losses, step, plan, config.model_dir)
            return spec._replace(training_chief_hooks=(*spec.training_chief_hooks, reporter))
        columns = from_raw(manifest.table, manifest.statistics, features)
        score = functools.partial(model.scores, config=config)
        if mode == tf.estimator.ModeKeys.PREDICT:
            return export.prediction_spec(manifest.table, features, score(columns))
        scores, threshold = scores_and_threshold(score, columns, rule, held_out)
        return evaluation_spec(manifest, scores, threshold, labels, features[WEIGHT], mean_weight())

    return model_fn


def build_training(job: Job, job_dir: str) -> TrainingSetup:
    """Builds the Estimator and specs of a job whose data has been prepared in `job_dir`."""
    prepared = Prepared(job_dir)
    manifest = prepared.require_manifest()
    plan = make_plan(job, manifest)
    rule = thresholds.threshold_rule(job, prepared, manifest)
    model: inputs.Model
    if job.model.model_fn:
        model = UserModel(job, manifest, plan)
    elif plan.has_folds:
        rows = functools.partial(training_rows, prepared, manifest, manifest.gradient_rows)
        model = Ensemble(manifest, plan, rows)
    else:
        validation = functools.partial(training_rows, prepared, manifest, 0)
        reader = validation if manifest.rows.validation else None
        model = BuiltInModel(manifest.table, manifest.statistics, plan, reader)
    if manifest.start and isinstance(model, BuiltInModel):
        init_from_carried(model, prepared)
    config = tf.estimator.RunConfig(
        job_dir,
        tf_random_seed=job.seed,
        save_checkpoints_steps=plan.checkpoint_steps,
        keep_checkpoint_max=3,
        # Estimator's summaries assume one step per Session.run; hooks.ProgressHook's do not.
        save_summary_steps=plan.summary_steps if job.model.model_fn else None,
        log_step_count_steps=None,
        checkpoint_save_graph_def=False,
    )
    config = config.replace(session_config=threads.session_config(job, plan, config))
    chooser = hooks.WeightChooser(plan, job_dir)
    chief_hooks = [chooser]
    if job.eval.stop_after:
        chief_hooks.append(hooks.EarlyStopping(job_dir, job.eval.stop_after))
    sample_input_fn: Any = inputs.sample_input_fn(job_dir)
    sample_input_fn.shared = False  # One process reads the sample before others could start.
    sample_input_fn.estrata_identity = "prepared"  # Drawing a new sample drops old evaluations.
    is_exact = needs_pass(job, manifest, plan.rows)
    final_pass = FinalPass(job_dir, manifest, job.eval.slices) if is_exact else None
    return TrainingSetup(
        tf.estimator.Estimator(_model_fn(model, prepared, manifest, plan, rule), config=config),
        tf.estimator.TrainSpec(
            inputs.training_input_fn(prepared, manifest, plan, model),
            max_steps=plan.steps,
            hooks=chief_hooks if estrata.is_chief() else [],
            saving_listeners=[chooser],
        ),
        tf.estimator.EvalSpec(
            sample_input_fn,
            steps=None,
            exporters=export.RecordingExporter(manifest, prepared.profile_path, final_pass),
            start_delay_secs=0,
            throttle_secs=0,
        ),
    )
