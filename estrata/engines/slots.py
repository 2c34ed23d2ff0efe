"""What one slot of a Spark or Ray job does: run one role, in step with the other slots.

A role gets a process of its own, because engines reuse theirs and a TensorFlow server cannot stop.
"""

import collections
import concurrent.futures
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from estrata import storage
from estrata.cluster import Role
from estrata.coordination.ledger import MODEL_DIR_NOTE
from estrata.engines import functions
from estrata.engines.layout import reserved_port
from estrata.engines.processes import Child
from estrata.engines.supervisor import RoleFailedError, Supervisor
from estrata.engines.work import Work
from estrata.errors import EstrataError

T = TypeVar("T")
Report = dict[str, Any]
_ROUND_SECS = 0.5
_ROUNDS_TO_LEAVE = 20


def _status(supervisor: Supervisor, role: Role) -> Report:
    try:
        return {"done": supervisor.has_finished(role)}
    except RoleFailedError as error:
        return {"done": True, "failure": error.args}


def play_slot(
    work: Work,
    index: int,
    host: str,
    all_gather: Callable[[str], Sequence[str]],
    on_round: Callable[[str | None], None] = lambda model_dir: None,
) -> Report:
    """A failure is returned, not raised, so that the engine does not retry a bug in user code."""
    role = work.layout.roles[index]
    output = collections.deque[str](maxlen=1000)
    events: list[str] = []
    with reserved_port(host) as port, tempfile.TemporaryDirectory(prefix="estrata-") as scratch:
        addresses = dict(zip(work.layout.roles, all_gather(f"{host}:{port}"), strict=True))
        note = os.path.join(scratch, "model_dir.json")
        environment = work.layout.environment(role, addresses)
        environment |= {**work.environment, MODEL_DIR_NOTE: note}
        command = [sys.executable if word == work.python else word for word in work.command]
        if work.function:
            command.append(functions.write_request(scratch, work.function))
        folder = work.folder if os.path.isdir(work.folder) else None
        with Child(command, environment, work.log(role), output.append, folder) as child:
            supervisor = Supervisor({role: child}, work.max_restarts, events.append, len(addresses))
            rounds_left = _ROUNDS_TO_LEAVE
            while rounds_left:
                time.sleep(_ROUND_SECS)
                own = _status(supervisor, role) | {"model_dir": storage.read_json(note)}
                statuses = [json.loads(text) for text in all_gather(json.dumps(own))]
                on_round(statuses[0]["model_dir"])
                if all(s["done"] for s in statuses) or any("failure" in s for s in statuses):
                    break
                if statuses[0]["done"]:
                    rounds_left -= 1
        if role.is_chief and work.function and own["done"] and "failure" not in own:
            own["result"] = functions.read_result(scratch)
    return own | {"output": list(output), "events": events}


def raise_failure(reports: Sequence[Report]) -> None:
    failures = [RoleFailedError(*report["failure"]) for report in reports if "failure" in report]
    if failures:
        raise min(failures, key=lambda failure: failure.is_echo)


def ticking(action: Callable[[], T], on_tick: Callable[[], None], cancel: Callable[[], None]) -> T:
    """Runs an engine's blocking call on another thread, so that this one can show progress."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    running = pool.submit(action)
    try:
        while not concurrent.futures.wait([running], 0.1).done:
            on_tick()
    except BaseException:
        cancel()
        raise
    finally:
        pool.shutdown(wait=False)
    return running.result()


def too_few_slots(engine: str, roles: int, available: int) -> EstrataError:
    return EstrataError(
        f"The job needs {roles} {engine} slots at once, one for each role including the evaluator, "
        f"but the cluster has {available}. Use fewer workers, or a larger cluster."
    )
