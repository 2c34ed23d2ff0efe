"""A search's trials, in this process."""

import gc

import numpy as np
import pyarrow as pa
import pytest

from estrata.columns.kinds import Category, Number
from trainer.data import stored
from trainer.data.exports import outcomes_of
from trainer.data.schema import Schema
from trainer.job import validate
from trainer.search import trials

FEATURES = (Number(name="x"), Category(name="kind"))
REGRESSION = Schema(task="regression", features=FEATURES, labels=(Number(name="y"),))
CLASSES = Schema(
    task="classification", features=FEATURES, labels=(Category(name="c"),), classes=("a", "b", "c")
)


def table(count):
    random = np.random.default_rng(count)
    x, kind = random.uniform(-2, 2, count), random.integers(count // 20, size=count)
    classes = np.array(["a", "b", "c"])[np.digitize(x, [-0.7, 0.7])]
    return pa.table({"x": x, "kind": kind.astype(str), "y": x**2 + kind % 2, "c": classes})


def trial(schema, rows, folds=2, train=(), model=(), statistics=None):
    job = validate(
        {
            "data": {"train": "-", "label": "-"},
            "train": {"max_steps": 20, "batch_size": 16, "learning_rate": 0.02, **dict(train)},
            "model": {"hidden_units": [8], "members": folds, **dict(model)},
        }
    )
    statistics = statistics or stored.fit_statistics(schema, rows)
    held_out = np.arange(rows.num_rows) % folds == np.arange(folds)[:, None]
    encoded = stored.encode(schema, statistics, rows)
    return trials.Trial(job, schema, statistics, encoded, held_out)


def test_trials_leave_nothing_behind_in_the_process():
    counts, stepper = [], trials._train_function(CLASSES.head)
    traced = stepper.experimental_get_tracing_count()
    for number in range(40):
        sizes = {"batch_size": 8 + number}, {"hidden_units": [4 + number], "activation": "elu"}
        trial(CLASSES, table(50 + 5 * number), 2 + number % 3, *sizes)
        if number in (9, 39):
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert stepper.experimental_get_tracing_count() == traced + 1
    assert counts[1] - counts[0] < 100


def test_a_row_is_scored_by_a_member_that_never_learnt_from_it():
    rows = table(100)
    statistics, is_even = stored.fit_statistics(REGRESSION, rows), np.arange(100) % 2 == 0
    spoilt = rows.set_column(2, "y", [np.where(is_even, 50.0, rows["y"])])
    before, after = (
        trial(REGRESSION, each, statistics=statistics).outcomes.predicted for each in (rows, spoilt)
    )
    np.testing.assert_array_equal(before[is_even], after[is_even])
    assert (after - before)[~is_even].mean() > 0.5


def test_a_trial_in_many_blocks_equals_one_in_a_single_block(monkeypatch):
    whole = trial(REGRESSION, table(100))
    monkeypatch.setattr(trials, "_BLOCK_CELLS", 10)
    np.testing.assert_allclose(trial(REGRESSION, table(100)).loss, whole.loss, rtol=1e-5)


@pytest.mark.parametrize(
    ("schema", "model"),
    [(REGRESSION, {"dropout": 0.05}), (CLASSES, {"numbers": "minmax", "shortcut": True})],
)
def test_a_trial_learns_and_so_does_its_export(tmp_path, schema, model):
    rows = table(200)
    trained = trial(schema, rows, 3, {"max_steps": 800}, model)
    trained.export({}, str(tmp_path))
    served = outcomes_of(str(tmp_path), schema, rows)
    assert schema.head.score_losses(served, stored.fit_statistics(schema, rows)).mean() < 0.15
    assert trained.loss < 0.3
