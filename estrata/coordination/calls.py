"""Whether a call of `train_and_evaluate` has been made before, and so has nothing left to train.

A call is known by its place among its process's calls for a folder, its `max_steps` and its input.
So a second call in a loop trains again, while a script that is run again skips what it had done.
"""

import collections
from collections.abc import Callable

from estrata import storage
from estrata.coordination import checkpoints
from estrata.coordination.ledger import Ending, Ledger

_returned: collections.Counter[str] = collections.Counter()


def count_return(model_dir: str) -> None:
    """A call that raises is not counted, so that calling again resumes it."""
    _returned[storage.absolute(model_dir)] += 1


class Call:
    def __init__(self, ledger: Ledger, max_steps: int | None, identify: Callable[[], str]) -> None:
        self.number = _returned[storage.absolute(ledger.model_dir)]
        self._ledger, self._max_steps, self._identify = ledger, max_steps, identify
        self._recorded_before = (ledger.ending(), ledger.earlier_ending(self.number))

    def _made(self, ending: Ending) -> bool:
        if (ending.call, ending.max_steps) != (self.number, self._max_steps):
            return False
        # An ending that has come since this call began is the word of this run's chief.
        is_new = ending not in self._recorded_before
        return is_new or ending.inputs is None or self._identify() in ending.inputs

    def is_reached(self, ending: Ending) -> bool:
        return self._max_steps is not None and self._max_steps <= ending.global_step

    def ending(self) -> Ending | None:
        """The ending that stands for this call. Later calls may have trained on from it."""
        last = checkpoints.standing_ending(self._ledger)
        if last and (self.is_reached(last) or self._made(last)):
            return last
        earlier = self._ledger.earlier_ending(self.number)
        if earlier and self._made(earlier):
            newest = checkpoints.latest(self._ledger.model_dir)
            if newest and newest.global_step >= earlier.global_step:
                return earlier
        return None
