"""tf.contrib against the real TensorFlow 1.15. run_cases.py says how to write a case."""

import ast
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from estrata.compat.contrib import table
from tests.support import python_with_tensorflow, run

HERE = Path(__file__).parent
FILES = {path.stem: ast.parse(path.read_text()) for path in sorted(HERE.glob("cases/[!_]*.py"))}
CASES = [
    f"{stem}.{node.name}"
    for stem, module in FILES.items()
    for node in module.body
    if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
]


@pytest.fixture(scope="session")
def records(request, tmp_path_factory, worker_id):
    """What 1.15 and estrata gave: one process each, for all the selected cases and test workers."""
    oracle = python_with_tensorflow("1.15")
    base = tmp_path_factory.getbasetemp()
    base = base if worker_id == "master" else base.parent
    expected, found = base / "contrib-expected.pickle", base / "contrib-found.pickle"
    here = [item for item in request.session.items if item.path.parent == HERE]
    selected = [item for item in here if "records" in item.fixturenames]
    only = ["--only", "|".join(f"^{item.callspec.id}$" for item in selected)]
    script = HERE / "run_cases.py"
    with FileLock(base / "contrib.lock"):
        if not found.exists():
            run(oracle, script, expected, *only, env={**os.environ, "PYTHONPATH": ""})
            estrata = [sys.executable, "-m", "estrata", "--tf1"]
            run(*estrata, script, found, "--expected", expected, *only)
    return pickle.loads(expected.read_bytes()), pickle.loads(found.read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_case_gives_what_tensorflow_1_15_gives(records, case):
    expected, found = (each[case] for each in records)
    assert "error" not in expected, "Under 1.15: " + expected["error"]
    assert "error" not in found, found["error"]
    assert any(name.startswith("/step/") for name in expected), "the case gives nothing"
    assert sorted(found) == sorted(expected)
    for name, wanted in expected.items():
        if isinstance(wanted["value"], float) or "float" in wanted.get("dtype", ""):
            assert {**found[name], "value": None} == {**wanted, "value": None}, name
            np.testing.assert_allclose(
                found[name]["value"], wanted["value"], rtol=1e-4, atol=1e-5, err_msg=name
            )
        elif "/static shape/" in name:  # To know more of a shape does no harm.
            assert set(found[name]["value"].split()) >= set(wanted["value"].split()), name
        else:
            assert found[name] == wanted, name


def _symbols(namespace):
    yield from namespace.targets.items()
    for module in namespace.modules.values():
        if not isinstance(module, str):
            yield from _symbols(module)


def _identifiers(module):
    """Every name, attribute and part of an import."""
    fields = ("id", "attr", "name", "module")
    values = [getattr(node, field, None) or "" for node in ast.walk(module) for field in fields]
    return {part for value in values for part in value.split(".")}


def test_every_symbol_that_estrata_wrote_has_a_case():
    files = [_identifiers(module) for module in FILES.values()]
    written = [
        (namespace, name, target)
        for namespace in table.NAMESPACES
        for name, target in _symbols(table.NAMESPACES[namespace])
        if target.home.startswith(".")
    ]
    used = {target for *names, target in written if any(set(names) <= each for each in files)}
    assert written
    assert [".".join(names) for *names, target in written if target not in used] == []
