"""A figure that could not be trusted is withheld, or stops the run."""

import pytest
import tensorflow as tf

from tests.support import prepare, trips, write_job
from tests.trainer.model.test_losses import finished
from trainer.commands import terminal
from trainer.model.inputs import sample_input_fn


def test_too_few_evaluation_rows_get_no_interval(tmp_path, capsys):
    job = write_job(tmp_path, trips(100), evaluation=trips(29, 1), train={"max_steps": 2})
    run, _ = finished(job, tmp_path / "run")
    terminal.show_metrics(run.result)
    assert run.result["too_small"] and capsys.readouterr().out.count("too few rows to judge") == 4
    assert "new data: too few rows to judge" in (tmp_path / "run/report.html").read_text()
    assert not run.evaluate_files([str(tmp_path / "train.csv")])["too_small"]


def test_a_model_fn_that_ignores_the_samples_weights_is_refused(tmp_path):
    rows = trips(400, 1)
    prepare(write_job(tmp_path, trips(200), evaluation=rows, eval={"sample_size": 100}))

    def evaluate(is_weighted):
        def model_fn(features, labels, mode):
            weights = features["w"] if is_weighted else None
            metrics = {"fare": tf.compat.v1.metrics.mean(labels[:, 0], weights)}
            return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), eval_metric_ops=metrics)

        input_fn = sample_input_fn(str(tmp_path / "run"), weight_column="w")
        return tf.estimator.Estimator(model_fn, str(tmp_path / "model")).evaluate(input_fn)

    assert evaluate(is_weighted=True)["fare"] == pytest.approx(rows.fare.mean(), rel=0.15)
    with pytest.raises(tf.errors.OpError, match="ignores the feature 'w'"):
        evaluate(is_weighted=False)
