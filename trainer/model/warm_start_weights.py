"""A warm start's first weights: those that an earlier run served, with rows for any new ids.

A new id starts as a copy of its column's out-of-vocabulary row, so the predictions start the same.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from estrata import storage
from estrata.columns.statistics import UNSEEN
from estrata.types import Tensor
from trainer.data.manifest import Prepared
from trainer.model import tables
from trainer.model.built_in import SERVED, BuiltInModel

_FLOAT = np.dtype("<f4")
_WEIGHTS, _TABLES, _SQUARES = "weights.bin", "tables.bin", "table-squares.bin"


def _source_rows(before: Sequence[int], now: Sequence[int]) -> NDArray[np.intp]:
    """Maps each row of the new table to a row of the old one, given each column's id counts."""
    offsets, rows = np.cumsum([0, *before]), [np.zeros(0, np.intp)]
    for first, old_count, new_count in zip(offsets[:-1], before, now, strict=True):
        ids = np.arange(new_count)
        rows.append(first + np.where(ids < old_count, ids, UNSEEN))
    return np.concatenate(rows)


def _flat_weights(served: np.ndarray, earlier: BuiltInModel, model: BuiltInModel) -> np.ndarray:
    """Converts the earlier flat weights to the new layout. Only categories' rows can move."""
    network, numerics = earlier.network, earlier.encoder.numeric_count
    (count,) = model.network.members or (1,)
    members = served.reshape(-1, sum(network.sizes))[:count]
    parts = np.split(members, np.cumsum(network.sizes)[:-1], 1)
    if "ids" in network.names:
        position = network.names.index("ids")
        counts = ([numerics, *m.encoder.vocab_sizes, numerics] for m in (earlier, model))
        rows = parts[position].reshape(count, *network.shapes[position])
        parts[position] = rows[:, _source_rows(*counts)].reshape(count, -1)
    return np.hstack(parts)


def carry_over(checkpoint: str, earlier: BuiltInModel, model: BuiltInModel, to: Prepared) -> None:
    """Writes the first weights to the job folder, which then no longer needs the earlier run."""
    read = tf.train.load_checkpoint(checkpoint).get_tensor

    def write(name: str, values: np.ndarray) -> None:
        storage.write_bytes(to.start(name), values.astype(_FLOAT, copy=False).tobytes())

    write(_WEIGHTS, _flat_weights(read(SERVED), earlier, model))
    if not model.layout.rows:
        return
    size = model.layout.row_size
    sources = _source_rows(earlier.encoder.sparse_vocab_sizes, model.encoder.sparse_vocab_sizes)
    write(_TABLES, read(tables.SERVED)[sources, :size])
    # Known ids keep Adagrad's accumulators and so move slowly. New ids start afresh.
    squares = read(tables.SQUARES)[sources, :size]
    is_new = np.isin(sources, np.add(earlier.layout.firsts, UNSEEN))
    is_new[np.add(model.layout.firsts, UNSEEN)] = False
    squares[is_new] = 0
    write(_SQUARES, squares)


def init_from_carried(model: BuiltInModel, prepared: Prepared) -> None:
    """Makes the model start from the carried weights. Only a role that trains reads the files."""
    size = model.layout.row_size

    def read_rows(name: str, first: Any, count: Any) -> np.ndarray:
        with storage.open_read(prepared.start(name)) as file:
            file.seek(int(first) * size * _FLOAT.itemsize)
            data = file.read(int(count) * size * _FLOAT.itemsize)
        return np.frombuffer(data, _FLOAT).reshape(count, size)

    def first_values(first: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        weights, squares = (
            tf.numpy_function(functools.partial(read_rows, name), [first, count], tf.float32)
            for name in (_TABLES, _SQUARES)
        )
        return weights, tf.maximum(squares, model.layout.first_values(first, count)[1])

    path = prepared.start(_WEIGHTS)
    model.first_weights = lambda: np.frombuffer(storage.read_bytes(path), _FLOAT)
    model.first_table_values = first_values
