"""Finds the corrupt input file behind a `DataLossError`, which TensorFlow does not name."""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estrata.lifecycle.training import input_graph

_THREADS = 8


def _first_damaged(reader: input_graph.ReaderOp) -> str | None:
    """Reads a reader's files to their ends, and returns the first that is corrupt."""
    dataset = tf.data.TFRecordDataset if "TFRecord" in reader.type else tf.data.TextLineDataset
    with tf.Graph().as_default() as graph:
        name = tf.compat.v1.placeholder(tf.string, [])
        count = dataset(name, reader.compression).batch(256).reduce(0, lambda n, _: n + 1)

    def is_damaged(path: str) -> bool:
        try:
            session.run(count, {name: path})
        except tf.errors.OpError as error:
            return isinstance(error, tf.errors.DataLossError)
        return False

    paths = sorted({path for each in reader.names for path in input_graph.matching_files(each)})
    with (
        tf.compat.v1.Session(graph=graph) as session,
        concurrent.futures.ThreadPoolExecutor(_THREADS) as pool,
    ):
        damaged = next(itertools.compress(paths, pool.map(is_damaged, paths)), None)
        pool.shutdown(cancel_futures=True)
    return damaged


def _explanation(build_input: Callable[[], Any]) -> str | None:
    with input_graph.scratch_graph():
        build_input()
        readers = input_graph.FileTracer(input_graph.InputGraph()).readers
    for reader in readers:
        has_checksums = "TFRecord" in reader.type or reader.compression
        if has_checksums and (path := _first_damaged(reader)):
            return (
                f"{path} is corrupt or cut short, or is not what the input_fn reads it as: a "
                f"{reader.type} with compression_type={reader.compression!r}. Write the file "
                "again, or leave it out."
            )
    return None


@contextlib.contextmanager
def named_in_errors(build_inputs: Sequence[Callable[[], Any]]) -> Iterator[None]:
    """Re-raises a `DataLossError` with the corrupt file's name, if an input reads such a file."""
    try:
        yield
    except tf.errors.DataLossError as error:
        tf.get_logger().warning("Some data is damaged. Reading the input's files to find which.")
        for build_input in build_inputs:
            message = None
            with contextlib.suppress(Exception):  # The search must not hide the first error.
                message = _explanation(build_input)
            if message:
                raise tf.errors.DataLossError(None, None, message) from error
        raise
