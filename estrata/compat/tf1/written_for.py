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


def _is_part_of_estrata(package: Path) -> bool:
    """A wheel bundles `trainer` inside `estrata`, so there a top-level `trainer` is the user's."""
    if package.parent != _INSTALL_ROOT:
        return package.parent == _INSTALL_ROOT / "estrata/bundled"
    is_wheel = (_INSTALL_ROOT / "estrata/bundled").exists()
    return package.name in ("serving", "cloudml") or (package.name == "trainer" and not is_wheel)


@functools.cache
def _is_tf1_package(package: Path) -> bool:
    if _is_part_of_estrata(package):
        return False
    files = package.rglob("*.py") if package.is_dir() else [package]
    used_names = [name for file in files for name in _names_used(file)]
    votes = collections.Counter(map(only_version, used_names))
    # The user's own code is TensorFlow 1, unless it has 2.x-only names and no 1.x-only ones.
    if _INSTALLED.isdisjoint(package.parts):
        return bool(votes[1]) or not votes[2]
    # A library for both versions has a few old names behind a version check, and many in `compat`.
    return votes[1] > votes[2] + sum(name.startswith("compat.v") for name in used_names)


def _names_used(file: Path) -> Iterator[str]:
    """Yields each use of a name under `tensorflow`, without that prefix."""
    try:
        if b"tensorflow" not in (source := file.read_bytes()):
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(source)))
    except (OSError, SyntaxError, ValueError):  # Such a file cannot be imported either.
        return
    aliases, imported = {}, []
    for node in nodes:
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
            for alias in node.names:
                top = alias.name.partition(".")[0]
                aliases[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                aliases[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                imported.append(f"{node.module}.{alias.name}")
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    prefixes = {node.value for node in attributes}
    accessed = [_dotted_name(node, aliases) for node in attributes if node not in prefixes]
    for path in imported + accessed:
        if path.startswith("tensorflow."):
            yield path.removeprefix("tensorflow.")


def _dotted_name(node: ast.expr, aliases: Mapping[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted_name(node.value, aliases)}.{node.attr}"
    return aliases.get(node.id, "") if isinstance(node, ast.Name) else ""


def _has_path(module: object, path: str) -> bool:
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
    """Returns 1 or 2 if only that API has `path`, such as `train.AdamOptimizer`, or else None."""
    import tensorflow as tf

    in_v1 = path.partition(".")[0] == "contrib" or _has_path(tf.compat.v1, path)
    in_v2 = _has_path(tf.compat.v2, path) and not path.startswith("contrib")
    return None if in_v1 == in_v2 else 1 if in_v1 else 2
