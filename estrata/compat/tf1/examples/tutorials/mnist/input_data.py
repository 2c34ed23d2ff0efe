"""The MNIST reader that TensorFlow 1's tutorials, and many programs after them, import."""

import gzip
import os
import urllib.request
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

DEFAULT_SOURCE_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_CLASSES = 10


class DataSet:
    def __init__(self, images: np.ndarray, labels: np.ndarray, seed: int | None = None) -> None:
        self.images, self.labels = images, labels
        self.num_examples = len(images)
        self.epochs_completed = 0
        graph_seed, op_seed = tf.compat.v1.get_seed(seed)
        self._random = np.random.RandomState(graph_seed if seed is None else op_seed)
        self._unread: np.ndarray | None = None

    def next_batch(
        self, batch_size: int, fake_data: bool = False, shuffle: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """A batch that reaches the end of an epoch is filled from the next."""
        _refuse_fake(fake_data)
        order = self._random.permutation if shuffle else np.arange
        unread = order(self.num_examples) if self._unread is None else self._unread
        if len(unread) < batch_size:
            unread = np.concatenate([unread, order(self.num_examples)])
            self.epochs_completed += 1
        rows, self._unread = unread[:batch_size], unread[batch_size:]
        return self.images[rows], self.labels[rows]


class Datasets(NamedTuple):
    train: DataSet
    validation: DataSet
    test: DataSet


def read_data_sets(
    train_dir: str,
    fake_data: bool = False,
    one_hot: bool = False,
    dtype: Any = tf.float32,
    reshape: bool = True,
    validation_size: int = 5000,
    seed: int | None = None,
    source_url: str = DEFAULT_SOURCE_URL,
) -> Datasets:
    """Reads MNIST's four files from `train_dir`, after downloading any that is missing."""
    _refuse_fake(fake_data)
    if (dtype := tf.as_dtype(dtype)) not in (tf.float32, tf.uint8):
        raise TypeError(f"dtype must be float32 or uint8, not {dtype.name}.")

    def read(part: str) -> tuple[np.ndarray, np.ndarray]:
        images, labels = (
            _read_idx(_local_file(f"{part}-{kind}-ubyte.gz", train_dir, source_url))
            for kind in ("images-idx3", "labels-idx1")
        )
        images = images.reshape(len(images), -1) if reshape else images[..., None]
        if dtype == tf.float32:
            images = images * np.float32(1 / 255)
        return images, np.eye(_CLASSES)[labels] if one_hot else labels

    images, labels = read("train")
    if not 0 <= validation_size <= len(images):
        raise ValueError(f"validation_size must be from 0 to {len(images)}, not {validation_size}.")
    return Datasets(
        DataSet(images[validation_size:], labels[validation_size:], seed),
        DataSet(images[:validation_size], labels[:validation_size], seed),
        DataSet(*read("t10k"), seed),
    )


def _refuse_fake(fake_data: bool) -> None:
    if fake_data:
        raise ValueError("fake_data=True is not supported. Give a folder of small MNIST files.")


def _local_file(name: str, folder: str, source_url: str) -> str:
    path = os.path.join(folder, name)
    if not tf.io.gfile.exists(path):
        with urllib.request.urlopen((source_url or DEFAULT_SOURCE_URL) + name, timeout=60) as reply:
            content = reply.read()
        tf.io.gfile.makedirs(folder)
        partial = f"{path}.{os.getpid()}"  # Several roles may download at once.
        with tf.io.gfile.GFile(partial, "wb") as file:
            file.write(content)
        tf.io.gfile.rename(partial, path, overwrite=True)
    return path


def _read_idx(path: str) -> np.ndarray:
    """An IDX file has two zeros, a type, a rank, the sizes, and then the values."""
    with tf.io.gfile.GFile(path, "rb") as file:
        content = gzip.decompress(file.read())
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an MNIST file.")
    shape = np.frombuffer(content, ">i4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
