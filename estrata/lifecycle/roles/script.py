"""Keeps the roles in step when a script calls `train()` and `evaluate()` itself.

From its first call until its program ends, each role announces which call it is in. The chief
decides what each call does, and writes the result in the journal, where the others read it.
"""

import contextlib
import inspect
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from estrata.errors import EXIT_RESTART, ClusterError, PeerFailedError
from estrata.lifecycle.cluster import CHIEF, EVALUATOR, PS, WORKER, Cluster, Role
from estrata.lifecycle.coordination import reports
from estrata.lifecycle.coordination.journal import Journal
from estrata.lifecycle.coordination.peers import Peers, exit_now
from estrata.lifecycle.coordination.presence import Member, describe_failure
from estrata.lifecycle.training.identity import short_digest

State = dict[str, Any]
ELSEWHERE = "elsewhere"  # Announced as the call by a role that has moved to another model_dir.
_CHIEF, _EVALUATOR = Role(CHIEF), Role(EVALUATOR)
# By model_dir. From the first train() on, the roles use that call's folder for every call.
_scripts: dict[str, "Script"] = {}


def _call_stack() -> list[tuple[str, int]]:
    """The file and line of each frame from here up to the start of the user's program."""
    lines, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "estrata.process.program":
            break
        lines.append((os.path.basename(frame.f_code.co_filename), frame.f_lineno))
    return lines


class Script:
    """This role's part in one run of the script."""

    def __init__(self, model_dir: str, cluster: Cluster) -> None:
        self.cluster, self.journal = cluster, Journal(model_dir, cluster.fingerprint)
        members = os.path.join(self.journal.folder, "members")
        self.peers = Peers(cluster, model_dir, members, call=None, trains=0, counts={})
        self.presence, self._timing = self.peers.presence, self.peers.timing
        self.trains = 0  # The calls of train() begun so far.
        self.counts = Counter[str]()  # Other calls since the last train(), by call site.
        # True if the journal is certainly this job's, so that inputs need not be compared.
        self.is_restart = False
        self._started_at = time.monotonic()
        self._closed_run = self._timing.throttled(self.journal.closed_run, polls=4)
        with contextlib.ExitStack() as exits:
            exits.enter_context(self.presence)
            if cluster.role.is_chief:
                self.presence.claim(model_dir)
                self.is_restart = self.journal.open() or self.presence.any_alive(self._is_in_run)
                self.presence.announce(run=self.journal.run)
            self._exits = exits.pop_all()

    def _is_in_run(self, member: Member) -> bool:
        return member.state.get("run") == self.journal.run

    @contextlib.contextmanager
    def call(self, key: str) -> Iterator[None]:
        counts = {"trains": self.trains, "counts": dict(self.counts)}
        self.presence.announce(call=key, plan=None, sharing=None, shared=False, **counts)
        try:
            yield
        finally:
            self.presence.announce(call=None, plan=None)
        # Wait for the others to read the result, which the script's next lines may remove.
        if self.cluster.role.is_chief:
            followers = [*self.cluster.roles(WORKER), _EVALUATOR]
            self._wait_while(lambda state: state["call"] == key, self._timing.silence, followers)

    def count_training(self) -> None:
        self.trains += 1
        self.counts.clear()

    def count_call(self, kind: str, arguments: object) -> tuple[str, str]:
        """Returns a digest of the call's arguments and call site, and the call's journal key."""
        call_site = short_digest(repr([arguments, _call_stack()]).encode())[:12]
        self.counts[call_site] += 1
        return call_site, f"{self.trains}-{kind}-{call_site}-{self.counts[call_site]}"

    def _wait_while(
        self, condition: Callable[[State], bool], seconds: float, roles: Sequence[Role]
    ) -> None:
        for _ in self.peers.polls(seconds):
            members = [self.peers.live(role, any_call=True) for role in roles]
            if not any(member and condition(member.state) for member in members):
                return

    def _is_past_startup(self) -> bool:
        return time.monotonic() - self._started_at > self._timing.silence

    def _is_awaited(self, role: Role, is_needed: bool) -> bool:
        """Whether the chief should wait for a role. `is_needed` means that it must take part."""
        member, key = self.peers.live(role, any_call=True), self.presence.state["call"]
        if member:
            call = member.state["call"]
            # A ps or evaluator waits in its first call, or has work of its own.
            if role.type != WORKER:
                return False
            return call != key if is_needed else call is None
        if self.journal.has_ended(role):
            if is_needed:
                raise ClusterError(
                    f"The program of {role} has ended without the call of train() that the chief "
                    "is in. Every trainer must make the same calls of train(), in the same order."
                )
            return False
        return is_needed or not (
            self._is_past_startup() or self.peers.has_appeared(role, any_call=True)
        )

    def await_roles(self, to_train: bool) -> None:
        """Waits for the other roles to reach this call: they may be writing its input files."""
        needed = [*self.cluster.roles(WORKER), *self.cluster.roles(PS)]
        roles = [*needed, _EVALUATOR] if self.cluster.expects_evaluator else needed
        since, timing = time.monotonic(), self._timing

        def missing() -> list[Role]:
            awaited = [r for r in roles if self._is_awaited(r, to_train and r in needed)]
            waited = time.monotonic() - since
            if awaited and waited > 2 * timing.silence:
                reports.warn_once(f"The chief is waiting for {awaited[0]} to make the same call.")
            return awaited if to_train or waited < timing.wait - timing.silence else []

        self.peers.wait(missing, "to call train()")

    def chief(self) -> State | None:
        """The chief's announced state. Once its program has ended, that has `finished` set."""
        member = self.peers.live(_CHIEF, any_call=True)
        state = member.state if member and "run" in member.state else None
        if not member and (closed_run := self._closed_run()):
            if closed_run["failure"]:
                raise PeerFailedError(f"chief failed with {closed_run['failure']}")
            state = {"run": closed_run["run"], "finished": True}
        if state and self.journal.run != state["run"]:
            if self.journal.run:
                exit_now("The chief has begun a new run: start this role again.", EXIT_RESTART)
            self.journal.run = state["run"]
            self.presence.announce(run=state["run"])
        return state

    def watch_chief(self, needs_chief: bool = True) -> Iterator[State]:
        """Yields the chief's state at each poll. It times out only while there is no chief."""
        for _ in self.peers.watch_chief(any_call=True):
            if state := self.chief():
                yield state
            elif self._is_past_startup() and not self.journal.run:
                if not needs_chief:
                    return
                folder = self.peers.model_dir
                reports.warn_once(f"{self.cluster.role} is waiting for the chief in {folder}.")

    def leave(self, error: BaseException | None = None) -> None:
        """Records how the program ended. After an interrupt, the run stays open to be resumed."""
        try:
            if isinstance(error, Exception) and self.cluster.role.is_chief:
                self.journal.close(describe_failure(error))
            elif error is None and self.cluster.role.is_chief:
                # The job ends with the chief, so wait for workers that still predict or export.
                self.presence.announce(finished=True)
                self._wait_while(lambda _: True, self._timing.wait, self.cluster.roles(WORKER))
                self.presence.remove_dead_members()
                self.journal.close(None)
            elif error is None:
                self.journal.record_end_of(self.cluster.role)
        finally:
            self._exits.__exit__(type(error) if error else None, error, None)


def join(model_dir: str, cluster: Cluster) -> Script:
    """Joins the run. Later Estimators reuse the first trained one's run, which the ps is in."""
    if current := training_script():
        return current
    _mark_elsewhere(_scripts.keys() - {model_dir})
    if model_dir not in _scripts:
        _scripts[model_dir] = Script(model_dir, cluster)
    return _scripts[model_dir]


def training_script() -> Script | None:
    return next((script for script in _scripts.values() if script.trains), None)


def release_idle_roles() -> None:
    """Lets a ps or evaluator that waits in `train()` go on to the chief's `train_and_evaluate`."""
    if script := training_script():
        script.count_training()
        script.presence.announce(released=script.trains, trains=script.trains)
    else:
        _mark_elsewhere(_scripts.keys())


def _mark_elsewhere(folders: Iterable[str]) -> None:
    for folder in folders:
        _scripts[folder].presence.announce(call=ELSEWHERE)


def leave(error: BaseException | None = None) -> None:
    while _scripts:
        _scripts.popitem()[1].leave(error)


def exit_idle_role() -> NoReturn:
    """Exits with 0, running no `finally` block or exit handler, like a stock ps that is killed."""
    leave()
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
