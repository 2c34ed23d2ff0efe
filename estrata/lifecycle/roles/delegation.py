"""The chief's part in evaluation: it chooses who evaluates, and does so if no other role can."""

import threading
import time

import tensorflow as tf

from estrata.errors import EstrataError
from estrata.lifecycle.cluster import EVALUATOR, Role
from estrata.lifecycle.coordination.ledger import Ending, Ledger
from estrata.lifecycle.coordination.peers import Peers, Sigterm
from estrata.lifecycle.evaluator.evaluator import Evaluations, FinalResult
from estrata.lifecycle.roles.sharing import Sharing


class ChiefListener(tf.estimator.CheckpointSaverListener):
    """Work that the chief does beside training. This base class, for `train`, does none."""

    is_training = False
    error: BaseException | None = None

    def start(self) -> None:
        self.is_training = True


class Delegation(ChiefListener):
    """Names the one process that may evaluate: a live evaluator, or else the chief."""

    def __init__(self, evaluations: Evaluations, peers: Peers, sigterm: Sigterm) -> None:
        self._evaluations, self._peers, self._sigterm = evaluations, peers, sigterm
        self._ledger = Ledger(peers.model_dir)
        self._sharing = Sharing(evaluations, peers)
        # With one trainer and no ps, training pauses for each evaluation, as it does in stock.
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
            self._evaluations.evaluate_newest(lambda _: self._sigterm.received, in_step=True)

    def start(self) -> None:
        super().start()
        if self._thread.ident is None:
            self._thread.start()

    def _cancelled(self, global_step: int) -> bool:
        if not self._stopping.is_set():
            return False
        ending = self._ledger.ending()
        return ending is None or self._sharing.supersedes(global_step, ending)

    def _evaluate_in_background(self) -> None:
        try:
            while not self._stopping.wait(4 * self._peers.timing.poll):
                if self._chief_must_evaluate() and not self._in_step:
                    self._evaluations.evaluate_newest(self._cancelled)
        except Exception as error:  # Raised again on the main thread, after a checkpoint.
            self.error = error

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.ident is not None:
            self._thread.join(self._peers.timing.wait)

    def conclude(self, ending: Ending) -> FinalResult:
        """Waits for the final metrics and exports, taking over from a dead or stuck evaluator."""
        self.stop()
        if self.error:
            raise self.error
        plan = self._sharing.lead(ending)
        last_progress_time, progress = time.monotonic(), None
        while (outcome := self._evaluations.outcome(ending)) is None:
            evaluator = self._peers.live(Role(EVALUATOR))
            if (now := evaluator and (evaluator.id, evaluator.state.get("progress"))) != progress:
                last_progress_time, progress = time.monotonic(), now
            stuck = time.monotonic() - last_progress_time > self._peers.timing.wait
            if stuck or self._chief_must_evaluate():
                self._peers.presence.announce(evaluator=None)
                self._evaluations.conclude(ending, plan)
                if (outcome := self._evaluations.outcome(ending)) is None:
                    raise EstrataError("An exporter removed the export that it had just written.")
                break
            self._peers.presence.await_poll()
        return outcome
