"""A canned Estimator, evaluated on the weighted sample of a prepared estrata job.

    python examples/flights.py demo
    estrata prepare demo/flights.yaml --job-dir demo/run
    estrata launch --workers 1 --ps 1 -- python examples/canned.py demo/run /tmp/canned

The job supplies the evaluation sample. The model and its training input are the user's own.
"""

import sys
from typing import Any

import pandas as pd
import tensorflow as tf

import estrata
from trainer.data.manifest import ROW_ID, Prepared, read_parquet
from trainer.job import load_job
from trainer.model.inputs import sample_input_fn

WEIGHT = "weight"


def training_input(job_dir: str) -> tf.data.Dataset:
    data = load_job(f"{job_dir}/settings.yaml").data
    prepared = Prepared(job_dir)
    rows = pd.read_csv(data.train[0], usecols=["dep_delay", "carrier", "arr_delay"])
    rows = rows.dropna(subset="arr_delay").reset_index(drop=True)
    # Evaluation rows are numbered among the labelled rows, from 0.
    for index in range(prepared.require_manifest().eval_files):
        rows = rows.drop(read_parquet(prepared.eval_file(index))[ROW_ID].to_numpy())
    labels = rows.pop("arr_delay")
    dataset = tf.data.Dataset.from_tensor_slices((dict(rows.assign(**{WEIGHT: 1.0})), labels))
    return dataset.shuffle(len(rows)).repeat().batch(256)


def serving_input_fn() -> Any:
    inputs = {
        "dep_delay": tf.compat.v1.placeholder(tf.float32, [None]),
        "carrier": tf.compat.v1.placeholder(tf.string, [None]),
    }
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


def main(job_dir: str, model_dir: str) -> None:
    estimator = tf.estimator.LinearRegressor(
        [
            tf.feature_column.numeric_column("dep_delay"),
            tf.feature_column.categorical_column_with_hash_bucket("carrier", 100),
        ],
        model_dir,
        weight_column=WEIGHT,  # So `average_loss` estimates the whole evaluation set's.
    )
    train_spec = tf.estimator.TrainSpec(lambda: training_input(job_dir), max_steps=300)
    eval_spec = tf.estimator.EvalSpec(
        sample_input_fn(job_dir, weight_column=WEIGHT),
        exporters=tf.estimator.FinalExporter("final", serving_input_fn),
    )
    metrics, exports = estrata.train_and_evaluate(estimator, train_spec, eval_spec)
    if metrics and estrata.is_chief():
        print(f"RMSE {metrics['average_loss'] ** 0.5:.2f}, exported to {exports[0].decode()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
