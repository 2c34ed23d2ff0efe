"""A strategy under which a `model_fn` sees one replica, as it would alone.

`MultiWorkerMirroredStrategy` cannot be used for this. It scales the loss for some optimizers and
not others, and stalls when one trainer runs out of rows. Here each trainer's gradients count in
proportion to its rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.training import graphs
from estrata.training.ring import Arrays, Ring

with tf.Graph().as_default():
    _SingleReplica: Any = type(tf.distribute.get_strategy().extended)


def through_numpy(function: Callable[..., Arrays], tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Calls a function that returns an array of the same dtype for each that it is given."""
    # NumPy has no bfloat16, and a sum would lose too much in any dtype so narrow.
    wide = [x if x.dtype.size >= 4 else tf.cast(x, tf.float32) for x in tensors]
    results = tf.numpy_function(function, wide, [x.dtype for x in wide])
    return [tf.cast(result, x.dtype) for result, x in zip(results, tensors, strict=True)]


def _weighted(array: np.ndarray, weight: float) -> np.ndarray:
    if not weight:  # A trainer with no rows left reruns an old batch, and must add exactly nothing.
        return np.zeros_like(array)
    return array * array.dtype.type(weight) if array.dtype.kind == "f" else array


def _distinct_rows(gradient: tf.IndexedSlices) -> tuple[tf.Tensor, tf.Tensor]:
    """Keeps a sparse gradient smaller than its table, however often a batch uses each row."""
    rows, places = tf.unique(gradient.indices)
    return rows, tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))


class _Averaging(_SingleReplica):
    """TensorFlow's default, one-replica behaviour, except that reductions cross trainers."""

    def __init__(self, strategy: "Strategy", ring: Ring) -> None:
        super().__init__(strategy)
        self._ring = ring
        self._latest: dict[Any, list[tf.Tensor]] = {}
        self.share = 1.0  # This trainer's part of the step's rows.
        self.is_reported_loss_summed = False

    _scope = tf.distribute.StrategyExtended._scope

    @property
    def has_reduced(self) -> bool:
        return bool(self._latest)

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        kwargs.pop("colocate_with", None)
        return next_creator(**kwargs)

    def variable_created_in_scope(self, variable: tf.Variable) -> bool:
        return True

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return self._batch_reduce_to(reduce_op, [(value, destinations)], options)[0]

    def _batch_reduce_to(self, reduce_op: Any, pairs: Any, options: Any) -> list[Any]:
        values = [value for value, _ in pairs]
        dense: list[tf.Tensor] = []
        sparse: list[tf.Tensor] = []
        for value in values:
            if isinstance(value, tf.IndexedSlices):
                sparse += _distinct_rows(value)
            else:
                dense.append(tf.convert_to_tensor(value))
        totals = self._exchange(reduce_op, dense, sparse) if values else []
        sums, joined = zip(totals, dense, strict=False), iter(totals[len(dense) :])
        reduced = []
        for value in values:
            if isinstance(value, tf.IndexedSlices):
                rows, slices = next(joined), next(joined)
                rows.set_shape([None])
                slices.set_shape(tf.TensorShape([None]).concatenate(value.values.shape[1:]))
                reduced.append(tf.IndexedSlices(slices, rows, value.dense_shape))
            else:
                total, own = next(sums)
                total.set_shape(own.shape)
                reduced.append(total)
        return reduced

    def _exchange(
        self, reduce_op: Any, dense: list[tf.Tensor], sparse: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        """One operation and one message for all the values."""
        link, count = self._ring.link(), len(dense)
        trained = graphs.differentiated([*dense, *sparse])
        is_trained_loss_summed = graphs.is_summed(*trained)

        def exchange(*arrays: np.ndarray) -> Arrays:
            weight = self.share
            is_summed = is_trained_loss_summed if trained else self.is_reported_loss_summed
            if weight and is_summed and reduce_op == tf.distribute.ReduceOp.SUM:
                weight = 1.0
            own = [_weighted(np.asarray(array), weight) for array in arrays]
            # Even a row of zeros would count as touched, to momentum or FTRL.
            rows = own[count:] if weight else [array[:0] for array in own[count:]]
            sums, joined = link.combine(own[:count], rows)
            return [*sums, *joined]

        # An exchange holds a thread while it waits. In any order, each trainer might give all its
        # threads to exchanges that the others have not begun.
        graph = tf.compat.v1.get_default_graph()
        block = (graph, graph._get_control_flow_context())
        with tf.control_dependencies(self._latest.get(block, [])[:1]):
            self._latest[block] = through_numpy(exchange, [*dense, *sparse])
        return self._latest[block]


class Strategy(tf.compat.v1.distribute.Strategy):
    def __init__(self, ring: Ring) -> None:
        super().__init__(_Averaging(self, ring))
