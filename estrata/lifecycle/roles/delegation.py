"""The chief of `train_and_evaluate`: picks who evaluates, and evaluates if no one else can."""

import re
import threading
import time

from estrata import storage
from estrata.errors import EstrataError
from estrata.lifecycle.cluster import EVALUATOR, Role
from estrata.lifecycle.coordination import checkpoints
from estrata.lifecycle.coordination.calls import Call
from estrata.lifecycle.coordination.ledger import Ending
from estrata.lifecycle.coordination.peers import Peers
from estrata.lifecycle.evaluator.evaluator import Evaluator, FinalResult
from estrata.lifecycle.roles import chief
from estrata.lifecycle.roles.sharing import final_sharing
from estrata.lifecycle.training.loop import Trainer


class Delegation(chief.ChiefHooks):
    """Names the one process that may evaluate: a live evaluator, or else the chief."""

    def __init__(self, evaluations: Evaluator, peers: Peers, max_steps: int | None) -> None:
        self._evaluations, self._peers, self.max_steps = evaluations, peers, max_steps
        # With one trainer and no ps, training pauses for each evaluation, as in tf.estimator.
        self._in_step = len(peers.cluster.trainers) == 1 and not peers.cluster.uses_ps
        self._began = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._evaluate_in_background, name="estrata-evaluate", daemon=True
        )

    def _chief_must_evaluate(self) -> bool:
        """Announces the live evaluator, and returns whether the chief must evaluate instead."""
        role = Role(EVALUATOR)
        evaluator = self._peers.live(role)
        if self._peers.presence.state.get("evaluator") != (evaluator and evaluator.id):
            self._peers.presence.announce(evaluator=evaluator and evaluator.id)
        still_starting = (
            self._peers.cluster.expects_evaluator
            and not self._peers.has_appeared(role)
            and time.monotonic() - self._began < self._peers.timing.silence
        )
        return not self._peers.may_be_alive(role) and not still_starting

    def after_save(self, session: object, global_step_value: int) -> None:
        if self._in_step and self.is_training and self._chief_must_evaluate():
            self._evaluations.evaluate_newest(lambda _: self._peers.sigterm.received, in_step=True)

    def on_start(self, global_step: int) -> None:
        # Not earlier, or two threads could run the user's model_fn at once.
        if self._thread.ident is None:
            self._thread.start()

    def _cancelled(self, global_step: int) -> bool:
        if not self._stopping.is_set():
            return False
        if (ending := self._peers.ledger.ending()) is None:
            return True
        return final_sharing(self._evaluations, self._peers, ending).supersedes(global_step)

    def _evaluate_in_background(self) -> None:
        try:
            while not self._stopping.wait(4 * self._peers.timing.poll):
                if self._chief_must_evaluate() and not self._in_step:
                    self._evaluations.evaluate_newest(self._cancelled)
        except Exception as error:  # Raised again on the main thread, after a checkpoint.
            self.error = error

    def _stop(self) -> None:
        self._stopping.set()
        if self._thread.ident is not None:
            self._thread.join(self._peers.timing.wait)

    def _export_final(self, ending: Ending) -> FinalResult:
        """Waits for the final metrics and exports, taking over from a dead or stuck evaluator."""
        evaluations, peers = self._evaluations, self._peers
        self._stop()
        if self.error:
            raise self.error
        plan = final_sharing(evaluations, peers, ending).lead()
        for _ in peers.polls(peers.timing.wait, lambda: peers.progress_of(Role(EVALUATOR))):
            if outcome := evaluations.outcome(ending):
                return outcome
            if self._chief_must_evaluate():
                break
        peers.presence.announce(evaluator=None)
        evaluations.export_final(ending, plan)
        if outcome := evaluations.outcome(ending):
            return outcome
        raise EstrataError("An exporter removed the export that it had just written.")

    def lead(self, trainer: Trainer, call: Call) -> FinalResult:
        """Trains, unless this call already has, and returns once the model is exported."""
        peers = self._peers
        checkpoints.fall_back_to_intact_checkpoint(peers.model_dir)
        try:
            outcome = self._export_final(call.ending() or chief.train(trainer, peers, self))
        finally:
            self._stop()
        peers.presence.remove_dead_members()
        for name in storage.list_folder(peers.ledger.path("scratch")):
            if re.fullmatch("[0-9a-f]{32}", name):  # Each process has one, with a random name.
                storage.remove(peers.ledger.path("scratch", name))
        storage.remove_if_empty(peers.ledger.path("scratch"))
        return outcome
