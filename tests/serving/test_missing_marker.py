"""A missing number, sent to a deployed model as Vertex AI carries it: in protobuf `Value`s."""

import json
import re
import types

import numpy as np
import pandas as pd
import pytest
from google.protobuf import json_format, struct_pb2

from estrata.prediction.saved_model import SavedModel
from tests.servers import Server
from tests.support import ROOT, estrata, export_of, write_job
from trainer.runs.cloud import upload_model


def through_vertex(request):
    return json_format.MessageToJson(json_format.ParseDict(request, struct_pb2.Value()))


@pytest.mark.slow
def test_the_documented_request_predicts_as_nan_does(tmp_path):
    manual = (ROOT / "docs/vertex.md").read_text()
    request = json.loads(re.search(r'\{"instances": .*?\n\]\}', manual, re.S)[0])
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "distance": random.gamma(2, 2, 500).round(2),
            "zone": random.choice(["north", "south"], 500),
            "speeds": random.normal(30, 5, (500, 3)).round(1).tolist(),
        }
    )
    frame["fare"] = frame["distance"] * 2 + [speeds[1] for speeds in frame["speeds"]]
    job = write_job(tmp_path, frame, train={"max_steps": 20})
    estrata("run", job, "--job-dir", tmp_path / "run")
    export = str(export_of(tmp_path / "run"))

    def upload(file, uri):
        (path := tmp_path / uri.removeprefix("gs://")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.read())

    artifact, _ = upload_model(types.SimpleNamespace(upload=upload), export, "gs://b/m", "image")
    with Server(f"--model_base_path={tmp_path / artifact.removeprefix('gs://')}") as server:
        status, reply = server.ask("default:predict", through_vertex(request))
        examples = {"signature_name": "regress", "examples": [{"zone": "north"}]}
        assert server.ask("default:regress", examples)[0] == 200

    def predicted(missing):
        rows = json.loads(json.dumps(request["instances"]).replace("-1e+38", missing))
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return SavedModel(export).run("serving_default", columns)["prediction"]

    assert status == 200
    np.testing.assert_allclose(reply["predictions"], predicted("NaN"), rtol=1e-6)
    # The second row lacks a number, and the third one within an array.
    assert list(predicted("NaN") == predicted("-1e38")) == [True, False, False]
    with pytest.raises(ValueError, match="NaN"):
        through_vertex({"instances": [np.nan]})
