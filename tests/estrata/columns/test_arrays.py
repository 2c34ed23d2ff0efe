"""Array columns, from each format through to serving."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import tensorflow as tf

from estrata.columns import array
from estrata.columns.arrow import from_frame
from estrata.columns.kinds import infer_column
from estrata.data.files.tfrecord import tf_records
from estrata.errors import DataError, ServingError
from serving.errors import RequestError
from serving.servable import Servable
from tests.estrata.data.test_formats import rows_of
from tests.support import eval_rows, prepare, write_job
from tests.trainer.model.test_model import train
from trainer.frames import _stage
from trainer.model.network import encode_sequence
from trainer.prediction.predict import predict
from trainer.runs.ownership import owning

VALUES = np.random.default_rng(0).normal(size=(900, 6, 3)).astype(np.float32)
LABELS = (VALUES[:, -1, 0] - VALUES[:, -3, 1]).astype(float)


def save(folder, form, values=VALUES):
    path = folder / f"rows.{form.partition('-')[0]}"
    frame = pd.DataFrame({"x": list(values), "y": LABELS})
    folder.mkdir(exist_ok=True)
    if form == "npz":
        np.savez(path, x=values, y=LABELS)
    elif form == "jsonl":
        frame.to_json(path, orient="records", lines=True, double_precision=15)
    else:
        table = (
            pa.table({"x": array.from_numpy(values), "y": LABELS})
            if form == "parquet-tensor"
            else from_frame(frame)
        )
        pyarrow.parquet.write_table(table, path)
    return write_job(folder, label="y", data={"train": path.name})


@pytest.mark.parametrize("form", ["npz", "jsonl", "parquet-tensor", "parquet-lists"])
def test_each_format_gives_the_same_arrays(tmp_path, form):
    (column,) = prepare(save(tmp_path, form)).table.features
    rows = eval_rows(tmp_path / "run")
    assert (column.kind, column.shape) == ("array", (6, 3))
    np.testing.assert_allclose(
        np.stack(rows["x"]), VALUES[rows["__row__"]].reshape(-1, 18), atol=1e-7
    )


@pytest.mark.parametrize(("form", "place"), [("parquet-lists", "row 701"), ("jsonl", "line 701")])
def test_a_wrong_shape_is_reported_with_its_place(tmp_path, form, place):
    values = [*VALUES[:700], VALUES[700].T, *VALUES[701:]]
    with pytest.raises(
        DataError, match=rf"{place}: column 'x': expected shape \(6, 3\), found \(3, 6\)"
    ):
        prepare(save(tmp_path, form, values))


def test_an_lstm_learns_order_and_its_export_checks_shapes(tmp_path):
    metrics, (export,) = train(save(tmp_path, "npz"), tmp_path / "run", "train.epochs=40")
    assert metrics["r2"] > 0.85
    servable = Servable("m", 1, export.decode())
    servable.warm_up()
    direct = servable.run("serving_default", {"x": VALUES[:1]})["prediction"]
    example = tf.train.Example()
    example.features.feature["x"].float_list.value.extend(VALUES[0].ravel())
    assert servable.run("regress", {"inputs": np.array([example.SerializeToString()], object)})[
        "outputs"
    ] == pytest.approx(direct, abs=1e-5)
    turned = VALUES[:2].transpose(0, 2, 1)
    message = r"x'?: expected shape \(6, 3\), found \(3, 6\)"
    with pytest.raises(RequestError, match=message):
        servable.run("serving_default", {"x": turned})
    with pytest.raises(ServingError, match=message):
        servable.model.run_rows(from_frame(pd.DataFrame({"x": list(turned)})))


def test_the_same_rows_in_another_order_are_staged_once(tmp_path):
    frame = pd.DataFrame({"x": list(VALUES[:50]), "y": LABELS[:50]})
    with owning(str(tmp_path), "run") as written:
        first = _stage(frame, written, "train")
        assert _stage(frame[::-1], written, "train") == first
        assert _stage(frame.assign(y=LABELS[50:100]), written, "train") != first


def test_the_lstms_gradient_is_its_slope():
    def encoder(weights, values):
        return encode_sequence(tf.constant(values, tf.float32), weights[:-1], weights[-1])

    random = np.random.default_rng(0)
    weights, direction = (
        tf.constant(random.normal(0, 0.5, (3 + 4 + 1, 4 * 4)), tf.float32) for _ in range(2)
    )
    with tf.GradientTape() as tape:
        tape.watch(weights)
        total = tf.reduce_sum(encoder(weights, VALUES[:5]))
    up, down = (
        tf.reduce_sum(encoder(weights + step * direction, VALUES[:5])) for step in (1e-2, -1e-2)
    )
    slope = tf.tensordot(tape.gradient(total, weights), direction, 2)
    assert float(slope) == pytest.approx(float(up - down) / 2e-2, rel=1e-2)


def sequence_examples(path, sequences, labels):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for steps, label in zip(sequences, labels, strict=True):
            example = tf.train.SequenceExample()
            example.context.feature["y"].float_list.value.append(label)
            for step in steps:
                example.feature_lists.feature_list["x"].feature.add().float_list.value.append(step)
            writer.write(example.SerializeToString())


def test_a_model_learns_from_sequences_whose_length_varies(tmp_path):
    lists = [steps[: 1 + row % 6, 0] for row, steps in enumerate(VALUES)]
    labels = np.array([steps[-1] for steps in lists])
    sequence_examples(tmp_path / "rows.tfrecord", lists, labels)
    job = write_job(tmp_path, label="y", data={"train": "rows.tfrecord"})
    metrics, (export,) = train(job, tmp_path / "run", "train.max_steps=200")
    assert metrics["r2"] > 0.85

    def predicted(name):
        predict(export.decode(), [str(tmp_path / name)], str(tmp_path / "out.csv"), {})
        return pd.read_csv(tmp_path / "out.csv")["prediction"].to_numpy()

    expected = predicted("rows.tfrecord")
    assert np.corrcoef(expected, labels)[0, 1] > 0.92
    servable, examples = Servable("m", 1, export.decode()), []
    for steps in lists[:6]:
        example = tf.train.Example()
        example.features.feature["x"].float_list.value.extend(steps)
        examples.append(example.SerializeToString())
    found = servable.run("regress", {"inputs": np.array(examples, object)})["outputs"]
    assert found.ravel() == pytest.approx(expected[:6], abs=1e-4)
    sequence = next(tf_records(str(tmp_path / "rows.tfrecord"), None))
    with pytest.raises(RequestError, match="Send each feature list as a feature"):
        servable.run("regress", {"inputs": np.array([sequence], object)})
    ends = [np.pad(lists[2], room, constant_values=np.nan) for room in ((0, 5), (5, 0))]
    found = servable.run("serving_default", {"x": np.array(ends)[..., None]})["prediction"]
    assert found == pytest.approx([expected[2]] * 2, abs=1e-4)
    sequence_examples(tmp_path / "long.tfrecord", [np.ones(9)], [0])
    with pytest.raises(DataError, match=r"record 1: column 'x' has 9 steps, .* data\.shapes"):
        predicted("long.tfrecord")


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize(("data", "steps"), [({}, 4), ({"shapes": {"x": [5]}}, 5)])
def test_lists_of_fractions_are_numbers_whatever_their_length(tmp_path, form, data, steps):
    lists = [[row + 0.5] * (row % 4) for row in range(20)]
    frame = pd.DataFrame({"x": lists, "pair": [[row + 0.5, 1] for row in range(20)]})
    frame["range"], frame["y"] = "[0.5, 1.5]", np.arange(20) / 4
    path = tmp_path / f"rows.{form}"
    frame.to_parquet(path) if form == "parquet" else frame.to_json(path, orient="records")
    row = rows_of(path, **data)[2]
    np.testing.assert_array_equal(row["x"], [2.5, 2.5, *[np.nan] * (steps - 2)])
    assert (row["pair"], row["range"]) == ([2.5, 1], "[0.5, 1.5]")


def test_a_warm_start_keeps_the_earlier_padding():
    earlier, now = (
        infer_column("x", pa.array([[0.5] * n for n in range(1, most)])) for most in (9, 5)
    )
    assert (earlier.shape, now.shape, now.keep_kind_of(earlier).shape) == ((8, 1), (4, 1), (8, 1))
