"""`estrata explain`, against Shapley's formula."""

import itertools
import json
import math
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from estrata.columns.kinds import KINDS
from estrata.data.table_schema import TableSchema
from estrata.errors import DataError, JobError
from estrata.evaluation.profile import EXPORTED
from estrata.prediction.outputs import OutputSpec
from estrata.prediction.saved_model import RECORD
from estrata.prediction.shapley import Explainer
from estrata.prediction.targets import Target, choose_job_target, choose_target
from tests.serving.test_any_model import (  # noqa: F401
    ROWS,
    by_tensorflow,
    canned,
    estrata,
    keras_model,
    parsing,
    record,
    saved,
    written,
)
from tests.support import FEATURES, export_of, trips
from trainer.data.exports import export_schema
from trainer.prediction import explain
from trainer.prediction.predict import predict
from trainer.prediction.typical_rows import typical_rows


def by_formula(mean_output, names):
    """`mean_output(taken)` is the mean over the reference, with the `taken` inputs from the row."""
    subsets = [s for size in range(len(names) + 1) for s in itertools.combinations(names, size)]
    worth = {frozenset(subset): mean_output(subset) for subset in subsets}
    return [worth[frozenset()]] + [
        sum(
            (worth[others | {name}] - worth[others]) / math.comb(len(names) - 1, len(others))
            for others in worth
            if name not in others
        )
        / len(names)
        for name in names
    ]


def of_records(function, rows, reference, names):
    def mean_output(row, taken):
        return np.mean(function([other | {n: row[n] for n in taken} for other in reference]))

    return [by_formula(lambda taken, row=row: mean_output(row, taken), names) for row in rows]


def explained(model, rows, *options, name="why.parquet"):
    estrata("explain", model, rows, "-o", rows.parent / name, *options)
    return (pd.read_csv if name.endswith("csv") else pd.read_parquet)(rows.parent / name)


def table(matrix):
    return pa.table({f"x{index}": column for index, column in enumerate(matrix.T)})


def as_predictor(function):
    return lambda rows: {"y": function(np.stack([c.to_numpy() for c in rows.columns], 1))}


@pytest.mark.parametrize(
    ("inputs", "references", "error"),
    [(1, 5, 1e-9), (4, 900, 1e-9), (8, 100, 1e-9), (8, 700, 0.02), (8, 4000, 0.02)],
)
def test_values_are_near_the_formulas_over_the_whole_reference(inputs, references, error):
    random = np.random.default_rng(inputs)
    first, second = random.normal(size=(inputs, 16)) / inputs**0.5, random.normal(size=16) / 2

    def network(x):
        return 1 / (1 + np.exp(-np.maximum(x @ first, 0) @ second))

    rows, reference = random.normal(size=(5, inputs)), random.normal(size=(references, inputs))
    found = Explainer(as_predictor(network), table(reference), Target("y"))(table(rows))
    found = found.to_pandas().to_numpy()

    def mean_output(row, taken):
        return network(np.where(np.isin(range(inputs), taken), row, reference)).mean()

    exact = np.array(
        [by_formula(lambda s, r=row: mean_output(r, s), range(inputs)) for row in rows]
    )
    np.testing.assert_allclose(found.sum(1), network(rows), atol=1e-12)
    assert np.abs(found - exact).max() <= error * exact[:, 1:].std()


def test_many_inputs_add_up_repeat_and_leave_an_unused_one_out():
    random = np.random.default_rng(0)
    rows, reference = random.normal(size=(4, 30)), random.normal(size=(512, 30))
    slopes = np.append(0, random.normal(size=29))
    predictor = as_predictor(lambda x: (x * slopes).sum(1))
    found = Explainer(predictor, table(reference), Target("y"))(table(rows)).to_pandas()
    alone = Explainer(predictor, table(reference), Target("y"))(table(rows[2:3])).to_pandas()
    assert list(alone.iloc[0]) == list(found.iloc[2])
    assert not found["x0"].any()
    np.testing.assert_allclose(found.sum(axis=1), rows @ slopes)
    exact = (rows - reference.mean(0)) * slopes
    # As many reference rows drawn at random would be 12% off.
    assert (found.to_numpy()[:, 1:] - exact).std() < 0.08 * exact.std()


def test_reference_rows_with_no_output_are_left_out():
    predictor, reference = as_predictor(lambda x: x.sum(1)), np.array([[1, 2], [np.nan, 0]])
    with pytest.warns(UserWarning, match="50.0% of the reference rows"):
        explainer = Explainer(predictor, table(reference), Target("y"))
    assert explainer(table(np.array([[4.0, 4]]))).to_pylist() == [{"base": 3, "x0": 3, "x1": 2}]


THREE = np.array([[0.2, 0.3, 0.5]])


@pytest.mark.parametrize(
    ("outputs", "wanted", "expected"),
    [
        ({"y": THREE[:, :1], "id": np.array([3])}, None, "y"),
        (
            {"logits": THREE[:, :1], "probabilities": np.array([[0.4, 0.6]])},
            None,
            "probabilities:1",
        ),
        ({"dense": THREE}, None, "dense of each row's likeliest class"),
        ({"scores": THREE, "classes": np.array([[b"a", b"b", b"c"]], object)}, "b", "scores:b"),
        ({"logits": THREE * 2, "scores": THREE}, "logits:2", "logits:2"),
        ({"logits": THREE * 2}, None, "Which output. Choose with --output: logits:0, logits:1"),
        ({"probabilities": THREE, "price": THREE[:, 0]}, None, "--output: price, probabilities,"),
        ({"y": THREE[:, 0]}, "out.csv", "goes after -o"),
    ],
)
def test_the_output_is_chosen_or_listed(outputs, wanted, expected):
    if "-o" in expected:
        with pytest.raises(JobError, match=expected):
            choose_target(outputs, wanted)
    else:
        assert str(choose_target(outputs, wanted)) == expected


def test_a_jobs_output_is_its_positive_class_or_a_column_of_predict():
    binary, several = OutputSpec(("y",), ("a", "b")), OutputSpec(("u", "v"), quantiles=(0.9,))
    assert choose_job_target(binary, "a", None).index == 0
    assert choose_job_target(binary, "a", "probability_b").index == 1
    assert str(choose_job_target(several, None, "v")) == "prediction:v"
    assert str(choose_job_target(several, None, "quantile_0.9_u")) == "quantile_0.9:u"
    with pytest.raises(JobError, match="prediction:u, prediction:v"):
        choose_job_target(several, None, None)


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    def score(features):
        tags = tf.cast(tf.RaggedTensor.from_sparse(features["tags"]).row_lengths(), tf.float32)
        counts = tf.cast(tf.reduce_sum(features["counts"], 1) + features["id"] % 2, tf.float32)
        zips = tf.cast(tf.strings.length(features["zip"]), tf.float32)
        return {"y": features["price"] * tags * zips + features["point"][:, 1] * counts}

    return parsing(tmp_path_factory.mktemp("scorer"), answer=score)


@pytest.mark.parametrize("kinds", [("csv", "tfrecord"), ("tfrecord", "parquet"), ("jsonl", "csv")])
def test_each_parsed_feature_is_an_input_in_any_format(tmp_path, scorer, kinds):
    signature = tf.saved_model.load(str(scorer)).signatures["serving_default"]

    def function(rows):
        return signature(examples=tf.constant(list(map(record, rows))))["y"].numpy()

    rows, reference = written(tmp_path, ROWS[:2], kinds[0]), written(tmp_path, ROWS, kinds[1])
    found = explained(scorer, rows, "--reference", reference)
    assert list(found) == ["base", *sorted(ROWS[0])]
    np.testing.assert_allclose(
        found, of_records(function, ROWS[:2], ROWS, list(found)[1:]), 0, 1e-5
    )


def test_a_canned_classifier_explains_its_positive_class(tmp_path, canned, capsys):  # noqa: F811
    (export,) = canned.glob("export/final/*")
    rows = written(tmp_path, ROWS, "tfrecord")
    scores = np.array(by_tensorflow(export, inputs=list(map(record, ROWS)))["scores"])
    for options, index in ([], 1), (["--output=0"], 0), (["--signature=predict"], 1):
        found = explained(canned, rows, "--reference", rows, *options, name="why.csv")
        np.testing.assert_allclose(found.sum(axis=1), scores[:, index], atol=1e-6)
    assert "adds up to scores:1" in capsys.readouterr().out


def test_a_keras_models_inputs(tmp_path, keras_model):  # noqa: F811
    signature = tf.saved_model.load(str(keras_model)).signatures["serving_default"]

    def function(rows):
        points = tf.constant(np.float32([row["point"] for row in rows]))
        return signature(zip=tf.constant([[row["zip"]] for row in rows]), point=points)["scores"][
            :, 2
        ]

    rows = written(tmp_path, ROWS, "csv")
    found = explained(keras_model, rows, "--reference", rows, "--output", "scores:2")
    np.testing.assert_allclose(found, of_records(function, ROWS, ROWS, ["point", "zip"]), 0, 1e-5)


def test_images_of_any_size_an_input_called_base_and_the_guards(tmp_path, monkeypatch):
    def total(base, image):
        return {"y": base + tf.reduce_sum(image[:, 0], 1)}

    shapes = {"base": ([None], tf.float32), "image": ([None, None, None], tf.float32)}
    model = saved(tmp_path / "model", total, **shapes)
    cells = [{"base": 1, "image": [[1, 2], [3, 4]]}, {"base": 5, "image": [[1, 2, 4]]}]
    rows = written(tmp_path, cells, "parquet")
    found = explained(model, rows, "--reference", rows)
    assert found.to_dict("list") == {"base": [8, 8], "base_input": [-2, 2], "image": [-2, 2]}
    (tmp_path / "mine.csv").write_text("base,image\n1,2\n")
    for name, message in ("mine.csv", "left alone"), (rows.name, "would overwrite the data"):
        with pytest.raises(JobError, match=message):
            explained(model, rows, "--reference", rows, name=name)
    with pytest.raises(JobError, match="Name some with --reference"):
        explained(model, rows)
    with pytest.raises(DataError, match=r"rows\.csv, line 3: column 'base' holds 'x'"):
        bad = written(tmp_path, [cells[0], cells[1] | {"base": "x"}], "csv")
        explained(model, rows, "--reference", bad)
    monkeypatch.setattr(explain.shapley, "_MAX_REFERENCE_ROWS", 1)
    assert explained(model, rows, "--reference", rows)["base"][0] in (4, 12)
    monkeypatch.setattr(explain, "MAX_ROWS", 1)
    with pytest.raises(DataError, match="up to 1 rows"):
        explained(model, rows, "--reference", rows)


@pytest.mark.parametrize("name", ["regression", "classes"])
def test_a_jobs_export_needs_no_reference(finished, tmp_path, name):
    job, rows = finished(name), tmp_path / "rows.csv"
    trips(6, seed=4).to_csv(rows, index=False)
    predict(str(job / "run"), [str(rows)], str(tmp_path / "out.parquet"), {})
    predicted, found = pd.read_parquet(tmp_path / "out.parquet"), explained(job / "run", rows)
    assert list(found.pop("id")) == list(predicted.pop("id"))
    if name == "classes":
        assert list(found.pop("class")) == list(predicted.pop("prediction"))
    assert list(found) == ["base", *FEATURES]
    np.testing.assert_allclose(found.sum(axis=1), predicted.max(axis=1), atol=1e-5)
    # The export has no typical values of the time that the rows were split by.
    trips(1000).assign(start=None).to_csv(reference := tmp_path / "reference.csv", index=False)
    real = explained(job / "run", rows, "--reference", reference)[FEATURES].to_numpy()
    assert (found[FEATURES].to_numpy() - real).std() < 0.15 * real.std()


def test_an_export_with_no_profile_is_compared_with_missing_values(finished, tmp_path, capsys):
    export = shutil.copytree(export_of(finished("regression") / "run"), tmp_path / "export")
    (export / EXPORTED).unlink()
    trips(2).assign(start=None).to_csv(tmp_path / "rows.csv", index=False)
    found = explained(export, tmp_path / "rows.csv")
    assert "compared with a missing value" in capsys.readouterr().err
    assert found["start"].abs().max() < 1e-5 < found["distance (km)"].abs().min()
    assert typical_rows(str(export), export_schema(str(export)))[1] == FEATURES


def test_typical_rows_keep_ties_and_ignore_an_outlier(tmp_path):
    kinds = {
        "flag": "number",
        "amount": "number",
        "day": "timestamp",
        "note": "text",
        "steps": "array",
    }
    features = [KINDS[k](name=n, shape=(2,) if k == "array" else ()) for n, k in kinds.items()]
    profile = {
        "day": {"cuts": [], "counts": [0, 100], "known": [0, None]},
        "flag": {"cuts": [0.0, 1.0], "counts": [0, 75, 25, 0], "known": [0, 1]},
        "amount": {
            "cuts": list(np.arange(9) + 1.5),
            "counts": [100] + [10] * 10,
            "known": [0, 1e9],
        },
    }
    (tmp_path / EXPORTED).parent.mkdir()
    (tmp_path / EXPORTED).write_text(json.dumps(profile))
    (tmp_path / RECORD).write_text(json.dumps({"split": {"time": "day", "cut": 86400 * 10}}))
    rows, undescribed = typical_rows(str(tmp_path), TableSchema(features=features, labels=()))
    frame = rows.to_pandas()
    assert frame["flag"].value_counts(normalize=True).to_dict() == {0: 0.75, 1: 0.25}
    assert frame["amount"].isna().mean() == 0.5
    assert frame["amount"].mean() == pytest.approx(5.5, abs=0.2)
    assert set(frame["day"].dt.day) == set(range(1, 11))
    assert undescribed == ["note", "steps"]
