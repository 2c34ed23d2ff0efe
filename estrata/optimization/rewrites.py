"""Lists the rewrites of a graph, which training, evaluation and prediction all apply."""

from estrata.optimization import switch
from estrata.optimization.columns import reshapes, safe_lookups, single_values, vocabularies
from estrata.optimization.inputs import iterators
from estrata.optimization.variables import hyperparameters, moments, sparse_gradients, table_copies

_REWRITES = (
    iterators.rewrite,
    moments.update_moments_whole,
    hyperparameters.share_hyperparameters,
    reshapes.skip_idle_reshapes,
    safe_lookups.trim_safe_lookups,
    sparse_gradients.count_distinct_ids,
    single_values.keep_single_values_dense,
    vocabularies.share_vocabulary_lookups,
    sparse_gradients.shorten_sparse_gradients,
    table_copies.avoid_table_copies,
)


def finish() -> None:
    """Rewrites the default graph. Call it after every hook's `begin`, and before the session."""
    if switch.is_enabled():
        for rewrite in _REWRITES:
            rewrite()
