"""Strata from any model's losses, and the record of a drawn sample."""

import json

import numpy as np
import pyarrow as pa
import pytest

from estrata.sampling.loss_strata import LossStrata
from estrata.sampling.strata import SampleFile, Stratum, drawn_strata
from estrata.sampling.targets import NumericTarget
from tests.draws import draw


def test_a_plain_function_can_take_the_pilots_place():
    labels = np.random.default_rng(0).standard_t(3, 20_000)
    losses = labels**2 / np.mean(labels**2)
    target, rows = NumericTarget(("y",)), pa.table({"y": labels, "loss": losses})
    strata = LossStrata.plan(target, 1000, {})
    numbers = strata.assign(rows, target.fit(labels[:, None]), lambda rows: rows["loss"].to_numpy())
    drawn, weights = draw(np.arange(len(labels)), numbers, strata, seed=0)
    assert weights @ losses[drawn] / len(labels) == pytest.approx(1, abs=0.02)
    assert set(np.argsort(losses)[-10:]) <= set(drawn)

    record = drawn_strata(strata, numbers[drawn], weights)
    assert [each.rows for each in record] == list(np.unique(numbers, return_counts=True)[1])
    assert sum(each.size for each in record) == 1000
    assert [Stratum.from_json(json.loads(json.dumps(each.to_json()))) for each in record] == record


def test_strata_are_read_as_earlier_releases_stored_them():
    of_job = Stratum.from_json({"number": 7, "group": "all rows", "relative_loss": 0.5})
    assert (of_job.number, of_job.name, of_job.relative_loss) == (7, "all rows", 0.5)
    files = [{"name": "a.csv", "rows": 3}, {"name": "b.csv", "rows": 2}]
    of_sample = Stratum.from_json({"name": "y = 1", "rows": 40, "files": files}, "sample")
    assert (of_sample.weight, of_sample.files[1]) == (8, SampleFile("sample/b.csv", 2))
