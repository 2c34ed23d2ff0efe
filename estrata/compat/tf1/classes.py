"""Classes that were one in 1.15, and are now two. `isinstance` would tell them apart."""

from types import ModuleType

import wrapt


def install() -> None:
    wrapt.register_post_import_hook(_unite, "tensorflow")


def _unite(tf: ModuleType) -> None:
    from tensorflow.python.ops import resource_variable_ops, rnn_cell, rnn_cell_impl

    tf.compat.v1.Variable.register(resource_variable_ops.BaseResourceVariable)
    # A DropoutWrapper that does not recognise an LSTM's state drops out its memory too.
    public = tf.compat.v1.nn.rnn_cell
    cells = {
        name: getattr(public, name)
        for name in dir(public)
        if isinstance(vars(rnn_cell_impl).get(name), type)
    }
    cells["LayerRNNCell"] = public.BasicRNNCell.__base__
    vars(rnn_cell).update(cells)
    vars(rnn_cell_impl).update(cells)
