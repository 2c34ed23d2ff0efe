"""The flags that deployments of TF Serving commonly pass."""

import concurrent.futures
import json
import threading

import grpc
import psutil
import pytest
import requests
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc
from tensorflow_serving.config import model_server_config_pb2

import estrata
from estrata.errors import ServingError
from serving.server import config
from serving.server.main import serve
from serving.server.registry import Registry
from tests.servers import Server
from tests.support import run


def flags(*given):
    return config.parse_flags(["--model_base_path=/m", *given])


def save_tagged(path):
    """Doubles under the tag `serve`, and triples under `serve` and `other`."""
    builder = tf.compat.v1.saved_model.Builder(str(path))
    for factor, tags in ((2, ["serve"]), (3, ["serve", "other"])):
        with tf.compat.v1.Session(graph=tf.Graph()) as session:
            x = tf.compat.v1.placeholder(tf.float32, [None])
            signature = tf.compat.v1.saved_model.predict_signature_def({"x": x}, {"y": x * factor})
            if factor == 2:
                builder.add_meta_graph_and_variables(session, tags, {"serving_default": signature})
            else:
                builder.add_meta_graph(tags, {"serving_default": signature})
    builder.save()


def key_and_certificate(folder):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    names = "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
    run(*command.split(), *names.split(), "-keyout", folder / "key", "-out", folder / "cert")
    return (folder / "key").read_text(), (folder / "cert").read_text()


@pytest.mark.slow
@pytest.mark.every_tensorflow
def test_each_flag_has_its_effect(tmp_path):
    save_tagged(tmp_path / "base/1")
    key, certificate = key_and_certificate(tmp_path)
    fields = {"server_key": key, "server_cert": certificate, "custom_ca": certificate}
    lines = [f"{name}: {json.dumps(value)}" for name, value in fields.items()]
    (tmp_path / "ssl").write_text("\n".join([*lines, "client_verify: true"]))

    def predict(target, values=1, identity=(key, certificate)):
        credentials = grpc.ssl_channel_credentials(*(p.encode() for p in (certificate, *identity)))
        options = [("grpc.ssl_target_name_override", "localhost")]
        inputs = {"x": tf.make_tensor_proto([1.0] * values)}
        request = predict_pb2.PredictRequest(model_spec={"name": "default"}, inputs=inputs)
        with grpc.secure_channel(target, credentials, options) as channel:
            stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
            try:
                return stub.Predict(request, 10).outputs["y"].float_val[0]
            except grpc.RpcError as error:
                return error.code().name

    with Server(
        f"--model_base_path={tmp_path}/base",
        "--saved_model_tags=other,serve",
        f"--ssl_config_file={tmp_path}/ssl",
        f"--grpc_socket_path={tmp_path}/s",
        "--grpc_channel_arguments=grpc.max_receive_message_length=1000,grpc.primary_user_agent=a",
        "--rest_api_enable_cors_support=true",
        "--rest_api_num_threads=1",
        "--grpc_max_threads=1",
        "--tensorflow_intra_op_parallelism=1",
        "--tensorflow_inter_op_parallelism=40",
        "--num_load_threads=2",
    ) as server:
        port, url = f"127.0.0.1:{server.port}", f"{server.rest}/v1/models/default:predict"
        assert predict(port) == predict(f"unix:{tmp_path}/s") == 3
        assert predict(port, identity=()) == "UNAVAILABLE"
        assert predict(port, values=1000) == "RESOURCE_EXHAUSTED"
        preflight = requests.options(url, headers={"Origin": "http://localhost"}, timeout=10)
        reply = requests.post(url, json={"instances": [1]}, timeout=10)
        assert (preflight.status_code, reply.json()) == (200, {"predictions": [3]})
        for each in (preflight, reply):
            assert each.headers["Access-Control-Allow-Origin"] == "*"
        process = psutil.Process(server.process.pid)
        threads = process.num_threads()
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            for _ in range(32):
                pool.submit(requests.post, url, json={"instances": [1] * 9999}, timeout=10)
        assert 40 < threads <= process.num_threads() + 2 <= threads + 4


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, None), ({"session": 3}, (3, 3)), ({"session": 3, "intra_op": 2}, (2, 0))],
)
def test_parallelism(given, expected):
    found = config.session_config(
        flags(*(f"--tensorflow_{name}_parallelism={value}" for name, value in given.items()))
    )
    threads = found and (found.intra_op_parallelism_threads, found.inter_op_parallelism_threads)
    assert threads == expected


def test_flags_that_make_no_sense_are_refused(tmp_path):
    all_three = [f"--tensorflow_{n}_parallelism=1" for n in ("session", "intra_op", "inter_op")]
    with pytest.raises(ServingError, match="not all three"):
        config.session_config(flags(*all_three))
    with pytest.raises(ServingError, match="takes name=value"):
        config.grpc_options(flags("--grpc_channel_arguments=a"))
    with pytest.raises(ServingError, match="must be positive"):
        flags("--grpc_max_threads=0")
    with pytest.raises(ServingError, match="--port or --grpc_socket_path"):
        flags("--port=0")
    (tmp_path / "ssl").write_text('key: "secret"')
    with pytest.raises(ServingError, match=r"ssl: line 1 is not valid\.$"):
        config.grpc_credentials(str(tmp_path / "ssl"))


def test_load_threads_load_models_at_once(tmp_path):
    (tmp_path / "1").mkdir()
    both = threading.Barrier(2, timeout=10)
    registry = Registry(lambda *_: both.wait(), flags("--num_load_threads=2"))
    models = [{"name": name, "base_path": str(tmp_path)} for name in "ab"]
    registry.configure(
        model_server_config_pb2.ModelServerConfig(model_config_list={"config": models})
    )
    registry.require_a_version_of_each()
    assert not both.broken


def test_version(capsys):
    serve(["--version"], estrata.__version__)
    assert capsys.readouterr().out.split("\n")[:2] == [
        f"estrata ModelServer: {estrata.__version__}",
        f"TensorFlow Library: {tf.__version__}",
    ]
