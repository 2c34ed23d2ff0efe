"""Reads a sample through the user's own input, a file at a time, so that each has its own sums."""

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
                with requested([part.path]), sample_files.unheard():
                    own = _without_tuning(call_input_fn())
                self._initializers[part.path] = self._iterator.make_initializer(own)

    def open(self, session: graphs.Session, part: SampleFile) -> None:
        feed = {tensor: [part.path] if rank else part.path for tensor, rank in self._feeds}
        session.run(self._initializers.get(part.path, self._iterator.initializer), feed)

    def check(self, part: SampleFile, rows: float) -> None:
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


def refusal(folder: str) -> ModelError:
    """For an evaluation that reads the sample in a folder in a way that cannot be weighted."""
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
    """An input's batches, the sample that they are of, and the constants that list its files.

    Raises:
        ModelError: If it reads a sample that cannot be weighted, or whose data has changed.
    """
    with requested() as request:
        batches, found = detection.build(input_fn, call_input_fn)
    if found and not found.constants and not request.sample:
        raise refusal(found.folder)
    sample = request.sample or (Sample(found.folder) if found else None)
    if sample is None:
        return batches, None, []
    if not isinstance(batches, tf.data.Dataset):
        raise ModelError(
            f"To weight the sample in {sample.folder}, its reader must return a tf.data.Dataset, "
            f"not {type(batches).__name__}."
        )
    sample.require_current()
    return batches, sample, found.constants if found and found.folder == sample.folder else []


def read(input_fn: Any, call_input_fn: Callable[[], Any]) -> tuple[Any, Reading | None]:
    """An input's batches, and how to weight them if they are a sample's."""
    batches, sample, constants = find_sample(input_fn, call_input_fn)
    if sample is None:
        return batches, None
    graph = tf.compat.v1.get_default_graph()
    names = [graph.get_tensor_by_name(f"{name}:0") for name in constants]
    reading = Reading(sample, batches, names, call_input_fn)
    return reading.batch, reading
