"""The server against TF Serving's own test models and documented behaviour."""

import json
import socket
import struct
import time

import grpc
import pytest
import requests
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    predict_pb2,
    regression_pb2,
)

from tests.servers import Server
from tests.support import run, shared

pytestmark = pytest.mark.slow

EXAMPLE = tf.train.Example()
EXAMPLE.features.feature["x"].float_list.value.append(2.0)
EXAMPLES = {"example_list": {"examples": [EXAMPLE]}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = shared("tf-serving-models")
    folder = tmp_path_factory.mktemp("contract")
    (folder / "models.config").write_text(f"""model_config_list {{
        config {{ name: "default" base_path: "{models}/saved_model_half_plus_two_cpu" }}
        config {{ name: "tf2" base_path: "{models}/saved_model_half_plus_two_tf2_cpu" }}
        config {{ name: "two" base_path: "{models}/saved_model_half_plus_two_2_versions"
                  model_platform: "tensorflow" model_version_policy {{ all {{}} }}
                  version_labels {{ key: "stable" value: 123 }} }} }}""")
    (folder / "monitoring.config").write_text("prometheus_config { enable: true }")
    flags = [
        f"--model_config_file={folder}/models.config",
        f"--monitoring_config_file={folder}/monitoring.config",
    ]
    with Server(
        *flags, "--allow_version_labels_for_unavailable_models", "--max_request_bytes=100000"
    ) as running:
        yield running


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("default:predict", {"instances": [2.0, 3.0, 4]}, {"predictions": [3.0, 3.5, 4.0]}),
        ("tf2:predict", {"instances": [2.0, 3.0, 4.0]}, {"predictions": [3.0, 3.5, 4.0]}),
        ("default/versions/123:predict", {"instances": [{"x": [2.0]}]}, {"predictions": [[3.0]]}),
        ("two/labels/stable:predict", {"inputs": [2.0, 3.0]}, {"outputs": [3.0, 3.5]}),
        ("default:predict", {"inputs": {"x": 2.0, "ignored": 1}}, {"outputs": 3.0}),
        (
            "default:regress",
            {"signature_name": "regress_x_to_y", "examples": [{"x": 2.0}]},
            {"results": [3.0]},
        ),
        (
            "default:regress",
            {
                "signature_name": "regress_x_to_y",
                "context": {"x": 4.0},
                "examples": [{}, {"x": 2.0}],
            },
            {"results": [4.0, 3.0]},
        ),
        (
            "default:classify",
            {"signature_name": "classify_x_to_y", "examples": [{"x": 2.0}]},
            {"results": [[["", 3.0]]]},
        ),
        (
            "tf2:classify",
            {"signature_name": "classify_x_to_y", "examples": [{"x": 2.0}]},
            {"results": [[["", 3.0]]]},
        ),
        (
            "tf2:regress",
            {"signature_name": "regress_x_to_y", "examples": [{"x": 2.0}]},
            {"results": [3.0]},
        ),
    ],
)
def test_rest_answers(server, path, body, expected):
    assert server.ask(path, body) == (200, expected)


def test_floats_are_spelled_as_tf_serving_spells_them(server):
    _, reply = server.ask_text(
        "/v1/models/default:predict", '{"instances": [NaN, -Infinity, 0.2, 0.1234567, 2]}'
    )
    assert reply == '{"predictions": [NaN, -Infinity, 2.1, 2.06172824, 3.0]}'


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("nobody:predict", {"instances": [1.0]}, 404),
        ("default/versions/1:predict", {"instances": [1.0]}, 404),
        ("nobody", None, 404),
        ("default/versions/1", None, 404),
        ("default/labels/canary:predict", {"instances": [1.0]}, 400),
        ("default:guess", {"instances": [1.0]}, 400),
        ("default:predict", None, 400),
        ("default:predict", "{", 400),
        ("default:predict", "[" * 50_000, 400),
        ("default:predict", {"instances": []}, 400),
        ("default:predict", {"instances": [1.0], "inputs": [1.0]}, 400),
        ("default:predict", {"instances": [None]}, 400),
        ("default:predict", {"instances": ["1.0"]}, 400),
        ("default:predict", {"instances": [True]}, 400),
        ("default:predict", {"instances": [[1.0], [1.0, 2.0]]}, 400),
        ("default:predict", {"instances": [{"x": 1.0, "extra": 1.0}]}, 400),
        ("default:predict", {"inputs": {"y": [1.0]}}, 400),
        ("default:predict", {"signature_name": "none", "instances": [1.0]}, 400),
        ("default:regress", {"examples": [{"x": 2.0}]}, 400),
        ("default:regress", {"signature_name": "regress_x_to_y", "examples": []}, 400),
        ("default:regress", {"signature_name": "regress_x_to_y", "examples": [{"x": 2}]}, 400),
        (
            "default:regress",
            {"signature_name": "regress_x_to_y", "examples": [{"x": [1, 2.0]}]},
            400,
        ),
        ("default:predict", {"instances": [1.0] * 30_000}, 429),
    ],
    ids=lambda value: str(value)[:50],
)
def test_rest_refuses_and_stays_up(server, path, body, status):
    found, reply = server.ask(path, body)
    assert (found, list(reply)) == (status, ["error"])
    assert server.ask("default:predict", {"instances": [2.0]})[0] == 200


def test_status_metadata_metrics_and_other_paths(server):
    available = {
        "version": "123",
        "state": "AVAILABLE",
        "status": {"error_code": "OK", "error_message": ""},
    }
    assert server.ask("default") == (200, {"model_version_status": [available]})
    assert server.available("two") == server.available("two/labels/stable") == {123, 124}
    assert server.ask("default/metadata") == (
        200,
        json.loads(shared("tf-serving-models/half_plus_two_model_metadata.json").read_text()),
    )
    assert server.ask_text("/elsewhere") == (404, "404: Not Found")
    server.ask("tf2:predict", {"instances": [2.0]})
    assert (
        ':tensorflow:serving:request_count{model_name="tf2",status="OK"}'
        in server.ask_text("/monitoring/prometheus/metrics")[1]
    )


def test_a_long_reply_arrives_whole_and_its_connection_stays_open(server):
    with requests.Session() as session:
        for _ in range(2):
            body = '{"inputs":[' + "2," * 40_000 + "2]}"
            reply = session.post(f"{server.rest}/v1/models/tf2:predict", body, timeout=30)
            assert reply.json() == {"outputs": [3.0] * 40_001}


def test_a_client_that_breaks_off_leaves_no_traceback(server):
    head = b"POST /v1/models/default:predict HTTP/1.1\r\nHost: a\r\n"
    for sent in (
        head + b"Content-Length: 1000\r\n\r\n{",
        head + b"Transfer-Encoding: chunked\r\n\r\n5\r\n{",
        head + b'Content-Length: 17\r\n\r\n{"instances":[1]}',
        head + b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}",
        b"no HTTP\r\n\r\n",
    ):
        for resets in (0, 1):
            with socket.create_connection(("127.0.0.1", server.rest_port)) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
                client.sendall(sent)
                time.sleep(0.02)
    for _ in range(10):
        server.prediction.Predict.future(predict_request()).cancel()
    assert server.prediction.Predict(predict_request(), 10).outputs["y"].float_val == [3.0, 3.5]
    assert server.ask("default:predict", {"instances": [2.0]})[0] == 200
    assert server.log().splitlines()[-1].startswith("Ready")


def test_only_loopback_is_bound(server):
    for port in (server.port, server.rest_port):
        listening = run("ss", "-Hltn", f"sport = :{port}").stdout.splitlines()
        assert listening
        assert all("127.0.0.1" in line.split()[3] for line in listening)


def predict_request(inputs=None, output_filter=(), **spec):
    inputs = {"x": tf.make_tensor_proto([2.0, 3.0])} if inputs is None else inputs
    inputs = {name: TensorProto(**x) if isinstance(x, dict) else x for name, x in inputs.items()}
    return predict_pb2.PredictRequest(
        model_spec={"name": "default"} | spec, inputs=inputs, output_filter=output_filter
    )


@pytest.mark.parametrize("model", ["default", "tf2"])
def test_grpc_answers(server, model):
    reply = server.prediction.Predict(predict_request(name="two"), 10)
    assert (list(reply.outputs["y"].float_val), reply.outputs["y"].tensor_content) == (
        [3.0, 3.5],
        b"",
    )
    assert (reply.model_spec.version.value, reply.model_spec.signature_name) == (
        124,
        "serving_default",
    )
    specs = [
        {"name": model, "signature_name": name} for name in ("classify_x_to_y", "regress_x_to_y")
    ]
    classified = server.prediction.Classify(
        classification_pb2.ClassificationRequest(model_spec=specs[0], input=EXAMPLES), 10
    )
    regressed = server.prediction.Regress(
        regression_pb2.RegressionRequest(model_spec=specs[1], input=EXAMPLES), 10
    )
    assert (
        classified.result.classifications[0].classes[0].score
        == regressed.result.regressions[0].value
        == 3.0
    )
    tasks = [
        {"model_spec": spec, "method_name": f"tensorflow/serving/{verb}"}
        for spec, verb in zip(specs, ("classify", "regress"), strict=True)
    ]
    both = server.prediction.MultiInference(
        inference_pb2.MultiInferenceRequest(tasks=tasks, input=EXAMPLES), 10
    ).results
    assert (both[0].classification_result, both[1].regression_result) == (
        classified.result,
        regressed.result,
    )
    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "default"}, metadata_field=["signature_def"]
    )
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert (
        server.prediction.GetModelMetadata(request, 10).metadata["signature_def"].Unpack(signatures)
    )
    assert "regress_x_to_y" in signatures.signature_def
    (status,) = server.models.GetModelStatus(
        get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "default"}), 10
    ).model_version_status
    assert (status.version, status.state) == (123, status.AVAILABLE)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"name": "nobody"}, "NOT_FOUND"),
        ({"version": {"value": 9}}, "NOT_FOUND"),
        ({"signature_name": "none"}, "FAILED_PRECONDITION"),
        ({"name": ""}, "INVALID_ARGUMENT"),
        ({"version_label": "canary"}, "INVALID_ARGUMENT"),
        ({"inputs": {}}, "INVALID_ARGUMENT"),
        (
            {"inputs": {"x": tf.make_tensor_proto([1.0]), "z" * 5000: tf.make_tensor_proto([1.0])}},
            "INVALID_ARGUMENT",
        ),
        ({"inputs": {"x": tf.make_tensor_proto([1])}}, "INVALID_ARGUMENT"),
        (
            {
                "inputs": {
                    "x": {
                        "dtype": 1,
                        "tensor_shape": {"dim": [{"size": 3}]},
                        "tensor_content": b"12345",
                    }
                }
            },
            "INVALID_ARGUMENT",
        ),
        ({"output_filter": ["z"]}, "INVALID_ARGUMENT"),
        ({"output_filter": ["y", "y"]}, "INVALID_ARGUMENT"),
        ({"inputs": {"x": tf.make_tensor_proto([1.0] * 30_000)}}, "RESOURCE_EXHAUSTED"),
        (
            {
                "inputs": {
                    "x": {"dtype": 1, "tensor_shape": {"dim": [{"size": 2**40}]}, "float_val": [1]}
                }
            },
            "RESOURCE_EXHAUSTED",
        ),
    ],
)
def test_grpc_refuses(server, changes, code):
    with pytest.raises(grpc.RpcError) as error:
        server.prediction.Predict(predict_request(**changes), 10)
    assert error.value.code().name == code
    assert len(error.value.details()) <= 1024


def test_grpc_refuses_unknown_example_signatures_and_metadata_fields(server):
    for call, request in (
        (
            server.prediction.Regress,
            regression_pb2.RegressionRequest(
                model_spec={"name": "default", "signature_name": "none"}, input=EXAMPLES
            ),
        ),
        (
            server.prediction.GetModelMetadata,
            get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": "default"}),
        ),
    ):
        with pytest.raises(grpc.RpcError) as error:
            call(request, 10)
        assert error.value.code().name == "INVALID_ARGUMENT"
