"""Runs a role as a child process. Neither it nor its descendants can outlive the parent."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence

from estrata.errors import EstrataError
from estrata.lifecycle.coordination import journal, reports

# A background shell blocks on a pipe that only the parent holds. However the parent ends, the pipe
# closes and that shell kills the process group. The command is passed as "$@", never as shell text.
_GUARD = """
exec 3<&0 </dev/null
(trap '' TERM INT HUP; read _ <&3; kill -s KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-
"""
LOG_HEADER = b"estrata: the output of "
_TAIL_BYTES = 16_000
_TAIL_LINES = 60


def guarded(command: Sequence[str]) -> list[str]:
    """Wraps a command so that its process group is killed when its standard input closes."""
    return ["/bin/sh", "-c", _GUARD, "estrata", *command]


def claim_log(wanted: str) -> str:
    """Returns the log's path: say `chief.log`, or `chief.2.log` if the first is not estrata's."""
    os.makedirs(os.path.dirname(wanted), exist_ok=True)
    stem, suffix = os.path.splitext(wanted)
    path, numbers = wanted, itertools.count(2)
    while True:
        with contextlib.suppress(FileExistsError), open(path, "xb") as log:
            log.write(LOG_HEADER + os.fsencode(os.path.basename(stem)) + b"\n")
            return path
        if os.path.isfile(path):
            with open(path, "rb") as existing:
                if existing.read(len(LOG_HEADER)) == LOG_HEADER:
                    return path
        path = f"{stem}.{next(numbers)}{suffix}"


class Child:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: str,
        on_output: Callable[[str], None] | None = None,
        folder: str | None = None,
    ) -> None:
        if not command:
            raise EstrataError("No such command: (none given)")
        program = os.path.join(folder or "", command[0]) if os.sep in command[0] else command[0]
        if shutil.which(program) is None:
            raise EstrataError(f"No such command: {command[0]}")
        self._command = list(command)
        self.log = claim_log(log)
        self._on_output = on_output
        self._folder = folder
        self._environment = {**environment, "PYTHONUNBUFFERED": "1"}
        self._launch_id, self._starts = uuid.uuid4().hex, itertools.count()

    def __enter__(self) -> "Child":
        self._resources = contextlib.ExitStack()
        self._report_file = self._resources.enter_context(reports.reserved_file())
        self._notices_seen = 0
        start = f"{self._launch_id}/{next(self._starts)}"
        variables = {reports.VARIABLE: self._report_file, journal.LAUNCH: start}
        with open(self.log, "ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                guarded(self._command),
                env=self._environment | variables,
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if self._on_output else log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops the roles.
            )
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        return self

    def _relay_output(self) -> None:
        if self._process.stdout and self._on_output:
            with self._process.stdout as output, open(self.log, "ab", buffering=0) as log:
                for line in output:
                    log.write(line)
                    self._on_output(line.decode(errors="replace").rstrip("\r\n"))

    def __exit__(self, *_: object) -> None:
        self.send_signal(signal.SIGKILL)
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait()
        self._relay.join(5)
        self._resources.close()

    def restart(self) -> None:
        self.__exit__()
        self.__enter__()

    def poll(self) -> int | None:
        return self._process.poll()

    def report(self) -> reports.Report:
        return reports.read(self._report_file)

    def new_notices(self) -> Sequence[str]:
        notices = self.report().notices[self._notices_seen :]
        self._notices_seen += len(notices)
        return notices

    def send_signal(self, number: int) -> None:
        # The background shell keeps the group's id in use, so no other process can have taken it.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def tail(self) -> str:
        """The end of the output since the last restart, from the last traceback if there is one."""
        self._relay.join(1)  # The last lines may still be on their way to the log.
        with open(self.log, "rb") as log:
            log.seek(max(self._log_start, os.path.getsize(self.log) - _TAIL_BYTES))
            text = log.read().decode(errors="replace")
        start = text.rfind("Traceback (most recent call last)")
        return (text[start:] if start >= 0 else "\n".join(text.splitlines()[-_TAIL_LINES:])).strip()


def await_exit(
    children: Collection[Child], seconds: float, give_up: Callable[[], bool] = lambda: False
) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not give_up():
        if all(child.poll() is not None for child in children):
            return
        time.sleep(0.02)
