"""Reads a sample through the user's own input, a file at a time, so that each has its own sums."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from estrata import storage
from estrata.errors import ModelError
from estrata.evaluation.sample import NoSampleError, Part, Sample, requested
from estrata.training import graphs


def _files(texts: Iterable[str]) -> set[str]:
    """What paths and patterns stand for."""
    files: set[str] = set()
    for text in texts:
        is_pattern = not storage.exists(text)
        files.update(map(storage.absolute, storage.glob(text) if is_pattern else [text]))
    return files


def _sample_in(folder: str) -> Sample | None:
    with contextlib.suppress(NoSampleError, OSError):
        return Sample(folder or ".")
    return None


def _naming_samples(nodes: Iterable[Any]) -> Iterator[tuple[str, Sample, set[str]]]:
    """Each constant that names records of a sample: its name, that sample, and all its files."""
    sample_in = functools.cache(_sample_in)
    for node in nodes:
        texts = node.attr["value"].tensor.string_val if node.op == "Const" else []
        first = os.fsdecode(texts[0]) if texts else "\0"
        is_path = storage.is_safe_to_look_for(first)
        if is_path and (sample := sample_in(os.path.dirname(first))):
            files = _files(map(os.fsdecode, texts))
            if files.intersection(sample.filenames):
                yield node.name, sample, files


def _without_tuning(batches: tf.data.Dataset) -> tf.data.Dataset:
    """To optimise the pipeline for each small file would take longer than to read it."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return batches.with_options(options)


class Reading:
    """`names` are the constants that list the sample's files, which are then fed one by one.

    A reader that opens its files in Python has none, and is called again for each file.
    """

    def __init__(
        self,
        sample: Sample,
        batches: tf.data.Dataset,
        names: list[tf.Tensor],
        call_input_fn: Callable[[], Any],
    ) -> None:
        self.sample = sample
        # The probe's whole file comes twice, to tell chance from a dependence on the batches.
        self.parts = [*sample.parts, *sample.probe[:1], *sample.probe]
        self._iterator = tf.compat.v1.data.make_initializable_iterator(_without_tuning(batches))
        self.batch = self._iterator.get_next()
        if graphs.has_fixed_rows(self.batch):
            raise ModelError(
                "The sample's reader gives batches of one fixed size, so it loses each file's last "
                "rows. It must read each record once: leave out drop_remainder and repeat()."
            )
        self._rows = graphs.batch_rows(self.batch)
        self._feeds = [(_made_feedable(tensor), tensor.shape.rank) for tensor in names]
        self._initializers = {}
        for part in self.parts:
            if not names:
                with requested([part.path]):
                    own = _without_tuning(call_input_fn())
                self._initializers[part.path] = self._iterator.make_initializer(own)

    def open(self, session: graphs.Session, part: Part) -> None:
        feed = {tensor: [part.path] if rank else part.path for tensor, rank in self._feeds}
        session.run(self._initializers.get(part.path, self._iterator.initializer), feed)

    def check(self, part: Part, rows: float) -> None:
        """A reader may filter rows. But to repeat them is to bias them."""
        if rows > part.rows:
            raise ModelError(
                f"The sample's reader gave more than the {part.rows:,} records of {part.path}. It "
                "must read each record once, so leave out repeat()."
            )

    def batch_size(self, session: graphs.Session) -> int:
        """Of the batches that the whole set would come in. One file may be smaller than that."""
        session.run(self._iterator.initializer)
        return int(session.run(self._rows))


def _made_feedable(constant: tf.Tensor) -> tf.Tensor:
    """Puts a tensor of any shape in a constant's place."""
    readers = constant.consumers()
    feedable = tf.compat.v1.placeholder_with_default(constant, None)
    for op in readers:
        for place, tensor in enumerate(list(op.inputs)):
            if tensor is constant:
                op._update_input(place, feedable)
    return feedable


def read(call_input_fn: Callable[[], Any]) -> tuple[Any, Reading | None]:
    """An input's batches, and how to weight them if it is a sample's or names a sample's files."""
    graph = tf.compat.v1.get_default_graph()
    with requested() as request:
        batches = call_input_fn()
    texts = [op for op in graph.get_operations() if op.outputs and op.outputs[0].dtype == tf.string]
    nodes = [op.node_def for op in texts]
    if not isinstance(batches, tf.data.Dataset):  # A one-shot iterator hides its dataset.
        for function in graph.as_graph_def().library.function:
            nodes += function.node_def
    naming = list(_naming_samples(nodes))
    sample = request.sample or next((sample for _, sample, _ in naming), None)
    if sample is None:
        return batches, None
    if not isinstance(batches, tf.data.Dataset):
        raise ModelError(
            f"To weight the sample in {sample.folder}, its reader must return a tf.data.Dataset, "
            f"not {type(batches).__name__}."
        )
    names = []
    if all(files == set(sample.filenames) for _, _, files in naming):
        names = [graph.get_tensor_by_name(f"{name}:0") for name, _, _ in naming]
    if not names and request.sample is None:
        raise ModelError(
            f"The evaluation input reads records of the sample in {sample.folder}, but not from "
            "one list or pattern of just its files, so its metrics would be biased. Use "
            "estrata.Sample(folder).input_fn(read)."
        )
    reading = Reading(sample, batches, names, call_input_fn)
    return reading.batch, reading
