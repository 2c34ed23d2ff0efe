"""Whether a call of `train_and_evaluate` has been made before, and so has nothing left to train.

A call is known by its place among its process's calls for a folder, its `max_steps` and its inputs.
So a second call in a loop trains again, while a script that is run again skips what it had done,
if its inputs are shown to be the same.
"""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator

import psutil

from estrata import storage
from estrata.lifecycle.coordination import checkpoints, identities
from estrata.lifecycle.coordination.ledger import Ending, Ledger

_returned: collections.Counter[str] = collections.Counter()


def count(model_dir: str) -> int:
    """Of the calls for a folder that have returned, those of `train` among them."""
    return _returned[storage.absolute(model_dir)]


def count_return(model_dir: str) -> None:
    """A call that raises is not counted, so that calling again resumes it."""
    _returned[storage.absolute(model_dir)] += 1


class Call:
    def __init__(
        self, ledger: Ledger, max_steps: int | None, identify: Callable[[], str], is_chief: bool
    ) -> None:
        self.number = count(ledger.model_dir)
        self._ledger, self._max_steps, self._identify = ledger, max_steps, identify
        self._recorded_before = [ledger.ending(), ledger.earlier_ending(self.number)]
        # A slow role may get here after its chief has finished. Its start is known to a second.
        self._run_began = float("inf") if is_chief else psutil.Process().create_time() + 1

    def _is_in_place(self, ending: Ending) -> bool:
        return (ending.call, ending.max_steps) == (self.number, self._max_steps)

    def _made(self, ending: Ending) -> bool:
        # An ending that has come since this run began is the word of this run's chief.
        is_new = ending not in self._recorded_before or ending.time > self._run_began
        return self._is_in_place(ending) and (is_new or self._identify() in (ending.inputs or []))

    def accept_ending(self) -> None:
        """For a role whose chief says that the recorded ending is this call's."""
        self._recorded_before = []

    def catch_up(self) -> Ending | None:
        """The ending of this call, for a restarted role whose peers have gone on to a later one."""
        for ending in (self._ledger.ending(), self._ledger.earlier_ending(self.number)):
            if ending and self._looks_made(ending):
                return ending
        return None

    @contextlib.contextmanager
    def held_open(self) -> Iterator[None]:
        """Lets a cluster's chief that is killed after training finish its call when it is back.

        It could not train again, since the other roles have left.
        """
        note, last = self._ledger.open_call(), checkpoints.valid_ending(self._ledger)
        if note and last and last.time != note["ended_before"] and self._looks_made(last):
            # With a new date, so that roles which have started again take it for this run's.
            renewed = max(int(time.time()), last.time + 1)
            self._ledger.record_ending(dataclasses.replace(last, time=renewed))
        else:
            before = self._ledger.ending()
            self._ledger.record_open_call({"ended_before": before and before.time})
        try:
            yield
        except Exception:
            self._ledger.close_call()
            raise
        self._ledger.close_call()

    def _looks_made(self, ending: Ending) -> bool:
        outlines = map(identities.digest_part, ending.inputs or [])
        return self._is_in_place(ending) and identities.digest_part(self._identify()) in outlines

    def is_reached(self, ending: Ending) -> bool:
        return self._max_steps is not None and self._max_steps <= ending.global_step

    def ending(self) -> Ending | None:
        """The ending that stands for this call. Later calls may have trained on from it."""
        last = checkpoints.valid_ending(self._ledger)
        if last and (self.is_reached(last) or self._made(last)):
            return last
        earlier = self._ledger.earlier_ending(self.number)
        if earlier and self._made(earlier):
            newest = checkpoints.latest(self._ledger.model_dir)
            if newest and newest.global_step >= earlier.global_step:
                return earlier
        return None
