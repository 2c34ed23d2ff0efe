"""What one run of a script has done, so that a role which starts the script again can catch up.

A run lasts until the chief's program ends. To be killed or interrupted does not end it.
"""

import os
import time
import uuid
from typing import Any

import psutil

from estrata import storage
from estrata.lifecycle.coordination.ledger import Ledger

# A launcher sets this to ID/START. The id stays the same when it starts a role again.
LAUNCH = "ESTRATA_LAUNCH"
Record = dict[str, Any]


class Journal:
    """A call's key begins with the number of `train()` calls that had begun by then."""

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
        """The chief goes on with a run, or begins one. Returns whether a launcher restarted it."""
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

    def closing(self) -> Record | None:
        """For a role other than the chief: how its run ended, if it has."""
        header = self._header()
        if "closed" not in header:
            return None
        if self.run:
            return header if header["run"] == self.run else None
        return header if self._is_of_this_job(header["cluster"], header["closed"]) else None

    def _is_of_this_job(self, cluster: str, written: float) -> bool:
        """For a record whose run is unknown. A process's start is known to a second."""
        is_restarted = self._launch.partition("/")[2] not in ("", "0")
        is_recent = written > psutil.Process().create_time() + 1
        return cluster == self._cluster and (is_recent or is_restarted)

    def note_end_of(self, role: object) -> None:
        """A role's program has ended well, perhaps without a call, and so outside any run."""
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
        """Keeps only the calls that came before this `train()`."""
        for name in storage.list_folder(os.path.join(self.folder, "calls")):
            number = name.partition("-")[0]
            if number.isdigit() and int(number) >= trains:
                storage.remove(os.path.join(self.folder, "calls", name))
        storage.remove(os.path.join(self.folder, "ended"))
