"""Computes the gradient that a loss would have on all trainers' batches joined into one.

A loss is arithmetic on totals over rows: sums, means, extremes and counts. This module rebuilds
that arithmetic on the totals of all trainers, and differentiates it back to this trainer's tensors.

The trainers' gradients are later averaged, weighted by each one's share of the rows. So a trainer's
part of a total is scaled by 1 / share: then each row counts once, and so does each weight penalty.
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
# Only the first input of these is data. The others are axes or shapes, which stay local.
_FIRST_INPUT_ONLY = {*_REDUCTIONS, "Reshape", "ExpandDims", "BroadcastTo", "Tile", "StridedSlice"}
# A total may be used row by row through these, as in `losses * weights / sum(weights)`.
_ROW_WISE = {*_DIVISIONS, *_FIRST_INPUT_ONLY, "Add", "AddV2", "AddN", "Sub", "Neg", "Mul", "Cast"}
_ROW_WISE |= {"MulNoNan", "Identity", "StopGradient", "Squeeze", "Select", "SelectV2", "Maximum"}
_ROW_WISE |= {"Minimum", "Square", "SquaredDifference", "Abs", "Sqrt", "Pow", "Exp", "Log"}
_TAKE_A_SHAPE = {"Fill", "BroadcastTo", "Tile", "Range", "RandomUniform", "RandomStandardNormal"}
_NOT_COPIED = {"Shape", "Switch", "Enter", "NextIteration"}
_OPAQUE = ("PartitionedCall", "If", "Case", "While", "Merge", "Exit", "PyFunc", "IdentityN")


class _LossGraph:
    """Classifies the tensors that a loss is computed from. The sets hold `Tensor.ref()`s."""

    def __init__(self, loss: tf.Tensor, exchanges: Exchanges, fixed_rows: int | None) -> None:
        self._fixed_rows = fixed_rows
        self.per_row: set[Any] = set()  # Differs from trainer to trainer.
        self.trainable: set[Any] = set()  # Depends on a variable.
        self.totals: set[Any] = set()  # A reduction over rows, or a count of them.
        self.order = graphs.feeding([loss], exchanges.links)
        # A second pass is needed if a loop's back edge feeds an earlier tensor.
        has_loop = any(tensor.op.type == "NextIteration" for tensor in self.order)
        for tensor in self.order * (1 + has_loop):
            ref, operands = tensor.ref(), [x.ref() for x in graphs.operands(tensor)]
            is_variable = tensor.dtype == tf.resource or tensor.op.type.startswith("Variable")
            if graphs.is_batch(tensor):
                self.per_row.update([ref] if tensor.shape.rank != 0 else [])
                continue
            if tensor.op in exchanges.links:
                self.trainable.add(ref)
                continue
            if is_variable or not self.trainable.isdisjoint(operands):
                self.trainable.add(ref)
            if self._is_total(tensor):
                self.totals.add(ref)
            elif self._is_per_row(tensor):
                self.per_row.add(ref)

    def _is_per_row(self, tensor: tf.Tensor) -> bool:
        op, shape, operands = tensor.op, tensor.shape, graphs.operands(tensor)
        if op.type in _TAKE_A_SHAPE and graphs.static_shape(tensor)[:1] == [None]:
            return True  # Such as tf.ones([rows]).
        if op.type == "StridedSlice" and shape.rank == 0 and operands[0].op.type == "Shape":
            return False  # A dimension other than the rows.
        data = operands[:1] if op.type in _REDUCTIONS else operands
        return any(operand.ref() in self.per_row for operand in data)

    def _may_be_rows(self, size: int | None) -> bool:
        return size in (None, self._fixed_rows)

    def _counts_rows(self, op: tf.Operation) -> bool:
        if op.type == "Size":
            return op.inputs[0].ref() in self.per_row
        shape = op.inputs[0].op
        if shape.type != "Shape" or shape.inputs[0].ref() not in self.per_row:
            return False
        if op.type == "Prod":
            return True
        sizes = graphs.static_shape(shape.inputs[0])
        axis = next((i for i, n in enumerate(sizes) if self._may_be_rows(n)), 0)
        begin = tf.get_static_value(op.inputs[1])
        return begin is not None and begin[0] in (axis, axis - len(sizes))

    def _is_total(self, tensor: tf.Tensor) -> bool:
        op, shape = tensor.op, tensor.shape
        if op.type in ("Size", "StridedSlice", "Prod"):
            return shape.rank == 0 and self._counts_rows(op)
        if op.type == "Reshape" and shape.rank == 0 and op.inputs[0].op.type == "MatMul":
            return all(x.ref() in self.per_row for x in op.inputs[0].op.inputs)  # A tf.tensordot.
        if op.type in _CONTRACTIONS and shape.num_elements() == 1:  # A dot product over rows.
            has_open_shapes = not any(x.shape.is_fully_defined() for x in op.inputs)
            return has_open_shapes and all(x.ref() in self.per_row for x in op.inputs)
        if op.type not in _REDUCTIONS or op.inputs[0].ref() not in self.per_row:
            return False
        rows = op.inputs[0].shape
        if shape.rank == 0:
            return rows.rank != 0
        keeps_rows = not shape.is_fully_defined() or self._fixed_rows in graphs.static_shape(tensor)
        if keeps_rows or not rows.rank:
            return False
        axes = tf.get_static_value(op.inputs[1])
        is_over_first = axes is not None and 0 in np.ravel(axes) % rows.rank
        return is_over_first and self._may_be_rows(graphs.static_shape(op.inputs[0])[0])

    def divides_by_fixed_rows(self, op: tf.Operation) -> bool:
        """Detects `sum / x.shape[0]`, whose divisor is a constant if batches have a fixed size."""
        if op.type not in _DIVISIONS or not self._fixed_rows or op.inputs[1].shape.rank != 0:
            return False
        is_rows = tf.get_static_value(op.inputs[1]) == self._fixed_rows
        return bool(is_rows) and graphs.is_summed(op.inputs[0])

    def operands_to_search(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """The operands in which to look for totals."""
        op, is_per_row = tensor.op, tensor.ref() in self.per_row
        if op.type.endswith(_OPAQUE):
            if is_per_row and tensor.shape.rank == 0 and tensor.ref() in self.trainable:
                raise ModelError(
                    f"The loss is reduced over its rows inside {op.name} ({op.type}), where "
                    "all-reduce cannot tell a sum from a mean. Have that function or tf.cond "
                    "return a loss for each row, and reduce those outside it."
                )
            return []
        is_arithmetic = not is_per_row and tensor.ref() not in self.totals
        is_pure = not (op.op_def.is_stateful or op.type in _NOT_COPIED)
        if op.type in _ROW_WISE or (is_arithmetic and is_pure):
            return list(op.inputs[:1] if op.type in _FIRST_INPUT_ONLY else op.inputs)
        return []


class _CombinedLoss:
    """A copy of a loss's arithmetic that uses all trainers' totals.

    `leaves` pairs each original tensor that the copy starts from with its replacement in the copy.
    """

    def __init__(self, loss: tf.Tensor, exchanges: Exchanges, fixed_rows: int | None) -> None:
        self._exchanges, self._graph = exchanges, _LossGraph(loss, exchanges, fixed_rows)
        self._copies: dict[Any, tf.Tensor] = {}
        self.leaves: list[tuple[tf.Tensor, tf.Tensor]] = []
        self._searched: dict[Any, list[tf.Tensor]] = {}  # The operands that may hold totals.
        self._feeds_rows: set[Any] = set()
        self._search(loss)
        # A tensor's depth is the number of exchanges that must come before it, one after another.
        depths: dict[Any, int] = {}
        for tensor in self._graph.order:
            if (ref := tensor.ref()) in self._searched:
                depth = max((depths.get(x.ref(), 0) for x in self._searched[ref]), default=0)
                depths[ref] = depth + (ref in self._graph.totals)
        for depth in range(1, depths[loss.ref()] + 1):
            level = [x for x in self._graph.order if depths.get(x.ref()) == depth]
            self._combine([x for x in level if x.ref() in self._graph.totals])
            for tensor in level:
                if tensor.ref() not in self._graph.totals:
                    self._copies[tensor.ref()] = self._copy(tensor)
        self.loss = self._replacement(loss)

    def _search(self, loss: tf.Tensor) -> None:
        wanted = {loss.ref()}
        for tensor in reversed(self._graph.order):
            if (ref := tensor.ref()) in wanted:
                self._searched[ref] = self._graph.operands_to_search(tensor)
                operands = {operand.ref() for operand in self._searched[ref]}
                wanted |= operands
                if ref in self._graph.per_row or ref in self._feeds_rows:
                    self._feeds_rows |= operands

    def _replacement(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.ref() not in self._copies:
            if not (tensor.dtype.is_floating and tensor.ref() in self._graph.trainable):
                return tensor
            self._copies[tensor.ref()] = tf.identity(tensor)
            self.leaves.append((tensor, self._copies[tensor.ref()]))
        return self._copies[tensor.ref()]

    def _copy(self, tensor: tf.Tensor) -> tf.Tensor:
        op, count = tensor.op, len(self._searched[tensor.ref()]) or len(tensor.op.inputs)
        inputs = [*map(self._replacement, op.inputs[:count]), *op.inputs[count:]]
        if self._graph.divides_by_fixed_rows(op) and inputs[1] is op.inputs[1]:
            inputs[1] *= tf.cast(self._trainers, inputs[1].dtype)
        attributes = {key: value for key, value in op.node_def.attr.items() if key != "_class"}
        graph = tf.compat.v1.get_default_graph()
        copied = graph.create_op(op.type, inputs, [x.dtype for x in op.outputs], attrs=attributes)
        return copied.outputs[tensor.value_index]

    def _local_parts(self, total: tf.Tensor) -> list[tf.Tensor]:
        """What this trainer contributes to a total: for a mean, a sum and a count."""
        op = total.op
        if op.type != "Mean":
            return [self._copy(total)]
        rows = self._replacement(op.inputs[0])
        rows = tf.cast(rows, tf.float32) if rows.dtype.size < 4 else rows
        summed = tf.reduce_sum(rows, op.inputs[1], op.get_attr("keep_dims"))
        summed.set_shape(total.shape)
        return [summed, tf.size(rows, tf.int64) // total.shape.num_elements()]

    def _combine(self, totals: Sequence[tf.Tensor]) -> None:
        parts = [self._local_parts(total) for total in totals]
        sent = [tf.stop_gradient(part) for part in tf.nest.flatten(parts)]
        stacks, factor = self._exchanges.stack(sent)
        self._trainers, stacked = tf.shape(stacks[0])[0], iter(stacks)
        for total, (local, *count) in zip(totals, parts, strict=True):
            reduce = {"Max": tf.reduce_max, "Min": tf.reduce_min}.get(total.op.type, tf.reduce_sum)
            value = reduce(per_trainer := next(stacked), 0)
            if local.dtype.is_floating:
                weight = tf.cast(factor, local.dtype)
                # Trainers that tie for the extreme share its gradient.
                if reduce is not tf.reduce_sum:
                    holders = tf.reduce_sum(tf.cast(tf.equal(per_trainer, value), local.dtype), 0)
                    weight *= tf.cast(tf.equal(local, value), local.dtype) / holders
                backward = functools.partial(self._backward, total, tf.stop_gradient(weight))
                (value,) = with_gradient([tf.stop_gradient(value)], [local], backward)
            if count:
                all_rows = tf.cast(tf.reduce_sum(next(stacked)), local.dtype)
                value = tf.cast(value / all_rows, total.dtype)
            self._copies[total.ref()] = value

    def _backward(self, total: tf.Tensor, weight: tf.Tensor, gradients: Any) -> list[tf.Tensor]:
        if total.ref() in self._feeds_rows:
            gradients = self._exchanges.average(gradients)
        return [gradients[0] * weight]


def gradient_seeds(
    loss: tf.Tensor, exchanges: Exchanges, fixed_rows: int | None
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Pairs tensors of this trainer's graph with the combined loss's gradient for each."""
    combined = _CombinedLoss(loss, exchanges, fixed_rows)
    gradients = tf.gradients(combined.loss, [replacement for _, replacement in combined.leaves])
    pairs = zip(combined.leaves, gradients, strict=True)
    return [(leaf, tf.convert_to_tensor(x)) for (leaf, _), x in pairs if x is not None]
