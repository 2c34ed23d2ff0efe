"""Runs one program in its data's folder, and prints what it measured as JSON.

python [-m estrata] -m benchmarks.programs ACTION PROGRAM DATA [ARGUMENTS]

Under plain Python the calls are stock's: `import estrata` only restores `tf.estimator`.
"""

import importlib.metadata
import json
import logging
import os
import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import programs

if sys.argv[2] == programs.TF1 or not importlib.metadata.version("tensorflow").startswith("2.15."):
    import estrata

    if sys.argv[2] == programs.TF1:
        estrata.use_tf1()

import psutil
import tensorflow as tf

SEED = 1
Counters = dict[str, float]


class LoggedSteps(logging.Handler):
    """Reads counters whenever Estimator logs the loss, by default every 100 steps.

    A hook would cost time of its own, and would have to be called after every step.
    """

    def __init__(self, counters: Callable[[], Counters]) -> None:
        super().__init__()
        self._counters = counters
        self.marks: list[Counters] = []
        tf.get_logger().handlers = [self]
        tf.get_logger().propagate = False
        tf.get_logger().setLevel("INFO")

    def emit(self, record: logging.LogRecord) -> None:
        if logged := re.match(r"loss = \S+, step = (\d+)", record.getMessage()):
            self.marks.append({"step": int(logged[1])} | self._counters())


def per_step(marks: list[Counters]) -> Counters:
    """Each counter's growth in a step. The steps before the second mark count as start-up."""
    if len(marks) < 3:
        return {}
    first, last = marks[1], marks[-1]
    return {key: (last[key] - first[key]) / (last["step"] - first["step"]) for key in first}


def clocks() -> Counters:
    return {"seconds": time.perf_counter(), "cpu_seconds": time.process_time()}


def build(name: str, model_dir: str, **settings: Any) -> tuple[Any, ...]:
    random.seed(SEED)  # Keras's initializers, which `tf.layers` uses, draw their seeds from it.
    config = tf.estimator.RunConfig(model_dir, tf_random_seed=SEED, **settings)
    return programs.load(name)[1](config)


def train_and_evaluate(name: str, model_dir: str, steps: int, **settings: Any) -> None:
    estimator, input_fn, *hooks = build(name, model_dir, **settings)
    tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(input_fn, steps, hooks),
        tf.estimator.EvalSpec(input_fn, steps=1),
    )


def write(name: str) -> None:
    programs.load(name)[0]()


def train(name: str, folder: str, *lengths: str) -> Counters:
    """Trains a new model in `folder/STEPS` for each number of steps, and times the first."""
    timings = []
    for steps in lengths:
        logged = LoggedSteps(clocks)
        train_and_evaluate(name, os.path.join(folder, steps), int(steps))
        timings.append(per_step(logged.marks))
    return timings[0]


def evaluate(name: str, model_dir: str, batches: str) -> Counters:
    """Times a whole call of `evaluate`, with building its graph and restoring the checkpoint."""
    estimator, input_fn, *_ = build(name, model_dir)
    estimator.train(input_fn, steps=1)
    before = clocks()
    loss = float(estimator.evaluate(input_fn, steps=int(batches))["loss"])
    return {key: now - before[key] for key, now in clocks().items()} | {"loss": loss}


def train_with_ps(name: str, folder: str, steps: str, log_every: str) -> Counters:
    """One role of a job. The chief measures all roles, over the steps that both trainers share."""
    model_dir, role = Path(folder, "model"), json.loads(os.environ["TF_CONFIG"])["task"]["type"]
    Path(folder, f"{role}.pid").write_text(str(os.getpid()))

    def counters() -> Counters:
        roles = [psutil.Process(int(pid.read_text())) for pid in Path(folder).glob("*.pid")]
        logs = Path(folder, "logs").glob("*.log")
        return {
            "seconds": time.perf_counter(),
            "cpu_seconds": sum(sum(each.cpu_times()[:2]) for each in roles),
            "bytes": psutil.net_io_counters(pernic=True)["lo"].bytes_sent,
            "calls": sum(log.read_bytes().count(b"Starting call") for log in logs),
        }

    # A stock worker that finds no variables sleeps for 30 s, and would miss the job.
    is_stock = "estrata.lifecycle.swap" not in sys.modules
    while is_stock and role == "worker" and not list(model_dir.glob("graph.pbtxt")):
        time.sleep(0.1)
    marks = LoggedSteps(counters if role == "chief" else dict).marks
    settings = {"experimental_max_worker_delay_secs": 0, "log_step_count_steps": int(log_every)}
    train_and_evaluate(name, str(model_dir), int(steps), **settings)
    while len(marks) > 1 and marks[1]["step"] - marks[0]["step"] <= int(log_every):
        del marks[0]
    return per_step(marks)


def memory(name: str, model_dir: str, style: str, evaluations: str) -> list[int]:
    """The process's resident bytes at each evaluation."""
    from benchmarks.programs import in_memory

    return in_memory.resident_bytes(model_dir, style, int(evaluations))


if __name__ == "__main__":
    action, program, data, *arguments = sys.argv[1:]
    os.chdir(data)
    print(json.dumps(globals()[action](program, *arguments)), flush=True)
