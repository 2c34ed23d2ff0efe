"""Data and process helpers shared by the tests."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import yaml

from estrata.data.arrow_files import read_parquet
from trainer.data.manifest import Prepared
from trainer.job import load_job
from trainer.runs.folder import JobFolder

ROOT = Path(__file__).parent.parent
ESTRATA = [sys.executable, "-m", "trainer.commands"]
ADULT_COLUMNS = [
    "age",
    "workclass",
    "fnlwgt",
    "education",
    "education_num",
    "marital_status",
    "occupation",
    "relationship",
    "race",
    "sex",
    "capital_gain",
    "capital_loss",
    "hours_per_week",
    "native_country",
    "income",
]


def shared(*parts):
    if not os.environ.get("ESTRATA_TEST_DATA"):
        pytest.skip("ESTRATA_TEST_DATA does not name the folder of public data")
    return Path(os.environ["ESTRATA_TEST_DATA"], *parts).resolve()


def python_with_tensorflow(version):
    if not (python := ROOT / f".venv/tensorflow-{version}/bin/python").exists():
        pytest.skip(f"`make test-slow` makes the environment with TensorFlow {version}")
    return python


def run(*command, check=True, timeout=480, env=None, **options):
    env = dict(os.environ if env is None else env)
    env.pop("TF2_BEHAVIOR", None)  # Importing TensorFlow 2 sets it, and 1.15 would obey it.
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=timeout, env=env, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def install(requirement, target, python=sys.executable):
    """Installs the package alone, with no index: its dependencies come from this environment."""
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(python, "-m", "pip", "install", *offline, "--target", target, requirement)


def estrata(*arguments, **options):
    """`-X fork` asks for tests/site/fork_server.py, unless the test is marked `fresh_python`."""
    return run(sys.executable, "-X", "fork", *ESTRATA[1:], *arguments, **options)


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def processes_using(folder):
    """Live processes whose command line names a folder."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "status"])
        if process.info["status"] != psutil.STATUS_ZOMBIE
        and any(str(folder) in part for part in process.info["cmdline"] or [])
    ]


def logged(log):
    """What a role printed, without the line that opens its log."""
    return log.read_text().partition("\n")[2]


def trips(rows, seed=0):
    """Every kind of column, with gaps, and labels that depend on each."""
    random = np.random.default_rng(seed)
    start = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 90 * 86400, rows), "s")
    frame = pd.DataFrame(
        {
            "id": [f"{seed}{i:06d}" for i in range(rows)],
            "distance (km)": random.gamma(2, 2, rows).round(2),
            "zone/área": random.choice(
                ["north", "south", "east", "west"], rows, p=[0.5, 0.3, 0.15, 0.05]
            ),
            "shared": random.random(rows) < 0.3,
            "start": start,
        }
    )
    signal = (
        2 * frame["distance (km)"]
        + 4 * (frame["zone/área"] == "south")
        - 3 * frame["shared"]
        + 5 * (start.hour >= 18)
    )
    frame["fare"] = (signal + random.normal(0, 1, rows)).round(2)
    frame["minutes"] = (100 * frame["distance (km)"] + random.normal(0, 20, rows)).round(1)
    frame["tipped"] = np.where(signal + random.normal(0, 2, rows) > 10, "Yes!", "no")
    frame["size"] = pd.cut(frame["fare"], [-99, 6, 12, 999], labels=["S", "M", "L"]).astype(str)
    for name in ("distance (km)", "zone/área", "shared", "start"):
        frame[name] = frame[name].mask(random.random(rows) < 0.02)
    return frame


FEATURES = ["distance (km)", "zone/área", "shared", "start"]


def write_job(folder, frame=None, label="fare", evaluation=None, data=None, **sections):
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"train": "train.csv", "label": label}
    if frame is not None:
        frame.to_csv(folder / "train.csv", index=False)
        if set(FEATURES) <= set(frame):
            settings |= {"features": FEATURES, "key": "id"}
    if evaluation is not None:
        evaluation.to_csv(folder / "eval.csv", index=False)
        settings["eval"] = "eval.csv"
    (folder / "job.yaml").write_text(yaml.safe_dump({"data": settings | (data or {}), **sections}))
    return folder / "job.yaml"


def public_job(name, folder):
    data = {
        "adult": lambda: {
            "train": str(shared("data/adult-train.csv")),
            "eval": str(shared("data/adult-test.csv")),
            "label": "income",
            "columns": ADULT_COLUMNS,
            "label_map": {"<=50K.": "<=50K", ">50K.": ">50K"},
        },
        "penguins": lambda: {"train": str(shared("data/penguins.csv")), "label": "species"},
        "taxis": lambda: {
            "train": str(shared("data/taxis.csv")),
            "label": "fare",
            "ignore": ["tip", "tolls", "total"],
        },
        "chicago": lambda: {
            "train": str(shared("data/chicago-taxi.csv")),
            "label": "fare",
            "ignore": ["tips"],
        },
        "soil": lambda: {
            "train": str(shared("data/soil-backscatter.parquet")),
            "label": ["sig", "slop", "curv"],
        },
    }
    if name == "flights":
        from examples.flights import write_demo

        return write_demo(folder)
    # The peers' figures for these tables are of random splits.
    return write_job(folder, data=data[name]() | {"split": "random"})


def prepare(job_file, job_dir=None, overrides=(), beam=()):
    job = load_job(str(job_file), overrides)
    folder = JobFolder(job, str(job_dir or job_file.parent / "run"), beam_arguments=beam)
    with folder.owned():
        folder.reconcile()
        return folder.prepare()


def eval_rows(job_dir):
    prepared = Prepared(str(job_dir))
    files = range(prepared.require_manifest().eval_files)
    return pd.concat(
        [read_parquet(prepared.eval_file(i)).to_pandas() for i in files], ignore_index=True
    )


def result_of(job_dir):
    return json.loads((job_dir / "result.json").read_text())


def export_of(job_dir):
    return job_dir / result_of(job_dir)["export_dir"]


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.stat().st_size)
        for path in folder.rglob("*")
        if path.is_file()
    }
