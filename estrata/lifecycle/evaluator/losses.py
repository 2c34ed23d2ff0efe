"""Takes a batch's loss apart, into terms that mean the same however the rows are batched."""

from typing import Any

import tensorflow as tf

from estrata.lifecycle.training import graphs

_PASS_THROUGH = ("Identity", "Cast", "Reshape", "Squeeze")
_ADDING = ("Add", "AddV2", "AddN")
_DIVIDING = ("RealDiv", "Div", "DivNoNan")


def _scalar(tensor: Any) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(tensor, tf.float64))


class LossTerms:
    """Analyses the graph of a loss that is computed from `batch`."""

    def __init__(self, batch: Any) -> None:
        self._batch_ops = {tensor.op for tensor in graphs.tensors_in(batch)}

    def _depends_on_rows(self, tensor: tf.Tensor) -> bool:
        return not self._batch_ops.isdisjoint(graphs.upstream([tensor.op], through_control=False))

    def penalty(self, loss: tf.Tensor) -> tf.Tensor:
        """The part of the loss that depends on no row, such as a regulariser."""
        if not self._depends_on_rows(loss):
            return _scalar(loss)
        if loss.op.type in _PASS_THROUGH:
            return self.penalty(loss.op.inputs[0])
        if loss.op.type in (*_ADDING, "Mul"):
            terms = [self.penalty(term) for term in loss.op.inputs]
            return terms[0] * terms[1] if loss.op.type == "Mul" else tf.add_n(terms)
        return _scalar(0)

    def quotient(self, loss: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor] | None:
        """The numerator and denominator of the rest, if that is a weighted or masked mean."""
        if loss.op.type in _PASS_THROUGH:
            return self.quotient(loss.op.inputs[0])
        row_terms = [term for term in loss.op.inputs if self._depends_on_rows(term)]
        if loss.op.type in _ADDING and len(row_terms) == 1:
            return self.quotient(row_terms[0])
        if loss.op.type in _DIVIDING and len(row_terms) == 2:
            return _scalar(row_terms[0]), _scalar(row_terms[1])
        return None
