"""What an engine runs, a command or a pickled function, and its callbacks for progress."""

import dataclasses
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from estrata import storage
from estrata.engines.layout import Layout
from estrata.lifecycle.cluster import Role, is_chief


@dataclasses.dataclass(frozen=True)
class Work:
    command: Sequence[str]
    layout: Layout
    log_dir: str
    max_restarts: int = 3
    function: bytes | None = None
    shared_folder: str | None = None  # No role starts unless every node can see it.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The working folder, on nodes that have it.
    folder: str = dataclasses.field(default_factory=os.getcwd)
    python: str = sys.executable  # The driver's interpreter. Each slot substitutes its own.

    def log(self, role: Role) -> str:
        return os.path.join(self.log_dir, f"{role}.log")


class Listener(NamedTuple):
    on_start: Callable[[], None] = lambda: None
    on_tick: Callable[[], None] = lambda: None
    on_event: Callable[[str], None] = lambda message: None
    # Gets each line of the chief's standard output, which has no TensorFlow logs.
    on_chief_output: Callable[[str], None] | None = None


def write_request(folder: str, function: bytes) -> str:
    storage.write_bytes(os.path.join(folder, "request"), pickle.dumps((sys.path, function)))
    return folder


def read_result(folder: str) -> bytes:
    return storage.read_bytes(os.path.join(folder, "result"))


def run_request() -> None:
    """A role's entry point. Its last argument is the folder of `write_request`."""
    import cloudpickle

    folder = sys.argv.pop()
    path, function = pickle.loads(storage.read_bytes(os.path.join(folder, "request")))
    # The function may refer to its caller's modules, such as a `trainer` that is not estrata's.
    sys.path[1:1] = path
    result = pickle.loads(function)()
    if is_chief():
        storage.write_bytes(os.path.join(folder, "result"), cloudpickle.dumps(result))
