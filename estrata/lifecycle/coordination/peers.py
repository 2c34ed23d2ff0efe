"""Tells which other roles of this run are alive, and waits for them, always with a timeout."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from estrata.errors import EXIT_INTERRUPTED, FolderInUseError, MissingRoleError, PeerFailedError
from estrata.lifecycle.cluster import CHIEF, EVALUATOR, Cluster, Role
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.lifecycle.coordination.presence import Member, Presence


class Peers:
    """This process's view of a run. While `presence` is entered, it has a file in `folder`."""

    def __init__(self, cluster: Cluster, model_dir: str, folder: str, **state: Any) -> None:
        self.cluster, self.model_dir = cluster, model_dir
        self.ledger = Ledger(model_dir)
        self.sigterm = Sigterm()
        self.presence = Presence(
            folder,
            str(cluster.role),
            watched="" if cluster.role.is_chief else CHIEF,  # The other roles need only the chief.
            cluster=cluster.fingerprint,
            lone=len(cluster.addresses) <= 1,
            **state,
        )
        self.timing = self.presence.timing

    def _is_in_cluster(self, member: Member) -> bool:
        return bool(member.state["cluster"] == self.cluster.fingerprint)

    def _is_of_this_run(self, member: Member) -> bool:
        # Vertex AI may give a lone chief no cluster, although its evaluator is given one.
        is_lone_evaluator = self.cluster.role.type == EVALUATOR and len(self.cluster.addresses) == 1
        lone = is_lone_evaluator or not self.cluster.addresses
        return self._is_in_cluster(member) or bool(lone and member.state["lone"])

    def _members(self, role: Role, any_call: bool = False) -> list[Member]:
        # Ignores a role that is in another call: in a loop, it may be one behind or ahead.
        call = self.presence.state.get("call")
        members = filter(self._is_of_this_run, self.presence.members(str(role)))
        return [m for m in members if any_call or m.state.get("call") == call]

    def live(self, role: Role, any_call: bool = False) -> Member | None:
        """The live process of a role, if any. A chief counts once it has claimed the folder."""
        alive = [member for member in self._members(role, any_call) if member.status == "alive"]
        if role.is_chief:
            alive = [member for member in alive if "term" in member.state]
        return max(alive, key=lambda member: (member.state.get("term", 0), member.id), default=None)

    def may_be_alive(self, role: Role) -> bool:
        return any(member.status != "dead" for member in self._members(role))

    def has_appeared(self, role: Role, any_call: bool = False) -> bool:
        return any(member.was_alive for member in self._members(role, any_call))

    def are_in_later_call(self) -> bool:
        """Whether a live role is in a later call, as when this one was restarted in a loop."""
        call = self.presence.state.get("call", 0)
        return self.presence.any_alive(
            lambda member: self._is_in_cluster(member) and member.state.get("call", 0) > call
        )

    def raise_failures(self) -> None:
        """Raises if a trainer or ps has reported an error, or another run owns the folder."""
        for member in self.presence.members():
            is_needed = self._is_in_cluster(member) and member.name != EVALUATOR
            if is_needed and member.was_alive and "failed" in member.state:
                raise PeerFailedError(f"{member.name} failed with {member.state['failed']}")
        if not self.cluster.role.is_chief and self.live(Role(CHIEF)) is None:
            for member in self.presence.members(CHIEF):
                is_foreign = not self._is_of_this_run(member)
                if member.status == "alive" and "term" in member.state and is_foreign:
                    raise FolderInUseError(f"A run on other addresses is using {self.model_dir}.")

    def missing_error(self, roles: Sequence[Role], purpose: str) -> MissingRoleError:
        return MissingRoleError(
            f"{self.cluster.role} waited {self.timing.wait:g} s for {', '.join(map(str, roles))} "
            f"{purpose}. Check that it is running with the same model_dir ({self.model_dir}); "
            "ESTRATA_WAIT_SECS sets the limit."
        )

    def report_progress(self) -> None:
        """Shows the chief that this role's evaluation is not stuck."""
        self.presence.set_state(progress=self.presence.state.get("progress", 0) + 1)

    def progress_of(self, role: Role) -> object:
        member = self.live(role)
        return member and (member.id, member.state.get("progress"))

    def polls(
        self, seconds: float, progress: Callable[[], object] = lambda: None
    ) -> Iterator[None]:
        """Yields now and after each poll, until `progress` has been the same for `seconds`."""
        since, last_progress = time.monotonic(), progress()
        while True:
            yield
            if (now := progress()) != last_progress:
                since, last_progress = time.monotonic(), now
            if time.monotonic() - since > seconds:
                return
            self.presence.await_poll()

    def wait(
        self,
        missing: Callable[[], Sequence[Role]],
        purpose: str,
        progress: Callable[[], object] = lambda: None,
    ) -> None:
        """Waits until no role is missing. The timeout starts again whenever `progress` changes."""
        for _ in self.polls(self.timing.wait, progress):
            if not (roles := missing()):
                return
            self.raise_failures()
        raise self.missing_error(roles, purpose)

    def watch_chief(self, any_call: bool = False) -> Iterator[Member | None]:
        """Yields the chief or None at each poll. It times out only while there is no chief."""
        chief = Role(CHIEF)

        def progress() -> object:
            has_chief = self.live(chief, any_call) or (not any_call and self._is_chief_behind())
            return time.monotonic() if has_chief else None

        for _ in self.polls(self.timing.wait, progress):
            yield self.live(chief, any_call)
            self.raise_failures()
        raise self.missing_error([chief], "to start or come back")

    def _is_chief_behind(self) -> bool:
        call = self.presence.state.get("call", 0)
        alive = [member for member in self.presence.members(CHIEF) if member.status == "alive"]
        return any(member.state.get("call", call) < call for member in alive)


def exit_now(message: str, code: int) -> NoReturn:
    """Ends a process whose main thread is blocked inside TensorFlow, where no exception reaches."""
    print(message, file=sys.stderr, flush=True)
    os._exit(code)


class Sigterm:
    """Exits on SIGTERM. While `deferred` it only sets `received`, so that a role can save first."""

    def __init__(self) -> None:
        self.received = self.deferred = False
        self._previous: Any = signal.SIG_DFL

    def _handle(self, *_: object) -> None:
        self.received = True
        if not self.deferred:
            raise SystemExit(EXIT_INTERRUPTED)

    def exit_if_received(self) -> None:
        self.deferred = False
        if self.received:
            raise SystemExit(EXIT_INTERRUPTED)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, self._previous)

    @classmethod
    def uninstall(cls) -> None:
        """Restores SIGTERM in a forked child. A child that deferred it would hang its pool."""
        if isinstance(owner := getattr(signal.getsignal(signal.SIGTERM), "__self__", None), cls):
            signal.signal(signal.SIGTERM, owner._previous)


os.register_at_fork(after_in_child=Sigterm.uninstall)
