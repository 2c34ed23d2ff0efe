"""Each kind of training on the newest TensorFlow and on 2.15.1, with the same Python."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import allreduce, clicks, cluster
from benchmarks.common import WITH_ONEDNN, interleaved, measure, print_table
from benchmarks.environments import peer_python
from benchmarks.estimators import fresh_model_dir
from benchmarks.training import own_model, set_up
from tests.support import estrata


def trainings(folder: Path) -> dict[str, Callable[[str], float]]:
    """Each takes a Python, and gives rows or steps a second."""
    set_up(folder)
    clicks.write_log(log := folder / "clicks")
    estrata("prepare", log / "job.yaml", "--job-dir", log / "run")

    def flights(kind: str, batch_size: int, steps: int, python: str) -> float:
        words = [kind, folder, fresh_model_dir(folder), batch_size, steps]
        flags = WITH_ONEDNN if kind == "estrata" else {}
        return measure(python, "-m", "benchmarks.estimators", *words, **flags)

    def click_log(kind: str, python: str) -> float:
        flags = WITH_ONEDNN if kind == "estrata" else {}
        return measure(python, "-m", "benchmarks.clicks", kind, log, **flags)[0]

    def alone(python: str) -> float:
        words = ["estrata", "mlp", fresh_model_dir(folder), 4000]
        return measure(python, "-m", "benchmarks.two_trainers", *words)["steps_per_second"]

    def all_reduce(model: str, python: str) -> float:
        return allreduce.speed(folder, "estrata", model, python)["steps_per_second"]

    partial = functools.partial
    return {
        "Built-in model, batch 256": partial(flights, "estrata", 256, 6000),
        "Built-in model, batch 4,096": partial(flights, "estrata", 4096, 2000),
        "Built-in model, with a ps": partial(
            cluster.speed, folder, "estrata", cluster.MODES["ps"], 4000
        ),
        "Built-in model, click log": partial(click_log, "estrata"),
        "A job's `model_fn`": lambda python: own_model(folder, [python, "-m", "trainer.commands"]),
        "Canned `DNNRegressor`": partial(flights, "canned", 256, 500),
        "Canned wide-and-deep, click log": partial(click_log, "canned"),
        "A user's MLP, steps/s": alone,
        "The same by all-reduce, steps/s": partial(all_reduce, "mlp"),
        "With a large embedding, steps/s": partial(all_reduce, "embedding"),
    }


def main(folder: Path) -> None:
    pythons = {"newest": sys.executable, "2.15.1": str(peer_python("tensorflow-2.15"))}

    def row(title: str, train: Callable[[str], float]) -> list[str]:
        turns = {name: functools.partial(train, python) for name, python in pythons.items()}
        newest, old = interleaved(turns).values()
        return [title, f"{newest:,.0f}", f"{old:,.0f}", f"{newest / old:.2f}"]

    print_table(["rows/s", *pythons, "Ratio"], (row(*each) for each in trainings(folder).items()))
