"""Watches the roles' processes, restarts those that were killed, and reports those that fail."""

import dataclasses
import signal
import time
from collections import Counter
from collections.abc import Callable

from estrata.engines import processes
from estrata.engines.work import Work
from estrata.errors import EXIT_RESTART, EstrataError
from estrata.lifecycle.cluster import EVALUATOR, Role

_LEAVE_SECS = 20
# A shell that wraps a role exits with 128 plus the signal that killed it.
_KILLED_IN_A_SHELL = {
    128 + signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "ABRT", "BUS", "KILL", "SEGV", "TERM")
}


@dataclasses.dataclass(eq=False)
class RoleFailedError(EstrataError):
    """A role exited with an error, or was killed too often. `output` is the end of its log.

    `explanation` and `is_caused_by_peer` are from the role's own report, if it made one.
    """

    role: str
    what: str
    log: str
    output: str
    explanation: str | None = None
    is_caused_by_peer: bool = False

    def __str__(self) -> str:
        return f"{self.role} {self.what}. The end of {self.log}:\n\n{self.output}"


def _is_error(code: int | None) -> bool:
    """Whether an exit code is a program's own error, which a restart would only repeat."""
    return code is not None and code > 0 and code not in (EXIT_RESTART, *_KILLED_IN_A_SHELL)


def _failure(role: Role, child: processes.Child, what: str) -> RoleFailedError:
    report = child.report()
    return RoleFailedError(
        str(role), what, child.log, child.tail(), report.explanation, report.is_caused_by_peer
    )


class Supervisor:
    """Restarts killed roles, a bounded number of times, and turns errors into exceptions."""

    def __init__(
        self, running: dict[Role, processes.Child], work: Work, on_event: Callable[[str], None]
    ) -> None:
        self._running, self._max_restarts, self._on_event = running, work.max_restarts, on_event
        self._max_peer_restarts = (work.max_restarts + 1) * len(work.layout.roles)
        self._kills, self._peer_restarts = Counter[Role](), Counter[Role]()

    def _raise_first_failure(self) -> None:
        # A role that only reports another's failure may exit first, so wait for the cause.
        deadline = time.monotonic() + 5
        while True:
            failed = {r: c for r, c in self._running.items() if _is_error(c.poll())}
            causes = {r: c for r, c in failed.items() if not c.report().is_caused_by_peer}
            if causes or time.monotonic() > deadline:
                role, child = next(iter((causes or failed).items()))
                raise _failure(role, child, f"exited with {child.poll()}")
            time.sleep(0.05)

    def has_finished(self, awaited: Role) -> bool:
        """Polls every role, restarting or raising as needed. True once `awaited` has ended."""
        for role, child in list(self._running.items()):
            code = child.poll()
            for notice in child.new_notices():
                self._on_event(notice)
            if code == 0 and role == awaited:
                return True
            if _is_error(code):
                self._raise_first_failure()
            elif code:
                self._restart(role, child, code)
        return awaited not in self._running

    def _restart(self, role: Role, child: processes.Child, code: int) -> None:
        if code == EXIT_RESTART:  # Not this role's fault, so it has a limit of its own.
            self._peer_restarts[role] += 1
            is_over_limit = self._peer_restarts[role] > self._max_peer_restarts
            what = "lost another trainer"
        else:
            self._kills[role] += 1
            is_over_limit = self._kills[role] > self._max_restarts
            what = f"was ended by signal {abs(code) % 128}"
        if not is_over_limit:
            self._on_event(f"{role} {what}; restarting it.")
            child.restart()
        elif role.type == EVALUATOR:
            self._on_event(f"{role} {what} again; the chief takes over its work.")
            del self._running[role]
        else:
            raise _failure(role, child, f"{what}, with no restart left")

    def await_other_roles(self) -> None:
        processes.await_exit(self._running.values(), _LEAVE_SECS)
        if any(_is_error(child.poll()) for child in self._running.values()):
            self._raise_first_failure()
