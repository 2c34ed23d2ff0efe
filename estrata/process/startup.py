"""Set-up for a process that is estrata's own. A library call never does this to its caller."""

import atexit
import gc

_YOUNG_COLLECTIONS_PER_FULL_ONE = 200


def collect_garbage_less() -> None:
    """Saves a third of TensorFlow's start and exit, which Python spends rescanning its modules."""
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL_ONE)
    atexit.register(gc.freeze)
