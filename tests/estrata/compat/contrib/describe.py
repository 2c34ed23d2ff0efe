"""Writes the parameters or value of each named contrib symbol, as JSON. Valid on Python 3.7.

describe.py NAMES.json OUTPUT.json
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import tensorflow as tf


def _plain(value):
    """Functions and objects differ between the two, so only their presence is compared."""
    if isinstance(value, tf.DType):
        return value.name
    return value if value is None or isinstance(value, (int, float, str)) else "an object"


def _described(symbol):
    if not callable(symbol):
        return {"value": _plain(symbol)}
    function = symbol.__init__ if inspect.isclass(symbol) else symbol
    while hasattr(function, "_tf_decorator"):
        function = function._tf_decorator.decorated_target
    parameters = list(inspect.signature(function).parameters.values())
    return {
        "parameters": [
            [each.name, "required" if each.default is each.empty else _plain(each.default)]
            for each in parameters
            if each.kind == each.POSITIONAL_OR_KEYWORD and each.name != "self"
        ],
        "takes more": any(each.kind == each.VAR_KEYWORD for each in parameters),
    }


def _find(path):
    """By attribute where it can be, since 1.15 has modules that are only attributes."""
    found = tf.contrib
    for count, name in enumerate(path.split("."), 1):
        module = ".".join(["tensorflow.contrib", *path.split(".")[:count]])
        found = getattr(found, name) if hasattr(found, name) else importlib.import_module(module)
    return found


descriptions = {}
for path in json.loads(Path(sys.argv[1]).read_text()):
    try:
        symbol = _find(path)
        dir(symbol)  # A module loads its home for this.
        descriptions[path] = _described(symbol)
    except ImportError as error:
        descriptions[path] = {"error": str(error)}
Path(sys.argv[2]).write_text(json.dumps(descriptions))
