"""Runs many scripts in one process, since importing TensorFlow costs more than most of them.

python -m tests.estrata.differential.side stock|estrata FOLDER SCRIPT ...

A script is `module.function` here, or the path of a file, of which what it prints is recorded.
"""

import contextlib
import importlib
import io
import os
import pickle
import runpy
import sys
import traceback

if sys.argv[1] == "estrata":  # Stock's side has nothing of estrata's.
    import estrata
    from estrata.lifecycle import swap

import tensorflow as tf

from tests.estrata.differential.kit import Run


def run_function(side, name, folder):
    module, function = name.split(".")
    run = Run((tf.estimator if side == "stock" else estrata).train_and_evaluate, folder)
    getattr(importlib.import_module(f"{__package__}.{module}"), function)(run)
    return run.record()


def run_file(side, path, folder):
    sys.argv, sys.path[0] = [path, side, folder], os.path.dirname(path)
    sys.modules.pop("kit", None)  # It reads the arguments when it is imported.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(path)
    return printed.getvalue()


def main(side, base, *names):
    tf.get_logger().setLevel("ERROR")
    assert side == "estrata" or tf.__version__ == "2.15.1"
    records = {}
    first_swapped = next((name for name in names if name.startswith("methods.")), None)
    for name in names:
        if side == "estrata" and name == first_swapped:  # It cannot be undone, so these come last.
            swap.install()
        folder = os.path.join(base, os.path.basename(name))
        os.makedirs(folder)
        try:
            records[name] = (run_file if name.endswith(".py") else run_function)(side, name, folder)
        except Exception:
            records[name] = RuntimeError(f"{side}: {traceback.format_exc()}")
    with open(os.path.join(base, "records.pickle"), "wb") as file:
        pickle.dump(records, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
