"""Graph operations that pass tensors between the trainers, in the same order on each."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from estrata.lifecycle.training.ring import Arrays, Link, Ring

Value: TypeAlias = tf.Tensor | tf.IndexedSlices


def _wide(dtype: tf.DType) -> tf.DType:
    """Widens a 16-bit dtype: NumPy has no bfloat16, and a sum would lose too much precision."""
    return dtype if dtype.size >= 4 else tf.float32


def through_numpy(
    function: Callable[..., Arrays], tensors: Sequence[tf.Tensor], like: Sequence[tf.Tensor] = ()
) -> list[tf.Tensor]:
    """A `tf.numpy_function` whose results have the dtypes of `like`, or else of its arguments."""
    like = like or tensors
    wide = [x if x.dtype == _wide(x.dtype) else tf.cast(x, _wide(x.dtype)) for x in tensors]
    results = tf.numpy_function(function, wide, [_wide(x.dtype) for x in like])
    return [tf.cast(result, x.dtype) for result, x in zip(results, like, strict=True)]


def parts_of(values: Iterable[Value]) -> list[tf.Tensor]:
    parts = []
    for value in values:
        parts += [value.indices, value.values] if isinstance(value, tf.IndexedSlices) else [value]
    return parts


def _weighted(array: np.ndarray, weight: float) -> np.ndarray:
    if not weight:  # A trainer with no rows left reruns an old batch, and must add exactly nothing.
        return np.zeros_like(array)
    return array * array.dtype.type(weight) if array.dtype.kind == "f" else array


def _distinct_rows(gradient: tf.IndexedSlices) -> tuple[tf.Tensor, tf.Tensor]:
    """Sums a sparse gradient's repeated rows, so that it is never larger than its table."""
    rows, indices = tf.unique(gradient.indices)
    return rows, tf.math.unsorted_segment_sum(gradient.values, indices, tf.size(rows))


def _is_clipped(slices: tf.Tensor) -> bool:
    """Whether slices are clipped. TensorFlow clips them unmerged, so they must not be summed."""
    return any(
        op.type in ("L2Loss", "Square", "Abs", "Minimum", "Maximum", "ClipByValue")
        or (op.type == "Mul" and op.inputs[0].ref() == op.inputs[1].ref())
        or (op.type in ("Identity", "Cast", "Mul", "RealDiv") and _is_clipped(op.outputs[0]))
        for op in slices.consumers()
    )


def with_gradient(
    results: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], backward: Callable[..., Any]
) -> list[tf.Tensor]:
    """Returns `results`, with a custom gradient that reaches `sources` through `backward`."""

    @tf.custom_gradient
    def attached(*both: tf.Tensor) -> Any:
        copies = [tf.identity(result) for result in both[len(sources) :]]
        return copies, lambda *gradients: [*backward(gradients), *[None] * len(results)]

    return list(attached(*sources, *results)) if results else []


class Exchanges:
    """Builds the exchanges. An exchange that is not connected returns this trainer's values.

    So a gradient that only the chief computes, say for a summary, waits for no other trainer.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._latest: dict[Any, tf.Operation] = {}
        self.links: dict[tf.Operation, Link | None] = {}
        self.share = 1.0  # This trainer's fraction of the step's rows.

    def connect(self, roots: Iterable[tf.Operation]) -> None:
        """Connects the exchanges that these operations need."""
        needed, pending = set(), list(roots)
        while pending:
            if (op := pending.pop()) not in needed:
                needed.add(op)
                pending += [tensor.op for tensor in op.inputs]
                pending += [] if op in self.links else op.control_inputs
        for op, link in self.links.items():
            if op in needed and link is None:
                self.links[op] = self._ring.link()

    def _exchange(
        self,
        function: Callable[[Link | None, Arrays], Arrays],
        tensors: Sequence[tf.Tensor],
        like: Sequence[tf.Tensor] = (),
    ) -> list[tf.Tensor]:
        # Chain the exchanges. Each blocks a thread, so in an arbitrary order trainers could
        # deadlock, with all their threads in exchanges that the others have not begun.
        graph = tf.compat.v1.get_default_graph()
        block = (graph, graph._get_control_flow_context())
        with tf.control_dependencies([self._latest[block]] if block in self._latest else []):
            results = through_numpy(lambda *x: function(self.links[op], x), tensors, like)
        first = results[0].op
        self._latest[block] = op = first.inputs[0].op if first.type == "Cast" else first
        # Inside a tf.function, the consumers of the results are unknown, so connect at once.
        self.links[op] = self._ring.link() if graph.building_function else None
        return results

    def stack(self, tensors: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Stacks each tensor over the trainers that have rows. Also returns 1 / `share`."""

        def exchange(link: Link | None, arrays: Arrays) -> Arrays:
            if link is None:
                return [*(np.asarray(array)[None] for array in arrays[:-1]), arrays[-1]]
            local = [np.asarray(array)[None][: int(self.share > 0)] for array in arrays[:-1]]
            inverse_share = np.array(self.share and 1 / self.share, np.float64)
            return [*link.combine([], local)[1], inverse_share]

        *stacks, factor = self._exchange(exchange, [*tensors, tf.ones([], tf.float64)])
        for stacked, tensor in zip(stacks, tensors, strict=True):
            stacked.set_shape(tf.TensorShape([None]).concatenate(tensor.shape))
        factor.set_shape([])
        return stacks, factor

    def add(self, values: Sequence[Value], weight: Callable[[], float]) -> list[Value]:
        """The weighted sum of each value over the trainers that have rows, in one message."""
        dense = [tf.convert_to_tensor(x) for x in values if not isinstance(x, tf.IndexedSlices)]
        sparse = [x for x in values if isinstance(x, tf.IndexedSlices)]
        distinct = [part for gradient in sparse for part in _distinct_rows(gradient)]
        repeated = parts_of(sparse)  # The same gradients, with rows not yet summed.
        count = len(dense)
        added: list[Value] = []

        @functools.cache
        def clipped() -> list[bool]:
            """For each sparse gradient, whether the `model_fn` went on to clip it."""
            return [_is_clipped(x.values) for x in added if isinstance(x, tf.IndexedSlices)]

        def exchange(link: Link | None, arrays: Arrays) -> Arrays:
            chosen = list(arrays[:count])
            for index, is_clipped in enumerate(clipped()):
                start = count + 2 * index + (len(distinct) if is_clipped else 0)
                chosen += arrays[start : start + 2]
            if link is None:
                return chosen
            local = [_weighted(np.asarray(x), self.share and weight()) for x in chosen]
            # Even a row of zeros would count as touched, to momentum or FTRL.
            rows = local[count:] if self.share else [array[:0] for array in local[count:]]
            sums, joined = link.combine(local[:count], rows)
            return [*sums, *joined]

        results = [*dense, *distinct]
        totals = self._exchange(exchange, [*results, *repeated], results) if values else []
        sums, joined = zip(totals, dense, strict=False), iter(totals[count:])
        for value in values:
            if isinstance(value, tf.IndexedSlices):
                rows, slices = next(joined), next(joined)
                rows.set_shape([None])
                slices.set_shape(tf.TensorShape([None]).concatenate(value.values.shape[1:]))
                added.append(tf.IndexedSlices(slices, rows, value.dense_shape))
            else:
                total, local = next(sums)
                total.set_shape(local.shape)
                added.append(total)
        return added

    def average(self, values: Sequence[Value]) -> list[Value]:
        """The mean over trainers, weighted by their rows. Dense results are differentiable."""
        results = self.add(values, lambda: self.share)
        indices = [i for i, value in enumerate(values) if not isinstance(value, tf.IndexedSlices)]
        dense = [results[i] for i in indices]

        def backward(gradients: Sequence[tf.Tensor | None]) -> list[Value]:
            pairs = zip(gradients, dense, strict=True)
            return self.average([tf.zeros_like(x) if g is None else g for g, x in pairs])

        attached = with_gradient(dense, [values[i] for i in indices], backward)
        for index, result in zip(indices, attached, strict=True):
            results[index] = result
        return results
