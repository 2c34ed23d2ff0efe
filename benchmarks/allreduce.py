"""A user's Estimator on two trainers: estrata's all-reduce beside MultiWorkerMirroredStrategy."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import REPEATS, print_table
from estrata.engines import Engine
from estrata.engines.layout import Layout
from estrata.engines.work import Listener, Work

MODELS = {"mlp": "MLP", "embedding": "MLP and a 1,000,000 by 16 embedding"}
STEPS = {"mlp": "4000", "embedding": "1600"}


def speed(folder: Path, kind: str, model: str, python: str = sys.executable) -> dict[str, float]:
    lines: list[str] = []
    with tempfile.TemporaryDirectory(dir=folder) as model_dir:
        command = [python, "-m", "benchmarks.two_trainers", kind, model, model_dir, STEPS[model]]
        work = Work(command, Layout(1, 0, evaluator=False), str(folder / "logs"))
        Engine().launch(work, Listener(on_chief_output=lines.append))
    return json.loads(lines[-1])


def main(folder: Path) -> None:
    rows = []
    for model, title in MODELS.items():
        turns: dict[str, list[dict[str, float]]] = {"estrata": [], "mirrored": []}
        for _ in range(REPEATS):
            for kind, found in turns.items():
                found.append(speed(folder, kind, model))
        row = [title]
        for figure, form in (("steps_per_second", ",.0f"), ("cpu_ms", ".2f")):
            ours, stock = (statistics.median(x[figure] for x in found) for found in turns.values())
            row += [format(ours, form), format(stock, form), f"{ours / stock:.2f}"]
        rows.append(row)
    print_table(["Model", "steps/s", "Stock's", "Ratio", "CPU ms a step", "Stock's", "Ratio"], rows)
