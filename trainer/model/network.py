"""An MLP over one embedding table, with every weight of every member in a single flat vector.

One vector means one optimizer op, one all-reduce and one parameter-server transfer per step.
Numbers use the piecewise-linear embeddings of Gorishniy et al., "On Embeddings for Numerical
Features in Tabular Deep Learning" (2022): the table is a running sum of learnt increments.

Embeddings from the sparse tables join the others. They also pass through a cross layer (Wang et
al., "DCN V2", 2021), which starts out as the sum of the wide weights and a factorisation machine.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from estrata.types import Floats, Tensor
from trainer.model.encoding import Encoder
from trainer.model.network_inputs import Inputs, TransposedInputs
from trainer.model.plan import TrainingPlan
from trainer.model.tables import wide_outputs

# Adam moves every weight at about the same rate, so these set how fast each kind of input learns.
_INCREMENT_GAIN = 6.0
_ID_GAIN = 0.5
_CROSS_GAIN = 0.1
_ACTIVATIONS = {
    "relu": tf.nn.relu,
    "tanh": tf.tanh,
    "elu": tf.nn.elu,
    "swish": lambda x: x * tf.sigmoid(x),
}

Shape = tuple[int, ...]


def _parameter_shapes(encoder: Encoder, plan: TrainingPlan, outputs: int) -> dict[str, Shape]:
    """Lists a member's parameters in the order of the flat vector, which checkpoints store."""
    width = plan.embedding_size
    pooled = len(encoder.sparse_vocab_sizes) * (width + wide_outputs(outputs))
    inputs = encoder.input_count * width + pooled
    for shape in encoder.dense_shapes:  # A vector goes straight to the MLP.
        inputs += math.prod(shape[1:]) + plan.lstm_units if len(shape) > 1 else shape[0]
    shapes: dict[str, Shape] = {
        "increments": (encoder.padded_knots, encoder.numeric_count * width),
        "ids": (encoder.non_knot_rows, width),
    }
    widths = [inputs, *plan.hidden_units, outputs]
    for layer, (fan_in, fan_out) in enumerate(itertools.pairwise(widths)):
        shapes[f"kernel_{layer}"] = (fan_in, fan_out)
        shapes[f"bias_{layer}"] = (fan_out,)
    for index, shape in enumerate(encoder.dense_shapes):
        if len(shape) > 1:  # It is a sequence along its first axis.
            fan_in, gates = math.prod(shape[1:]) + plan.lstm_units, 4 * plan.lstm_units
            shapes[f"lstm_kernel_{index}"] = (fan_in, gates)
            shapes[f"lstm_bias_{index}"] = (gates,)
    if plan.shortcut:
        shapes["shortcut"] = (inputs, outputs)
    shapes["cross"] = (pooled, pooled)
    shapes["crossed"] = (pooled, outputs)
    return {name: shape for name, shape in shapes.items() if math.prod(shape)}


def _first_cross(columns: int, size: int, outputs: int) -> tuple[np.ndarray, ...]:
    """Returns the cross layer's initial kernel, bias and output weights. Training adds to them."""
    if not columns:
        return ()
    wide = wide_outputs(outputs)
    is_embedding = np.arange(size + wide) < size
    kernel = np.kron(np.triu(np.ones((columns, columns)), 1), np.diag(is_embedding))
    to_outputs = np.vstack([np.eye(outputs)[np.arange(size) % outputs], np.eye(outputs)[:wide]])
    parts = kernel, np.tile(~is_embedding, columns), np.tile(to_outputs, (columns, 1))
    return tuple(part.astype(np.float32) for part in parts)


def initial_weights(encoder: Encoder, plan: TrainingPlan, outputs: int) -> np.ndarray:
    """Initialises the members in turn, so that the first equals a single network."""
    random, shapes = np.random.default_rng(plan.seed), _parameter_shapes(encoder, plan, outputs)

    def initial_value(name: str, shape: Shape) -> Floats:
        if name == "increments":
            return random.normal(0, 0.1, shape)
        if name == "ids":  # Ids start at zero, so one that training never sees has no effect.
            values = random.normal(0, 0.7, (encoder.numeric_count, shape[1]))
            return np.vstack([np.zeros((shape[0] - len(values), shape[1])), values])
        # Biases are random too: with only ids as input, every unit would start out dead.
        if name.startswith(("kernel", "bias", "lstm_kernel")):
            fan_in, _ = shapes[name.replace("bias", "kernel")]
            return random.uniform(-1, 1, shape) / np.sqrt(fan_in)
        return np.zeros(shape)

    pieces = []
    for _ in range(plan.members):
        pieces += [initial_value(name, shape).ravel() for name, shape in shapes.items()]
    return np.concatenate(pieces).astype(np.float32)


class Network(NamedTuple):
    """The network's architecture. Calling it with a flat vector of weights gives its outputs.

    Any number here may be a tensor instead, so that one graph can serve networks of any size.
    `members` is the shape of the leading axis: (count,), or () for a single network.
    """

    members: Shape
    names: tuple[str, ...]
    shapes: tuple[Shape, ...]
    sizes: tuple[int, ...]
    activation: str
    input_count: int
    inputs_of_terms: Tensor  # The input whose embedding each term adds to.
    triangle: Tensor  # A lower triangle of ones, for running sums over knots.
    gains: Tensor  # The scale of each knot's increment.
    averaging: Tensor  # Weights that average over each numeric feature's knots.
    first_cross: tuple[Tensor, ...]

    @classmethod
    def create(cls, encoder: Encoder, plan: TrainingPlan, outputs: int) -> "Network":
        shapes = _parameter_shapes(encoder, plan, outputs)
        counts = np.repeat(np.array(encoder.knot_counts, np.float32), plan.embedding_size)
        in_use = (np.arange(encoder.padded_knots)[:, None] < counts).astype(np.float32)
        gains = in_use * _INCREMENT_GAIN / np.sqrt(counts)
        gains[:1] = 0  # Centring cancels the first increment; Adam would only amplify its noise.
        numerics = np.arange(encoder.numeric_count)
        return cls(
            members=(plan.members,) if plan.members > 1 else (),
            names=tuple(shapes),
            shapes=tuple(shapes.values()),
            sizes=tuple(map(math.prod, shapes.values())),
            activation=plan.activation,
            input_count=encoder.input_count,
            # A number has three terms, for two knots and its value. A category has one.
            inputs_of_terms=np.hstack([numerics, numerics, np.arange(encoder.input_count)]),
            triangle=np.tri(encoder.padded_knots, dtype=np.float32),
            gains=gains,
            averaging=in_use / counts,
            first_cross=_first_cross(len(encoder.sparse_vocab_sizes), plan.embedding_size, outputs),
        )

    def __call__(self, weights: Tensor, inputs: Inputs, pooled: Tensor = None) -> Tensor:
        """Returns [*members, rows, outputs]. Every member is given the same rows.

        `pooled` holds the sparse tables' embeddings of `inputs.bags`.
        """
        return self.outputs(self.unpacked(weights), inputs, pooled)

    def unpacked(self, weights: Tensor) -> dict[str, Tensor]:
        """Splits the flat vector into named parameters, and builds the embedding table."""
        pieces = tf.split(tf.reshape(weights, [*self.members, -1]), tf.stack(self.sizes), -1)
        params = {
            name: tf.reshape(piece, [*self.members, *shape])
            for name, shape, piece in zip(self.names, self.shapes, pieces, strict=True)
        }
        return params | {"table": self._table(params)} if "ids" in params else params

    def outputs(self, params: dict[str, Tensor], inputs: Inputs, pooled: Tensor) -> Tensor:
        hidden = joined = self._joined(params, inputs, pooled)
        for layer in range(sum(name.startswith("kernel") for name in params)):
            if layer:
                hidden = _ACTIVATIONS[self.activation](hidden)
            hidden, bias = hidden @ params[f"kernel_{layer}"], params[f"bias_{layer}"]
            hidden = (
                hidden + tf.expand_dims(bias, 1) if self.members else tf.nn.bias_add(hidden, bias)
            )
        if pooled is not None:
            kernel, bias, to_outputs = self.first_cross
            crossed = pooled * (pooled @ (params["cross"] * _CROSS_GAIN + kernel) + bias)
            hidden += crossed @ (params["crossed"] + to_outputs)
        return hidden + joined @ params["shortcut"] if "shortcut" in params else hidden

    def mean(self, member_values: Tensor) -> Tensor:
        return tf.reduce_mean(member_values, 0) if self.members else member_values

    def for_each_member(self, values: Tensor) -> Tensor:
        """Tiles [rows, columns] to [*members, rows, columns], unless it has that axis already."""
        if not self.members or values.shape.rank == 3:
            return values
        return tf.tile(values[None], [*self.members, 1, 1])

    def _joined(self, params: dict[str, Tensor], inputs: Inputs, pooled: Tensor) -> Tensor:
        parts = [self._embed(params["table"], inputs)] if "table" in params else []
        for index, values in enumerate(inputs.dense):
            if (kernel := params.get(f"lstm_kernel_{index}")) is None:
                parts.append(values)
            else:
                parts.append(encode_sequence(values, kernel, params[f"lstm_bias_{index}"]))
        if pooled is not None:
            parts.append(pooled)
        return tf.concat(list(map(self.for_each_member, parts)), -1) if parts[1:] else parts[0]

    @property
    def _width(self) -> int:
        return self.shapes[self.names.index("ids")][1]

    def _table(self, params: dict[str, Tensor]) -> Tensor:
        table, width = params["ids"] * _ID_GAIN, self._width
        if "increments" in params:
            # A product with a triangle of ones is a running sum, in a third of tf.cumsum's time.
            knots = tf.matmul(self.triangle, params["increments"] * self.gains)
            knots -= tf.reduce_sum(knots * self.averaging, -2, keepdims=True)
            table = tf.concat([tf.reshape(knots, [*self.members, -1, width]), table], -2)
        if self.members:  # Side by side, so that one look-up serves them all.
            table = tf.reshape(tf.transpose(table, [1, 0, 2]), [-1, self.members[0] * width])
        return table

    def _embed(self, table: Tensor, inputs: Inputs) -> Tensor:
        width = self._width
        axis = 0 if isinstance(inputs, TransposedInputs) else 1  # The examples' axis.
        rows = inputs.rows.shape[axis] or tf.shape(inputs.rows, tf.int64)[axis]
        count = tf.cast(self.input_count, tf.int64)
        slots = tf.expand_dims(tf.range(rows, dtype=tf.int64) * count, 1 - axis)
        slots += tf.expand_dims(self.inputs_of_terms, axis)
        # Packing the index pairs into 64 bits interleaves them far faster than tf.stack does.
        pairs = tf.bitcast(slots + tf.cast(inputs.rows, tf.int64) * 2**32, tf.int32)
        # One op gathers, scales and adds up every embedding of the batch.
        embedded = tf.raw_ops.SparseTensorDenseMatMul(
            a_indices=tf.reshape(pairs, [-1, 2]),
            a_values=tf.reshape(inputs.coefficients, [-1]),
            a_shape=[rows * count, tf.shape(table, tf.int64)[0]],
            b=table,
        )
        if self.members:
            embedded = tf.transpose(tf.reshape(embedded, [-1, *self.members, width]), [1, 0, 2])
        return tf.reshape(embedded, [*self.members, -1, self.input_count * width])


def encode_sequence(values: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Returns an LSTM's last output, joined with the mean of the time steps.

    The mean carries what does not depend on order, which an LSTM would need many rows to learn.
    """
    if kernel.shape.rank == 3:
        members = zip(tf.unstack(kernel), tf.unstack(bias), strict=True)
        return tf.stack([encode_sequence(values, *weights) for weights in members])
    length, channels, units = values.shape[1], math.prod(values.shape[2:]), bias.shape[0] // 4
    steps = tf.transpose(tf.reshape(values, [-1, length, channels]), [1, 0, 2])
    state = tf.zeros([tf.shape(steps)[1], units])
    no_peephole = tf.zeros([units])
    # Not BlockLSTMV2, whose gradient in TensorFlow 2.15 takes the gates in the wrong order.
    outputs = tf.raw_ops.BlockLSTM(
        seq_len_max=tf.constant(length, tf.int64),
        # Adam moves all weights at one rate, so many unscaled channels would saturate the gates.
        x=steps / math.sqrt(channels),
        cs_prev=state,
        h_prev=state,
        w=kernel,
        wci=no_peephole,
        wcf=no_peephole,
        wco=no_peephole,
        b=bias,
        forget_bias=1.0,
        cell_clip=-1.0,
    )
    return tf.concat([outputs.h[-1], tf.reduce_mean(steps, 0)], 1)
