"""`estrata evaluate`, the job's own sample, and the report."""

import json
import os
import shutil
import tempfile
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from estrata.data.arrow_files import read_parquet, write_parquet
from estrata.data.files import formats
from estrata.data.reserved import ROW_ID, STRATUM, WEIGHT
from estrata.evaluation.classification import log_losses
from estrata.sampling.strata import GROUP_FLOOR
from tests import draws
from tests.support import estrata, eval_rows, export_of, prepare, result_of, run, trips, write_job
from tests.trainer.data.test_prepare import shard_records
from tests.trainer.runs.test_run import scikit_learn_metrics
from trainer.data.manifest import Prepared
from trainer.model.final_figures import FinalPass
from trainer.prediction.predict import predict

slow = pytest.mark.slow
HOSTILE = "<img src=x onerror=document.title='run'>$a_$"
PLOTS_OF_THE_POSITIVE = "Precision and recall", "ROC curve", "Calibration"


def sample_of(job_dir, final=False):
    return Prepared(str(job_dir)).read_sample(final).to_pandas()


def full_pass(job_dir, slices=(), beam=()):
    with tempfile.TemporaryDirectory() as scratch:
        final_pass = FinalPass(str(job_dir), Prepared(str(job_dir)).require_manifest(), slices)
        return final_pass.run(str(export_of(job_dir)), beam, scratch)


def values(metrics):
    return {name: found["value"] for name, found in metrics.items()}


@pytest.mark.parametrize("name", ["outputs", "binary", "classes"])
def test_the_full_pass_equals_scikit_learn_overall_and_by_slice(finished, tmp_path, name):
    folder = shutil.copytree(finished(name), tmp_path / "job")
    predict(str(folder / "run"), [str(folder / "eval.csv")], str(tmp_path / "out.csv"), {})
    truth = pd.read_csv(folder / "eval.csv")
    predicted = pd.read_csv(tmp_path / "out.csv")
    full = full_pass(folder / "run", ["zone/área"])
    south = truth["zone/área"] == "south"
    assert values(full["metrics"]) == pytest.approx(
        scikit_learn_metrics(name, truth, predicted), abs=1e-5
    )
    for result in (full, result_of(folder / "run")):
        found = result["slices"]["zone/área"]["south"]
        assert found["rows"] == south.sum()
        assert values(found["metrics"]) == pytest.approx(
            scikit_learn_metrics(name, truth[south], predicted[south]), abs=1e-5
        )
    for label, found in result_of(folder / "run").get("classes", {}).items():
        assert values(found["metrics"]) == pytest.approx(values(full["classes"][label]["metrics"]))


def test_rare_groups_get_a_floor_and_the_hardest_rows_are_all_taken(tmp_path):
    frame = trips(30_000)
    frame.loc[::100, "zone/área"] = "rare"
    frame.loc[1::1000, "fare"] += 60
    manifest = prepare(
        write_job(tmp_path, frame, eval={"sample_size": 600, "slices": ["zone/área"]})
    )
    sample = sample_of(tmp_path / "run")
    rows = eval_rows(tmp_path / "run")
    assert (
        (sample["zone/área"] == "rare").sum()
        >= min(manifest.design["group_floor"], GROUP_FLOOR)
        >= 30
    )
    outliers = rows.loc[rows[ROW_ID] % 1000 == 1, ROW_ID]
    assert len(outliers) > 2
    assert set(outliers) <= set(sample[ROW_ID])
    # The coverage studies draw without Beam, and must draw the same.
    chosen, weights = draws.draw(
        rows[ROW_ID].to_numpy(),
        rows[STRATUM].to_numpy(),
        draws.stored_design(manifest),
        1 << 32,
    )
    assert (list(rows[ROW_ID][chosen]), list(weights)) == (
        list(sample[ROW_ID]),
        list(sample[WEIGHT]),
    )


def test_many_rare_groups_leave_most_of_the_sample_to_the_rest(tmp_path):
    frame = trips(60_000)
    frame["zone/área"] = [f"z{i % 125}" if i % 125 < 20 else "common" for i in range(len(frame))]
    prepare(write_job(tmp_path, frame, eval={"sample_size": 2000, "slices": ["zone/área"]}))
    drawn = sample_of(tmp_path / "run")["zone/área"].value_counts()
    assert (drawn.min() >= 25, drawn["common"] > 1300) == (True, True)


def test_the_pilot_copes_with_many_classes(tmp_path):
    frame = trips(6000)
    frame["size"] = "c" + pd.qcut(frame["fare"], 40, labels=False).astype(str)
    manifest = prepare(write_job(tmp_path, frame, "size", eval={"sample_size": 400}))
    assert sample_of(tmp_path / "run")["size"].nunique() == len(manifest.table.classes) == 40


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    """A run that stops on its sample, with hostile text and a column that drifts."""
    folder = tmp_path_factory.mktemp("steered")
    train, evaluation = (
        trips(rows, seed).replace({"south": HOSTILE, "Yes!": HOSTILE})
        for rows, seed in ((1000, 0), (3000, 1))
    )
    evaluation.loc[:4, "zone/área"] = "tiny"
    evaluation["start"] += pd.Timedelta(days=45)
    job = write_job(
        folder,
        train,
        "tipped",
        evaluation,
        data={"split": "random"},  # After a split by time, later times would be no drift.
        train={"max_steps": 10**6, "checkpoint_steps": 100},
        eval={"sample_size": 500, "stop_after": 2, "final": "sample", "slices": ["zone/área"]},
    )
    estrata("run", job, "--job-dir", folder / "run")
    return folder / "run"


def test_after_early_stopping_the_final_figure_is_from_another_draw(steered):
    result = result_of(steered)
    watched = sample_of(steered)
    final = sample_of(steered, final=True)
    assert result["global_step"] < 10**6
    assert set(watched[ROW_ID]) != set(final[ROW_ID])
    _, rows, outcomes = draws.population(steered)
    losses = pd.Series(log_losses(outcomes), rows[ROW_ID].to_numpy())
    assert result["metrics"]["log_loss"]["value"] == pytest.approx(
        np.average(losses[final[ROW_ID]], weights=final[WEIGHT]), abs=1e-6
    )
    assert list(result["drift"]) == ["start"]
    groups = result["slices"]["zone/área"]
    assert (groups["tiny"]["too_small"], groups["north"]["too_small"]) == (True, False)


@pytest.mark.slow
def test_the_report_shows_in_a_browser_with_users_text_as_text(steered, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    page = run(
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
        (steered / "report.html").as_uri(),
    ).stdout
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed(page)
    images = {attributes.get("alt"): attributes["src"] for tag, attributes in tags if tag == "img"}
    assert {
        "Learning curves",
        "Columns that matter most",
        *(f"{plot} for {result_of(steered)['positive']}" for plot in PLOTS_OF_THE_POSITIVE),
        "Confusion matrix",
        "Composition of the sample",
    } <= set(images)
    assert all(source.startswith("data:image/svg+xml") for source in images.values())
    assert not [
        tag for tag, attributes in tags if tag in ("script", "link") or "onerror" in attributes
    ]
    assert {HOSTILE, "start", "too few rows to judge"} <= set(text)


def test_evaluate_compares_two_exports_and_runs_the_full_pass(finished, tmp_path):
    folder = shutil.copytree(finished("regression"), tmp_path / "job")
    estrata(
        "run", folder / "job.yaml", "--job-dir", tmp_path / "brief", "--set", "train.max_steps=5"
    )
    shown = estrata(
        "evaluate", "--job-dir", folder / "run", "--against", export_of(tmp_path / "brief")
    ).stdout
    overall, by_slice = shown.split("Slices that clearly changed")
    assert (overall.count("better"), by_slice.count("better")) == (3, 5)
    assert (
        "Evaluated all 1,500 rows"
        in estrata(
            "evaluate", "--job-dir", folder / "run", "--full", "--", "--direct_num_workers=2"
        ).stdout
    )
    full = json.loads((folder / "run/result-full.json").read_text())
    assert values(full["metrics"]) == pytest.approx(values(result_of(folder / "run")["metrics"]))


@slow
@pytest.mark.parametrize("runner", ["processes", "dask"])
def test_other_runners_give_the_same_preparation_and_full_pass(
    finished, tmp_path, monkeypatch, request, runner
):
    options = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]
    if runner == "dask":
        cluster = pytest.importorskip("distributed").LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )
        request.addfinalizer(cluster.close)
        options = [
            "--runner=DaskRunner",
            f"--dask_client_address={cluster.scheduler_address}",
            "--dask_partition_size=2",
        ]
    monkeypatch.setattr(formats, "CHUNK_BYTES", 50_000)
    job = write_job(tmp_path, trips(5000), eval={"sample_size": 300, "stop_after": 3})
    prepare(job, tmp_path / "local")
    prepare(job, tmp_path / "other", beam=options)
    assert (
        shard_records(tmp_path / "local").tobytes() == shard_records(tmp_path / "other").tobytes()
    )
    for final in (False, True):
        pd.testing.assert_frame_equal(
            sample_of(tmp_path / "local", final), sample_of(tmp_path / "other", final)
        )
    for name in ("result.json", "export"):
        (tmp_path / "other" / name).symlink_to(finished("regression") / "run" / name)
    local, other = (full_pass(tmp_path / "other", ["zone/área"], beam) for beam in ([], options))
    assert other["rows"] == local["rows"] == {"eval": 1000}
    assert values(other["metrics"]) == pytest.approx(values(local["metrics"]), rel=1e-12)


@slow
def test_the_full_pass_counts_twenty_million_rows_exactly(tmp_path):
    frame = pd.DataFrame({"x": np.arange(1001) / 100, "y": np.sin(np.arange(1001) / 100)})
    model = {"hidden_units": [8], "embedding_size": 2, "members": 1}
    estrata(
        "run", write_job(tmp_path, frame, "y", frame, model=model), "--job-dir", tmp_path / "run"
    )
    prepared = Prepared(str(tmp_path / "run"))
    rows = read_parquet(prepared.eval_file(0))
    write_parquet(prepared.eval_file(0), pa.concat_tables([rows] * 999).combine_chunks())
    for index in range(1, 20):
        os.link(prepared.eval_file(0), prepared.eval_file(index))
    write_parquet(prepared.eval_file(20), rows[:20])
    manifest = json.loads((tmp_path / "run/prepared/manifest.json").read_text())
    manifest["eval_files"], manifest["rows"]["eval"] = 21, 20_000_000
    (tmp_path / "run/prepared/manifest.json").write_text(json.dumps(manifest))
    full = full_pass(tmp_path / "run")
    assert full["rows"]["eval"] == 20_000_000
    assert values(full["metrics"]) == pytest.approx(
        values(result_of(tmp_path / "run")["metrics"]), rel=1e-4
    )


@slow
@pytest.mark.parametrize(("name", "loss"), [("flights", "squared error"), ("adult", "log_loss")])
def test_the_sample_beats_random_sampling_without_bias(finished, name, loss):
    found = draws.study(finished(name) / "run", 1000)
    assert found[loss].gain >= 4
    for metric, seen in found.items():
        assert seen.gain > 0.9, metric
        assert abs(seen.bias) < 0.12, metric
        assert seen.coverage >= 0.92, metric
