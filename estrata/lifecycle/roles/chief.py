"""The chief: runs attempts until training ends, records the ending, and waits for the export."""

import re

from estrata import storage
from estrata.errors import EstrataError
from estrata.lifecycle.coordination import checkpoints, recovery
from estrata.lifecycle.coordination.calls import Call
from estrata.lifecycle.coordination.ledger import Ending, Ledger
from estrata.lifecycle.coordination.peers import Peers, Sigterm
from estrata.lifecycle.evaluator.evaluator import FinalResult
from estrata.lifecycle.roles.chief_attempt import ChiefAttempt, Goal
from estrata.lifecycle.roles.delegation import ChiefListener, Delegation
from estrata.lifecycle.training.loop import INTERRUPTED, Trainer

_MAX_FAILED_ATTEMPTS = 20  # In a row, with no new checkpoint.


def lead(
    trainer: Trainer, delegation: Delegation, peers: Peers, sigterm: Sigterm, call: Call
) -> FinalResult:
    ledger = Ledger(peers.model_dir)
    try:
        recovery.fall_back_to_intact_checkpoint(peers.model_dir)
        goal = Goal(trainer.spec.max_steps)
        ending = call.ending() or train(trainer, peers, sigterm, ledger, delegation, goal)
        outcome = delegation.conclude(ending)
    finally:
        delegation.stop()
    peers.presence.remove_dead_members()
    for name in storage.list_folder(ledger.path("scratch")):
        if re.fullmatch("[0-9a-f]{32}", name):  # Each process has one, with a random name.
            storage.remove(ledger.path("scratch", name))
    storage.remove_if_empty(ledger.path("scratch"))
    return outcome


def train(
    trainer: Trainer,
    peers: Peers,
    sigterm: Sigterm,
    ledger: Ledger,
    listener: ChiefListener,
    goal: Goal,
) -> Ending:
    """Starts one attempt after another until training ends, and records the ending."""
    fingerprint = trainer.input.fingerprint
    failures, last_start = 0, None
    while failures < _MAX_FAILED_ATTEMPTS:
        attempt = ChiefAttempt(trainer, peers, sigterm, listener, goal)
        attempt.gather()
        recovery.remove_partial_saves(ledger)
        start = checkpoints.latest(peers.model_dir)
        failures = failures + 1 if start == last_start else 0
        last_start = start
        reason = attempt.train_from(start, ledger, fingerprint)
        if reason is not None and reason != INTERRUPTED:
            ending = goal.on_end(attempt.ending(reason))
            ledger.record_ending(ending)
            peers.presence.announce(ended=True)
            sigterm.exit_if_received()
            return ending
        sigterm.exit_if_received()
        if listener.error:
            raise listener.error
        if peers.cluster.uses_all_reduce:
            attempt.exit_to_restart([])
    raise EstrataError(
        f"Training lost its connection to a ps {failures} times without reaching a checkpoint."
    )
