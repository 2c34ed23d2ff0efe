"""Loads for a server's memory: requests in the shapes that cost it most, and version swaps."""

import concurrent.futures
import json
import resource
import threading
from pathlib import Path

import grpc
import numpy as np
import psutil
import requests
import tensorflow as tf
from tensorflow_serving.apis import model_pb2, predict_pb2

from estrata.prediction.saved_model import SavedModel
from serving.tensors import to_proto
from tests.support import wait_for

MB = 1 << 20
REFUSALS = {"429", "503", "504", "400", "404"}
REFUSALS |= {"RESOURCE_EXHAUSTED", "UNAVAILABLE", "INVALID_ARGUMENT", "NOT_FOUND"}


def cap_memory(server, size=4000 * MB):
    """Of the address space, which is stricter than a container's limit."""
    resource.prlimit(server.process.pid, resource.RLIMIT_AS, (size, size))


def peak_mb(server):
    """The most resident memory since the last call."""
    folder = Path(f"/proc/{server.process.pid}")
    peak = int((folder / "status").read_text().split("VmHWM:")[1].split()[0]) >> 10
    (folder / "clear_refs").write_text("5")
    return peak


def send(server, route, body):
    """The HTTP status or gRPC code. A route is a REST verb, or the name of a gRPC method."""
    if route.islower():
        with requests.Session() as session:
            session.trust_env = False
            url = f"{server.rest}/v1/models/default:{route}"
            return str(session.post(url, body, timeout=120).status_code)
    service = "ModelService" if route == "GetModelStatus" else "PredictionService"
    try:
        server.channel.unary_unary(f"/tensorflow.serving.{service}/{route}")(body, 120)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def _field(number, content):
    """A protobuf field, written by hand since these messages are too costly to build."""
    head, size = [number << 3 | 2], len(content)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + content


def _example(name, feature):
    return _field(1, _field(1, _field(1, name.encode()) + _field(2, feature)))


class Shapes:
    """For an export with scalar features. Each request is made on demand, of about `size` bytes."""

    def __init__(self, export, size):
        signatures = SavedModel(str(export)).signatures
        self.size, self.verb = size, "classify" if "classify" in signatures else "regress"
        inputs = signatures["serving_default"].inputs
        self.row = {n: "" if i.dtype == tf.string else 1.0 for n, i in sorted(inputs.items())}
        self.texts = [name for name, value in self.row.items() if value == ""]

    def _many(self, item, separator=b""):
        return ((item + separator) * (self.size // len(item + separator))).removesuffix(separator)

    def _json(self, key, item, before=b""):
        name = self.verb.encode() if key == b"examples" else b""
        items = self._many(item, b",")
        return b'{"signature_name":"%s",%s"%s":[%s]}' % (name, before, key, items)

    def _columns(self):
        count = self.size // len(json.dumps(list(self.row.values()), separators=",:"))
        columns = {name: [value] * count for name, value in self.row.items()}
        return json.dumps({"inputs": columns}, separators=",:").encode()

    def _long_text(self, name, text):
        return json.dumps({"instances": [self.row | {name: text}]}, ensure_ascii=False).encode()

    def _spec(self, signature=""):
        spec = model_pb2.ModelSpec(name="default", signature_name=signature)
        return _field(1, spec.SerializeToString())

    def _tensor(self, content):
        return self._spec() + _field(2, _field(1, b"x") + _field(2, content))

    def predict(self, shape, text=None):
        """With `text`, each tensor lists one value, which its shape repeats."""
        inputs = {}
        for name, value in self.row.items():
            dtype = object if value == "" else float
            if text is None:
                inputs[name] = to_proto(np.full(shape, value, dtype))
            else:
                inputs[name] = to_proto(np.array([text if value == "" else value], dtype))
                if value != "":
                    inputs[name] = tf.make_tensor_proto(value, tf.float64)
                inputs[name].tensor_shape.CopyFrom(tf.TensorShape(shape).as_proto())
        return self._spec() + predict_pb2.PredictRequest(inputs=inputs).SerializeToString()

    def _examples(self, listed, context=None):
        given = _field(1, listed) if context is None else _field(2, listed + _field(2, context))
        return self._spec(self.verb) + _field(2, given)

    def _multi(self, listed):
        task = self._spec(self.verb) + _field(2, f"tensorflow/serving/{self.verb}".encode())
        return _field(1, task) + _field(2, _field(1, listed))

    def all(self):
        """By name, a route and what makes its request."""
        size, verb, method, text = self.size, self.verb, self.verb.capitalize(), self.texts[0]
        row, empty = json.dumps(self.row).encode(), b"\n\0"

        def context():
            return b'"context":{"a":"%s"},"examples":[%s{}]' % (b"a" * (size // 2), b"{}," * 9999)

        def uneven(feature):
            return _field(1, _example(text, feature)) + empty * 2000

        def features():
            return _field(1, self._many(empty))

        long_texts = {
            f"REST, one long text in {name}": (
                "predict",
                lambda name=name: self._long_text(name, "1" * size + "\N{GRINNING FACE}"),
            )
            for name in self.texts
        }
        return long_texts | {
            "REST rows": ("predict", lambda: self._json(b"instances", row)),
            "REST columns": ("predict", self._columns),
            "REST empty objects": ("predict", lambda: self._json(b"instances", b"{}")),
            "REST deep lists": ("predict", lambda: self._json(b"inputs", b"[" * 30 + b"]" * 30)),
            "REST examples": (verb, lambda: self._json(b"examples", row)),
            "REST empty examples": (verb, lambda: self._json(b"examples", b"{}")),
            "REST context": (
                verb,
                lambda: b'{"signature_name":"%s",%s}' % (verb.encode(), context()),
            ),
            "Predict rows": ("Predict", lambda: self.predict([size // (8 * len(self.row))])),
            "Predict repeated value": ("Predict", lambda: self.predict([size // 8], "")),
            "Predict repeated text": ("Predict", lambda: self.predict([9999], "a" * (size // 16))),
            "Predict square": ("Predict", lambda: self.predict([int(size**0.5) // 4] * 2, "")),
            "Predict rows of nothing": ("Predict", lambda: self.predict([2**40, 0])),
            "Predict axes": ("Predict", lambda: self._tensor(_field(2, self._many(b"\x12\0")))),
            "Predict nested tensors": (
                "Predict",
                lambda: self._tensor(_field(15, self._many(b"\x1a\0"))),
            ),
            "Predict small integers": ("Predict", lambda: self._tensor(_field(10, bytes(size)))),
            f"{method} empty examples": (method, lambda: self._examples(self._many(empty))),
            f"{method} context": (
                method,
                lambda: self._examples(
                    empty * 9999, _example("a", _field(1, _field(1, bytes(size))))
                ),
            ),
            f"{method} one long list": (
                method,
                lambda: self._examples(uneven(_field(1, self._many(empty)))),
            ),
            f"{method} one long list of integers": (
                method,
                lambda: self._examples(uneven(_field(3, _field(1, bytes(size))))),
            ),
            "Predict a record of many features": (
                "Predict",
                lambda: (
                    self._spec(verb)
                    + predict_pb2.PredictRequest(
                        inputs={"inputs": to_proto(np.array([features()] + [b""] * 2000, object))}
                    ).SerializeToString()
                ),
            ),
            "MultiInference examples": ("MultiInference", lambda: self._multi(self._many(empty))),
            "MultiInference tasks": ("MultiInference", lambda: self._many(empty)),
            "GetModelMetadata fields": ("GetModelMetadata", lambda: self._many(b"\x12\0")),
            "GetModelStatus name": ("GetModelStatus", lambda: _field(1, _field(1, bytes(size)))),
        }


def swap(server, base, export, count):
    """Links in new versions under load. Gives the requests answered and lost, and the MB grown."""
    shapes, stop = Shapes(export, 0), threading.Event()
    process = psutil.Process(server.process.pid)

    def call(route, body):
        statuses = []
        while not stop.wait(0.05):
            statuses.append(send(server, route, body))
        return statuses

    def link_next():
        version = max(int(path.name) for path in base.iterdir()) + 1
        (base / str(version)).symlink_to(export)
        wait_for(lambda: f"Serving version {version} " in server.log(), "the swap")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(call, "predict", json.dumps({"instances": [shapes.row]})),
            pool.submit(call, "Predict", shapes.predict([1])),
        ]
        try:
            link_next()  # From here on, there has been room for two versions at once.
            before = process.memory_info().rss
            for _ in range(count):
                link_next()
            grown = (process.memory_info().rss - before) / MB
        finally:
            stop.set()
        statuses = [status for each in calls for status in each.result()]
    answered = sum(status in ("200", "OK") for status in statuses)
    return answered, len(statuses) - answered, grown
