import itertools

import numpy as np
import tensorflow as tf
from tensorflow.contrib import rnn, seq2seq
from tensorflow.contrib.seq2seq.python.ops import attention_wrapper, beam_search_decoder
from tensorflow.contrib.seq2seq.python.ops import helper as helpers
from tensorflow.python.layers.core import Dense

from ._inputs import error_of, numbers, unsized, variable

LENGTHS, MEMORY_LENGTHS, WORDS, END = [3, 1, 2], [4, 2, 1], 5, 1


def _stacked(nest):
    return tf.nest.map_structure(lambda x: x.stack() if hasattr(x, "stack") else x, nest)


def _decode(helper, cell=None, state=None, size=WORDS, **options):
    cell = cell or rnn.BasicRNNCell(2)
    state = variable("state", 3, 2) * 1 if state is None else state
    decoder = seq2seq.BasicDecoder(cell, helper, state, Dense(size, name="projection"))
    outputs, state, lengths = seq2seq.dynamic_decode(decoder, **options)
    assert isinstance(outputs, seq2seq.BasicDecoderOutput)
    return outputs, _stacked(state), lengths


def losses():
    logits = unsized(variable("logits", 3, 4, WORDS), axes=2)
    targets = tf.constant(np.arange(12).reshape(3, 4) % WORDS)
    weights = tf.sequence_mask([3, 0, 2], 4, tf.float32) * np.abs(numbers("weights", 3, 4))

    def own(labels, logits):
        return tf.reduce_sum(tf.square(tf.one_hot(labels, WORDS) - logits), 1)

    results = [seq2seq.sequence_loss(logits, targets, weights, softmax_loss_function=own)]
    for flags in itertools.product([False, True], repeat=4):
        if (flags[0] and flags[2]) or (flags[1] and flags[3]):
            results.append(error_of(seq2seq.sequence_loss, logits, targets, weights, *flags))
        else:
            results.append(seq2seq.sequence_loss(logits, targets, weights, *flags))
    return results, error_of(seq2seq.sequence_loss, logits, targets[0], weights)


def training_then_greedy_with_shared_variables():
    table, memory = variable("table", WORDS, 2), unsized(variable("memory", 3, 4, 3), axes=2)
    encoded = rnn.LSTMStateTuple(*(unsized(variable(name, 3, 2)) for name in "ch"))
    inputs = unsized(variable("inputs", 3, 4, 2), axes=2)

    def decode(helper, reuse):
        with tf.variable_scope("decode", reuse=reuse):
            mechanism = seq2seq.BahdanauAttention(3, memory, unsized(MEMORY_LENGTHS))
            cell = seq2seq.AttentionWrapper(rnn.LSTMBlockCell(2), mechanism, 3, True)
            state = cell.zero_state(helper.batch_size, tf.float32).clone(cell_state=encoded)
            assert isinstance(state, seq2seq.AttentionWrapperState)
            return _decode(helper, cell, state, impute_finished=True, maximum_iterations=4)

    trained = decode(seq2seq.TrainingHelper(inputs, unsized(LENGTHS)), None)
    greedy = decode(seq2seq.GreedyEmbeddingHelper(table, unsized([0, 2, 3]), END), True)
    return trained, tf.nest.map_structure(tf.stop_gradient, greedy)


def time_major_with_resource_variables():
    with tf.variable_scope("model", use_resource=True):
        helper = seq2seq.TrainingHelper(variable("inputs", 4, 3, 2), [3, 0, 2], time_major=True)
        return _decode(helper, output_time_major=True, scope="given"), helper.sequence_length


def sampling():
    tf.set_random_seed(1)
    table = variable("table", WORDS, 2)
    helper = seq2seq.SampleEmbeddingHelper(lambda ids: tf.gather(table, ids), [0] * 3, END, 2.0, 3)
    return _decode(helper, maximum_iterations=6, parallel_iterations=1)


def scheduled_embeddings():
    tf.set_random_seed(1)
    inputs, table = variable("inputs", 3, 5, 2), variable("table", WORDS, 2)
    helper = seq2seq.ScheduledEmbeddingTrainingHelper(inputs, [5, 2, 4], table, 0.5, False, 2, 3)
    return _decode(helper, parallel_iterations=1)


def scheduled_outputs():
    tf.set_random_seed(1)
    inputs, extra = variable("inputs", 3, 5, 2), variable("extra", 3, 5, 1)
    helper = seq2seq.ScheduledOutputTrainingHelper(inputs, [5, 2, 4], 0.5, False, 2, tf.sin, extra)
    return _decode(helper, size=2, parallel_iterations=1)


def inference_helper():
    start = variable("start", 3, 2)
    helper = seq2seq.InferenceHelper(tf.tanh, [2], tf.float32, start, lambda x: x[:, 0] > 0, tf.cos)
    return _decode(helper, size=2, maximum_iterations=3)


def custom_helper():
    helper = seq2seq.CustomHelper(
        lambda: (tf.constant([False, True, False]), tf.ones([3, 2])),
        lambda time, outputs, state: tf.fill([3], time),
        lambda time, outputs, state, sample_ids: (sample_ids >= LENGTHS, outputs, state * 2),
    )
    assert isinstance(helper, seq2seq.Helper)
    return error_of(lambda: helper.batch_size), _decode(helper, size=2)


def own_decoder():
    steps = helpers._unstack_ta(helpers._transpose_batch_time(variable("inputs", 3, 3, 2) * 1))

    class Summing(seq2seq.Decoder):
        batch_size, output_size, output_dtype = 3, {"sum": 2}, {"sum": tf.float32}

        def initialize(self, name=None):
            return tf.zeros([3], tf.bool), (), tf.zeros([3, 2])

        def step(self, time, inputs, state, name=None):
            state += steps.read(time)
            return {"sum": state}, state, (), tf.equal(time + 1, LENGTHS)

        def finalize(self, outputs, final_state, sequence_lengths):
            return outputs, -final_state

    return seq2seq.dynamic_decode(Summing(), impute_finished=True)


def _two_steps(cell):
    state, outputs = cell.zero_state(3, tf.float32), []
    for inputs in tf.unstack(variable("inputs", 2, 3, 2)):
        output, state = cell(inputs, state)
        outputs.append(output)
    sizes = [tf.TensorShape(size).as_list() for size in tf.nest.flatten(cell.state_size)]
    return outputs, _stacked(state), str(sizes), cell.output_size


def several_mechanisms():
    memory = variable("memory", 3, 4, 3)
    mechanisms = [
        seq2seq.LuongAttention(2, memory),
        seq2seq.LuongAttention(2, memory, MEMORY_LENGTHS, True, score_mask_value=-1.0),
        seq2seq.LuongAttention(2, memory, MEMORY_LENGTHS, probability_fn=seq2seq.hardmax),
        seq2seq.BahdanauAttention(
            4, memory, normalize=True, custom_key_value_fn=lambda k, v: (k, k)
        ),
    ]
    return _two_steps(seq2seq.AttentionWrapper(rnn.BasicRNNCell(2), mechanisms, [1, 2, 3, 4], True))


def wrapper_options():
    cell = seq2seq.AttentionWrapper(
        rnn.BasicRNNCell(2),
        seq2seq.LuongAttention(2, variable("memory", 3, 4, 3)),
        cell_input_fn=lambda inputs, attention: inputs * attention,
        output_attention=False,
        initial_cell_state=variable("state", 3, 2) * 1,
        attention_layer=tf.layers.Dense(2, tf.tanh),
        attention_fn=attention_wrapper._compute_attention,
        name="named",
    )
    return _two_steps(cell)


def monotonic():
    tf.set_random_seed(1)
    memory = variable("memory", 3, 4, 3)
    noisy = {"sigmoid_noise": 0.5, "sigmoid_noise_seed": 2, "score_bias_init": -0.5}
    mechanisms = [
        seq2seq.BahdanauMonotonicAttention(3, memory, MEMORY_LENGTHS, True, **noisy),
        seq2seq.LuongMonotonicAttention(2, memory, MEMORY_LENGTHS, True, mode="hard"),
    ]
    return _two_steps(seq2seq.AttentionWrapper(rnn.BasicRNNCell(2), mechanisms))


def monotonic_functions():
    p, previous = tf.sigmoid(variable("p", 3, 4)), tf.nn.softmax(variable("previous", 3, 4))
    return [
        seq2seq.monotonic_attention(p, previous, "recursive"),
        seq2seq.safe_cumprod(p * [1, 1, 0, 1], axis=1, reverse=True),
        error_of(seq2seq.monotonic_attention, p, previous, "soft"),
    ]


def own_mechanisms():
    class Stepwise(attention_wrapper._BaseMonotonicAttentionMechanism):
        def __call__(self, query, state):
            score = attention_wrapper._luong_score(query, self._keys, 2.0)
            return (self._probability_fn(score, state),) * 2

    class Located(seq2seq.BahdanauAttention):
        def __call__(self, query, state):
            vector = tf.get_variable("vector", [self._num_units])
            score = attention_wrapper._bahdanau_score(self.query_layer(query), self.keys, vector)
            alignments = self._probability_fn(score + state, state)
            return alignments, alignments + state

    def probabilities(score, previous):
        return attention_wrapper._monotonic_probability_fn(score, previous, 0, "parallel")

    memory = variable("memory", 3, 4, 3)
    stepwise = Stepwise(None, memory, probabilities, MEMORY_LENGTHS, Dense(2, dtype=tf.float32))
    assert isinstance(stepwise, attention_wrapper._BaseAttentionMechanism)
    assert isinstance(stepwise, seq2seq.AttentionMechanism)
    mechanisms = [stepwise, Located(3, memory, MEMORY_LENGTHS)]
    return _two_steps(seq2seq.AttentionWrapper(rnn.BasicRNNCell(2), mechanisms))


def _beam_search(cell, state, starts, width, **options):
    table = variable("table", WORDS, 2)
    layer = tf.layers.Dense(WORDS, kernel_initializer=tf.constant_initializer(numbers("w", 3, 5)))
    decoder = seq2seq.BeamSearchDecoder(cell, table, starts, END, state, width, layer, **options)
    outputs, state, lengths = seq2seq.dynamic_decode(decoder, maximum_iterations=5)
    assert isinstance(outputs, seq2seq.FinalBeamSearchDecoderOutput)
    assert isinstance(outputs.beam_search_decoder_output, seq2seq.BeamSearchDecoderOutput)
    assert isinstance(state, seq2seq.BeamSearchDecoderState)
    kinds = [isinstance(each, tf.TensorArray) for each in tf.nest.flatten(state)]
    return outputs, _stacked(state), lengths, kinds


def beam_search():
    state = seq2seq.tile_batch(variable("state", 3, 3), 2)
    return _beam_search(rnn.BasicRNNCell(3), state, [0, 2, 4], 2)


def _beam_search_with_attention(hide, width, **options):
    memory, lengths = hide(variable("memory", 3, 4, 3), 2), hide(MEMORY_LENGTHS, 1)
    mechanism = seq2seq.LuongAttention(2, *seq2seq.tile_batch((memory, lengths), width))
    cell = seq2seq.AttentionWrapper(rnn.BasicLSTMCell(2), mechanism, 3, alignment_history=True)
    state = cell.zero_state(tf.size(lengths) * width, tf.float32)
    return _beam_search(cell, state, hide([0, 2, 4], 1), width, **options)


def beam_search_with_penalties():
    options = {"length_penalty_weight": 0.8, "coverage_penalty_weight": 0.3}
    yield _beam_search_with_attention(unsized, 3, **options)


def beam_search_of_known_sizes_wider_than_the_vocabulary():
    yield _beam_search_with_attention(lambda value, axes: tf.convert_to_tensor(value), WORDS + 2)


def beam_functions():
    random = np.random.RandomState(0)
    ids, parents = (tf.constant(random.randint(n, size=(6, 4, 3)), tf.int32) for n in (9, 3))
    values, lengths = variable("values", 6, 12, 2), tf.constant(random.randint(7, size=(4, 3)))
    return [
        seq2seq.gather_tree(ids, parents, [6, 0, 3, 9], END),
        beam_search_decoder.gather_tree_from_array(values, parents, lengths),
        seq2seq.tile_batch({"a": unsized(ids), "b": lengths[0]}, 2),
        error_of(seq2seq.tile_batch, 1, 2),
    ]


def bad_arguments():
    cell, memory = rnn.BasicRNNCell(2), tf.ones([3, 4, 3])
    mechanism, helper = seq2seq.LuongAttention(3, memory), seq2seq.TrainingHelper(memory, LENGTHS)
    wrapper, state = seq2seq.AttentionWrapper(cell, mechanism), tf.ones([3, 2])
    return [
        error_of(seq2seq.dynamic_decode, cell),
        error_of(seq2seq.BasicDecoder, cell, None, state),
        error_of(seq2seq.BasicDecoder, cell, helper, state, tf.tanh),
        error_of(seq2seq.TrainingHelper, memory, 3),
        error_of(seq2seq.GreedyEmbeddingHelper, state, [0], [1]),
        error_of(seq2seq.AttentionWrapper, cell, memory),
        error_of(seq2seq.AttentionWrapper, cell, mechanism, [1, 2]),
        error_of(seq2seq.LuongAttention, 3, unsized(memory, 3)),
        error_of(mechanism, state, None),
        error_of(wrapper, state, state),
        error_of(wrapper.zero_state, 2, tf.float32),
        error_of(wrapper.zero_state(3, tf.float32).clone, cell_state=tf.ones([3, 5])),
        error_of(seq2seq.BeamSearchDecoder, cell, state, [0, 0, 0], END, state, 2),
    ]
