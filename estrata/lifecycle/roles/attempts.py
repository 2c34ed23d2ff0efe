"""What the chief and the workers share: one attempt to train, and what to do when it is lost.

An attempt lasts from one restore of the variables until they are saved or lost. The chief names
each attempt afresh, and the other roles join it by repeating that name.
"""

import abc
import threading
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estrata.errors import EXIT_RESTART, EstrataError
from estrata.lifecycle.cluster import PS, Role
from estrata.lifecycle.coordination import reports
from estrata.lifecycle.coordination.peers import Peers, Sigterm, exit_now
from estrata.lifecycle.training import server
from estrata.lifecycle.training.inputs import ResumePoint
from estrata.lifecycle.training.loop import AttemptLostError, Trainer
from estrata.lifecycle.training.ring import BrokenRingError, Ring
from estrata.lifecycle.training.saving import Checkpointer

GATHERING, STARTING, TRAINING, STOPPING = "gathering", "starting", "training", "stopping"

_CONNECTION_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.DeadlineExceededError,
)


class Attempt(abc.ABC):
    def __init__(self, trainer: Trainer, peers: Peers, sigterm: Sigterm, name: str) -> None:
        self.trainer, self.peers, self.sigterm, self.name = trainer, peers, sigterm, name
        self.cluster = peers.cluster
        self.batches = 0
        self.container = ""  # Under which a server keeps the variables.
        self.ring: Ring | None = None
        self._stepped_at = time.monotonic()
        self._next_look = 0.0
        self._reason: str | None = None
        self._unwatched = threading.Event()

    @abc.abstractmethod
    def lost_roles(self) -> list[Role]:
        """The roles without which this attempt cannot go on, and that have died or restarted."""

    @abc.abstractmethod
    def reason_to_stop(self) -> str | None: ...

    def form_ring(self, ports: list[Any]) -> None:
        """Takes the port that each trainer listens on, if they train by all-reduce."""
        cluster = self.cluster
        if cluster.uses_all_reduce:
            hosts = [server.split_address(cluster.address(role))[0] for role in cluster.trainers]
            addresses = list(zip(hosts, ports, strict=True))
            self.ring = Ring(self.name, addresses, cluster.trainer_index, self.peers.timing.wait)

    def before_session(self) -> None:  # noqa: B027 - only workers have anything to wait for
        pass

    def is_short_handed(self) -> bool:
        return bool(self.lost_roles() or self.reason_to_stop())

    @abc.abstractmethod
    def session_ready(self, global_step: int) -> int | None: ...

    def check(self) -> None:
        self.peers.raise_failures()
        if lost := self.lost_roles():
            raise AttemptLostError(f"{', '.join(map(str, lost))} died or restarted")

    def after_step(self, batches: int) -> str | None:
        self.batches, self._stepped_at = batches, time.monotonic()
        self.peers.presence.set_state(batches=batches)
        if self._stepped_at >= self._next_look or self.sigterm.received:
            self._next_look = self._stepped_at + self.peers.timing.poll
            self.check()
            self._reason = self.reason_to_stop()
        return self._reason

    def await_others(self, reason: str, keep_saving: Callable[[], bool]) -> str:
        if self.cluster.uses_all_reduce:
            # The last vote is in. Hooks and Session.close can take seconds more, and a trainer
            # that exits meanwhile has finished, not been lost.
            self._unwatched.set()
        return reason

    def run(
        self, shard: bool, resume: ResumePoint, saver: Checkpointer | None = None
    ) -> str | None:
        """Returns why training stopped, or None if the attempt was lost and another can follow."""
        if self.cluster.uses_ps or self.cluster.uses_all_reduce:
            threading.Thread(target=self._watch, daemon=True).start()
        try:
            reason = self.trainer.train(self, shard, resume, saver)
            if self.ring:  # Not after an error, which the others must hear of before they hang up.
                self.ring.opened.close()
            return reason
        except (AttemptLostError, BrokenRingError, tf.errors.OpError) as error:
            if not self._blames_cluster(error):
                raise
            self.sigterm.exit_if_received()
            if self.cluster.uses_all_reduce:
                self.restart(self.lost_roles())
            tf.get_logger().warning("Going back to the last checkpoint: %s", error)
            return None
        finally:
            self._unwatched.set()

    def restart(self, lost: list[Role]) -> None:
        # The main thread may be waiting for a peer inside TensorFlow, where nothing reaches it.
        exit_now(
            f"{self.cluster.role} lost {', '.join(map(str, lost)) or 'another trainer'}. "
            "All-reduce trainers restart together: start this role again and it resumes.",
            EXIT_RESTART,
        )

    def _blames_cluster(self, error: Exception) -> bool:
        if not (self.cluster.uses_ps or self.cluster.uses_all_reduce):
            return False
        # A peer's death, or its report of an error, can show up here before it does in its file.
        deadline = time.monotonic() + 2 * self.peers.timing.heartbeat
        while not self.lost_roles() and time.monotonic() < deadline:
            time.sleep(self.peers.timing.poll)
        self.peers.raise_failures()
        if self.ring and self.ring.is_broken:
            return True
        return bool(self.lost_roles()) or isinstance(error, (AttemptLostError, *_CONNECTION_ERRORS))

    def _watch(self) -> None:
        """Bounds the waits that happen inside TensorFlow."""
        timing, over = self.peers.timing, self._unwatched
        needed = self.cluster.roles(PS) or self.cluster.trainers
        trouble_since = time.monotonic()
        while not over.wait(timing.heartbeat):
            if time.monotonic() - self._stepped_at < 4 * timing.heartbeat:
                trouble_since = time.monotonic()
                continue
            try:
                self.peers.raise_failures()
            except EstrataError as error:
                reports.report_failure(error)
                exit_now(str(error), 1)
            lost = self.lost_roles()
            if lost and self.sigterm.received:
                exit_now(f"{self.cluster.role} cannot save without {lost[0]}.", EXIT_RESTART)
            if lost and self.cluster.uses_all_reduce and not over.is_set():
                self.restart(lost)
            cut_off = lost or [
                r for r in needed if not server.is_reachable(self.cluster.address(r))
            ]
            if not cut_off:
                trouble_since = time.monotonic()
            elif time.monotonic() - trouble_since > timing.wait and not over.is_set():
                purpose = f"to answer on {self.cluster.address(cut_off[0])}"
                exit_now(str(self.peers.missing_error(cut_off, purpose)), 1)
