"""Trains, evaluates and exports the model."""

import argparse

import tensorflow as tf

from trainer import model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job-dir", required=True)
    parser.add_argument("--train-files", nargs="+", required=True)
    parser.add_argument("--eval-files", nargs="+", required=True)
    parser.add_argument("--train-steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=256)
    args = parser.parse_args()

    estimator = model.build_estimator(tf.estimator.RunConfig(model_dir=args.job_dir))
    train_spec = tf.estimator.TrainSpec(
        lambda: model.input_fn(args.train_files, args.batch_size, is_training=True),
        max_steps=args.train_steps,
    )
    eval_spec = tf.estimator.EvalSpec(
        lambda: model.input_fn(args.eval_files, args.batch_size, is_training=False),
        steps=None,
        exporters=[tf.estimator.FinalExporter("fraud", model.serving_input_fn)],
    )
    print(tf.estimator.train_and_evaluate(estimator, train_spec, eval_spec))


if __name__ == "__main__":
    main()
