"""Runs every role of a job as a process on this machine, with a share of its cores and GPUs."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence

from estrata.engines import processes
from estrata.engines.layout import Layout, reserved_port
from estrata.engines.supervisor import Supervisor
from estrata.engines.work import Listener, Work
from estrata.errors import EXIT_INTERRUPTED, InterruptedJobError
from estrata.lifecycle.cluster import CHIEF, WORKER, Role

_SAVE_SECS = 60
_UNSAVED = "The chief could not save; steps since the last checkpoint are lost."


def _visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return [gpu for gpu in listed.split(",") if gpu and gpu != "-1"]
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        done = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
        return done.stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def divide_machine(layout: Layout, cores: int, gpus: Sequence[str]) -> dict[Role, dict[str, str]]:
    """The environment variables that give each role its share of the cores and GPUs."""
    trainers = [role for role in layout.roles if role.type in (CHIEF, WORKER)]
    others = len(layout.roles) - len(trainers)
    # The evaluator and the ps are mostly idle, so together they get at most a quarter.
    idle_cores = max(1, cores // 4 // max(others, 1))
    trainer_cores = max(1, (cores - idle_cores * others) // len(trainers))
    shares = {}
    for role in layout.roles:
        threads = str(trainer_cores if role in trainers else idle_cores)
        own_gpus: Sequence[str] = []
        if role in trainers and gpus:
            index = trainers.index(role)
            own_gpus = gpus[index :: len(trainers)] or [gpus[index % len(gpus)]]
        shares[role] = {
            "TF_NUM_INTRAOP_THREADS": threads,
            "OMP_NUM_THREADS": threads,
            "CUDA_VISIBLE_DEVICES": ",".join(own_gpus),
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        }
    return shares


def _record_signals(stack: contextlib.ExitStack) -> list[int]:
    """Returns a list that collects the signals to stop, until `stack` closes."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # A signal that nohup or a shell told this process to ignore stays ignored.
        if is_main_thread and signal.getsignal(number) != signal.SIG_IGN:
            previous = signal.signal(number, lambda caught, _: received.append(caught))
            stack.callback(signal.signal, number, previous or signal.SIG_DFL)
    return received


def run(work: Work, listener: Listener) -> None:
    layout = work.layout
    shares = divide_machine(layout, len(os.sched_getaffinity(0)), _visible_gpus())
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
        signals = _record_signals(stack)
        supervisor = Supervisor(running, work, listener.on_event)
        while not supervisor.has_finished(Role(CHIEF)):
            if signals:
                for child in running.values():
                    child.send_signal(signal.SIGTERM)
                processes.await_exit(running.values(), _SAVE_SECS, lambda: len(signals) > 1)
                if running[Role(CHIEF)].poll() not in (0, EXIT_INTERRUPTED, -signal.SIGTERM):
                    listener.on_event(_UNSAVED)
                raise InterruptedJobError(signals[0])
            listener.on_tick()
            time.sleep(0.05)
        supervisor.await_other_roles()
