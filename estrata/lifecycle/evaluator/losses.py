"""Takes a batch's loss apart, into terms that mean the same however the rows are batched."""

from typing import Any

import tensorflow as tf

from estrata.lifecycle.training import graphs

_UNCHANGING = ("Identity", "Cast", "Reshape", "Squeeze")
_ADDING = ("Add", "AddV2", "AddN")
_DIVIDING = ("RealDiv", "Div", "DivNoNan")


def _number(tensor: Any) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(tensor, tf.float64))


class Terms:
    def __init__(self, batch: Any) -> None:
        self._of_rows = {tensor.op for tensor in graphs.tensors_in(batch)}

    def _needs_rows(self, tensor: tf.Tensor) -> bool:
        return not self._of_rows.isdisjoint(graphs.upstream([tensor.op], through_control=False))

    def penalty(self, loss: tf.Tensor) -> tf.Tensor:
        """The part that no row adds to, such as a regulariser."""
        if not self._needs_rows(loss):
            return _number(loss)
        if loss.op.type in _UNCHANGING:
            return self.penalty(loss.op.inputs[0])
        if loss.op.type in (*_ADDING, "Mul"):
            terms = [self.penalty(term) for term in loss.op.inputs]
            return terms[0] * terms[1] if loss.op.type == "Mul" else tf.add_n(terms)
        return _number(0)

    def quotient(self, loss: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor] | None:
        """The top and bottom of what the rows add, if that is a weighted or masked mean."""
        if loss.op.type in _UNCHANGING:
            return self.quotient(loss.op.inputs[0])
        of_rows = [term for term in loss.op.inputs if self._needs_rows(term)]
        if loss.op.type in _ADDING and len(of_rows) == 1:
            return self.quotient(of_rows[0])
        if loss.op.type in _DIVIDING and len(of_rows) == 2:
            return _number(of_rows[0]), _number(of_rows[1])
        return None
