"""A script's own export on a cluster, where every role may make it, and make it again."""

import os
import time
from collections.abc import Callable
from typing import Any

from tensorflow_estimator.python.estimator.export import export_lib

from estrata import storage
from estrata.lifecycle.cluster import EVALUATOR, PS, Cluster, Role
from estrata.lifecycle.roles import script


def _own_folder(base: str, cluster: Cluster) -> str:
    """An export is named by its second, and roles return together. So each has its own seconds."""
    roles = [*cluster.trainers, Role(EVALUATOR), *cluster.roles(PS)]
    second = int(time.time())
    second += (roles.index(cluster.role) - second) % len(roles)
    while storage.exists(path := os.path.join(base, str(second))):
        second += len(roles)
    return path


def export(stock: Callable[[], bytes], base: Any, cluster: Cluster) -> bytes:
    """A role that is catching up gets the export that it made then, of that time's checkpoint."""
    roles = script.training_script()
    if not (roles or cluster.addresses):
        return stock()
    folder = _own_folder(os.fsdecode(base), cluster)
    if roles:
        _, key = roles.count_call(f"export-{cluster.role}", os.fsdecode(base))
        if earlier := roles.journal.read(key).get("folder"):
            if storage.holds_model(earlier):
                return os.fsencode(earlier)
            parent, name = os.path.split(earlier)
            storage.remove(os.path.join(parent, f"temp-{name}"))
        roles.journal.write(key, folder=folder)
    name_by_time = export_lib.get_timestamped_export_dir
    export_lib.get_timestamped_export_dir = lambda _: os.fsencode(folder)
    try:
        return stock()
    finally:
        export_lib.get_timestamped_export_dir = name_by_time
