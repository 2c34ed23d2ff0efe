"""Importing this makes `trainer`, `serving` and `cloudml` resolve to estrata's own packages.

Users often call their package `trainer` too. Only estrata's own processes import this module, never
a user's script. It acts on import because Beam and Dask can only be told to import a module.
"""

import importlib.machinery
import sys
from pathlib import Path

_PACKAGES = ("trainer", "serving", "cloudml")
_ESTRATA = Path(__file__).parent.parent
# A wheel has `trainer` in the first (see setup.py), and a checkout in the second.
_FOLDERS = [str(_ESTRATA / "bundled"), str(_ESTRATA.parent)]


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _PACKAGES:
            return None
        return importlib.machinery.PathFinder.find_spec(name, _FOLDERS)


sys.meta_path.insert(0, _Finder())
