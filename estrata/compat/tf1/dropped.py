"""Restores names that Python, NumPy and PyYAML have removed, and that have exact equivalents.

Only TensorFlow 1 code sees them, because other libraries detect versions by which names are
missing.
"""

import collections.abc
import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from estrata.compat.tf1 import moved, written_for

_NUMPY = {
    **{name: f"builtins:{name}" for name in ("bool", "complex", "float", "int", "object", "str")},
    **dict.fromkeys(("Inf", "Infinity", "PINF", "infty"), "numpy:inf"),
    **dict.fromkeys(("NAN", "NaN"), "numpy:nan"),
    "NINF": f"{__name__}:_NEGATIVE_INFINITY",
    "alltrue": "numpy:all",
    "asscalar": f"{__name__}:_asscalar",
    "complex_": "numpy:complex128",
    "cumproduct": "numpy:cumprod",
    "float_": "numpy:float64",
    "long": "builtins:int",
    "mat": "numpy:asmatrix",
    "math": "math",
    "product": "numpy:prod",
    "round_": "numpy:round",
    "row_stack": "numpy:vstack",
    "sometrue": "numpy:any",
    "string_": "numpy:bytes_",
    "trapz": "numpy:trapezoid",
    "unicode": "builtins:str",
    "unicode_": "numpy:str_",
}
NAMES = {
    "collections": {name: f"collections.abc:{name}" for name in collections.abc.__all__},
    "inspect": {"ArgSpec": f"{__name__}:ArgSpec", "getargspec": f"{__name__}:_getargspec"},
    "numpy": _NUMPY,
    "time": {"clock": "time:process_time"},
}
_NEGATIVE_INFINITY = float("-inf")


def install() -> None:
    for module, locations in NAMES.items():
        hook = functools.partial(
            moved.add_missing_names, locations, applies_to=written_for.is_tensorflow_1
        )
        wrapt.register_post_import_hook(hook, module)
    # These two change only calls that would otherwise raise, so all code may see them.
    wrapt.register_post_import_hook(_let_fromstring_read_bytes, "numpy")
    wrapt.register_post_import_hook(_let_yaml_load_without_a_loader, "yaml")


class ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def _getargspec(func: Callable[..., Any]) -> ArgSpec:
    spec = inspect.getfullargspec(func)
    if spec.kwonlyargs or spec.annotations:
        raise ValueError(f"{func} has keyword-only parameters or annotations: use getfullargspec.")
    return ArgSpec(*spec[:4])


def _asscalar(a: Any) -> Any:
    return a.item()


def _let_fromstring_read_bytes(numpy: ModuleType) -> None:
    original_fromstring = numpy.fromstring

    @functools.wraps(original_fromstring)
    def fromstring(
        string: Any, dtype: Any = float, count: int = -1, sep: str = "", **options: Any
    ) -> Any:
        if sep:
            return original_fromstring(string, dtype, count, sep=sep, **options)
        data = string.encode() if isinstance(string, str) else string
        return numpy.frombuffer(data, dtype, count, **options).copy()

    vars(numpy)["fromstring"] = fromstring


def _let_yaml_load_without_a_loader(yaml: ModuleType) -> None:
    original_load = yaml.load

    @functools.wraps(original_load)
    def load(stream: Any, Loader: Any = None) -> Any:
        return original_load(stream, Loader or yaml.FullLoader)  # PyYAML 5's default.

    vars(yaml)["load"] = load
