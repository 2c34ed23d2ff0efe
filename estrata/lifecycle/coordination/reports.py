"""Messages from a role to the launcher that started it, through a file that the launcher names."""

import contextlib
import functools
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from estrata import storage
from estrata.errors import PeerFailedError

VARIABLE = "ESTRATA_REPORT_FILE"
_RESERVED_BYTES = 16_384


class Report(NamedTuple):
    notices: Sequence[str] = ()
    explanation: str | None = None  # An error message to show in place of the role's log.
    is_caused_by_peer: bool = False  # The role failed only because another had.
    model_dir: str | None = None  # The chief's, where an engine finds the evaluations.


@contextlib.contextmanager
def reserved_file() -> Iterator[str]:
    """Creates a report file at its full size, so that a role can still report a full disk."""
    with tempfile.NamedTemporaryFile(prefix="estrata-report-", buffering=0) as file:
        file.write(b"{}".ljust(_RESERVED_BYTES))
        yield file.name


def read(path: str) -> Report:
    return Report(**storage.read_json(path) or {})


def update(**changes: Any) -> None:
    """Sets fields of this role's `Report`, if a launcher started it."""
    if path := os.environ.get(VARIABLE):
        text = json.dumps(read(path)._asdict() | changes)
        # A report that cannot be written must not hide the error, which the log also has.
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            file.write(text.encode().ljust(os.path.getsize(path)))


def notify(message: str) -> None:
    """Asks the launcher to show a message, which would be easy to miss in the role's log."""
    if path := os.environ.get(VARIABLE):
        update(notices=[*read(path).notices, message])


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning and sends it to the launcher, once for each message."""
    logging.getLogger("tensorflow").warning("%s", message)
    notify(message)


@functools.cache
def print_once(message: str, to_launcher: bool = True) -> None:
    """Prints a message once, even if the script has silenced TensorFlow's log."""
    # In one write, since a role's standard output goes to the same log.
    print(f"estrata: {message}\n", end="", file=sys.stderr, flush=True)
    if to_launcher:
        notify(message)


def report_failure(error: Exception, explanation: str | None = None) -> None:
    update(explanation=explanation, is_caused_by_peer=isinstance(error, PeerFailedError))
