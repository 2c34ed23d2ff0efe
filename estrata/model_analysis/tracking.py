"""Logs an evaluation to MLflow: its figures, its report and the model."""

import contextlib
import functools
import logging
import os
import re
import tempfile
import time
import urllib.parse
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from estrata import storage
from estrata.errors import EstrataError, InterruptedJobError
from estrata.logging import quiet
from estrata.process.extras import require

# Writes an MLflow model into a folder, given the ids of its run and its entry. Returns its path.
SaveModel: TypeAlias = Callable[[str, str, str], str]
_MAX_PARAM_LENGTH = 6000  # MLflow's limit.
_MAX_PART_LENGTH = 50  # A name has up to five parts, and MLflow allows 250 characters.
_MAX_SLICE_FIGURES = 2000
_RETRIES = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"


def _name_part(text: str) -> str:
    """Returns a part of a name that MLflow accepts. A checksum keeps `<5` apart from `>5`."""
    text = text.replace("@", "_at_").replace("×", "x")  # noqa: RUF001
    safe = re.sub(r"[^\w.\- ]+", "_", text)[:_MAX_PART_LENGTH].rstrip(". ")
    return safe if safe and safe == text else f"{safe}_{zlib.crc32(text.encode()):08x}"


def metric_name(name: str) -> str:
    """Returns a metric's name as MLflow accepts it: `ndcg@10` is `ndcg_at_10`."""
    return "/".join(map(_name_part, name.split("/")))


def figures(result: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yields a result's metrics and changes with their intervals, and its largest slices'."""
    for key, prefix in ("metrics", ""), ("changes", "change/"), ("flips", "flips/"):
        for name, estimate in result.get(key, {}).items():
            for part, value in estimate.items():
                yield f"{prefix}{metric_name(name)}_{part}".removesuffix("_value"), value
    judged = [
        (f"slices/{_name_part(column)}/{_name_part(value)}/", each)
        for column, slices in result["slices"].items()
        for value, each in slices.items()
        if not each["too_small"]
    ]
    judged.sort(key=lambda item: -item[1]["rows"])
    for prefix, each in judged[: _MAX_SLICE_FIGURES // max(len(result["metrics"]), 1)]:
        for name, estimate in each["metrics"].items():
            yield prefix + metric_name(name), estimate["value"]


def _without_password(text: str, uri: str) -> str:
    passwords = re.findall(r"//[^/:]*:(.+)@", uri) + re.findall(
        r"(?i)(?:password|pwd)=([^&;]+)", uri
    )
    for password in passwords:
        for written in password, urllib.parse.unquote(password), urllib.parse.quote(password):
            text = text.replace(written, "***")
    return text


class MlflowRun:
    """One MLflow run, which is created at its first use.

    Args:
        uri: Any tracking URI. It may hold a password, so it is neither shown nor stored.
        name: The run's name.
        experiment: By default, that of `MLFLOW_EXPERIMENT_NAME`, or else `estrata`.

    Example:
        run = MlflowRun("sqlite:///mlflow.db", "week 12")
        run.check()
        run.log_evaluation(evaluation.result, page, {"data": "eval-*"}, save_model)
    """

    _advice = ""  # Ends every error's message.

    def __init__(self, uri: str, name: str, experiment: str | None = None) -> None:
        require("mlflow", "mlflow")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        self._mlflow, self._uri, self._name = mlflow, uri, name
        self._experiment_name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "estrata"

    @contextlib.contextmanager
    def _as_user_errors(self) -> Iterator[None]:
        try:
            yield
        except EstrataError:
            raise
        except Exception as error:  # Each store's driver has errors of its own.
            cause = _without_password(str(error), self._uri).strip()
            raise EstrataError(f"MLflow: {cause}{self._advice}") from None

    @functools.cached_property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient(self._uri)

    @functools.cached_property
    def _experiment_id(self) -> str:
        name = self._experiment_name
        if not (existing := self._client.get_experiment_by_name(name)):
            return str(self._client.create_experiment(name))
        if existing.lifecycle_stage == "deleted":
            raise EstrataError(f"MLflow: the experiment {name!r} is deleted. Restore it first.")
        return str(existing.experiment_id)

    def check(self) -> None:
        """Raises now if the store cannot be used, without MLflow's minutes of retries."""
        with self._as_user_errors(), contextlib.ExitStack() as stack:
            if _RETRIES not in os.environ:
                os.environ[_RETRIES] = "1"
                stack.callback(os.environ.pop, _RETRIES)
            _ = self._experiment_id

    def _open_run(self) -> Any:
        return self._client.create_run(self._experiment_id, run_name=self._name)

    @functools.cached_property
    def _run(self) -> Any:
        return self._open_run()

    @functools.cached_property
    def _logged(self) -> set[tuple[str, int]]:
        history = functools.partial(self._client.get_metric_history, self._run.info.run_id)
        return {(key, metric.step) for key in self._run.data.metrics for metric in history(key)}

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
            with contextlib.suppress(EstrataError), self._as_user_errors():
                self._client.set_terminated(run_id, "KILLED" if was_stopped else "FAILED")
            raise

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

    def _log_model(self, save_model: SaveModel) -> None:
        info = self._run.info
        # An interrupted attempt may already have created the model's entry.
        query = f"source_run_id = '{info.run_id}'"
        earlier = self._client.search_logged_models([info.experiment_id], query)
        if earlier:
            model = earlier[0]
        else:
            model = self._client.create_logged_model(info.experiment_id, "model", info.run_id)
        with tempfile.TemporaryDirectory() as folder:
            saved = save_model(folder, info.run_id, model.model_id)
            self._client.log_model_artifacts(model.model_id, saved)
        self._client.finalize_logged_model(model.model_id, "READY")
        if not earlier:
            output = self._mlflow.entities.LoggedModelOutput(model.model_id, 0)
            self._client.log_outputs(info.run_id, [output])

    @quiet()
    def log_evaluation(
        self,
        result: Mapping[str, Any],
        report: bytes,
        params: Mapping[str, Any],
        save_model: SaveModel,
    ) -> str:
        """Logs whatever the run lacks of these, ends it, and returns its id."""
        with self.running(), self._as_user_errors():
            run_id, step = str(self._run.info.run_id), result.get("global_step", 0)
            unlogged = [
                self._mlflow.entities.Param(name, str(value)[:_MAX_PARAM_LENGTH])
                for name, value in params.items()
                if name not in self._run.data.params
            ]
            self._client.log_batch(run_id, params=unlogged)
            self._log_metrics((name, step, value) for name, value in figures(result))
            with tempfile.TemporaryDirectory() as folder:
                storage.write_bytes(os.path.join(folder, "report.html"), report)
                storage.write_json(os.path.join(folder, "result.json"), result)
                self._client.log_artifacts(run_id, folder)
            self._log_model(save_model)
            self._client.set_terminated(run_id)
        return run_id
