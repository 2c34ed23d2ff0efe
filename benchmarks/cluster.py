"""Both distributed modes on one machine: speed beside stock, accuracy, and traffic per step."""

import contextlib
import functools
import json
import os
import sys
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import WITH_ONEDNN, interleaved, print_table
from benchmarks.estimators import fresh_model_dir
from benchmarks.training import set_up
from estrata.engines import Engine
from estrata.engines.layout import Layout
from estrata.engines.work import Listener, Work
from estrata.evaluation.metrics import linearise_all
from estrata.process.environment import variables
from tests.draws import population
from tests.support import estrata

MODES = {"ps": Layout(1, 1, evaluator=False), "all-reduce": Layout(1, 0, evaluator=False)}


class _Measured(Exception):
    """The stock ps never exits, so the job is ended as soon as the chief has reported."""


def speed(
    folder: Path, kind: str, layout: Layout, steps: int, python: str = sys.executable
) -> float:
    lines: list[str] = []

    def stop_when_measured() -> None:
        if lines and kind == "canned":
            raise _Measured

    command = [
        python,
        "-m",
        "benchmarks.estimators",
        kind,
        str(folder),
        str(fresh_model_dir(folder)),
        "256",
        str(steps),
    ]
    with contextlib.suppress(_Measured), variables(WITH_ONEDNN if kind == "estrata" else {}):
        listener = Listener(on_tick=stop_when_measured, on_chief_output=lines.append)
        Engine().launch(Work(command, layout, str(folder / "logs")), listener)
    return json.loads(lines[-1])


def traffic(folder: Path, kind: str, layout: Layout, steps: int) -> tuple[int, int]:
    """Bytes over loopback and gRPC calls, for a whole job. TensorFlow logs each call if asked."""
    for log in (folder / "logs").iterdir():
        log.unlink()
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    os.environ.update(TF_CPP_VMODULE="grpc_state=2", TF_CPP_MIN_LOG_LEVEL="0")
    speed(folder, kind, layout, steps)
    os.environ.update(TF_CPP_VMODULE="", TF_CPP_MIN_LOG_LEVEL="3")
    calls = sum(log.read_text().count("Starting call") for log in (folder / "logs").iterdir())
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before, calls


def main(folder: Path) -> None:
    set_up(folder)
    contenders = {
        "estrata, ps": ("estrata", MODES["ps"], 4000),
        "estrata, all-reduce": ("estrata", MODES["all-reduce"], 4000),
        "stock canned, ps": ("canned", MODES["ps"], 1000),
    }
    speeds = interleaved(
        {name: functools.partial(speed, folder, *job) for name, job in contenders.items()}
    )
    rows = []
    for name, (kind, layout, _) in contenders.items():
        # The difference between two lengths leaves out what a job sends only once.
        short, long = (traffic(folder, kind, layout, steps) for steps in (400, 1000))
        per_step = [f"{(long[0] - short[0]) / 600e3:,.0f}", f"{(long[1] - short[1]) / 600:.1f}"]
        rows.append(
            [
                name,
                f"{speeds[name]:,.0f}",
                f"{speeds[name] / speeds['stock canned, ps']:.1f}",
                *per_step,
            ]
        )
    print_table(
        ["Chief and one worker", "rows/s", "ratio to stock", "kB a step", "gRPC calls a step"], rows
    )

    errors = {}
    for name, options in {
        "one process": [],
        "ps": ["--workers", 1, "--ps", 1],
        "all-reduce": ["--workers", 1],
    }.items():
        estrata("run", folder / "flights.yaml", "--job-dir", folder / name, *options)
        _, evaluated, outcomes = population(folder / name)
        errors[name] = linearise_all(outcomes, np.ones(evaluated.num_rows))["rmse"].value
    print_table(
        ["Flights", "RMSE", "ratio"],
        ([name, f"{e:.2f}", f"{e / errors['one process']:.3f}"] for name, e in errors.items()),
    )
