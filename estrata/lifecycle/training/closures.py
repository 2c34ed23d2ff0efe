"""Walks the data that Python code can reach through its closures, globals and attributes."""

import collections
import contextlib
import gc
import inspect
import io
import logging
import os
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

TABLES = (np.ndarray, pd.DataFrame, pd.Series)
_MAX_HASHED_OBJECTS, _MAX_SEARCHED_OBJECTS = 100_000, 20_000
_MAX_REFERENTS = 256
_MAX_ITEMS = 1000
_MAX_NUMBERS = 1_000_000
_LIBRARIES = {*sys.stdlib_module_names, "keras", "numpy", "pandas", "tensorflow"}
_LIBRARIES |= {"tensorflow_estimator", "tf_keras"}
_SCALARS = (str, bytes, int, float, np.number, types.NoneType)
_RANDOM_STARTS = {"_trav", "_epoch_end"}  # Random state in numpy_input_fn and pandas_input_fn.
_ROWLESS = (type, types.ModuleType, types.FrameType, tf.Graph, tf.Operation, tf.Variable)
# The state of these differs in every process.
_UNSTABLE = (
    logging.Logger,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    tf.Tensor,
    tf.compat.v1.Session,
    tf.compat.v1.estimator.Estimator,
    tf.estimator.RunConfig,
    tf.estimator.SessionRunHook,
)


def _global_names(code: types.CodeType) -> list[str]:
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _global_names(constant)
    return names


def _used_by(function: types.FunctionType) -> list[Any]:
    used: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            used.append(cell.cell_contents)
    # A library's globals hold none of the program's data.
    if function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
        used.append(function.__code__)
        used += [function.__globals__.get(name) for name in _global_names(function.__code__)]
    return used


def _walk(
    roots: Iterable[Any],
    children: Callable[[Any], Sequence[Any]],
    limit: int,
    repeated: tuple[type, ...] = (),
) -> Iterator[Any]:
    """Yields up to `limit` objects once each, breadth first, and the `repeated` types every time.

    `children` gives what an object holds, unless it is code or a TensorFlow object.
    """
    pending = collections.deque(roots)
    seen: dict[int, Any] = {}  # Keeps each object alive, so that its id is not used again.
    while pending and len(seen) < limit:
        value = pending.popleft()
        if isinstance(value, repeated):
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield value
            if isinstance(value, tf.__internal__.EagerTensor):
                pending.append(value.numpy())
            elif isinstance(value, types.FunctionType):
                pending += _used_by(value)
            elif isinstance(value, types.CodeType):
                pending += [value.co_code, value.co_consts]
            elif not isinstance(value, _ROWLESS):
                pending += children(value)


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """The objects that the roots hold, nearest first, without looking inside tables."""

    def children(value: Any) -> Sequence[Any]:
        if isinstance(value, types.GeneratorType):
            return list(inspect.getgeneratorlocals(value).values())
        return [] if isinstance(value, TABLES) else gc.get_referents(value)[:_MAX_REFERENTS]

    return _walk(roots, children, _MAX_SEARCHED_OBJECTS)


def _stable_children(value: Any) -> Sequence[Any]:
    if isinstance(value, _UNSTABLE):
        return []
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, io.IOBase):
        return [getattr(value, "name", None)]
    if isinstance(value, np.ndarray):
        numbers = value.flat[:: value.size // _MAX_NUMBERS + 1]
        return [value.shape, numbers.tolist() if value.dtype.kind in "OSU" else numbers.tobytes()]
    if isinstance(value, list | tuple):
        return [len(value), *value[:: len(value) // _MAX_ITEMS + 1]]
    if isinstance(value, set | frozenset):
        return [sorted(item for item in value if isinstance(item, str)), len(value)]
    if isinstance(value, dict):
        return [[item for item in value.items() if item[0] not in _RANDOM_STARTS]]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.GeneratorType):  # A started generator is a different input.
        return [inspect.getgeneratorstate(value), inspect.getgeneratorlocals(value)]
    if isinstance(value, tf.compat.v1.flags.FlagValues):
        return [sorted(value.flag_values_dict().items())]
    with contextlib.suppress(Exception):  # This runs the object's own code.
        return value.__reduce_ex__(4)[1:3]
    return []


def contents(roots: Sequence[Any]) -> Iterator[str | bytes]:
    """Yields the roots' data for hashing: strings as they are, and anything else as bytes.

    Large collections are sampled. A pickle would not do: it fails on generators and locks, and
    differs from one process to the next.
    """
    for value in _walk(roots, _stable_children, _MAX_HASHED_OBJECTS, _SCALARS):
        if isinstance(value, str | bytes):
            yield value
        else:
            yield (repr(value) if isinstance(value, _SCALARS) else type(value).__name__).encode()
