"""Runs the role of a job that `TF_CONFIG` names. This is every replica's entry point.

python -m trainer.task --job job.yaml --job-dir DIR
"""

import argparse
import errno
import os
import sys
from collections.abc import Sequence

import estrata
from estrata.engines.restarts import watch_if_replica
from estrata.errors import USER_ERRORS, JobError, disk_full, explain
from estrata.lifecycle.coordination.reports import report_failure
from estrata.process.startup import collect_garbage_less, import_tensorflow_with_onednn
from trainer.data.manifest import Prepared
from trainer.job import full_setting_name, load_job
from trainer.runs import replica
from trainer.runs.folder import JobFolder
from trainer.runs.ownership import await_preparation
from trainer.runs.results import read_result
from trainer.runs.run import complete, write_result
from trainer.settings import Job


def train(job: Job, job_dir: str) -> None:
    """Runs this process's role on prepared data. The chief then writes the result."""
    if not job.model.model_fn:
        import_tensorflow_with_onednn()
    import tensorflow as tf

    from trainer.model.estimator import build_training
    from trainer.model.final_figures import needs_pass
    from trainer.model.hooks import DivergedError
    from trainer.model.plan import make_plan
    from trainer.model.threads import keep_small_products_on_one_thread

    tf.get_logger().setLevel("INFO")
    tf.get_logger().propagate = False  # Beam adds a root handler, which would repeat every line.
    await_preparation(job_dir, lambda: Prepared(job_dir).manifest() is not None)
    manifest = Prepared(job_dir).require_manifest()
    plan = make_plan(job, manifest)
    keep_small_products_on_one_thread(job, plan, manifest.table)
    try:
        metrics, exports = estrata.train_and_evaluate(*build_training(job, job_dir))
    except tf.estimator.NanLossDuringTrainingError:
        raise DivergedError("is not a number", plan.learning_rate) from None
    except tf.errors.OpError as error:
        if os.strerror(errno.ENOSPC) not in error.message:
            raise
        raise disk_full(job_dir) from None
    if estrata.is_chief() and metrics and read_result(job_dir) is None:
        from trainer.runs.reporting import result_and_report  # No other role needs Matplotlib.

        export_dir, step = os.fsdecode(exports[0]), int(metrics["global_step"])
        is_exact = needs_pass(job, manifest, plan.rows)
        write_result(job_dir, *result_and_report(job, job_dir, export_dir, step, is_exact))


def _tuned_settings(flags: Sequence[str]) -> list[str]:
    """Turns a tuning service's `--name value` or `--name=value` flags into overrides."""
    words = iter(flags)
    settings = []
    for word in words:
        if not word.startswith("--"):
            raise JobError(f"Unexpected argument {word!r}.")
        name, equals, value = word[2:].partition("=")
        if not (value := value if equals else next(words, "")):
            raise JobError(f"{word} needs a value.")
        settings.append(f"{full_setting_name(name)}={value}")
    return settings


def _run(arguments: argparse.Namespace, tuning_flags: Sequence[str]) -> None:
    job = load_job(arguments.job, [*arguments.set, *_tuned_settings(tuning_flags)])
    if arguments.launched:
        train(job, arguments.job_dir)
        return
    folder = JobFolder(job, replica.job_dir(arguments.job_dir), print, job.cloud.beam_options)
    if not estrata.is_chief():
        await_preparation(folder.path, folder.is_ready)
        train(job, folder.path)
        return

    def prepare_and_train(_: object) -> None:
        folder.prepare()
        train(job, folder.path)

    replica.check_model_dir()
    with replica.mirroring_events(folder.path):
        result = complete(folder, prepare_and_train)
    replica.hand_over(job, folder.path, result)


def main(argv: Sequence[str] | None = None) -> int:
    collect_garbage_less()
    parser = argparse.ArgumentParser(
        prog="python -m trainer.task", description=__doc__.splitlines()[0], allow_abbrev=False
    )
    add = parser.add_argument
    add("--job", required=True, help="the job file")
    add("--job-dir", help="the folder that all roles share; $AIP_CHECKPOINT_DIR if absent")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting")
    # Set by `estrata run`, which has already locked and checked the folder, and prepares it.
    add("--launched", action="store_true", help=argparse.SUPPRESS)
    try:
        _run(*parser.parse_known_args(argv))
    except USER_ERRORS as error:
        report_failure(error, explain(error))
        print(f"estrata error: {explain(error)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    watch_if_replica()
    sys.exit(main())
