"""A plain `pip install`, with no constraints, as a new user makes it."""

import re
import shlex
import shutil
import sys

import pandas as pd
import pytest

from tests.servers import Server
from tests.support import ROOT, python_with_tensorflow, run, trips

pytestmark = [pytest.mark.slow, pytest.mark.index, pytest.mark.timeout(1200)]
UV = [sys.executable, "-m", "uv"]


def readme_commands(heading):
    """The words of each command in the first block under a heading."""
    section = (ROOT / "README.md").read_text().partition(f"\n## {heading}\n")[2]
    block = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]


def test_a_git_url_on_python_3_13_runs_both_of_the_readmes_paths(tmp_path, monkeypatch):
    run(*UV, "venv", "--python", "3.13", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(*UV, "pip", "install", "--python", python, f"git+{ROOT.as_uri()}", timeout=900)
    monkeypatch.setenv("PATH", str(python.parent), prepend=":")
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def follow(heading, folder):
        *commands, serve = readme_commands(heading)
        for command in commands:
            said = run(*command, cwd=folder).stderr
            assert not re.search("untested|tensorflow|WARNING|oneDNN", said), command
        flags = [*serve[2:-1], folder / serve[-1]]
        with Server(*flags, program=[python.parent / "estrata"]) as server:
            assert server.available() == {1}

    own = shutil.copytree(ROOT / "examples/cloud_ml", tmp_path / "own")
    run(python, "make_data.py", "data", cwd=own)
    follow("With your own Estimator", own)

    (table := tmp_path / "table").mkdir()
    trips(300).drop(columns=["size", "tipped"]).to_csv(table / "trips.csv", index=False)
    (new := trips(50, seed=1)).to_csv(table / "new-trips.csv", index=False)
    follow("With a table", table)
    assert pd.read_csv(table / "predictions.csv")["prediction"].corr(new["fare"]) > 0.9


def test_pip_keeps_the_tensorflow_2_15_of_an_environment(tmp_path):
    """On Python 3.11, where the default is the newest. Only the build's verdict is needed."""
    (site,) = python_with_tensorflow("2.15").parents[1].glob("lib/*/site-packages")
    run(*UV, "venv", "--seed", "--python", "3.11", tmp_path / "env")
    (target,) = tmp_path.glob("env/lib/*/site-packages")
    shutil.copytree(site / "tensorflow-2.15.1.dist-info", target / "tensorflow-2.15.1.dist-info")
    pip = [tmp_path / "env/bin/python", "-m", "pip"]
    run(*pip, "install", "--no-deps", f"git+{ROOT.as_uri()}")
    (required,) = re.findall("Requires: (.*)", run(*pip, "show", "estrata").stdout)
    assert "tf-keras" not in required
    (metadata,) = target.glob("estrata-*.dist-info/METADATA")
    assert 'tensorflow==2.15.1; python_version < "3.12"' in metadata.read_text()


@pytest.mark.parametrize(("asked", "numpy"), [([], "2."), (["tensorflow==2.15.1"], "1.26.")])
def test_an_environment_with_numpy_1_gets_the_numpy_that_its_tensorflow_needs(
    tmp_path, asked, numpy
):
    (held := tmp_path / "held.txt").write_text("numpy==1.26.4\n")  # uv prefers what this lists.
    (wanted := tmp_path / "wanted.txt").write_text("\n".join([str(ROOT), *asked]))
    run(*UV, "pip", "compile", "--python-version", "3.11", wanted, "--output-file", held)
    assert f"\nnumpy=={numpy}" in held.read_text()
