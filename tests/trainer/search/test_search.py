"""`estrata search` on a real Dask cluster."""

import json
import signal
import subprocess

import numpy as np
import pandas as pd
import psutil
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression

from tests.support import ESTRATA, ROOT, estrata, result_of, shared, snapshot, wait_for, write_job
from tests.trainer.runs.test_folder import command
from trainer.job import load_job
from trainer.runs.partitions import partition_folder
from trainer.runs.unused_settings import reject_unused, unused_in_search
from trainer.search.staging import stage

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1000)]
distributed = pytest.importorskip("distributed")
xarray = pytest.importorskip("xarray")
search_partition = pytest.importorskip("trainer.search.partition").search_partition
QUICK = {
    "trials": 2,
    "space": {
        "layers": [1, 1],
        "width": [8, 8],
        "activation": ["tanh"],
        "learning_rate": [0.01, 0.02],
    },
}
BY_YEARS = {"time": "time", "split_date": "2003-01-01"}


def stations(names, days=120):
    random = np.random.default_rng(0)
    times = pd.date_range("2000-01-01", "2003-12-31", days).floor("D")
    frame = pd.DataFrame(
        [(name, time) for name in names for time in times], columns=["station", "time"]
    )
    frame["x"] = random.uniform(-2, 2, len(frame)).round(3)
    offset = frame["station"].factorize()[0]
    frame["y"], frame["z"] = (
        (np.sin(frame["x"]) + 10 * offset).round(3),
        (100 * frame["x"]).round(3),
    )
    return frame


def search(job, job_dir, *options):
    estrata("search", job, "--job-dir", job_dir, *options, timeout=800)
    return pd.read_csv(job_dir / "results.csv")


def test_hostile_empty_and_failed_partitions_then_routing(tmp_path):
    frame = stations(["../../out", "=SUM(A1)", "a/b", "a_b", "empty", "tiny"])
    frame.loc[frame["station"] == "empty", "y"] = np.nan
    frame = frame.drop(frame.index[frame["station"] == "tiny"][5:])
    job = write_job(
        tmp_path / "job",
        frame,
        ["y", "z"],
        search={"partition": "station", "scaling": "minmax", **BY_YEARS, **QUICK},
    )
    job_dir = tmp_path / "job/run"
    table = search(job, job_dir)
    assert dict(zip(table["station"], table["status"], strict=True)) == {
        "../../out": "done",
        "'=SUM(A1)": "done",
        "a/b": "done",
        "a_b": "done",
        "empty": "empty",
        "tiny": "failed",
    }
    assert len(list((job_dir / "partitions").iterdir())) == 6
    assert [path.name for path in tmp_path.iterdir()] == ["job"]
    assert xarray.load_dataset(job_dir / "results.nc")["test_rmse"].sizes == {
        "station": 6,
        "output": 2,
    }

    later = frame[frame["time"] >= "2003"].sample(frac=1, random_state=0).reset_index(drop=True)
    later.to_csv(tmp_path / "later.csv", index=False)
    output = ["-o", tmp_path / "out.csv", "--keep=time"]
    done = estrata("predict", job_dir, tmp_path / "later.csv", *output)
    predicted = pd.read_csv(tmp_path / "out.csv")
    assert list(pd.to_datetime(predicted["time"])) == list(pd.to_datetime(later["time"]))
    own = later["station"] == "a/b"
    assert list(predicted["prediction_y"].isna()) == list(later["station"] == "empty")
    assert "no partition with a model" in done.stderr
    assert (predicted["prediction_y"] - later["y"]).abs().max() < 0.5
    truth, guess = later["z"][own], predicted["prediction_z"][own]
    reported = table.set_index(["station", "output"]).loc["a/b", "z"]
    expected = [
        np.sqrt(((truth - guess) ** 2).mean()),
        (truth - guess).abs().mean(),
        stats.pearsonr(truth, guess)[0],
        stats.spearmanr(truth, guess)[0],
    ]
    assert list(
        reported[["test_rmse", "test_mae", "test_pearson", "test_spearman"]]
    ) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("store", ["grid.zarr", "grid.nc"])
def test_a_grid_stages_the_same_rows_as_its_table(tmp_path, store):
    frame = stations([1, 2, 3])
    grid = frame.set_index(["time", "station"]).to_xarray()
    (grid.to_zarr if store.endswith("zarr") else grid.to_netcdf)(tmp_path / store)
    job = load_job(
        str(write_job(tmp_path, frame, "y", search={"partition": "station", **BY_YEARS}))
    )
    staged = []
    for name in ("train.csv", store):
        index = stage(job, str(tmp_path / f"{name}-run"), [str(tmp_path / name)])
        staged.append(
            (
                index.keys,
                [(column.name, column.kind) for column in index.table.columns],
                pd.read_parquet(f"{partition_folder(str(tmp_path / f'{name}-run'), ('2',))}/rows"),
            )
        )
    assert staged[0][:2] == staged[1][:2]
    pd.testing.assert_frame_equal(staged[0][2], staged[1][2])


def test_with_no_partition_the_jobs_own_model_is_tuned_and_can_be_pushed(tmp_path):
    def rows(count):
        x = np.random.default_rng(count).uniform(-2, 2, count)
        return pd.DataFrame({"x": x, "y": np.sin(3 * x)})

    # So few steps that the default rate learns little, and a higher one must win.
    space = {"layers": [1, 1], "learning_rate": [0.04, 0.06], "activation": ["relu"]}
    sections = {"search": {"trials": 2, "space": space}, "train": {"max_steps": 20}}
    job, run = write_job(tmp_path, rows(2000), "y", rows(300), **sections), tmp_path / "run"
    estrata("search", job, "--job-dir", run)
    trials = pd.read_csv(run / "trials.csv")
    (chosen,) = trials[trials["chosen"]].to_dict("records")
    assert len(trials) == 3 and chosen["validation_loss"] == trials["validation_loss"].min()
    settings, trained = json.loads(chosen["run_settings"]), load_job(str(run / "settings.yaml"))
    assert trained.train.learning_rate == settings["train"]["learning_rate"] >= 0.04
    assert list(trained.model.hidden_units) == settings["model"]["hidden_units"]
    assert trained.model.numbers is None and result_of(run)["rows"]["eval"] == 300
    assert result_of(run)["metrics"]["r2"]["value"] > 1 - trials["validation_loss"][0]

    before = snapshot(run)
    again = estrata("search", job, "--job-dir", run).stdout
    assert "already complete" in again and "Trial" not in again and snapshot(run) == before
    estrata("push", "--job-dir", run, "--to", tmp_path / "models")
    assert (tmp_path / "models/1/saved_model.pb").exists()
    refused = estrata("search", job, "--job-dir", run, "--set=search.trials=3", check=False)
    assert refused.returncode and "--restart" in refused.stderr


def test_soil_beats_a_linear_model_and_zarr_equals_parquet(tmp_path):
    source = shared("data/soil-backscatter.parquet")
    job = ROOT / "examples/soil.yaml"
    data, rows = load_job(str(job)).data, pd.read_parquet(source)
    fewer = "--set=search.trials=8"
    table = search(job, tmp_path / "parquet", f"--set=data.train={source}", fewer)
    table = table.set_index(["site", "output"])
    ratios = []
    for site, own in rows.dropna(subset=data.label).groupby("site"):
        features = own[list(data.features)].fillna(own[list(data.features)].mean())
        before = own["time"] < "2017"
        errors = (
            LinearRegression()
            .fit(features[before], own[list(data.label)][before])
            .predict(features[~before])
            - own[list(data.label)][~before]
        )
        ratios.append(table.loc[site, "test_rmse"] / np.sqrt((errors**2).mean()))
    ratio = pd.concat(ratios, axis=1).mean(axis=1)
    print(ratio.round(3).to_dict())
    assert max(ratio["sig"], ratio["slop"]) <= 0.97
    assert ratio["curv"] <= 1.0

    # Dates repeat, so the grid's second dimension counts a site's rows. One site is enough.
    one = rows[rows["site"] == rows["site"].iloc[0]]
    one.assign(row=one.groupby("site").cumcount()).set_index(["site", "row"]).to_xarray().to_zarr(
        tmp_path / "soil.zarr"
    )
    from_zarr = search(
        job, tmp_path / "zarr", f"--set=data.train={tmp_path}/soil.zarr", fewer
    ).set_index(["site", "output"])
    pd.testing.assert_frame_equal(from_zarr, table.loc[from_zarr.index])


def test_many_partitions_survive_a_killed_worker_and_an_interrupted_driver(tmp_path):
    job = write_job(
        tmp_path,
        stations(range(60), 40),
        "y",
        search={"partition": "station", **QUICK, "trials": 1},
    )
    job_dir = tmp_path / "run"

    def finished():
        return {
            path: stamp
            for path, stamp in snapshot(job_dir / "partitions").items()
            if path.name == "result.json"
        }

    def count():
        return len(list(job_dir.glob("partitions/*/result.json")))

    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        command = [
            *ESTRATA,
            "search",
            job,
            "--job-dir",
            job_dir,
            "--scheduler",
            cluster.scheduler_address,
        ]
        with subprocess.Popen(
            command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        ) as driver:
            try:
                wait_for(lambda: count() >= 6, "six partitions", 200)
                early = {
                    path: path.stat().st_mtime_ns
                    for path in job_dir.glob("partitions/*/result.json")
                }
                psutil.Process(next(iter(cluster.workers.values())).pid).kill()
                wait_for(lambda: count() >= 20, "twenty partitions", 200)
                driver.send_signal(signal.SIGINT)
                assert driver.wait(60) == 130
            finally:
                driver.kill()
    before = finished()
    table = search(job, job_dir)
    assert 20 <= len(before) < 60
    assert list(table["status"]) == ["done"] * 60
    assert before.items() <= finished().items()
    assert early == {path: path.stat().st_mtime_ns for path in early}


def test_a_label_that_opens_with_zeros_is_still_a_quantity_and_float32_keys_match(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("estrata.data.files.reader._SAMPLE_ROWS", 50)
    frame = (
        stations([52.1])
        .astype({"station": "float32"})
        .assign(y=[0.0] * 90 + list(np.arange(30) / 7))
    )
    frame.to_parquet(tmp_path / "rows.parquet")
    job = load_job(str(write_job(tmp_path, label="y", search={"partition": "station"})))
    index = stage(job, str(tmp_path / "run"), [str(tmp_path / "rows.parquet")])
    assert (index.table.task, index.keys) == ("regression", (("52.1",),))


@pytest.mark.parametrize(
    ("settings", "tested"),
    [
        ([], [24]),
        (["search.time=time", "search.split_date=2003-01-01"], [30]),
        (["data.split={group: batch}", "data.ignore=batch", "data.kinds="], [15, 30, 45]),
    ],
)
def test_a_partition_is_tested_on_the_rows_that_its_split_holds_out(tmp_path, settings, tested):
    rows = stations(["a"])
    rows["y"] += 50 * (rows.index >= 96)  # The latest fifth, which no model could foresee.
    rows.assign(batch=rows.index % 8).to_csv(tmp_path / "rows.csv", index=False)
    command("init", tmp_path / "rows.csv", "--label", "y", "-o", path := tmp_path / "job.yaml")
    assert load_job(str(path)).data.split.time == "time"
    quick = ["search.partition=station", "search.trials=1", "train.max_steps=20"]
    job = load_job(str(path), [*quick, *settings])
    reject_unused(job, unused_in_search(job))
    index = stage(job, job_dir := str(tmp_path / "run"), job.data.train)
    result = search_partition(job, index.table, partition_folder(job_dir, index.keys[0]))
    assert result["rows"]["test"] in tested
    assert (result["test"]["y"]["rmse"] > 35) == bool(job.data.split.time)
