"""How the modules of tf.contrib import, and the page that lists them."""

import pickle
import sys
from pathlib import Path

import pytest

from estrata.compat.contrib import page, table
from estrata.compat.contrib.signatures import Redeclared
from tests.support import run

PAGE = Path(__file__).parents[4] / "docs/contrib.md"
PROGRAM = """
import copy, pickle, sys

import pytest

import estrata.compat.contrib

estrata.compat.contrib.install()
finders = list(sys.meta_path)
estrata.compat.contrib.install()
assert sys.meta_path == finders and "tensorflow" not in sys.modules

estrata.use_tf1()
import tensorflow as tf
import tensorflow.contrib.slim as slim
from tensorflow.contrib.data import *
from tensorflow.contrib.slim.nets import resnet_v2
from tensorflow.contrib.tpu.python.tpu import tpu_estimator
from tensorflow.contrib.training.python.training import hparam

assert not hasattr(sys.modules["tensorflow"], "contrib")
assert map_and_batch is tf.data.experimental.map_and_batch is tf.contrib.data.map_and_batch
assert tpu_estimator.TPUEstimator is tf.contrib.tpu.TPUEstimator is tf.estimator.tpu.TPUEstimator
assert hparam.HParams is tf.contrib.training.HParams
assert {"layers", "rnn"} < set(dir(tf.contrib)) and {"conv2d", "nets"} < set(dir(slim))
assert pickle.loads(pickle.dumps(slim)) is copy.deepcopy(slim) is slim
assert "tf_slim" not in sys.modules

from tensorflow.contrib.framework.python.ops.arg_scope import add_arg_scope
from tensorflow.contrib.framework.python.ops import arg_scope
from tensorflow.contrib.layers import *
from tensorflow.contrib.layers.python.layers import initializers, layers
import tf_slim.nets

assert arg_scope is slim.arg_scope is tf_slim.arg_scope
assert layers.conv2d is conv2d is slim.conv2d is tf_slim.conv2d
assert initializers.xavier_initializer is xavier_initializer
assert resnet_v2.resnet_v2_50 is tf_slim.nets.resnet_v2.resnet_v2_50

assert not hasattr(tf.contrib.learn, "DNNClassifier") and not hasattr(tf.contrib, "gan")
for kind, statement, message in [
    (AttributeError, "tf.contrib.learn.ModelFnOps", "learn.ModelFnOps. Use `tf.estimator.Estim"),
    (AttributeError, "tf.contrib.layers.layernorm", "layernorm. The nearest .* is layer_norm"),
    (AttributeError, "tf.contrib.image.sparse_image_warp", "warp. Look in `tf.image`"),
    (ImportError, "from tensorflow.contrib.learn import ModelFnOps", "EstimatorSpec"),
    (ImportError, "from tensorflow.contrib import gan", "tf.contrib.gan. Use the `tensorflow-gan`"),
    (ImportError, "import tensorflow.contrib.gan.python", "tensorflow-gan"),
    (ImportError, "from tensorflow.contrib.slim.nets.vgg import vgg_17", "slim.nets.vgg.vgg_17"),
]:
    with pytest.raises(kind, match=message):
        exec(statement)
"""


@pytest.mark.fresh_python
@pytest.mark.every_tensorflow
def test_imports_are_lazy_and_an_absent_name_says_what_to_use():
    run(sys.executable, "-c", PROGRAM)


def test_the_page_lists_the_table():
    text = PAGE.read_text()
    assert text.endswith(page.generated()), page.MARKER
    for namespace in table.NAMESPACES.values():
        public = [each for each in [*namespace.targets, *namespace.replacements] if each[0] != "_"]
        assert [each for each in public if f"`{each}`" not in text] == []


@pytest.mark.parametrize("name", table.NAMESPACES)
def test_no_name_is_listed_twice(name):
    namespace = table.NAMESPACES[name]
    supplied = [each.partition("=")[0] for each in " ".join(namespace.symbols.values()).split()]
    names = [*supplied, *" ".join(namespace.absent).split()]
    assert sorted(names) == sorted(set(names))
    assert not namespace.paths & set(namespace.replacements)


def _today(path, count=1, added=2, name=None):
    return path, count, added, name


def test_a_redeclared_function_takes_contribs_arguments_and_pickles():
    function = Redeclared(_today, {"path": "folder"}, without=["added"], count=5)
    function = pickle.loads(pickle.dumps(function))
    assert function(folder="a") == ("a", 5, 2, None)
    assert function("a", 3, "b") == ("a", 3, 2, "b")
    with pytest.raises(TypeError, match="added"):
        function("a", added=1)
