"""Who is taking part in a run, told through files in a shared folder.

Every process writes one file of its own and reads the others', so nothing here needs a lock or a
rename. A file only counts once its writer is seen to be alive, so files left by an earlier run
can neither start nor end this one. Clocks of different machines are never compared.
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
_Seen = TypeVar("_Seen")


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, str(default))
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise EstrataError(f"{variable} must be a positive number of seconds, not {text!r}.")


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds: between looks, between heartbeats, until silence is death, and the longest wait."""

    poll: float
    heartbeat: float
    silence: float
    wait: float

    @classmethod
    def for_folder(cls, folder: str) -> "Timing":
        # A store charges for each request, so a role makes one a second, and as many for the rest.
        is_near = storage.renames_atomically(folder) or folder.startswith(("file://", "ram://"))
        poll, beat = (0.05, 0.5) if is_near else (1.5, 3.0)
        silence = _seconds("ESTRATA_SILENCE_SECS", 30)
        return cls(poll, min(beat, silence / 4), silence, _seconds("ESTRATA_WAIT_SECS", 900))

    @property
    def request_timeout(self) -> float:
        """How long a heartbeat or a look may stall before it is made again."""
        return min(2 * self.heartbeat, self.silence / 4)

    def throttled(self, look: Callable[[], _Seen], polls: int = 1) -> Callable[[], _Seen]:
        """Gives what `look` last saw, until that is some polls old."""
        seen: list[_Seen] = []
        next_look = 0.0

        def spared() -> _Seen:
            nonlocal next_look
            if time.monotonic() >= next_look:
                seen[:] = [look()]
                next_look = time.monotonic() + polls * self.poll
            return seen[0]

        return spared


@dataclasses.dataclass(frozen=True)
class Member:
    """One process as last seen. `unproven` means not yet seen to be either alive or dead."""

    name: str
    id: str
    state: dict[str, Any]
    status: Literal["alive", "unproven", "dead"]
    heard_at: float
    current: bool  # It was alive at some time since this process began to watch.


def _process_space() -> str:
    """Equal for two processes only if they can see each other's process ids."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return boot.read().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return uuid.uuid4().hex


def _start_ticks(pid: int) -> float | None:
    """When a running process began, counted from boot so that clock changes do not matter."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(process.create_time() - psutil.boot_time(), 2)
    except psutil.Error:
        return None


class Presence:
    """This process's file, kept fresh by one thread, while another reads those of `watched` names.

    They are two so that a read which stalls cannot hold up a heartbeat.
    """

    def __init__(self, folder: str, name: str, watched: str = "", **state: Any) -> None:
        self.id = f"{time.time_ns():x}{uuid.uuid4().hex[:8]}"
        self.timing = Timing.for_folder(folder)
        self.state = state
        self._folder, self._name, self._watched = folder, name, watched
        self._file = f"{name}.{self.id}.json"
        self._origin = {
            "host": socket.gethostname(),
            "space": _process_space(),
            "pid": os.getpid(),
            "started": _start_ticks(os.getpid()),
        }
        self._beat = 0
        self._records: dict[str, Any] = {}
        self._members: dict[str, Member] = {}
        self._first_look = True
        self._beat_at = self._looked_at = time.monotonic()
        self._watched_secs = 0.0
        self._writing, self._looking = threading.Lock(), threading.Lock()
        self._has_looked = threading.Condition()
        self._closed, self._unwatched = threading.Event(), threading.Event()
        self._beats = threading.Thread(target=self._keep_beating, name="estrata-beat", daemon=True)
        self._looks = threading.Thread(target=self._keep_looking, name="estrata-look", daemon=True)

    def __enter__(self) -> "Presence":
        self.announce()
        self.look()
        self._beats.start()
        self._looks.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._closed.set()
        self.stop_watching()
        self._beats.join(self.timing.silence)
        with contextlib.suppress(OSError):
            if isinstance(error, Exception) and not isinstance(error, FolderInUseError):
                self.announce(failed=f"{type(error).__name__}: {error}"[:2000])
            else:
                storage.remove(os.path.join(self._folder, self._file))

    def set_state(self, **state: Any) -> None:
        """Changes the state that the next heartbeat carries."""
        self.state.update(state)

    def announce(self, **state: Any) -> None:
        """Changes the state and publishes it at once."""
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
        found = [member for member in self._members.values() if name in (None, member.name)]
        return sorted(found, key=lambda member: (member.heard_at, member.id))

    def look(self) -> None:
        with self._looking:
            posts = storage.read_statuses(self._folder, self._watched, self.timing.request_timeout)
            # Nobody is silent for the time in which this process could not have heard them.
            elapsed, self._looked_at = time.monotonic() - self._looked_at, time.monotonic()
            self._watched_secs += min(
                elapsed, max(self.timing.request_timeout, 2 * self.timing.poll)
            )
            members = {}
            for file, posted in posts.items():
                record = self._newest(file, posted)
                if record and file != self._file and _FILE.fullmatch(file):
                    members[file] = self._judge(file, record)
                    self._records[file] = record
            self._members, self._first_look = members, False
        with self._has_looked:
            self._has_looked.notify_all()

    def await_poll(self) -> None:
        """Pauses until there may be news."""
        with self._has_looked:
            self._has_looked.wait(2 * self.timing.poll)

    def stop_watching(self) -> None:
        self._unwatched.set()

    def _newest(self, file: str, posted: Any) -> dict[str, Any] | None:
        """A write that stalled, and was made again, may land after a later one."""
        known: dict[str, Any] | None = self._records.get(file)
        if not isinstance(posted, dict) or not posted.keys() >= _FIELDS:
            return known
        return known if known and known["beat"] > posted["beat"] else posted

    def _judge(self, file: str, record: dict[str, Any]) -> Member:
        name, member_id, _ = file.split(".")
        before, now = self._members.get(file), self._watched_secs
        changed = record != self._records.get(file)
        heard_at = now if changed or before is None else before.heard_at
        current = (changed and not self._first_look) or (before is not None and before.current)
        gone = "failed" in record["state"]
        if not gone and record["space"] == self._origin["space"]:
            started = _start_ticks(record["pid"])
            gone = started is None or abs(started - record["started"]) > 2
            current = current or not gone
        status: Literal["alive", "unproven", "dead"] = "alive" if current else "unproven"
        if gone or now - heard_at > self.timing.silence:
            status = "dead"
        return Member(name, member_id, record["state"], status, heard_at, current)

    def _keep_beating(self) -> None:
        while not self._closed.wait(self._beat_at + self.timing.heartbeat - time.monotonic()):
            try:
                if time.monotonic() >= self._beat_at + self.timing.heartbeat:
                    self.announce()
            except OSError as error:
                _log.warning("Could not write to %s: %s", self._folder, error)

    def _keep_looking(self) -> None:
        while not self._unwatched.wait(self.timing.poll):
            try:
                self.look()
            except OSError as error:
                _log.warning("Could not read %s: %s", self._folder, error)
                if time.monotonic() - self._looked_at > self.timing.wait:
                    self._members = {}  # So that a store which stays down ends every wait.

    def claim(self, what: str, pause: Callable[[float], None] = time.sleep) -> None:
        """Becomes the only live process of this name, or raises `FolderInUseError`.

        Each claimant publishes its file before it reads the others', so of any two at least one
        sees the other. A holder always wins; between claimants the smaller id does.
        """
        self.look()
        while rivals := [rival for rival in self.members(self._name) if rival.status != "dead"]:
            for rival in rivals:
                if rival.status == "alive" and ("term" in rival.state or rival.id < self.id):
                    record = self._records[f"{rival.name}.{rival.id}.json"]
                    raise FolderInUseError(
                        f"Another run (process {record['pid']} on {record['host']}) is using "
                        f"{what}. Wait for it, stop it, or choose another folder."
                    )
            pause(self.timing.poll)
        terms = [rival.state.get("term", 0) for rival in self.members(self._name)]
        self.announce(term=max(terms, default=0) + 1)

    def check_claim(self, what: str) -> None:
        """Raises if this process was taken for dead, say while suspended, and was replaced."""
        self.look()
        if any(m.state.get("term", 0) > self.state["term"] for m in self.members(self._name)):
            raise FolderInUseError(f"Another run took over {what} while this one was silent.")

    def remove_dead_members(self) -> None:
        for member in self.members():
            if member.status == "dead":
                storage.remove(os.path.join(self._folder, f"{member.name}.{member.id}.json"))
