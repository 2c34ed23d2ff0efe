"""The built-in model, trained in this process."""

import datetime
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import estrata
from estrata.columns.arrow import from_frame
from estrata.columns.kinds import Timestamp
from estrata.data.files import reader
from tests.support import FEATURES, prepare, trips, write_job
from trainer.data.manifest import Prepared
from trainer.data.stored import encode
from trainer.job import load_job
from trainer.model import batches, encoding, inputs, threads
from trainer.model.batches import Batches, TrainerSlot
from trainer.model.encoding import as_arrays
from trainer.model.estimator import build_training
from trainer.model.inputs import raw_columns
from trainer.model.plan import make_plan


def train(job_file, job_dir, *overrides):
    prepare(job_file, job_dir, overrides)
    return estrata.train_and_evaluate(
        *build_training(load_job(str(job_file), overrides), str(job_dir))
    )


def weights(path, name="weights"):
    return tf.train.load_variable(str(path), name)


def logged(folder, tag):
    events = (
        e
        for file in sorted(folder.glob("events.*"))
        for e in tf.compat.v1.train.summary_iterator(str(file))
    )
    return {e.step: v.simple_value for e in events for v in e.summary.value if v.tag == tag}


def test_many_steps_a_run_equal_one_step_a_run_with_exact_checkpoints_and_summaries(tmp_path):
    job = write_job(
        tmp_path,
        trips(600),
        train={"max_steps": 237, "checkpoint_steps": 100},
        model={"dropout": 0.2},
    )
    for name, steps_per_run in (("fast", 50), ("slow", 1)):
        metrics, _ = train(job, tmp_path / name, f"train.steps_per_run={steps_per_run}")
        assert metrics["global_step"] == 237
        assert {path.stem for path in (tmp_path / name).glob("*.index")} == {
            f"model.ckpt-{n}" for n in (100, 200, 237)
        }
    np.testing.assert_allclose(weights(tmp_path / "fast"), weights(tmp_path / "slow"), atol=1e-6)
    assert list(logged(tmp_path / "fast", "loss")) == [100, 200, 237]
    assert logged(tmp_path / "fast", "loss") == pytest.approx(
        logged(tmp_path / "slow", "loss"), rel=1e-4
    )


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    job = write_job(
        tmp_path,
        trips(600),
        train={"max_steps": 250, "checkpoint_steps": 100},
        model={"dropout": 0.2},
    )
    train(job, tmp_path / "whole")
    prepare(job, tmp_path / "resumed")
    for file in (tmp_path / "whole").glob("model.ckpt-100.*"):
        shutil.copy(file, tmp_path / "resumed")
    (tmp_path / "resumed/checkpoint").write_text('model_checkpoint_path: "model.ckpt-100"')
    train(job, tmp_path / "resumed")
    assert list(logged(tmp_path / "resumed", "loss")) == [200, 250]
    np.testing.assert_allclose(
        weights(tmp_path / "resumed"), weights(tmp_path / "whole"), atol=1e-6
    )


@pytest.mark.parametrize(("members", "dropout"), [(1, 0), ("folds", 0), (1, 0.2)])
def test_rows_held_in_memory_and_batches_in_parts_give_the_weights_of_the_plain_way(
    tmp_path, monkeypatch, members, dropout
):
    monkeypatch.setattr("trainer.data.preparation.writing._SHARD_BYTES", 4000)
    rows = trips(600).assign(tags=["a|b", "b|c|d", "", "d|a", "c|e"] * 120)
    job = write_job(
        tmp_path,
        rows,
        data={"features": [*FEATURES, "tags"], "kinds": {"tags": "list"}},
        train={"max_steps": 9, "batch_size": 256},
        model={"dropout": dropout, "members": members},
    )
    with monkeypatch.context() as patch:
        patch.delattr(inputs._TrainingData, "streamed")
        train(job, tmp_path / "fast")
    monkeypatch.setattr(inputs, "_MAX_CACHED_CELLS", 0)
    monkeypatch.setattr(threads, "_PARTS", {})
    train(job, tmp_path / "plain")
    for name in ("weights", "tables"):
        fast, plain = (weights(tmp_path / way, name) for way in ("fast", "plain"))
        np.testing.assert_allclose(fast, plain, atol=1e-4)


OWN_MODEL = """
import tensorflow as tf

def model_fn(features, labels, mode, params):
    slope = tf.compat.v1.get_variable("weights", initializer=0.0)
    prediction = slope * features["distance (km)"]
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, prediction)
    loss = tf.reduce_mean(tf.square(prediction - labels))
    tf.compat.v1.summary.scalar("own", tf.cast(tf.compat.v1.train.get_global_step() >= 0, "float"))
    step = None if params["way"] == "uncounted" else tf.compat.v1.train.get_global_step()
    # Or stock's summary hook would read the step now before its update, and now after.
    with tf.control_dependencies(tf.compat.v1.get_collection("global_step_read_op_cache")):
        train_op = tf.compat.v1.train.AdamOptimizer(0.01).minimize(loss, step)

    class Counter(tf.estimator.SessionRunHook):
        def after_run(self, context, values):
            print("hooked")

    hooks = [Counter()] * (params["way"] == "hooked")
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=hooks)
"""


def test_a_model_fn_trains_alike_with_a_hook_at_every_step_or_none(tmp_path, capsys):
    (tmp_path / "own.py").write_text(OWN_MODEL)
    settings = {"max_steps": 237, "checkpoint_steps": 100}
    job = write_job(tmp_path, trips(600), train=settings, model={"model_fn": "own.py:model_fn"})
    found = {}
    for way in ("bare", "hooked", "uncounted"):
        metrics, _ = train(job, folder := tmp_path / way, f"model.params.way={way}")
        saved = {path.stem for path in folder.glob("*.index")}
        summaries = logged(folder, "loss"), list(logged(folder, "own"))
        found[way] = metrics["global_step"], saved, weights(folder), summaries
    assert found["bare"] == found["hooked"]
    assert found["bare"][:3] == found["uncounted"][:3]
    assert found["bare"][:2] == (237, {f"model.ckpt-{n}" for n in (100, 200, 237)})
    assert capsys.readouterr().out.count("hooked\n") == 237


def test_validation_rows_keep_a_model_of_noise_from_overfitting(tmp_path):
    noise = pd.DataFrame(
        np.random.default_rng(0).normal(size=(1500, 13)).round(3), columns=[*"abcdefghijkl", "y"]
    )
    metrics, _ = train(write_job(tmp_path, noise, "y", train={"epochs": 30}), tmp_path / "run")
    assert min(logged(tmp_path / "run", "loss").values()) < 0.5, (
        "the weights in training did overfit"
    )
    assert metrics["r2"] > -0.15


@pytest.mark.parametrize("column", ["distance (km)", "zone/área", "shared", "start"])
def test_each_kind_of_column_can_be_the_only_feature(tmp_path, column):
    metrics, _ = train(
        write_job(tmp_path, trips(8000), data={"features": [column]}, train={"epochs": 2}),
        tmp_path / "run",
    )
    assert metrics["r2"] > 0.015


@pytest.fixture(scope="module")
def numbered_rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    job = write_job(
        folder,
        pd.DataFrame({"x": range(1003), "y": np.arange(1003) / 7}),
        "y",
        train={"batch_size": 32, "epochs": 2, "steps_per_run": 5},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.data.preparation.writing._SHARD_BYTES", 4000)
        manifest = prepare(job)
    return Prepared(str(folder / "run")), manifest, make_plan(load_job(str(job)), manifest)


def rows_read(source, share, first_step=0):
    blocks = list(Batches(*source, share).blocks(first_step))
    return np.concatenate(
        [
            np.where(b.row_seeds > 0, b.rows.records["numbers"].reshape(b.row_seeds.shape), -1)
            for b in blocks
        ]
    )


def test_after_a_resume_only_the_first_block_is_short(numbered_rows):
    blocks = Batches(*numbered_rows).blocks(first_step=4)
    assert [len(block.row_seeds) for block in blocks][:4] == [1, 5, 5, 5]


@pytest.mark.parametrize("window_bytes", [3000, 1 << 20])
@pytest.mark.parametrize("trainers", [1, 2, 3, 7])
def test_trainers_read_every_row_once_an_epoch(numbered_rows, monkeypatch, trainers, window_bytes):
    monkeypatch.setattr(batches, "_WINDOW_BYTES", window_bytes)
    _, manifest, plan = numbered_rows
    alone = rows_read(numbered_rows, TrainerSlot())
    first, second = (epoch[epoch >= 0] for epoch in np.split(alone, 2))
    assert len(set(first)) == len(first) == manifest.gradient_rows
    assert sorted(first) == sorted(second)
    assert list(first) != list(second)

    in_step = [rows_read(numbered_rows, TrainerSlot(i, trainers)) for i in range(trainers)]
    np.testing.assert_array_equal(np.hstack(in_step), alone)

    apart = [rows_read(numbered_rows, TrainerSlot(i, trainers, False)) for i in range(trainers)]
    assert sum(map(len, apart)) == plan.steps
    assert sorted(np.vstack(apart).ravel()) == sorted(alone.ravel())
    np.testing.assert_array_equal(
        rows_read(numbered_rows, TrainerSlot(0, trainers, False), 4), apart[0][4:]
    )


@settings(max_examples=40)
@given(
    st.datetimes(
        pd.Timestamp("1700-01-01").to_pydatetime(), pd.Timestamp("2200-01-01").to_pydatetime()
    ),
    st.sampled_from(["", "Z", "+05:30", "-0800", "-03"]),
    st.sampled_from("T "),
)
def test_the_graph_reads_times_as_pandas_does(moment, zone, separator):
    texts = [
        moment.isoformat(separator) + zone,
        moment.isoformat(separator, "minutes"),
        moment.date().isoformat(),
    ]
    seconds = Timestamp(name="t").encode_in_graph(tf.constant([*texts, ""]), None).numpy()
    np.testing.assert_allclose(
        seconds, [*(pd.Timestamp(text).timestamp() for text in texts), np.nan], atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("text", ["03/04/2024", "2024-13-01", "soon"])
def test_the_graph_refuses_a_time_that_it_cannot_read(text):
    with pytest.raises(tf.errors.InvalidArgumentError, match="takes ISO 8601"):
        Timestamp(name="t").encode_in_graph(tf.constant([text]), None)


@pytest.fixture(scope="module")
def trained_on(finished):
    return Prepared(str(finished("regression") / "run")).require_manifest()


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.none() | st.floats(allow_nan=False),
            st.none() | st.sampled_from(["north", "west", "North", "é"]),
            st.none() | st.booleans(),
            st.none() | st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)),
        ),
        min_size=1,
        max_size=20,
    )
)
def test_serving_turns_any_row_into_what_training_would_store(trained_on, values):
    schema, statistics = trained_on.table, trained_on.statistics
    columns = {
        c.name: pa.array(cells, c.arrow_type)
        for c, cells in zip(schema.features, zip(*values, strict=True), strict=True)
    }
    rows = pa.table(columns | {"fare": [0.0] * len(values)})
    *stored, _ = as_arrays(encode(schema, statistics, rows))
    served = encoding.from_raw(
        schema, statistics, tf.nest.map_structure(tf.constant, raw_columns(schema, rows))
    )
    for ours, theirs in zip(served, stored, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-14, atol=1e-6)
    encoded = encoding.Encoder(schema, statistics).encode(served)
    assert np.isfinite(encoded.values).all()
    assert ((encoded.fractions >= 0) & (encoded.fractions <= 1)).numpy().all()


@pytest.mark.parametrize("trained_as", ["Int64", "float"])
def test_whole_codes_are_known_however_pandas_holds_them(tmp_path, trained_as):
    tracts = pd.Series([17031081500, 17031081500, 17031081500, 7, 7, None] * 10, dtype="Int64")
    frame = pd.DataFrame({"tract": tracts.astype(trained_as), "y": np.arange(60) / 2})
    manifest = prepare(write_job(tmp_path, frame, "y", data={"kinds": {"tract": "category"}}))
    schema, statistics = manifest.table, manifest.statistics
    for dtype in ("Int64", "float"):
        asked = frame.assign(tract=tracts.astype(dtype))[2:6]
        asked.to_csv(tmp_path / "asked.csv")
        asked.to_parquet(tmp_path / "asked.parquet")
        sources = [from_frame(asked)]
        for name in ("asked.csv", "asked.parquet"):
            file = reader.open_file(str(tmp_path / name), schema.read_options)
            sources += [batch.cells for batch in reader.TypedFile(file, schema.columns).read()]
            assert encode(schema, statistics, sources[-1]).records["codes"].T.tolist() == [
                [2, 3, 3, 1]
            ]
        for rows in sources:
            raw = tf.nest.map_structure(tf.constant, raw_columns(schema, rows))
            served = encoding.from_raw(schema, statistics, raw)
            assert served.codes.numpy().tolist() == [[2, 3, 3, 1]]
