"""What the docs tell a user to import can be imported, now and as release 0.2.0 had it."""

import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OF_0_2_0 = {
    "estrata": "Sample train_and_evaluate current_role is_chief normalise_tf_config",
    "estrata.engines": "Engine",
    "estrata.engines.ray_engine": "local_ray",
    "serving.batch": "Predict",
    "serving.client": "Client",
    "trainer.data.manifest": "ROW_ID Prepared read_parquet",
    "trainer.data.pipelines": "ReadTable",
    "trainer.data.sampler": "StratifiedSample",
    "trainer.frames": "fit evaluate predict report",
    "trainer.job": "load_job",
    "trainer.model.inputs": "sample_input_fn",
    "trainer.runs.finished": "FinishedRun",
    "trainer.task": "main",
}
# A plain `from trainer import ...` in the docs is the user's own package.
IMPORT = re.compile(
    r"^ *from ((?:estrata|serving|cloudml|trainer\.)[\w.]*) import ([\w, ]+)$", re.MULTILINE
)


def documented_names():
    names = {"estrata:use_tf1"}
    names |= {f"{module}:{name}" for module, own in OF_0_2_0.items() for name in own.split()}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]:
        for module, imported in IMPORT.findall(page.read_text()):
            names |= {f"{module}:{name.split()[0]}" for name in imported.split(",")}
    needs_an_extra = {name for name in names if name.startswith("estrata.engines.")}
    slow = [pytest.param(name, marks=pytest.mark.slow) for name in sorted(needs_an_extra)]
    return [*sorted(names - needs_an_extra), *slow]


@pytest.mark.parametrize("name", documented_names())
def test_a_documented_name_can_be_imported(name):
    assert pkgutil.resolve_name(name) is not None
