"""Exports through every way of serving them; pushing; and a server whose versions change."""

import concurrent.futures
import json
import os
import shutil
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import yaml
from tensorflow_serving.apis import prediction_log_pb2, regression_pb2

from estrata.data.files import formats
from estrata.engines.layout import reserved_port
from estrata.errors import ServingError
from estrata.prediction.saved_model import SavedModel, read_record
from serving import push
from serving.client import Client
from serving.errors import RequestError
from serving.servable import WARM_UP, Servable
from serving.server import rest_json
from serving.server.batching import Batcher, BatchingParameters
from serving.server.config import parse_flags
from tests import draws
from tests.servers import Server
from tests.support import (
    ROOT,
    estrata,
    export_of,
    python_with_tensorflow,
    run,
    snapshot,
    trips,
    wait_for,
)
from trainer.commands.push import push as push_job
from trainer.job import load_job
from trainer.model.inputs import raw_columns
from trainer.prediction.batch import batch_predict
from trainer.prediction.predict import predict

slow = pytest.mark.slow


def as_example(row):
    """As a client writes it: whole numbers as int64, others as float32, the missing left out."""
    example = tf.train.Example()
    for name, value in row.items():
        if isinstance(value, str) and value:
            example.features.feature[name].bytes_list.value.append(value.encode())
        elif isinstance(value, float) and value.is_integer():
            example.features.feature[name].int64_list.value.append(int(value))
        elif isinstance(value, float) and not np.isnan(value):
            example.features.feature[name].float_list.value.append(value)
    return example


@pytest.mark.parametrize(
    "name",
    [
        "regression",
        "classes",
        pytest.param("adult", marks=slow),
        pytest.param("chicago", marks=slow),
    ],
)
def test_every_route_gives_the_prediction_that_was_evaluated(finished, tmp_path, name):
    job_dir = finished(name) / "run"
    manifest, rows, evaluated = draws.population(job_dir)
    schema, data = manifest.table, load_job(str(finished(name) / "job.yaml")).data
    frame = pd.DataFrame(raw_columns(schema, rows))
    output = "probability_" if schema.classes else "prediction"
    assert frame.isna().any().any() or (frame == "").any().any()

    predict(str(job_dir), data.eval or data.train, str(tmp_path / "out.parquet"), {})
    written = pd.read_parquet(tmp_path / "out.parquet").iloc[rows["__row__"].to_numpy()]
    found = {"predict": written.filter(like=output).to_numpy()}
    with Server(f"--model_base_path={job_dir}/export/final", "--enable_batching") as server:
        for address in (server.rest, server.grpc):
            answered = Client(address).predict(frame)
            assert list(answered) == list(written.filter(regex="^(prediction|probability_)"))
            found[address] = answered.filter(like=output).to_numpy()
        verb, scores = "classify" if schema.classes else "regress", []
        for start in range(0, len(frame), 1000):
            examples = list(map(as_example, frame[start : start + 1000].to_dict("records")))
            request = regression_pb2.RegressionRequest(
                model_spec={"name": "default", "signature_name": verb},
                input={"example_list": {"examples": examples}},
            )
            if schema.classes:
                scores += [
                    [each.score for each in row.classes]
                    for row in server.prediction.Classify(request, 60).result.classifications
                ]
            else:
                scores += [
                    each.value for each in server.prediction.Regress(request, 60).result.regressions
                ]
        found["tf.Example"] = np.array(scores)
    for route, values in found.items():
        np.testing.assert_allclose(
            values.reshape(len(frame), -1), evaluated.predicted, rtol=1e-5, atol=1e-5, err_msg=route
        )


def test_the_client_sends_frames_and_files_and_passes_the_key_through(finished):
    folder = finished("binary")
    frame = trips(1500, seed=1)[:40:2].drop(index=0)
    with Server(f"--model_base_path={folder}/run/export/final", "--model_name=a b") as server:
        from_file = (
            Client(server.grpc, "a b").predict(folder / "eval.csv", "with_key").set_index("id")
        )
        from_frame = Client(server.rest, "a b").predict(frame, "with_key", batch_size=7)
        assert list(from_frame.index) == list(frame.index)
        assert list(from_frame["prediction"]) == list(from_file.loc[frame["id"], "prediction"])
        with pytest.raises(RequestError, match="takes true or false"):
            Client(server.grpc, "a b").predict(frame.assign(shared="perhaps"))
        with pytest.raises(ServingError, match=r"needs the columns \['start'\]"):
            Client(server.grpc, "a b").predict(frame.drop(columns="start"))
        with pytest.raises(ServingError, match="needs the columns"):
            Client(server.grpc, "a b").predict(frame[[]])
        body = {
            "signature_name": "classify",
            "context": {"shared": True},
            "examples": [{"distance (km)": 3}, {"distance (km)": 3.0}],
        }
        first, second = server.ask("a%20b:classify", body)[1]["results"]
        assert (first, [label for label, _ in first]) == (second, ["Yes!", "no"])


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_the_clients_retries_are_bounded(scheme, monkeypatch):
    pauses = []
    monkeypatch.setattr("serving.client.time.sleep", pauses.append)
    with reserved_port() as port, pytest.raises(RequestError) as error:
        Client(f"{scheme}://127.0.0.1:{port}", retries=2, timeout=1).signatures()
    assert (error.value.code, len(pauses)) == ("UNAVAILABLE", 2)


def test_an_export_holds_standard_ops_a_record_and_no_training_row(finished):
    export = export_of(finished("outputs") / "run")
    model = SavedModel(str(export))
    assert set(model.signatures) == {
        "serving_default",
        "with_key",
        "spellings",
        "regress_fare",
        "regress_minutes",
    }
    for forbidden in (b"PyFunc", b"Xla"):
        assert forbidden not in (export / "saved_model.pb").read_bytes()
    record = read_record(str(export))
    assert (
        record["rows"]["train"],
        set(record["metrics"]),
        record["data"]["train"][0]["file"],
    ) == (3000, {"rmse", "mae", "r2", "calibration"}, "train.csv")
    logs = [
        prediction_log_pb2.PredictionLog.FromString(raw.numpy())
        for raw in tf.data.TFRecordDataset(str(export / WARM_UP))
    ]
    sent = {
        str(value)
        for log in logs
        for tensor in log.predict_log.request.inputs.values()
        for value in tf.make_ndarray(tensor)
    }
    assert sent == {"nan", "b''"}


@pytest.mark.parametrize("name", ["regression", "classes"])
def test_the_warm_up_passes_under_the_smallest_max_batch_size(finished, name):
    servable = Servable("default", 1, str(export_of(finished(name) / "run")))
    signatures, call = [], servable.call

    def note(signature, *arguments):
        signatures.append(signature)
        return call(signature, *arguments)

    servable.call = Batcher(note, BatchingParameters(max_batch_size=1)).run
    servable.warm_up()
    assert signatures == ["serving_default", "classify" if name == "classes" else "regress"]


@slow
def test_the_client_prints_nothing_and_leaves_the_programs_own_log_on():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    program = (
        "import os, serving.client, tensorflow as tf\n"
        "assert 'TF_CPP_MIN_LOG_LEVEL' not in os.environ\n"
        "tf.get_logger().setLevel('INFO'); tf.get_logger().info('mine')"
    )
    done = run(sys.executable, "-c", program, env=environment)
    assert done.stdout + done.stderr == "INFO:tensorflow:mine\n"


IN_2_15 = """
import json, sys, tensorflow as tf
assert tf.__version__ == "2.15.1"
model = tf.saved_model.load(sys.argv[1])
serve = model.signatures["serving_default"]
inputs = {name: tf.constant(values, "string" if isinstance(values[0], str) else "float64")
          for name, values in json.load(sys.stdin).items()}
out = serve(**inputs)
print(json.dumps(out.get("probabilities", out["prediction"]).numpy().tolist()))
"""


@slow
@pytest.mark.parametrize("name", ["classes", "adult", "chicago"])
def test_tensorflow_2_15_gives_the_same_predictions(finished, name):
    python = python_with_tensorflow("2.15")
    manifest, rows, evaluated = draws.population(finished(name) / "run")
    inputs = json.dumps(
        {column: values.tolist() for column, values in raw_columns(manifest.table, rows).items()}
    )
    found = json.loads(
        run(python, "-I", "-c", IN_2_15, export_of(finished(name) / "run"), input=inputs).stdout
    )
    np.testing.assert_allclose(
        np.reshape(found, evaluated.predicted.shape), evaluated.predicted, rtol=1e-5, atol=1e-5
    )


def test_batch_prediction_equals_predict(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_BYTES", 20_000)
    arguments = (str(finished("classes") / "run"), [str(finished("classes") / "eval.csv")])
    predict(*arguments, str(tmp_path / "one.csv"), {})
    assert (
        batch_predict(*arguments, str(tmp_path / "many"), "csv", {}, ["--direct_num_workers=2"]) > 3
    )
    parts = pd.concat(
        map(pd.read_csv, sorted((tmp_path / "many").glob("part-*"))), ignore_index=True
    )
    pd.testing.assert_frame_equal(parts, pd.read_csv(tmp_path / "one.csv"), atol=1e-6)


def test_batch_prediction_of_tiny_files_keeps_their_order_in_one_part(finished, tmp_path):
    rows = pd.read_csv(finished("classes") / "eval.csv", dtype=str)
    for number in range(12):
        rows[5 * number : 5 * number + 5].to_csv(tmp_path / f"rows-{number:02d}.csv", index=False)
    arguments = (str(finished("classes") / "run"), [str(tmp_path / "rows-*.csv")])
    predict(*arguments, str(tmp_path / "one.csv"), {})
    assert batch_predict(*arguments, str(tmp_path / "many"), "csv", {}, []) == 1
    (part,) = (tmp_path / "many").glob("part-*")
    pd.testing.assert_frame_equal(pd.read_csv(part), pd.read_csv(tmp_path / "one.csv"), atol=1e-6)
    assert len(pd.read_csv(part)) == 60


def test_push_checks_compares_and_rolls_back(finished, tmp_path):
    good, base = finished("regression"), tmp_path / "base"
    estrata("run", good / "job.yaml", "--job-dir", tmp_path / "poor", "--set", "train.max_steps=5")
    push_job(str(base), job_dir=str(tmp_path / "poor"), force=True)
    shown = estrata("push", "--job-dir", good / "run", "--to", base).stdout
    assert "better" in shown and "Neither model trained on these 1,500 rows" in shown
    before = snapshot(base)
    push_job(str(base), job_dir=str(good / "run"))
    damaged = shutil.copytree(tmp_path / "poor", tmp_path / "damaged")
    next(export_of(damaged).glob("variables/*.data-*")).write_bytes(b"junk")
    for job_dir, reason in (
        (tmp_path / "poor", "measurably worse"),
        (finished("classes") / "run", "break the clients"),
        (damaged, "clean process"),
    ):
        with pytest.raises(ServingError, match=reason):
            push_job(str(base), job_dir=str(job_dir))
    other_task = {"to": str(base), "job_dir": str(finished("classes") / "run")}
    with pytest.raises(ServingError, match="break the clients"):
        push_job(**other_task, force=True)
    with pytest.raises(ServingError, match="cannot be compared"):
        push_job(**other_task, allow_signature_change=True)
    assert snapshot(base) == before
    push_job(**other_task, force=True, allow_signature_change=True)
    assert [push.roll_back(str(base)) for _ in range(2)] == [(2, 4), (1, 5)]
    assert read_record(str(base / "5"))["global_step"] == 5
    with pytest.raises(ServingError, match="nothing to roll back to"):
        push.roll_back(str(base))


def adder(folder, amount):
    module = tf.Module()
    module.amount = tf.Variable(float(amount))
    add = tf.function(
        lambda x: {"y": x + module.amount},
        input_signature=[tf.TensorSpec([None], name="x")],
        autograph=False,
    )
    tf.saved_model.save(module, str(folder / f"adds-{amount}"), add)
    return str(folder / f"adds-{amount}")


def test_twenty_swaps_and_a_corrupt_version_lose_no_request(tmp_path):
    base = str(tmp_path / "base")
    models = [adder(tmp_path, amount) for amount in range(21)]
    push.push(models[0], base)
    stop = threading.Event()

    def load(address):
        client, answers = Client(address, retries=0), []
        while not stop.is_set() and len(answers) < 100_000:
            answers.append(client.predict(pd.DataFrame({"x": [0.0]}))["y"][0])
        return answers

    with (
        Server(f"--model_base_path={base}", "--file_system_poll_wait_seconds=0.05") as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        loads = [pool.submit(load, address) for address in (server.rest, server.grpc)]
        try:
            for place, model in enumerate(models[1:]):
                if place == 10:
                    shutil.copytree(model, tmp_path / "corrupt")
                    (tmp_path / "corrupt/saved_model.pb").write_bytes(b"junk")
                    (tmp_path / "corrupt").rename(tmp_path / "base/12")
                    wait_for(lambda: "Version 12 of default failed" in server.log(), "the failure")
                    assert server.available() == {11}
                    assert (
                        server.ask("default/versions/12")[1]["model_version_status"][0]["state"]
                        == "END"
                    )
                version = push.push(model, base).version
                wait_for(lambda version=version: server.available() == {version}, "the swap")
            time.sleep(0.3)
        finally:
            stop.set()
        for answers in (future.result() for future in loads):
            assert answers == sorted(answers)
            assert answers[-1] == 20
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_changed_config_file_moves_versions_and_labels_and_a_bad_one_is_ignored(tmp_path):
    for amount in (1, 2):
        push.push(adder(tmp_path, amount), str(tmp_path / "base"))

    def configure(text):
        (tmp_path / "next").write_text(
            f'model_config_list {{ config {{ name: "default" base_path: "{tmp_path}/base" '
            f"{text} }} }}"
        )
        (tmp_path / "next").rename(tmp_path / "config")

    configure("model_version_policy { specific { versions: 1 } }")
    with Server(
        f"--model_config_file={tmp_path}/config", "--model_config_file_poll_wait_seconds=0.1"
    ) as server:
        assert server.available() == {1}
        configure('version_labels { key: "next" value: 2 }')
        wait_for(lambda: "not available yet" in server.log(), "the refusal")
        assert server.available() == {1}
        configure(
            "model_version_policy { latest { num_versions: 2 } } "
            'version_labels { key: "old" value: 1 }'
        )
        wait_for(lambda: server.available() == {1, 2}, "both versions")
        assert server.ask("default/labels/old:predict", {"instances": [0]})[1] == {
            "predictions": [1.0]
        }


def test_a_failing_warm_up_fails_the_load(tmp_path):
    push.push(adder(tmp_path, 1), str(tmp_path / "base"))
    (tmp_path / "base/1/assets.extra").mkdir()
    with tf.io.TFRecordWriter(str(tmp_path / "base/1" / WARM_UP)) as writer:
        writer.write(
            prediction_log_pb2.PredictionLog(predict_log={"request": {}}).SerializeToString()
        )
    done = estrata("serve", "--model_base_path", tmp_path / "base", check=False)
    assert done.returncode == 1
    assert "warm-up requests" in done.stderr.splitlines()[-1]


def test_a_flag_that_is_not_implemented_is_refused():
    with pytest.raises(ServingError, match="does not implement: --platform_config_file=x"):
        parse_flags(["--model_base_path=/m", "--platform_config_file=x"])


def test_batching_joins_pads_and_keeps_a_bad_request_to_itself():
    sizes = []

    def double(signature, inputs, outputs):
        sizes.append(len(inputs["x"]))
        if (inputs["x"] < 0).any():
            raise RequestError("negative")
        return {"y": inputs["x"] * 2}

    batcher = Batcher(double, BatchingParameters(6, 30_000_000, allowed_batch_sizes=(6,)))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        replies = list(
            pool.map(
                lambda x: batcher.run("s", {"x": np.array(x)})["y"].tolist(),
                [[1], [2, 3], [4, 5, 6]],
            )
        )
        assert (replies, sizes) == ([[2], [4, 6], [8, 10, 12]], [6])
        good, bad = (pool.submit(batcher.run, "s", {"x": np.full(3, x)}) for x in (1, -1))
        assert (list(good.result()["y"]), str(bad.exception())) == ([2, 2, 2], "negative")
    with pytest.raises(RequestError, match="larger than maximum"):
        batcher.run("s", {"x": np.ones(7)})
    assert (
        len(
            Batcher(double, BatchingParameters(4, allowed_batch_sizes=(4,))).run(
                "s", {"x": np.ones(3)}
            )["y"]
        )
        == 3
    )
    assert sizes[-1] == 4


def test_json_types_never_convert_and_bytes_travel_as_base64():
    def parse(value, dtype):
        return rest_json.predict_inputs(
            {"inputs": value}, {"x": tf.compat.v1.TensorInfo(dtype=dtype.as_datatype_enum)}
        )["x"].tolist()

    assert parse([{"b64": "AP8="}, "é"], tf.string) == [b"\0\xff", "é".encode()]
    for value, dtype, code in (
        (1.0, tf.int32, "INVALID"),
        (2**31, tf.int32, "INVALID"),
        (1, tf.bool, "INVALID"),
        (1, tf.string, "INVALID"),
        (1, tf.half, "UNIMPLEMENTED"),
    ):
        with pytest.raises(RequestError) as error:
            parse([value], dtype)
        assert error.value.code.startswith(code)
    outputs = {"a_bytes": np.array([b"\0"], object), "b": np.array([b"x"], object)}
    assert rest_json.predict_reply(outputs, by_row=True) == {
        "predictions": [{"a_bytes": {"b64": "AA=="}, "b": "x"}]
    }


def test_the_deployment_files_use_flags_and_routes_that_exist():
    deployment, service = yaml.safe_load_all((ROOT / "serving/deploy/kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    flags = parse_flags(container["args"])
    assert (
        [port["containerPort"] for port in container["ports"]]
        == [port["port"] for port in service["spec"]["ports"]]
        == [flags.port, flags.rest_api_port]
    )
    assert (
        container["readinessProbe"]["httpGet"]["path"] == f"/v1/models/{flags.model_name}/metadata"
    )
    compose = yaml.safe_load((ROOT / "serving/deploy/compose.yaml").read_text())["services"][
        "model"
    ]
    assert all(port.startswith("127.0.0.1:") for port in compose["ports"])
