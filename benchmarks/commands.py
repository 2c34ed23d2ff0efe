"""Every command and Python entry point as a whole process, on four shapes of input.

Each is beside 0.1.0. One that 0.1.0 lacks is beside a bound: a process that imports TensorFlow
and parses the input with Arrow, or for a frame with pandas. Many files are beside the same rows
in one.
"""

import functools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.common import HERE, REPEATS, print_table, seconds
from benchmarks.environments import peer_python, released
from benchmarks.scale import trips, write_file
from tests.servers import Server
from tests.support import ESTRATA, export_of, run, write_job

_ROWS = "../rows/*.csv"
_TINY_FILES, _TINY_ROWS = 3000, 5
# A length is stated, so that both versions train one network for as many steps.
_STEPS = {"max_steps": 500}
_READ = f"import glob, pandas; rows = pandas.concat(map(pandas.read_csv, glob.glob('{_ROWS}')))"
_BOUND = f"import glob, tensorflow, pyarrow.csv as c; [*map(c.read_csv, glob.glob('{_ROWS}'))]"
_FRAME_BOUND = f"{_READ}; import tensorflow"


class Contender(NamedTuple):
    command: list[str]
    python: list[str]


class Step(NamedTuple):
    """`words` follow the command, unless they are Python. `{export}` is the run's SavedModel."""

    words: str
    is_new: bool = False
    is_python: bool = False


def _of_frames(function: str, arguments: str, is_new: bool) -> Step:
    return Step(
        f"{_READ}; from trainer import frames; frames.{function}({arguments})", is_new, True
    )


STEPS = {
    "init": Step(f"init {_ROWS} --label fare -o other.yaml"),
    "prepare": Step("prepare job.yaml --job-dir prepared"),
    "run": Step("run job.yaml --job-dir run"),
    "predict": Step(f"predict {{export}} {_ROWS} -o predictions.csv"),
    "batch-predict": Step(f"batch-predict {{export}} {_ROWS} -o predictions"),
    "evaluate --full": Step("evaluate --job-dir run --full"),
    "evaluate --data": Step(f"evaluate --job-dir run --data {_ROWS}", is_new=True),
    "drift": Step(f"drift {{export}} {_ROWS}", is_new=True),
    "sample": Step(f"sample {_ROWS} -o sample --size 1000 --label fare", is_new=True),
    "push": Step("push --job-dir run --to models --force"),
    "frames.fit": _of_frames(
        "fit", f"rows, 'fare', 'fitted', settings={{'train': {_STEPS}}}", False
    ),
    "frames.predict": _of_frames("predict", "'run', rows", True),
    "frames.evaluate": _of_frames("evaluate", "'run', rows", True),
}
# Their time does not follow the input's shape, or is a multiple of a run's.
SMALL_STEPS = {
    "push, over a live model": Step("push --job-dir fitted --to models --force"),
    "rollback": Step("rollback models"),
    "search": Step("search search.yaml --job-dir search"),
    "launch": Step(f"launch -- {sys.executable} {HERE.parent}/examples/sine.py sine"),
    "cloud spec": Step("cloud spec cloud.yaml"),
}


def write_small(folder: Path) -> None:
    trips(2000, [0]).to_pandas().to_csv(folder / "rows.csv", index=False)


def write_wide(folder: Path) -> None:
    values = np.random.default_rng(0).normal(size=(2000, 3000)).round(3)
    rows = pd.DataFrame(values).add_prefix("x").assign(fare=values[:, :10].sum(1).round(3))
    rows.to_csv(folder / "rows.csv", index=False)


def write_tiny(folder: Path, files: int) -> None:
    rows = trips(_TINY_FILES * _TINY_ROWS, [0]).to_pandas()
    for number, part in rows.groupby(rows.index * files // len(rows)):
        part.to_csv(folder / f"rows-{number:04d}.csv", index=False)


INPUTS: dict[str, Callable[[Path], None]] = {
    "small": write_small,
    "long": lambda folder: write_file(folder / "rows.csv", 0),
    "wide": write_wide,
    "many": functools.partial(write_tiny, files=_TINY_FILES),
}


def timed(*command: object, folder: Path) -> float:
    return seconds(lambda: run(*command, cwd=folder, timeout=3600))


def until_ready(contender: Contender, models: Path) -> float:
    def serve() -> None:
        with Server(f"--model_base_path={models}", program=contender.command):
            pass

    return seconds(serve)


def set_up(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    cloud = {"project": "p", "region": "us-central1", "image": "i", "output": "gs://b/runs"}
    jobs = {
        "search": {"search": {"partition": "payment", "trials": 2}},
        "cloud": {"cloud": cloud, "data": {"train": "gs://b/rows.csv"}},
        "job": {"train": _STEPS},
    }
    for name, sections in jobs.items():
        job = write_job(folder, **({"data": {"train": _ROWS}} | sections))
        job.rename(folder / f"{name}.yaml")
    return folder


def take(step: Step, contender: Contender, folder: Path) -> float:
    if step.is_python:
        return timed(*contender.python, "-c", step.words, folder=folder)
    words = [export_of(folder / "run") if w == "{export}" else w for w in step.words.split()]
    return timed(*contender.command, *words, folder=folder)


def beside_duckdb(ours: Contender, folder: Path) -> tuple[float, float]:
    """The medians of three turns, each of which starts with no earlier output."""
    shuffle = peer_python("duckdb"), HERE / "peers/duckdb_shuffle.py", _ROWS, "prepared/x.parquet"
    turns = []
    for _ in range(3):
        shutil.rmtree(folder / "prepared")
        turns.append((take(STEPS["prepare"], ours, folder), timed(*shuffle, folder=folder)))
    return tuple(np.median(turns, 0))


def one_turn(shape: str, folder: Path) -> dict[str, tuple[float, float, str]]:
    """Each step's seconds, its peer's, and which peer that is."""
    ours = Contender(ESTRATA, [sys.executable])
    theirs, name = Contender(released(), released(str(peer_python("tensorflow-2.15")))), "0.1.0"
    here, there = set_up(folder / shape / "ours"), folder / shape / "theirs"
    if shape == "many":
        theirs, name, there = ours, "one file", folder / "one/theirs"
    set_up(there)
    bounds = [timed(sys.executable, "-c", code, folder=here) for code in (_BOUND, _FRAME_BOUND)]
    found = {}
    for title, step in (STEPS | SMALL_STEPS if shape == "small" else STEPS).items():
        if step.is_new and theirs is not ours:
            found[title] = take(step, ours, here), bounds[step.is_python], "the bound"
        else:
            found[title] = take(step, ours, here), take(step, theirs, there), name
    waits = until_ready(ours, here / "models"), until_ready(theirs, there / "models")
    found["serve, until ready"] = *waits, name
    if shape == "long":
        found["prepare, beside DuckDB"] = *beside_duckdb(ours, here), "DuckDB"
    return found


def main(folder: Path) -> None:
    """`BENCH_INPUTS` chooses among the inputs, as in `small,wide`."""
    (folder / "one/rows").mkdir(parents=True)
    write_tiny(folder / "one/rows", 1)
    for shape in os.environ.get("BENCH_INPUTS", ",".join(INPUTS)).split(","):
        (folder / shape / "rows").mkdir(parents=True)
        INPUTS[shape](folder / shape / "rows")
        turns, rows = [one_turn(shape, folder) for _ in range(REPEATS)], []
        for title, (*_, peer) in turns[0].items():
            ours, theirs = np.median([turn[title][:2] for turn in turns], 0)
            rows.append([title, f"{ours:.1f}", peer, f"{theirs:.1f}", f"{ours / theirs:.2f}"])
        print_table([f"Input: {shape}", "seconds", "Peer", "its seconds", "Ratio"], rows)
        shutil.rmtree(folder / shape)
