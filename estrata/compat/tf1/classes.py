"""Merges classes that were one in 1.15 and are now two, so that `isinstance` works as it did."""

from types import ModuleType

import wrapt


def install() -> None:
    wrapt.register_post_import_hook(_merge_classes, "tensorflow")


def _merge_classes(tf: ModuleType) -> None:
    from tensorflow.python.ops import resource_variable_ops, rnn_cell, rnn_cell_impl

    tf.compat.v1.Variable.register(resource_variable_ops.BaseResourceVariable)
    # Otherwise DropoutWrapper does not recognise an LSTMStateTuple, and drops out the cell state.
    public = tf.compat.v1.nn.rnn_cell
    cells = {
        name: getattr(public, name)
        for name in dir(public)
        if isinstance(vars(rnn_cell_impl).get(name), type)
    }
    cells["LayerRNNCell"] = public.BasicRNNCell.__base__
    vars(rnn_cell).update(cells)
    vars(rnn_cell_impl).update(cells)
