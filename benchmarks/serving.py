"""Latency and throughput of `estrata serve`, beside calling the signature in this process."""

import concurrent.futures
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import requests
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2

from benchmarks.common import REPEATS, print_table
from estrata.prediction.saved_model import SavedModel
from examples.flights import write_demo
from serving.tensors import to_proto
from tests.servers import Server
from tests.support import estrata, export_of
from trainer.data.manifest import Prepared
from trainer.model.inputs import raw_columns

_BASELINE = "signature, in tf.function"


def latencies(call: Callable[[], object], seconds: float = 0.2) -> list[float]:
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return list(np.diff(marks))


def contenders(
    server: Server,
    signature: Callable[..., object],
    session_model: SavedModel,
    columns: dict[str, np.ndarray],
) -> dict[str, Callable[[], object]]:
    """Each is given its input ready made."""
    tensors = {name: tf.constant(values) for name, values in columns.items()}
    message = predict_pb2.PredictRequest(
        model_spec={"name": "default"}, inputs={n: to_proto(v) for n, v in columns.items()}
    )
    body = json.dumps({"inputs": {n: v.tolist() for n, v in columns.items()}})
    session = requests.Session()
    session.trust_env = False
    # Called directly, a signature spends most of its time wording an error that it then discards.
    traced = tf.function(lambda inputs: signature(**inputs))
    return {
        _BASELINE: lambda: traced(tensors),
        "signature, called directly": lambda: signature(**tensors),
        "bare session call": lambda: session_model.run("serving_default", columns),
        "gRPC": lambda: server.prediction.Predict(message, 10),
        "REST": lambda: session.post(
            f"{server.rest}/v1/models/default:predict", body, timeout=10
        ).json()["outputs"],
    }


def main(folder: Path) -> None:
    estrata("run", write_demo(folder), "--job-dir", folder / "run", "--set", "train.epochs=1")
    prepared = Prepared(str(folder / "run"))
    model = tf.saved_model.load(str(export_of(folder / "run")))
    columns = raw_columns(prepared.require_manifest().table, prepared.read_sample())
    rows = []
    with (
        Server(f"--model_base_path={folder}/run/export/final") as server,
        concurrent.futures.ThreadPoolExecutor(4) as pool,
    ):
        for batch in (1, 256):
            calls = contenders(
                server,
                model.signatures["serving_default"],
                SavedModel(str(export_of(folder / "run"))),
                {n: v[:batch] for n, v in columns.items()},
            )
            alone, together = ({name: [] for name in calls} for _ in range(2))
            # Many short turns, since a shared core changes speed from one second to the next.
            for name, call in [*calls.items()] * 10 * REPEATS:
                alone[name] += latencies(call)[1:]
                together[name].append(
                    batch * sum(len(each) / sum(each) for each in pool.map(latencies, [call] * 4))
                )
            speed = {
                name: (batch / np.mean(alone[name]), np.median(together[name])) for name in calls
            }
            for name in calls:
                median, slowest = 1000 * np.quantile(alone[name], [0.5, 0.99])
                cells = [
                    f"{ours:,.0f} ({ours / theirs:.2f})"
                    for ours, theirs in zip(speed[name], speed[_BASELINE], strict=True)
                ]
                rows.append([batch, name, f"{median:.2f}", f"{slowest:.2f}", *cells])
    print_table(
        [
            "Batch",
            "Route",
            "median ms",
            "99% ms",
            "rows/s, 1 caller (ratio)",
            "rows/s, 4 callers (ratio)",
        ],
        rows,
    )
