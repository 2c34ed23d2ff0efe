"""A cell that attends to a memory at each step."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.python.ops.rnn_cell_impl import assert_like_rnncell

from estrata.compat.contrib.rnn.base import RNNCell, depth, no_autograph, size_of
from estrata.compat.contrib.seq2seq.attention import AttentionMechanism, dense


class AttentionWrapperState(NamedTuple):
    """With a list of mechanisms, each of the last three fields is a tuple."""

    cell_state: Any
    attention: Any
    time: Any
    alignments: Any
    alignment_history: Any
    attention_state: Any

    def clone(self, **kwargs: Any) -> "AttentionWrapperState":
        """A copy with some fields replaced. A new tensor must have the old one's shape."""

        def checked(old: Any, new: Any) -> Any:
            are_tensors = isinstance(old, tf.Tensor) and isinstance(new, tf.Tensor)
            return tf.ensure_shape(new, old.shape) if are_tensors and new is not old else new

        return tf.nest.map_structure(checked, self, self._replace(**kwargs))


def compute_attention(
    attention_mechanism: Any, cell_output: tf.Tensor, attention_state: Any, attention_layer: Any
) -> tuple[tf.Tensor, tf.Tensor, Any]:
    """Returns the attention, the alignments and the mechanism's next state."""
    alignments, state = attention_mechanism(cell_output, state=attention_state)
    attention = tf.squeeze(alignments[:, None] @ attention_mechanism.values, 1)
    if attention_layer is not None:
        attention = attention_layer(tf.concat([cell_output, attention], 1))
    return attention, alignments, state


def _as_tuple(items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, list | tuple) else (items,)


def _attention_layers(mechanisms: tuple[Any, ...], sizes: Any, layers: Any) -> Any:
    if sizes is None and layers is None:
        return None
    if sizes is not None and layers is not None:
        raise ValueError("Give attention_layer_size or attention_layer, but not both.")
    given = _as_tuple(layers if sizes is None else sizes)
    if len(given) != len(mechanisms):
        raise ValueError(f"Got {len(given)} attention layers for {len(mechanisms)} mechanisms.")
    if sizes is None:
        return given
    return tuple(
        dense(n, "attention_layer", m.dtype) for n, m in zip(given, mechanisms, strict=True)
    )


class AttentionWrapper(RNNCell):
    """Feeds the cell its input and the last attention, then attends with the cell's output."""

    def __init__(
        self,
        cell: Any,
        attention_mechanism: Any,
        attention_layer_size: Any = None,
        alignment_history: bool = False,
        cell_input_fn: Callable[[Any, Any], Any] | None = None,
        output_attention: bool = True,
        initial_cell_state: Any = None,
        name: str | None = None,
        attention_layer: Any = None,
        attention_fn: Callable[..., Any] | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        assert_like_rnncell("cell", cell)
        mechanisms = _as_tuple(attention_mechanism)
        if not all(isinstance(each, AttentionMechanism) for each in mechanisms):
            raise TypeError(f"Expected AttentionMechanisms, not {attention_mechanism!r}.")
        if cell_input_fn is not None and not callable(cell_input_fn):
            raise TypeError(f"cell_input_fn must be a function, not {cell_input_fn!r}.")
        self._cell, self._attention_mechanisms = cell, mechanisms
        self._is_multi = isinstance(attention_mechanism, list | tuple)
        self._cell_input_fn = cell_input_fn or (lambda *both: tf.concat(both, -1))
        self._attention_fn = attention_fn or compute_attention
        self._output_attention, self._alignment_history = output_attention, alignment_history
        self._initial_cell_state = initial_cell_state
        self._attention_layers = _attention_layers(
            mechanisms, attention_layer_size, attention_layer
        )
        if attention_layer_size is not None:
            sizes = _as_tuple(attention_layer_size)
        else:
            sizes = tuple(map(self._attention_size, mechanisms, self._layers()))
        self._attention_layer_size = sum(sizes)

    def _layers(self) -> Any:
        return self._attention_layers or [None] * len(self._attention_mechanisms)

    def _attention_size(self, mechanism: Any, layer: Any) -> int:
        size = depth(mechanism.values.shape)
        if layer is None:
            return size
        return depth(layer.compute_output_shape([None, self._cell.output_size + size]))

    def _item_or_tuple(self, items: Iterable[Any]) -> Any:
        return tuple(items) if self._is_multi else next(iter(items))

    def _batch_size_checks(self, batch_size: Any, error_message: str) -> list[Any]:
        sizes = [each.batch_size for each in self._attention_mechanisms]
        return [tf.assert_equal(batch_size, size, message=error_message) for size in sizes]

    def _check_batch_size(self, what: str, batch_size: Any, tensors: Any) -> Any:
        message = (
            f"The memory of {self.name} and {what} differ in batch size. For a beam search, "
            "repeat the memory, its lengths and the state with tf.contrib.seq2seq.tile_batch."
        )
        with tf.control_dependencies(self._batch_size_checks(batch_size, message)):
            return tf.nest.map_structure(tf.identity, tensors)

    @property
    def output_size(self) -> Any:
        return self._attention_layer_size if self._output_attention else self._cell.output_size

    @property
    def state_size(self) -> AttentionWrapperState:
        sizes = [each.alignments_size for each in self._attention_mechanisms]
        return AttentionWrapperState(
            self._cell.state_size,
            self._attention_layer_size,
            tf.TensorShape([]),
            self._item_or_tuple(sizes),
            self._item_or_tuple(size if self._alignment_history else () for size in sizes),
            self._item_or_tuple(each.state_size for each in self._attention_mechanisms),
        )

    def zero_state(self, batch_size: Any, dtype: Any) -> AttentionWrapperState:
        def history(first: tf.Tensor) -> Any:
            if not self._alignment_history:
                return ()
            return tf.TensorArray(dtype, 0, dynamic_size=True, element_shape=first.shape)

        state, mechanisms = self._initial_cell_state, self._attention_mechanisms
        if state is not None:
            rows = size_of(tf.nest.flatten(state)[-1], 0)
            state = self._check_batch_size("initial_cell_state", rows, state)
        elif hasattr(self._cell, "zero_state"):
            state = self._cell.zero_state(batch_size, dtype)
        else:
            state = self._cell.get_initial_state(batch_size=batch_size, dtype=dtype)
        alignments = [each.initial_alignments(batch_size, dtype) for each in mechanisms]
        return AttentionWrapperState(
            self._check_batch_size("its zero_state", batch_size, state),
            tf.zeros([batch_size, self._attention_layer_size], dtype),
            tf.constant(0),
            self._item_or_tuple(alignments),
            self._item_or_tuple(map(history, alignments)),
            self._item_or_tuple(each.initial_state(batch_size, dtype) for each in mechanisms),
        )

    @no_autograph
    def call(self, inputs: Any, state: AttentionWrapperState) -> tuple[Any, AttentionWrapperState]:
        if not isinstance(state, AttentionWrapperState):
            raise TypeError(
                f"The state must be an AttentionWrapperState, not a {type(state).__name__}. "
                "Use zero_state(batch_size, dtype).clone(cell_state=state)."
            )
        output, inner = self._cell(self._cell_input_fn(inputs, state.attention), state.cell_state)
        output = self._check_batch_size("its input", size_of(output, 0), output)
        states, histories = state.attention_state, state.alignment_history
        if not self._is_multi:
            states, histories = [states], [histories]
        results = [
            self._attention_fn(mechanism, output, last, layer)
            for mechanism, last, layer in zip(
                self._attention_mechanisms, states, self._layers(), strict=True
            )
        ]
        attentions, alignments, states = zip(*results, strict=True)
        if self._alignment_history:
            histories = [h.write(state.time, a) for h, a in zip(histories, alignments, strict=True)]
        attention = tf.concat(attentions, 1)
        fields = map(self._item_or_tuple, (alignments, histories, states))
        state = AttentionWrapperState(inner, attention, state.time + 1, *fields)
        return attention if self._output_attention else output, state
