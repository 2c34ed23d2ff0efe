"""Several members in one network, and the network's options."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from estrata.columns.kinds import Array, Category, Number
from tests.support import trips, write_job
from tests.trainer.model.test_model import train, weights
from trainer.data import stored
from trainer.data.exports import outcomes_of
from trainer.data.manifest import Prepared
from trainer.data.schema import Schema
from trainer.job import load_job, validate
from trainer.model.built_in import BuiltInModel
from trainer.model.encoding import Columns, as_arrays, as_tensors
from trainer.model.plan import base_plan, make_plan

RANDOM = np.random.default_rng(0)
X = RANDOM.exponential(size=60).round(2)
ROWS = pa.table(
    {
        "x": pa.array(X, mask=np.arange(60) == 0),
        "kind": RANDOM.choice(["a", "b"], 60),
        "vector": pa.FixedSizeListArray.from_arrays(RANDOM.normal(size=120).astype("f4"), 2),
        "series": pa.FixedSizeListArray.from_arrays(RANDOM.normal(size=360).astype("f4"), 6),
        "y": RANDOM.normal(size=60),
    }
)
FEATURES = (
    Number(name="x"),
    Category(name="kind"),
    Array(name="vector", shape=(2,)),
    Array(name="series", shape=(3, 2)),
)


def network_and_inputs(features, **settings):
    schema = Schema(task="regression", features=features, labels=(Number(name="y"),))
    statistics = stored.fit_statistics(schema, ROWS)
    job = validate({"data": {"train": "-", "label": "y"}, "model": settings})
    model = BuiltInModel(schema, statistics, base_plan(job, schema, statistics, ROWS.num_rows))
    *columns, _ = as_tensors(as_arrays(stored.encode(schema, statistics, ROWS)))
    return model.network, model.encoder.inputs(Columns(*columns))


@pytest.mark.parametrize("settings", [{}, {"numbers": "standard", "shortcut": True}])
def test_each_member_is_a_lone_network_with_its_part_of_the_weights(settings):
    lone, inputs = network_and_inputs(FEATURES, **settings)
    three, _ = network_and_inputs(FEATURES, members=3, **settings)
    parts = np.random.default_rng(0).normal(0, 0.1, (3, sum(lone.sizes))).astype("f4")
    expected = [lone(part, inputs) for part in parts]
    np.testing.assert_allclose(three(parts.ravel(), inputs), expected, atol=1e-5)


@pytest.mark.parametrize("numbers", ["standard", "minmax"])
def test_plain_numbers_and_the_shortcut_follow_their_formulas(numbers):
    network, inputs = network_and_inputs(
        FEATURES[:1], numbers=numbers, shortcut=True, hidden_units=1
    )
    known = X[1:]
    x = np.append(np.median(known), known)
    x = {
        "standard": (x - known.mean()) / known.std(),
        "minmax": 2 * (x - known.min()) / np.ptp(known) - 1,
    }[numbers]
    outputs = network(tf.constant([2.0, 0.5, 3.0, -1.0, 7.0]), inputs)
    np.testing.assert_allclose(outputs[:, 0], 3 * np.maximum(2 * x + 0.5, 0) - 1 + 7 * x, atol=1e-4)


@pytest.mark.slow
def test_a_member_trains_as_it_would_alone_and_the_export_is_the_members_mean(tmp_path):
    job = write_job(tmp_path, trips(600), train={"max_steps": 30}, model={"activation": "tanh"})
    train(job, tmp_path / "one")
    _, (export,) = train(job, tmp_path / "three", "model.members=3")
    first, *others = weights(tmp_path / "three").reshape(3, -1)
    np.testing.assert_allclose(first, weights(tmp_path / "one"), atol=1e-4)
    assert np.abs(others - first).mean() > 0.01

    prepared = Prepared(str(tmp_path / "one"))
    manifest, rows = prepared.require_manifest(), prepared.read_sample()
    schema, statistics = manifest.table, manifest.statistics
    lone = BuiltInModel(schema, statistics, make_plan(load_job(str(job)), manifest))
    *columns, _ = as_tensors(as_arrays(stored.encode(schema, statistics, rows)))
    each = [
        schema.head.scores(lone.network(part, lone.encoder.inputs(Columns(*columns))), statistics)
        for part in weights(tmp_path / "three", "served_weights").reshape(3, -1)
    ]
    served = outcomes_of(export.decode(), schema, rows).predicted
    np.testing.assert_allclose(served, np.mean(each, 0), rtol=1e-4)
