"""Records the calls that a script has finished, so that a restarted role can catch up.

The records belong to one run, which lasts until the chief's program returns or fails. A kill or an
interrupt does not end the run.
"""

import os
import time
import uuid
from typing import Any

from estrata import storage
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.lifecycle.coordination.presence import process_start_time

# A launcher sets this to ID/N, where N counts the role's restarts and ID stays the same.
LAUNCH = "ESTRATA_LAUNCH"
Record = dict[str, Any]


class Journal:
    """One file for each call. Its key starts with the number of `train()` calls begun so far."""

    def __init__(self, model_dir: str, cluster: str) -> None:
        self.folder = Ledger(model_dir).path("script")
        self.run: str | None = None
        self._cluster, self._launch = cluster, os.environ.get(LAUNCH, "")

    def _header(self) -> Record:
        return storage.read_json(os.path.join(self.folder, "run.json")) or {}

    def _write_header(self, **more: Any) -> None:
        header = {"run": self.run, "cluster": self._cluster, "launch": self._launch, **more}
        storage.write_json(os.path.join(self.folder, "run.json"), header)

    def open(self) -> bool:
        """Resumes or starts a run, on the chief. Returns whether a launcher restarted the chief."""
        header = self._header()
        last = header.get("launch", "")
        is_restart = last != self._launch and last.split("/")[0] == self._launch.split("/")[0]
        if "run" in header and (is_restart or "closed" not in header):
            self.run = header["run"]
        else:
            self.run = uuid.uuid4().hex
            storage.remove(os.path.join(self.folder, "calls"))
        self._write_header()
        return is_restart

    def close(self, failure: str | None) -> None:
        self._write_header(closed=time.time(), failure=failure)

    def closed_run(self) -> Record | None:
        """Tells a role other than the chief how the run ended. Returns None if it has not."""
        header = self._header()
        if "closed" not in header:
            return None
        if self.run:
            return header if header["run"] == self.run else None
        return header if self._is_of_this_job(header["cluster"], header["closed"]) else None

    def _is_of_this_job(self, cluster: str, written_at: float) -> bool:
        """Whether a record that names no known run was written by the current job."""
        is_restarted = self._launch.partition("/")[2] not in ("", "0")
        is_recent = written_at > process_start_time()
        return cluster == self._cluster and (is_recent or is_restarted)

    def record_end_of(self, role: object) -> None:
        """Records that a role's program has succeeded. If it made no call, it has no run."""
        record = {"run": self.run, "cluster": self._cluster, "time": time.time()}
        storage.write_json(os.path.join(self.folder, "ended", f"{role}.json"), record)

    def has_ended(self, role: object) -> bool:
        record = storage.read_json(os.path.join(self.folder, "ended", f"{role}.json"))
        if record and record["run"]:
            return bool(record["run"] == self.run)
        return bool(record) and self._is_of_this_job(record["cluster"], record["time"])

    def _path(self, key: str) -> str:
        return os.path.join(self.folder, "calls", f"{key}.json")

    def read(self, key: str) -> Record:
        record = storage.read_json(self._path(key))
        return record if isinstance(record, dict) and record.get("run") == self.run else {}

    def write(self, key: str, **record: Any) -> None:
        storage.write_json(self._path(key), record | {"run": self.run})

    def forget_from(self, trains: int) -> None:
        """Removes the records of `train()` number `trains` and of every later call."""
        for name in storage.list_folder(os.path.join(self.folder, "calls")):
            number = name.partition("-")[0]
            if number.isdigit() and int(number) >= trains:
                storage.remove(os.path.join(self.folder, "calls", name))
        storage.remove(os.path.join(self.folder, "ended"))
