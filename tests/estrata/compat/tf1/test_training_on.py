"""A checkpoint of the real TensorFlow 1.15 trains on under `--tf1` as it does under 1.15."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.support import python_with_tensorflow, run

SCRIPT = Path(__file__).parent / "programs/train_on.py"


def weights(checkpoint):
    reader = tf.train.load_checkpoint(str(checkpoint))
    types = reader.get_variable_to_dtype_map()
    return {name: reader.get_tensor(name) for name in types if types[name] != tf.string}


def check(folder):
    old, new = (json.loads((folder / f"{side}.json").read_text()) for side in ("1.15", "estrata"))
    for result in (old, new):
        assert isinstance(result, dict), result  # Or else it is a traceback.
    assert new == pytest.approx(old, abs=1e-4)
    start, old, new = (weights(folder / side) for side in ("start", "1.15", "estrata"))
    assert new.keys() == old.keys()
    assert old.pop("global_step") == new["global_step"] > start["global_step"]
    assert max(np.abs(old[name] - start[name]).max() for name in old) > 0.01
    for name in old:
        np.testing.assert_allclose(new[name], old[name], rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_programs_reach_the_metrics_and_weights_of_1_15(tmp_path, subtests):
    run(python_with_tensorflow("1.15"), SCRIPT, tmp_path, "1.15")
    run(sys.executable, "-m", "estrata", "--tf1", SCRIPT, tmp_path, "estrata")
    folders = sorted(tmp_path.iterdir())
    assert len(folders) >= 10
    for folder in folders:
        with subtests.test(folder.name):
            check(folder)
