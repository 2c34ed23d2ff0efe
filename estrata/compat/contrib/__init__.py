"""`tf.contrib`, as Estimator programs use it. `table/` says where each symbol now is."""

import importlib.util
import sys

from estrata.compat.contrib import modules


def install() -> None:
    """Lets `tensorflow.contrib` be imported. Imports neither TensorFlow nor tf-slim."""
    if modules.ROOT in sys.modules:
        return
    finder = modules.Finder()
    sys.meta_path.insert(0, finder)
    spec = finder.find_spec(modules.ROOT)
    assert spec
    # Avoid a real import: it sets `tf.contrib`, which libraries take as a sign of TensorFlow 1.
    sys.modules[modules.ROOT] = importlib.util.module_from_spec(spec)
