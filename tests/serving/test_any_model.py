"""`predict`, `batch-predict` and `push --export` on models that no estrata job made."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from estrata.errors import DataError, JobError, ServingError
from estrata.prediction.call_size import rows_per_call
from estrata.prediction.encoding import serialize
from estrata.prediction.examples import Feature, parsed_inputs
from estrata.prediction.saved_model import SavedModel
from serving.interface import signature_breaks
from tests.support import export_of, shared
from trainer.commands.__main__ import app

SPEC = {
    "id": tf.io.FixedLenFeature([], tf.int64),
    "zip": tf.io.FixedLenFeature([], tf.string),
    "price": tf.io.FixedLenFeature([], tf.float32, -1.0),
    "point": tf.io.FixedLenFeature([2], tf.float32),
    "tags": tf.io.VarLenFeature(tf.string),
    "counts": tf.io.RaggedFeature(tf.int64),
}
# Guessing types from these values would go wrong for each of the first three.
ROWS = [
    {"id": 2**60 + 1, "zip": "007", "price": 3, "point": [1, 2], "tags": ["a", "é"], "counts": [1]},
    {"id": 2, "zip": "NA", "price": None, "point": [0.5, 4], "tags": [], "counts": [2, 3]},
    {"id": 3, "zip": "", "price": 5, "point": [0, 0], "tags": ["1"], "counts": None},
]
FORMATS = ["csv", "jsonl", "parquet", "tfrecord"]


def estrata(*arguments):
    app(list(map(str, arguments)), standalone_mode=False)


def record(row):
    example = tf.train.Example()
    for name, value in row.items():
        if value is not None:
            values = np.ravel(value).tolist()
            kind = SPEC[name].dtype if name in SPEC else tf.float32
            field = {tf.int64: "int64", tf.float32: "float", tf.string: "bytes"}[kind] + "_list"
            listed = getattr(example.features.feature[name], field)
            listed.value.extend([v.encode() if isinstance(v, str) else v for v in values])
    return example.SerializeToString()


def written(folder, rows, kind):
    path = folder / f"rows.{kind}"
    if kind == "tfrecord":
        with tf.io.TFRecordWriter(str(path), "GZIP") as writer:
            for row in rows:
                writer.write(record(row))
    elif kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif kind == "parquet":
        pd.DataFrame(rows).to_parquet(path)
    else:
        cells = pd.DataFrame(rows).map(lambda v: json.dumps(v) if isinstance(v, list) else v)
        cells.to_csv(path, index=False)
    return path


def predicted(model, data, *options):
    output = data.parent / "out.parquet"
    estrata("predict", model, data, "-o", output, *options)
    return {name: [np.array(v).tolist() for v in c] for name, c in pd.read_parquet(output).items()}


def by_tensorflow(model, signature="serving_default", **inputs):
    loaded = tf.saved_model.load(str(model))
    outputs = loaded.signatures[signature](**{n: tf.constant(v) for n, v in inputs.items()})
    return {
        name: np.char.decode(v.numpy().astype("S")).tolist()
        if v.dtype == tf.string
        else v.numpy().tolist()
        for name, v in outputs.items()
    }


def saved(folder, function, **inputs):
    module = tf.Module()
    module.call = tf.function(function)
    specs = {name: tf.TensorSpec(*spec, name) for name, spec in inputs.items()}
    tf.saved_model.save(module, str(folder), module.call.get_concrete_function(**specs))
    return folder


def echo(features):
    tags = tf.strings.reduce_join(tf.sparse.to_dense(features["tags"]), 1)
    dense = {name: features[name] for name in ("id", "zip", "price", "point")}
    return dense | {"tags": tags, "counts": tf.reduce_sum(features["counts"], 1)}


def parsing(folder, spec=SPEC, answer=echo):
    parse = tf.function(lambda records: answer(tf.io.parse_example(records, spec)))
    return saved(folder, lambda examples: parse(examples), examples=([None], tf.string))


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    return parsing(tmp_path_factory.mktemp("parser"))


@pytest.fixture(scope="module")
def canned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("canned")
    columns = [
        tf.feature_column.numeric_column("price", default_value=0.0),
        tf.feature_column.categorical_column_with_vocabulary_list("zip", ["007", "NA"]),
    ]
    rows = {"price": [1.0, 2.0, 3.0], "zip": ["007", "NA", "x"]}, [0, 1, 1]
    estimator = tf.estimator.LinearClassifier(columns, str(folder))
    estimator.train(lambda: tf.data.Dataset.from_tensors(rows))
    spec = tf.feature_column.make_parse_example_spec(columns)
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    estimator.export_saved_model(str(folder / "export/final"), receiver)
    return folder


@pytest.mark.parametrize("kind", FORMATS)
def test_examples_are_built_in_the_types_that_the_graph_parses(tmp_path, parser, kind):
    expected = by_tensorflow(parser, examples=list(map(record, ROWS)))
    assert (expected["id"][0], expected["zip"]) == (2**60 + 1, ["007", "NA", ""])
    assert predicted(parser, written(tmp_path, ROWS, kind)) == expected


def test_an_estimators_folder_and_its_other_signatures(tmp_path, canned):
    (export,) = canned.glob("export/final/*")
    data, records = written(tmp_path, ROWS[:2], "csv"), list(map(record, ROWS[:2]))
    assert predicted(canned, data) == by_tensorflow(export, inputs=records)
    with pytest.raises(JobError, match="is not a file of predictions"):
        predicted(canned, data, "--signature", "predict")
    (tmp_path / "out.parquet").unlink()
    expected = by_tensorflow(export, "predict", examples=records)
    for _ in range(2):
        found = predicted(canned, data, "--signature", "predict")
        assert found["probabilities"] == expected["probabilities"]
        assert found["class_ids"] == np.ravel(expected["class_ids"]).tolist()
    with pytest.raises(JobError, match="Did you mean 'predict'"):
        predicted(canned, data, "--signature", "predic")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_keras_models_named_inputs(tmp_path, kind, keras_model):
    inputs = {
        "zip": [[row["zip"]] for row in ROWS],
        "point": np.float32([r["point"] for r in ROWS]),
    }
    found = predicted(keras_model, written(tmp_path, ROWS, kind))
    assert found == by_tensorflow(keras_model, **inputs)


@pytest.fixture(scope="module")
def keras_model(tmp_path_factory):
    layers, folder = tf.keras.layers, tmp_path_factory.mktemp("keras")
    code, point = tf.keras.Input(1, name="zip", dtype=tf.string), tf.keras.Input(2, name="point")
    known = layers.StringLookup(vocabulary=["007", "NA"], output_mode="one_hot")(code)
    scores = layers.Dense(3, name="scores")(layers.concatenate([known, point]))
    tf.saved_model.save(tf.keras.Model([code, point], scores), str(folder))
    return folder


def test_rows_of_different_lengths_are_neither_mixed_nor_padded(tmp_path):
    model = saved(tmp_path / "m", lambda x: {"twice": 2 * x}, x=([None, None], tf.int32))
    rows = [[1, 2, 3], [4], [5, 6], [7, 8]]
    data = written(tmp_path, [{"x": row} for row in rows], "jsonl")
    estrata("predict", model, data, "-o", tmp_path / "out.csv")
    found = pd.read_csv(tmp_path / "out.csv")["twice"].map(json.loads)
    assert found.tolist() == [[2, 4, 6], [8], [10, 12], [14, 16]]


@pytest.mark.parametrize("shape", [[], [1], [2], [None], [None, 1], None])
def test_any_size_of_batch_gives_one_answer_a_row(tmp_path, shape):
    model = saved(tmp_path / "m", lambda x: {"y": x + 1}, x=(shape, tf.float32))
    assert predicted(model, written(tmp_path, [{"x": x} for x in range(3)], "csv")) == {
        "y": [1, 2, 3]
    }


def test_a_total_over_the_batch_is_each_rows_own(tmp_path):
    model = saved(tmp_path / "m", lambda x: {"y": tf.reduce_sum(x)}, x=([None], tf.int64))
    assert predicted(model, written(tmp_path, [{"x": 4}, {"x": 5}], "csv")) == {"y": [4, 5]}


def test_a_key_beside_records_that_are_parsed_one_at_a_time(tmp_path):
    def answer(key, examples):
        parse = lambda one: tf.io.parse_single_example(one, {"id": SPEC["id"]})["id"]  # noqa: E731
        return {"key_bytes": key, "id": tf.map_fn(parse, examples, fn_output_signature=tf.int64)}

    model = saved(tmp_path / "m", answer, key=([None], tf.string), examples=([None], tf.string))
    data = written(tmp_path, [{"key": b"\xff", "id": 7}], "parquet")
    estrata("predict", model, data, "-o", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == '"id","key_bytes"\n7,"/w=="\n'


def test_sequence_examples_need_tfrecords(tmp_path):
    def answer(examples):
        steps = {"x": tf.io.FixedLenSequenceFeature([], tf.int64)}
        return {"y": tf.reduce_sum(tf.io.parse_sequence_example(examples, None, steps)[1]["x"], 1)}

    model, example = (
        saved(tmp_path / "m", answer, examples=([None], tf.string)),
        tf.train.SequenceExample(),
    )
    for value in 2, 3:
        example.feature_lists.feature_list["x"].feature.add().int64_list.value.append(value)
    with tf.io.TFRecordWriter(str(tmp_path / "records")) as writer:
        writer.write(example.SerializeToString())
    assert predicted(model, tmp_path / "records") == {"y": [5]}
    with pytest.raises(DataError, match="Give it TFRecords"):
        predicted(model, written(tmp_path, [{"x": 1}], "csv"))


def test_the_parse_op_of_tensorflow_1(tmp_path):
    with tf.Graph().as_default() as graph:
        records = tf.compat.v1.placeholder(tf.string, [None])
        tf.raw_ops.ParseExample(
            serialized=records,
            names=[],
            sparse_keys=["a"],
            dense_keys=["b", "c"],
            dense_defaults=[tf.constant([], tf.int64), tf.constant([1.0])],
            sparse_types=[tf.string],
            dense_shapes=[[2], [1]],
        )
        signature = tf.compat.v1.saved_model.predict_signature_def({"in": records}, {"o": records})
    assert parsed_inputs(graph.as_graph_def(), signature)["in"] == {
        "a": Feature(np.dtype(object)),
        "b": Feature(np.dtype("int64"), (2,), is_required=True),
        "c": Feature(np.dtype("float32"), (1,)),
    }


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"id": "x"}, "csv", "line 3: column 'id' holds 'x', but the model takes int64"),
        ({"id": 1.5}, "jsonl", "line 2: column 'id' holds '1.5'"),
        ({"id": None}, "jsonl", "line 2: column 'id' has no value"),
        ({"point": [1]}, "parquet", r"row 2: column 'point' has the shape \(1,\)"),
        ({"point": [[1], 2]}, "jsonl", "line 2: column 'point' holds uneven lists"),
        ({"id": None}, "tfrecord", "record 2: the model refuses this row: .*id .*is required"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(tmp_path, parser, change, kind, message):
    with pytest.raises(DataError, match=message):
        predicted(parser, written(tmp_path, [ROWS[2], ROWS[1] | change], kind))
    assert not (tmp_path / "out.parquet").exists()


def test_an_absent_column_is_an_error_or_a_warning_as_the_model_has_it(tmp_path, parser, capsys):
    rows = pd.DataFrame(ROWS)
    assert (
        predicted(parser, written(tmp_path, rows.drop(columns="price"), "csv"))["price"] == [-1] * 3
    )
    assert "no column for ['price']" in capsys.readouterr().err
    with pytest.raises(DataError, match="has no column 'zip'"):
        predicted(parser, written(tmp_path, rows.drop(columns="zip"), "csv"))


def test_batch_predict_gives_the_same_rows(tmp_path, parser):
    for kind in FORMATS:
        written(tmp_path, ROWS, kind)
    estrata("batch-predict", parser, tmp_path / "rows.*", "-o", tmp_path / "parts")
    estrata("predict", parser, tmp_path / "rows.*", "-o", tmp_path / "whole.csv")
    parts = pd.concat(map(pd.read_csv, sorted(tmp_path.glob("parts/*.csv"))), ignore_index=True)
    assert parts["id"].tolist() == [row["id"] for row in ROWS] * 4
    pd.testing.assert_frame_equal(parts, pd.read_csv(tmp_path / "whole.csv"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "tf2_cpu", "2_versions"])
@pytest.mark.parametrize("signature", ["serving_default", "regress_x_to_y", "classify_x_to_y"])
def test_tf_servings_own_models(tmp_path, name, signature):
    model = shared(f"tf-serving-models/saved_model_half_plus_two_{name}")
    data = written(tmp_path, [{"x": 1}, {"x": 5}], "csv")
    (found,) = predicted(model, data, "--signature", signature).values()
    assert found == [2.5, 4.5]


def test_another_signature_of_a_jobs_export(tmp_path, finished):
    export, rows = export_of(finished("regression") / "run"), [{"distance (km)": 2.5}, {}]
    found = predicted(export, written(tmp_path, rows, "tfrecord"), "--signature", "regress")
    expected = by_tensorflow(export, "regress", inputs=list(map(record, rows)))
    assert found["outputs"] == np.ravel(expected["outputs"]).tolist()


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({"new": tf.io.VarLenFeature(tf.int64)}, None),
        ({"new": tf.io.FixedLenFeature([], tf.int64)}, "now requires the feature 'new'"),
        ({"price": tf.io.FixedLenFeature([], tf.float32)}, "now requires the feature 'price'"),
        (
            {"price": tf.io.FixedLenFeature([], tf.int64, 0)},
            "another type or shape for the feature",
        ),
    ],
)
def test_a_change_in_the_features_can_break_clients(tmp_path, parser, change, broken):
    answer = lambda found: echo(found | {"price": tf.cast(found["price"], "float32")})  # noqa: E731
    breaks = list(signature_breaks(str(parser), str(parsing(tmp_path, SPEC | change, answer))))
    assert [broken in each for each in breaks] == ([True] if broken else [])


@pytest.mark.slow
def test_push_checks_loading_and_the_live_signature(tmp_path, parser, canned):
    base = tmp_path / "models"
    estrata("push", "--export", canned, "--to", base)
    with pytest.raises(ServingError, match="would break the clients"):
        estrata("push", "--export", parser, "--to", base)
    damaged = shutil.copytree(parser, tmp_path / "damaged")
    (damaged / "saved_model.pb").write_bytes(b"junk")
    with pytest.raises(ServingError, match="fails in a clean process"):
        estrata("push", "--export", damaged, "--to", base, "--force")
    estrata("push", "--export", parser, "--to", base, "--force")
    assert sorted(path.name for path in base.iterdir()) == ["1", "2"]
    assert list(SavedModel(str(base / "2")).signatures) == ["serving_default"]


@pytest.mark.parametrize("models", [[], ["--job-dir", "a", "--export", "b"]])
def test_push_takes_one_model(tmp_path, models):
    with pytest.raises(JobError, match="either --job-dir or --export"):
        estrata("push", *models, "--to", tmp_path)


@pytest.mark.parametrize("flag", ["--decimal", "--encoding"])
def test_a_bad_reading_option_is_named(tmp_path, parser, flag):
    with pytest.raises(JobError, match=f"^{flag}: "):
        predicted(parser, written(tmp_path, ROWS, "csv"), flag, "x")


@pytest.mark.parametrize(
    ("name", "text"),
    [("rows.csv", 'x;y\n1,125;"[2.125]"\n'), ("rows.jsonl", '{"x": 1.125, "y": [2.125]}\n')],
)
def test_a_decimal_comma_leaves_the_numbers_of_json_alone(tmp_path, name, text):
    inputs = {"x": ([None], tf.float32), "y": ([None, 1], tf.float32)}
    model = saved(tmp_path / "m", lambda x, y: {"sum": x + y[:, 0]}, **inputs)
    (tmp_path / name).write_text(text)
    assert predicted(model, tmp_path / name, "--decimal", ",") == {"sum": [3.25]}


def test_a_file_has_one_decimal_mark(tmp_path):
    number, text = ([None], tf.float64), ([None], tf.string)
    model = saved(
        tmp_path / "m", lambda a, b, c: {"a": a, "b": b, "c": c}, a=number, b=number, c=text
    )

    def found(content, *options, name="rows.csv"):
        (tmp_path / name).write_text(content)
        return [values[0] for values in predicted(model, tmp_path / name, *options).values()]

    assert found('a,b,c\n"1,759","41,25","1,5"\n') == [1.759, 41.25, "1,5"]
    assert found('a,b,c\n"1,759",41.25,"1,5"\n') == [1759, 41.25, "1,5"]
    assert found("a;b;c\n1.759;41;x\n", "--decimal", ",") == [1759, 41, "x"]
    typed = '{"a": 1.759, "b": "41,25", "c": "x"}'
    assert found(typed, "--decimal", ",", name="rows.jsonl") == [1.759, 41.25, "x"]
    with pytest.raises(DataError, match=r"line 2: '1\.759' in column 'a' .* in doubt"):
        found("a;b;c\n1.759;41;x\n")
    with pytest.raises(DataError, match="line 3: '41,25' in column 'b' needs a decimal comma"):
        found('a,b,c\n1.5,2.5,x\n1,"41,25",x\n')


@pytest.mark.parametrize("kind", FORMATS)
def test_kept_columns_come_first_and_as_written(tmp_path, canned, kind):
    data = written(tmp_path, ROWS[:2], kind)
    plain = predicted(canned, data)
    for _ in range(2):
        estrata("predict", canned, data, "-o", tmp_path / "out.csv", "--keep=zip", "--keep=id")
    found = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert list(found) == ["zip", "id", "classes", "scores"]
    assert (list(found["zip"]), list(found["id"])) == (["007", "NA"], [str(2**60 + 1), "2"])
    assert list(found["scores"]) == list(map(json.dumps, plain["scores"]))
    tags = predicted(canned, data, "--keep=tags")["tags"][0]
    assert (json.loads(tags) if isinstance(tags, str) else tags) == ["a", "é"]
    (tmp_path / "out.parquet").unlink()
    with pytest.raises(JobError, match="an output called 'scores'"):
        predicted(canned, data, "--keep=scores")
    with pytest.raises(DataError, match=r"has no (column|feature) 'nothing'"):
        predicted(canned, data, "--keep=nothing", "--keep=tags")


def test_rows_of_one_length_share_a_call_and_the_first_bad_row_is_named(tmp_path):
    def total(x):
        return {"sum": tf.debugging.check_numerics(tf.math.log(tf.reduce_sum(x, 1)), "")}

    model = saved(tmp_path / "model", total, x=([None, None], tf.float32))
    rows = [{"x": [row + 1.0] * (1 + row % 3)} for row in range(30)]
    found = predicted(model, written(tmp_path, rows, "parquet"))["sum"]
    np.testing.assert_allclose(found, [np.log(sum(row["x"])) for row in rows], 1e-6)
    rows[9]["x"], rows[4]["x"] = [-1.0], [-1.0, 0.0]
    with pytest.raises(DataError, match="row 5: the model refuses"):
        predicted(model, written(tmp_path, rows, "parquet"))


def test_a_model_whose_inputs_grow_gets_few_rows_in_a_call(tmp_path, canned):
    def image(x):
        return {"y": tf.reduce_sum(x[:, None, None] * tf.ones([224, 224 * 8]), [1, 2])}

    large = SavedModel(str(saved(tmp_path, image, x=([None], tf.float32))))
    small = SavedModel(str(next(canned.glob("export/final/*"))))
    assert [rows_per_call(m.graph_def(add_shapes=True)) for m in (large, small)] == [32, 8192]


@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(-(2**63), 2**63 - 1), max_size=20),
            st.lists(st.floats(width=32, allow_nan=False), max_size=40),
            st.lists(st.binary(max_size=200), max_size=3),
        ),
        max_size=4,
    )
)
def test_columns_are_serialized_as_protobuf_does(rows):
    features = {}
    for index, (name, dtype) in enumerate({"id": np.int64, "price": "f", "zip": object}.items()):
        cells = [row[index] for row in rows]
        flat = np.array([value for cell in cells for value in cell], dtype)
        features[name] = flat, np.cumsum([0, *map(len, cells)])
    for row, data in zip(rows, serialize(features, len(rows)).to_pylist(), strict=True):
        expected = record({"id": row[0] or None, "price": row[1] or None})
        expected = tf.train.Example.FromString(expected)
        for value in row[2]:
            expected.features.feature["zip"].bytes_list.value.append(value)
        expected.features.SetInParent()
        assert tf.train.Example.FromString(data) == expected
