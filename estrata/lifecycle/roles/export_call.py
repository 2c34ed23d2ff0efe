"""A script's own `export_saved_model` call, which every role may make, and repeat on restart."""

import os
import time
from collections.abc import Callable
from typing import Any

from tensorflow_estimator.python.estimator.export import export_lib

from estrata import storage
from estrata.lifecycle.cluster import EVALUATOR, PS, Cluster, Role
from estrata.lifecycle.roles import script


def _unique_folder(base: str, cluster: Cluster) -> str:
    """A timestamped folder that no other role can pick: each role has its own set of seconds."""
    roles = [*cluster.trainers, Role(EVALUATOR), *cluster.roles(PS)]
    second = int(time.time())
    second += (roles.index(cluster.role) - second) % len(roles)
    while storage.exists(path := os.path.join(base, str(second))):
        second += len(roles)
    return path


def export(stock: Callable[[], bytes], base: Any, cluster: Cluster) -> bytes:
    """Calls the stock export. A restarted role gets back the export that it made before."""
    run = script.training_script()
    if not (run or cluster.addresses):
        return stock()
    folder = _unique_folder(os.fsdecode(base), cluster)
    if run:
        _, key = run.count_call(f"export-{cluster.role}", os.fsdecode(base))
        if earlier := run.journal.read(key).get("folder"):
            if storage.holds_model(earlier):
                return os.fsencode(earlier)
            parent, name = os.path.split(earlier)
            storage.remove(os.path.join(parent, f"temp-{name}"))
        run.journal.write(key, folder=folder)
    name_by_time = export_lib.get_timestamped_export_dir
    export_lib.get_timestamped_export_dir = lambda _: os.fsencode(folder)
    try:
        return stock()
    finally:
        export_lib.get_timestamped_export_dir = name_by_time
