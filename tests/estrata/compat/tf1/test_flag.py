"""Who gets TensorFlow 1's API under `--tf1`, and what a program without it is told."""

import json
import sys
import textwrap

import pytest

from tests.support import estrata, run

PROGRAM = """
import json, pickle, sys
import tensorflow as tf
import tensorflow.feature_column as columns
from tensorflow import losses
from tensorflow.keras.optimizers import Adam
from tensorflow.python.framework import ops
from tensorflow.python.ops import rnn_cell, rnn_cell_impl
from tensorflow.train import AdamOptimizer

import for_both, helpers, modern, new_library, old_library.inner
from estrata.lifecycle.training import graphs

def is_old(module):
    return module.tf is tf

x = tf.placeholder(tf.float32, [None, 2])
weights = tf.get_variable("w", [2])
counter = tf.while_loop(lambda i: i < 3, lambda i: i + 1, [0])
with tf.Session() as session:
    _, update = tf.metrics.accuracy([1, 0], [1, 1])
    session.run(tf.local_variables_initializer())
    accuracy = float(session.run(update))
    loss = float(session.run(losses.mean_squared_error([[1.0, 3.0]], [[0.0, 0.0]])))
real = sys.modules["tensorflow"]
print(json.dumps({
    "version": tf.__version__,
    "shape": [x.shape[0].value, x.shape[1].value],
    "variable": weights.op.type,
    "loop": counter.op.type,
    "eager": tf.executing_eagerly(),
    "hashable": x in {x},
    "values": [accuracy, loss],
    "estimator": tf.estimator.DNNClassifier is real.compat.v1.estimator.DNNClassifier,
    "imported": [
        AdamOptimizer is tf.train.AdamOptimizer,
        columns.input_layer is tf.feature_column.input_layer,
        Adam is real.keras.optimizers.legacy.Adam,
        ops.Graph is tf.Graph,
        rnn_cell.LSTMStateTuple is tf.nn.rnn_cell.LSTMStateTuple,
        isinstance(tf.nn.rnn_cell.GRUCell(2), rnn_cell_impl.LayerRNNCell),
        isinstance(tf.get_variable("v", [1], use_resource=True), tf.Variable),
    ],
    "pickled": pickle.loads(pickle.dumps(tf)) is tf,
    "old": [is_old(helpers), is_old(old_library.inner)],
    "new": [is_old(each) for each in (modern, new_library, for_both, graphs)],
    "real": [hasattr(real, "contrib"), hasattr(real, "placeholder"), real.__version__[0]],
}))
"""
FILES = {
    "helpers.py": "def f(a, b): return tf.losses.Reduction",
    "modern.py": "def f(): return tf.optimizers.Adam()",
    "site-packages/old_library/__init__.py": "def f(): return tf.variable_scope('a')",
    "site-packages/old_library/inner.py": "def f(x): return tf.nn.dropout(x, 0.9)",
    "site-packages/new_library.py": "def f(x):\n  '''No tf.placeholder.'''\n  return tf.abs(x)",
    "site-packages/for_both.py": """
        def f(x):
            if tf.__version__ < "2":
                return tf.contrib.framework.nest
            return tf.compat.v1.nest, tf.compat.v2.nest
    """,
}


@pytest.mark.every_tensorflow
def test_the_program_and_its_old_libraries_get_the_old_api_and_no_other_does(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"import tensorflow as tf\n{textwrap.dedent(text)}\n")
    (tmp_path / "main.py").write_text(f"import sys; sys.path.append('site-packages')\n{PROGRAM}")
    done = run(sys.executable, "-m", "estrata", "--tf1", "main.py", cwd=tmp_path)
    assert json.loads(done.stdout) == {
        "version": "1.15.5",
        "shape": [None, 2],
        "variable": "VariableV2",
        "loop": "Exit",
        "eager": False,
        "hashable": True,
        "values": [0.5, 5.0],
        "estimator": True,
        "imported": [True] * 7,
        "pickled": True,
        "old": [True, True],
        "new": [False] * 4,
        "real": [False, False, "2"],
    }


LATE = """
import estrata
import tensorflow as tf
from estrata.engines import Engine

estrata.use_tf1()

def in_a_role():
    import tensorflow as again
    return again is tf, tf.placeholder(tf.int32, [3]).shape[0].value

print(Engine().call(in_a_role, evaluator=False))
"""


def test_use_tf1_may_follow_the_import_and_reaches_a_function_that_an_engine_calls(tmp_path):
    (script := tmp_path / "late.py").write_text(LATE)
    assert run(sys.executable, script).stdout == "(True, 3)\n"


FAILURES = {
    "tf.logging.info('')": "logging",
    "tf.train.AdamOptimizer()": "train.AdamOptimizer",
    "tf.losses.softmax_cross_entropy": "losses.softmax_cross_entropy",
    "tf.metrics.mean_iou": "metrics.mean_iou",
    "tf.summary.FileWriter": "summary.FileWriter",
    "tf.estimator.inputs.numpy_input_fn": "estimator.inputs",
    "tf.contrib.layers": "contrib",
    "import tensorflow.contrib.slim": "contrib",
    "from tensorflow import gfile": "gfile",
    "tf.data.Dataset.range(1).map(parse)": "parse_single_example",
    "tf.no_such_name": None,
    "json.Session": None,
}
SHOWING = """
import json, sys
import tensorflow as tf

def parse(record):
    return tf.parse_single_example(record, {})

for statement in sys.argv[1:-1]:
    try:
        exec(statement)
    except Exception:
        sys.excepthook(*sys.exc_info())
    print("----", file=sys.stderr)
exec(sys.argv[-1])
"""


@pytest.mark.every_tensorflow
def test_without_the_flag_a_failure_on_an_old_name_says_to_add_it(tmp_path):
    (script := tmp_path / "old.py").write_text(SHOWING)
    done = run(sys.executable, "-m", "estrata", script, *FAILURES, "tf.Session()", check=False)
    assert done.returncode == 1
    names = [*FAILURES.values(), "Session"]
    for name, output in zip(names, done.stderr.split("----\n"), strict=True):
        assert ("--tf1" in output) == bool(name), output
        assert not name or f"estrata: tf.{name} is TensorFlow 1's" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "./train.sh"], "needs a command that is `python"),
        (["--no-swap", "--", "python", "train.py"], "cannot have --tf1"),
    ],
)
def test_launch_refuses_the_flag_where_it_would_do_nothing(words, message):
    done = estrata("launch", "--tf1", *words, check=False)
    assert done.returncode and message in " ".join(done.stderr.split())
