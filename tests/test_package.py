"""The wheel, the sdist and a git URL each give a working command, away from the checkout."""

import base64
import configparser
import functools
import json
import os
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from setuptools import find_packages
from sklearn.metrics import roc_auc_score

from estrata.lifecycle import swap
from estrata.lifecycle.coordination.ledger import Ledger
from examples.cloud_ml import make_data
from tests.servers import Server
from tests.support import ROOT, install, result_of, run, trips, write_job

PACKAGES = ("estrata", "trainer", "serving", "cloudml")


def test_every_package_has_a_contract_for_its_layers():
    """`make lint` checks the contracts, but would not notice that a new sub-package has none."""
    contracts = configparser.ConfigParser()
    contracts.read(ROOT / ".importlinter")
    held = {each["containers"] for each in contracts.values() if each.getboolean("exhaustive")}
    assert held == set(find_packages(ROOT, include=[f"{name}*" for name in PACKAGES]))


def installed(folder, source):
    """Dependencies come from this environment. benchmarks/install.sh resolves them afresh."""
    copy, site = folder / "source", folder / "site"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, copy)
    if source == "git":
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"],
        ):
            run("git", *command, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    else:
        run(sys.executable, "-m", "build", "--no-isolation", f"--{source}", copy)
        (requirement,) = (copy / "dist").iterdir()
    install(requirement, site)
    shutil.rmtree(copy)
    return site


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("wheel"), "wheel")


def beside_a_trainer(site, work):
    """Runs the installed command where the user's `trainer` is both at hand and on the path."""
    (work / "trainer").mkdir()
    (work / "trainer/__init__.py").write_text("raise SystemExit('This is the user\\'s trainer.')")
    trips(150).to_csv(work / "rows.csv", index=False)
    environment = os.environ | {"PYTHONPATH": f"{work}:{site}"}
    return functools.partial(run, site / "bin/estrata", cwd=work, env=environment)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_a_job(tmp_path, request, source):
    site = request.getfixturevalue("wheel") if source == "wheel" else installed(tmp_path, source)
    estrata = beside_a_trainer(site, tmp_path)
    estrata("init", "rows.csv", "--label", "size")
    estrata("run", "job.yaml", "--job-dir", "run", "--set=train.epochs=2")
    assert str(site) in (tmp_path / "run/logs/chief.log").read_text()
    rows = result_of(tmp_path / "run")["rows"]
    assert rows["train"] + rows["eval"] == 150
    if source == "wheel":
        estrata("push", "--job-dir", "run", "--to", "models")
        processes = "--direct_running_mode=multi_processing"
        estrata("batch-predict", "models", "rows.csv", "-o", "predicted", "--", processes)
        assert len(pd.concat(map(pd.read_csv, tmp_path.glob("predicted/*.csv")))) == 150


@pytest.mark.slow
def test_a_searchs_workers_reach_estratas_trainer(tmp_path, wheel):
    pytest.importorskip("distributed")
    from tests.trainer.search.test_search import QUICK

    estrata = beside_a_trainer(wheel, tmp_path)
    rows = trips(200)[["distance (km)", "fare"]].assign(city="one")
    write_job(tmp_path, rows, search=QUICK | {"partition": "city"})
    estrata("search", "job.yaml", "--job-dir", "found")
    assert pd.read_csv(tmp_path / "found/results.csv")["status"].tolist() == ["done"]


@pytest.mark.slow
def test_a_trainer_installed_beside_estrata_shares_no_file_with_it(tmp_path, wheel):
    site = shutil.copytree(wheel, tmp_path / "site")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "from trainer import model; print(model.__file__)"
    assert f"{site}/estrata/" in run(sys.executable, "-c", where, **options).stdout
    assert "--job " in run(sys.executable, "-m", "trainer.task", "--help", **options).stdout

    install(shutil.copytree(ROOT / "examples/cloud_ml", tmp_path / "example"), site)
    found = run(sys.executable, "-m", "estrata", "-c", where, **options).stdout
    assert found == f"{site}/trainer/model.py\n"
    task = [sys.executable, "-m", "trainer.task", "--help"]
    launched = run(site / "bin/estrata", "launch", "--no-evaluator", "--", *task, **options)
    assert "--train-files" in launched.stdout


SDIST_FILES = """
import estrata.process.own_packages, io, tarfile
from cloudml.package import build_sdist
archive = tarfile.open(fileobj=io.BytesIO(build_sdist().content))
print(*sorted(name.partition("/")[2] for name in archive.getnames()))
"""


@pytest.mark.slow
def test_what_an_installed_copy_submits_has_the_wheels_own_files(tmp_path, wheel):
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(wheel)}}
    submitted = set(run(sys.executable, "-c", SDIST_FILES, **options).stdout.split())
    code = [path for path in wheel.rglob("*") if path.suffix in (".py", ".html")]
    assert submitted == {"setup.py", *(str(path.relative_to(wheel)) for path in code)}


@pytest.mark.slow
def test_the_examples_second_week_is_compared_with_its_first_and_pushed(tmp_path, wheel):
    work = shutil.copytree(ROOT / "examples/cloud_ml", tmp_path / "work")
    path = os.pathsep.join([f"{wheel}/bin", os.path.dirname(sys.executable), os.environ["PATH"]])
    packages = f"{work}:{wheel}:{ROOT}/tests/site"
    environment = os.environ | {"PYTHONPATH": packages, "PATH": path, "ROWS": "20000"}
    for week in (1, 2):
        run("sh", "week.sh", week, cwd=work, env=environment)
    result = json.loads((work / "week-2/result.json").read_text())
    assert result["against"] == str(work / "models/fraud/1") and result["drift"] == {}
    assert {"auc", "group_auc"} <= set(result["slices"]["country"]["DE"]["changes"])
    assert "<img" in (work / "week-2/report.html").read_text()
    assert sorted(path.name for path in work.glob("models/fraud/[0-9]")) == ["1", "2"]
    assert list(pd.read_csv(work / "week-2/why.csv")) == ["base", "amount", "hour", "merchant"]


@pytest.mark.slow
def test_an_unedited_package_called_trainer_is_sampled_launched_pushed_and_served(tmp_path, wheel):
    work = shutil.copytree(ROOT / "examples/cloud_ml", tmp_path / "work")
    assert not [path for path in work.rglob("*.py") if "estrata" in path.read_text()]
    environment = os.environ | {"PYTHONPATH": f"{work}:{wheel}"}
    estrata = functools.partial(run, wheel / "bin/estrata", cwd=work, env=environment)
    make_data.main(work / "data", 20_000)

    estrata("sample", "data/eval.tfrecord", "-o", "sample", "--label", "fraud", "--size", 2000)
    task = [sys.executable, "-m", "trainer.task", "--job-dir", "run"]
    files = ["--train-files", "data/train.tfrecord", "--eval-files", "sample/*.tfrecord"]
    done = estrata("launch", "--workers", 1, "--ps", 1, "--log-dir", "logs", "--", *task, *files)
    assert swap.NOTICE in done.stdout
    ledger = Ledger(str(work / "run"))
    metrics = ledger.evaluation(ledger.evaluated_steps()[-1])
    assert 0.75 < metrics["auc/low"] < metrics["auc"] < metrics["auc/high"]

    estrata("push", "--export", "run", "--to", "models")
    estrata("predict", "models", "data/eval.tfrecord", "-o", "predicted.parquet")
    predicted = np.stack(pd.read_parquet(work / "predicted.parquet")["scores"])[:, 1]
    records = list(tf.data.TFRecordDataset(str(work / "data/eval.tfrecord")).as_numpy_iterator())
    features = [tf.train.Example.FromString(record).features.feature for record in records]
    labels = [each["fraud"].int64_list.value[0] for each in features]
    # The sample is rich in fraud, so only its weights can bring these near the whole set's.
    assert metrics["label/mean"] == pytest.approx(np.mean(labels), rel=0.2)
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels, predicted), abs=0.03)

    instances = [{"b64": base64.b64encode(record).decode()} for record in records[:5]]
    with Server(f"--model_base_path={work}/models") as server:
        _, reply = server.ask("default:predict", {"instances": instances})
    assert [row["scores"][1] for row in reply["predictions"]] == pytest.approx(predicted[:5], 1e-5)
