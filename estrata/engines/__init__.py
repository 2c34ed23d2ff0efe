"""Engines place a job's roles and supply `TF_CONFIG`. The life cycle is the same on all."""

import dataclasses
import importlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from estrata.engines import functions, local
from estrata.engines.local import MAX_RESTARTS, Layout
from estrata.engines.slots import Work, raise_failure
from estrata.errors import EstrataError
from estrata.extras import require

_PACKAGES = {"spark": "pyspark", "ray": "ray"}


@dataclasses.dataclass(frozen=True)
class Engine:
    """`local`, `spark` or `ray`.

    `address` is a Spark master or a Ray cluster. Without one, estrata uses the session that this
    process already has, or else starts a local one.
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

    def _run(
        self,
        work: Work,
        on_start: Callable[[], None],
        on_tick: Callable[[], None],
        on_event: Callable[[str], None] = print,
    ) -> dict[str, Any]:
        self.check()
        backend = importlib.import_module(f"estrata.engines.{self.name}_engine")
        with backend.connected(self.address, len(work.layout.roles)) as connection:
            on_start()
            reports: list[dict[str, Any]] = backend.run(connection, work, on_tick)
        for report in reports:
            for event in report["events"]:
                on_event(event)
        raise_failure(reports)
        return reports[0]

    def launch(
        self,
        command: Sequence[str],
        layout: Layout,
        log_dir: str,
        max_restarts: int = MAX_RESTARTS,
        on_start: Callable[[], None] = lambda: None,
        on_tick: Callable[[], None] = lambda: None,
        on_event: Callable[[str], None] = lambda message: None,
        on_chief_output: Callable[[str], None] | None = None,
    ) -> None:
        """Runs a command once per role, as `local.launch` does."""
        if self.name == "local":
            local.launch(
                command, layout, log_dir, max_restarts, on_start, on_tick, on_event, on_chief_output
            )
            return
        work = Work(command, layout, log_dir, max_restarts, os.getcwd(), sys.executable)
        chief = self._run(work, on_start, on_tick, on_event)
        if on_chief_output:
            for line in chief["output"]:
                on_chief_output(line)

    def call(
        self,
        function: Callable[[], Any],
        workers: int = 0,
        ps: int = 0,
        evaluator: bool = True,
        log_dir: str | None = None,
    ) -> Any:
        """Calls a function once per role, each in a new process, and returns the chief's result."""
        import cloudpickle

        layout = Layout(workers, ps, evaluator)
        payload = cloudpickle.dumps(function)
        log_dir = os.path.abspath(log_dir or tempfile.mkdtemp(prefix="estrata-"))
        command = [sys.executable, "-c", "from estrata.engines.functions import main; main()"]
        if self.name != "local":
            work = Work(
                command, layout, log_dir, MAX_RESTARTS, os.getcwd(), sys.executable, payload
            )
            return pickle.loads(self._run(work, lambda: None, lambda: None)["result"])
        with tempfile.TemporaryDirectory() as folder:
            self.launch([*command, functions.write_request(folder, payload)], layout, log_dir)
            return pickle.loads(functions.read_result(folder))
