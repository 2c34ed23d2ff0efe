"""Every kind of job through every command and route, which must all give the same table."""

import sys
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from estrata.errors import ServingError
from estrata.prediction.outputs import OUTPUT_SPEC, OutputSpec
from serving.client import Client
from serving.errors import RequestError
from tests.servers import Server
from tests.serving.test_any_model import ROWS, estrata, parsing, saved, written
from tests.support import ROOT, export_of, result_of, wait_for, write_job
from trainer import frames

KEY = "row id"


class Kind(NamedTuple):
    label: str | list[str]
    columns: dict[str, str]  # After the key, with their types.
    model: dict[str, Any] = {}
    data: dict[str, Any] = {}


def amounts(*names):
    return dict.fromkeys(names, "float64")


def classes(dtype, *names):
    return {"prediction": dtype} | {f"probability_{name}": "float32" for name in names}


OWN_MODEL = {"model_fn": f"{ROOT}/examples/own_model.py:model_fn", "params": {"width": 4}}
KINDS = {
    "regression": Kind("amount", amounts("prediction")),
    "two text classes": Kind("answer", classes("object", "no", "yes")),
    "two integer classes": Kind("clicked", classes("int64", 0, 1)),
    "two boolean classes": Kind("is_large", classes("bool", False, True)),
    "many classes": Kind(
        "grade", classes("object", "01", "02", "10"), data={"kinds": {"grade": "category"}}
    ),
    "several labels": Kind(["size", "amount"], amounts("prediction_size", "prediction_amount")),
    "quantiles": Kind(
        "amount", amounts("prediction", "quantile_0.1", "quantile_0.9"), {"quantiles": [0.1, 0.9]}
    ),
    "poisson": Kind("count", amounts("prediction"), {"loss": "poisson"}),
    "text": Kind(
        "amount",
        amounts("prediction"),
        data={"features": ["x", "review"], "kinds": {"review": "text"}},
    ),
    "model_fn": Kind("amount", amounts("prediction"), OWN_MODEL),
}


def table(rows, seed):
    random = np.random.default_rng(seed)
    x, town = random.normal(size=rows).round(3), random.choice(["a", "b", "c"], rows)
    signal = x + (town == "a") + random.normal(0, 0.3, rows)
    return pd.DataFrame(
        {
            KEY: [f"00{seed}{row}" for row in range(rows)],
            "x": np.where(np.arange(rows) % 17 == 3, np.nan, x),
            "town": town,
            "review": np.where(signal > 0, "good food and service", "slow and cold food"),
            "amount": signal.round(3),
            "size": (1000 - 100 * signal).round(1),
            "count": random.poisson(np.exp(signal / 2)),
            "answer": np.where(signal > 0.3, "yes", "no"),
            "clicked": (signal > 0.3).astype(int),
            "is_large": signal > 0.3,
            "grade": np.array(["01", "02", "10"])[np.digitize(signal, [-0.2, 0.8])],
        }
    )


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """One server for all. Gives it, and the name under which it now serves a base path."""
    folder = tmp_path_factory.mktemp("served")
    names = (f"model{number}" for number in range(1000))

    def configure(base_path):
        name = next(names)
        config = f'model_config_list {{ config {{ name: "{name}" base_path: "{base_path}" }} }}'
        (folder / "next").write_text(config)
        (folder / "next").rename(folder / "config")
        return name

    def serve(base_path):
        name = configure(base_path)
        wait_for(lambda: server.available(name), "the model to load")
        return server, name

    configure(saved(folder / "first/1", lambda x: {"y": x}, x=([None], tf.float32)).parent)
    flags = f"--model_config_file={folder}/config", "--model_config_file_poll_wait_seconds=0.1"
    with Server(*flags) as server:
        yield serve


def as_released(export):
    """Exports of 0.1.0 and 0.2.0 do not state their outputs."""
    graph = saved_model_pb2.SavedModel.FromString((export / "saved_model.pb").read_bytes())
    del graph.meta_graphs[0].signature_def["spellings"].outputs[OUTPUT_SPEC]
    (export / "saved_model.pb").write_bytes(graph.SerializeToString())


def read_csv(path, columns):
    """A CSV file has no types, so only text is told apart."""
    text = [KEY, *(name for name, dtype in columns.items() if dtype == "object")]
    narrow = {name: dtype for name, dtype in columns.items() if dtype == "float32"}
    floats = {name: dtype for name, dtype in columns.items() if dtype == "float64"}
    return pd.read_csv(path, dtype=dict.fromkeys(text, str) | narrow | floats)


def by_mlflow(export, folder, rows):
    import mlflow

    from trainer import pyfunc

    model = mlflow.pyfunc.load_model(pyfunc.save(str(export), str(folder), "run", "model"))
    assert KEY not in model.predict(rows.drop(columns=KEY))
    return model.predict(rows)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_route_gives_the_same_table(kind, tmp_path, in_process, serve, capsys, monkeypatch):
    run, base, new = tmp_path / "run", tmp_path / "base", tmp_path / "eval.csv"
    rows = table(60, seed=1)
    data = {"features": ["x", "town"], "key": KEY} | kind.data
    model = (
        kind.model if "model_fn" in kind.model else {"members": 1, "hidden_units": 8} | kind.model
    )
    train = {"max_steps": 40, "learning_rate": 0.03}
    job = write_job(tmp_path, table(300, seed=0), kind.label, rows, data, model=model, train=train)
    estrata("run", job, "--job-dir", run)
    estrata("evaluate", "--job-dir", run)
    estrata("drift", run, tmp_path / "train.csv")
    assert "No drift" in capsys.readouterr().out

    estrata("push", "--job-dir", run, "--to", base)
    as_released(base / "1")  # Which also makes the job's export a new model.
    estrata("push", "--job-dir", run, "--to", base)
    assert "Compared with" in capsys.readouterr().out

    estrata("predict", run, new, "-o", tmp_path / "out.parquet")
    expected = pd.read_parquet(tmp_path / "out.parquet")
    assert list(expected) == [KEY, *kind.columns]
    for name, dtype in kind.columns.items():
        assert expected[name].dtype == (expected[KEY].dtype if dtype == "object" else dtype)
    assert list(expected[KEY]) == list(rows[KEY])
    metrics = result_of(run)["metrics"]
    if "accuracy" in metrics:
        accuracy = (expected["prediction"] == rows[kind.label]).mean()
        assert 0.6 < accuracy == pytest.approx(metrics["accuracy"]["value"])
    else:
        errors = expected.filter(like="prediction").to_numpy() - rows[np.ravel(kind.label)]
        assert np.abs(errors).mean().mean() == pytest.approx(metrics["mae"]["value"], rel=1e-4)

    estrata("predict", run, new, "-o", tmp_path / "out.csv")
    estrata("batch-predict", run, new, "-o", tmp_path / "parts", "--format", "parquet")
    rows.index = rows.index[::-1] * 2
    joined = rows.join(frames.predict(run, rows))
    found = {
        "CSV": read_csv(tmp_path / "out.csv", kind.columns),
        "batch-predict": pd.read_parquet(*tmp_path.glob("parts/part-*")),
    }
    on_index = {"frames": joined.drop(columns=rows.columns.drop(KEY))}
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr(sys, "path", sys.path[:])  # MLflow adds the model's code to it.
    on_index["MLflow"] = by_mlflow(export_of(run), tmp_path / "mlflow", rows)
    server, name = serve(base)
    on_index["REST"] = Client(server.rest, name).predict(rows, batch_size=25)
    found["gRPC"] = Client(server.grpc, name).predict(new)
    estrata("rollback", base)
    wait_for(lambda: server.available(name) == {3}, "the rollback")
    on_index["an earlier release's export"] = Client(server.grpc, name).predict(rows)

    for route, answer in on_index.items():
        assert answer.index.equals(rows.index), route
    for route, answer in (found | on_index).items():
        pd.testing.assert_frame_equal(
            answer.reset_index(drop=True), expected, rtol=1e-5, atol=1e-6, obj=route
        )


@pytest.mark.parametrize(
    ("names", "is_text", "values"),
    [
        (("-1", "1"), False, [-1, 1]),
        (("0.5", "1.0"), False, [0.5, 1.0]),
        (("FALSE", "TRUE"), False, [False, True]),
        (("0", "1"), True, ["0", "1"]),
        (("007", "8"), False, ["007", "8"]),
        (("1.1", "1.10"), False, ["1.1", "1.10"]),
        (("1", "9" * 20), False, ["1", "9" * 20]),
        (("no", "yes"), False, ["no", "yes"]),
    ],
)
def test_a_class_is_a_number_or_a_boolean_only_if_that_loses_nothing(names, is_text, values):
    found = OutputSpec(("y",), names, label_is_text=is_text).class_values.to_pylist()
    assert [(type(value), value) for value in found] == [(type(value), value) for value in values]


def test_a_frames_label_of_text_stays_text_though_it_spells_numbers(tmp_path, in_process):
    rows = table(200, seed=0)[["x", "clicked"]].astype({"clicked": str})
    settings = {"model": {"members": 1, "hidden_units": 2}, "train": {"max_steps": 1}}
    frames.fit(rows, "clicked", tmp_path, settings=settings)
    assert set(frames.predict(tmp_path, rows)["prediction"]) <= {"0", "1"}


def by_every_route(serve, export, data, frame, signature="serving_default"):
    """Asserts that the client gives what `predict` does, and returns that."""
    estrata("predict", export, data, "-o", data.parent / "out.parquet", "--signature", signature)
    expected = pd.read_parquet(data.parent / "out.parquet")
    (data.parent / "out.parquet").unlink()
    server, name = serve(export.parent)
    for address, given in ((server.rest, data), (server.grpc, frame)):
        found = Client(address, name).predict(given, signature)
        pd.testing.assert_frame_equal(found, expected, rtol=1e-5)
    return expected


@pytest.fixture(scope="module")
def canned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("canned")
    columns = [
        tf.feature_column.numeric_column("age"),
        tf.feature_column.categorical_column_with_vocabulary_list("zip", ["007", "7"]),
        tf.feature_column.categorical_column_with_identity("shop", 3),
    ]
    rows = {"age": [1.0, 2.0, 3.0], "zip": ["007", "7", "x"], "shop": [0, 1, 2]}, [0, 1, 1]
    estimator = tf.estimator.LinearClassifier(columns, str(folder))
    estimator.train(lambda: tf.data.Dataset.from_tensors(rows))
    spec = tf.feature_column.make_parse_example_spec(columns)
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    estimator.export_saved_model(str(folder / "export"), receiver)
    return next(folder.glob("export/*"))


@pytest.mark.parametrize("signature", ["serving_default", "predict"])
def test_the_client_sends_a_table_to_a_canned_estimator(serve, canned, tmp_path, signature):
    frame = pd.DataFrame({"age": [1, 1, 1], "zip": ["007", "7", None], "shop": 1, "unused": "x"})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    found = by_every_route(serve, canned, tmp_path / "rows.csv", frame, signature)
    scores = np.stack(found["scores" if signature == "serving_default" else "probabilities"])
    assert len(set(scores[:, 0])) == 3


def test_the_client_learns_each_features_type_from_the_server(serve, tmp_path):
    export, data = parsing(tmp_path / "base/1"), written(tmp_path, ROWS, "csv")
    found = by_every_route(serve, export, data, pd.DataFrame(ROWS))
    assert (found["id"][0], list(found["zip"])) == (2**60 + 1, ["007", "NA", ""])


def test_the_client_sends_no_records_to_an_input_that_is_only_named_so(serve, tmp_path):
    def answer(examples):
        return {"length": tf.strings.length(examples)}

    text = saved(tmp_path / "text/1", answer, examples=([None], tf.string))
    server, name = serve(text.parent)
    with pytest.raises(ServingError, match="needs the column 'examples'"):
        Client(server.grpc, name).predict(pd.DataFrame({"x": [1.5]}))
    spec = {"x": tf.io.FixedLenFeature([], tf.float32)}
    server, name = serve(parsing(tmp_path / "records/1", spec, dict).parent)
    assert list(Client(server.grpc, name).predict(pd.DataFrame({"x": [1.5]}))["x"]) == [1.5]


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("declared", [[2], [None], None])
def test_a_constant_output_is_whole_in_every_row(serve, tmp_path, rows, declared):
    def answer(x):
        constant = tf.compat.v1.placeholder_with_default([1.0, 2.0], declared)
        return {"twice": 2 * x, "constant": constant}

    export = saved(tmp_path / "base/1", answer, x=([None], tf.float32))
    frame = pd.DataFrame({"x": np.arange(rows, dtype=float)})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    found = by_every_route(serve, export, tmp_path / "rows.csv", frame)
    assert list(map(list, found["constant"])) == [[1, 2]] * rows
    assert list(found["twice"]) == [0, 2, 4][:rows]


def test_plain_features_for_a_signature_of_examples_are_told_what_to_send(serve, canned):
    server, name = serve(canned.parent)
    for row in ({"age": 1.0}, {"inputs": "age=1"}, 1.0):
        status, reply = server.ask(f"{name}:predict", {"instances": [row]})
        assert status == 400
        assert '{"b64": "..."}' in reply["error"] and ":classify" in reply["error"]
    advised = {"signature_name": "serving_default", "examples": [{"age": 1.0}]}
    assert server.ask(f"{name}:classify", advised)[0] == 200
    with pytest.raises(RequestError, match=r"takes serialized tf\.Examples"):
        Client(server.grpc, name).predict(pd.DataFrame({"inputs": ["age=1"]}))
