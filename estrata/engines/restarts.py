"""Restarts a Vertex AI replica in place, since exit code 175 or 143 would fail the whole job."""

import os
import signal
import subprocess
import sys

from estrata.engines.processes import guarded
from estrata.errors import EXIT_INTERRUPTED, EXIT_RESTART
from estrata.lifecycle import handover
from estrata.lifecycle.coordination import reports

_SUPERVISED = "ESTRATA_WATCHED"
_MAX_RESTARTS = 20
# A crash by SIGABRT is one of the two failures that Vertex AI retries.
_EXIT_RETRIED = 128 + signal.SIGABRT


def _is_replica() -> bool:
    if _SUPERVISED in os.environ or reports.VARIABLE in os.environ:  # Already supervised.
        return False
    return handover.MODEL_DIR in os.environ or "workerpool" in os.environ.get("CLUSTER_SPEC", "")


def _supervise(command: list[str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    is_stopping = False

    def forward(*_: object) -> None:
        nonlocal is_stopping
        is_stopping = True
        if child:
            child.terminate()

    signal.signal(signal.SIGTERM, forward)
    signal.signal(signal.SIGINT, forward)
    for restarts in range(_MAX_RESTARTS + 1):
        if is_stopping:
            break
        if restarts:
            print("estrata: starting this role again.", file=sys.stderr, flush=True)
        child = subprocess.Popen(
            guarded(command),
            env=os.environ | {_SUPERVISED: "1"},
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        with child:
            if is_stopping:  # The signal came while the child was starting.
                child.terminate()
            code = child.wait()
        if code < 0:
            code = 128 - code
        # After SIGTERM, an error is most likely caused by the signal, so it is retried too.
        if code == 0 or not (is_stopping or code in (EXIT_RESTART, EXIT_INTERRUPTED)):
            return code
    print(
        f"estrata: exiting with {_EXIT_RETRIED}, so that Vertex AI starts this replica again.",
        file=sys.stderr,
    )
    return _EXIT_RETRIED


def watch_if_replica() -> None:
    """On Vertex AI, runs this process's command again as a child, and never returns."""
    if _is_replica():
        sys.exit(_supervise([sys.executable, *sys.orig_argv[1:]]))
