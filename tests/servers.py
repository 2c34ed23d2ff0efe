"""Runs `estrata serve` for a test."""

import contextlib
import json
import subprocess
import tempfile

import grpc
import requests
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc

from estrata.engines.layout import reserved_port
from tests.support import ESTRATA, wait_for


class Server(contextlib.ExitStack):
    def __init__(self, *flags, program=ESTRATA):
        super().__init__()
        self.port, self.rest_port = (self.enter_context(reserved_port()) for _ in range(2))
        self.rest = f"http://127.0.0.1:{self.rest_port}"
        self.grpc = f"grpc://127.0.0.1:{self.port}"
        self._log = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        command = [
            *program,
            "serve",
            f"--port={self.port}",
            "--rest_api_port",
            self.rest_port,
            *flags,
        ]
        self.process = subprocess.Popen(list(map(str, command)), stdout=self._log, stderr=self._log)
        self.callback(self.process.wait)
        self.callback(self.process.kill)
        options = [("grpc.max_receive_message_length", -1)]
        self.channel = self.enter_context(grpc.insecure_channel(f"127.0.0.1:{self.port}", options))
        self.prediction = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)
        self.models = model_service_pb2_grpc.ModelServiceStub(self.channel)

    def __enter__(self):
        wait_for(lambda: "Ready" in self.log() or self.process.poll() is not None, "the server")
        assert self.process.poll() is None, self.log()
        return self

    def log(self):
        with open(self._log.name) as log:
            return log.read()

    def ask_text(self, path, body=None):
        text = body if body is None or isinstance(body, str) else json.dumps(body)
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            method, data = ("GET", None) if text is None else ("POST", text.encode())
            # As curl sends it, which is what TF Serving's manual uses.
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            reply = session.request(method, self.rest + path, None, data, headers, timeout=60)
        return reply.status_code, reply.content.decode()

    def ask(self, path, body=None):
        status, reply = self.ask_text(f"/v1/models/{path}", body)
        return status, json.loads(reply)

    def available(self, model="default"):
        listed = self.ask(model)[1].get("model_version_status", [])
        return {int(each["version"]) for each in listed if each["state"] == "AVAILABLE"}
