"""What an engine is asked to run, and the callbacks through which it reports progress."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from estrata.engines.layout import Layout
from estrata.lifecycle.cluster import Role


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
