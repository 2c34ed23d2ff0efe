"""Restarts a Vertex AI replica in place: Vertex AI fails the job on exit codes 175 and 143."""

import os
import signal
import subprocess
import sys

from estrata.engines.processes import GUARD
from estrata.errors import EXIT_INTERRUPTED, EXIT_RESTART
from estrata.lifecycle import handover
from estrata.lifecycle.coordination import reports

_WATCHED = "ESTRATA_WATCHED"
_MOST_RESTARTS = 20
# A crash by SIGABRT is one of the two failures that Vertex AI retries.
_EXIT_RETRIED = 128 + signal.SIGABRT


def _is_replica() -> bool:
    if _WATCHED in os.environ or reports.VARIABLE in os.environ:  # A launcher does the same.
        return False
    return handover.MODEL_DIR in os.environ or "workerpool" in os.environ.get("CLUSTER_SPEC", "")


def _watch(command: list[str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    is_leaving = False

    def forward(*_: object) -> None:
        nonlocal is_leaving
        is_leaving = True
        if child:
            child.terminate()

    signal.signal(signal.SIGTERM, forward)
    signal.signal(signal.SIGINT, forward)
    for restarts in range(_MOST_RESTARTS + 1):
        if is_leaving:
            break
        if restarts:
            print("estrata: starting this role again.", file=sys.stderr, flush=True)
        child = subprocess.Popen(
            ["/bin/sh", "-c", GUARD, "estrata", *command],
            env=os.environ | {_WATCHED: "1"},
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        with child:
            if is_leaving:  # The signal came while the child was starting.
                child.terminate()
            code = child.wait()
        if code < 0:
            code = 128 - code
        # After SIGTERM, an error is most likely that of a program cut short.
        if code == 0 or not (is_leaving or code in (EXIT_RESTART, EXIT_INTERRUPTED)):
            return code
    print(
        f"estrata: exiting with {_EXIT_RETRIED}, so that Vertex AI starts this replica again.",
        file=sys.stderr,
    )
    return _EXIT_RETRIED


def watch_if_replica() -> None:
    """On Vertex AI, runs this process's command again as a child, and never returns."""
    if _is_replica():
        sys.exit(_watch([sys.executable, *sys.orig_argv[1:]]))
