"""One attempt to train, as the chief and the workers both run it, and recovery when it is lost.

An attempt lasts from a restore of the variables until they are saved for the last time, or lost.
The chief gives each attempt a random name, and the other roles join by announcing that name.
"""

import abc
import threading
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estrata.errors import EXIT_RESTART, EstrataError
from estrata.lifecycle.cluster import PS, Cluster, Role, split_address
from estrata.lifecycle.coordination import reports
from estrata.lifecycle.coordination.peers import Peers, exit_now
from estrata.lifecycle.training import configs, ring, server
from estrata.lifecycle.training.inputs import ResumePoint
from estrata.lifecycle.training.loop import AttemptLostError, Trainer
from estrata.lifecycle.training.saving import Checkpointer

# The phases of an attempt, which the chief announces: it waits for the roles to join, creates the
# variables, trains, and waits for the workers' last steps.
GATHERING, STARTING, TRAINING, STOPPING = "gathering", "starting", "training", "stopping"

_CONNECTION_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.DeadlineExceededError,
)


def start_server(config: tf.estimator.RunConfig, cluster: Cluster) -> None:
    if not cluster.uses_ps:
        return
    proto = configs.session_config(config, cluster)
    del proto.device_filters[:]
    server.start_server(cluster, proto, config.protocol)


def listen_for_all_reduce(config: tf.estimator.RunConfig, peers: Peers) -> None:
    if peers.cluster.uses_all_reduce:
        peers.presence.set_state(port=ring.listen(peers.cluster, configs.started_a_server(config)))


class Attempt(abc.ABC):
    def __init__(self, trainer: Trainer, peers: Peers, name: str) -> None:
        self.trainer, self.peers, self.name = trainer, peers, name
        self.cluster, self.sigterm, self.timing = peers.cluster, peers.sigterm, peers.timing
        self.batches = 0
        self.container = ""  # The resource container in which a ps keeps the variables.
        self.ring: ring.Ring | None = None
        self._stepped_at = time.monotonic()
        self._next_check = 0.0
        self._reason: str | None = None
        self._stop_watchdog = threading.Event()

    @abc.abstractmethod
    def lost_roles(self) -> list[Role]:
        """The roles that this attempt needs, and that have died or restarted."""

    @abc.abstractmethod
    def reason_to_stop(self) -> str | None: ...

    def form_ring(self, ports: list[Any]) -> None:
        """Sets up the all-reduce ring, if there is one, from the port of each trainer."""
        cluster = self.cluster
        if cluster.uses_all_reduce:
            hosts = [split_address(cluster.address(role))[0] for role in cluster.trainers]
            addresses = list(zip(hosts, ports, strict=True))
            self.ring = ring.Ring(self.name, addresses, cluster.trainer_index, self.timing.wait)

    def before_session(self) -> None:  # noqa: B027 - only workers have anything to wait for
        pass

    def is_missing_trainers(self) -> bool:
        return bool(self.lost_roles() or self.reason_to_stop())

    def session_ready(self, global_step: int) -> int | None:
        self.sigterm.deferred = True  # From here on there are steps to save before exiting.
        return self.start_training(global_step)

    @abc.abstractmethod
    def start_training(self, global_step: int) -> int | None:
        """Called just before the first step. Returns the step to stop at."""

    def check(self) -> None:
        self.peers.raise_failures()
        if lost := self.lost_roles():
            raise AttemptLostError(f"{', '.join(map(str, lost))} died or restarted")

    def after_step(self, batches: int) -> str | None:
        self.batches, self._stepped_at = batches, time.monotonic()
        self.peers.presence.set_state(batches=batches)
        if self._stepped_at >= self._next_check or self.sigterm.received:
            self._next_check = self._stepped_at + self.timing.poll
            self.check()
            self._reason = self.reason_to_stop()
        return self._reason

    def await_others(self, reason: str, keep_saving: Callable[[], bool]) -> str:
        if self.cluster.uses_all_reduce:
            # All trainers have agreed to stop. Hooks and Session.close can take seconds more, and a
            # trainer that exits meanwhile must not be counted as lost.
            self._stop_watchdog.set()
        return reason

    def run(
        self, shard: bool, resume: ResumePoint, saver: Checkpointer | None = None
    ) -> str | None:
        """Returns why training stopped, or None if the attempt was lost and another can follow."""
        if self.cluster.is_distributed:
            threading.Thread(target=self._watchdog, daemon=True).start()
        try:
            reason = self.trainer.train(self, shard, resume, saver)
            # After an error the ring stays open, so peers see the error before a disconnect.
            if self.ring:
                self.ring.opened.close()
            return reason
        except (AttemptLostError, ring.BrokenRingError, tf.errors.OpError) as error:
            if not self._is_caused_by_lost_role(error):
                raise
            self.sigterm.exit_if_received()
            if self.cluster.uses_all_reduce:
                self.exit_to_restart(self.lost_roles())
            tf.get_logger().warning("Going back to the last checkpoint: %s", error)
            return None
        finally:
            self._stop_watchdog.set()

    def exit_to_restart(self, lost: list[Role]) -> None:
        # The main thread may be blocked inside TensorFlow, where no exception reaches it.
        exit_now(
            f"{self.cluster.role} lost {', '.join(map(str, lost)) or 'another trainer'}. "
            "All-reduce trainers restart together: start this role again and it resumes.",
            EXIT_RESTART,
        )

    def _is_caused_by_lost_role(self, error: Exception) -> bool:
        if not self.cluster.is_distributed:
            return False
        # A peer's death or failure can break a step before its heartbeat file shows it.
        deadline = time.monotonic() + 2 * self.timing.heartbeat
        while not self.lost_roles() and time.monotonic() < deadline:
            time.sleep(self.timing.poll)
        self.peers.raise_failures()
        if self.ring and self.ring.is_broken:
            return True
        return bool(self.lost_roles()) or isinstance(error, (AttemptLostError, *_CONNECTION_ERRORS))

    def _watchdog(self) -> None:
        """Ends the process if a step is blocked inside TensorFlow by a role that is gone."""
        timing, stopped = self.timing, self._stop_watchdog
        needed = self.cluster.roles(PS) or self.cluster.trainers
        trouble_since = time.monotonic()
        while not stopped.wait(timing.heartbeat):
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
            if lost and self.cluster.uses_all_reduce and not stopped.is_set():
                self.exit_to_restart(lost)
            unreachable = lost or [
                r for r in needed if not server.is_reachable(self.cluster.address(r))
            ]
            if not unreachable:
                trouble_since = time.monotonic()
            elif time.monotonic() - trouble_since > timing.wait and not stopped.is_set():
                purpose = f"to answer on {self.cluster.address(unreachable[0])}"
                exit_now(str(self.peers.missing_error(unreachable, purpose)), 1)
