"""Logs a job folder to one MLflow run. A single process does the logging, on any engine."""

import functools
import logging
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from estrata import storage
from estrata.errors import EstrataError
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.lifecycle.curves import read_curves
from estrata.logging import quiet
from estrata.model_analysis.tracking import MlflowRun, metric_name
from trainer.runs.results import REPORT
from trainer.settings import Job

MLFLOW_RUN = "mlflow.json"
_log = logging.getLogger(__name__)
_POLL_SECS = 5


def _params(job: Job) -> Iterator[tuple[str, Any]]:
    left_out = {"tracking", "cloud", "search"}
    for name, value in job.model_dump(mode="json", exclude=left_out, exclude_none=True).items():
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", each) for key, each in value.items())
        else:
            yield name, value


class Tracker(MlflowRun):
    _advice = " What has been trained is safe, and the same command tries again."

    def __init__(self, job: Job, job_dir: str) -> None:
        assert job.tracking is not None
        experiment = job.tracking.experiment or "estrata"
        super().__init__(job.tracking.mlflow, os.path.basename(job_dir), experiment)
        self._job, self._job_dir, self._ledger = job, job_dir, Ledger(job_dir)
        self._next_poll = 0.0

    def _open_run(self) -> Any:
        # The address may hold a password, so only the run's id is kept.
        if run_id := storage.read_json(self._ledger.path(MLFLOW_RUN)):
            try:
                return self._client.get_run(run_id)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        run = super()._open_run()
        storage.write_json(self._ledger.path(MLFLOW_RUN), run.info.run_id)
        return run

    def _log_evaluations(self) -> None:
        for step in self._ledger.evaluated_steps():
            if ("eval_loss", step) not in self._logged:
                metrics = self._ledger.evaluation(step) or {}
                names = metrics.keys() - {"global_step"}
                self._log_metrics((metric_name(f"eval_{n}"), step, metrics[n]) for n in names)

    def log_progress(self) -> None:
        """Logs any new evaluations, at most every few seconds."""
        if time.monotonic() >= self._next_poll:
            try:
                with self._as_user_errors():
                    self._log_evaluations()
            except EstrataError as error:  # finish() logs what was missed.
                _log.warning("%s", str(error).removesuffix(self._advice))
            self._next_poll = time.monotonic() + _POLL_SECS

    @quiet()
    def finish(self, result: Mapping[str, Any]) -> None:
        """Logs any parameters, metrics, files and model that the run lacks, and ends it."""
        with self._as_user_errors():
            if self._client.get_run(self._run.info.run_id).info.status == "FINISHED":
                return
            self._log_evaluations()
            losses = read_curves(self._job_dir)["loss"]
            self._log_metrics(("train_loss", step, loss) for step, loss in losses.items())
        from trainer import pyfunc

        save = functools.partial(pyfunc.save, os.path.join(self._job_dir, result["export_dir"]))
        report = storage.read_bytes(os.path.join(self._job_dir, REPORT))
        self.log_evaluation(result, report, dict(_params(self._job)), save)
