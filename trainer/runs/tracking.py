"""Logs a job folder to one MLflow run. A single process does the logging, on any engine."""

import contextlib
import functools
import logging
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from estrata import storage
from estrata.errors import EstrataError, InterruptedJobError
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.logging import quiet
from estrata.process.extras import require
from trainer.runs.results import REPORT, RESULT
from trainer.settings import Job

MLFLOW_RUN = "mlflow.json"
_log = logging.getLogger(__name__)
_POLL_SECS = 5
_MAX_PARAM_LENGTH = 6000  # MLflow's limit.


def _params(job: Job) -> Iterator[tuple[str, str]]:
    left_out = {"tracking", "cloud", "search"}
    for name, value in job.model_dump(mode="json", exclude=left_out, exclude_none=True).items():
        if isinstance(value, dict):
            yield from ((f"{name}.{k}", str(v)[:_MAX_PARAM_LENGTH]) for k, v in value.items())
        else:
            yield name, str(value)


class Tracker:
    def __init__(self, job: Job, job_dir: str) -> None:
        require("mlflow", "mlflow")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        assert job.tracking is not None
        logging.getLogger("mlflow").setLevel(logging.ERROR)
        self._mlflow, self._job, self._settings = mlflow, job, job.tracking
        self._job_dir, self._ledger = job_dir, Ledger(job_dir)
        self._next_poll = 0.0

    @contextlib.contextmanager
    def _as_user_errors(self) -> Iterator[None]:
        try:
            yield
        except self._mlflow.MlflowException as error:
            raise EstrataError(
                f"MLflow: {error.message} What has been trained is safe, and the same command "
                "tries again."
            ) from None

    @functools.cached_property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient(self._settings.mlflow)

    @functools.cached_property
    def _run(self) -> Any:
        # The address may hold a password, so only the run's id is kept.
        if run_id := storage.read_json(self._ledger.path(MLFLOW_RUN)):
            try:
                return self._client.get_run(run_id)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        name = self._settings.experiment or "estrata"
        existing = self._client.get_experiment_by_name(name)
        experiment = existing.experiment_id if existing else self._client.create_experiment(name)
        run = self._client.create_run(experiment, run_name=os.path.basename(self._job_dir))
        storage.write_json(self._ledger.path(MLFLOW_RUN), run.info.run_id)
        return run

    @functools.cached_property
    def _logged(self) -> set[tuple[str, int]]:
        history = functools.partial(self._client.get_metric_history, self._run.info.run_id)
        return {(key, metric.step) for key in self._run.data.metrics for metric in history(key)}

    def _log_metrics(self, points: Iterable[tuple[str, int, float]]) -> None:
        """Logs the (name, step, value) points that the run does not have yet."""
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        unlogged = [
            metric(name, float(value), now, step)
            for name, step, value in sorted(points)
            if (name, step) not in self._logged
        ]
        if unlogged:
            self._client.log_batch(self._run.info.run_id, unlogged)
        self._logged.update((point.key, point.step) for point in unlogged)

    def _log_evaluations(self) -> None:
        for step in self._ledger.evaluated_steps():
            if ("eval_loss", step) not in self._logged:
                metrics = self._ledger.evaluation(step) or {}
                names = metrics.keys() - {"global_step"}
                self._log_metrics((f"eval_{name}", step, metrics[name]) for name in names)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Marks the run as running, and as killed or failed if the block raises."""
        with self._as_user_errors():
            run_id = self._run.info.run_id
            self._client.update_run(run_id, "RUNNING")
        try:
            yield
        except BaseException as error:
            was_stopped = isinstance(error, KeyboardInterrupt | SystemExit | InterruptedJobError)
            with contextlib.suppress(self._mlflow.MlflowException):
                self._client.set_terminated(run_id, "KILLED" if was_stopped else "FAILED")
            raise

    def log_progress(self) -> None:
        """Logs any new evaluations, at most every few seconds."""
        if time.monotonic() >= self._next_poll:
            try:
                self._log_evaluations()
            except self._mlflow.MlflowException as error:  # finish() logs what was missed.
                _log.warning("MLflow: %s", error)
            self._next_poll = time.monotonic() + _POLL_SECS

    @quiet()
    def finish(self, result: Mapping[str, Any]) -> None:
        """Logs any parameters, metrics, files and model that the run lacks, and ends it."""
        with self._as_user_errors():
            run_id = self._run.info.run_id
            if self._client.get_run(run_id).info.status == "FINISHED":
                return
            from estrata.lifecycle.curves import read_curves

            param = self._mlflow.entities.Param
            unlogged = [
                param(k, v) for k, v in _params(self._job) if k not in self._run.data.params
            ]
            self._client.log_batch(run_id, params=unlogged)
            self._log_evaluations()
            losses = read_curves(self._job_dir)["loss"]
            self._log_metrics(("train_loss", step, loss) for step, loss in losses.items())
            for name, estimate in result["metrics"].items():
                self._log_metrics(
                    (f"{name}_{part}".removesuffix("_value"), result["global_step"], value)
                    for part, value in estimate.items()
                )
            with tempfile.TemporaryDirectory() as folder:
                for name in (REPORT, RESULT):
                    storage.copy(os.path.join(self._job_dir, name), os.path.join(folder, name))
                self._client.log_artifacts(run_id, folder)
            self._log_model(os.path.join(self._job_dir, result["export_dir"]))
            self._client.set_terminated(run_id)

    def _log_model(self, export_dir: str) -> None:
        from trainer import pyfunc

        info = self._run.info
        # An interrupted attempt may already have created the model's entry.
        query = f"source_run_id = '{info.run_id}'"
        earlier = self._client.search_logged_models([info.experiment_id], query)
        if earlier:
            model = earlier[0]
        else:
            model = self._client.create_logged_model(info.experiment_id, "model", info.run_id)
        with tempfile.TemporaryDirectory() as folder:
            saved = pyfunc.save(export_dir, folder, info.run_id, model.model_id)
            self._client.log_model_artifacts(model.model_id, saved)
        self._client.finalize_logged_model(model.model_id, "READY")
        if not earlier:
            output = self._mlflow.entities.LoggedModelOutput(model.model_id, 0)
            self._client.log_outputs(info.run_id, [output])
