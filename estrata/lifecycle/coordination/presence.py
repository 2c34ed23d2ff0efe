"""Tracks which processes of a run are alive, through heartbeat files in a shared folder.

Each process writes one file of its own and reads the others', so no lock or rename is needed. A
file counts only once its writer is seen to be alive, so the files of an earlier run cannot affect
this one. Clocks of different machines are never compared.
"""

import contextlib
import dataclasses
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import psutil

from estrata import storage
from estrata.errors import EstrataError, FolderInUseError

_log = logging.getLogger(__name__)
_FILE = re.compile(r"[^.]+\.[0-9a-f]{24}\.json")
_FIELDS = {"host", "space", "pid", "started", "beat", "state"}
_Result = TypeVar("_Result")


def _seconds_from(variable: str, default: float) -> float:
    text = os.environ.get(variable, str(default))
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise EstrataError(f"{variable} must be a positive number of seconds, not {text!r}.")


@dataclasses.dataclass(frozen=True)
class Timing:
    """The intervals and timeouts of coordination, in seconds."""

    poll: float  # Between reads of the other roles' files.
    heartbeat: float  # Between writes of this role's file.
    silence: float  # Without a heartbeat, until a role counts as dead.
    wait: float  # The longest wait for a role that is missing or makes no progress.

    @classmethod
    def for_folder(cls, folder: str) -> "Timing":
        # An object store charges for each request, so there a role makes about one per second.
        is_local = storage.renames_atomically(folder) or folder.startswith(("file://", "ram://"))
        poll, beat = (0.05, 0.5) if is_local else (1.5, 3.0)
        silence = _seconds_from("ESTRATA_SILENCE_SECS", 30)
        return cls(poll, min(beat, silence / 4), silence, _seconds_from("ESTRATA_WAIT_SECS", 900))

    @property
    def request_timeout(self) -> float:
        """How long a heartbeat or a poll may stall before it is retried."""
        return min(2 * self.heartbeat, self.silence / 4)

    def throttled(self, function: Callable[[], _Result], polls: int = 1) -> Callable[[], _Result]:
        """Wraps a function so that its result is reused for this many poll intervals."""
        cache: list[_Result] = []
        expires_at = 0.0

        def cached() -> _Result:
            nonlocal expires_at
            if time.monotonic() >= expires_at:
                cache[:] = [function()]
                expires_at = time.monotonic() + polls * self.poll
            return cache[0]

        return cached


@dataclasses.dataclass(frozen=True)
class Member:
    """Another process, as of the last poll."""

    name: str
    id: str
    state: dict[str, Any]
    status: Literal["alive", "unknown", "dead"]
    heard_at: float
    was_alive: bool  # At some time since this process began to poll.


def process_start_time() -> float:
    """An upper bound on the time when this process started, which is known only to a second."""
    return float(psutil.Process().create_time()) + 1


def describe_failure(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def _pid_namespace() -> str:
    """Identifies the PID namespace: equal for processes that can see each other's ids."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return boot.read().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return uuid.uuid4().hex


def _start_after_boot(pid: int) -> float | None:
    """When a running process started, counted from boot so that clock changes do not matter."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(process.create_time() - psutil.boot_time(), 2)
    except psutil.Error:
        return None


class Presence:
    """Publishes this process's `state`, and reads that of those whose names start with `watched`.

    Writing and reading have a thread each, so that a stalled read cannot delay a heartbeat.
    """

    def __init__(self, folder: str, name: str, watched: str = "", **state: Any) -> None:
        self.id = f"{time.time_ns():x}{uuid.uuid4().hex[:8]}"
        self.timing = Timing.for_folder(folder)
        self.state = state
        self._folder, self._name, self._watched = folder, name, watched
        self._file = f"{name}.{self.id}.json"
        self._origin = {
            "host": socket.gethostname(),
            "space": _pid_namespace(),
            "pid": os.getpid(),
            "started": _start_after_boot(os.getpid()),
        }
        self._beat = 0
        self._records: dict[str, Any] = {}
        self._members: dict[str, Member] = {}
        self._is_first_poll = True
        self._beat_at = self._polled_at = time.monotonic()
        self._watched_secs = 0.0
        self._writing, self._polling = threading.Lock(), threading.Lock()
        self._has_polled = threading.Condition()
        self._closed, self._stop_polling = threading.Event(), threading.Event()
        self._heartbeat_thread = threading.Thread(
            target=self._send_heartbeats, name="estrata-beat", daemon=True
        )

    def __enter__(self) -> "Presence":
        self.announce()
        self.poll()
        self._heartbeat_thread.start()
        threading.Thread(target=self._keep_polling, name="estrata-poll", daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._closed.set()
        self.stop_watching()
        self._heartbeat_thread.join(self.timing.silence)
        with contextlib.suppress(OSError):
            if isinstance(error, Exception) and not isinstance(error, FolderInUseError):
                self.announce(failed=describe_failure(error))
            else:
                storage.remove(os.path.join(self._folder, self._file))

    def set_state(self, **state: Any) -> None:
        """Updates the state, which the next heartbeat publishes."""
        self.state.update(state)

    def announce(self, **state: Any) -> None:
        """Updates the state and publishes it at once."""
        with self._writing:
            self.set_state(**state)
            self._beat += 1
            self._beat_at = time.monotonic()
            record = {**self._origin, "beat": self._beat, "state": dict(self.state)}
            storage.write_status(
                os.path.join(self._folder, self._file), record, self.timing.request_timeout
            )

    def members(self, name: str | None = None) -> list[Member]:
        """The other processes, dead ones included, most recently heard last."""
        named = [member for member in self._members.values() if name in (None, member.name)]
        return sorted(named, key=lambda member: (member.heard_at, member.id))

    def poll(self) -> None:
        with self._polling:
            statuses = storage.read_statuses(
                self._folder, self._watched, self.timing.request_timeout
            )
            # Time in which this process could not poll does not count as the others' silence.
            elapsed, self._polled_at = time.monotonic() - self._polled_at, time.monotonic()
            self._watched_secs += min(
                elapsed, max(self.timing.request_timeout, 2 * self.timing.poll)
            )
            members = {}
            for file, content in statuses.items():
                record = self._newest(file, content)
                if record and file != self._file and _FILE.fullmatch(file):
                    members[file] = self._to_member(file, record)
                    self._records[file] = record
            self._members, self._is_first_poll = members, False
        with self._has_polled:
            self._has_polled.notify_all()

    def await_poll(self) -> None:
        """Blocks until the next poll, or for at most two poll intervals."""
        with self._has_polled:
            self._has_polled.wait(2 * self.timing.poll)

    def any_alive(self, is_wanted: Callable[[Member], bool]) -> bool:
        """Whether such a member is alive. If that is unknown, waits for a heartbeat or timeout."""
        while True:
            statuses = {member.status for member in self.members() if is_wanted(member)}
            if "alive" in statuses or "unknown" not in statuses:
                return "alive" in statuses
            self.await_poll()

    def stop_watching(self) -> None:
        self._stop_polling.set()

    def _newest(self, file: str, content: Any) -> dict[str, Any] | None:
        """Returns the newer of the cached and read records: a slow write may follow its retry."""
        known: dict[str, Any] | None = self._records.get(file)
        if not isinstance(content, dict) or not content.keys() >= _FIELDS:
            return known
        return known if known and known["beat"] > content["beat"] else content

    def _to_member(self, file: str, record: dict[str, Any]) -> Member:
        name, member_id, _ = file.split(".")
        before, now = self._members.get(file), self._watched_secs
        has_changed = record != self._records.get(file)
        heard_at = now if has_changed or before is None else before.heard_at
        is_beating = has_changed and not self._is_first_poll
        was_alive = is_beating or (before is not None and before.was_alive)
        is_gone = "failed" in record["state"]
        if not is_gone and record["space"] == self._origin["space"]:
            started = _start_after_boot(record["pid"])
            is_gone = started is None or abs(started - record["started"]) > 2
            was_alive = was_alive or not is_gone
        status: Literal["alive", "unknown", "dead"] = "alive" if was_alive else "unknown"
        if is_gone or now - heard_at > self.timing.silence:
            status = "dead"
        return Member(name, member_id, record["state"], status, heard_at, was_alive)

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(self._beat_at + self.timing.heartbeat - time.monotonic()):
            try:
                if time.monotonic() >= self._beat_at + self.timing.heartbeat:
                    self.announce()
            except OSError as error:
                _log.warning("Could not write to %s: %s", self._folder, error)

    def _keep_polling(self) -> None:
        while not self._stop_polling.wait(self.timing.poll):
            try:
                self.poll()
            except OSError as error:
                _log.warning("Could not read %s: %s", self._folder, error)
                if time.monotonic() - self._polled_at > self.timing.wait:
                    self._members = {}  # So that every wait ends if the store stays down.

    def claim(self, what: str) -> None:
        """Becomes the only live process of this name, or raises `FolderInUseError`.

        Each claimant publishes its file before it reads the others', so of any two at least one
        sees the other. The current holder, which has a `term`, always wins; otherwise the smaller
        id does. The winner takes the next term.
        """
        self.poll()
        while rivals := [rival for rival in self.members(self._name) if rival.status != "dead"]:
            for rival in rivals:
                if rival.status == "alive" and ("term" in rival.state or rival.id < self.id):
                    record = self._records[f"{rival.name}.{rival.id}.json"]
                    raise FolderInUseError(
                        f"Another run (process {record['pid']} on {record['host']}) is using "
                        f"{what}. Wait for it, stop it, or choose another folder."
                    )
            time.sleep(self.timing.poll)
        terms = [rival.state.get("term", 0) for rival in self.members(self._name)]
        self.announce(term=max(terms, default=0) + 1)

    def check_claim(self, what: str) -> None:
        """Raises if another process has taken over, as after this one was suspended for long."""
        self.poll()
        if any(m.state.get("term", 0) > self.state["term"] for m in self.members(self._name)):
            raise FolderInUseError(f"Another run took over {what} while this one was silent.")

    def remove_dead_members(self) -> None:
        for member in self.members():
            if member.status == "dead":
                storage.remove(os.path.join(self._folder, f"{member.name}.{member.id}.json"))
