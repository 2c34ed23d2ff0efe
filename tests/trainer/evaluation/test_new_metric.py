"""One entry in the table of metrics is all that a new metric needs."""

import re
import shutil

import numpy as np
import pytest

from estrata.evaluation.metric_types import MomentMetric
from estrata.evaluation.metrics import METRICS
from estrata.evaluation.regression import Regression
from estrata.formatting import number
from tests import draws
from tests.support import export_of, result_of
from trainer.commands.evaluate import evaluate
from trainer.commands.push import push
from trainer.job import load_job
from trainer.runs.reporting import result_and_report
from trainer.runs.run import write_result

# It is undefined for the baseline, whose predictions are constant.
CORRELATION = MomentMetric(
    Regression,
    "below_one",
    lambda o: [o.truth, o.predicted, o.truth + o.predicted],
    lambda _, variance: (
        (variance[2] - variance[0] - variance[1]) / (2 * np.sqrt(variance[0] * variance[1]))
    ),
)


def test_a_new_metric_reaches_the_result_the_report_the_terminal_and_push(
    finished, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(METRICS, "correlation", CORRELATION)
    folder = shutil.copytree(finished("regression"), tmp_path / "job")
    job, job_dir = load_job(str(folder / "job.yaml")), folder / "run"
    export, step = export_of(job_dir), result_of(job_dir)["global_step"]
    for name in "result.json", "report.html":
        (job_dir / name).unlink()
    write_result(str(job_dir), *result_and_report(job, str(job_dir), str(export), step))

    result, outcomes = result_of(job_dir), draws.population(job_dir)[2]
    expected = np.corrcoef(outcomes.truth[:, 0], outcomes.predicted[:, 0])[0, 1]
    estimate = result["metrics"]["correlation"]
    assert estimate["value"] == pytest.approx(expected)
    assert estimate["new_data_low"] < expected < estimate["new_data_high"]
    assert "correlation" in result["slices"]["zone/área"]["north"]["metrics"]
    assert f"correlation<b>{number(expected)}</b>" in (job_dir / "report.html").read_text()

    evaluate(job_dir=str(job_dir))
    assert re.search(rf"correlation +{number(expected)} ", capsys.readouterr().out)

    live = shutil.copytree(export, tmp_path / "served/1")
    (live / "assets.extra/note.txt").write_text("So that push does not find the same files.")
    push(to=str(live.parent), job_dir=str(job_dir))
    assert re.search(r"correlation +0 .* no clear difference", capsys.readouterr().out)
