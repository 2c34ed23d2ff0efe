"""What holds for every kind of column, and what it takes to add a kind or a metric."""

import datetime
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from estrata.columns.arrow import as_input
from estrata.columns.column import LISTS
from estrata.columns.kinds import KINDS, Category, Number, infer_column
from estrata.columns.statistics import Statistics
from estrata.evaluation.metric_types import MomentMetric
from estrata.evaluation.metrics import METRICS
from estrata.evaluation.regression import Regression
from tests.support import ROOT, prepare, write_job
from tests.trainer.model.test_model import logged, train
from trainer.data import stored
from trainer.data.manifest import Prepared
from trainer.data.schema import Schema
from trainer.job import load_job
from trainer.model.batches import Batches
from trainer.model.encoding import from_raw
from trainer.model.examples import parse_examples
from trainer.model.plan import make_plan
from trainer.runs.reporting import result_and_report
from trainer.tasks import TASKS

# For each kind, values to learn from, and any that a request might hold.
VALUES = {
    "number": ([1.25, 2.5, 7.1], st.floats(allow_nan=False) | st.just(-999.0)),
    "category": (
        ["north end", "é", "17"],
        st.text("norh edtNÉé\u00a0") | st.sampled_from(["North End", "17.0", "-999", "NULL"]),
    ),
    "boolean": ([True, False], st.booleans()),
    "timestamp": (
        [datetime.datetime(2024, 3, 1)],
        st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1)),
    ),
    "array": (
        [[1.0, 2.0, 3.0]],
        st.lists(st.floats(width=32) | st.just(-999.0), min_size=3, max_size=3),
    ),
}


@pytest.mark.parametrize("kind", [kind for kind in KINDS if KINDS[kind].form != LISTS])
@settings(max_examples=30)
@given(st.data())
def test_a_request_gives_what_training_would_store(kind, data):
    learnt_from, cells = VALUES[kind]
    sample = pa.array(learnt_from * 5)
    column = infer_column("x", sample, missing=["-999"])
    assert column.kind == kind
    statistics = Statistics(label_mean=(), label_scale=())
    column.fit(pa.chunked_array([column.read(sample, (), str)]), statistics, 1)
    asked = data.draw(st.lists(cells | st.none() if column.is_scalar else cells, min_size=1))
    values = pa.array(asked, sample.type)
    raw = tf.constant(as_input("x", values, column.served_as, column.shape))
    np.testing.assert_allclose(
        column.encode_in_graph(raw, statistics),
        column.encode(column.read(values, (), str), statistics),
        rtol=1e-14,
        atol=1e-5,
    )


def test_nothing_else_branches_on_a_kind_or_a_task():
    names = "|".join([*KINDS, *TASKS])
    classes = "|".join(
        [
            *(kind.__name__ for kind in (*KINDS.values(), *TASKS.values())),
            "Binary",
            "Classification",
            "Regression",
        ]
    )
    branch = re.compile(
        rf'([=!]= | in [(\[{{])"({names})"|\.(kind|task) ([=!]=|in) (?!"[a-zA-Z]")'
        rf"|isinstance\(.* ({classes})\b"
        r"|\b(if|not|bool\() ?[\w.]*(schema|table|head|task)\.classes"
    )
    found = [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path in (ROOT / "trainer").rglob("*.py")
        if path.parent.name != "tasks"
        for line in path.read_text().splitlines()
        if branch.search(line) and "dtype.kind" not in line and "pa.types" not in line
    ]
    assert found == []


class Stars(Number):
    """A rating such as ***, as its length."""

    kind: str = "stars"

    @classmethod
    def matches(cls, sample, missing, date_format):
        return sample.type == pa.string() and pc.all(pc.starts_with(sample, "*")).as_py()

    def parse(self, text, formats):
        return pc.utf8_length(text).cast(pa.float64())

    def derived_inputs(self, numbers):
        return {f"{self.name} (odd)": numbers % 2.0}


def test_a_new_kind_and_a_new_metric_each_take_one_place(tmp_path, monkeypatch):
    bias = MomentMetric(Regression, "below_one", lambda found: [found.predicted - found.truth])
    monkeypatch.setitem(KINDS, "stars", Stars)
    monkeypatch.setitem(METRICS, "bias", bias)
    counts = np.arange(600) % 5 + 1
    frame = pd.DataFrame({"rating": ["*" * count for count in counts], "y": counts**2 / 2})
    job = write_job(tmp_path, frame, "y", train={"max_steps": 200})
    metrics, (export,) = train(job, tmp_path / "run")
    result, report = result_and_report(
        load_job(str(job)), str(tmp_path / "run"), export.decode(), 200
    )
    manifest = Prepared(str(tmp_path / "run")).require_manifest()
    assert (manifest.table.features[0].kind, len(manifest.statistics.quantities)) == ("stars", 2)
    assert result["metrics"]["r2"]["value"] > 0.99
    assert result["metrics"]["bias"]["value"] == pytest.approx(metrics["bias"], abs=1e-6)
    assert logged(tmp_path / "run/eval", "bias")[200] == pytest.approx(metrics["bias"], abs=1e-6)
    assert b"bias" in report


class Letters(Category):
    """Any number of values a row."""

    kind: str = "letters"
    form = LISTS

    @classmethod
    def matches(cls, sample, missing, date_format):
        return False

    def fit(self, values, statistics, same_kind_count):
        pass

    def encode(self, values, statistics):
        lists = [list((cell or "").encode()) for cell in values.to_pylist()]
        return pa.array(lists, pa.list_(pa.int32()))


def test_lists_of_any_length_stay_with_their_rows_through_shards_and_batches(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "letters", Letters)
    monkeypatch.setattr("trainer.data.preparation.writing._SHARD_BYTES", 2000)
    monkeypatch.setattr("estrata.data.files.formats.CHUNK_BYTES", 5000)
    monkeypatch.setattr("trainer.model.batches._WINDOW_BYTES", 3000)
    frame = pd.DataFrame(
        [(i, f"r{i}" * (i % 7), "z" * (i % 3), i / 2) for i in range(700)], columns=list("xaby")
    )
    kinds = {"kinds": {"a": "letters", "b": "letters"}}
    job = write_job(tmp_path, frame, "y", data=kinds, train={"epochs": 1, "steps_per_run": 5})
    manifest = prepare(job)
    plan = make_plan(load_job(str(job)), manifest)
    read = {}
    for rows, row_seeds in Batches(Prepared(str(tmp_path / "run")), manifest, plan).blocks():
        bags = [np.split(ids.astype(np.uint8), np.cumsum(counts)) for ids, counts in rows.bags()]
        for place in np.flatnonzero(row_seeds):
            texts = [bytes(bag[place]).decode() for bag in bags]
            read[int(rows.records["numbers"][place, 0])] = texts
    assert len(read) == manifest.gradient_rows
    assert read == {x: list(frame.loc[x, ["a", "b"]]) for x in read}


def test_a_rows_weight_is_stored_with_it(tmp_path):
    x, y, weight = (Number(name=name) for name in "xyw")
    schema = Schema(task="regression", features=(x,), labels=(y,), weight=weight)
    rows = pa.table({"x": [1.0, 2.0, 3.0], "y": [0.0, 1.0, 0.0], "w": [0.5, 2.0, 8.0]})
    encoded = stored.encode(schema, stored.fit_statistics(schema, rows), rows)
    encoded.take([2, 0, 1]).write(str(tmp_path / "shard"))
    read = stored.EncodedRows.read(str(tmp_path / "shard"), stored.record_type(schema), 1, 2)
    # As multiples of the mean.
    assert stored.record_weights(read.records) == pytest.approx([0.5 / 3.5, 2 / 3.5])


def served_from_examples(width):
    """Numbers, of which every other one is rounded, and categories between them."""
    numbers = [Number(name=f"x{place}") for place in range(width)]
    features = (*numbers[:2], Category(name="a"), *numbers[2:], Category(name="b"))
    schema = Schema(task="regression", features=features, labels=(Number(name="y"),))
    statistics = Statistics(
        label_mean=(),
        label_scale=(),
        vocabularies={"a": ("one",), "b": ("two", "one")},
        float32_columns=tuple(column.name for column in numbers[::2]),
    )
    return tf.function(
        lambda records: from_raw(schema, statistics, parse_examples(schema, records))[:2],
        input_signature=[tf.TensorSpec([None], tf.string)],
        autograph=False,
    )


def text_examples(*rows):
    examples = [tf.train.Example() for _ in rows]
    for example, row in zip(examples, rows, strict=True):
        for name, cells in row.items():
            example.features.feature[name].bytes_list.value.extend(cells.encode().split())
    return [example.SerializeToString() for example in examples]


def test_alike_columns_share_their_ops_and_keep_their_own_values_and_names():
    narrow, wide = served_from_examples(4), served_from_examples(200)
    sizes = [len(each.get_concrete_function().graph.get_operations()) for each in (narrow, wide)]
    assert sizes[0] == sizes[1]
    numbers, codes = narrow(text_examples({"x2": "0.1", "x3": "0.1", "b": "one"}, {"x0": "7"}))
    expected = [[np.nan, 7], [np.nan] * 2, [np.float32(0.1), np.nan], [0.1, np.nan]]
    np.testing.assert_array_equal(numbers, expected)
    assert codes.numpy().tolist() == [[1, 1], [3, 1]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="x3 takes one number"):
        narrow(text_examples({"x0": "1"}, {"x3": "1 2"}))
