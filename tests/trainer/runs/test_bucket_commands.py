"""Every command, with data, job folder and models in a slow bucket that sometimes fails."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from tests.servers import Server
from tests.support import FEATURES, estrata, export_of, result_of, trips, wait_for, write_job

MODES = {"alone": [], "ps": ["--workers", "1", "--ps", "1"], "all-reduce": ["--workers", "1"]}


def rmse(result):
    return result["metrics"]["rmse"]["value"]


def at_once(*commands):
    """They mostly wait for the bucket."""
    with ThreadPoolExecutor(len(commands)) as pool:
        list(pool.map(lambda command: estrata(*command, timeout=400), commands))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_commands_in_a_bucket_agree_with_local_ones(bucket, tmp_path):
    rows, here, there = trips(3000), tmp_path / "job", bucket.url
    write_job(here, data={"train": "rows/**/*.csv", "features": FEATURES}, train={"epochs": 8})
    for name, part in (("a.csv", rows[:1000]), ("x/y/b.csv", rows[1000:])):
        (here / "rows" / name).parent.mkdir(parents=True, exist_ok=True)
        part.to_csv(here / "rows" / name, index=False)
    bucket.put("job", here)
    bucket.latency, bucket.failures, bucket.page = 0.05, 0.01, 20

    def stored(name):
        return json.loads(bucket.get(name))

    at_once(
        ["run", here / "job.yaml", "--job-dir", here / "alone"],
        *(["run", f"{there}/job/job.yaml", "--job-dir", f"{there}/{m}", *MODES[m]] for m in MODES),
    )
    local, results = result_of(here / "alone"), {m: stored(f"{m}/result.json") for m in MODES}
    for mode, tolerance in (("alone", 1e-6), ("all-reduce", 1e-3), ("ps", 0.25)):
        assert results[mode]["rows"] == local["rows"]
        assert rmse(results[mode]) == pytest.approx(rmse(local), rel=tolerance)
        assert sum(name.endswith("saved_model.pb") for name in bucket.names(f"{mode}/")) == 1

    export, drawing = f"{there}/alone/{results['alone']['export_dir']}", ["--size", "200"]
    at_once(
        ["predict", export_of(here / "alone"), here / "rows/a.csv", "-o", here / "predicted.csv"],
        ["predict", export, f"{there}/job/rows/a.csv", "-o", f"{there}/predicted.csv"],
        ["sample", here / "rows", "-o", here / "sample", *drawing],
        ["sample", f"{there}/job/rows", "-o", f"{there}/sample", *drawing],
        ["evaluate", "--job-dir", f"{there}/ps", "--full"],
        ["push", "--job-dir", f"{there}/alone", "--to", f"{there}/models"],
    )
    predicted = pd.read_csv(io.BytesIO(bucket.get("predicted.csv")))
    pd.testing.assert_frame_equal(predicted, pd.read_csv(here / "predicted.csv"), atol=1e-5)
    assert rmse(stored("ps/result-full.json")) == pytest.approx(rmse(results["ps"]), rel=1e-5)
    drawn = [bucket.get(name) for name in bucket.names("sample/") if name.endswith(".csv")]
    assert drawn and drawn == [path.read_bytes() for path in sorted(here.glob("sample/**/*.csv"))]

    first = pd.read_csv(here / "rows/a.csv", dtype=str)[FEATURES].dropna().head(5)
    instances = first.astype({"distance (km)": float}).to_dict("records")
    with Server("--model_base_path", f"{there}/models") as server:
        status, reply = server.ask("default:predict", {"instances": instances})
        assert status == 200, reply
        np.testing.assert_allclose(
            np.ravel(reply["predictions"]), predicted.iloc[first.index, -1], atol=1e-4
        )
        estrata("push", "--job-dir", f"{there}/all-reduce", "--to", f"{there}/models")
        wait_for(lambda: server.available() == {2}, "the next version")
    statuses = {request.status for request in bucket.requests}
    assert 503 in statuses and 429 not in statuses
