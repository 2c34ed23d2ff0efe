"""A sample's metrics are the whole set's, through whatever reader, or else an error."""

import json

import numpy as np
import pytest
import tensorflow as tf

import estrata
from tests.estrata.lifecycle.evaluator import models
from tests.estrata.lifecycle.evaluator.models import ROWS, X, Y, batches, whole

EvalSpec = tf.estimator.EvalSpec
POSITIVE, NEGATIVE = np.flatnonzero(Y), np.flatnonzero(Y == 0)
DRAWN = NEGATIVE[::4]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """All of one class and a quarter of the other, as files of row numbers."""
    folder = tmp_path_factory.mktemp("sample")
    (folder / "probe").mkdir()

    def written(name, ids):
        (folder / name).write_text("".join(f"{row}\n" for row in ids))
        return {"name": name, "rows": len(ids)}

    groups = [written(f"{n}.txt", ids) for n, ids in enumerate(np.array_split(DRAWN, 6))]
    strata = [
        {"rows": len(POSITIVE), "files": [written("all.txt", POSITIVE)]},
        {"rows": len(NEGATIVE), "files": groups},
    ]
    ids = [*POSITIVE[:3], *DRAWN[:4]]
    probe = [
        written(f"probe/{n}", part) for n, part in enumerate([ids, ids[:1], ids[1:2], ids[2:]])
    ]
    (folder / "sample.json").write_text(json.dumps({"format": 1, "strata": strata, "probe": probe}))
    return estrata.Sample(folder)


def numbers(filenames):
    return tf.data.TextLineDataset(filenames).map(lambda x: tf.strings.to_number(x, tf.int64))


def read(filenames):
    return batches(numbers(filenames))


def read_in_python(filenames):
    ids = np.concatenate([np.loadtxt(name, np.int64, ndmin=1) for name in filenames])
    return batches(tf.data.Dataset.from_tensor_slices(ids))


def evaluate(folder, eval_spec, **params):
    estimator = models.estimator(folder, **params)
    return estrata.train_and_evaluate(estimator, tf.estimator.TrainSpec(whole, 1), eval_spec)[0]


def weighted_loss(folder, counted=True):
    logits = X * tf.train.load_variable(str(folder), "weight") - 1
    weights = np.zeros(ROWS)
    weights[POSITIVE], weights[DRAWN] = 1, len(NEGATIVE) / len(DRAWN)
    return np.average(np.logaddexp(0, logits) - Y * logits, weights=weights * counted)


@pytest.mark.parametrize(
    "input_fn",
    [
        lambda sample: sample.input_fn(read),
        lambda sample: sample.input_fn(read_in_python),
        lambda sample: lambda: read(sorted(sample.filenames)),
        lambda sample: lambda: read(tf.data.Dataset.list_files(f"{sample.folder}/*.txt")),
    ],
    ids=["reader", "reader_in_python", "its_files", "its_pattern"],
)
def test_metrics_are_weighted_to_the_whole_set(tmp_path, sample, input_fn):
    metrics = evaluate(tmp_path, EvalSpec(input_fn(sample)))
    assert metrics["loss"] == pytest.approx(weighted_loss(tmp_path), rel=1e-6)
    assert metrics["label"] == pytest.approx(Y.mean(), rel=1e-6)
    full = models.estimator(tmp_path).evaluate(whole, name="full")
    assert metrics["auc/low"] < full["auc"] < metrics["auc/high"] < metrics["auc/low"] + 0.15
    assert metrics["recall"] == pytest.approx(full["recall"])
    (events,) = (tmp_path / "eval").iterdir()
    logged = {}
    for event in tf.compat.v1.train.summary_iterator(str(events)):
        logged |= {value.tag: value.simple_value for value in event.summary.value}
    assert (logged["loss"], logged["auc/low"]) == (metrics["loss"], metrics["auc/low"])


def test_a_loss_summed_over_each_batch_is_that_of_the_whole_sets_batches(tmp_path, sample):
    loss = evaluate(tmp_path, EvalSpec(sample.input_fn(read)), sum=True)["loss"]
    penalty = 3 * tf.train.load_variable(str(tmp_path), "weight") ** 2
    expected = weighted_loss(tmp_path) * ROWS / np.ceil(ROWS / 64) + penalty
    assert loss == pytest.approx(expected, rel=1e-4)


def test_a_masked_mean_is_over_the_whole_sets_unmasked_rows(tmp_path, sample):
    loss = evaluate(tmp_path, EvalSpec(sample.input_fn(read)), masked=True)["loss"]
    penalty = tf.train.load_variable(str(tmp_path), "weight") ** 2
    assert loss == pytest.approx(weighted_loss(tmp_path, X > 0) + penalty, rel=1e-6)


def test_a_metric_that_cannot_be_weighted_is_named_and_left_out(tmp_path, sample, caplog):
    metrics = evaluate(tmp_path, EvalSpec(sample.input_fn(read)), largest=True, by_batch=True)
    assert {name.partition("/")[0] for name in metrics} == {
        *("auc", "label", "recall", "by_class", "loss", "global_step")
    }
    assert "left out: largest, spread" in caplog.text


@pytest.mark.parametrize(
    ("input_fn", "message"),
    [
        (lambda s: s.input_fn(lambda files: read(files).repeat()), "leave out repeat"),
        (lambda s: s.input_fn(lambda files: read(files).repeat(2)), "leave out repeat"),
        (
            lambda s: s.input_fn(lambda files: batches(numbers(files), drop_remainder=True)),
            "drop_remainder",
        ),
        (lambda s: lambda: read(s.filenames[:2]), "would be biased"),
        (
            lambda s: (
                lambda: tf.compat.v1.data.make_one_shot_iterator(read(s.filenames)).get_next()
            ),
            "must return a tf.data.Dataset",
        ),
    ],
)
def test_a_reader_that_would_bias_the_metrics_is_refused(tmp_path, sample, input_fn, message):
    with pytest.raises(estrata.EstrataError, match=message):
        evaluate(tmp_path, EvalSpec(input_fn(sample)))


def test_a_sample_is_refused_where_nothing_would_weight_it(tmp_path, sample):
    with pytest.raises(estrata.EstrataError, match="need their weights"):
        models.estimator(tmp_path).evaluate(sample.input_fn(read))
    with pytest.raises(estrata.EstrataError, match="holds no sample"):
        estrata.Sample(tmp_path)


def test_several_specs_each_have_their_own_metrics(tmp_path, sample):
    specs = [EvalSpec(sample.input_fn(read), name="sample"), EvalSpec(whole, name="full")]
    metrics = evaluate(tmp_path, specs)
    assert metrics["loss"] == metrics["sample/loss"] == pytest.approx(weighted_loss(tmp_path))
    assert metrics["full/auc"] == models.estimator(tmp_path).evaluate(whole)["auc"]
    assert evaluate(tmp_path, specs) == metrics
    with pytest.raises(ValueError, match="name of its own"):
        evaluate(tmp_path, [EvalSpec(whole), EvalSpec(whole)])


def test_a_recorded_evaluation_is_not_given_for_another_input(tmp_path):
    assert evaluate(tmp_path, EvalSpec(whole))["label"] == pytest.approx(Y.mean())
    first_rows = EvalSpec(lambda: batches(tf.data.Dataset.range(100)))
    assert evaluate(tmp_path, first_rows)["label"] == pytest.approx(Y[:100].mean())
    assert evaluate(tmp_path, EvalSpec(whole, 1))["label"] == pytest.approx(Y[:64].mean())
