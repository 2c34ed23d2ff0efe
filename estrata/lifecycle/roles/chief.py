"""The chief: starts each attempt, saves, declares the ending, and sees the export through."""

import os
import re
import uuid
from collections.abc import Callable

from estrata import storage
from estrata.errors import EstrataError
from estrata.lifecycle.cluster import PS, WORKER, Role
from estrata.lifecycle.coordination import checkpoints, recovery
from estrata.lifecycle.coordination.calls import Call
from estrata.lifecycle.coordination.ledger import Ending, Ledger
from estrata.lifecycle.coordination.peers import Peers, Sigterm
from estrata.lifecycle.coordination.presence import Member
from estrata.lifecycle.evaluator.evaluator import Outcome
from estrata.lifecycle.roles.attempts import GATHERING, STARTING, STOPPING, TRAINING, Attempt
from estrata.lifecycle.roles.delegation import Delegation, Duty
from estrata.lifecycle.training.inputs import ResumePoint, accepts, needs_sharding
from estrata.lifecycle.training.loop import EXHAUSTED, INTERRUPTED, MAX_STEPS, STOPPED, Trainer
from estrata.lifecycle.training.saving import Checkpointer

_FRUITLESS_ATTEMPTS = 20


class Goal:
    """Where a call stops, and whether it reads on from the last."""

    def __init__(self, max_steps: int | None) -> None:
        self.max_steps = max_steps

    def rereads(self, has_ended: bool) -> bool:
        """Whether the input starts again even if it is the same one."""
        return False

    def container(self, is_new: bool) -> str:
        """Keeps this model's variables on a ps apart from those of others that it has held."""
        return ""

    def begin(self, global_step: int) -> None:
        """An attempt is about to take its first step."""

    def reach(self, ending: Ending) -> Ending:
        """Returns the ending to record."""
        return ending


def lead(
    trainer: Trainer, delegation: Delegation, peers: Peers, sigterm: Sigterm, call: Call
) -> Outcome:
    ledger = Ledger(peers.model_dir)
    try:
        recovery.fall_back_to_whole_checkpoint(peers.model_dir)
        goal = Goal(trainer.spec.max_steps)
        ending = call.ending() or train(trainer, peers, sigterm, ledger, delegation, goal)
        outcome = delegation.conclude(ending)
    finally:
        delegation.stop()
    peers.presence.remove_dead_members()
    for name in storage.list_folder(ledger.path("scratch")):
        if re.fullmatch("[0-9a-f]{32}", name):  # One process's own, under a random name.
            storage.remove(ledger.path("scratch", name))
    storage.remove_if_empty(ledger.path("scratch"))
    return outcome


def train(
    trainer: Trainer, peers: Peers, sigterm: Sigterm, ledger: Ledger, duty: Duty, goal: Goal
) -> Ending:
    fingerprint = trainer.input.fingerprint
    fruitless, last_start = 0, None
    while fruitless < _FRUITLESS_ATTEMPTS:
        attempt = _ChiefAttempt(trainer, peers, sigterm, duty, goal)
        attempt.gather()
        recovery.clear_cut_short_saves(ledger)
        start = checkpoints.latest(peers.model_dir)
        fruitless = fruitless + 1 if start == last_start else 0
        last_start = start
        reason = attempt.train_from(start, ledger, fingerprint)
        if reason is not None and reason != INTERRUPTED:
            final = checkpoints.latest(peers.model_dir)
            assert final is not None
            name, size = os.path.basename(final.path), checkpoints.size(final)
            ending = Ending(
                final.global_step,
                name,
                reason,
                goal.max_steps,
                checkpoint_bytes=size,
                call=peers.presence.state["call"],
                inputs=attempt.inputs(),
            )
            ending = goal.reach(ending)
            ledger.record_ending(ending)
            peers.presence.announce(ended=True)
            sigterm.exit_if_received()
            return ending
        sigterm.exit_if_received()
        if duty.error:
            raise duty.error
        if peers.cluster.uses_all_reduce:
            attempt.restart([])
    raise EstrataError(
        f"Training lost its connection to a ps {fruitless} times without reaching a checkpoint."
    )


class _ChiefAttempt(Attempt):
    def __init__(
        self, trainer: Trainer, peers: Peers, sigterm: Sigterm, duty: Duty, goal: Goal
    ) -> None:
        super().__init__(trainer, peers, sigterm, uuid.uuid4().hex)
        self._duty, self._goal = duty, goal
        self._workers = self.cluster.roles(WORKER)
        self._essential: dict[Role, str] = {}
        self._positions: list[int] = []
        self._has_stopped = False

    def _joined(self, role: Role) -> Member | None:
        member = self.peers.live(role)
        return member if member and member.state.get("attempt") == self.name else None

    def gather(self) -> None:
        """Waits until every trainer and ps has left earlier attempts and joined this one."""
        self.peers.presence.announce(attempt=self.name, phase=GATHERING)
        roles = [*self._workers, *self.cluster.roles(PS)]
        self._members: dict[Role, Member] = {}

        def missing() -> list[Role]:
            joined = {role: self._joined(role) for role in roles}
            self._members = {role: member for role, member in joined.items() if member}
            return [role for role in roles if role not in self._members]

        self.peers.wait(missing, "to join")
        essential = self.cluster.roles(PS) or self._workers
        self._essential = {role: self._members[role].id for role in essential}

    def inputs(self) -> list[str]:
        of_workers = [self._members[role].state["identity"] for role in self._workers]
        return [self.trainer.input.identify(), *of_workers]

    def _starting_positions(self, step: int, shard: bool, ledger: Ledger) -> tuple[list[int], bool]:
        count = len(self.cluster.trainers)
        noted_at, positions = ledger.positions(step)
        if not self.cluster.uses_ps:  # A saver of the user's own makes checkpoints with no note.
            positions = [position + step - noted_at for position in positions]
        exact = len(positions) == count or not step
        if len(positions) != count:  # Go back to where the slowest was, to lose no row.
            positions = [min(positions, default=0) * len(positions) // count] * count
        earlier = ledger.ending()
        has_ended = earlier is not None and earlier.global_step <= step
        if self._goal.rereads(has_ended):
            return [0] * count, True
        # An input that was read to its end is read again. So is one that `train` has gone on with.
        is_spent = (
            earlier and has_ended and (earlier.reason == EXHAUSTED or earlier.global_step < step)
        )
        if step and (is_spent or not ledger.positions_are_in(self.trainer.input.identify, step)):
            return [0] * count, True
        if has_ended and self.trainer.input.ends_at(shard, ResumePoint(step, positions[0])):
            return [0] * count, True
        return positions, exact

    def train_from(
        self, start: checkpoints.Checkpoint | None, ledger: Ledger, fingerprint: str | None
    ) -> str | None:
        step = start.global_step if start else 0
        of_workers = [self._members[role].state["input"] for role in self._workers]
        shard = needs_sharding([fingerprint, *of_workers])
        self._positions, exact = self._starting_positions(step, shard, ledger)
        self.batches = self._positions[0]
        # In this order, since the old ending is what says that the input starts again.
        ledger.record_positions(step, self._positions)
        ledger.reopen(step, self.peers.presence.state["call"])
        since = ledger.input_since() if any(self._positions) else step
        self.trainer.input.since = since
        states = [self.peers.presence.state, *(self._members[role].state for role in self._workers)]
        ports = [state.get("port") for state in states]
        self.form_ring(ports)
        self.container = self._goal.container(is_new=not start) if self.cluster.uses_ps else ""
        self.peers.presence.announce(
            phase=STARTING,
            ports=ports,
            plan={
                "shard": shard,
                "global_step": step,
                "exact": exact,
                "since": since,
                "container": self.container,
            },
            members=[member.id for member in self._members.values()],
            positions=self._positions,
        )
        saver = Checkpointer(
            self.trainer.input.config,
            [*self.trainer.spec.saving_listeners, self._duty],
            self._positions_to_save,
            step if start else None,
            # An input that seeks can resume as if unbroken, so it saves at the same steps too.
            on_multiples=accepts(self.trainer.spec.input_fn, "resume_point"),
        )
        return self.run(shard, ResumePoint(step, self.batches, exact), saver)

    def _read_positions(self) -> list[int]:
        positions = [self.batches]
        for role, known in zip(self._workers, self._positions[1:], strict=True):
            member = self._joined(role)
            reported = member.state.get("batches", 0) if member else 0
            positions.append(max(known, reported))
        self._positions = positions
        self.peers.presence.set_state(positions=positions)  # Where a restarted worker picks up.
        return positions

    def _positions_to_save(self) -> list[int]:
        self.peers.presence.check_claim(self.peers.model_dir)
        self.check()
        if self.cluster.uses_all_reduce:
            return [self.batches] * len(self._positions)  # In lockstep, and exact.
        return self._read_positions()

    def lost_roles(self) -> list[Role]:
        members = {role: self.peers.live(role) for role in self._essential}
        return [r for r, m in members.items() if m is None or m.id != self._essential[r]]

    def session_ready(self, global_step: int) -> int | None:
        self.sigterm.deferred = True
        # Only now, when the input has been built, and identifying it takes no second call.
        rows = self.trainer.input
        Ledger(self.peers.model_dir).record_input(rows.identify(), rows.since)
        self._goal.begin(global_step)
        self.peers.presence.announce(phase=TRAINING, max_steps=self._goal.max_steps)
        # Only now, so that two threads never run the user's model_fn at once.
        self._duty.start()
        return self._goal.max_steps

    def _endings(self) -> dict[Role, str | None]:
        members = {role: self._joined(role) for role in self._workers}
        return {role: m.state.get("done") if m else None for role, m in members.items()}

    def is_short_handed(self) -> bool:
        has_left = any(self._endings().values()) or not all(map(self._joined, self._workers))
        return self._has_stopped or has_left or self.sigterm.received

    def reason_to_stop(self) -> str | None:
        self._read_positions()
        servers = filter(None, map(self._joined, self.cluster.roles(PS)))
        leaving = any(server.state.get("leaving") for server in servers)
        if self.sigterm.received or leaving or self._duty.error:
            return INTERRUPTED
        return STOPPED if STOPPED in self._endings().values() else None

    def await_others(self, reason: str, keep_saving: Callable[[], bool]) -> str:
        self._duty.is_training = False
        self._has_stopped = True
        if not self.cluster.uses_ps:
            return super().await_others(reason, keep_saving)

        def still_training() -> list[Role]:
            nonlocal reason
            self.check()
            endings = self._endings()
            if reason == EXHAUSTED:
                # This trainer's share has run out; the others go on with theirs.
                reason = MAX_STEPS if MAX_STEPS in endings.values() else reason
                reason = self.reason_to_stop() or (STOPPED if keep_saving() else reason)
            if reason == EXHAUSTED:
                return [role for role, ending in endings.items() if ending != EXHAUSTED]
            if self.peers.presence.state["phase"] != STOPPING:
                self.peers.presence.announce(phase=STOPPING)
            # A dead worker has no update on its way.
            return [r for r, ending in endings.items() if not ending and self.peers.may_be_alive(r)]

        self.peers.wait(still_training, "to finish training", lambda: sum(self._read_positions()))
        return reason
