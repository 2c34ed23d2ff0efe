"""However a program reads a sample, its metrics are weighted or it stops; and only then."""

import functools
import glob
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import estrata
from estrata.lifecycle.evaluator import guards, in_memory_rows
from estrata.sampling import sample_files
from estrata.sampling.draw import draw_sample
from estrata.sampling.survey import SampleOptions
from tests.estrata.lifecycle.evaluator import models
from tests.support import run

v1, Dataset = tf.compat.v1, tf.data.Dataset
WHOLE = pd.DataFrame({"x": models.X, "y": models.Y})
REMEDY = r"estrata\.Sample\(.*\)\.input_fn\(read\)"


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawn")
    WHOLE.to_csv(folder / "eval.csv", index=False)
    WHOLE.to_parquet(folder / "eval.parquet")
    for kind in ("csv", "parquet"):
        with mock.patch("estrata.sampling.layout._TARGET_FILE_COUNT", 10):  # For speed.
            draw_sample(
                [f"{folder}/eval.{kind}"], f"{folder}/{kind}", SampleOptions(200, label="y")
            )
    for copy in ("copy", "parquet-copy"):
        source = folder / ("csv" if copy == "copy" else "parquet")
        shutil.copytree(source, folder / copy, ignore=shutil.ignore_patterns("*.json", "probe"))
    (folder / "names.txt").write_text("\n".join(glob.glob(f"{folder}/csv/*.csv")))
    return folder


@pytest.fixture(autouse=True)
def _in_a_new_program(drawn, monkeypatch):
    monkeypatch.chdir(drawn)
    monkeypatch.setattr(sample_files, "visited", set())
    monkeypatch.setattr(sample_files, "loaded", set())


def names(pattern="csv/*.csv"):
    return sorted(glob.glob(pattern))


def batched(rows):
    return rows.batch(64).map(lambda x, y: ({"x": x}, y))


def rows_of(files):
    return tf.data.experimental.CsvDataset(files, [0.0, 0.0], header=True)


def read(files):
    return batched(rows_of(files))


def read_each(files):
    return batched(files.flat_map(rows_of))


def load(files, reader=pd.read_csv):
    return pd.concat(map(reader, files))


def slices(frame):
    return batched(Dataset.from_tensor_slices((frame.x.astype("f4"), frame.y.astype("f4"))))


def generated(rows):
    return batched(Dataset.from_generator(rows, output_signature=(tf.TensorSpec([]),) * 2))


def lazily(files, opening=open):
    def rows():
        for name in files:
            with opening(name) as file:
                yield from (tuple(map(float, line.split(","))) for line in list(file)[1:])

    return generated(rows)


def by_py_func(files):
    def columns(number):
        return tuple(pd.read_csv(files[number]).to_numpy("f4").T)

    read = Dataset.range(len(files)).map(
        lambda n: tf.numpy_function(columns, [n], [tf.float32] * 2)
    )
    return read.map(lambda x, y: ({"x": tf.reshape(x, [-1])}, tf.reshape(y, [-1])))


def holding(frame, make=slices):
    return lambda: make(frame)


def holding_rows(frame):
    rows = list(frame.itertuples(index=False, name=None))
    return lambda: generated(lambda: iter(rows))


def standardised(frame):
    return frame.assign(x=(frame.x - frame.x.mean()) / frame.x.std())


def with_gaps(frame):
    is_an_end = frame.x.isin([frame.x.min(), frame.x.max()])
    return frame[(np.arange(len(frame)) % 7 > 0) | is_an_end]


def arrow(name):
    return pq.read_table(name).to_pandas()


WEIGHTED = {
    "list": lambda: lambda: read(names()),
    "split": lambda: (
        lambda: read_each(Dataset.from_tensor_slices(tf.strings.split(",".join(names()), ",")))
    ),
    "glob": lambda: lambda: read_each(Dataset.list_files("cs?/*.csv")),
    "generator": lambda: estrata.Sample("csv").input_fn(lazily),
    "pandas": lambda: estrata.Sample("csv").input_fn(lambda files: slices(load(files))),
}
STOPPED = {
    "read_csv": lambda: lambda: slices(load(names())),
    "read_parquet": lambda: lambda: slices(load(names("parquet/*.parquet"), pd.read_parquet)),
    "arrow": lambda: lambda: slices(load(names("parquet/*.parquet"), arrow)),
    "held": lambda: holding(load(names())),
    "held_parquet": lambda: holding(load(names("parquet/*.parquet"), arrow)),
    "held_scaled": lambda: holding(standardised(load(names())).sample(frac=1)),
    "held_filtered": lambda: holding(standardised(with_gaps(load(names())))),
    "held_half": lambda: holding(load(names()[::2])),
    "held_rows": lambda: holding_rows(load(names())),
    "numpy_input_fn": lambda: v1.estimator.inputs.numpy_input_fn(
        {"x": (rows := load(names()).to_numpy("f4"))[:, 0]}, rows[:, 1], shuffle=False
    ),
    "generator": lambda: lambda: lazily(names()),
    "gfile": lambda: lambda: lazily(names(), tf.io.gfile.GFile),
    "py_func": lambda: lambda: by_py_func(names()),
    "some_files": lambda: lambda: read(names()[:5]),
    "probe": lambda: lambda: read(names("csv/probe/*")),
    "some_by_glob": lambda: lambda: read_each(Dataset.list_files("csv/*-00.csv")),
    "after_other_files": lambda: lambda: read(["eval.csv", *names()]),
    "joined_glob": lambda: lambda: read_each(Dataset.list_files(tf.strings.join(["cs", "v/*v"]))),
    "listed_in_a_file": lambda: lambda: read_each(tf.data.TextLineDataset("names.txt")),
    "formatted": lambda: (
        lambda: batched(
            Dataset.range(2).flat_map(
                lambda n: rows_of(tf.strings.format("csv/stratum-0{}-00.csv", n))
            )
        )
    ),
    "generated_names": lambda: holding(
        names(), lambda files: read_each(Dataset.from_generator(lambda: files, tf.string, []))
    ),
}


def train_and_evaluate(folder, train, evaluate):
    specs = tf.estimator.TrainSpec(train, 1), tf.estimator.EvalSpec(evaluate)
    return estrata.train_and_evaluate(models.estimator(folder), *specs)[0]


def evaluate(folder, input_fn, **named):
    estimator = models.estimator(folder)
    return guards.evaluate(estimator.evaluate, estimator, input_fn, **named)


def weighted_mean(column):
    manifest = json.loads(Path("csv/sample.json").read_text())
    means = [
        stratum["rows"] * load(f"csv/{file['name']}" for file in stratum["files"])[column].mean()
        for stratum in manifest["strata"]
    ]
    return sum(means) / len(WHOLE)


@pytest.mark.parametrize("way", WEIGHTED)
def test_evaluate_weights_a_sample(tmp_path, way):
    metrics = evaluate(tmp_path, WEIGHTED[way](), steps=2)
    assert metrics["label"] == pytest.approx(weighted_mean("y"), rel=1e-6)
    assert load(names()).y.mean() > 1.5 * metrics["label"]


@pytest.mark.parametrize("way", STOPPED)
def test_a_sample_that_cannot_be_weighted_stops_evaluation_and_training(tmp_path, way):
    with pytest.raises(estrata.EstrataError, match=REMEDY):
        evaluate(tmp_path, STOPPED[way]())
    assert not list(tmp_path.glob("eval/*"))
    with pytest.raises(estrata.EstrataError, match="training input reads the sample"):
        guards.train(models.estimator(tmp_path).train, STOPPED[way](), steps=1)


@pytest.mark.parametrize("way", ["held", "generator"])
def test_train_and_evaluate_stops_too(tmp_path, way):
    with pytest.raises(estrata.EstrataError, match=REMEDY):
        train_and_evaluate(tmp_path / "a", models.whole, STOPPED[way]())
    for input_fn in (STOPPED[way](), WEIGHTED["generator" if way == "held" else "glob"]()):
        with pytest.raises(estrata.EstrataError, match="training input reads the sample"):
            train_and_evaluate(tmp_path / "b", input_fn, models.whole)


class Feeding(tf.estimator.SessionRunHook):
    """Starts its input with a value that the graph does not have."""

    def __init__(self, load, dtype, make):
        self.load, self.dtype, self.make = load, dtype, make

    def input_fn(self):
        self.fed = v1.placeholder(self.dtype, [None])
        self.iterator = v1.data.make_initializable_iterator(self.make(self.fed))
        return self.iterator.get_next()

    def after_create_session(self, session, coord):
        session.run(self.iterator.initializer, {self.fed: self.load()})


def test_what_a_hook_feeds_is_checked(tmp_path):
    def of_values(x):
        return batched(Dataset.from_tensor_slices((x, tf.cast(x > 0, tf.float32))))

    frame = load(names())
    for hook in (Feeding(names, tf.string, read), Feeding(frame.x.to_numpy, tf.float32, of_values)):
        with pytest.raises(estrata.EstrataError, match=REMEDY):
            evaluate(tmp_path, hook.input_fn, hooks=[hook])
    hook = Feeding(lambda: ["eval.csv"], tf.string, read)
    assert evaluate(tmp_path, hook.input_fn, hooks=[hook])["label"] == pytest.approx(WHOLE.y.mean())


def test_a_copy_without_its_weights_is_stopped(tmp_path):
    for input_fn in [
        lambda: read(names("copy/*")),
        lambda: read_each(Dataset.list_files("copy/*")),
        holding(load(names("copy/*"))),
        holding(load(names("parquet-copy/*"), arrow)),
    ]:
        with pytest.raises(estrata.EstrataError, match=r"copy has no sample\.json"):
            evaluate(tmp_path, input_fn)


def test_other_rows_beside_a_sample_are_trained_on_and_evaluated_as_they_are(tmp_path):
    class Peek(tf.estimator.SessionRunHook):
        def end(self, session):
            load(names()[:1])

    def after_a_look_at_the_header():
        return slices(WHOLE[pd.read_csv(names()[0]).columns])

    assert len(load(names())) == 200
    other = pd.DataFrame({"x": np.random.default_rng(5).normal(size=200), "y": [0, 1] * 100})
    inputs = {
        "sample": estrata.Sample("csv").input_fn(read),
        "header": after_a_look_at_the_header,
        "generator": lambda: lazily(["eval.csv"]),
        "first_rows": holding(WHOLE[:200]),
        "other": holding_rows(other),
    }
    specs = [tf.estimator.EvalSpec(fn, name=name, hooks=[Peek()]) for name, fn in inputs.items()]
    train = tf.estimator.TrainSpec(holding(other), 1, [Peek()])
    metrics, _ = estrata.train_and_evaluate(models.estimator(tmp_path), train, specs)
    expected = [weighted_mean("y"), WHOLE.y.mean(), WHOLE.y.mean(), WHOLE.y[:200].mean(), 0.5]
    assert [metrics[f"{name}/label"] for name in inputs] == pytest.approx(expected)


def test_any_other_input_gets_stocks_evaluation_and_arguments(tmp_path):
    class Inputs:
        def method(self, mode, params):
            assert (mode, params) == ("eval", {})
            return slices(WHOLE)

        __call__ = method

    expected = models.estimator(tmp_path).evaluate(holding(WHOLE), steps=3)
    for input_fn in (Inputs(), Inputs().method, functools.partial(Inputs.method, None)):
        assert evaluate(tmp_path, input_fn, steps=3) == expected


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_held_tfrecords_are_recognised(tmp_path, compression):
    records = []
    with tf.io.TFRecordWriter(path := str(tmp_path / "stratum-00-00"), compression) as writer:
        for x in models.X[:50]:
            example = tf.train.Example()
            example.features.feature["x"].float_list.value.append(x)
            records.append(example.SerializeToString())
            writer.write(records[-1])
    for held in (records, np.array(records, object), models.X[:40]):
        assert in_memory_rows.match_files([held], [path])
    assert not in_memory_rows.match_files([models.X[25:75]], [path])


def test_most_of_a_loaded_sample_of_whole_numbers_is_recognised(tmp_path):
    ages, others = np.random.default_rng(0).integers(18, 70, (2, 1000))
    pd.DataFrame({"age": ages, "y": 0}).to_csv(path := str(tmp_path / "stratum-00-00.csv"))
    assert in_memory_rows.match_files([ages[:900] / 100], [path])
    assert not in_memory_rows.match_files([others[:900]], [path])


PROGRAM = """
import glob, pandas as pd
held = pd.concat(map(pd.read_csv, glob.glob("csv/*.csv")))
import sys, tensorflow as tf
read = lambda files: lambda: tf.data.experimental.make_csv_dataset(
    files, 64, label_name="y", num_epochs=1
)
model = tf.estimator.LinearRegressor([tf.feature_column.numeric_column("x")], sys.argv[1])
model.train(read("eval.csv"), steps=1)
print("mean", model.evaluate(input_fn=read("csv/*.csv"))["label/mean"])
in_memory = lambda: tf.data.Dataset.from_tensors(({"x": held.x.values}, held.y.values))
for call, input_fn in [(model.evaluate, in_memory), (model.train, read("csv/*.csv"))]:
    try:
        call(input_fn, steps=1)
    except ValueError as error:
        print(error)
"""


def test_an_unedited_programs_own_calls(tmp_path):
    mean, evaluation, training = run(
        sys.executable, "-m", "estrata", "-c", PROGRAM, tmp_path, cwd=os.getcwd()
    ).stdout.splitlines()
    assert float(mean.split()[1]) == pytest.approx(weighted_mean("y"), rel=1e-6)
    assert "input_fn(read)" in evaluation and "training input reads the sample" in training
