"""Unedited Estimator programs under estrata, and under stock Estimator on TensorFlow 2.15.1.

`BENCH_PARTS` chooses among training, evaluation, ps, short and memory, and `BENCH_PROGRAMS` among
the programs. `BENCH_STOCK_PYTHON` names another Python for stock.
"""

import contextlib
import functools
import json
import math
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import programs
from benchmarks.common import REPEATS, interleaved, measure, print_table, seconds
from benchmarks.programs import ESTRATA, RESTORED, STOCK
from estrata.engines import Engine
from estrata.engines.layout import Layout
from estrata.engines.work import Listener, Work
from estrata.process.environment import variables

SIDES = (ESTRATA, STOCK)
COMPARED_STEPS, TOLERANCE = 500, 1e-5
# Programs with short steps are timed over more of them.
TIMED_STEPS = {"mlp": 5001, "keras_model": 1501, "tensorflow_1": 1501, "own_hook": 2001}
EVALUATED_ROWS = int(os.environ.get("BENCH_ROWS", "1000000"))
EVALUATED_BATCH_SIZES = {"own_ctr": 256, "recommender": 128}
EVALUATIONS = int(os.environ.get("BENCH_EVALUATIONS", "200"))
Figures = dict[str, float]


def largest_difference(model_dir: Path, other_dir: Path) -> float:
    """The largest difference between any two values of the models' last checkpoints."""
    import tensorflow as tf

    ours, theirs = (tf.train.load_checkpoint(str(each)) for each in (model_dir, other_dir))
    if ours.get_variable_to_shape_map() != theirs.get_variable_to_shape_map():
        return np.inf
    numbers = [name for name, kind in ours.get_variable_to_dtype_map().items() if kind.is_numeric]
    return np.max([np.max(abs(ours.get_tensor(x) - theirs.get_tensor(x))) for x in numbers])


def run(folder: Path, side: str, action: str, name: str, *arguments: object) -> Any:
    """Runs an action in a new model folder, which is added to what it measured."""
    data, models = programs.written(folder, [name]), tempfile.mkdtemp(dir=folder)
    return measure(*programs.command(side, action, name, data, models, *arguments)) | {
        "folder": models
    }


def in_turns(run_side: Callable[[str], Figures]) -> list[dict[str, Any]]:
    """estrata's figures and stock's. Each time is the median of its turns."""
    turns = [[run_side(side) for side in SIDES] for _ in range(REPEATS)]
    return [
        side[0] | {x: statistics.median(t[x] for t in side) for x in ("seconds", "cpu_seconds")}
        for side in zip(*turns, strict=True)
    ]


def compared(ours: float, stock: float, form: str) -> list[str]:
    return [format(ours, form), format(stock, form), f"{ours / stock:.2f}"]


def speed_cells(ours: Figures, stock: Figures) -> list[str]:
    return [
        *compared(1 / ours["seconds"], 1 / stock["seconds"], ",.0f"),
        *compared(1000 * ours["cpu_seconds"], 1000 * stock["cpu_seconds"], ".2f"),
    ]


SPEED_HEADINGS = ["steps/s", "Stock's", "Ratio", "CPU ms a step", "Stock's", "Ratio"]


def training(folder: Path, names: list[str]) -> None:
    ratios: dict[str, tuple[float, float]] = {}

    def row(name: str) -> list[str]:
        lengths = dict.fromkeys([TIMED_STEPS.get(name, COMPARED_STEPS), COMPARED_STEPS])
        ours, stock = in_turns(lambda side: run(folder, side, "train", name, *lengths))
        speed = stock["seconds"] / ours["seconds"]
        ratios[name] = (speed, ours["cpu_seconds"] / stock["cpu_seconds"])

        def difference_from(other: dict[str, Any]) -> float:
            return largest_difference(
                *(Path(x["folder"], str(COMPARED_STEPS)) for x in (ours, other))
            )

        weights = f"{(difference := difference_from(stock)):.0e}"
        if not difference <= TOLERANCE:  # Some kernels round differently in each TensorFlow.
            restored = run(folder, RESTORED, "train", name, COMPARED_STEPS)
            weights += f" ({difference_from(restored):.0e} on one TensorFlow)"
        return [f"`{name}`", *speed_cells(ours, stock), weights]

    print_table(["Program", *SPEED_HEADINGS, "Weights differ by"], map(row, names))
    groups = {"The first four": programs.SHARED, f"All {len(names)}": names}
    means = [
        [title, *(f"{statistics.geometric_mean(ratios[x][i] for x in group):.2f}" for i in (0, 1))]
        for title, group in groups.items()
        if set(group) <= set(names)
    ]
    print_table(["Geometric mean", "steps/s over stock's", "CPU time over stock's"], means)


def evaluation(folder: Path, names: list[str]) -> None:
    def row(name: str) -> list[str]:
        batches = math.ceil(EVALUATED_ROWS / EVALUATED_BATCH_SIZES[name])
        ours, stock = in_turns(lambda side: run(folder, side, "evaluate", name, batches))
        return [
            f"`{name}`",
            *compared(EVALUATED_ROWS / ours["seconds"], EVALUATED_ROWS / stock["seconds"], ",.0f"),
            *compared(ours["cpu_seconds"], stock["cpu_seconds"], ".1f"),
            f"{abs(ours['loss'] / stock['loss'] - 1):.0e}",
        ]

    headings = ["rows/s", "Stock's", "Ratio", "CPU seconds", "Stock's", "Ratio", "Loss differs by"]
    rows = (row(name) for name in names if name in EVALUATED_BATCH_SIZES)
    print_table([f"Evaluating {EVALUATED_ROWS:,} TFRecords", *headings], rows)


class _MeasuredError(Exception):
    """The stock ps never exits, so the job is ended as soon as the chief has reported."""


def ps_job(
    folder: Path, side: str, name: str, steps: int, log_every: int, **environment: str
) -> Figures:
    data, job = programs.written(folder, [name]), tempfile.mkdtemp(dir=folder)
    lines: list[str] = []

    def stop_when_measured() -> None:
        if lines and lines[-1].startswith("{"):
            raise _MeasuredError

    command = programs.command(side, "train_with_ps", name, data, job, steps, log_every)
    layout = Layout(workers=1, ps=1, evaluator=False)
    work = Work(command, layout, f"{job}/logs")
    with contextlib.suppress(_MeasuredError), variables(environment):
        Engine().launch(work, Listener(on_tick=stop_when_measured, on_chief_output=lines.append))
    return json.loads(lines[-1])


def ps(folder: Path, names: list[str]) -> None:
    def row(name: str) -> list[str]:
        ours, stock = in_turns(lambda side: ps_job(folder, side, name, 1500, 100))
        # TensorFlow logs each call if asked, which slows it, and so they are counted apart.
        logging = {"TF_CPP_VMODULE": "grpc_state=2", "TF_CPP_MIN_LOG_LEVEL": "0"}
        calls = [f"{ps_job(folder, side, name, 500, 25, **logging)['calls']:.0f}" for side in SIDES]
        sizes = [f"{side['bytes'] / 1000:,.0f}" for side in (ours, stock)]
        return [f"`{name}`", *speed_cells(ours, stock), *calls, *sizes]

    headings = [*SPEED_HEADINGS, "Calls a step", "Stock's", "kB a step", "Stock's"]
    print_table(["One ps and two trainers", *headings], map(row, names))


def short(folder: Path, names: list[str]) -> None:
    def row(name: str) -> list[str]:
        programs.written(folder, [name])
        jobs = {side: functools.partial(run, folder, side, "train", name, 20) for side in SIDES}
        timers = {side: functools.partial(seconds, job) for side, job in jobs.items()}
        ours, stock = interleaved(timers).values()
        return [f"`{name}`", f"{ours:.1f}", f"{stock:.1f}", f"{ours - stock:+.1f}"]

    print_table(["A whole job of 20 steps", "Seconds", "Stock's", "Difference"], map(row, names))


def memory(folder: Path, names: list[str]) -> None:
    def cells(style: str, side: str) -> list[str]:
        arguments = [folder, tempfile.mkdtemp(dir=folder), style, EVALUATIONS]
        sizes = np.array(measure(*programs.command(side, "memory", "in_memory", *arguments))) / 1e6
        first, last = sizes[:10].max(), sizes[-10:].max()
        return [f"{first:,.0f}", f"{last:,.0f}"]

    headings = ["Most MB in the first 10", "In the last 10", "Stock's first", "Stock's last"]
    rows = (
        [f"`{style}`", *cells(style, ESTRATA), *cells(style, STOCK)]
        for style in ("train_and_evaluate", "train, evaluate")
    )
    print_table([f"{EVALUATIONS} evaluations", *headings], rows)


def main(folder: Path) -> None:
    parts = {part.__name__: part for part in (training, evaluation, ps, short, memory)}
    # Unless programs are named, the slower parts take only these.
    typical = {"ps": ["own_ctr"], "short": ["mlp", "census", "recommender"]}
    for part in os.environ.get("BENCH_PARTS", ",".join(parts)).split(","):
        names = programs.chosen()
        if part in typical and "BENCH_PROGRAMS" not in os.environ:
            names = [name for name in names if name in typical[part]]
        parts[part](folder, names)
