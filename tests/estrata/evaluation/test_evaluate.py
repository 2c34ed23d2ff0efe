"""The library on plain Python functions, with no job."""

import json
import pickle
import re
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics as sk

from estrata.columns.kinds import Number
from estrata.errors import EstrataError
from estrata.evaluation import totals
from estrata.evaluation.classification import Binary, Classification
from estrata.evaluation.comparison import Change, verdict
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.evaluate import evaluate
from estrata.evaluation.regression import Regression
from estrata.evaluation.report import render_report
from estrata.sums import sum_by_key
from tests.support import ROOT, run

SIZES = ("S", "M", "L")
CONFIG = EvalConfig(
    [
        Regression("fare", "fare", baseline=(9.0,)),
        Binary("late", "p_late", threshold=0.4),
        Classification("size", "p_size", classes=SIZES),
    ],
    slices=["city"],
    weight="w",
)


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    km = random.gamma(2, 2, 1200)
    return pd.DataFrame(
        {
            "km": km,
            "noise": random.normal(size=1200),
            "city": random.choice(["Oslo", "<Rome>"], 1200),
            "w": random.uniform(0.5, 2, 1200),
            "fare": 2.5 + 1.6 * km + random.normal(size=1200),
            "late": (km + random.logistic(size=1200) > 4).astype(int),
            "size": np.take(SIZES, np.digitize(km + random.normal(size=1200), [2, 5])),
        }
    )


def model(rows):
    km = np.asarray(rows["km"])
    odds = np.exp(-np.abs(km[:, None] - [1, 3.5, 7]) / 3)
    return {
        "fare": 2.5 + 1.6 * km,
        "p_late": 1 / (1 + np.exp(4 - km)),
        "p_size": odds / odds.sum(1, keepdims=True),
    }


def scikit_learns(rows):
    outputs, weighted = model(rows), {"sample_weight": rows["w"]}
    sizes = rows["size"].map(SIZES.index)
    return {
        "fare/rmse": sk.root_mean_squared_error(rows["fare"], outputs["fare"], **weighted),
        "fare/r2": sk.r2_score(rows["fare"], outputs["fare"], **weighted),
        "late/auc": sk.roc_auc_score(rows["late"], outputs["p_late"], **weighted),
        "late/f1": sk.f1_score(rows["late"], outputs["p_late"] >= 0.4, **weighted),
        "late/log_loss": sk.log_loss(rows["late"], outputs["p_late"], **weighted),
        "size/accuracy": sk.accuracy_score(sizes, outputs["p_size"].argmax(1), **weighted),
        "size/log_loss": sk.log_loss(sizes, outputs["p_size"], **weighted),
    }


def test_three_labels_equal_scikit_learn_in_memory_and_from_merged_batches(frame):
    rows = pa.table(frame)
    batches = (totals.from_rows(CONFIG, batch, model(batch)) for batch in rows.to_batches(500))
    merged = totals.summarise(CONFIG, pickle.loads(pickle.dumps(sum_by_key(batches))))
    for result in evaluate(model, rows, CONFIG).result, merged:
        subsets = [(result["slices"]["city"][city], own) for city, own in frame.groupby("city")]
        for figures, own in [(result, frame), *subsets]:
            for name, value in scikit_learns(own).items():
                estimate = figures["metrics"][name]
                assert estimate["value"] == pytest.approx(value, abs=1e-4), name
                assert estimate["new_data_low"] < value < estimate["new_data_high"], name
        assert list(result["baseline"]["metrics"]) == [
            f"fare/{name}" for name in ("rmse", "mae", "r2", "calibration")
        ]
        assert result["classes"]["size/L"]["rows"] == (frame["size"] == "L").sum()


def test_the_report_shows_every_label_and_nothing_of_a_job(frame):
    features = [Number(name="noise"), Number(name="km")]
    evaluation = evaluate(model, pa.table(frame), CONFIG, features=features)
    rises = evaluation.result["importance"]["columns"]
    assert (rises["km"]["low"] > 3, rises["noise"]["value"]) == (True, 0)
    page = render_report(evaluation).decode()
    for shown in "fare/rmse by city", "late/ROC curve", "size/Confusion", "&lt;Rome&gt;", "0.4.":
        assert shown in page
    for absent in "<Rome>", "training rows", "Learning curves", "Drift":
        assert absent not in page


def test_a_slice_is_judged_for_the_labels_that_it_has_enough_rows_of(frame):
    rows = pa.table(frame.assign(city=np.where(frame["late"], "late", "on time")))
    late = evaluate(model, rows, CONFIG).result["slices"]["city"]["late"]
    assert not late["too_small"]
    assert {name.split("/")[0] for name in late["metrics"]} == {"fare", "size"}


def test_a_comparison_judges_each_label(frame):
    rows = pa.table(frame)
    worse = model(rows) | {"fare": model(rows)["fare"] + 1}
    changes = evaluate(lambda _: worse, rows, CONFIG, against=model).result["changes"]
    verdicts = [verdict(name, Change(**changes[name])) for name in ("fare/rmse", "late/auc")]
    assert verdicts == ["worse", "no clear difference"]


def test_copies_of_a_row_in_one_group_do_not_narrow_the_interval(frame):
    def width(rows, group):
        config = EvalConfig([Regression("fare", "fare")], group=group)
        mae = evaluate(model, pa.table(rows), config).result["metrics"]["mae"]
        return mae["new_data_high"] - mae["new_data_low"]

    copies = pd.concat([frame.assign(user=frame.index.astype(str))] * 4, ignore_index=True)
    assert width(copies, "user") == pytest.approx(width(frame, None))
    assert width(copies, None) == pytest.approx(width(frame, None) / 2, rel=0.05)


@pytest.mark.parametrize(
    "task, options, message",
    [
        (Regression("fares", "fare"), {}, "no column 'fares'. Did you mean 'fare'"),
        (Regression("fare", "price"), {}, "no output 'price'"),
        (Regression("fare"), {}, "Name the output"),
        (Regression("fare", "p_size"), {}, r"shape \(1200, 3\), but 'fare' needs \(1200, 1\)"),
        (Regression("size", "fare"), {}, "'size' holds text, not numbers"),
        (Binary("size", "p_late", classes=("S", "M")), {}, "'L' in a row, not one of the classes"),
        (Regression("fare", "fare"), {"weight": "noise"}, "The weight 'noise' is -"),
    ],
)
def test_a_config_that_does_not_fit_gets_a_clear_error(frame, task, options, message):
    with pytest.raises(EstrataError, match=message):
        evaluate(model, pa.table(frame), EvalConfig([task], **options))


@pytest.mark.parametrize(
    "options",
    [{"classes": (0, 1)}, {"positive": "yes"}, {"threshold": 2.0}, {"baseline": (0.3,)}],
)
def test_a_bad_task_is_refused_with_the_bad_value(options):
    (value,) = options.values()
    with pytest.raises(ValueError, match=re.escape(f"not {value!r}")):
        Binary("late", **options)


def test_predictions_that_are_not_finite_are_refused(frame):
    with pytest.raises(EstrataError, match="predicts nan for 'fare'"):
        evaluate(
            lambda rows: {"fare": np.full(len(rows), np.nan)},
            pa.table(frame),
            EvalConfig([Regression("fare")]),
        )


@pytest.mark.fresh_python
def test_the_documented_example_imports_no_tensorflow_and_no_job(frame, tmp_path):
    frame.to_csv(tmp_path / "trips.csv", index=False)
    section = (ROOT / "docs/evaluation.md").read_text().partition("## Any model, in Python")[2]
    example = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    ending = """
import importlib, json, pkgutil, sys
import estrata.evaluation
for module in pkgutil.iter_modules(estrata.evaluation.__path__):
    if module.name != "full":  # It imports Beam, which is slow.
        importlib.import_module(f"estrata.evaluation.{module.name}")
print(json.dumps([evaluation.result, sorted({name.split(".")[0] for name in sys.modules})]))
"""
    shown = run(sys.executable, "-c", example + ending, cwd=tmp_path).stdout
    result, packages = json.loads(shown.splitlines()[-1])
    assert not {"tensorflow", "trainer", "serving"} & set(packages)
    oslo = frame[frame["city"] == "Oslo"]
    expected = sk.root_mean_squared_error(oslo["fare"], model(oslo)["fare"])
    assert result["slices"]["city"]["Oslo"]["metrics"]["rmse"]["value"] == pytest.approx(expected)
    assert "rmse by city" in (tmp_path / "report.html").read_text()
