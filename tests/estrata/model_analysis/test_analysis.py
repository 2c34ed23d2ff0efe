"""`estrata evaluate SAVED_MODEL` and `estrata.evaluate`, against scikit-learn."""

import json

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy.special import expit, softmax
from sklearn import metrics

import estrata
from estrata.errors import DataError, JobError, ModelError
from estrata.evaluation import full
from tests.estrata.model_analysis import shops
from tests.support import export_of, trips
from trainer.commands.__main__ import app

ROWS = shops.visits(2400)


def command(*arguments):
    app(list(map(str, arguments)), standalone_mode=False)


def values(figures, prefix=""):
    found = figures["metrics"].items()
    return {n.removeprefix(prefix): each["value"] for n, each in found if n.startswith(prefix)}


def binary_metrics(truth, scores, weights=None):
    truth, scores = np.asarray(truth), np.asarray(scores, float)
    by = {"sample_weight": weights}
    return {
        "auc": metrics.roc_auc_score(truth, scores, **by),
        "pr_auc": metrics.average_precision_score(truth, scores, **by),
        "log_loss": metrics.log_loss(truth, scores, **by),
        "f1": metrics.f1_score(truth, scores > 0.5, **by),
        "precision": metrics.precision_score(truth, scores > 0.5, **by),
        "recall": metrics.recall_score(truth, scores > 0.5, **by),
        "accuracy": metrics.accuracy_score(truth, scores > 0.5, **by),
    }


def regression_metrics(truth, predicted):
    return {
        "rmse": metrics.root_mean_squared_error(truth, predicted),
        "mae": metrics.mean_absolute_error(truth, predicted),
        "r2": metrics.r2_score(truth, predicted),
    }


def assert_equal(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=2e-5)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return shops.classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def sigmoid(tmp_path_factory):
    return shops.function(tmp_path_factory.mktemp("m"), lambda x, z: {"p": tf.sigmoid(2 * x)})


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    def outputs(x, z):
        sizes = tf.stack([-2 * z, tf.ones_like(z) / 2, 2 * z], 1)
        pair = tf.sigmoid(tf.stack([2 * x, z], 1))
        return {"a": tf.sigmoid(2 * x), "b": tf.sigmoid(z), "c": 2 * x, "d": sizes, "pair": pair}

    return shops.function(tmp_path_factory.mktemp("several"), outputs)


@pytest.mark.parametrize("suffix", ["tfrecord", "csv", "parquet"])
def test_a_canned_classifier_with_weights_and_crossed_slices(classifier, tmp_path, suffix, capsys):
    model_dir, predict = classifier
    for number, part in enumerate([ROWS[:700], ROWS[700:]]):
        shops.write(tmp_path / f"{number}.{suffix}", part)
    first, second = sorted(tmp_path.iterdir())
    options = ["--label", "bought", "--slice", "city", "--slice", "city,app", "--weight", "weight"]
    command("evaluate", model_dir, "--data", first, second, *options, "-o", tmp_path / "r.json")
    result = json.loads((tmp_path / "r.json").read_text())
    rows = ROWS.assign(p=predict(ROWS)["logistic"][:, 0])
    for figures, part in [
        (result, rows),
        (result["slices"]["city"]["Lima"], rows.query("city == 'Lima'")),
        (result["slices"]["city × app"]["Oslo × 1"], rows.query("city == 'Oslo' and app == 1")),  # noqa: RUF001
    ]:
        assert_equal(values(figures), binary_metrics(part.click, part.p, part.weight))
        auc = figures["metrics"]["auc"]
        assert auc["new_data_low"] < auc["value"] < auc["new_data_high"]
    assert (result["task"], result["positive"]) == ("classification", "bought")
    assert result["rows"]["eval"] == len(ROWS) and result["findings"] == []
    assert "Classification of 'bought', by the output 'scores'" in capsys.readouterr().out


def test_a_canned_regressor_on_a_frame_with_a_slice_of_numbers(tmp_path):
    model_dir, predict = shops.regressor(tmp_path)
    result = estrata.evaluate(model_dir, ROWS, label="spend", slices="x")
    predicted = predict(ROWS)["predictions"][:, 0]
    assert_equal(values(result), regression_metrics(ROWS.spend, predicted))
    assert values(result["baseline"])["rmse"] == pytest.approx(ROWS.spend.std(ddof=0), rel=1e-5)
    (lowest, figures), *others = result["slices"]["x"].items()
    inside = ROWS.x.astype(float) <= float(lowest.removeprefix("up to "))
    assert len(others) == 4
    assert_equal(values(figures), regression_metrics(ROWS.spend[inside], predicted[inside]))
    # Its labels look like classes, but the signature says that it regresses.
    assert estrata.evaluate(model_dir, ROWS, label="click")["task"] == "regression"


def test_a_model_fn_with_two_tasks_needs_no_output_named(tmp_path):
    model_dir, predict = shops.two_tasks(tmp_path / "model")
    path = shops.write(tmp_path / "rows.tfrecord", ROWS)
    result, outputs = estrata.evaluate(model_dir, path, ["click", "spend"]), predict(ROWS)
    assert result["predicted_by"] == {"click": "click_prob", "spend": "amount"}
    assert_equal(values(result, "click/"), binary_metrics(ROWS.click, outputs["click_prob"]))
    assert_equal(values(result, "spend/"), regression_metrics(ROWS.spend, outputs["amount"]))


def test_each_head_of_a_multi_head_is_found_by_its_name(tmp_path):
    heads = [tf.estimator.BinaryClassHead(name=name) for name in ("app", "click")]
    estimator = tf.estimator.LinearEstimator(
        tf.estimator.MultiHead(heads), shops.COLUMNS, str(tmp_path)
    )
    model_dir, predict = shops.trained(
        estimator, lambda frame: {name: frame[[name]].to_numpy() for name in ("app", "click")}
    )
    result = estrata.evaluate(model_dir, ROWS, "click")
    assert_equal(values(result), binary_metrics(ROWS.click, predict(ROWS)["click", "logistic"]))


def test_a_keras_model_of_three_classes_with_numbered_named_or_one_hot_labels(tmp_path):
    z = tf.keras.Input([1], name="z")
    model = tf.keras.Model(z, tf.keras.layers.Dense(3, "softmax")(z))
    model.set_weights([np.array([[-2.0, 0, 2]]), np.array([0, 0.5, 0])])
    model.save(tmp_path)
    truth, scores = ROWS["size"], model(ROWS[["z"]].to_numpy()).numpy()
    expected = {
        "log_loss": metrics.log_loss(truth, scores),
        "macro_f1": metrics.f1_score(truth, scores.argmax(1), average="macro"),
        "accuracy": metrics.accuracy_score(truth, scores.argmax(1)),
    }
    rows = ROWS.assign(hot=list(np.eye(3)[truth]), named=np.array(["S", "M", "L"])[truth])
    assert_equal(values(estrata.evaluate(tmp_path, rows, "size")), expected)
    assert_equal(values(estrata.evaluate(tmp_path, rows, "hot")), expected)
    numbers = {"S": "0", "M": "1", "L": "2"}
    assert_equal(values(estrata.evaluate(tmp_path, rows, "named", label_map=numbers)), expected)
    with pytest.raises(DataError, match=r"classes are '0', '1', '2'. Map it .* --label-map"):
        estrata.evaluate(tmp_path, rows, "named")


@pytest.mark.parametrize("name", ["regression", "outputs", "binary", "classes"])
def test_a_jobs_export_needs_no_label_and_gives_the_jobs_own_figures(finished, tmp_path, name):
    from trainer.runs.finished import FinishedRun

    job_dir, path = finished(name) / "run", shops.write(tmp_path / "new.csv", trips(800, seed=5))
    result = estrata.evaluate(export_of(job_dir), path, slices="zone/área")
    expected = FinishedRun(str(job_dir)).evaluate_files([path])
    if name == "outputs":
        for label, figures in expected["outputs"].items():
            assert_equal(values(result, f"{label}/"), values({"metrics": figures}))
        return
    assert_equal(values(result), values(expected))
    for value, figures in expected["slices"]["zone/área"].items():
        assert_equal(values(result["slices"]["zone/área"][value]), values(figures))


@pytest.mark.parametrize(
    "spelling",
    [[0.0, 1.0], [False, True], ["no", "yes"], [-1, 1], ["0.0", " 1.0"], [b"0", b"1"], [[0], [1]]],
)
def test_two_classes_may_be_spelt_in_any_usual_way_and_rows_may_lack_them(sigmoid, spelling):
    labels = [None if row % 10 == 0 else spelling[click] for row, click in enumerate(ROWS.click)]
    result, kept = estrata.evaluate(sigmoid, ROWS.assign(y=labels), "y"), ROWS[ROWS.index % 10 > 0]
    assert_equal(values(result), binary_metrics(kept.click, expit(2 * kept.x)))
    assert (result["rows"]["eval"], result["rows"]["unlabelled"]) == (2160, 240)


def test_outputs_are_named_by_index_and_logits_by_their_link(several):
    rows = ROWS.assign(both=list(ROWS[["click", "app"]].to_numpy()))
    labels = {"click": "sigmoid(c)", "app": "pair[1]", "size": "softmax(d)", "both": "pair"}
    result = estrata.evaluate(several, rows, labels)
    for name in ("click/", "both[0]/"):
        assert_equal(values(result, name), binary_metrics(ROWS.click, expit(2 * ROWS.x)))
    for name in ("app/", "both[1]/"):
        assert_equal(values(result, name), binary_metrics(ROWS.app, expit(ROWS.z)))
    scores = softmax(np.stack([-2 * ROWS.z, ROWS.z * 0 + 0.5, 2 * ROWS.z], 1), 1)
    assert_equal(values(result, "size/"), {"log_loss": metrics.log_loss(ROWS["size"], scores)})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"label": "click"}, ModelError, r"Several outputs could .* 'a' \[\], .* 'd' \[3\]"),
        ({"label": "click=c"}, ModelError, r"like logits.* --label 'click=sigmoid\(c\)'"),
        ({"label": "size=d"}, ModelError, r"like logits.* --label 'size=softmax\(d\)'"),
        ({"label": "click=pare"}, ModelError, "no output 'pare'. Did you mean 'pair'"),
        ({"label": "spend=d", "task": "regression"}, ModelError, r"'spend=d\[0\]'"),
        ({"label": "city=a"}, DataError, "the label 'city' is 'Pune|Oslo|Lima'"),
        ({"label": "clik=a"}, DataError, "no column 'clik'. Did you mean 'click'"),
        ({"label": "click=a", "weight": "x"}, DataError, r"row \d+: the weight 'x' is -"),
        ({"label": "click=a", "weight": "city"}, DataError, "'city' holds '.*', not a number"),
        ({"label": "none=a"}, DataError, "none of the first 2,400 rows has a value for .none"),
        ({}, JobError, "Name the label"),
    ],
)
def test_what_cannot_be_evaluated_is_explained(several, options, error, message):
    with pytest.raises(error, match=message):
        estrata.evaluate(several, ROWS.assign(none=np.nan), **options)


def test_a_bad_label_or_prediction_in_a_later_file_is_located(tmp_path, sigmoid):
    first = shops.write(tmp_path / "a.csv", ROWS)
    for change, message in [({"click": 7}, "the label 'click' is '7'"), ({"x": np.nan}, "is nan")]:
        second = shops.write(tmp_path / "b.csv", pd.concat([ROWS[:3], ROWS[:1].assign(**change)]))
        with pytest.raises(DataError, match=f"b.csv, line 5: .*{message}"):
            estrata.evaluate(sigmoid, [first, second], "click")


def test_groups_that_are_spread_over_files_and_pieces_are_ranked_whole(
    sigmoid, tmp_path, monkeypatch
):
    monkeypatch.setattr(full, "_PIECE_ROWS", 300)
    paths = [
        shops.write(tmp_path / f"{number}.{suffix}", ROWS[number::3])
        for number, suffix in enumerate(["tfrecord", "csv", "parquet"])
    ]
    found = values(estrata.evaluate(sigmoid, paths, "click", group="user"))
    users = [rows for _, rows in ROWS.groupby("user") if rows.click.nunique() == 2]
    aucs = [metrics.roc_auc_score(rows.click, rows.x) for rows in users]
    assert_equal(found, {"group_auc": np.average(aucs, weights=list(map(len, users)))})
    assert_equal(found, binary_metrics(ROWS.click, expit(2 * ROWS.x)))


def test_models_with_other_inputs_outputs_and_class_orders_are_compared(classifier, tmp_path):
    def outputs(x, z):
        classes = tf.tile([["bought", "left"]], [tf.size(x), 1])
        return {"classes": classes, "chances": tf.sigmoid(tf.stack([x + z, -x - z], 1))}

    (model_dir, predict), old = classifier, shops.function(tmp_path / "old", outputs)
    rows = ROWS.assign(bought=ROWS.bought.mask(ROWS.index % 7 == 0))
    path = shops.write(tmp_path / "rows.csv", rows)
    result = estrata.evaluate(model_dir, path, "bought=logistic", "city", against=old)
    rows = rows.assign(new=predict(ROWS)["logistic"][:, 0], old=expit(ROWS.x + ROWS.z)).dropna()
    for figures, part in [
        (result, rows),
        (result["slices"]["city"]["Oslo"], rows[rows.city == "Oslo"]),
    ]:
        before, after = (binary_metrics(part.click, part[name]) for name in ("old", "new"))
        changes = values({"metrics": figures["changes"]})
        assert_equal(changes, {name: after[name] - before[name] for name in after})
    flips = ((rows.new > 0.5) != (rows.old > 0.5)).mean()
    assert result["flips"]["bought"]["value"] == pytest.approx(flips)


def test_a_sample_is_weighted_to_the_whole_set(classifier, tmp_path):
    (model_dir, predict), rows = classifier, shops.visits(12_000, seed=3)
    path = shops.write(tmp_path / "rows.tfrecord", rows)
    command("sample", path, "-o", tmp_path / "sample", "--size", 1000, "--label", "click")
    result = estrata.evaluate(model_dir, tmp_path / "sample", "bought")
    assert (result["rows"]["eval"], result["rows"]["final"]) == (12_000, 1000)
    for name, value in binary_metrics(rows.click, predict(rows)["logistic"]).items():
        estimate = result["metrics"][name]
        assert estimate["low"] <= value <= estimate["high"] < estimate["low"] + 0.08
    pattern = f"{tmp_path}/sample/*.tfrecord"
    assert estrata.evaluate(model_dir, pattern, "bought")["metrics"] == result["metrics"]
    with pytest.raises(JobError, match="Draw it with --group user"):
        estrata.evaluate(model_dir, pattern, "bought", group="user")


def test_labels_weights_and_slices_are_read_with_the_files_decimal_mark(tmp_path):
    model = shops.function(tmp_path / "model", lambda x, z: {"spend": 10 + 3 * z})
    rows = ROWS.assign(weight=ROWS.weight / 4, price=ROWS.spend)
    rows.to_csv(tmp_path / "commas.csv", sep=";", decimal=",", index=False)
    plain, commas = (
        estrata.evaluate(model, path, "spend", "price", weight="weight")
        for path in (shops.write(tmp_path / "plain.csv", rows), tmp_path / "commas.csv")
    )
    assert (commas["metrics"], commas["slices"]) == (plain["metrics"], plain["slices"])
    assert len(plain["slices"]["price"]) == 5


def test_records_may_lack_a_label_or_slice_for_whole_files(tmp_path):
    def outputs(x, z):
        return {"click": tf.sigmoid(2 * x), "spend": 10 + 3 * z}

    model = shops.function(tmp_path / "model", outputs)
    parts = [ROWS[:50].drop(columns=["spend", "city"]), ROWS[50:2000], ROWS[2000:][["x", "z"]]]
    paths = [shops.write(tmp_path / f"{n}.tfrecord", part) for n, part in enumerate(parts)]
    result, spent = estrata.evaluate(model, paths, ["click", "spend"], "city"), parts[1]
    assert_equal(
        values(result, "click/"), binary_metrics(ROWS.click[:2000], expit(2 * ROWS.x[:2000]))
    )
    assert_equal(values(result, "spend/"), regression_metrics(spent.spend, 10 + 3 * spent.z))
    assert (result["rows"]["unlabelled"], result["slices"]["city"]["(missing)"]["rows"]) == (
        400,
        50,
    )
    with pytest.raises(DataError, match=r"no feature 'clik'. Its first records have \['app', "):
        estrata.evaluate(model, paths, "clik")


def test_rows_with_no_label_are_not_scored_and_a_report_is_written(sigmoid, tmp_path):
    header, *lines = ROWS.to_csv(index=False).splitlines()
    (tmp_path / "rows.csv").write_text("\n".join([header, "," * header.count(","), *lines]))
    report = tmp_path / "report.html"
    result = estrata.evaluate(sigmoid, tmp_path / "rows.csv", "click", "city", report=report)
    assert_equal(values(result), binary_metrics(ROWS.click, expit(2 * ROWS.x)))
    assert list(result["slices"]["city"]) == ["Lima", "Oslo", "Pune"]
    assert "Pune" in report.read_text()
