"""The symbols of `tf.contrib`. Each file here is a namespace, and defines `NAMESPACE`."""

import importlib
import pkgutil

from estrata.compat.contrib.namespace import Namespace

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))

TOP = Namespace(otherwise="`tf.compat.v1`")


def namespace(name: str) -> Namespace:
    return importlib.import_module(f"{__name__}.{name}").NAMESPACE
