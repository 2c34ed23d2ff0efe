"""`--report`, `--reference` and `--mlflow` of `estrata evaluate`, and its tables."""

import base64
import http.server
import json
import re
import sys
import threading

import pandas as pd
import pytest
import tensorflow as tf
from rich.console import Console

from estrata.errors import EstrataError, JobError
from estrata.lifecycle import curves
from estrata.model_analysis import tracking
from estrata.model_analysis.report import check_report_path
from tests.estrata.model_analysis import shops
from tests.estrata.model_analysis.test_analysis import command
from trainer.commands import terminal
from trainer.commands.comparison import show_comparison

HOSTILE = "<script>$a_{$</script>"


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """A two-task model_dir, and its evaluation with slices, groups, another model and drift."""
    folder = tmp_path_factory.mktemp("week")
    model_dir, _ = shops.two_tasks(folder / "run")
    with tf.summary.create_file_writer(f"{model_dir}/eval_holdout").as_default():
        tf.summary.scalar("loss", 1.5, step=40)
    old = shops.function(
        folder / "old", lambda x, z: {"click_prob": tf.sigmoid(x), "amount": 10 + z}
    )
    rows = shops.visits(1500).replace({"city": {"Pune": HOSTILE}})
    data = shops.write(folder / "eval.tfrecord", rows)
    train = shops.write(folder / "train.csv", rows.assign(z=rows["z"] + 1))
    flags = ["--data", data, "--label", "click=click_prob", "--label", "spend=amount"]
    command(
        *(
            "evaluate",
            model_dir,
            *flags,
            "--slice",
            "city,app",
            "--group",
            "user",
            "--against",
            old,
        ),
        *("--reference", train, "--report", folder / "report.html", "-o", folder / "result.json"),
    )
    return folder, flags, json.loads((folder / "result.json").read_text())


def test_the_report_opens_with_findings_and_shows_every_part(week):
    folder, _, result = week
    page = (folder / "report.html").read_text()
    assert set(result["drift"]) <= {"z", "amount (output)"}
    assert result["findings"][-1]["kind"] == "drift"
    assert page.index("rows differ in") < page.index("Compared with") < page.index('class="cards"')
    assert all(f'id="{name}"' in page for name in ("click/ndcg@10", "spend/calibration"))
    assert f"flips in <b>{result['flips']['click']['value']:.1%}</b>" in page
    images = dict(re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page))
    crossed = next(iter(result["slices"]))
    assert {
        "click/Calibration for 1",
        "Calibration of spend",
        f"click/auc by {crossed}",
        f"Change in spend/rmse by {crossed}",
    } <= set(images)
    assert b"eval_holdout" in base64.b64decode(images["Learning curves"])
    assert "&lt;script&gt;$a_{$" in page
    assert not re.search("<script|<link|https?:", re.sub('base64,[^"]*', "", page))


def test_curves_are_found_from_an_export_in_a_model_dir_and_from_no_other(week):
    folder, _, result = week
    assert curves.find_model_dir(result["export_dir"]) == str(folder / "run")
    assert curves.find_model_dir(str(folder / "old")) is None
    assert curves.evaluation_losses(str(folder / "run")) == {"eval_holdout": {40: 1.5}}
    assert curves.read_curves(str(folder / "run"))["loss"][1] > 100  # Spending is about 10.


def test_only_an_earlier_report_is_replaced(week, finished):
    folder, flags, _ = week
    check_report_path(str(folder / "report.html"))
    for path in folder / "train.csv", finished("regression") / "run/report.html":
        before = path.read_bytes()
        with pytest.raises(JobError, match="is not an earlier report"):
            command("evaluate", folder / "run", *flags, "--report", path)
        assert path.read_bytes() == before


@pytest.mark.parametrize("width", [80, 120])
def test_the_terminals_tables_hold_every_figure_unbroken(week, width, monkeypatch):
    console = Console(width=width, force_terminal=True, color_system=None, markup=False)
    monkeypatch.setattr(terminal, "console", console)
    with console.capture() as captured:
        terminal.show_metrics(result := week[2])
    lines = captured.get().splitlines()
    assert max(map(len, lines)) <= width
    with console.capture() as captured:
        show_comparison("Compared", result)
    rmse = next(line for line in captured.get().splitlines() if "spend/rmse" in line)
    assert "better" in rmse and terminal.number(result["changes"]["spend/rmse"]["value"]) in rmse
    (slices,) = result["slices"].values()
    for value, figures in slices.items():
        cells = [cell for line in lines if line.strip().startswith(value) for cell in line.split()]
        assert {terminal.number(e["value"]) for e in figures["metrics"].values()} <= set(cells)


def test_metric_names_are_ones_that_mlflow_takes_and_stay_distinct():
    values = ["<5", ">5", "", ".", "..", "a/b", "a_b", "x" * 300, "x" * 301, "é:"]
    figures = {"rows": 9, "too_small": False, "metrics": {"y/ndcg@10": {"value": 1.0}}}
    result = {"metrics": figures["metrics"], "slices": {"a × b": dict.fromkeys(values, figures)}}  # noqa: RUF001
    names = dict(tracking.figures(result))
    assert len(names) == len(values) + 1 and "slices/a x b/a_b/y/ndcg_at_10" in names
    for name in names:
        assert re.fullmatch(r"[\w.\- /]{1,250}", name) and not {"", ".", ".."} & {*name.split("/")}


@pytest.mark.slow
def test_mlflow_gets_the_figures_the_report_and_a_model_that_predicts_alike(
    week, tmp_path, monkeypatch
):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])  # Loading a model adds its code.
    model_dir, _ = shops.classifier(tmp_path / "run")
    uri, data, signature = f"sqlite:///{tmp_path}/mlflow.db", week[1][1], ["--signature", "predict"]
    flags = ["--label", "bought", "--slice", "city,app", "--group", "user", "-o", "result.json"]
    command("evaluate", model_dir, "--data", data, *flags, *signature, "--mlflow", uri)
    result, client = json.loads((tmp_path / "result.json").read_text()), mlflow.MlflowClient(uri)
    experiments = [client.get_experiment_by_name("estrata").experiment_id]
    (run,), (model,) = client.search_runs(experiments), client.search_logged_models(experiments)
    assert run.info.status == "FINISHED"
    assert run.data.metrics["ndcg_at_10"] == result["metrics"]["ndcg@10"]["value"]
    assert run.data.metrics == dict(tracking.figures(result))
    assert "slices/city x app/Oslo x 1/auc" in run.data.metrics
    files = {each.path for each in client.list_artifacts(run.info.run_id)}
    assert files == {"report.html", "result.json"}
    command("predict", model_dir, data, *signature, "-o", "out.parquet")
    predicted = mlflow.pyfunc.load_model(model.artifact_location).predict(shops.visits(1500))
    pd.testing.assert_frame_equal(predicted, pd.read_parquet("out.parquet"))


@pytest.mark.slow
def test_a_bad_uri_fails_before_the_evaluation_and_hides_its_password(week, capfd):
    pytest.importorskip("mlflow")
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"me:s3cret@127.0.0.1:{server.server_port}"

    def refuse(scheme):
        with pytest.raises(EstrataError, match="MLflow: ") as error:
            command("evaluate", week[0] / "run", "--data", "absent", "--mlflow", scheme + address)
        assert "s3cret" not in str(error.value) + "".join(capfd.readouterr())

    with server:
        refuse("nonsense://")
        refuse("http://")
        server.shutdown()
    refuse("http://")
