"""Push's comparison, on real splits. The models are stand-ins that know their training rows."""

import json

import numpy as np
import pytest

from estrata.data.reserved import ROW_ID
from estrata.evaluation.comparison import verdict
from tests.support import prepare, write_job
from tests.trainer.data.test_split import dated, panel, plain, small_categories
from trainer.data.manifest import Prepared
from trainer.data.splitting.overlap import comparable_rows, unseen_rows
from trainer.model.export import _record


class Trained:
    def __init__(self, folder, frame, evaluation=None, seed=0, **data):
        self.manifest = prepare(write_job(folder, frame, "y", evaluation, data, seed=seed))
        self.sample = Prepared(str(folder / "run")).read_sample()
        self.held_out = self.sample[ROW_ID].to_numpy() if evaluation is None else []
        self.trained_on = np.setdiff1d(np.arange(len(frame)), self.held_out)
        schema = {"schema": self.manifest.table.model_dump(mode="json")}
        self.record = json.loads(json.dumps(_record(self.manifest, {"global_step": 1}) | schema))

    def outcomes(self, rows, error, seed):
        """The truth is x, and the label's noise has a deviation of 1."""
        noise = np.random.default_rng(seed).normal(0, error, rows.num_rows)
        guesses = rows["x"].to_numpy() + noise
        guesses = np.where(np.isin(rows[ROW_ID], self.trained_on), rows["y"].to_numpy(), guesses)
        return self.manifest.table.eval_task.outcomes(rows, {"prediction": guesses})


def refuses(live, new, error, seed):
    rows, is_fair, _ = comparable_rows(new.manifest, new.sample, live.record)
    assert is_fair
    outcomes = live.outcomes(rows, 0.1, [seed, 0]), new.outcomes(rows, error, [seed, 1])
    change = new.manifest.eval_config().design(rows).difference(*outcomes)["rmse"]
    return verdict("rmse", change) == "worse"


@pytest.mark.slow
def test_retrains_on_growing_data_pass_and_a_model_a_tenth_worse_does_not(tmp_path):
    frame = plain(8000).assign(y=lambda rows: rows["x"] + rows["y"])
    weeks = [Trained(tmp_path / str(week), frame[: 3000 + 250 * week]) for week in range(21)]
    worse = np.sqrt(1.1**2 * 1.01 - 1)
    assert sum(refuses(weeks[i], weeks[i + 1], 0.1, i) for i in range(20)) <= 2
    assert sum(refuses(weeks[i], weeks[i + 1], worse, i) for i in range(20)) >= 18


TABLES = {
    "plain": (plain(1200), {}),
    "natural": (small_categories(1200)[0], {}),
    "dated": (dated(1200).sort_values("day", kind="stable"), {}),
    "panel": (panel(300, 4), {"key": "person"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("table", TABLES)
def test_after_a_third_more_rows_every_held_out_row_is_new_to_both(tmp_path, table):
    frame, data = TABLES[table]
    live, new = Trained(tmp_path / "a", frame[:900], **data), Trained(tmp_path / "b", frame, **data)
    assert not np.isin(new.held_out, live.trained_on).any()
    assert unseen_rows(new.manifest, new.sample, live.record).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "before", "now"),
    [
        ("natural", {}, {"seed": 1}),
        ("dated", {"split": "random"}, {}),
        ("dated", {}, {"split": "random"}),
        ("panel", {}, {"split": "random"}),
    ],
)
def test_under_another_split_just_the_rows_that_both_held_out_are_used(
    tmp_path, table, before, now
):
    frame, data = TABLES[table]
    live = Trained(tmp_path / "a", frame, **data, **before)
    new = Trained(tmp_path / "b", frame, **data, **now)
    rows, is_fair, note = comparable_rows(new.manifest, new.sample, live.record)
    assert set(rows[ROW_ID].to_pylist()) == set(live.held_out) & set(new.held_out)
    assert is_fair and "are left out" in note


def test_it_is_said_when_no_row_is_known_to_be_new_to_both(tmp_path):
    frame = plain(300)
    frame[:100] = 0.0
    live, new = Trained(tmp_path / "a", frame, plain(50, 1)), Trained(tmp_path / "b", frame)
    swapped = Trained(tmp_path / "c", plain(50, 1), frame)
    from_before_splits = {key: value for key, value in new.record.items() if key != "split"}
    for job, record in ((new, live.record), (swapped, live.record), (new, from_before_splits)):
        _, is_fair, note = comparable_rows(job.manifest, job.sample, record)
        assert not is_fair and "no rows that neither model trained on" in note
    (common_row,) = new.manifest.split.common_rows
    assert str(common_row) not in json.dumps(new.record)
