"""Shares one machine's cores and GPUs between the roles."""

import os
import subprocess
from collections.abc import Sequence

from estrata.engines.layout import Layout
from estrata.lifecycle.cluster import CHIEF, WORKER, Role


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return [gpu for gpu in listed.split(",") if gpu and gpu != "-1"]
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        done = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
        return done.stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def divide_machine(layout: Layout, cores: int, gpus: Sequence[str]) -> dict[Role, dict[str, str]]:
    """The environment variables that give each role its share of the cores and GPUs."""
    trainers = [role for role in layout.roles if role.type in (CHIEF, WORKER)]
    others = len(layout.roles) - len(trainers)
    # The evaluator and the ps are mostly idle, so together they get at most a quarter.
    idle_cores = max(1, cores // 4 // max(others, 1))
    trainer_cores = max(1, (cores - idle_cores * others) // len(trainers))
    shares = {}
    for role in layout.roles:
        threads = str(trainer_cores if role in trainers else idle_cores)
        own_gpus: Sequence[str] = []
        if role in trainers and gpus:
            index = trainers.index(role)
            own_gpus = gpus[index :: len(trainers)] or [gpus[index % len(gpus)]]
        shares[role] = {
            "TF_NUM_INTRAOP_THREADS": threads,
            "OMP_NUM_THREADS": threads,
            "CUDA_VISIBLE_DEVICES": ",".join(own_gpus),
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        }
    return shares
