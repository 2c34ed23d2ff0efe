"""usage: train_on.py FOLDER (1.15 | estrata)

Under 1.15, each program writes a checkpoint, and leaves a copy for either side to train on from.
These files are written for TensorFlow 1.15 and Python 3.7.
"""

import json
import os
import shutil
import sys
import traceback

import images
import sequences
import tables
import tensorflow as tf

FIRST, LAST = 4, 12
PROGRAMS = tables.PROGRAMS + images.PROGRAMS + sequences.PROGRAMS


def start(program, folder):
    estimator, input_fn = program(os.path.join(folder, "start"))
    estimator.train(input_fn, max_steps=FIRST)
    for side in ("1.15", "estrata"):
        copy = shutil.copytree(estimator.model_dir, os.path.join(folder, side))
        tf.train.update_checkpoint_state(copy, os.path.join(copy, f"model.ckpt-{FIRST}"))


def train_on(program, model_dir, in_one_call):
    estimator, input_fn = program(model_dir)
    if in_one_call:
        metrics, _ = tf.estimator.train_and_evaluate(
            estimator,
            tf.estimator.TrainSpec(input_fn, max_steps=LAST),
            tf.estimator.EvalSpec(input_fn, steps=3),
        )
    else:
        metrics = estimator.train(input_fn, steps=LAST - FIRST).evaluate(input_fn, steps=3)
    return {name: float(value) for name, value in metrics.items()}


def main(root, side):
    tf.logging.set_verbosity(tf.logging.ERROR)
    for number, program in enumerate(PROGRAMS):
        folder = os.path.join(root, program.__name__)
        try:
            if side == "1.15":
                start(program, folder)
            result = train_on(program, os.path.join(folder, side), in_one_call=number % 2)
        except Exception:
            result = traceback.format_exc()
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, f"{side}.json"), "w") as file:
            json.dump(result, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
