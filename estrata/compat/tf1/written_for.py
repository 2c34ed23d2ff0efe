"""Decides whether a module was written for TensorFlow 1, from the names that its package uses."""

import ast
import collections
import functools
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

_TF2_PACKAGES = {
    "keras",
    "tensorboard",
    "tensorflow",
    "tensorflow_estimator",
    "tf_keras",
    "tf_slim",
}
_INSTALL_ROOT = Path(__file__).resolve().parents[3]
_INSTALLED = {"site-packages", "dist-packages"}


def is_tensorflow_1(module_globals: Mapping[str, Any]) -> bool:
    package = str(module_globals.get("__name__", "__main__")).partition(".")[0]
    if package in _TF2_PACKAGES or package == "estrata":
        return False
    main = getattr(sys.modules["__main__"], "__spec__", None)
    if package in ("__main__", main and main.name.partition(".")[0]):
        return True
    file = module_globals.get("__file__")  # The wrappers of a custom op have none.
    return file is not None and _is_tf1_package(_outermost_package(file))


@functools.cache
def _outermost_package(file: str) -> Path:
    path = Path(file).resolve()
    while (path.parent / "__init__.py").exists():
        path = path.parent
    return path


def _is_estratas_own(package: Path) -> bool:
    """In a wheel, `trainer` is inside `estrata`, and one beside it is the user's."""
    if package.parent != _INSTALL_ROOT:
        return package.parent == _INSTALL_ROOT / "estrata/bundled"
    is_wheel = (_INSTALL_ROOT / "estrata/bundled").exists()
    return package.name in ("serving", "cloudml") or (package.name == "trainer" and not is_wheel)


@functools.cache
def _is_tf1_package(package: Path) -> bool:
    if _is_estratas_own(package):
        return False
    files = package.rglob("*.py") if package.is_dir() else [package]
    used = [name for file in files for name in _names_used(file)]
    votes = collections.Counter(map(only_version, used))
    # The user's own code counts as TensorFlow 1 unless it uses only TensorFlow 2's names.
    if _INSTALLED.isdisjoint(package.parts):
        return bool(votes[1]) or not votes[2]
    # A library for both versions has a few old names behind a version check, and many in `compat`.
    return votes[1] > votes[2] + sum(name.startswith("compat.v") for name in used)


def _names_used(file: Path) -> Iterator[str]:
    """Each use of a name under `tensorflow`, without that prefix."""
    try:
        if b"tensorflow" not in (source := file.read_bytes()):
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(source)))
    except (OSError, SyntaxError, ValueError):  # Such a file cannot be imported either.
        return
    bound, imported = {}, []
    for node in nodes:
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
            for alias in node.names:
                top = alias.name.partition(".")[0]
                bound[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                bound[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                imported.append(f"{node.module}.{alias.name}")
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    inner = {node.value for node in attributes}
    for path in [*imported, *(_dotted(node, bound) for node in attributes if node not in inner)]:
        if path.startswith("tensorflow."):
            yield path.removeprefix("tensorflow.")


def _dotted(node: ast.expr, bound: Mapping[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value, bound)}.{node.attr}"
    return bound.get(node.id, "") if isinstance(node, ast.Name) else ""


def _has(module: object, path: str) -> bool:
    for name in path.split("."):
        # The remaining parts are attributes of a class or an object.
        if not isinstance(module, ModuleType):
            return True
        if not hasattr(module, name):
            return False
        module = getattr(module, name)
    return True


@functools.cache
def only_version(path: str) -> int | None:
    """1 or 2 if only that API has a name, such as `train.AdamOptimizer`. Otherwise None."""
    import tensorflow as tf

    in_v1 = path.partition(".")[0] == "contrib" or _has(tf.compat.v1, path)
    in_v2 = _has(tf.compat.v2, path) and not path.startswith("contrib")
    return None if in_v1 == in_v2 else 1 if in_v1 else 2
