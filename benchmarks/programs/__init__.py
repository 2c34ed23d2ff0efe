"""Ordinary Estimator programs, and running one of them under stock Estimator or under estrata.

A program's `write()` puts its data in the working folder, and its `build(config)` gives an
Estimator, an input_fn and any training hooks. The first four are read from `$ESTRATA_TEST_DATA`.
"""

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.common import measure
from benchmarks.environments import peer_python

SHARED = ("mlp", "own_ctr", "census", "wide_deep")
OWN = ("images", "lstm", "keras_model", "tensorflow_1", "recommender", "own_hook")
TF1 = "tensorflow_1"
STOCK, ESTRATA = "stock", "estrata"
RESTORED = "restored"  # Stock Estimator, on estrata's TensorFlow.


def load(name: str) -> tuple[Callable[[], None], Callable[..., tuple[Any, ...]]]:
    """Returns a program's `write` and `build`."""
    if name in SHARED:
        path = Path(os.environ["ESTRATA_TEST_DATA"], "cases", "speed", "programs.py")
        names = runpy.run_path(str(path))
        return names["write"], names[name]
    module = importlib.import_module(f"benchmarks.programs.{name}")
    return module.write, module.build


def chosen() -> list[str]:
    """The programs that `BENCH_PROGRAMS` names, or else all that can be loaded."""
    known = [*(SHARED if os.environ.get("ESTRATA_TEST_DATA") else ()), *OWN]
    names = os.environ.get("BENCH_PROGRAMS", ",".join(known)).split(",")
    if unknown := set(names) - set(known):
        sys.exit(f"No program {', '.join(unknown)}. There are: {', '.join(known)}.")
    return names


def command(side: str, action: str, name: str, *arguments: object) -> list[str]:
    """The command for one of `benchmarks.programs.__main__`'s actions."""
    python = [sys.executable]
    if side == STOCK:
        python = [os.environ.get("BENCH_STOCK_PYTHON") or str(peer_python("tensorflow-2.15"))]
    if side == ESTRATA:
        python += ["-m", "estrata", *(["--tf1"] if name == TF1 else [])]
    return [*python, "-m", "benchmarks.programs", action, name, *map(str, arguments)]


def written(folder: Path, names: list[str]) -> Path:
    """Returns a folder with these programs' data. `BENCH_DATA` names one to keep between runs."""
    data = Path(os.environ.get("BENCH_DATA", folder / "data")).resolve()
    data.mkdir(parents=True, exist_ok=True)
    for name in names:
        marker = data / f"{'shared' if name in SHARED else name}.written"
        if not marker.exists():
            measure(*command(RESTORED, "write", name, data))
            marker.touch()
    return data
