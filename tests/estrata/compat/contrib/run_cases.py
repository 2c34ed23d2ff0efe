"""Runs the cases in cases/, and saves what each gave. Valid on Python 3.7, as the cases are.

    .venv/tensorflow-1.15/bin/python run_cases.py expected.pickle [--only REGEX]
    python -m estrata --tf1 run_cases.py found.pickle --expected expected.pickle [--only REGEX]

A case is a public function of TensorFlow 1 code, called in a new graph. It does one of two things:

- It returns a nest of tensors and plain values. Those are recorded, with the tensors' static
  shapes, and their gradients by every trainable variable.
- It yields such nests, which may hold operations. Each is run, recorded and sent back.

Its variables are recorded too: names, types, initial values and last values. The first run adds
noise to the trainable ones, since a bias of zero hides mistakes; the second starts from its values.
"""

import argparse
import importlib
import inspect
import pickle
import re
import traceback
from pathlib import Path

import numpy as np
import tensorflow as tf

_RANDOM_OPS = ("RandomUniform", "RandomStandardNormal", "TruncatedNormal")


def _cases():
    for path in sorted(Path(__file__).parent.glob("cases/[!_]*.py")):
        module = importlib.import_module("cases." + path.stem)
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                yield path.stem + "." + name, function


def _leaves(nest, path):
    if hasattr(nest, "_asdict"):
        nest = nest._asdict()
    if isinstance(nest, (list, tuple)):
        nest = dict(enumerate(nest))
    if not isinstance(nest, dict):
        return {path: nest}
    return {
        name: leaf
        for key, value in nest.items()
        for name, leaf in _leaves(value, f"{path}/{key}").items()
    }


def _is_fetch(value):
    return tf.is_tensor(value) or isinstance(value, (tf.Operation, tf.SparseTensor))


def _noise(shape, seed=0):
    return np.random.RandomState(seed).uniform(-1, 1, shape)


def _plain(value):
    """A form that pickles between NumPy 1 and 2."""
    if isinstance(value, (np.ndarray, np.generic)):
        kind = "object" if value.dtype.kind in "OSU" else value.dtype.name
        return {"dtype": kind, "shape": value.shape, "value": value.tolist()}
    return {"value": value}


def _run(session, nest):
    """`session.run`, which passes plain values through."""
    leaves = tf.nest.flatten(nest)
    values = iter(session.run([leaf for leaf in leaves if _is_fetch(leaf)]))
    return tf.nest.pack_sequence_as(nest, [next(values) if _is_fetch(x) else x for x in leaves])


def _known_sizes(shape):
    if shape.ndims is None:
        return ""
    sizes = [f"{i}={size}" for i, size in enumerate(shape.as_list()) if size is not None]
    return " ".join([f"rank={shape.ndims}", *sizes])


def _with_gradients(outputs):
    tensors = {k: v for k, v in _leaves(outputs, "").items() if isinstance(v, tf.Tensor)}
    floats = [tensors[name] for name in sorted(tensors) if tensors[name].dtype.is_floating]
    variables, gradients = tf.trainable_variables(), {}
    if floats and variables:
        # Each element has its own weight, so that no two mistakes cancel.
        weights = [
            tf.reshape(tf.cos(tf.cast(tf.range(tf.size(each)) + i, each.dtype)), tf.shape(each))
            for i, each in enumerate(floats)
        ]
        for i, gradient in enumerate(tf.gradients(floats, variables, weights)):
            gradient = tf.zeros_like(variables[i]) if gradient is None else gradient
            gradients[variables[i].op.name] = tf.convert_to_tensor(gradient)
    shapes = {k: _known_sizes(v.shape) for k, v in tensors.items()}
    yield {"output": outputs, "gradient": gradients, "static shape": shapes}


def _initialize(session, variables, expected, record):
    """Feeds the random ops, so that equal initializers give equal values."""
    feeds, pending = {}, [each.initializer for each in variables.values()]
    while pending:
        op = pending.pop()
        if op.type in _RANDOM_OPS:
            feeds[op.outputs[0]] = _noise(op.outputs[0].shape.as_list(), _RANDOM_OPS.index(op.type))
        pending.extend(each.op for each in op.inputs)
    session.run([each.initializer for each in variables.values()], feeds)
    trainable = {each.op.name for each in tf.trainable_variables()}
    record["trainable"] = sorted(trainable)
    record["saved"] = sorted(each.op.name for each in tf.global_variables())
    record["initial"], record["start"], feeds = session.run(variables), {}, {}
    for seed, name in enumerate(sorted(trainable)):
        value = record["initial"][name]
        if expected is None:
            value = (value + 0.3 * _noise(value.shape, seed)).astype(value.dtype)
        elif expected.get("/start/" + name, {}).get("shape") == value.shape:
            value = np.array(expected["/start/" + name]["value"], value.dtype)
        record["start"][name] = feeds[variables[name].initializer.inputs[1]] = value
    session.run([variables[name].initializer for name in trainable], feeds)


def _record(case, expected):
    steps = case() if inspect.isgeneratorfunction(case) else _with_gradients(case())
    fetches = next(steps)
    variables = {each.op.name: each for each in tf.global_variables() + tf.local_variables()}
    config = tf.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # Most of the time taken.
    record = {"step": []}
    tf.no_op()  # A session refuses an empty graph.
    with tf.Session(config=config) as session:
        _initialize(session, variables, expected, record)
        if tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS):
            session.run(tf.tables_initializer())
        while True:
            record["step"].append(_run(session, fetches))
            try:
                fetches = steps.send(record["step"][-1])
            except StopIteration:
                break
        record["last"] = session.run(variables)
    return {name: _plain(value) for name, value in _leaves(record, "").items()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("output", type=Path)
    parser.add_argument("--expected", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--resource-variables", action="store_true")
    arguments = parser.parse_args()
    tf.logging.set_verbosity(tf.logging.ERROR)
    if arguments.resource_variables:
        tf.enable_resource_variables()
    expected = pickle.loads(arguments.expected.read_bytes()) if arguments.expected else {}
    records = {}
    for name, case in _cases():
        if re.search(arguments.only, name):
            try:
                with tf.Graph().as_default():
                    records[name] = _record(case, expected.get(name))
            except Exception:
                records[name] = {"error": traceback.format_exc()}
    arguments.output.write_bytes(pickle.dumps(records, protocol=4))


if __name__ == "__main__":
    main()
