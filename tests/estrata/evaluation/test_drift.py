"""The training profile, drift from it, and columns that give the label away."""

import json

import numpy as np
import pyarrow as pa
import pytest

from estrata.columns.kinds import KINDS
from estrata.columns.statistics import Statistics
from estrata.evaluation import drift, profile
from trainer.data import advice
from trainer.data.schema import Schema
from trainer.prediction.drift_monitor import DriftMonitor

DAY = 86_400


def schema_of(rows, task="regression", classes=()):
    kinds = {"double": "number", "string": "category", "timestamp[us]": "timestamp"}
    columns = [KINDS[kinds[str(f.type)]](name=f.name) for f in rows.schema]
    return Schema(task=task, features=columns[:-1], labels=columns[-1:], classes=classes)


def export_profile(rows, folder, time=None):
    schema, statistics = schema_of(rows), Statistics(label_mean=(0,), label_scale=(1,))
    for column in schema.features:
        column.fit(rows[column.name], statistics, 1)
    stored = profile.build_profile(schema.features, schema.labels, statistics, rows, time)
    outlines = {name: profile.ColumnProfile(**outline) for name, outline in stored.items()}
    (folder / "assets.extra").mkdir()
    (folder / profile.EXPORTED).write_text(
        json.dumps(profile.for_export(schema.features, outlines))
    )
    return schema, statistics


def changes(folder, schema, rows, most=200_000):
    watch = DriftMonitor(str(folder), schema, most)
    for batch in rows.to_batches(5000):
        watch.add(batch)
    assert watch.sample.kept_rows <= most
    return {change.column: change for change in watch.changes()}


def wide(rows, columns, seed):
    random, words = np.random.default_rng(seed), pa.array([f"v{i}" for i in range(3000)])
    makers = [
        lambda: pa.array(random.normal(size=rows)),
        lambda: pa.array(random.pareto(1, rows), mask=random.random(rows) < 0.3),
        lambda: pa.array(random.poisson(0.1, rows) * 1.0),
        lambda: words.take(random.integers(0, 60, rows)),
        lambda: words.take(random.integers(0, 400, rows)),  # Most are seen once or twice.
        lambda: words.take(random.zipf(1.5, rows) % 3000),
    ]
    # Categories are slower, so only the first 300 columns have any.
    return pa.table(
        {f"c{i}": makers[i % (6 if i < 300 else 3)]() for i in range(columns)} | {"y": makers[0]()}
    )


def replaced(rows, name, values):
    return rows.set_column(rows.schema.names.index(name), name, pa.array(values, from_pandas=True))


@pytest.mark.parametrize("columns", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_only_the_column_that_changed_raises_an_alarm(tmp_path, columns):
    schema, _ = export_profile(wide(600, columns, 0), tmp_path)
    rows = wide(5000, columns, 1)
    assert changes(tmp_path, schema, rows[:5]) == {}
    for count, shift in (100, 1.5), (5000, 0.5):
        moved = replaced(rows, "c6", rows["c6"].to_numpy() + shift)[:count]
        assert list(changes(tmp_path, schema, moved)) == ["c6"]


def test_shares_are_right_when_only_a_part_of_sorted_rows_is_kept(tmp_path):
    schema, _ = export_profile(wide(5000, 4, 0), tmp_path)
    rows = wide(100_000, 4, 1)
    place = np.arange(rows.num_rows) / rows.num_rows
    rows = replaced(rows, "c0", np.where(place > 0.8, 1e3, rows["c0"]))
    rows = replaced(rows, "c2", np.where(place < 0.3, np.nan, rows["c2"]))
    rows = replaced(rows, "c3", np.where(place > 0.6, "new", rows["c3"]))
    found = changes(tmp_path, schema, rows, most=10_000)
    assert {name: (change.what, change.now) for name, change in found.items()} == {
        "c0": ("out of range", pytest.approx(0.2, abs=0.02)),
        "c2": (drift.MISSING, pytest.approx(0.3, abs=0.02)),
        "c3": ("unseen", pytest.approx(0.4, abs=0.02)),
    }


def test_later_times_are_no_drift_after_a_time_split_but_earlier_ones_are(tmp_path):
    random = np.random.default_rng(0)

    def stays(first_day):
        arrival = (first_day + random.integers(0, 300, 1000)) * DAY
        born = random.integers(0, 9000, 1000) * DAY
        times = {"arrival": arrival, "departure": arrival + 3 * DAY, "born": born}
        columns = {name: (t * 10**6).astype("datetime64[us]") for name, t in times.items()}
        return pa.table(
            columns | {"year": 1970 + arrival / DAY / 365, "y": random.normal(size=1000)}
        )

    schema, _ = export_profile(stays(19_000), tmp_path, "arrival")
    later = stays(19_400)
    assert changes(tmp_path, schema, later) == {}
    assert set(changes(tmp_path, schema, stays(0))) == {"arrival", "departure", "year"}
    newborn = replaced(later, "born", later["arrival"].to_numpy())
    assert list(changes(tmp_path, schema, newborn)) == ["born"]


def test_an_exported_profile_quotes_no_label_rare_value_or_extreme(tmp_path):
    random = np.random.default_rng(0)
    pay = random.uniform(20_000, 90_000, 600)
    towns = ["Oslo"] * 587 + ["OSLO"] * 12 + ["Secretville"]
    _, statistics = export_profile(pa.table({"town": towns, "pay": pay, "y": pay}), tmp_path)
    shipped = json.loads((tmp_path / profile.EXPORTED).read_text())
    assert list(shipped) == ["town", "pay"]
    assert shipped["town"]["cuts"] == shipped["town"]["known"] == ["Oslo"]
    assert statistics.vocabularies["town"] == ("Oslo",)
    assert shipped["pay"]["known"] == [20_000, 90_000]
    assert "leak" not in shipped["pay"]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_one_value_that_gives_an_outcome_away_is_a_leak(task):
    random = np.random.default_rng(0)
    status = random.choice(["kept", "moved", "cancelled"], 4000, p=[0.7, 0.25, 0.05])
    cancelled = status == "cancelled"
    on = (random.integers(19_000, 19_300, 4000) * DAY * 10**6).astype("datetime64[us]")
    columns = {
        "cancelled_on": pa.array(on, mask=~cancelled | (random.random(4000) < 0.4)),
        "desk": np.where(cancelled, "refunds", random.choice(["a", "b"], 4000)),
        "room": pa.array(random.normal(size=4000), mask=cancelled),
        "strong": np.where(random.random(4000) < np.where(cancelled, 0.9, 0.02), "hi", "lo"),
        "safe": np.where((status == "kept") & (random.random(4000) < 0.5), "member", "guest"),
        "sparse": pa.array(random.normal(size=4000), mask=random.random(4000) < 0.99),
    }
    paid = np.where(cancelled, 0, random.gamma(2, 50, 4000))
    rows = pa.table(columns | {"y": status if task == "classification" else paid})
    outcome = "'cancelled'" if task == "classification" else "0.0"
    assert advice.leaks(schema_of(rows, task), rows) == {
        "cancelled_on": f"where it is filled, y is nearly always {outcome}",
        "desk": f"where it is 'refunds', y is nearly always {outcome}",
        "room": f"where it is missing, y is nearly always {outcome}",
    }
