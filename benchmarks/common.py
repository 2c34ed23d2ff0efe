"""Running contenders in turn, and printing what they measured."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
REPEATS = int(os.environ.get("BENCH_REPEATS", "3"))
WITH_ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "1"}  # As a job has it for the built-in model.


def measure(*command: Any, timeout: float = 1800, **environment: str) -> Any:
    """Runs a contender in a process of its own, and returns the JSON on its last line."""
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | environment,
        cwd=HERE.parent,
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def interleaved(contenders: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Each contender's median. Taking turns spreads the machine's slow spells over all of them."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(REPEATS)]
    return {name: statistics.median(found[name] for found in rounds) for name in contenders}


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print(flush=True)
