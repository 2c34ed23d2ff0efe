"""The wheel, the sdist and a git URL each give a working command, away from the checkout."""

import configparser
import os
import shutil
import sys

import pytest
from setuptools import find_packages

from tests.support import ROOT, install, result_of, run, trips

PACKAGES = ("estrata", "trainer", "serving", "cloudml")


def test_every_package_has_a_contract_for_its_layers():
    """`make lint` checks the contracts, but would not notice that a new sub-package has none."""
    contracts = configparser.ConfigParser()
    contracts.read(ROOT / ".importlinter")
    held = {each["containers"] for each in contracts.values() if each.getboolean("exhaustive")}
    assert held == set(find_packages(ROOT, include=[f"{name}*" for name in PACKAGES]))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_a_job(tmp_path, source):
    """Dependencies come from this environment. benchmarks/install.sh resolves them afresh."""
    copy = tmp_path / "source"
    site = tmp_path / "site"
    work = tmp_path / "work"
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
    (work / "trainer").mkdir(parents=True)
    (work / "trainer/__init__.py").write_text(
        "raise SystemExit('The user has a package called trainer too.')"
    )
    trips(150).to_csv(work / "rows.csv", index=False)
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    run(site / "bin/estrata", "init", "rows.csv", "--label", "size", **options)
    run(site / "bin/estrata", "run", "job.yaml", "--job-dir", "run", **options)
    assert str(site) in (work / "run/logs/chief.log").read_text()
    assert result_of(work / "run")["rows"]["train"] == 120
