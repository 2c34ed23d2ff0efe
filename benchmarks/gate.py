"""How often `push` refuses a retrained model: an equal one, a worse one, one broken on a slice."""

import itertools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.neural_network import MLPClassifier, MLPRegressor

from benchmarks.common import print_table
from estrata.evaluation import gate, totals
from estrata.evaluation.classification import Binary
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.regression import Regression
from estrata.types import Floats

RETRAINS, SLICES, INPUTS, TRAINING_ROWS = 40, 20, 8, 20_000
SIZES = [int(size) for size in os.environ.get("BENCH_ROWS", "5000,50000,1000000").split(",")]
_ALL_KINDS_UP_TO = 100_000  # With more rows, only a false refusal can become likelier.
SEED = int(os.environ.get("BENCH_SEED", "0"))
# Each task's intercept. The rare class has about 5% of the rows.
TASKS = {"Classification": 0.0, "A rare class": -4.2, "Regression": 0.0}
KINDS = ("Equal", "10% worse", "A slice's inputs shuffled", "A slice's inputs zeroed")
Model = Callable[[Floats, Any], Floats]


def draw(task: str, count: int, rng: np.random.Generator) -> tuple[Floats, Any, Floats]:
    """Returns inputs, slices and labels."""
    x, slices = rng.normal(size=(count, INPUTS)), rng.integers(SLICES, size=count)
    signal = x @ np.linspace(0.8, 0, INPUTS) + 0.7 * x[:, 0] * x[:, 1] + 0.5 * np.sin(slices)
    if task == "Regression":
        return x, slices, signal + rng.standard_t(5, count)
    return x, slices, (rng.random(count) < expit(signal + TASKS[task])).astype(int)


def train(task: str, rng: np.random.Generator) -> Model:
    """Trains a small network on new rows, from new initial weights."""

    def features(x: Floats, slices: Any) -> Floats:
        return np.hstack([x, np.eye(SLICES)[slices]], dtype=np.float32)

    x, slices, labels = draw(task, TRAINING_ROWS, rng)
    network = (MLPRegressor if task == "Regression" else MLPClassifier)(
        hidden_layer_sizes=(16,),
        learning_rate_init=0.01,
        batch_size=500,
        max_iter=10,
        random_state=rng.integers(2**31),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        network.fit(features(x, slices), labels)
    if task == "Regression":
        return lambda x, slices: network.predict(features(x, slices))
    return lambda x, slices: network.predict_proba(features(x, slices))[:, 1]


def harmful_noise(task: str, model: Model, rng: np.random.Generator) -> float:
    """Returns the noise in its inputs that raises a model's loss by 10%."""
    x, slices, labels = draw(task, 100_000, rng)
    loss = root_mean_squared_error if task == "Regression" else log_loss
    noise, target = rng.normal(size=x.shape), 1.1 * loss(labels, model(x, slices))
    return brentq(
        lambda size: loss(labels, model(x + size * noise, slices)) - target, 0, 3, xtol=1e-3
    )


def comparisons(task: str, sizes: list[int]) -> Iterator[tuple[int, str, EvalConfig, Any]]:
    """Yields each retrain's comparison with the model before it, on new evaluation rows."""
    rng = np.random.default_rng(SEED)
    config = EvalConfig([Regression("y") if task == "Regression" else Binary("y")], ["slice"])
    models = [train(task, rng) for _ in range(RETRAINS + 1)]
    noise = harmful_noise(task, models[0], rng)
    for size in sizes:
        for live, new in itertools.pairwise(models):
            x, slices, labels = draw(task, size, rng)
            rows = pa.table({"y": labels, "slice": slices.astype(str)})
            is_broken = (slices == rng.integers(SLICES))[:, None]
            inputs = [x, x + noise * rng.normal(size=x.shape)]
            inputs += [np.where(is_broken, wrong, x) for wrong in (rng.permutation(x), 0)]
            old = {"y": live(x, slices)}
            kinds = KINDS if size <= _ALL_KINDS_UP_TO else KINDS[:1]
            for kind, given in zip(kinds, inputs, strict=False):
                sums = totals.from_rows(config, rows, {"y": new(given, slices)}, old)
                yield size, kind, config, totals.summarise(config, sums)


def main(folder: Path) -> None:
    def lines() -> Iterator[list[object]]:
        for task in TASKS:
            refused = {size: Counter[str]() for size in SIZES}
            for size, kind, config, result in comparisons(task, SIZES):
                refused[size][kind] += bool(gate.regressions(config, result))
            for size, counts in refused.items():
                yield [task, f"{size:,}", *(counts.get(kind, "") for kind in KINDS)]

    print(f"Refusals of {RETRAINS} retrains, with {SLICES} slices.\n")
    print_table(["Task", "Evaluation rows", *KINDS], lines())
