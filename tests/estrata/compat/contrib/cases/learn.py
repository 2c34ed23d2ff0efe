"""The readers and the text preprocessing of tf.contrib.learn."""

import contextlib
import gzip
import os
import tempfile
from pathlib import Path

import numpy as np
from tensorflow.contrib import learn
from tensorflow.contrib.learn.python.learn.datasets import base, mnist

DOCUMENTS = ["the cat's hat-box, the END", "HTTPServer andCamelCase the b a", "a b 42 café", ""]


@contextlib.contextmanager
def _in_a_new_folder():
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def tables():
    with _in_a_new_folder():
        Path("source").write_text("2,2,a,b\n1.5,2,0\n3,4.5,1\n")
        Path("plain").write_text("1,2.5,3\n0,4,5\n")
        path = base.maybe_download("copy", "cache", Path("source").resolve().as_uri())
        return [
            path,
            base.load_csv_with_header(path, np.int64, np.float32),
            base.load_csv_without_header("plain", np.int32, np.float64, target_column=0),
            [base.Dataset._fields, base.Datasets._fields],
        ]


def _write_idx(name, values):
    header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
    content = gzip.compress(header + values.astype(np.uint8).tobytes())
    Path("MNIST-data", name).write_bytes(content)


def digits():
    with _in_a_new_folder():
        os.mkdir("MNIST-data")
        for part, count in (("train", 5005), ("t10k", 3)):
            _write_idx(part + "-images-idx3-ubyte.gz", np.arange(count * 6).reshape(count, 2, 3))
            _write_idx(part + "-labels-idx1-ubyte.gz", np.arange(count) % 10)
        sets = [learn.datasets.load_dataset("mnist"), mnist.load_mnist()]
        sets.append(mnist.read_data_sets("MNIST-data", False, True, np.uint8, False, 5002))
    own = mnist.DataSet(np.arange(5).reshape(5, 1, 1, 1), np.arange(5))
    return [
        [[each.train.images, each.test.labels, each.validation.num_examples] for each in sets],
        [[own.next_batch(2, shuffle=False), own.epochs_completed] for _ in range(6)],
    ]


def vocabularies():
    results = [list(learn.preprocessing.tokenizer(DOCUMENTS))]
    for least in (0, 1):
        processor = learn.preprocessing.VocabularyProcessor(5, least)
        ids = list(processor.fit_transform(DOCUMENTS))
        with _in_a_new_folder():
            processor.save("saved")
            restored = learn.preprocessing.VocabularyProcessor.restore("saved")
        results.append([ids, list(restored.reverse(ids)), list(restored.transform(["a new cat"]))])
        results.append([len(restored.vocabulary_), restored.vocabulary_._mapping])
    counted = learn.preprocessing.CategoricalVocabulary("?")
    for category, count in (("a", 9), (7, 3), ("b", 3), ("c", 4), ("d", 1)):
        counted.add(category, count)
    counted.trim(1, 9)
    return results, [counted.reverse(i) for i in range(len(counted))]
