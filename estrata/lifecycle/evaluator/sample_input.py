"""Reads a sample through the user's own input, a file at a time, to get each file's sums."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estrata import storage
from estrata.errors import ModelError
from estrata.lifecycle.evaluator import detection
from estrata.lifecycle.evaluator.sample import Sample, requested
from estrata.lifecycle.training import graphs
from estrata.sampling import sample_files
from estrata.sampling.strata import SampleFile


def _without_tuning(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Optimising the pipeline for each small file would take longer than reading it."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return batches.with_options(options)


class SampleReader:
    """Restarts the user's dataset on one file of the sample after another.

    `constants` name the nodes that list the sample's files; each file's name is fed in their place.
    An input that opens its files in Python has none, so it is built again for each file.
    """

    def __init__(
        self,
        sample: Sample,
        batches: tf.data.Dataset,
        constants: Sequence[str],
        call_input_fn: Callable[[], Any],
    ) -> None:
        self.sample = sample
        # The first probe file is read twice, to tell a random metric from a batch-dependent one.
        self.parts = [*sample.parts, *sample.probe[:1], *sample.probe]
        self._iterator = tf.compat.v1.data.make_initializable_iterator(_without_tuning(batches))
        self.batch = self._iterator.get_next()
        if graphs.has_fixed_rows(self.batch):
            raise ModelError(
                "The sample's reader gives batches of one fixed size, so it loses each file's last "
                "rows. It must read each record once: leave out drop_remainder and repeat()."
            )
        self._rows = graphs.batch_rows(self.batch)
        graph = tf.compat.v1.get_default_graph()
        names = [graph.get_tensor_by_name(f"{name}:0") for name in constants]
        self._feeds = [(_make_feedable(tensor), tensor.shape.rank) for tensor in names]
        self._initializers = {}
        for part in self.parts:
            if not names:
                with requested([part.path]), sample_files.unwatched():
                    file_batches = _without_tuning(call_input_fn())
                self._initializers[part.path] = self._iterator.make_initializer(file_batches)

    def open(self, session: graphs.Session, part: SampleFile) -> None:
        feed = {tensor: [part.path] if rank else part.path for tensor, rank in self._feeds}
        session.run(self._initializers.get(part.path, self._iterator.initializer), feed)

    def check(self, part: SampleFile, rows: float) -> None:
        """Raises if a file has given more rows than it holds. Filtering rows out is allowed."""
        if rows > part.rows:
            raise ModelError(
                f"The sample's reader gave more than the {part.rows:,} records of {part.path}. It "
                "must read each record once, so leave out repeat()."
            )

    def batch_size(self, session: graphs.Session) -> int:
        """The size of the first batch from all the files, since one file may not fill a batch."""
        session.run(self._iterator.initializer)
        return int(session.run(self._rows))


def _make_feedable(constant: tf.Tensor) -> tf.Tensor:
    """Replaces a constant by a placeholder of any shape, whose default is that constant."""
    consumers = constant.consumers()
    feedable = tf.compat.v1.placeholder_with_default(constant, None)
    for op in consumers:
        for index, tensor in enumerate(list(op.inputs)):
            if tensor is constant:
                op._update_input(index, feedable)
    return feedable


def refusal(folder: str) -> ModelError:
    """The error for an evaluation that reads a sample in a way that cannot be weighted."""
    if not storage.exists(os.path.join(folder, sample_files.MANIFEST)):
        return ModelError(
            f"The evaluation input reads a sample's files, but {folder} has no "
            f"{sample_files.MANIFEST} with their weights, so its metrics would be biased. Copy the "
            "sample's whole folder or, if the draw was cut short, run `estrata sample` again."
        )
    return ModelError(
        f"The evaluation input reads records of the sample in {folder}, but not by giving tf.data "
        "one list or pattern of just its files, so its metrics would be biased. Evaluate on "
        f"estrata.Sample({folder!r}).input_fn(read), where read(filenames) opens those files, in "
        "any way, and returns a tf.data.Dataset."
    )


def find_sample(
    input_fn: Any, call_input_fn: Callable[[], Any]
) -> tuple[Any, Sample | None, Sequence[str]]:
    """Returns an input's batches, the sample that it reads, and the constants naming its files.

    Raises:
        ModelError: If it reads a sample that cannot be weighted, or whose data has changed.
    """
    with requested() as request:
        batches, use = detection.build(input_fn, call_input_fn)
    if use and not use.constants and not request.sample:
        raise refusal(use.folder)
    sample = request.sample or (Sample(use.folder) if use else None)
    if sample is None:
        return batches, None, []
    if not isinstance(batches, tf.data.Dataset):
        raise ModelError(
            f"To weight the sample in {sample.folder}, its reader must return a tf.data.Dataset, "
            f"not {type(batches).__name__}."
        )
    sample.require_current()
    return batches, sample, use.constants if use and use.folder == sample.folder else []
