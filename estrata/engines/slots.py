"""Runs one role in one slot, which is a Spark task or a Ray worker, in step with the other slots.

The role gets a process of its own, because Spark and Ray reuse their processes, and a TensorFlow
server cannot be stopped.
"""

import collections
import concurrent.futures
import dataclasses
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from estrata import storage
from estrata.engines.layout import reserved_port
from estrata.engines.processes import LOG_HEADER, Child
from estrata.engines.supervisor import RoleFailedError, Supervisor
from estrata.engines.work import Listener, Work, read_result, write_request
from estrata.errors import EstrataError
from estrata.lifecycle.cluster import Role

T = TypeVar("T")
Report = dict[str, Any]
_ROUND_SECS = 0.5
_ROUNDS_TO_LEAVE = 20
_MAX_LOG_BYTES = 4 << 20


def _status(supervisor: Supervisor, role: Role) -> Report:
    try:
        return {"done": supervisor.has_finished(role)}
    except RoleFailedError as error:
        return {"done": True, "failure": error.args}


def _log_tail(log: str) -> bytes:
    with open(log, "rb") as file:
        file.readline(len(LOG_HEADER) + 100)
        cut = max(0, os.path.getsize(log) - file.tell() - _MAX_LOG_BYTES)
        file.seek(cut, os.SEEK_CUR)
        return (b"estrata: %d bytes left out\n" % cut if cut else b"") + file.read()


def _shared_folder_error(
    work: Work, host: str, all_gather: Callable[[str], Sequence[str]]
) -> str | None:
    folder = work.shared_folder
    if not folder or storage.is_remote(folder):
        return None
    # The driver has created the logs there. A node's own folder of that name would lack them.
    is_here = os.path.exists(work.log(work.layout.roles[0]))
    lacking = sorted(set(filter(None, all_gather("" if is_here else host))))
    if not lacking:
        return None
    return (
        f"{folder} is not shared with {', '.join(lacking)}. On a cluster, use a gs:// folder or a "
        "path that every node mounts."
    )


def run_slot(
    work: Work,
    index: int,
    host: str,
    all_gather: Callable[[str], Sequence[str]],
    on_round: Callable[[str | None, bool], None] = lambda model_dir, is_ending: None,
) -> Report:
    """Runs a role to its end. A failure is returned, so that the engine does not retry a bug."""
    if refusal := _shared_folder_error(work, host, all_gather):
        return {"refusal": refusal}
    role = work.layout.roles[index]
    output = collections.deque[str](maxlen=1000)
    events: list[str] = []
    with reserved_port(host) as port, tempfile.TemporaryDirectory(prefix="estrata-") as scratch:
        addresses = dict(zip(work.layout.roles, all_gather(f"{host}:{port}"), strict=True))
        environment = work.layout.environment(role, addresses) | dict(work.environment)
        command = [sys.executable if word == work.python else word for word in work.command]
        if work.function:
            command.append(write_request(scratch, work.function))
        folder = work.folder if os.path.isdir(work.folder) else None
        reaches_driver = os.path.exists(work.log(role))
        log = work.log(role) if reaches_driver else os.path.join(scratch, "log")
        with Child(command, environment, log, output.append, folder) as child:
            supervisor = Supervisor({role: child}, work, events.append)
            rounds_left = _ROUNDS_TO_LEAVE
            while rounds_left:
                time.sleep(_ROUND_SECS)
                report = _status(supervisor, role) | {"model_dir": child.report().model_dir}
                statuses = [json.loads(text) for text in all_gather(json.dumps(report))]
                on_round(statuses[0]["model_dir"], statuses[0]["done"])
                if all(s["done"] for s in statuses) or any("failure" in s for s in statuses):
                    break
                if statuses[0]["done"]:
                    rounds_left -= 1
        if role.is_chief and work.function and report["done"] and "failure" not in report:
            report["result"] = read_result(scratch)
        if not reaches_driver:
            report["log"] = _log_tail(log)
    return report | {"output": list(output), "events": events}


def relay_reports(reports: Sequence[Report], logs: Sequence[str], listener: Listener) -> None:
    """On the driver, passes on the slots' logs, events and output, or raises a role's failure."""
    if "refusal" in reports[0]:
        raise EstrataError(reports[0]["refusal"])
    failures = []
    for report, log in zip(reports, logs, strict=True):
        if "log" in report:  # The role's node could not write to the driver's log.
            with open(log, "ab") as file:
                file.write(report["log"])
        for event in report["events"]:
            listener.on_event(event)
        if "failure" in report:
            failures.append(dataclasses.replace(RoleFailedError(*report["failure"]), log=log))
    if failures:
        raise min(failures, key=lambda failure: failure.is_caused_by_peer)
    if listener.on_chief_output:
        for line in reports[0]["output"]:
            listener.on_chief_output(line)


def run_with_ticks(
    action: Callable[[], T], on_tick: Callable[[], None], cancel: Callable[[], None]
) -> T:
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
