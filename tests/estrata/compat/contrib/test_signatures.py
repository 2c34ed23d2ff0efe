"""Every symbol in the table loads, and takes the calls that it took in TensorFlow 1.15."""

import json
import os
import sys
from pathlib import Path

import pytest

from estrata.compat.contrib import table
from tests.support import python_with_tensorflow, run

SCRIPT = Path(__file__).with_name("describe.py")
DIFFERENT = {
    "cluster_resolver.SlurmClusterResolver",  # It now asks Slurm for the number of GPUs.
    "data.make_batched_features_dataset",  # The default reader is the same, and spelt None.
    "eager.defun",  # The experimental options are in another order, here and in the next two.
    "eager.function",
    "tpu.InfeedQueue",
    "layers.sparse_column_with_hash_bucket",  # No hash_keys.
    "slim.sparse_column_with_hash_bucket",
}


def _paths():
    for name, namespace in table.NAMESPACES.items():
        yield from (f"{name}.{each}" for each in [*namespace.targets, *namespace.paths])
        for path, module in namespace.modules.items():
            yield from (f"{name}.{path}.{each}" for each in getattr(module, "targets", ()))


def _accepts(found, old):
    """The old parameters come first, with their defaults, and any others are optional."""
    if "parameters" not in old or "parameters" not in found:
        return found == old
    if old["takes more"] and not old["parameters"]:  # A wrapper hides them.
        return True
    shared = list(zip(found["parameters"], old["parameters"], strict=False))
    return (
        all(new == was or [new[0], "required"] == was for new, was in shared)
        and (len(shared) == len(old["parameters"]) or found["takes more"])
        and all(default != "required" for _, default in found["parameters"][len(shared) :])
    )


@pytest.mark.slow
def test_every_symbol_loads_and_has_the_signature_of_1_15(tmp_path):
    names, old, new = (tmp_path / f"{name}.json" for name in ("names", "old", "new"))
    names.write_text(json.dumps(sorted(_paths())))
    run(python_with_tensorflow("1.15"), SCRIPT, names, old, env={**os.environ, "PYTHONPATH": ""})
    run(sys.executable, "-X", "fork", "-m", "estrata", "--tf1", SCRIPT, names, new)
    old, new = json.loads(old.read_text()), json.loads(new.read_text())

    assert {path: each for path, each in new.items() if "error" in each} == {}
    compared = [path for path in old if "error" not in old[path]]  # The rest had gone by 1.15.
    assert len(compared) > 0.8 * len(new)
    different = {path for path in compared if not _accepts(new[path], old[path])}
    assert different == DIFFERENT, [(path, old[path], new[path]) for path in different - DIFFERENT]
