"""Writes made-up payments, about 1% of them fraud, as TFRecords: make_data.py DIR [ROWS [WEEK]]"""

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
    countries = random.choice([b"BR", b"DE", b"IN", b"US"], rows)
    customers = random.integers(0, rows // 20 + 1, rows)
    payments = zip(amounts, hours, merchants, frauds, countries, customers, strict=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for amount, hour, merchant, fraud, country, customer in payments:
            example = tf.train.Example()
            feature = example.features.feature
            feature["amount"].float_list.value.append(amount)
            feature["hour"].int64_list.value.append(hour)
            feature["merchant"].bytes_list.value.append(f"shop-{merchant}".encode())
            feature["fraud"].int64_list.value.append(int(fraud))
            feature["country"].bytes_list.value.append(bytes(country))
            feature["customer"].int64_list.value.append(customer)
            writer.write(example.SerializeToString())


def main(folder: str, rows: str = "100000", week: str = "0") -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, (name, size) in enumerate({"train": rows, "eval": rows, "today": 20}.items()):
        write_payments(Path(folder, f"{name}.tfrecord"), int(size), seed=3 * int(week) + number)


if __name__ == "__main__":
    main(*sys.argv[1:])
