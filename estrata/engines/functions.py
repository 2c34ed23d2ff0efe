"""Sends a pickled function to a role's process, and the chief's result back."""

import os
import pickle
import sys

from estrata import storage
from estrata.lifecycle import cluster


def write_request(folder: str, function: bytes) -> str:
    storage.write_bytes(os.path.join(folder, "request"), pickle.dumps((sys.path, function)))
    return folder


def read_result(folder: str) -> bytes:
    return storage.read_bytes(os.path.join(folder, "result"))


def main() -> None:
    import cloudpickle

    folder = sys.argv.pop()
    path, function = pickle.loads(storage.read_bytes(os.path.join(folder, "request")))
    # The function may refer to its caller's modules, such as a `trainer` that is not estrata's.
    sys.path[1:1] = path
    result = pickle.loads(function)()
    if cluster.is_chief():
        storage.write_bytes(os.path.join(folder, "result"), cloudpickle.dumps(result))
