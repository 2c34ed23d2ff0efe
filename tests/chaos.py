"""Kills a random role of a running job at a random moment, and checks how the job ends.

python -m tests.chaos 30
python -m tests.chaos 10 --calls     # a loop of train() and evaluate()
python -m tests.chaos 10 --bucket    # in a network namespace with only loopback
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import tensorflow as tf

from estrata.lifecycle.coordination.ledger import Ledger
from tests import bucket as cloud_storage
from tests.clusters import EAGER_EVALUATION, Roles
from tests.support import ESTRATA, processes_using, wait_for

_MOMENTS = ["started", "step", "saved", "evaluated", "evaluating_last", "exporting"]
_MOMENTS_OF_CALLS = ["step", "evaluating", "metrics", "evaluating_last", "predicted"]


def role_processes(launcher):
    found = {}
    for child in psutil.Process(launcher.pid).children():
        with contextlib.suppress(psutil.Error):
            task = json.loads(child.environ()["TF_CONFIG"])["task"]
            found[f"{task['type']}-{task['index']}"] = child
    return found


def check_calls(job, uses_ps):
    """Each call took its steps once, and gave every trainer the same metrics, also on a restart."""
    by_call = {note["call"]: note["metrics"] for note in job.notes("metrics", "chief")}
    assert all(note["metrics"] == by_call[note["call"]] for note in job.notes("metrics"))
    assert {note["call"] for note in job.notes("metrics", "worker-0")} >= {0, 1, 2}
    steps = np.diff([0, *(by_call[call]["global_step"] for call in range(4))])
    assert set(steps) <= ({50, 51, 52} if uses_ps else {50}), steps
    assert len({tuple(note["values"]) for note in job.notes("predicted")}) == 1
    return by_call[3]


def survive(folder, seed, bucket=None, calls=False):
    """Returns what was killed, and when."""
    chance = random.Random(seed)
    mode = ["--ps", "1"] if seed % 2 else []
    moments = _MOMENTS_OF_CALLS if calls else _MOMENTS
    moment = moments[seed // 2 % len(moments)]
    delay = chance.uniform(0, 0.9)
    options = {
        "config": {"save_checkpoints_steps": 25},
        "calls": 4 if calls else 0,
        "eval_rows": 2000,
        "eval_batch_secs": 0.04,
        "eval_spec": EAGER_EVALUATION,
        "step_secs": {"chief": 0.01, "worker-0": 0.01},
    }
    if bucket:  # Slower steps, or training would end before the evaluator had looked.
        options |= {"step_secs": {"chief": 0.06, "worker-0": 0.06}, "eval_batch_secs": 0.1}
    job = Roles(folder, max_steps=200, export_secs=0.6, bucket=bucket, **options)
    command = [
        *ESTRATA,
        "launch",
        "--workers",
        "1",
        *mode,
        "--log-dir",
        folder / "logs",
        "--",
        *job.command(),
    ]
    with (
        job,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as launcher,
    ):
        try:
            job.await_note(moment)
            time.sleep(delay)
            name, victim = chance.choice(sorted(role_processes(launcher).items()))
            victim.kill()
            output, _ = launcher.communicate(timeout=200)
        finally:
            launcher.kill()
    assert launcher.returncode == 0, output
    job.check_final_export()
    assert job.variable("global_step") >= 200
    if calls:
        metrics = check_calls(job, bool(mode))
    else:
        metrics = Ledger(str(job.model_dir)).evaluation(int(job.variable("global_step")))
    assert abs(metrics["loss"] - job.true_loss(2000)) < 1e-6
    serve = tf.saved_model.load(str(job.exports()[0])).signatures["serving_default"]
    assert tf.math.is_finite(serve(x=tf.constant([1.0]), id=tf.constant([1], tf.int64))["output"])
    wait_for(lambda: not processes_using(folder), "every process to end", 5)
    return (
        f"{'ps' if mode else 'all-reduce'}: killed {name} {delay:.2f} s after the first '{moment}'"
    )


def main(jobs, *flags):
    with cloud_storage.running() if "--bucket" in flags else contextlib.nullcontext() as bucket:
        if bucket:
            bucket.latency, bucket.failures = 0.05, 0.01
            os.environ.update(bucket.environment)
        for seed in range(int(jobs)):
            with tempfile.TemporaryDirectory() as folder:
                killed = survive(Path(folder), seed, bucket, "--calls" in flags)
                print(f"seed {seed}, {killed}: one export", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
