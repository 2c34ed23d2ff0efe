import numpy as np
import tensorflow as tf
from tensorflow.contrib import cudnn_rnn, rnn
from tensorflow.contrib.rnn.python.ops import core_rnn_cell

from ._inputs import error_of, unsized, variable

LENGTHS = [3, 1, 0, 2]


def _loop(cell, name="loop", depth=5):
    inputs = unsized(variable(name + "_inputs", 4, 3, depth), axes=2)
    return tf.nn.dynamic_rnn(cell, inputs, LENGTHS, dtype=tf.float32, scope=name)


def _steps(*cells, shape=(2, 3)):
    """Two steps of each cell: less to build than a loop, and the second reuses the variables."""
    inputs, results = variable("inputs", 2, *shape), []
    for i, cell in enumerate(cells):
        with tf.variable_scope(f"cell{i}"):
            results.append(tf.nn.static_rnn(cell, tf.unstack(inputs), dtype=tf.float32))
        results.append(repr(tf.nest.map_structure(_size, [cell.state_size, cell.output_size])))
    return results


def _size(size):
    return tf.TensorShape(size).as_list()


def cells_that_tensorflow_still_has():
    return _steps(
        rnn.BasicRNNCell(2),
        rnn.BasicLSTMCell(2),
        rnn.LSTMCell(4, use_peepholes=True, num_proj=2, cell_clip=0.3),
        rnn.GRUCell(2),
        rnn.MultiRNNCell(
            [
                rnn.ResidualWrapper(rnn.GRUCell(3)),
                rnn.DropoutWrapper(rnn.LSTMCell(2)),
                rnn.DeviceWrapper(rnn.GRUCell(2, name="named"), "/cpu:0"),
            ]
        ),
    )


def cells_that_tensorflow_still_has_in_loops():
    class OwnCell(rnn.RNNCell):
        state_size = output_size = 2

        def call(self, inputs, state):
            state = tf.layers.dense(tf.concat([inputs, state], 1), 2)
            return state, state

    class OwnLayerCell(rnn.LayerRNNCell):
        state_size = output_size = 2

        def build(self, shape):
            self.kernel = self.add_variable("kernel", [shape[1].value, 2])

        def call(self, inputs, state):
            return (tf.matmul(inputs, self.kernel) + state,) * 2

    forward = rnn.MultiRNNCell([rnn.DropoutWrapper(rnn.LSTMCell(2)), OwnCell(), OwnLayerCell()])
    inputs = variable("inputs", 4, 3, 2)
    with tf.variable_scope("encoder", initializer=tf.truncated_normal_initializer(stddev=0.3)):
        return tf.nn.bidirectional_dynamic_rnn(
            forward, rnn.GRUCell(2), inputs, LENGTHS, dtype=tf.float32
        )


def block_cells():
    return _steps(
        rnn.LSTMBlockCell(2),
        rnn.LSTMBlockCell(2, forget_bias=0.5, cell_clip=0.2, use_peephole=True, name="named"),
        rnn.GRUBlockCell(2),
        rnn.GRUBlockCell(cell_size=2),
        rnn.GRUBlockCellV2(2),
        cudnn_rnn.CudnnCompatibleLSTMCell(2),
        cudnn_rnn.CudnnCompatibleGRUCell(2),
        cudnn_rnn.CudnnCompatibleGRUCell(2, kernel_initializer=tf.random_normal_initializer()),
    )


def block_cells_in_a_loop():
    with tf.variable_scope("resources", use_resource=True):
        return _loop(rnn.MultiRNNCell([rnn.LSTMBlockCell(3), rnn.GRUBlockCell(2)]))


def fused_lstm_both_ways():
    inputs, lengths = (
        unsized(variable("inputs", 5, 4, 2), axes=2),
        tf.placeholder_with_default(LENGTHS, None),
    )
    forward = rnn.LSTMBlockFusedCell(3)
    backward = rnn.TimeReversedFusedRNN(rnn.LSTMBlockFusedCell(3))
    return [
        forward.num_units,
        forward(inputs, dtype=tf.float32, sequence_length=lengths),
        backward(inputs, dtype=tf.float32, sequence_length=lengths),
        backward(inputs, dtype=tf.float32),
    ]


def fused_lstm_options():
    inputs = variable("inputs", 3, 4, 2)
    state = rnn.LSTMStateTuple(variable("c", 4, 3) * 1, variable("h", 4, 3) * 1)
    options = {"forget_bias": 0.0, "cell_clip": 0.4, "use_peephole": True, "name": "named"}
    with tf.variable_scope("outer", use_resource=True):
        cell = rnn.LSTMBlockFusedCell(3, **options)
        first = cell(inputs, state, sequence_length=LENGTHS, scope="given")
        again = rnn.LSTMBlockFusedCell(3, reuse=True, **options)(inputs, state, scope="given")
    return first, again, error_of(cell, inputs)


def fused_adaptors():
    inputs, results = variable("inputs", 3, 4, 2) * 1, []
    for i, steps in enumerate([inputs, tf.unstack(inputs)]):
        for is_dynamic in (False, True):
            cell = rnn.FusedRNNCellAdaptor(rnn.BasicRNNCell(2), use_dynamic_rnn=is_dynamic)
            cell = rnn.TimeReversedFusedRNN(cell) if i else cell
            assert isinstance(cell, rnn.FusedRNNCell)
            results.append(cell(steps, None, tf.float32, LENGTHS, f"run{i}{is_dynamic}"))
    return results


def _layers():
    return [rnn.BasicRNNCell(3), rnn.LSTMBlockCell(2)]


def stacked_static():
    steps = tf.unstack(variable("inputs", 3, 4, 2))
    states = [variable("first", 4, 3) * 1, _layers()[1].zero_state(4, tf.float32)]
    return [
        rnn.stack_bidirectional_rnn(_layers(), _layers(), steps, states, dtype=tf.float32),
        error_of(rnn.stack_bidirectional_rnn, [], [], steps),
        error_of(rnn.stack_bidirectional_rnn, _layers(), _layers()[:1], steps),
        error_of(rnn.stack_bidirectional_rnn, _layers(), _layers(), steps, states[:1]),
    ]


def stacked_dynamic():
    inputs = variable("inputs", 3, 4, 2)
    states = [variable("first", 4, 3) * 1, _layers()[1].zero_state(4, tf.float32)]
    return rnn.stack_bidirectional_dynamic_rnn(
        _layers(), _layers(), inputs, None, states, tf.float32, LENGTHS, time_major=True
    )


def state_dropout_spares_the_memory():
    tf.set_random_seed(1)
    cell = rnn.DropoutWrapper(rnn.LSTMBlockCell(4), state_keep_prob=0.5, seed=2)
    _, state = cell(variable("inputs", 3, 2) * 1, cell.zero_state(3, tf.float32))
    return state.c


def layer_norm_lstm():
    return _steps(
        rnn.LayerNormBasicLSTMCell(5, norm_gain=0.7, norm_shift=0.1, forget_bias=0.3),
        rnn.LayerNormBasicLSTMCell(2, layer_norm=False, activation=tf.nn.elu),
    )


def layer_norm_lstm_in_a_loop_with_dropout():
    tf.set_random_seed(1)
    keep = tf.constant(0.6)
    return _loop(rnn.LayerNormBasicLSTMCell(6, dropout_keep_prob=keep, dropout_prob_seed=2))


def coupled_gates():
    return _steps(
        rnn.CoupledInputForgetGateLSTMCell(2),
        rnn.CoupledInputForgetGateLSTMCell(
            3, True, None, 2, 0.1, num_unit_shards=2, num_proj_shards=2, state_is_tuple=False
        ),
        rnn.CoupledInputForgetGateLSTMCell(5, layer_norm=True, norm_gain=0.5, use_peepholes=True),
    )


def other_cells():
    return _steps(
        rnn.NASCell(2),
        rnn.NASCell(3, num_proj=2, use_bias=True),
        rnn.UGRNNCell(2, initializer=tf.random_normal_initializer(), forget_bias=0.2),
        rnn.SRUCell(2),
        rnn.IndRNNCell(2, activation=tf.nn.relu),
    )


def convolutional_lstms():
    def run(cell, *shape):
        inputs = variable(cell.name + "_inputs", 2, *shape)
        state = cell.zero_state(2, tf.float32)
        state = tf.nest.map_structure(lambda zeros: zeros + 0.3, state)
        return cell(inputs, state), cell.output_size.as_list()

    def sizes(*shape):
        return {"input_shape": list(shape), "output_channels": 2, "kernel_shape": shape[:-1]}

    return [
        run(rnn.Conv1DLSTMCell(use_bias=False, **sizes(3, 1)), 3, 1),
        run(rnn.Conv2DLSTMCell(skip_connection=True, **sizes(3, 2, 3)), 3, 2, 3),
        run(rnn.Conv3DLSTMCell(forget_bias=0.0, **sizes(2, 2, 1, 1)), 2, 2, 1, 1),
        run(rnn.ConvLSTMCell(2, **sizes(2, 2, 1)), 2, 2, 1),
        error_of(rnn.ConvLSTMCell, 1, **sizes(2, 2, 1)),
    ]


def projections():
    cell = rnn.InputProjectionWrapper(rnn.LSTMBlockCell(2), 4, tf.tanh)
    cell, steps = rnn.OutputProjectionWrapper(cell, 4), tf.unstack(variable("inputs", 2, 2, 3))
    with tf.variable_scope("parts", partitioner=tf.fixed_size_partitioner(2)):
        return rnn.static_rnn(cell, steps, dtype=tf.float32), cell.output_size


def embedding_wrapper():
    cell = rnn.EmbeddingWrapper(rnn.BasicLSTMCell(2), 5, 3)
    return rnn.static_rnn(cell, tf.unstack(tf.constant([[0, 4], [4, 2]])), dtype=tf.float32)


def highway_wrapper():
    coupled = rnn.HighwayWrapper(rnn.BasicRNNCell(3))
    return _loop(coupled, depth=3), _steps(rnn.HighwayWrapper(rnn.BasicRNNCell(3), False, 0.4))


def attention_cell_wrapper():
    flat = rnn.AttentionCellWrapper(rnn.BasicRNNCell(2), 2, 3, 4, 5, state_is_tuple=False)
    return _loop(rnn.AttentionCellWrapper(rnn.LSTMBlockCell(2), 2)), _steps(flat)


def functions():
    x, ones = variable("x", 2, 3), tf.ones_initializer()
    with tf.variable_scope("other"):
        unbiased = core_rnn_cell._linear(x, 2, False, kernel_initializer=ones)
    with tf.variable_scope("kept"):
        layer = core_rnn_cell._Linear([x, x], 2, True)
    return [
        unbiased,
        layer([x, -x]),
        core_rnn_cell._linear([x, x * x], 2, True, bias_initializer=ones),
        rnn.transpose_batch_time(x),
        rnn.transpose_batch_time(x[0]),
        rnn.transpose_batch_time(unsized(np.arange(6).reshape(1, 2, 3))),
    ]


def bad_arguments():
    cell = rnn.LSTMCell(2)
    return [
        error_of(rnn.GRUBlockCell),
        error_of(rnn.OutputProjectionWrapper, "cell", 2),
        error_of(rnn.OutputProjectionWrapper, cell, 0),
        error_of(rnn.EmbeddingWrapper, cell, 0, 2),
        error_of(rnn.AttentionCellWrapper, cell, 0),
        error_of(rnn.AttentionCellWrapper, cell, 2, state_is_tuple=False),
        error_of(rnn.LSTMBlockCell(2), unsized([[1.0]], 2), cell.zero_state(1, tf.float32)),
    ]
