"""Feeds typed columns straight into an export's graph, skipping its parsing of text.

The graph marks the tensors that can be fed in place of an input. The rest of the graph is the same,
so the outputs equal those of a request. A graph with no marks is fed through its signature.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.columns.arrow import as_input, is_text, unchunk
from estrata.columns.statistics import as_floats

# Graph collections that hold pairs: an input, and then a tensor that can be fed in its place.
SECONDS = "estrata/seconds"  # Since 1970, with NaN for a missing time.
BY_VALUE = "estrata/by_value"  # Depends only on the text, so runs once per distinct value.

Arrays = dict[str, np.ndarray]
# Runs the graph, given a feed dict and the names of the tensors to fetch.
Run = Callable[[Mapping[str, np.ndarray], Sequence[str]], Sequence[np.ndarray]]


def mark(collection: str, given: Any, stand_in: Any) -> None:
    if graph := getattr(given, "graph", None):  # An eager tensor has none.
        graph.get_collection_ref(collection).extend([given, stand_in])


def _marked(meta_graph: Any, collection: str) -> dict[str, list[str]]:
    names = meta_graph.collection_def[collection].node_list.value
    stand_ins = collections.defaultdict(list)
    for given, stand_in in zip(names[::2], names[1::2], strict=True):
        stand_ins[given].append(stand_in)
    return dict(stand_ins)


def _distinct(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns the distinct values, null included, and each row's index among them."""
    if pa.types.is_dictionary(column.type):
        used, indices = _distinct(column.indices)
        return column.dictionary.take(used), indices
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


class Shortcuts:
    def __init__(self, meta_graph: Any) -> None:
        self._seconds, self._by_value = _marked(meta_graph, SECONDS), _marked(meta_graph, BY_VALUE)

    def takes(self, tensor: str, arrow_type: pa.DataType) -> bool:
        """Whether a column of this type can skip the parsing of this input tensor."""
        if pa.types.is_timestamp(arrow_type):
            return tensor in self._seconds
        return tensor in self._by_value and (is_text(arrow_type) or pa.types.is_boolean(arrow_type))

    def feeds(self, columns: Mapping[str, pa.Array | pa.ChunkedArray], run: Run) -> Arrays:
        """Returns a feed dict for the marked tensors, given columns by input tensor name."""
        feeds, texts, indices = Arrays(), Arrays(), Arrays()
        for tensor, column in columns.items():
            if tensor in self._seconds:
                seconds = as_floats(column.cast(pa.timestamp("us"), safe=False))
                feeds |= dict.fromkeys(self._seconds[tensor], seconds)
            else:
                values, row_indices = _distinct(unchunk(column))
                texts[tensor] = as_input(tensor, values, np.dtype(object), ())
                indices |= dict.fromkeys(self._by_value[tensor], row_indices)
        if texts:
            for tensor, per_value in zip(indices, run(texts, list(indices)), strict=True):
                feeds[tensor] = per_value.take(indices[tensor], axis=0)
        return feeds
