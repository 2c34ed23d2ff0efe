"""python -m benchmarks [NAME ...]: prints the tables of docs/performance.md."""

import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

NAMES = [
    "commands",
    "training",
    "speed",
    "tensorflows",
    "cluster",
    "allreduce",
    "ending",
    "startup",
    "quality",
    "bands",
    "precision",
    "intervals",
    "own_precision",
    "own_cost",
    "any_model",
    "sampler",
    "explain",
    "serving",
    "serving_memory",
    "scale",
    "clicks",
    "bucket_data",
    "retraining",
    "gate",
    "warm_start",
]


def main(names: list[str]) -> None:
    if unknown := set(names) - set(NAMES):
        sys.exit(f"No benchmark {', '.join(unknown)}. There are: {', '.join(NAMES)}.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    print(
        f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}, Python "
        f"{platform.python_version()}"
    )
    for name in names or NAMES:
        print(f"\n## {name}\n", flush=True)
        with tempfile.TemporaryDirectory(prefix="estrata-bench-") as folder:
            importlib.import_module(f"benchmarks.{name}").main(Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
