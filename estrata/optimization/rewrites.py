"""Lists the rewrites of a graph, and applies them in training, evaluation and prediction."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from estrata.optimization import switch
from estrata.optimization.columns import reshapes, safe_lookups, single_values, vocabularies
from estrata.optimization.variables import hyperparameters, moments, sparse_gradients, table_copies

# Each is entered around the call of the input_fn, and again around that of the model_fn.
_WHILE_BUILDING: list[Callable[[], AbstractContextManager[object]]] = []
# Each changes the default graph once it is complete.
_WHEN_FINISHED: list[Callable[[], object]] = [
    moments.update_moments_whole,
    hyperparameters.share_hyperparameters,
    reshapes.skip_idle_reshapes,
    safe_lookups.trim_safe_lookups,
    sparse_gradients.count_distinct_ids,
    single_values.keep_single_values_dense,
    vocabularies.share_vocabulary_lookups,
    sparse_gradients.shorten_sparse_gradients,
    table_copies.avoid_table_copies,
]


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Wraps a call of the user's input_fn or model_fn."""
    with contextlib.ExitStack() as stack:
        if switch.is_enabled():
            for rewrite in _WHILE_BUILDING:
                stack.enter_context(rewrite())
        yield


def finish() -> None:
    """Rewrites the default graph. Call it after every hook's `begin`, and before the session."""
    if switch.is_enabled():
        for rewrite in _WHEN_FINISHED:
            rewrite()
