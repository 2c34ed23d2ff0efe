"""Under `--tf1`, names that TensorFlow, NumPy and Python have moved or dropped."""

import functools
import gzip
import http.server
import json
import struct
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from estrata.compat.tf1 import dropped, moved, private_keras
from tests.support import python_with_tensorflow, run

SCRIPT = Path(__file__).parent / "programs/old_names.py"
TF1 = (sys.executable, "-m", "estrata", "--tf1")
IMAGES = np.arange(24, dtype=np.uint8).reshape(6, 2, 2) * 10
LABELS = np.array([3, 1, 4, 5, 9, 2], np.uint8)
# Each old name in the tables, as a statement that a program might have.
IMPORTS = [
    *(f"import {module}" for module in (*moved.PACKAGES, *moved.MODULES)),
    *(f"import tensorflow.python.keras.{module}" for module in private_keras.LOCATIONS),
    *(
        f"from {prefix}{module} import {name}"
        for prefix, table in (("tensorflow.python.", moved.NAMES), ("", dropped.NAMES))
        for module, names in table.items()
        for name in names
    ),
]


def write_mnist(folder):
    for part in ("train", "t10k"):
        for kind, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS)):
            header = struct.pack(f">{1 + array.ndim}i", 2048 + array.ndim, *array.shape)
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )
    return folder


def last_line(*command, **options):
    return json.loads(run(*command, **options).stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    return last_line(*TF1, SCRIPT, write_mnist(tmp_path_factory.mktemp("mnist")))


def test_old_names_keep_their_meanings(facts):
    assert facts["values"] == [4, 3, 4, 6]
    assert facts["saved"] == ["dense/bias", "dense/kernel"]
    assert "bidirectional/forward_lstm/kernel [2, 8]" in facts["variables"]
    assert facts["padded"] == [[0, 1]]
    assert facts["true"] == [True] * len(facts["true"])


def test_mnist_is_split_scaled_and_batched(facts):
    (_, images), (_, labels), batches, epochs, size = facts["mnist"][0]
    np.testing.assert_allclose(images, IMAGES[2:].reshape(4, 4) / 255, rtol=1e-6)
    assert labels == LABELS[2:].tolist()
    assert batches == np.resize(LABELS[2:], (3, 3)).tolist()
    assert (epochs, size) == (2, 4)
    assert facts["epoch"] == sorted(LABELS)


@pytest.mark.slow
def test_they_are_the_names_and_meanings_of_1_15(facts, tmp_path):
    python = python_with_tensorflow("1.15")
    assert facts == last_line(python, SCRIPT, write_mnist(tmp_path))
    run(python, "-c", "\n".join(IMPORTS))


def test_every_listed_name_imports_and_other_libraries_see_no_change(tmp_path):
    (libraries := tmp_path / "site-packages").mkdir()
    (libraries / "modern.py").write_text(
        "import collections, numpy\n"
        "from tensorflow.python.keras import layers\n"
        "found = [hasattr(numpy, 'float'), hasattr(collections, 'Set'), layers.Dense.__module__]"
    )
    program = [
        *IMPORTS,
        f"import json, sys, yaml; sys.path.append({str(libraries)!r}); import modern",
        "print(json.dumps([*modern.found, yaml.load('a: [1]')]))",
    ]
    assert last_line(*TF1, "-c", "\n".join(program)) == [
        False,
        False,
        "tensorflow.python.keras.layers.core",
        {"a": [1]},
    ]


def test_mnist_downloads_what_is_missing(tmp_path):
    from estrata.compat.tf1.examples.tutorials.mnist import input_data

    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=write_mnist(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever).start()
        read = functools.partial(
            input_data.read_data_sets,
            str(tmp_path / "cache"),
            source_url=f"http://127.0.0.1:{server.server_port}/",
        )
        try:
            assert read(validation_size=1).test.labels.tolist() == LABELS.tolist()
        finally:
            server.shutdown()
    with pytest.raises(ValueError, match="from 0 to 6, not 5000"):  # From the cache, this time.
        read()
