"""Every way to reach Estimator, in processes that import things in different orders."""

import os
import sys

import pytest
import tensorflow as tf

from estrata.compat import versions
from estrata.errors import EstrataError
from tests.support import run

pytestmark = pytest.mark.fresh_python
restored = pytest.mark.skipif(tf.__version__.startswith("2.15."), reason="2.15 has Estimator")
SPELLINGS = """
import tensorflow as tf
import tensorflow.compat.v1 as v1
import tensorflow.compat.v2 as v2
import tensorflow.estimator.export
import tensorflow_estimator
from tensorflow import estimator
from tensorflow.compat.v1.estimator.tpu import TPUEstimator
from tensorflow.data.experimental import CheckpointInputPipelineHook
from tensorflow.estimator import RunConfig
from tensorflow.keras.layers import Dense
from tensorflow.python.estimator import keras as keras_lib, model_fn, training
from tensorflow.python.estimator.canned.dnn import DNNClassifierV2
from tensorflow.python.tpu import tpu_estimator
import keras.layers

for api in (tf.estimator, estimator, v2.estimator, tf.compat.v2.estimator, v1.compat.v2.estimator):
    assert api.DNNClassifier is DNNClassifierV2 and not hasattr(api, "inputs")
for api in (v1.estimator, tf.compat.v1.estimator, tensorflow_estimator.estimator):
    assert api.DNNClassifier is not DNNClassifierV2 and api.inputs.numpy_input_fn
    assert api.tpu.TPUEstimator is TPUEstimator is tpu_estimator.TPUEstimator
    assert api.RunConfig is RunConfig and api.EstimatorSpec is model_fn.EstimatorSpec
    assert api.train_and_evaluate is training.train_and_evaluate
for api in (tf, v1, tf.compat.v1):
    assert api.data.experimental.CheckpointInputPipelineHook is CheckpointInputPipelineHook
assert keras.layers.Dense is Dense is tf.keras.layers.Dense is v1.keras.layers.Dense
assert v1.layers.dense and v1.nn.rnn_cell.LSTMCell and keras_lib.model_to_estimator

model = keras.Sequential([Dense(1, input_shape=[1], name="line")])
model.compile(tf.optimizers.legacy.SGD(0.2), "mse")
converted = tf.keras.estimator.model_to_estimator(model, model_dir="model")
rows = lambda: tf.data.Dataset.from_tensors(([[1.0]], [[3.0]])).repeat()
assert converted.train(rows, steps=20).evaluate(rows, steps=1)["loss"] < 1e-6
assert not [name for name in __import__("os").environ if "KERAS" in name]
"""


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


@pytest.mark.every_tensorflow
@pytest.mark.parametrize(
    "command",
    [
        ["-m", "estrata", "-c", SPELLINGS],
        ["-c", f"import tensorflow\nfrom tensorflow import keras\nimport estrata\n{SPELLINGS}"],
        pytest.param(["-c", f"import estrata, keras\n{SPELLINGS}"], marks=pytest.mark.slow),
        pytest.param(
            ["-c", f"import estrata, tensorflow_estimator\n{SPELLINGS}"], marks=pytest.mark.slow
        ),
    ],
    ids=["python -m estrata", "tensorflow first", "keras first", "estimator first"],
)
def test_every_spelling_gives_the_same_objects(tmp_path, command):
    assert "untested" not in python(*command, cwd=tmp_path).stderr


@restored
@pytest.mark.slow
def test_a_program_that_does_not_import_estrata_is_unchanged():
    check = "assert not hasattr(tf, 'estimator') and tf.keras.__version__.startswith('3.')"
    python("-c", f"import tensorflow as tf; {check}")


@restored
@pytest.mark.parametrize(
    ("use", "named"),
    [
        ("from tensorflow.keras.layers import Dense", "__main__.Dense"),
        pytest.param("import keras", "__main__.keras", marks=pytest.mark.slow),
        pytest.param("tf.optimizers.Adam()", "tf.optimizers", marks=pytest.mark.slow),
    ],
)
def test_keras_3_in_use_is_left_alone_and_named_with_the_remedy(use, named):
    program = f"""
import tensorflow as tf
{use}
import estrata
assert tf.keras.layers.Dense.__module__.startswith("keras.")
for attempt in range(2):
    try:
        tf.estimator.Estimator
    except estrata.EstrataError as error:
        print(error)
"""
    first, second = python("-c", program).stdout.splitlines()
    assert first == second
    assert f"Keras 3 is already in use in this process, as {named}," in first
    assert "Put `import estrata` above your other imports" in first


@restored
def test_an_untested_tensorflow_gets_one_line_and_what_it_lacks_is_named():
    program = """
import sys, estrata, tensorflow as tf
from tensorflow.python.framework import ops
tf.__version__ = "2.99.0"
def attempt():
    try:
        print(tf.estimator.ModeKeys.TRAIN)
    except estrata.EstrataError as error:
        print(error)
update_input = ops.Operation._update_input
del ops.Operation._update_input
attempt()
ops.Operation._update_input = update_input
sys.modules["tensorflow.python.util.function_utils"] = None
del sys.modules["tensorflow.python.util"].function_utils
attempt()
"""
    done = python("-c", program, env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"})
    assert done.stderr == "estrata: TensorFlow 2.99.0 is untested; 2.15.1 and 2.22.1 are tested.\n"
    of_estrata, of_estimator = done.stdout.splitlines()
    assert "tensorflow.Operation._update_input" in of_estrata
    assert "tensorflow.python.util.function_utils" in of_estimator
    assert all("2.15.1 and 2.22.1" in line for line in (of_estrata, of_estimator))


@pytest.mark.every_tensorflow
def test_the_tests_run_on_a_tensorflow_that_is_called_tested():
    assert tf.__version__ in versions.TESTED


@restored
def test_what_only_a_tpu_needs_refuses_by_name():
    from tensorflow.python.tpu.tpu_estimator import AdagradParameters

    with pytest.raises(EstrataError, match="AdagradParameters is for a TPU"):
        AdagradParameters(learning_rate=0.1)


@restored
def test_a_numpy_that_tensorflow_cannot_use_is_named(monkeypatch):
    monkeypatch.setattr("numpy.__version__", "1.26.4")
    with pytest.raises(EstrataError, match=r"does not work with NumPy 1\.26\.4\. Run pip install"):
        versions.check()
