"""The gradient that a loss would have on all trainers' batches together.

A loss is arithmetic on totals over rows: sums, means, extremes and counts. That arithmetic is built
again on the totals of all trainers, and differentiated back to the tensors that it starts from.
A trainer's own part of a total counts 1 / share times, so that a mean of the trainers' gradients,
weighted by their shares of the rows, counts each row once and each penalty on the weights once.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.errors import ModelError
from estrata.lifecycle.training import graphs
from estrata.lifecycle.training.exchanges import Exchanges, with_gradient

_DIVISIONS = {"RealDiv", "Div", "DivNoNan"}
_REDUCTIONS = {"Sum", "Mean", "Max", "Min", "L2Loss"}
_CONTRACTIONS = {"MatMul", "Einsum"}
# Their other inputs are axes or shapes, which stay this trainer's.
_FIRST_INPUT_ONLY = {*_REDUCTIONS, "Reshape", "ExpandDims", "BroadcastTo", "Tile", "StridedSlice"}
# A total is followed into the rows through these, as in `losses * weights / sum(weights)`.
_ROW_WISE = {*_DIVISIONS, *_FIRST_INPUT_ONLY, "Add", "AddV2", "AddN", "Sub", "Neg", "Mul", "Cast"}
_ROW_WISE |= {"MulNoNan", "Identity", "StopGradient", "Squeeze", "Select", "SelectV2", "Maximum"}
_ROW_WISE |= {"Minimum", "Square", "SquaredDifference", "Abs", "Sqrt", "Pow", "Exp", "Log"}
_SIZED = {"Fill", "BroadcastTo", "Tile", "Range", "RandomUniform", "RandomStandardNormal"}
_PLUMBING = {"Shape", "Switch", "Enter", "NextIteration"}
_OPAQUE = ("PartitionedCall", "If", "Case", "While", "Merge", "Exit", "PyFunc", "IdentityN")


def _sizes(tensor: tf.Tensor) -> list[int | None]:
    """Plain numbers, where TensorFlow 1's shapes hold `Dimension`s."""
    return tensor.shape.as_list() if tensor.shape.rank else []


class _Graph:
    """What each tensor behind a loss is, by its reference."""

    def __init__(self, loss: tf.Tensor, exchanges: Exchanges, fixed_rows: int | None) -> None:
        self._fixed_rows = fixed_rows
        self.of_rows: set[Any] = set()  # Differs from trainer to trainer.
        self.trained: set[Any] = set()  # Depends on a variable.
        self.totals: set[Any] = set()
        self.order = graphs.feeding([loss], exchanges.links)
        # Twice if a loop's back edge leads to what comes earlier.
        has_loop = any(tensor.op.type == "NextIteration" for tensor in self.order)
        for tensor in self.order * (1 + has_loop):
            ref, operands = tensor.ref(), [x.ref() for x in graphs.operands(tensor)]
            is_variable = tensor.dtype == tf.resource or tensor.op.type.startswith("Variable")
            if graphs.is_batch(tensor):
                self.of_rows.update([ref] if tensor.shape.rank != 0 else [])
                continue
            if tensor.op in exchanges.links:
                self.trained.add(ref)
                continue
            if is_variable or not self.trained.isdisjoint(operands):
                self.trained.add(ref)
            if self._is_total(tensor):
                self.totals.add(ref)
            elif self._is_of_rows(tensor):
                self.of_rows.add(ref)

    def _is_of_rows(self, tensor: tf.Tensor) -> bool:
        op, shape, operands = tensor.op, tensor.shape, graphs.operands(tensor)
        if op.type in _SIZED and _sizes(tensor)[:1] == [None]:  # Such as tf.ones([rows]).
            return True
        if op.type == "StridedSlice" and shape.rank == 0 and operands[0].op.type == "Shape":
            return False  # A dimension other than the rows.
        data = operands[:1] if op.type in _REDUCTIONS else operands
        return any(operand.ref() in self.of_rows for operand in data)

    def _may_be_rows(self, size: int | None) -> bool:
        return size in (None, self._fixed_rows)

    def _counts_rows(self, op: tf.Operation) -> bool:
        if op.type == "Size":
            return op.inputs[0].ref() in self.of_rows
        shape = op.inputs[0].op
        if shape.type != "Shape" or shape.inputs[0].ref() not in self.of_rows:
            return False
        if op.type == "Prod":
            return True
        sizes = _sizes(shape.inputs[0])
        axis = next((i for i, n in enumerate(sizes) if self._may_be_rows(n)), 0)
        begin = tf.get_static_value(op.inputs[1])
        return begin is not None and begin[0] in (axis, axis - len(sizes))

    def _is_total(self, tensor: tf.Tensor) -> bool:
        op, shape = tensor.op, tensor.shape
        if op.type in ("Size", "StridedSlice", "Prod"):
            return shape.rank == 0 and self._counts_rows(op)
        if op.type == "Reshape" and shape.rank == 0 and op.inputs[0].op.type == "MatMul":
            return all(x.ref() in self.of_rows for x in op.inputs[0].op.inputs)  # A tf.tensordot.
        if op.type in _CONTRACTIONS and shape.num_elements() == 1:  # A dot product over rows.
            return all(
                x.ref() in self.of_rows and not x.shape.is_fully_defined() for x in op.inputs
            )
        if op.type not in _REDUCTIONS or op.inputs[0].ref() not in self.of_rows:
            return False
        rows = op.inputs[0].shape
        if shape.rank == 0:
            return rows.rank != 0
        if not shape.is_fully_defined() or not rows.rank or self._fixed_rows in _sizes(tensor):
            return False
        axes = tf.get_static_value(op.inputs[1])
        is_over_first = axes is not None and 0 in np.ravel(axes) % rows.rank
        return is_over_first and self._may_be_rows(_sizes(op.inputs[0])[0])

    def divides_by_fixed_rows(self, op: tf.Operation) -> bool:
        """`x.shape[0]` is a plain number where every batch has one size."""
        if op.type not in _DIVISIONS or not self._fixed_rows or op.inputs[1].shape.rank != 0:
            return False
        is_rows = tf.get_static_value(op.inputs[1]) == self._fixed_rows
        return bool(is_rows) and graphs.is_summed(op.inputs[0])

    def _is_pure(self, op: tf.Operation) -> bool:
        return not (op.op_def.is_stateful or op.type in _PLUMBING)

    def followed(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """The operands in which to look for totals."""
        op, is_of_rows = tensor.op, tensor.ref() in self.of_rows
        if op.type.endswith(_OPAQUE):
            if is_of_rows and tensor.shape.rank == 0 and tensor.ref() in self.trained:
                raise ModelError(
                    f"The loss is reduced over its rows inside {op.name} ({op.type}), where "
                    "all-reduce cannot tell a sum from a mean. Have that function or tf.cond "
                    "return a loss for each row, and reduce those outside it."
                )
            return []
        is_arithmetic = not is_of_rows and tensor.ref() not in self.totals
        if op.type in _ROW_WISE or (is_arithmetic and self._is_pure(op)):
            return list(op.inputs[:1] if op.type in _FIRST_INPUT_ONLY else op.inputs)
        return []


class _Rebuilt:
    """A loss's arithmetic on all trainers' totals. `leaves` pairs each start with its stand-in."""

    def __init__(self, loss: tf.Tensor, exchanges: Exchanges, fixed_rows: int | None) -> None:
        self._exchanges, self._graph = exchanges, _Graph(loss, exchanges, fixed_rows)
        self._copies: dict[Any, tf.Tensor] = {}
        self.leaves: list[tuple[tf.Tensor, tf.Tensor]] = []
        followed = self._follow(loss)
        # A tensor's depth is the number of exchanges that must come before it, one after another.
        depths: dict[Any, int] = {}
        for tensor in self._graph.order:
            if (ref := tensor.ref()) in followed:
                depth = max((depths.get(x.ref(), 0) for x in followed[ref]), default=0)
                depths[ref] = depth + (ref in self._graph.totals)
        self._followed = followed
        for depth in range(1, depths[loss.ref()] + 1):
            level = [x for x in self._graph.order if depths.get(x.ref()) == depth]
            self._combine([x for x in level if x.ref() in self._graph.totals])
            for tensor in level:
                if tensor.ref() not in self._graph.totals:
                    self._copies[tensor.ref()] = self._copy(tensor)
        self.loss = self._stand_in(loss)

    def _follow(self, loss: tf.Tensor) -> dict[Any, list[tf.Tensor]]:
        """Also notes the tensors that rows are computed from, whose gradients differ by trainer."""
        followed: dict[Any, list[tf.Tensor]] = {}
        wanted, self._behind_rows = {loss.ref()}, set[Any]()
        for tensor in reversed(self._graph.order):
            if (ref := tensor.ref()) in wanted:
                followed[ref] = self._graph.followed(tensor)
                operands = {operand.ref() for operand in followed[ref]}
                wanted |= operands
                if ref in self._graph.of_rows or ref in self._behind_rows:
                    self._behind_rows |= operands
        return followed

    def _stand_in(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.ref() not in self._copies:
            if not (tensor.dtype.is_floating and tensor.ref() in self._graph.trained):
                return tensor
            self._copies[tensor.ref()] = tf.identity(tensor)
            self.leaves.append((tensor, self._copies[tensor.ref()]))
        return self._copies[tensor.ref()]

    def _copy(self, tensor: tf.Tensor) -> tf.Tensor:
        op, count = tensor.op, len(self._followed[tensor.ref()]) or len(tensor.op.inputs)
        inputs = [*map(self._stand_in, op.inputs[:count]), *op.inputs[count:]]
        if self._graph.divides_by_fixed_rows(op) and inputs[1] is op.inputs[1]:
            inputs[1] *= tf.cast(self._trainers, inputs[1].dtype)
        attributes = {key: value for key, value in op.node_def.attr.items() if key != "_class"}
        graph = tf.compat.v1.get_default_graph()
        copied = graph.create_op(op.type, inputs, [x.dtype for x in op.outputs], attrs=attributes)
        return copied.outputs[tensor.value_index]

    def _own_parts(self, total: tf.Tensor) -> list[tf.Tensor]:
        """A mean is a sum and a count."""
        op = total.op
        if op.type != "Mean":
            return [self._copy(total)]
        rows = self._stand_in(op.inputs[0])
        rows = tf.cast(rows, tf.float32) if rows.dtype.size < 4 else rows
        summed = tf.reduce_sum(rows, op.inputs[1], op.get_attr("keep_dims"))
        summed.set_shape(total.shape)
        return [summed, tf.size(rows, tf.int64) // total.shape.num_elements()]

    def _combine(self, totals: Sequence[tf.Tensor]) -> None:
        parts = [self._own_parts(total) for total in totals]
        sent = [tf.stop_gradient(part) for part in tf.nest.flatten(parts)]
        stacks, factor = self._exchanges.stack(sent)
        self._trainers, stacked = tf.shape(stacks[0])[0], iter(stacks)
        for total, (own, *count) in zip(totals, parts, strict=True):
            reduce = {"Max": tf.reduce_max, "Min": tf.reduce_min}.get(total.op.type, tf.reduce_sum)
            value = reduce(of_trainers := next(stacked), 0)
            if own.dtype.is_floating:
                weight = tf.cast(factor, own.dtype)
                if reduce is not tf.reduce_sum:  # The trainers that hold the extreme share it.
                    holders = tf.reduce_sum(tf.cast(tf.equal(of_trainers, value), own.dtype), 0)
                    weight *= tf.cast(tf.equal(own, value), own.dtype) / holders
                backward = functools.partial(self._backward, total, tf.stop_gradient(weight))
                (value,) = with_gradient([tf.stop_gradient(value)], [own], backward)
            if count:
                value = tf.cast(
                    value / tf.cast(tf.reduce_sum(next(stacked)), own.dtype), total.dtype
                )
            self._copies[total.ref()] = value

    def _backward(self, total: tf.Tensor, weight: tf.Tensor, gradients: Any) -> list[tf.Tensor]:
        if total.ref() in self._behind_rows:
            gradients = self._exchanges.average(gradients)
        return [gradients[0] * weight]


def starts_of_gradient(
    loss: tf.Tensor, exchanges: Exchanges, fixed_rows: int | None
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Tensors of this trainer's graph, and the combined loss's gradient with respect to each."""
    rebuilt = _Rebuilt(loss, exchanges, fixed_rows)
    gradients = tf.gradients(rebuilt.loss, [stand_in for _, stand_in in rebuilt.leaves])
    pairs = zip(rebuilt.leaves, gradients, strict=True)
    return [(leaf, tf.convert_to_tensor(x)) for (leaf, _), x in pairs if x is not None]
