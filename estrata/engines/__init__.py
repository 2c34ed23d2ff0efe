"""Engines start a job's roles, each with its `TF_CONFIG`: locally, on Spark or on Ray."""

import dataclasses
import importlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from estrata.compat import tf1
from estrata.engines import local
from estrata.engines.layout import Layout
from estrata.engines.processes import claim_log
from estrata.engines.slots import relay_reports
from estrata.engines.work import Listener, Work, read_result, write_request
from estrata.errors import EstrataError
from estrata.process.extras import require

_PACKAGES = {"spark": "pyspark", "ray": "ray"}


@dataclasses.dataclass(frozen=True)
class Engine:
    """Where a job's roles run.

    Args:
        name: `local`, for processes on this machine, or `spark` or `ray`.
        address: A Spark master or a Ray cluster. Without one, estrata uses the session that this
            process already has, or else starts a local one.

    Example:
        >>> def train():
        ...     return estrata.train_and_evaluate(make_estimator(), train_spec, eval_spec)
        >>> metrics, exports = Engine("spark").call(train, workers=2)
    """

    name: str = "local"
    address: str | None = None

    def check(self) -> None:
        if self.name in _PACKAGES:
            require(_PACKAGES[self.name], self.name)
        elif self.name != "local":
            raise EstrataError(f"The engine is local, spark or ray, not {self.name!r}.")
        elif self.address:
            raise EstrataError("An address needs the engine spark or ray.")

    def _run_in_slots(self, work: Work, listener: Listener) -> dict[str, Any]:
        """Runs the roles on Spark or Ray, and returns the chief's report."""
        self.check()
        backend = importlib.import_module(f"estrata.engines.{self.name}_engine")
        with backend.connected(self.address, len(work.layout.roles)) as connection:
            listener.on_start()
            logs = [claim_log(work.log(role)) for role in work.layout.roles]
            reports: list[dict[str, Any]] = backend.run(connection, work, listener.on_tick)
        relay_reports(reports, logs, listener)
        return reports[0]

    def launch(self, work: Work, listener: Listener) -> None:
        """Runs a command once per role, under `TF_CONFIG`, until the chief exits.

        Raises:
            RoleFailedError: A role exited with an error, or was killed over `max_restarts` times.
            InterruptedJobError: This process was told to stop; the chief has saved a checkpoint.
        """
        if self.name == "local":
            local.run(work, listener)
        else:
            self._run_in_slots(work, listener)

    def call(
        self,
        function: Callable[[], Any],
        workers: int = 0,
        ps: int = 0,
        evaluator: bool = True,
        log_dir: str | None = None,
    ) -> Any:
        """Calls a function once per role, each in a new process, and returns the chief's result.

        Args:
            function: Takes no arguments. It and its result are pickled with cloudpickle.
            workers: The number of trainers besides the chief.
            ps: The number of parameter servers. With none, trainers use all-reduce.
            evaluator: Whether to start an evaluator. Without one, the chief evaluates.
            log_dir: The folder for each role's log. The default is a temporary one.
        """
        import cloudpickle

        layout = Layout(workers, ps, evaluator)
        payload = cloudpickle.dumps(function)
        log_dir = os.path.abspath(log_dir or tempfile.mkdtemp(prefix="estrata-"))
        # Before unpickling, which may import a module of the user's that needs TensorFlow 1.
        start = "import estrata; estrata.use_tf1(); " if tf1.is_on() else ""
        start += "from estrata.engines.work import run_request; run_request()"
        command = [sys.executable, "-c", start]
        if self.name != "local":
            work = Work(command, layout, log_dir, function=payload)
            return pickle.loads(self._run_in_slots(work, Listener(on_event=print))["result"])
        with tempfile.TemporaryDirectory() as folder:
            command.append(write_request(folder, payload))
            local.run(Work(command, layout, log_dir), Listener())
            return pickle.loads(read_result(folder))
