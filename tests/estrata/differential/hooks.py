"""Scripts that differ in their hooks, listeners and exporters. Each function is one."""

import glob
import os

import tensorflow as tf

from tests.estrata.differential import kit
from tests.estrata.differential.kit import v1

estimators = tf.estimator


def _overfitting(features, labels, mode):
    """Its evaluation loss is lowest at step 20."""
    spec = kit.line(features, labels, mode)
    if mode != kit.EVAL:
        return spec
    return spec._replace(loss=tf.abs(tf.cast(v1.train.get_global_step(), tf.float32) - 20))


class _Saves(estimators.CheckpointSaverListener):
    def __init__(self, notes, last=None):
        self._notes, self._last = notes, last

    def after_save(self, session, step):
        if step:  # Only stock saves at step 0.
            self._notes.append(("saved", int(step)))
        return step == self._last

    def end(self, session, step):
        self._notes.append(("ended", int(step)))


def early_stopping_and_the_best_exporter(run):
    def model_fn(features, labels, mode):
        # The stock hook reads the global step as it is updated, and gets either value.
        step = v1.get_default_graph().as_graph_element(v1.train.get_global_step())
        with tf.control_dependencies([step]):
            return _overfitting(features, labels, mode)

    estimator = run.estimator(model_fn)
    stop = estimators.experimental.stop_if_no_decrease_hook(
        estimator, "loss", 20, run_every_secs=None, run_every_steps=10
    )
    run(estimator, steps=200, hooks=[stop], exporters=estimators.BestExporter("best", kit.receiver))


def latest_and_final_exporters(run):
    latest = estimators.LatestExporter("latest", kit.receiver, exports_to_keep=2)
    final = estimators.FinalExporter("final", kit.receiver)
    run(run.estimator(), steps=30, exporters=[latest, final])


def exporter_of_ones_own(run):
    class Mine(estimators.Estimator):
        pass

    class Keeper(estimators.Exporter):
        name = "keeper"

        def export(self, estimator, export_path, checkpoint_path, eval_result, is_the_final_export):
            files = sorted(map(os.path.basename, glob.glob(f"{checkpoint_path}.*")))
            run.notes.append((type(estimator).__name__, files, is_the_final_export))
            return {"score": float(eval_result["loss"])}

    run(Mine(kit.line, config=run.config()), exporters=Keeper())


def default_throttle(run):
    run(run.estimator(), steps=40, throttle_secs=600)


def listener_that_stops_training(run):
    run(run.estimator(), steps=100, listeners=[_Saves(run.notes, last=20)])


def stop_at_step_hook(run):
    run(run.estimator(), steps=None, hooks=[estimators.StopAtStepHook(num_steps=13)])


def saver_hook_of_ones_own(run):
    saver = estimators.CheckpointSaverHook(run.model_dir, None, 8, checkpoint_basename="mine")
    for steps in (16, 20):
        run(run.estimator(), steps=steps, hooks=[saver], listeners=[_Saves([])])


def saver_hook_in_the_model_fn(run):
    def model_fn(features, labels, mode):
        spec = kit.line(features, labels, mode)
        saver = estimators.CheckpointSaverHook(run.model_dir, None, 7, v1.train.Saver())
        return spec._replace(training_chief_hooks=[saver])

    run(run.estimator(model_fn), listeners=[_Saves(run.notes)])


def hooks_that_feed_and_fetch(run):
    class Watch(estimators.SessionRunHook):
        def __init__(self):
            self._outputs = []
            run.notes.append(self._outputs)

        def before_run(self, context):
            return estimators.SessionRunArgs("output:0", {"scale:0": 0.5})

        def after_run(self, context, values):
            self._outputs.append(values.results)

    def model_fn(features, labels, mode):
        scale = v1.placeholder(tf.float32, [], name="scale")
        return kit.finish(mode, tf.multiply(kit.straight(features), scale, name="output"), labels)

    run(run.estimator(model_fn), steps=10, hooks=[Watch()], eval_hooks=[Watch()])


def summaries(run):
    def model_fn(features, labels, mode):
        v1.summary.scalar("label", tf.reduce_mean(labels))
        # Stock's hook reads the step as it is being increased, and would be one out by chance.
        with tf.control_dependencies(v1.get_collection("global_step_read_op_cache")):
            labels = tf.identity(labels)
        return kit.line(features, labels, mode)

    run(estimators.Estimator(model_fn, config=run.config(save_summary_steps=5)))
    for path in glob.glob(f"{run.model_dir}/events.*"):
        for event in v1.train.summary_iterator(path):
            values = [value for value in event.summary.value if value.tag in ("label", "loss")]
            run.notes += [(event.step, value.tag, value.simple_value) for value in values]


def few_checkpoints_kept(run):
    config = run.config(keep_checkpoint_max=2, save_checkpoints_steps=4)
    run(estimators.Estimator(kit.line, config=config), steps=14)
