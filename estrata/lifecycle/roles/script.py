"""Keeps the roles of a script that calls `train()` and `evaluate()` at the same call.

Each role is present from its first call until its program ends, and says which call it is in. The
chief decides what each call does, and writes the result in the journal. The others take its word.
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
from estrata.lifecycle.coordination.presence import Presence
from estrata.lifecycle.training.identity import short_digest

State = dict[str, Any]
ELSEWHERE = "elsewhere"  # The call of a role that has turned to other work.
_CHIEF, _EVALUATOR = Role(CHIEF), Role(EVALUATOR)
# By the folder in which the roles meet, which from the first train() on is that call's.
_scripts: dict[str, "Script"] = {}


def _place_in_script() -> list[tuple[str, int]]:
    """The lines that led here, from the program's first."""
    lines, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "estrata.process.program":
            break
        lines.append((os.path.basename(frame.f_code.co_filename), frame.f_lineno))
    return lines


class Script:
    def __init__(self, model_dir: str, cluster: Cluster) -> None:
        self.cluster, self.journal = cluster, Journal(model_dir, cluster.fingerprint)
        self.presence = Presence(
            os.path.join(self.journal.folder, "members"),
            str(cluster.role),
            watched="" if cluster.role.is_chief else CHIEF,
            cluster=cluster.fingerprint,
            lone=len(cluster.addresses) <= 1,
            call=None,
            trains=0,
            counts={},
        )
        self.peers = Peers(self.presence, cluster, model_dir)
        self.trains = 0
        self.counts = Counter[str]()  # Of other calls since the last train(), by their place.
        # Whether the journal is known to be this very job's, with no need to compare inputs.
        self.is_restart = False
        self._began = time.monotonic()
        self._closing = self.peers.timing.throttled(self.journal.closing, polls=4)
        self._exits = contextlib.ExitStack()
        with contextlib.ExitStack() as exits:
            exits.enter_context(self.presence)
            if cluster.role.is_chief:
                self.presence.claim(model_dir)
                self.is_restart = self.journal.open() or self._has_live_role()
                self.presence.announce(run=self.journal.run)
            self._exits = exits.pop_all()

    def _has_live_role(self) -> bool:
        def found(status: str) -> bool:
            members = [m for m in self.presence.members() if m.status == status]
            return any(member.state.get("run") == self.journal.run for member in members)

        while found("unproven") and not found("alive"):
            self.presence.await_poll()
        return found("alive")

    @contextlib.contextmanager
    def call(self, key: str) -> Iterator[None]:
        counts = {"trains": self.trains, "counts": dict(self.counts)}
        self.presence.announce(call=key, plan=None, sharing=None, shared=False, **counts)
        try:
            yield
        finally:
            self.presence.announce(call=None, plan=None)
        if self.cluster.role.is_chief:  # What the script does next may remove the result.
            self._await_departure(
                lambda state: state["call"] == key, self.peers.timing.silence, self._followers
            )

    def count_training(self) -> None:
        self.trains += 1
        self.counts.clear()

    def count_call(self, kind: str, arguments: object) -> tuple[str, str]:
        """Returns the call's place in the script, and its key in the journal."""
        place = short_digest(repr([arguments, _place_in_script()]).encode())[:12]
        self.counts[place] += 1
        return place, f"{self.trains}-{kind}-{place}-{self.counts[place]}"

    @property
    def _followers(self) -> list[Role]:
        return [*self.cluster.roles(WORKER), _EVALUATOR]

    def _await_departure(
        self, stays: Callable[[State], bool], seconds: float, roles: Sequence[Role]
    ) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            members = [self.peers.live(role, any_call=True) for role in roles]
            if not any(member and stays(member.state) for member in members):
                return
            self.presence.await_poll()

    def _is_late(self) -> bool:
        return time.monotonic() - self._began > self.peers.timing.silence

    def _is_awaited(self, role: Role, is_needed: bool) -> bool:
        """Whether the chief should wait for a role, which `is_needed` if it must take part."""
        member, key = self.peers.live(role, any_call=True), self.presence.state["call"]
        if member:
            call = member.state["call"]
            if role.type != WORKER:  # It has stopped at its first call, or has work of its own.
                return False
            return call != key if is_needed else call is None
        if self.journal.has_ended(role):
            if is_needed:
                raise ClusterError(
                    f"The program of {role} has ended without the call of train() that the chief "
                    "is in. Every trainer must make the same calls of train(), in the same order."
                )
            return False
        return is_needed or not (self._is_late() or self.peers.has_appeared(role, any_call=True))

    def await_roles(self, to_train: bool) -> None:
        """The chief reads no input before this: another role may still be writing its files."""
        needed = [*self.cluster.roles(WORKER), *self.cluster.roles(PS)]
        roles = [*needed, _EVALUATOR] if self.cluster.expects_evaluator else needed
        since, timing = time.monotonic(), self.peers.timing

        def missing() -> list[Role]:
            found = [r for r in roles if self._is_awaited(r, to_train and r in needed)]
            waited = time.monotonic() - since
            if found and waited > 2 * timing.silence:
                reports.warn_once(f"The chief is waiting for {found[0]} to make the same call.")
            return found if to_train or waited < timing.wait - timing.silence else []

        self.peers.wait(missing, "to call train()")

    def chief(self) -> State | None:
        """What the chief says of itself, or said last if its program has ended."""
        member = self.peers.live(_CHIEF, any_call=True)
        state = member.state if member and "run" in member.state else None
        if not member and (closing := self._closing()):
            if closing["failure"]:
                raise PeerFailedError(f"chief failed with {closing['failure']}")
            state = {"run": closing["run"], "finished": True}
        if state and self.journal.run != state["run"]:
            if self.journal.run:
                exit_now("The chief has begun a new run: start this role again.", EXIT_RESTART)
            self.journal.run = state["run"]
            self.presence.announce(run=state["run"])
        return state

    def follow(self, done: Callable[[State], bool], needs_chief: bool = True) -> None:
        """Waits for `done` of the chief's state, for as long as there is a chief."""

        def missing() -> list[Role]:
            if state := self.chief():
                return [] if done(state) else [_CHIEF]
            if self._is_late() and not self.journal.run:
                if not needs_chief:
                    return []
                reports.warn_once(f"{self.cluster.role} is waiting for the chief in {folder}.")
            return [_CHIEF]

        folder = self.peers.model_dir
        self.peers.wait(
            missing,
            "to start or come back",
            lambda: self.peers.live(_CHIEF, any_call=True) and time.monotonic(),
        )

    def leave(self, error: BaseException | None = None) -> None:
        """The program has ended. An error that is no `Exception` has only interrupted it."""
        try:
            if isinstance(error, Exception) and self.cluster.role.is_chief:
                self.journal.close(f"{type(error).__name__}: {error}"[:2000])
            elif error is None and self.cluster.role.is_chief:
                # The job ends with the chief, and the others may be writing predictions or exports.
                self.presence.announce(finished=True)
                wait = self.peers.timing.wait
                self._await_departure(lambda _: True, wait, self.cluster.roles(WORKER))
                self.presence.remove_dead_members()
                self.journal.close(None)
            elif error is None:
                self.journal.note_end_of(self.cluster.role)
        finally:
            self._exits.__exit__(type(error) if error else None, error, None)


def join(model_dir: str, cluster: Cluster) -> Script:
    """A script may have many Estimators, but a ps learns of only the first that it trains."""
    if home := training_script():
        return home
    _turn_from(_scripts.keys() - {model_dir})
    if model_dir not in _scripts:
        _scripts[model_dir] = Script(model_dir, cluster)
    return _scripts[model_dir]


def training_script() -> Script | None:
    return next((script for script in _scripts.values() if script.trains), None)


def release_idle_roles() -> None:
    """Has a ps and an evaluator go on to the `train_and_evaluate` that the chief has come to."""
    if script := training_script():
        script.count_training()
        script.presence.announce(released=script.trains, trains=script.trains)
    else:
        _turn_from(_scripts.keys())


def _turn_from(folders: Iterable[str]) -> None:
    for folder in folders:
        _scripts[folder].presence.announce(call=ELSEWHERE)


def leave(error: BaseException | None = None) -> None:
    while _scripts:
        _scripts.popitem()[1].leave(error)


def exit_idle_role() -> NoReturn:
    """Like a stock ps, which is killed, it runs no `finally` block and no exit handler."""
    leave()
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
