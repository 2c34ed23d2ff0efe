"""Suggests `--tf1` when a program fails on a name that only TensorFlow 1 has."""

import builtins
import re
import sys
from types import TracebackType

from estrata.compat.tf1 import imports, written_for

# These match the error's message, because AutoGraph keeps nothing else when it re-raises.
_MISSING_NAME_PATTERNS = [
    re.compile(r"module '(?P<module>[\w.]+)' has no attribute '(?P<name>\w+)'"),
    re.compile(r"cannot import name '(?P<name>\w+)' from '(?P<module>[\w.]+)'"),
    re.compile(r"No module named '(?P<module>[\w.]+)\.(?P<name>\w+)'"),
]
# `tf.losses`, `tf.estimator` and `tf.summary` live in packages of their own.
_PACKAGES = ("keras", "tensorboard", "tensorflow", "tensorflow_estimator", "tf_keras")


def install() -> None:
    original_hook = sys.excepthook

    def show_with_hint(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        original_hook(error_type, error, traceback)
        _print_hint(error, "Run it with `python -m estrata --tf1` or `estrata launch --tf1`")

    sys.excepthook = show_with_hint
    if get_ipython := getattr(builtins, "get_ipython", None):
        remedy = "Restart the kernel, and call `estrata.use_tf1()` first"
        get_ipython().events.register(
            "post_run_cell", lambda r: _print_hint(r.error_in_exec, remedy)
        )


def _print_hint(error: BaseException | None, remedy: str) -> None:
    if not imports.Importer.is_installed and (name := _tf1_name(error)):
        print(
            f"estrata: tf.{name} is TensorFlow 1's, so this program needs that API. {remedy}.",
            file=sys.stderr,
        )


def _tf1_name(error: BaseException | None) -> str | None:
    if not isinstance(error, AttributeError | ImportError) or "tensorflow" not in sys.modules:
        return None
    for match in filter(None, (pattern.search(str(error)) for pattern in _MISSING_NAME_PATTERNS)):
        package, *parts = match["module"].split(".")
        if package not in _PACKAGES:
            continue
        # The public path is a suffix of the real one, such as tensorflow._api.v2.train.
        for start in range(max(len(parts), 1)):
            path = ".".join([*parts[start:], match["name"]])
            if written_for.only_version(path) == 1:
                return path
    return None
