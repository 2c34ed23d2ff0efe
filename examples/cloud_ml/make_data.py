"""Writes made-up payments, about 1% of them fraud, as TFRecords: make_data.py DIR [ROWS]"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf


def write_payments(path: Path, rows: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    amounts = random.lognormal(3, 1, rows)
    hours, merchants = random.integers(0, 24, rows), random.integers(0, 40, rows)
    logits = -9.5 + np.log1p(amounts) + 2 * (hours < 5) + 2.5 * (merchants < 4)
    frauds = random.random(rows) < 1 / (1 + np.exp(-logits))
    with tf.io.TFRecordWriter(str(path)) as writer:
        for amount, hour, merchant, fraud in zip(amounts, hours, merchants, frauds, strict=True):
            example = tf.train.Example()
            feature = example.features.feature
            feature["amount"].float_list.value.append(amount)
            feature["hour"].int64_list.value.append(hour)
            feature["merchant"].bytes_list.value.append(f"shop-{merchant}".encode())
            feature["fraud"].int64_list.value.append(int(fraud))
            writer.write(example.SerializeToString())


def main(folder: str, rows: str = "100000") -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_payments(Path(folder, "train.tfrecord"), int(rows), seed=0)
    write_payments(Path(folder, "eval.tfrecord"), int(rows), seed=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
