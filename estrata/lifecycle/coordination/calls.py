"""Decides whether a call of `train_and_evaluate` has already finished, in this or an earlier run.

A call is identified by its number among the process's calls for a `model_dir`, its `max_steps` and
its inputs. So the second call of a loop trains again, while a script that is run again skips the
calls that it finished, if their inputs are provably unchanged.
"""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator

from estrata import storage
from estrata.lifecycle.cluster import CHIEF, Role
from estrata.lifecycle.coordination import checkpoints, identities
from estrata.lifecycle.coordination.ledger import Ending, Ledger
from estrata.lifecycle.coordination.peers import Peers
from estrata.lifecycle.coordination.presence import process_start_time

_returned: collections.Counter[str] = collections.Counter()


def count(model_dir: str) -> int:
    """How many calls of `train` and `train_and_evaluate` have returned for a folder."""
    return _returned[storage.absolute(model_dir)]


def count_return(model_dir: str) -> None:
    """Counts a call that returned. One that raises is not counted, so calling again resumes it."""
    _returned[storage.absolute(model_dir)] += 1


class Call:
    def __init__(
        self, ledger: Ledger, max_steps: int | None, identify: Callable[[], str], is_chief: bool
    ) -> None:
        self.number = count(ledger.model_dir)
        self._ledger, self._max_steps, self._identify = ledger, max_steps, identify
        self._marker = ledger.path("open-call.json")
        self._endings_at_start = [ledger.ending(), ledger.earlier_ending(self.number)]
        # A slow role may get here after its chief has finished, so it also compares times.
        self._run_start = float("inf") if is_chief else process_start_time()

    def _has_same_number_and_limit(self, ending: Ending) -> bool:
        return (ending.call, ending.max_steps) == (self.number, self._max_steps)

    def _matches(self, ending: Ending) -> bool:
        # An ending recorded since this run began is from this run's chief, so it is trusted.
        is_new = ending not in self._endings_at_start or ending.time > self._run_start
        return self._has_same_number_and_limit(ending) and (
            is_new or self._identify() in (ending.inputs or [])
        )

    def catch_up(self) -> Ending | None:
        """This call's ending, for a restarted role whose peers are already in a later call."""
        for ending in (self._ledger.ending(), self._ledger.earlier_ending(self.number)):
            if ending and self._probably_matches(ending):
                return ending
        return None

    @contextlib.contextmanager
    def held_open(self) -> Iterator[None]:
        """Marks the call as open, so that a chief killed after training can still export.

        When that chief restarts it cannot train again, because the other roles have exited.
        """
        marker, last = storage.read_json(self._marker), checkpoints.valid_ending(self._ledger)
        if marker and last and last.time != marker["ended_before"] and self._probably_matches(last):
            # A new time makes roles that have restarted accept the ending as this run's.
            renewed = max(int(time.time()), last.time + 1)
            self._ledger.record_ending(dataclasses.replace(last, time=renewed))
        else:
            before = self._ledger.ending()
            storage.write_json(self._marker, {"ended_before": before and before.time})
        try:
            yield
        except Exception:
            storage.remove_file(self._marker)
            raise
        storage.remove_file(self._marker)

    def close_if_open(self) -> None:
        if storage.read_json(self._marker):
            storage.remove_file(self._marker)

    def _probably_matches(self, ending: Ending) -> bool:
        """Like `_matches`, but without proof that the input is unchanged."""
        digests = map(identities.digest_part, ending.inputs or [])
        return (
            self._has_same_number_and_limit(ending)
            and identities.digest_part(self._identify()) in digests
        )

    def is_reached(self, ending: Ending) -> bool:
        return self._max_steps is not None and self._max_steps <= ending.global_step

    def ending(self) -> Ending | None:
        """This call's ending, or None if it has yet to train. Later calls may have trained more."""
        last = checkpoints.valid_ending(self._ledger)
        if last and (self.is_reached(last) or self._matches(last)):
            return last
        earlier = self._ledger.earlier_ending(self.number)
        if earlier and self._matches(earlier):
            newest = checkpoints.latest(self._ledger.model_dir)
            if newest and newest.global_step >= earlier.global_step:
                return earlier
        return None

    def ending_for_follower(self, peers: Peers) -> Ending | None:
        """This call's ending, for a role other than the chief. A restarted one trusts its chief."""
        if peers.are_in_later_call():
            return self.catch_up() or self.ending()
        if (chief := peers.live(Role(CHIEF))) and chief.state.get("ended"):
            self._endings_at_start = []
        return self.ending()
