"""The small readers of `tf.contrib.learn.datasets`, and MNIST."""

import csv
import gzip
import os
import urllib.request
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

DEFAULT_SOURCE_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"


class Dataset(NamedTuple):
    data: Any
    target: Any


class Datasets(NamedTuple):
    train: Any
    validation: Any
    test: Any


def _read_csv(filename: str, header_rows: int, target: Any, features: Any, column: int) -> Dataset:
    with tf.gfile.GFile(filename) as file:
        cells = np.array([row for row in csv.reader(file) if row][header_rows:])
    return Dataset(np.delete(cells, column, 1).astype(features), cells[:, column].astype(target))


def load_csv_with_header(
    filename: str, target_dtype: Any, features_dtype: Any, target_column: int = -1
) -> Dataset:
    return _read_csv(filename, 1, target_dtype, features_dtype, target_column)


def load_csv_without_header(
    filename: str, target_dtype: Any, features_dtype: Any, target_column: int = -1
) -> Dataset:
    return _read_csv(filename, 0, target_dtype, features_dtype, target_column)


def maybe_download(filename: str, work_directory: str, source_url: str) -> str:
    path = os.path.join(work_directory, filename)
    if not tf.gfile.Exists(path):
        with urllib.request.urlopen(source_url, timeout=60) as response:
            content = response.read()
        tf.gfile.MakeDirs(work_directory)
        partial = f"{path}.{os.getpid()}"  # Other roles may be fetching it too.
        with tf.gfile.GFile(partial, "wb") as file:
            file.write(content)
        tf.gfile.Rename(partial, path, overwrite=True)
    return path


def _refuse_fake(fake_data: bool) -> None:
    if fake_data:
        raise ValueError("fake_data=True is not supported. Give a folder of small MNIST files.")


class DataSet:
    """Holds images and labels, and serves them in batches."""

    def __init__(
        self,
        images: np.ndarray,
        labels: np.ndarray,
        fake_data: bool = False,
        one_hot: bool = False,
        dtype: Any = tf.float32,
        reshape: bool = True,
        seed: int | None = None,
    ) -> None:
        _refuse_fake(fake_data)
        if len(images) != len(labels):
            raise ValueError(f"There are {len(images)} images, but {len(labels)} labels.")
        if tf.as_dtype(dtype) not in (tf.float32, tf.uint8):
            raise TypeError(f"dtype must be float32 or uint8, not {dtype!r}.")
        if reshape:
            images = images.reshape(len(images), np.prod(images.shape[1:]))
        if tf.as_dtype(dtype) == tf.float32:
            images = images.astype(np.float32) * np.float32(1 / 255)
        self.images, self.labels, self.num_examples = images, labels, len(images)
        self.epochs_completed = 0
        graph_seed, op_seed = tf.get_seed(seed)
        self._random = np.random.RandomState(graph_seed if seed is None else op_seed)
        self._unread: np.ndarray | None = None

    def _epoch(self, shuffle: bool) -> np.ndarray:
        return (self._random.permutation if shuffle else np.arange)(self.num_examples)

    def next_batch(
        self, batch_size: int, fake_data: bool = False, shuffle: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """A batch that reaches the end of an epoch is filled from the next."""
        _refuse_fake(fake_data)
        unread = self._epoch(shuffle) if self._unread is None else self._unread
        if len(unread) < batch_size:
            self.epochs_completed += 1
            unread = np.concatenate([unread, self._epoch(shuffle)])
        rows, self._unread = unread[:batch_size], unread[batch_size:]
        return self.images[rows], self.labels[rows]


def _read_idx(name: str, folder: str, url: str) -> np.ndarray:
    """An IDX file has the bytes 0, 0 and 8, the number of axes, their sizes, and the values."""
    path = maybe_download(name, folder, url + name)
    with tf.gfile.GFile(path, "rb") as file:
        content = gzip.decompress(file.read())
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an MNIST file.")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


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
    """Reads MNIST from `train_dir`, first downloading any missing file."""

    def read(part: str) -> tuple[np.ndarray, np.ndarray]:
        url = source_url or DEFAULT_SOURCE_URL
        images = _read_idx(f"{part}-images-idx3-ubyte.gz", train_dir, url)
        labels = _read_idx(f"{part}-labels-idx1-ubyte.gz", train_dir, url)
        return images[..., None], np.eye(10)[labels] if one_hot else labels

    _refuse_fake(fake_data)
    images, labels = read("train")
    if not 0 <= validation_size <= len(images):
        raise ValueError(f"validation_size must be from 0 to {len(images)}, not {validation_size}.")
    held, rest = slice(validation_size), slice(validation_size, None)
    parts = ((images[rest], labels[rest]), (images[held], labels[held]), read("t10k"))
    return Datasets(*(DataSet(*part, dtype=dtype, reshape=reshape, seed=seed) for part in parts))


def load_mnist(train_dir: str = "MNIST-data") -> Datasets:
    return read_data_sets(train_dir)


def load_dataset(name: str, size: str = "small", test_with_fake_data: bool = False) -> Datasets:
    if name != "mnist":
        raise ValueError(f"estrata supplies only mnist, not {name!r}. Look in sklearn.datasets.")
    return load_mnist()
