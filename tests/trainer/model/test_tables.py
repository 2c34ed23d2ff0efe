"""Large vocabularies and sparse tables."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from estrata.columns import ids
from estrata.columns.column import RaggedIds
from estrata.columns.kinds import KINDS, Category, Number
from estrata.columns.statistics import FIRST_VALUE, MISSING, UNSEEN, Vocabulary
from estrata.evaluation import drift, profile
from tests.support import estrata, prepare, result_of, write_job
from tests.trainer.model.test_model import train, weights
from trainer.data import stored
from trainer.data.exports import outcomes_of
from trainer.data.manifest import Prepared
from trainer.data.preparation import counting, fitting
from trainer.data.schema import Schema
from trainer.job import load_job
from trainer.model import tables
from trainer.model.encoding import from_raw
from trainer.runs.recognition import recognised
from trainer.search.trials import Trial

NOISE = 0.5


def ratings(rows=16_000):
    """Each user and each film adds an amount of its own, and `price` adds nothing."""
    random = np.random.default_rng(0)
    user, film = random.integers(1500, size=rows), random.integers(300, size=rows)
    effects = random.normal(size=1500)[user] + random.normal(size=300)[film]
    return pd.DataFrame(
        {
            "user": [f"u{number}" for number in user],
            "film": film,
            "price": random.integers(400, size=rows),
            "y": (effects + random.normal(0, NOISE, rows)).round(3),
        }
    )


def counted(schema, rows, folder):
    statistics, names = stored.fit_statistics(schema, rows), [c.name for c in schema.features]
    counter = counting.IdCounter(schema, str(folder), str(folder), 1, rows.num_rows)
    counter.count(0, rows, names)
    for name in names:
        counter.merge(name, 0)
    counter.write_vocabularies(names, statistics)
    return schema.with_ids(statistics.large), statistics


@pytest.mark.parametrize(
    ("effect", "is_id"),
    [
        (lambda x, own: own[x], True),
        (lambda x, own: 0 * x, False),
        (lambda x, own: 50.0 * x, False),
        (lambda x, own: 3 * np.sin(x / 40), False),
    ],
)
def test_whole_numbers_are_ids_only_if_neighbours_differ(effect, is_id):
    random = np.random.default_rng(0)
    x = random.integers(500, size=10_000)
    y = effect(x, random.normal(0, 0.4, 500)) + random.normal(size=len(x))
    features = Number(name="x"), Number(name="halves")
    schema = Schema(task="regression", features=features, labels=(Number(name="y"),))
    found = counting.id_candidates(schema, pa.table({"x": x, "halves": x / 2, "y": y}))
    assert found == (("x",) if is_id else ())


@pytest.mark.parametrize("periods", [1, 4])
def test_under_a_time_split_an_ids_effect_must_last(periods):
    random, time = np.random.default_rng(0), np.linspace(0, 1, 20_000, endpoint=False)
    x, effects = random.integers(500, size=len(time)), random.normal(0, 2, (periods, 500))
    y = effects[(time * periods).astype(int), x] + random.normal(size=len(x))
    schema = Schema(task="regression", features=(Number(name="x"),), labels=(Number(name="y"),))
    rows = pa.table({"x": x, "y": y, "time": time})
    assert counting.id_candidates(schema, rows) == ("x",)
    assert counting.id_candidates(schema, rows, "time") == (("x",) if periods == 1 else ())


def test_values_that_seldom_recur_get_no_table(tmp_path):
    numbers = np.arange(3000.0)
    rows = pa.table({"name": numbers.astype(str), "x": numbers // 2, "user_id": numbers // 2})
    features = Category(name="name"), Number(name="x"), Number(name="user_id")
    schema = Schema(task="regression", features=features, labels=(Number(name="y"),))
    schema, _ = counted(schema, rows.append_column("y", [numbers]), tmp_path)
    assert schema.id_columns == ("user_id",)


@pytest.mark.parametrize("most", [2000, 1050])
def test_shards_and_requests_give_a_value_the_same_id(tmp_path, monkeypatch, most):
    monkeypatch.setattr(counting, "MAX_IDS", most)
    odd = ["two\nlines", "é\r", "nul\0l", "17.0", "tab\there", "x" * 300]
    names = [*odd, *odd, *(f"v{number:04d}" for number in range(1100))] * 2
    numbers = np.arange(len(names)) % 200 - 5.0
    rows = pa.table({"name": names, "number": numbers, "y": numbers})
    features = Category(name="name"), Number(name="number")
    schema = Schema(task="regression", features=features, labels=(Number(name="y"),))
    schema, statistics = counted(schema, rows, tmp_path)
    statistics.vocabularies["name"] = ("v0001",)
    asked = {
        "name": ["v0001", " V0001", "", "new", "néw" * 200, "v1099", "17", *odd],
        "number": [0.0, -0.0, np.nan, 0.5, 1e300, 999.0, np.inf, *range(-5, 1)],
    }
    codes = stored.encode(schema, statistics, pa.table(asked | {"y": [0.0] * 13})).records["codes"]
    raw = {"name": tf.constant(asked["name"]), "number": tf.constant(asked["number"], tf.float64)}
    np.testing.assert_array_equal(from_raw(schema, statistics, raw).codes, codes.T)

    _, name, number = codes.T
    vocabulary = statistics.large["name"]
    assert (
        name[0]
        == name[1]
        == FIRST_VALUE + ids.read_vocabulary(vocabulary).to_pylist().index("v0001")
    )
    assert name[2] == number[2] == MISSING
    assert sorted(name[7:]) == list(range(FIRST_VALUE, FIRST_VALUE + 6)) and name[6] == name[10]
    assert number[0] == number[1] == number[-1] >= FIRST_VALUE and set(number[3:7]) == {UNSEEN}
    if most == 2000:
        assert name[3] == name[4] == UNSEEN and name[5] == vocabulary.id_count - 1
    else:
        assert len(set(name[3:6])) == 3
        assert FIRST_VALUE + most <= name[3:6].min() <= name[3:6].max() < vocabulary.id_count


def test_only_the_items_that_a_large_vocabulary_lacks_are_unseen(tmp_path, monkeypatch):
    monkeypatch.setattr("estrata.columns.category.MAX_VOCABULARY", 10)
    cells = [f"a{row // 3}|once{row}" for row in range(3600)]
    rows = pa.table({"seen": cells, "y": np.arange(3600.0) % 7})
    column = KINDS["list"](name="seen")
    schema = Schema(task="regression", features=(column,), labels=(Number(name="y"),))
    schema, statistics = counted(schema, rows, tmp_path)
    outlines = profile.add_vocabularies(
        schema.features,
        statistics,
        profile.build_profile(schema.features, schema.labels, statistics, rows),
    )
    outlines["seen"]["large"]["folder"] = str(tmp_path)
    outline = profile.ColumnProfile(**outlines["seen"])
    assert outline.strange_share == 0.5
    asked = pa.chunked_array([["a1198|a1199", "once5", None]])
    assert outline.is_out_of_domain(column, asked).tolist() == [False, True, False]


def test_bags_are_pooled_by_step_and_by_member():
    random = np.random.default_rng(0)
    layout = tables.TableShape.create([5, 7], (2,), 3, 1, seed=0)
    values = random.normal(size=(12, 8)).astype("f4")
    lengths = np.array([[0, 1, 9, 2, 0, 0], [3, 0, 1, 1, 16, 0]], np.int32)
    bags = [RaggedIds(random.integers(5, size=own.sum(), dtype=np.int32), own) for own in lengths]
    expected = np.zeros((2, 6, 2, 4))
    for place, bag in enumerate(bags):
        for row, own in enumerate(np.split(bag.ids, bag.lengths.cumsum()[:-1])):
            share = min(1, 2 / np.sqrt(max(len(own), 1)))
            expected[:, row, place] = share * values[own + 5 * place].sum(0).reshape(2, 4)
    steps = layout.by_step(bags, 2)
    found = np.concatenate([layout.pooled(values, steps.take(step), 2) for step in range(3)], 1)
    np.testing.assert_allclose(found, expected.reshape(2, 6, 8), atol=1e-5)


def test_a_step_is_adagrad_on_its_rows_alone_and_two_servers_hold_half_each(monkeypatch):
    layout = tables.TableShape.create([10], (), 2, 1, seed=0)
    rows, gradient = [7, 0, 7, 5], np.arange(12, dtype="f4").reshape(4, 3)
    with tf.Graph().as_default():
        placed = [
            (x.device, x.shape[0]) for x in tables.TableTrainer.create(layout, 2).squares.shards
        ]
    assert placed == [("/job:ps/task:0", 5), ("/job:ps/task:1", 5)]
    monkeypatch.setattr(tables, "_shard_device", lambda op: "")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        learner = tables.TableTrainer.create(layout, 2)
        state = [table.read(tf.range(10)) for table in (learner.weights, learner.squares)]
        run = tables.TableSteps(learner, None, 4, 1, None)
        learn = run.learn(tf.IndexedSlices(tf.constant(gradient), tf.constant(rows)), True)
        begin = [learner.begin(tf.constant(number)) for number in (0, 1)]
        start = tf.compat.v1.global_variables_initializer()

        def after(*ops):
            for op in ops:
                session.run(op)
            return session.run(state)

        first, squares = after(start, begin[0])
        summed = np.zeros((10, 3))
        np.add.at(summed, rows, gradient)
        expected = first - tables._RATE * summed / np.sqrt(squares + summed**2)
        np.testing.assert_allclose(after(learn, begin[0])[0], expected, rtol=1e-4, atol=1e-6)
        np.testing.assert_array_equal(after(begin[1])[0], first)


@pytest.mark.slow
def test_every_training_row_is_counted_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "_FIT_ROWS", 3000)
    monkeypatch.setattr(counting, "_ROWS_PER_GROUP", 2500)
    monkeypatch.setattr("estrata.data.files.formats.CHUNK_BYTES", 40_000)
    frame = ratings(6000)
    manifest = prepare(write_job(tmp_path, frame, "y", ratings(300).assign(user="other")))
    counts = frame["user"].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    assert ids.read_vocabulary(manifest.statistics.large["user"]).to_pylist() == list(
        counts.index[counts > 1]
    )
    assert manifest.table.id_columns == ("user", "film")

    prepared = Prepared(str(tmp_path / "run"))
    outline = profile.read_profile(prepared.profile_path, prepared.vocabularies)["user"]
    new = pd.Series([f"u{number}" for number in range(1500)])
    (seen,) = drift.observe(
        manifest.table.columns, {"user": outline}, pa.table({"user": new}), np.ones(1500)
    )
    assert seen.unseen == pytest.approx(1 - (counts > 1).sum() / 1500)
    assert outline.strange_share == pytest.approx(seen.unseen, abs=0.02)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ratings")
    settings = {"epochs": 6, "batch_size": 128, "checkpoint_steps": 300}
    model = {"members": 2, "activation": "tanh"}  # Smooth, so that rounding errors stay small.
    job = write_job(folder, ratings(), "y", train=settings, model=model)
    metrics, (export,) = train(job, folder / "run")
    return job, metrics, export.decode()


@pytest.mark.slow
def test_ids_are_learnt_and_an_export_carries_its_vocabularies(trained, tmp_path):
    job, metrics, export = trained
    assert metrics["rmse"] < 1.45 * NOISE, "without the users or the films it would be over 1.1"
    prepared = Prepared(str(job.parent / "run"))
    schema, rows = prepared.require_manifest().table, prepared.read_sample()
    moved = shutil.copytree(export, tmp_path / "moved")
    (job.parent / "run/prepared/vocabularies").rename(tmp_path / "away")
    served = outcomes_of(str(moved), schema, rows)
    (tmp_path / "away").rename(prepared.vocabularies)
    errors = served.predicted - served.truth
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(metrics["rmse"], rel=1e-4)
    known = {name.rpartition("/")[2] for name in recognised(str(job.parent / "run"), "run")}
    assert {path.name for path in (moved / "assets").iterdir()} == {"ids-0.txt", "ids-1.txt"}
    assert {"ids-0.txt", "ids-1.txt"} <= known


@pytest.mark.slow
def test_tables_resume_exactly_in_another_folder_with_other_runs(trained, tmp_path):
    job, whole = trained[0], trained[0].parent / "run"
    prepare(job, tmp_path)
    for file in whole.glob("model.ckpt-300.*"):
        shutil.copy(file, tmp_path)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-300"')
    train(job, tmp_path, "train.steps_per_run=10")
    for name in (tables.WEIGHTS, tables.SERVED):
        np.testing.assert_allclose(weights(tmp_path, name), weights(whole, name), atol=1e-5)


@pytest.mark.slow
def test_a_trial_trains_tables_too(trained, tmp_path):
    prepared = Prepared(str(trained[0].parent / "run"))
    manifest = prepared.require_manifest()
    schema, count = manifest.table, manifest.gradient_rows
    rows = stored.EncodedRows.read(prepared.shard(0), stored.record_type(schema), 0, count)
    held_out = np.tile(np.arange(count) < 500, (2, 1))
    trial = Trial(load_job(str(trained[0])), schema, manifest.statistics, rows, held_out)
    trial.export({}, str(tmp_path))
    served = outcomes_of(str(tmp_path), schema, prepared.read_sample())
    for outcomes in (trial.outcomes, served):
        assert np.sqrt(np.mean((outcomes.predicted - outcomes.truth) ** 2)) < 1.6 * NOISE


@pytest.mark.slow
def test_all_reduce_trains_the_tables_of_one_process(trained, tmp_path):
    job, metrics, _ = trained
    estrata("run", job, "--job-dir", tmp_path, "--workers", 1)
    assert result_of(tmp_path)["metrics"]["rmse"]["value"] == pytest.approx(metrics["rmse"], 0.01)
    alone = weights(job.parent / "run", tables.WEIGHTS)
    np.testing.assert_allclose(weights(tmp_path, tables.WEIGHTS), alone, atol=1e-3)


@pytest.mark.slow
def test_tables_on_two_servers_give_one_export(trained, tmp_path):
    job, metrics, _ = trained
    estrata("run", job, "--job-dir", tmp_path, "--ps", 2)
    assert result_of(tmp_path)["metrics"]["rmse"]["value"] == pytest.approx(metrics["rmse"], 0.05)


def test_a_few_values_are_found_among_very_many_even_where_hashes_collide(tmp_path, monkeypatch):
    monkeypatch.setattr(ids, "_MAX_FULL_SCAN", 0)
    monkeypatch.setattr(ids, "_HASHED_AT_ONCE", 700)
    monkeypatch.setattr(ids, "_PRIME", 101)
    values = [f"u{number}" for number in range(5000, 0, -1)]
    (tmp_path / "ids-0.txt").write_bytes(ids.as_lines(pa.array(values)))
    vocabulary = Vocabulary(
        file="ids-0.txt",
        digest="",
        size=5000,
        common=0,
        coverage=1,
        buckets=0,
        folder=str(tmp_path),
    )
    asked = ["u17", "u5000", "nobody", "u17", "u1"]
    expected = [FIRST_VALUE + values.index(v) if v in values else UNSEEN for v in asked]
    assert list(ids.lookup(pa.array([*asked, None]), vocabulary)) == [*expected, MISSING]
    assert not len(ids.lookup(pa.array([], pa.string()), vocabulary))
