"""The other roles of this run, bounded waits for them, and SIGTERM."""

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
from estrata.lifecycle.coordination.presence import Member, Presence


class Peers:
    def __init__(self, presence: Presence, cluster: Cluster, model_dir: str) -> None:
        self.presence, self.cluster, self.model_dir = presence, cluster, model_dir
        self.timing = presence.timing

    def _is_ours(self, member: Member) -> bool:
        return bool(member.state["cluster"] == self.cluster.fingerprint)

    def _is_of_this_run(self, member: Member) -> bool:
        # Vertex AI may tell a lone primary nothing about the cluster that its evaluator sees.
        is_lone_evaluator = self.cluster.role.type == EVALUATOR and len(self.cluster.addresses) == 1
        lone = is_lone_evaluator or not self.cluster.addresses
        return self._is_ours(member) or bool(lone and member.state["lone"])

    def _of_this_run(self, role: Role, any_call: bool = False) -> list[Member]:
        # In a loop of calls, a role may still be in the last one, or already in the next.
        call = self.presence.state.get("call")
        members = filter(self._is_of_this_run, self.presence.members(str(role)))
        return [m for m in members if any_call or m.state.get("call") == call]

    def live(self, role: Role, any_call: bool = False) -> Member | None:
        alive = [member for member in self._of_this_run(role, any_call) if member.status == "alive"]
        if role.is_chief:
            alive = [member for member in alive if "term" in member.state]
        return max(alive, key=lambda member: (member.state.get("term", 0), member.id), default=None)

    def may_be_alive(self, role: Role) -> bool:
        return any(member.status != "dead" for member in self._of_this_run(role))

    def has_appeared(self, role: Role, any_call: bool = False) -> bool:
        return any(member.current for member in self._of_this_run(role, any_call))

    def _in_later_calls(self, status: str) -> bool:
        call = self.presence.state.get("call", 0)
        ours = [m for m in self.presence.members() if self._is_ours(m) and m.status == status]
        return any(member.state.get("call", 0) > call for member in ours)

    def are_in_later_call(self) -> bool:
        """Whether a live role is in a later call, as when this one was restarted in a loop."""
        while self._in_later_calls("unproven"):  # Until its heartbeat or its silence tells.
            self.presence.await_poll()
        return self._in_later_calls("alive")

    def raise_failures(self) -> None:
        """Ends this role if one that the job needs has reported an error."""
        for member in self.presence.members():
            is_needed = self._is_ours(member) and member.name != EVALUATOR
            if is_needed and member.current and "failed" in member.state:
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

    def wait(
        self,
        missing: Callable[[], Sequence[Role]],
        purpose: str,
        progress: Callable[[], object] = lambda: None,
    ) -> None:
        """Waits until no role is missing. The limit starts again whenever `progress` changes."""
        since, seen = time.monotonic(), progress()
        while roles := missing():
            self.raise_failures()
            if (now := progress()) != seen:
                since, seen = time.monotonic(), now
            if time.monotonic() - since > self.timing.wait:
                raise self.missing_error(roles, purpose)
            self.presence.await_poll()

    def follow_chief(self, done: Callable[[Member | None], bool]) -> None:
        """Waits for `done`, for as long as there is a chief, whose own waits are bounded."""
        chief = Role(CHIEF)
        self.wait(
            lambda: [] if done(self.live(chief)) else [chief],
            "to start or come back",
            lambda: self._has_chief() and time.monotonic(),
        )

    def _has_chief(self) -> bool:
        """In this call or, if this role is ahead, in an earlier one."""
        call = self.presence.state.get("call", 0)
        alive = [member for member in self.presence.members(CHIEF) if member.status == "alive"]
        is_behind = any(member.state.get("call", call) < call for member in alive)
        return is_behind or self.live(Role(CHIEF)) is not None


def exit_now(message: str, code: int) -> NoReturn:
    """Ends a process whose main thread is blocked inside TensorFlow, where no exception reaches."""
    print(message, file=sys.stderr, flush=True)
    os._exit(code)


class Sigterm:
    """Exits on SIGTERM, except while `deferred`: then it only notes it, so that a role can save."""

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
    def installed(self) -> Iterator["Sigterm"]:
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL
        try:
            yield self
        finally:
            signal.signal(signal.SIGTERM, self._previous)

    @classmethod
    def uninstall(cls) -> None:
        """In a forked child, which has nothing to save: its pool would wait for it for ever."""
        if isinstance(owner := getattr(signal.getsignal(signal.SIGTERM), "__self__", None), cls):
            signal.signal(signal.SIGTERM, owner._previous)


os.register_at_fork(after_in_child=Sigterm.uninstall)
