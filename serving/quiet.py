"""Imports TensorFlow without its notes on GPUs and compilers, which a client has no use for."""

import importlib
import os
import sys

_LEVEL = "TF_CPP_MIN_LOG_LEVEL"

if "tensorflow" not in sys.modules and os.environ.get(_LEVEL) != "0":
    _is_ours = _LEVEL not in os.environ
    os.environ.setdefault(_LEVEL, "3")
    with open(os.dup(2), "wb") as _stderr, open(os.devnull, "wb") as _nowhere:
        os.dup2(_nowhere.fileno(), 2)  # Some notes come before the level is read.
        try:
            importlib.import_module("tensorflow")
        finally:
            os.dup2(_stderr.fileno(), 2)
            if _is_ours:
                del os.environ[_LEVEL]  # Or the program's child processes would be silenced too.
