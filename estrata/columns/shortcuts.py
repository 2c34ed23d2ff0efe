"""Feeds an export's graph past its parsing of text, for rows that are typed already.

The graph marks the tensors that may stand in for an input. What follows them is unchanged, so the
outputs are those of a request. A graph with no marks is fed as its signature says.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.columns.arrow import as_input, is_text

# Graph collections, each of an input and then a tensor that stands in for it, pair after pair.
SECONDS = "estrata/seconds"  # Since 1970, with NaN for a missing time.
BY_VALUE = "estrata/by_value"  # Each row's is a function of that row's text alone.

Arrays = dict[str, np.ndarray]
# From tensors' values by name, and the names to fetch, to their values.
Run = Callable[[Mapping[str, np.ndarray], Sequence[str]], Sequence[np.ndarray]]


def mark(kind: str, given: Any, stand_in: Any) -> None:
    if graph := getattr(given, "graph", None):  # An eager tensor has none.
        graph.get_collection_ref(kind).extend([given, stand_in])


def _marked(meta_graph: Any, kind: str) -> dict[str, list[str]]:
    names, found = meta_graph.collection_def[kind].node_list.value, collections.defaultdict(list)
    for given, stand_in in zip(names[::2], names[1::2], strict=True):
        found[given].append(stand_in)
    return dict(found)


def _distinct(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The values that occur, null included, and each row's place among them."""
    if pa.types.is_dictionary(column.type):
        used, places = _distinct(column.indices)
        return column.dictionary.take(used), places
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


class Shortcuts:
    def __init__(self, meta_graph: Any) -> None:
        self._seconds, self._by_value = _marked(meta_graph, SECONDS), _marked(meta_graph, BY_VALUE)

    def takes(self, tensor: str, kind: pa.DataType) -> bool:
        """Whether a column of this type can go round an input."""
        if pa.types.is_timestamp(kind):
            return tensor in self._seconds
        return tensor in self._by_value and (is_text(kind) or pa.types.is_boolean(kind))

    def feeds(self, columns: Mapping[str, pa.Array | pa.ChunkedArray], run: Run) -> Arrays:
        """The stand-ins' values, from columns by their input's tensor."""
        feeds, texts, places = Arrays(), Arrays(), Arrays()
        for tensor, column in columns.items():
            if isinstance(column, pa.ChunkedArray):
                column = column.combine_chunks()
            if tensor in self._seconds:
                ticks = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
                seconds = ticks.to_numpy(zero_copy_only=False) / 1e6
                feeds |= dict.fromkeys(self._seconds[tensor], seconds)
            else:
                values, own_places = _distinct(column)
                texts[tensor] = as_input(tensor, values, np.dtype(object), ())
                places |= dict.fromkeys(self._by_value[tensor], own_places)
        if texts:
            for tensor, of_values in zip(places, run(texts, list(places)), strict=True):
                feeds[tensor] = of_values.take(places[tensor], axis=0)
        return feeds
