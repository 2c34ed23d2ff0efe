"""Loads estrata's bundled `trainer` package. A wheel installs this file as `trainer.py`.

A user's package of that name takes precedence, even in the same folder, and shares no file with it.
"""

import importlib.machinery
import importlib.util
import os
import sys

if __name__ == "trainer":
    _folder = os.path.join(os.path.dirname(__file__), "estrata", "bundled")
    _spec = importlib.machinery.PathFinder.find_spec(__name__, [_folder])
    assert _spec and _spec.loader
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
