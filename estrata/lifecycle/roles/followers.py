"""The workers, parameter servers and evaluator, each of which follows the chief's announcements."""

import time
from collections.abc import Callable

from estrata.lifecycle.cluster import CHIEF, Role
from estrata.lifecycle.coordination.ledger import Ending
from estrata.lifecycle.coordination.peers import Peers
from estrata.lifecycle.coordination.presence import Member
from estrata.lifecycle.evaluator.evaluator import Evaluator, FinalResult
from estrata.lifecycle.roles import attempts
from estrata.lifecycle.roles.attempts import GATHERING, STARTING, STOPPING, Attempt
from estrata.lifecycle.roles.sharing import final_sharing
from estrata.lifecycle.training.inputs import ResumePoint
from estrata.lifecycle.training.loop import INTERRUPTED, Trainer

FindEnding = Callable[[], Ending | None]
_CHIEF = Role(CHIEF)
_STOPPED_BY_CHIEF = "told"


class _EndingWatch:
    """Returns the ending, if any. It reads storage only when training may have ended."""

    def __init__(self, peers: Peers, find_ending: FindEnding) -> None:
        self._find_now = find_ending
        self._find_throttled = peers.timing.throttled(find_ending, polls=3)
        self._announced: Ending | None = None
        self._has_seen_chief = False

    def __call__(self, chief: Member | None) -> Ending | None:
        has_left, self._has_seen_chief = self._has_seen_chief and not chief, bool(chief)
        if chief and chief.state.get("ended"):
            self._announced = self._announced or self._find_now()
            return self._announced
        self._announced = None
        if chief and "attempt" in chief.state:
            return None
        return self._find_now() if has_left else self._find_throttled()


def serve_variables(peers: Peers, find_ending: FindEnding) -> None:
    """Runs a ps: joins each of the chief's attempts, until training ends."""
    presence, sigterm = peers.presence, peers.sigterm
    sigterm.deferred = True
    leave_by, current_ending = float("inf"), _EndingWatch(peers, find_ending)
    for chief in peers.watch_chief():
        attempt = chief and chief.state.get("attempt")
        if sigterm.received:
            # Stay until the chief has saved the variables that this ps holds.
            if not presence.state.get("leaving"):
                presence.announce(leaving=True)
                leave_by = time.monotonic() + peers.timing.silence
            is_joined = chief and attempt == presence.state.get("attempt")
            is_needed = chief and is_joined and chief.state["phase"] != GATHERING
            if not is_needed or time.monotonic() > leave_by:
                sigterm.exit_if_received()
        elif attempt and attempt != presence.state.get("attempt"):
            presence.announce(attempt=attempt)
        if current_ending(chief):
            return


class _WorkerAttempt(Attempt):
    def _chief(self) -> Member | None:
        chief = self.peers.live(_CHIEF)
        return chief if chief and chief.state.get("attempt") == self.name else None

    def lost_roles(self) -> list[Role]:
        return [] if self._chief() else [_CHIEF]

    def _phase(self) -> str | None:
        chief = self._chief()
        return chief.state["phase"] if chief else None

    def before_session(self) -> None:
        if self.cluster.uses_ps:  # The chief creates the variables.
            for _ in self.peers.watch_chief():
                if self._phase() != STARTING:
                    break
            self.check()

    def start_training(self, global_step: int) -> int | None:
        # Only the chief knows where `steps=N` ends. Under all-reduce its vote stops the others.
        chief = self._chief()
        max_steps: int | None = chief.state.get("max_steps") if chief else None
        return max_steps or self.trainer.spec.max_steps

    def reason_to_stop(self) -> str | None:
        if self.sigterm.received:
            return INTERRUPTED
        return _STOPPED_BY_CHIEF if self._phase() == STOPPING else None


def work(trainer: Trainer, peers: Peers, find_ending: FindEnding) -> None:
    """Runs a worker: joins each of the chief's attempts and trains in it, until training ends."""
    presence, cluster, config = peers.presence, peers.cluster, trainer.estimator.config
    attempts.listen_for_all_reduce(config, peers)
    presence.set_state(input=trainer.input.fingerprint, identity=trainer.input.identify())
    current_ending = _EndingWatch(peers, find_ending)
    for chief in peers.watch_chief():
        if current_ending(chief):
            return
        if chief is None or "attempt" not in chief.state or chief.state.get("ended"):
            continue
        state = chief.state
        if state["attempt"] != presence.state.get("attempt"):
            presence.announce(attempt=state["attempt"], done=None, batches=0)
        if state["phase"] == GATHERING or presence.state["done"]:
            continue
        if cluster.uses_all_reduce and presence.id not in state["members"]:
            continue  # The others are about to restart, and will then let this one join.
        if state["phase"] == STOPPING:
            presence.announce(done=_STOPPED_BY_CHIEF)
            continue
        attempts.start_server(config, cluster)
        plan = state["plan"]
        trainer.input.since = plan["since"]
        position = max(state["positions"][cluster.trainer_index], presence.state["batches"])
        resume = ResumePoint(plan["global_step"], position, plan["exact"])
        attempt = _WorkerAttempt(trainer, peers, state["attempt"])
        attempt.container = plan["container"]
        attempt.form_ring(state["ports"])
        reason = attempt.run(plan["shard"], resume)
        presence.announce(done=None if reason == INTERRUPTED else reason)
        if cluster.uses_all_reduce:
            _await_chief_decision(attempt, find_ending)
            return
        peers.sigterm.exit_if_received()


def _await_chief_decision(attempt: _WorkerAttempt, find_ending: FindEnding) -> None:
    """Waits to learn from the chief whether training has ended or every trainer must restart."""
    for chief in attempt.peers.watch_chief():
        if attempt.lost_roles() or (chief and chief.state.get("ended")):
            break
    if find_ending() is None:
        attempt.sigterm.exit_if_received()
        attempt.exit_to_restart([_CHIEF])


def share(evaluations: Evaluator, peers: Peers, ending: Ending | None) -> None:
    """Evaluates a worker's share of the last evaluation, unless it or the chief is leaving."""
    if peers.sigterm.received or ending is None:
        return
    peers.sigterm.deferred = False
    for chief in peers.watch_chief():
        if chief is None or "sharing" in chief.state:
            break
    if chief:
        final_sharing(evaluations, peers, ending).run_share(chief)


def evaluate(evaluations: Evaluator, peers: Peers, find_ending: FindEnding) -> FinalResult:
    """Runs the evaluator: evaluates new checkpoints while the chief delegates that to it."""
    evaluations.delay_start()
    current_ending = _EndingWatch(peers, find_ending)

    def is_delegate() -> bool:
        chief = peers.live(_CHIEF)
        return chief is not None and chief.state.get("evaluator") == peers.presence.id

    def cancelled(global_step: int) -> bool:
        ending = current_ending(peers.live(_CHIEF))
        return bool(ending and final_sharing(evaluations, peers, ending).supersedes(global_step))

    follow = peers.timing.throttled(lambda: evaluations.evaluate_newest(cancelled), polls=2)
    for chief in peers.watch_chief():
        if (ending := current_ending(chief)) is None:
            if is_delegate():
                follow()
            continue
        if chief and evaluations.outcome(ending) is None:
            sharing = final_sharing(evaluations, peers, ending)
            if not chief.state.get("shared"):
                sharing.run_share(chief)
            elif is_delegate():
                evaluations.export_final(ending, sharing.plan_in(chief.state))
        if outcome := evaluations.outcome(ending):
            break
    assert outcome  # Or `watch_chief` would have raised.
    return outcome
