"""Lists and text, from a Parquet file through a job to every way of serving it."""

import json

import numpy as np
import pandas as pd
import pytest
from tensorflow_serving.apis import regression_pb2

from serving.client import Client
from tests import draws
from tests.estrata.columns.test_lists import GENRES, WORDS, as_example, some, write_records
from tests.servers import Server
from tests.serving.test_serving import IN_2_15
from tests.support import (
    estrata,
    export_of,
    python_with_tensorflow,
    result_of,
    run,
    write_job,
)
from tests.trainer.model.test_model import train
from trainer.prediction.batch import batch_predict
from trainer.prediction.predict import predict

pytestmark = pytest.mark.slow

OWN_MODEL = """
import tensorflow as tf

def model_fn(features, labels, mode, params):
    total = params["label_mean"][0]
    for name, ids in params["lists"].items():
        effects = tf.Variable(tf.zeros([ids]), name=name)
        total += tf.reduce_sum(tf.gather(effects, features[name]), 1)
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"prediction": total})
    loss = tf.reduce_mean(tf.square(total - labels))
    step = tf.compat.v1.train.AdagradOptimizer(0.3).minimize(
        loss, tf.compat.v1.train.get_global_step()
    )
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)
"""


def films(rows, seed):
    """Each column has a third of the label's variance, or so."""
    frame = pd.DataFrame(
        {
            "genres": some(GENRES, rows, seed=seed),
            "seen": some(range(100, 108), rows, seed=seed + 10),
            "review": [" ".join(x).capitalize() for x in some(WORDS, rows, 3, 9, seed + 20)],
        }
    )
    liked = zip(frame, ("Comédie", 103, "ood"), strict=True)
    return frame.assign(y=sum(frame[n].map(lambda x, i=i: float(i in x)) for n, i in liked))


def films_job(folder, **sections):
    films(1500, 0).to_parquet(folder / "train.parquet")
    films(100, 1).to_parquet(folder / "eval.parquet")
    data = {"train": "train.parquet", "eval": "eval.parquet"}
    sections |= {"task": "regression", "train": {"max_steps": 400}}
    return write_job(folder, label="y", data=data, **sections)


@pytest.fixture(scope="module")
def job_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("films")
    estrata("run", films_job(folder), "--job-dir", folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def evaluated(job_dir):
    _, rows, outcomes = draws.population(job_dir)
    return outcomes.predicted[np.argsort(rows["__row__"].to_numpy()), 0]


def as_strings(frame):
    """The documented form of a request."""
    return frame.assign(genres=frame["genres"].map("|".join), seen=frame["seen"].map(json.dumps))


def test_every_route_gives_the_prediction_that_was_evaluated(job_dir, evaluated, tmp_path):
    rises = result_of(job_dir)["importance"]["columns"]
    assert [rise["low"] > 0 for rise in rises.values()] == [True] * 3
    frame, found = films(100, 1).drop(columns="y"), {}
    turned = frame.assign(genres=frame["genres"].str[::-1], seen=frame["seen"].str[::-1])
    turned.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    frame.assign(genres=frame["genres"].map(json.dumps)).to_csv(tmp_path / "rows.csv", index=False)
    write_records(frame, tmp_path / "rows.tfrecord")
    for name in ("rows.jsonl", "rows.tfrecord"):
        predict(str(job_dir), [str(tmp_path / name)], str(tmp_path / f"{name}.parquet"), {})
        found[name] = pd.read_parquet(tmp_path / f"{name}.parquet")["prediction"]
    batch_predict(str(job_dir), [str(tmp_path / "rows.csv")], str(tmp_path / "many"), "csv", {}, [])
    found["batch"] = pd.read_csv(next((tmp_path / "many").glob("part-*")))["prediction"]
    strings, records = as_strings(frame), frame.to_dict("records")
    padded = strings.assign(genres=[[*x, *[""] * (4 - len(x))] for x in frame["genres"]])
    with Server(f"--model_base_path={job_dir}/export/final", "--enable_batching") as server:

        def post(verb, **body):
            status, reply = server.ask(f"default:{verb}", body)
            assert status == 200, reply
            return next(iter(reply.values()))

        found["rows"] = post("predict", instances=strings.to_dict("records"))
        found["columns"] = post("predict", inputs=strings.to_dict("list"))
        found["padded"] = post("predict", instances=padded.to_dict("records"))
        found["examples"] = post("regress", signature_name="regress", examples=records)
        request = regression_pb2.RegressionRequest(
            model_spec={"name": "default", "signature_name": "regress"},
            input={"example_list": {"examples": list(map(as_example, records))}},
        )
        regressions = server.prediction.Regress(request, 60).result.regressions
        found["gRPC examples"] = [each.value for each in regressions]
        found["frame"] = Client(server.rest).predict(turned)["prediction"]
        for path in (tmp_path / "rows.csv", job_dir.parent / "eval.parquet"):
            found[f"gRPC {path.name}"] = Client(server.grpc).predict(path)["prediction"]
    for route, values in found.items():
        np.testing.assert_allclose(values, evaluated, atol=1e-5, err_msg=route)


def test_the_mlflow_model_takes_lists(job_dir, evaluated, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    from trainer import pyfunc

    model = mlflow.pyfunc.load_model(pyfunc.save(str(export_of(job_dir)), str(tmp_path), "r", "m"))
    for frame in (films(100, 1), pd.read_parquet(job_dir.parent / "eval.parquet")):
        np.testing.assert_allclose(model.predict(frame)["prediction"], evaluated, atol=1e-5)


def test_tensorflow_2_15_takes_lists(job_dir, evaluated):
    python = python_with_tensorflow("2.15")
    inputs = json.dumps(as_strings(films(100, 1).drop(columns="y")).to_dict("list"))
    found = json.loads(run(python, "-I", "-c", IN_2_15, export_of(job_dir), input=inputs).stdout)
    np.testing.assert_allclose(found, evaluated, atol=1e-5)


def test_a_users_model_fn_gets_ragged_ids(tmp_path):
    (tmp_path / "own.py").write_text(OWN_MODEL)
    job = films_job(tmp_path, model={"model_fn": "own.py:model_fn"})
    assert train(job, tmp_path / "run")[0]["r2"] > 0.85
