"""The chief's training: it runs attempts, and decides where each trainer starts and stops."""

import os
import uuid
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estrata.errors import EstrataError
from estrata.lifecycle.cluster import PS, WORKER, Role
from estrata.lifecycle.coordination import checkpoints
from estrata.lifecycle.coordination.ledger import Ending
from estrata.lifecycle.coordination.peers import Peers
from estrata.lifecycle.coordination.presence import Member
from estrata.lifecycle.roles.attempts import GATHERING, STARTING, STOPPING, TRAINING, Attempt
from estrata.lifecycle.training.inputs import ResumePoint, accepts, needs_sharding
from estrata.lifecycle.training.loop import EXHAUSTED, INTERRUPTED, MAX_STEPS, STOPPED, Trainer
from estrata.lifecycle.training.saving import Checkpointer

_MAX_FAILED_ATTEMPTS = 20  # In a row, with no new checkpoint.


class ChiefHooks(tf.estimator.CheckpointSaverListener):
    """What the chief does differently in `train_and_evaluate` and in a script's own `train`."""

    max_steps: int | None
    is_training = False
    error: BaseException | None = None  # An error from a background evaluation. It stops training.

    def restarts_input(self, has_ended: bool) -> bool:
        """Whether to read from the first row even if the input is unchanged."""
        return False

    def container(self, is_new: bool) -> str:
        """The resource container that keeps this model's variables on a ps apart from others'."""
        return ""

    def on_start(self, global_step: int) -> None:
        """Called just before an attempt's first step."""

    def on_end(self, ending: Ending) -> Ending:
        """Called when training has ended. Returns the ending to record."""
        return ending


class _ChiefAttempt(Attempt):
    def __init__(self, trainer: Trainer, peers: Peers, hooks: ChiefHooks) -> None:
        super().__init__(trainer, peers, uuid.uuid4().hex)
        self._hooks = hooks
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

    def _worker_states(self, key: str) -> list[Any]:
        """What each worker had announced under a key when it joined."""
        return [self._members[role].state.get(key) for role in self._workers]

    def ending(self, reason: str) -> Ending:
        final = checkpoints.latest(self.peers.model_dir)
        assert final is not None
        return Ending(
            final.global_step,
            os.path.basename(final.path),
            reason,
            self._hooks.max_steps,
            checkpoint_bytes=checkpoints.size(final),
            call=self.peers.presence.state["call"],
            inputs=[self.trainer.input.identify(), *self._worker_states("identity")],
        )

    def _starting_positions(self, step: int, shard: bool) -> tuple[list[int], bool]:
        """The batches that each trainer should skip, and whether those counts are exact."""
        count, ledger = len(self.cluster.trainers), self.peers.ledger
        recorded_at, positions = ledger.positions(step)
        # A user's own saver may have saved a checkpoint with no recorded positions.
        if not self.cluster.uses_ps:
            positions = [position + step - recorded_at for position in positions]
        exact = len(positions) == count or not step
        # The number of trainers has changed. Go back to where the slowest was, to lose no row.
        if len(positions) != count:
            positions = [min(positions, default=0) * len(positions) // count] * count
        earlier = ledger.ending()
        has_ended = earlier is not None and earlier.global_step <= step
        if self._hooks.restarts_input(has_ended):
            return [0] * count, True
        # Start again if the input ran out, or if a stock `train` has since trained further.
        is_used_up = (
            earlier and has_ended and (earlier.reason == EXHAUSTED or earlier.global_step < step)
        )
        identify = self.trainer.input.identify
        if step and (is_used_up or not ledger.positions_match_input(identify, step)):
            return [0] * count, True
        if has_ended and self.trainer.input.ends_at(shard, ResumePoint(step, positions[0])):
            return [0] * count, True
        return positions, exact

    def train_from(
        self, start: checkpoints.Checkpoint | None, fingerprint: str | None
    ) -> str | None:
        """Announces how this attempt starts, and trains. Returns what `run` does."""
        step = start.global_step if start else 0
        ledger, presence = self.peers.ledger, self.peers.presence
        shard = needs_sharding([fingerprint, *self._worker_states("input")])
        self._positions, exact = self._starting_positions(step, shard)
        self.batches = self._positions[0]
        # Positions first: until then, only the old ending shows that the input starts again.
        ledger.record_positions(step, self._positions)
        ledger.reopen(step, presence.state["call"])
        since = ledger.input_since() if any(self._positions) else step
        self.trainer.input.since = since
        ports = [presence.state.get("port"), *self._worker_states("port")]
        self.form_ring(ports)
        self.container = self._hooks.container(is_new=not start) if self.cluster.uses_ps else ""
        plan = {"shard": shard, "global_step": step, "exact": exact, "since": since}
        presence.announce(
            phase=STARTING,
            ports=ports,
            plan=plan | {"container": self.container},
            members=[member.id for member in self._members.values()],
            positions=self._positions,
        )
        saver = Checkpointer(
            self.trainer.input.config,
            [*self.trainer.spec.saving_listeners, self._hooks],
            self._positions_to_save,
            step if start else None,
            # An input that seeks resumes exactly, so a resumed run should save at the same steps.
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
        self.peers.presence.set_state(positions=positions)  # A restarted worker resumes here.
        return positions

    def _positions_to_save(self) -> list[int]:
        self.peers.presence.check_claim(self.peers.model_dir)
        self.check()
        if self.cluster.uses_all_reduce:
            return [self.batches] * len(self._positions)  # All have read the same number.
        return self._read_positions()

    def lost_roles(self) -> list[Role]:
        members = {role: self.peers.live(role) for role in self._essential}
        return [r for r, m in members.items() if m is None or m.id != self._essential[r]]

    def start_training(self, global_step: int) -> int | None:
        # The input is built by now, so identifying it needs no second call of the input_fn.
        identity, since = self.trainer.input.identify(), self.trainer.input.since
        self.peers.ledger.record_input(identity, since)
        self._hooks.is_training = True
        self._hooks.on_start(global_step)
        self.peers.presence.announce(phase=TRAINING, max_steps=self._hooks.max_steps)
        return self._hooks.max_steps

    def _worker_stop_reasons(self) -> dict[Role, str | None]:
        members = {role: self._joined(role) for role in self._workers}
        return {role: m.state.get("done") if m else None for role, m in members.items()}

    def is_missing_trainers(self) -> bool:
        reasons = self._worker_stop_reasons().values()
        has_left = any(reasons) or not all(map(self._joined, self._workers))
        return self._has_stopped or has_left or self.sigterm.received

    def reason_to_stop(self) -> str | None:
        self._read_positions()
        servers = filter(None, map(self._joined, self.cluster.roles(PS)))
        leaving = any(server.state.get("leaving") for server in servers)
        if self.sigterm.received or leaving or self._hooks.error:
            return INTERRUPTED
        return STOPPED if STOPPED in self._worker_stop_reasons().values() else None

    def await_others(self, reason: str, keep_saving: Callable[[], bool]) -> str:
        self._hooks.is_training = False
        self._has_stopped = True
        if not self.cluster.uses_ps:
            return super().await_others(reason, keep_saving)

        def still_training() -> list[Role]:
            nonlocal reason
            self.check()
            reasons = self._worker_stop_reasons()
            if reason == EXHAUSTED:
                # The chief's shard has run out, but the workers go on with theirs.
                reason = MAX_STEPS if MAX_STEPS in reasons.values() else reason
                reason = self.reason_to_stop() or (STOPPED if keep_saving() else reason)
            if reason == EXHAUSTED:
                return [role for role, stop in reasons.items() if stop != EXHAUSTED]
            if self.peers.presence.state["phase"] != STOPPING:
                self.peers.presence.announce(phase=STOPPING)
            # A dead worker has no update in flight, so it is not waited for.
            return [r for r, stop in reasons.items() if not stop and self.peers.may_be_alive(r)]

        self.peers.wait(still_training, "to finish training", lambda: sum(self._read_positions()))
        return reason


def train(trainer: Trainer, peers: Peers, hooks: ChiefHooks) -> Ending:
    """Starts one attempt after another until training ends, and records the ending."""
    fingerprint = trainer.input.fingerprint
    failures, last_start = 0, None
    while failures < _MAX_FAILED_ATTEMPTS:
        attempt = _ChiefAttempt(trainer, peers, hooks)
        attempt.gather()
        checkpoints.remove_partial_saves(peers.ledger)
        start = checkpoints.latest(peers.model_dir)
        failures = failures + 1 if start == last_start else 0
        last_start = start
        reason = attempt.train_from(start, fingerprint)
        if reason is not None and reason != INTERRUPTED:
            ending = hooks.on_end(attempt.ending(reason))
            peers.ledger.record_ending(ending)
            peers.presence.announce(ended=True)
            peers.sigterm.exit_if_received()
            return ending
        peers.sigterm.exit_if_received()
        if hooks.error:
            raise hooks.error
        if peers.cluster.uses_all_reduce:
            attempt.exit_to_restart([])
    raise EstrataError(
        f"Training lost its connection to a ps {failures} times without reaching a checkpoint."
    )
