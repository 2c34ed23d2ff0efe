"""Runs every role of a job as a process on this machine."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from estrata.engines import machine, processes
from estrata.engines.layout import reserved_port
from estrata.engines.supervisor import Supervisor
from estrata.engines.work import Listener, Work
from estrata.errors import EXIT_INTERRUPTED, InterruptedJobError
from estrata.lifecycle.cluster import CHIEF, Role

_SAVE_SECS = 60
_UNSAVED = "The chief could not save; steps since the last checkpoint are lost."


@contextlib.contextmanager
def _recorded_signals() -> Iterator[list[int]]:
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


def run(work: Work, listener: Listener) -> None:
    layout = work.layout
    shares = machine.divide_machine(layout, len(os.sched_getaffinity(0)), machine.visible_gpus())
    with contextlib.ExitStack() as stack:
        addresses = {r: f"127.0.0.1:{stack.enter_context(reserved_port())}" for r in layout.roles}
        running = {}
        for role, share in shares.items():
            # The user's own variables win, except the list of GPUs, which has been divided.
            environment = share | layout.environment(role, addresses)
            environment["CUDA_VISIBLE_DEVICES"] = share["CUDA_VISIBLE_DEVICES"]
            on_output = listener.on_chief_output if role.is_chief else None
            child = processes.Child(work.command, environment, work.log(role), on_output)
            running[role] = stack.enter_context(child)
        listener.on_start()
        signals = stack.enter_context(_recorded_signals())
        supervisor = Supervisor(running, work.max_restarts, listener.on_event, len(running))
        while not supervisor.has_finished(Role(CHIEF)):
            if signals:
                _stop(list(running.values()), lambda: len(signals) > 1)
                if running[Role(CHIEF)].poll() not in (0, EXIT_INTERRUPTED, -signal.SIGTERM):
                    listener.on_event(_UNSAVED)
                raise InterruptedJobError(signals[0])
            listener.on_tick()
            time.sleep(0.05)
        supervisor.await_other_roles()


def _stop(children: list[processes.Child], is_signalled_again: Callable[[], bool]) -> None:
    """Sends SIGTERM, and waits for the roles to save and exit."""
    for child in children:
        child.terminate()
    deadline = time.monotonic() + _SAVE_SECS
    while (
        processes.any_running(children) and time.monotonic() < deadline and not is_signalled_again()
    ):
        time.sleep(0.05)
