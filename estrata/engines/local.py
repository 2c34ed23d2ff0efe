"""Runs every role of a job as a process on this machine."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from estrata.cluster import CHIEF, EVALUATOR, PS, WORKER, Cluster, Role
from estrata.engines import processes
from estrata.errors import EXIT_INTERRUPTED, EXIT_RESTART, EstrataError

MAX_RESTARTS = 3
_SAVE_SECS = 60
_LEAVE_SECS = 20
# A shell that wraps a role exits with 128 plus the signal that killed it.
_KILLED_IN_A_SHELL = {
    128 + signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "ABRT", "BUS", "KILL", "SEGV", "TERM")
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """The roles beside the chief."""

    workers: int = 0
    ps: int = 0
    evaluator: bool = True

    def __post_init__(self) -> None:
        if self.workers < 0 or self.ps < 0:
            raise EstrataError(f"Cannot run {self.workers} workers and {self.ps} ps.")

    @property
    def roles(self) -> list[Role]:
        return [
            Role(CHIEF),
            *(Role(WORKER, i) for i in range(self.workers)),
            *(Role(PS, i) for i in range(self.ps)),
            *[Role(EVALUATOR)] * self.evaluator,
        ]

    def tf_config(self, role: Role, addresses: Mapping[Role, str]) -> str:
        by_type: dict[str, tuple[str, ...]] = {}
        for listed in self.roles:
            if listed.type != EVALUATOR:
                by_type[listed.type] = (*by_type.get(listed.type, ()), addresses[listed])
        return json.dumps(Cluster(by_type, role, self.evaluator).tf_config())


class RoleFailedError(EstrataError):
    """A role exited with an error, or was killed too often. `output` is the end of its log.

    `explanation` and `is_echo` are from the role's own report, if it made one.
    """

    def __init__(
        self,
        role: str,
        what: str,
        log: str,
        output: str,
        explanation: str | None = None,
        is_echo: bool = False,
    ) -> None:
        super().__init__(f"{role} {what}. The end of {log}:\n\n{output}")
        self.role, self.what, self.log, self.output = role, what, log, output
        self.explanation, self.is_echo = explanation, is_echo

    @property
    def fields(self) -> tuple[str, str, str, str, str | None, bool]:
        return self.role, self.what, self.log, self.output, self.explanation, self.is_echo

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self.fields


class InterruptedJobError(EstrataError):
    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped. Run the same command to resume.")
        self.exit_code = 128 + signal_number


@contextlib.contextmanager
def reserved_port(host: str = "127.0.0.1") -> Iterator[int]:
    """Holds a free port, also across restarts. A socket that never listens blocks no server."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]


def _visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return [gpu for gpu in listed.split(",") if gpu and gpu != "-1"]
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(
            query, capture_output=True, text=True, timeout=30, check=True
        ).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def divide_machine(layout: Layout, cores: int, gpus: Sequence[str]) -> dict[Role, dict[str, str]]:
    """Environment variables that keep the roles from crowding one another."""
    trainers = [role for role in layout.roles if role.type in (CHIEF, WORKER)]
    others = len(layout.roles) - len(trainers)
    # The evaluator and the ps are mostly idle, so together they get at most a quarter.
    light = max(1, cores // 4 // max(others, 1))
    heavy = max(1, (cores - light * others) // len(trainers))
    shares = {}
    for role in layout.roles:
        threads = str(heavy if role in trainers else light)
        own: Sequence[str] = []
        if role in trainers and gpus:
            place = trainers.index(role)
            own = gpus[place :: len(trainers)] or [gpus[place % len(gpus)]]
        shares[role] = {
            "TF_NUM_INTRAOP_THREADS": threads,
            "OMP_NUM_THREADS": threads,
            "CUDA_VISIBLE_DEVICES": ",".join(own),
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        }
    return shares


@contextlib.contextmanager
def _noted_signals() -> Iterator[list[int]]:
    received: list[int] = []
    on_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP] if on_main else []
    # A signal that nohup or a shell told this process to ignore stays ignored.
    numbers = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]
    previous = [signal.signal(n, lambda number, _: received.append(number)) for n in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)


def launch(
    command: Sequence[str],
    layout: Layout,
    log_dir: str,
    max_restarts: int = MAX_RESTARTS,
    on_start: Callable[[], None] = lambda: None,
    on_tick: Callable[[], None] = lambda: None,
    on_event: Callable[[str], None] = lambda message: None,
    on_chief_output: Callable[[str], None] | None = None,
) -> None:
    """Runs `command` once per role, under `TF_CONFIG`, until the chief exits.

    `on_chief_output` is given each line that the chief prints to standard output, which is the
    script's own: TensorFlow logs to standard error.

    Raises:
        RoleFailedError: A role exited with an error, or was killed more than `max_restarts` times.
        InterruptedJobError: This process was told to stop; the chief has saved a checkpoint.
    """
    shares = divide_machine(layout, len(os.sched_getaffinity(0)), _visible_gpus())
    with contextlib.ExitStack() as stack:
        addresses = {r: f"127.0.0.1:{stack.enter_context(reserved_port())}" for r in layout.roles}
        running = {}
        for role in layout.roles:
            gpus = {"CUDA_VISIBLE_DEVICES": shares[role]["CUDA_VISIBLE_DEVICES"]}
            environment = shares[role] | dict(os.environ) | gpus
            environment.pop("CLUSTER_SPEC", None)
            environment["TF_CONFIG"] = layout.tf_config(role, addresses)
            log = os.path.join(log_dir, f"{role}.log")
            running[role] = stack.enter_context(
                processes.Child(
                    command, environment, log, on_chief_output if role.is_chief else None
                )
            )
        on_start()
        signals = stack.enter_context(_noted_signals())
        supervisor = Supervisor(running, max_restarts, on_event, len(running))
        while not supervisor.has_finished(Role(CHIEF)):
            if signals:
                _stop(list(running.values()), lambda: len(signals) > 1)
                if running[Role(CHIEF)].poll() not in (0, EXIT_INTERRUPTED, -signal.SIGTERM):
                    on_event("The chief could not save; steps since the last checkpoint are lost.")
                raise InterruptedJobError(signals[0])
            on_tick()
            time.sleep(0.05)
        supervisor.let_others_leave()


def _stop(children: list[processes.Child], impatient: Callable[[], bool]) -> None:
    for child in children:
        child.terminate()
    deadline = time.monotonic() + _SAVE_SECS
    while (
        any(c.poll() is None for c in children) and time.monotonic() < deadline and not impatient()
    ):
        time.sleep(0.05)


def _is_error(code: int | None) -> bool:
    """True if the role chose to fail, so that it would fail again."""
    return code is not None and code > 0 and code not in (EXIT_RESTART, *_KILLED_IN_A_SHELL)


def _failure(role: Role, child: processes.Child, what: str) -> RoleFailedError:
    report = child.report()
    return RoleFailedError(
        str(role), what, child.log, child.tail(), report.explanation, report.is_echo
    )


class Supervisor:
    """Restarts killed roles, a bounded number of times, and turns errors into exceptions."""

    def __init__(
        self,
        running: dict[Role, processes.Child],
        max_restarts: int,
        on_event: Callable[[str], None],
        role_count: int,
    ) -> None:
        self._most_rejoins = (max_restarts + 1) * role_count
        self._running, self._max_restarts, self._on_event = running, max_restarts, on_event
        self._kills = dict.fromkeys(running, 0)
        self._rejoins = dict.fromkeys(running, 0)

    def _raise_first_failure(self) -> None:
        # Roles that merely report another's failure exit too, perhaps sooner: give it a moment.
        deadline = time.monotonic() + 5
        while True:
            failed = {r: c for r, c in self._running.items() if _is_error(c.poll())}
            causes = {r: c for r, c in failed.items() if not c.report().is_echo}
            if causes or time.monotonic() > deadline:
                role, child = next(iter((causes or failed).items()))
                raise _failure(role, child, f"exited with {child.poll()}")
            time.sleep(0.05)

    def has_finished(self, awaited: Role) -> bool:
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
            self._rejoins[role] += 1
            spent = self._rejoins[role] > self._most_rejoins
            what = "lost another trainer"
        else:
            self._kills[role] += 1
            spent = self._kills[role] > self._max_restarts
            what = f"was ended by signal {abs(code) % 128}"
        if not spent:
            self._on_event(f"{role} {what}; restarting it.")
            child.restart()
        elif role.type == EVALUATOR:
            self._on_event(f"{role} {what} again; the chief takes over its work.")
            del self._running[role]
        else:
            raise _failure(role, child, f"{what}, with no restart left")

    def let_others_leave(self) -> None:
        deadline = time.monotonic() + _LEAVE_SECS
        while any(c.poll() is None for c in self._running.values()) and time.monotonic() < deadline:
            time.sleep(0.02)
        if any(_is_error(child.poll()) for child in self._running.values()):
            self._raise_first_failure()
