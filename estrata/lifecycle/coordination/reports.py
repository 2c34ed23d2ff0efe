"""What a role tells the launcher that started it, in a file that the launcher names."""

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
    explanation: str | None = None  # Says all that the user needs, in place of the log.
    is_caused_by_peer: bool = False  # The role failed only because another had.


@contextlib.contextmanager
def reserved_file() -> Iterator[str]:
    """Takes its space now, so that a role can still report a full disk."""
    with tempfile.NamedTemporaryFile(prefix="estrata-report-", buffering=0) as file:
        file.write(b"{}".ljust(_RESERVED_BYTES))
        yield file.name


def read(path: str) -> Report:
    return Report(**storage.read_json(path) or {})


def _update(**changes: Any) -> None:
    if path := os.environ.get(VARIABLE):
        text = json.dumps(read(path)._asdict() | changes)
        # A report that cannot be written must not hide the error, which the log also has.
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            file.write(text.encode().ljust(os.path.getsize(path)))


def notify(message: str) -> None:
    """Has the launcher show a message that should not be lost in a log."""
    if path := os.environ.get(VARIABLE):
        _update(notices=[*read(path).notices, message])


@functools.cache
def warn_once(message: str) -> None:
    """Says something once, in the log and through the launcher."""
    logging.getLogger("tensorflow").warning("%s", message)
    notify(message)


@functools.cache
def print_once(message: str, to_launcher: bool = True) -> None:
    """Says something once, however quiet a script has made TensorFlow's log."""
    print(f"estrata: {message}", file=sys.stderr, flush=True)
    if to_launcher:
        notify(message)


def report_failure(error: Exception, explanation: str | None = None) -> None:
    _update(explanation=explanation, is_caused_by_peer=isinstance(error, PeerFailedError))
