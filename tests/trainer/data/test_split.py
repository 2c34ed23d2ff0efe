"""Which rows are held out, and which are validation rows."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml

from estrata.data.files import formats
from estrata.data.reserved import ROW_ID, UNIT
from estrata.errors import DataError, JobError
from estrata.sampling.randomness import shuffled_positions
from tests.support import eval_rows, prepare, trips, write_job
from trainer.data.manifest import Prepared
from trainer.data.splitting import row_hashes
from trainer.data.stored import record_type
from trainer.job import load_job
from trainer.runs.job_template import write_job_file
from trainer.runs.ownership import owning
from trainer.runs.unused_settings import reject_unused, unused_in_search

START = pd.Timestamp("2024-01-01")


def plain(rows, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame({"x": random.normal(size=rows), "y": random.normal(size=rows)}).round(9)


def dated(rows, days=100):
    return plain(rows).assign(day=START + pd.to_timedelta(np.arange(rows) * 7919 % days, "D"))


def panel(people, visits):
    return plain(people * visits).assign(person=[f"p{i % people}" for i in range(people * visits)])


def small_categories(rows, seed=0):
    """With each row's true chance."""
    random = np.random.default_rng(seed)
    a, b = random.integers(0, 4, rows), random.integers(0, 5, rows)
    chance = 0.1 + 0.8 * ((3 * a + 7 * b) % 10) / 9
    label = np.where(random.random(rows) < chance, "yes", "no")
    return pd.DataFrame({"a": [f"a{i}" for i in a], "b": [f"b{i}" for i in b], "y": label}), chance


def divided(folder, frame, evaluation=None, **data):
    """The split, and the frame with each row's side; `x` must tell its rows apart."""
    manifest = prepare(write_job(folder, frame, "y", evaluation, data))
    records = np.fromfile(Prepared(str(folder / "run")).shard(-1), record_type(manifest.table))
    side = np.where(frame["x"].round(5).isin(records["numbers"][:, 0].round(5)), "validation", "")
    is_listed = np.isin(frame["y"], records["labels"][:, 0]) | (frame["y"].dtype == object)
    side = pd.Series(np.where(is_listed & (side != ""), side, "train"), dtype=object)
    if evaluation is None:
        side[eval_rows(folder / "run")[ROW_ID]] = "eval"
    return manifest.split, frame.reset_index(drop=True).assign(side=side)


def held_out(folder, frame, **data):
    split = prepare(write_job(folder, frame, "y", data=data)).split
    return split, np.isin(np.arange(len(frame)), eval_rows(folder / "run")[ROW_ID])


def test_the_latest_days_are_held_out_whole_and_the_next_latest_validate(tmp_path):
    frame = dated(4000)
    frame.loc[:39, "day"] = None
    split, rows = divided(tmp_path, frame)
    days = {side: group["day"] for side, group in rows.groupby("side")}
    assert (split.setting, split.start) == ({"time": "day"}, "2024-03-21")
    assert days["train"].max() <= days["validation"].min()
    assert days["validation"].max() < days["eval"].min() == pd.Timestamp(split.start)
    assert len(days["validation"]) == 250
    assert set(rows["side"][:40]) == {"train"}
    units = eval_rows(tmp_path / "run").groupby("day")[UNIT]
    assert (units.nunique() == 1).all() and units.first().nunique() == 20


def test_close_times_share_a_unit_also_in_given_evaluation_files(tmp_path):
    split, rows = divided(tmp_path, dated(1000), dated(2000, days=400))
    assert split.cut is None and "data.eval" in split.description
    assert rows["day"][rows["side"] == "validation"].min() == START + pd.Timedelta(days=90)
    spans = eval_rows(tmp_path / "run").groupby(UNIT)["day"].agg(np.ptp)
    assert list(spans) == [pd.Timedelta(days=9)] * 40


def test_a_split_can_start_at_a_date_of_a_column_that_is_no_feature(tmp_path):
    setting = {"time": "day", "from": "2024-02-10"}
    _, rows = divided(tmp_path, dated(500), split=setting, ignore="day")
    assert ((rows["side"] == "eval") == (rows["day"] >= "2024-02-10")).all()
    assert load_job(str(tmp_path / "run/settings.yaml")).data.split.start.day == 10


def with_times(**columns):
    frame, random = dated(600), np.random.default_rng(1)
    made = {
        "event": frame["day"],
        "old": frame["day"] - pd.to_timedelta(random.integers(7000, 25_000, 600), "D"),
        "due": frame["day"] + pd.to_timedelta(random.integers(0, 400, 600), "D"),
        "clock": [f"{i % 24:02d}:{i % 60:02d}:00" for i in range(600)],
        "rare": frame["day"].where(random.random(600) < 0.3),
        "constant": START,
        "two": START + pd.to_timedelta((np.arange(600) > 100).astype(int), "D"),
    }
    return plain(600).assign(**{name: made[kind] for name, kind in columns.items()})


@pytest.mark.parametrize(
    ("columns", "chosen"),
    [
        ({"joined": "old", "expires": "due", "at": "event", "closed": "rare"}, {"time": "at"}),
        ({"date_of_birth": "old", "opens": "clock", "loaded": "constant", "d": "two"}, "random"),
    ],
)
def test_only_the_time_of_the_event_is_split_by(tmp_path, columns, chosen):
    assert held_out(tmp_path, with_times(**columns))[0].setting == chosen


def test_groups_stay_whole_on_all_three_sides_and_rows_without_one_stand_alone(tmp_path):
    frame = panel(200, 8)
    frame.loc[:199, "person"] = None
    split, rows = divided(tmp_path, frame, key="person")
    assert split.setting == {"group": "person"}
    assert (rows.groupby("person")["side"].nunique() == 1).all()
    assert set(rows["side"][200:]) == set(rows["side"][:200]) == {"train", "validation", "eval"}
    held = eval_rows(tmp_path / "run")
    alone = held[ROW_ID] < 200
    assert held[UNIT].nunique() == held["person"][~alone].nunique() + alone.sum()


def test_a_key_with_few_values_is_not_split_by_unless_asked(tmp_path):
    split, _ = held_out(tmp_path / "inferred", panel(3, 200), key="person")
    assert split.setting == "random" and "it has only 3 values" in split.description
    _, rows = divided(tmp_path, panel(3, 200), key="person", split={"group": "person"})
    assert rows["side"].value_counts().to_dict() == {"train": 360, "eval": 200, "validation": 40}
    assert rows["person"][rows["side"] == "eval"].nunique() == 1


def test_a_time_comes_before_a_key_that_repeats(tmp_path):
    split, _ = held_out(tmp_path, panel(50, 10).assign(day=dated(500)["day"]), key="person")
    assert split.setting == {"time": "day"} and "{group: person}" in split.description


def test_a_time_that_parts_the_classes_is_not_split_by(tmp_path):
    frame = dated(500)
    frame["y"] = np.where(frame["day"] >= "2024-03-25", "late", "early")
    split, _ = held_out(tmp_path / "inferred", frame)
    assert split.setting == "random" and "one class to train on" in split.description
    with pytest.raises(DataError, match="only one class to train on"):
        held_out(tmp_path / "asked", frame, split={"time": "day"})
    frame.loc[::2, "y"] = "other"
    split, _ = held_out(tmp_path / "three", frame)
    assert split.time and "No row to learn from has the class 'late'" in split.description


@pytest.mark.parametrize("label", ["number", "class"])
def test_copies_stay_on_one_side_whatever_their_keys(tmp_path, label):
    frame = plain(300)
    if label == "class":
        frame["y"] = np.where(frame["y"] > 0, "a", "b")
    frame = pd.concat([frame] * 10).assign(id=range(3000))
    split, rows = divided(tmp_path, frame, key="id")
    assert split.setting == "random" and (rows.groupby("x")["side"].nunique() == 1).all()
    assert set(eval_rows(tmp_path / "run")[UNIT].value_counts()) == {10}


@pytest.mark.parametrize("case", ["noisy", "decided", "correlated"])
def test_natural_repeats_fall_on_both_sides(tmp_path, case):
    frame, _ = small_categories(4000)
    if case == "decided":
        frame["y"] = frame["a"] + frame["b"]
    if case == "correlated":  # Many columns, which all describe one of twenty shops.
        shops = frame.groupby(["a", "b"]).ngroup()
        frame = frame.assign(**{f"c{i}": np.sin(shops + i) for i in range(8)})
    _, is_held = held_out(tmp_path, frame)
    shares = pd.Series(is_held).groupby([frame["a"], frame["b"]]).mean()
    assert shares.between(0.1, 0.3).all()
    assert eval_rows(tmp_path / "run")[UNIT].is_unique


def test_a_row_that_is_much_of_the_table_falls_on_both_sides(tmp_path):
    frame = plain(2000)
    frame[:600] = 0.0
    split, is_held = held_out(tmp_path, frame)
    assert not split.repeats_are_natural and is_held[:600].mean() == pytest.approx(0.2, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("table", ["plain", "natural", "panel"])
def test_a_row_keeps_its_side_when_rows_and_files_are_added_and_renamed(
    tmp_path, monkeypatch, table
):
    frame = {"plain": plain(3000), "natural": small_categories(3000)[0], "panel": panel(500, 6)}
    frame, data = frame[table], {"key": "person"} if table == "panel" else {}
    _, before = held_out(tmp_path / "before", frame[:1500], **data)
    (tmp_path / "files").mkdir()
    frame[:2000].to_csv(tmp_path / "files/z.csv", index=False)
    frame[2000:].to_parquet(tmp_path / "files/a.parquet")
    monkeypatch.setattr(formats, "CHUNK_BYTES", 10_000)
    prepare(
        write_job(tmp_path, None, "y", data=data | {"train": ["files/a.parquet", "files/z.csv"]})
    )
    after = np.isin(np.arange(1000, 2500), eval_rows(tmp_path / "run")[ROW_ID])
    assert (before == after).all() and before.mean() == pytest.approx(0.2, abs=0.05)


def test_lists_and_missing_cells_hash_by_value_wherever_a_batch_begins():
    lists = [[1.0, 2.0], None, [2.0, 1.0], [1.0, 2.0], [0.0], [-0.0]]
    rows = pa.record_batch({"v": lists, "t": ["a", None, "a", "a", None, None]})
    hashes = row_hashes.hash_columns(rows, ["v", "t"])
    assert list(pd.factorize(hashes)[0]) == [0, 1, 2, 0, 3, 3]
    assert list(row_hashes.hash_columns(rows[2:], ["t", "v"])) == list(hashes[2:])


@pytest.mark.parametrize(("seed", "fraction"), [(0, 0.01), (1, 0.2), (2, 0.2), (3, 0.99)])
def test_a_tiny_table_has_rows_on_both_sides(tmp_path, seed, fraction):
    _, is_held = held_out(tmp_path, plain(5, seed), eval_fraction=fraction)
    assert 1 <= is_held.sum() <= 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"split": "latest"}, "must be random"),
        ({"split": {"time": "day", "group": "person"}}, "not both"),
        ({"split": {"time": "dya"}}, "no column 'dya'"),
        ({"split": {"time": "person"}}, "needs dates or numbers"),
        ({"split": {"group": "y"}}, "is the label"),
        ({"split": {"group": "site"}}, "too few different values"),
        ({"split": {"time": "day", "from": "2030-01-01"}}, "and 0 to evaluate"),
        ({"split": {"time": "day", "from": "2024-02-01"}, "eval_fraction": 0.3}, "does nothing"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(tmp_path, data, message):
    with pytest.raises((DataError, JobError), match=message):
        held_out(tmp_path, panel(20, 5).assign(day=dated(100)["day"], site="one"), **data)


def test_a_partitioned_search_refuses_a_split_that_it_would_not_make(tmp_path):
    data = {"split": {"group": "id"}}
    search = {"partition": "zone/área", "time": "start", "split_date": "2024-03-01"}
    job = load_job(str(write_job(tmp_path, trips(10), data=data, search=search)))
    with pytest.raises(JobError, match=r"data\.split does nothing"):
        reject_unused(job, unused_in_search(job))


def mark_as_trained(job_dir):
    with owning(str(job_dir), "run") as written:
        written.write("checkpoint", b"")


def test_a_trained_folder_keeps_its_split_when_drawn_again_or_written_out(tmp_path):
    job = write_job(tmp_path, dated(500), "y")
    split, before = prepare(job).split, eval_rows(tmp_path / "run")[[ROW_ID, UNIT]]
    mark_as_trained(tmp_path / "run")
    assert prepare(job, overrides=["eval.sample_size=20", "data.split.time=day"]).split == split
    assert eval_rows(tmp_path / "run")[[ROW_ID, UNIT]].equals(before)
    with pytest.raises(JobError, match=r"data\.split was .* and is now 'random'"):
        prepare(job, overrides=["data.split=random"])


@pytest.mark.parametrize("overrides", [[], ["data.split=random"]])
def test_a_folder_from_before_splits_keeps_its_shuffle(tmp_path, overrides):
    job = write_job(tmp_path, dated(500), "y")
    stored = prepare(job).model_dump(exclude={"split"})
    mark_as_trained(tmp_path / "run")
    with owning(str(tmp_path / "run"), "run") as written:
        written.write("prepared/manifest.json", json.dumps(stored).encode())
    manifest = prepare(job, overrides=["eval.sample_size=100", *overrides])
    sample = Prepared(str(tmp_path / "run")).read_sample()
    expected = np.flatnonzero(shuffled_positions(np.arange(500), 500, 0) < 100)
    assert sorted(sample[ROW_ID].to_pylist()) == list(expected)
    assert manifest.stated_split["rule"] == "random"


@pytest.mark.parametrize(
    ("frame", "data", "written"),
    [
        (dated(300), {}, {"time": "day"}),
        (panel(50, 6), {"key": "person"}, {"group": "person"}),
        (plain(300), {}, "random"),
        (
            plain(60_000).assign(day=START + pd.to_timedelta(np.arange(60_000) // 59_000, "D")),
            {},
            None,
        ),
    ],
)
def test_init_writes_the_choice_unless_later_rows_could_change_it(tmp_path, frame, data, written):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    settings = {"data": {"train": str(tmp_path / "rows.csv"), "label": "y"} | data}
    write_job_file(settings, str(tmp_path / "job.yaml"), force=False)
    assert yaml.safe_load((tmp_path / "job.yaml").read_text())["data"].get("split") == written
