"""The data that Python code can reach, in an order that is the same in every process.

A pickle would not do: it refuses generators and locks, and differs from one process to the next.
"""

import collections
import contextlib
import inspect
import io
import logging
import os
import random
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_MOST_OBJECTS = 100_000
_MOST_ITEMS = 1000
_MOST_NUMBERS = 1_000_000
_LIBRARIES = {*sys.stdlib_module_names, "keras", "numpy", "pandas", "tensorflow"}
_LIBRARIES |= {"tensorflow_estimator", "tf_keras"}
_RANDOM_STARTS = {"_trav", "_epoch_end"}  # Of a numpy_input_fn or pandas_input_fn that shuffles.
# These hold no rows, or state that differs in every process.
_OPAQUE = (
    type,
    types.ModuleType,
    logging.Logger,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    tf.Graph,
    tf.Operation,
    tf.Tensor,
    tf.Variable,
    tf.compat.v1.Session,
    tf.compat.v1.estimator.Estimator,
    tf.estimator.RunConfig,
    tf.estimator.SessionRunHook,
)


def _some(items: Any, most: int) -> Any:
    return items[:: len(items) // most + 1]


def _global_names(code: types.CodeType) -> list[str]:
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _global_names(constant)
    return names


def is_of_a_library(function: types.FunctionType) -> bool:
    """A library's globals hold none of the program's data."""
    return function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES


def _of_function(function: types.FunctionType) -> list[Any]:
    held: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            held.append(cell.cell_contents)
    if not is_of_a_library(function):
        held.append(function.__code__)
        held += [function.__globals__.get(name) for name in _global_names(function.__code__)]
    return held


def _held_by(value: Any) -> Sequence[Any]:
    if isinstance(value, tf.__internal__.EagerTensor):
        return [value.numpy()]
    if isinstance(value, _OPAQUE):
        return []
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, io.IOBase):
        return [getattr(value, "name", None)]
    if isinstance(value, np.ndarray):
        numbers = value.flat[:: value.size // _MOST_NUMBERS + 1]
        return [value.shape, numbers.tolist() if value.dtype.kind in "OSU" else numbers.tobytes()]
    if isinstance(value, list | tuple):
        return [len(value), *_some(value, _MOST_ITEMS)]
    if isinstance(value, set | frozenset):
        return [sorted(item for item in value if isinstance(item, str)), len(value)]
    if isinstance(value, dict):
        return [[item for item in value.items() if item[0] not in _RANDOM_STARTS]]
    if isinstance(value, types.FunctionType):
        return _of_function(value)
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.GeneratorType):  # One that has begun is no longer the same input.
        return [inspect.getgeneratorstate(value), inspect.getgeneratorlocals(value)]
    if isinstance(value, tf.compat.v1.flags.FlagValues):
        return [sorted(value.flag_values_dict().items())]
    with contextlib.suppress(Exception):  # This runs the object's own code.
        return value.__reduce_ex__(4)[1:3]
    return []


def contents(roots: Sequence[Any]) -> Iterator[str | bytes]:
    """Yields each text as it is, and anything else as bytes. Large collections are sampled."""
    pending = collections.deque(roots)
    seen: dict[int, Any] = {}  # Keeps each object alive, so that its id is not used again.
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.popleft()
        if isinstance(value, str | bytes):
            yield value
        elif isinstance(value, int | float | np.number | None):
            yield repr(value).encode()
        elif id(value) not in seen:
            seen[id(value)] = value
            yield type(value).__name__.encode()
            pending += _held_by(value)
