"""Walks a pipeline from its end, and picks the rewrite for the stages before each batch."""

import contextlib
import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from estrata.optimization.inputs import batch_first, chunks, stages, vectorize
from estrata.optimization.inputs.layouts import Indices, Layout
from estrata.optimization.inputs.rows import Rows
from estrata.optimization.inputs.stages import kind
from estrata.optimization.inputs.values import UnsupportedError, constant, copy_op, require

# Setting up a batch costs as much as a few records' calls.
MIN_BATCH_SIZE = 16
_MAX_CHUNK_SIZE = 1024
# A map gives the same rows, and the same errors, before one of these or after it.
_COMMUTING = ("Repeat", "Take", "Options", "Prefetch")
# These ignore what an element holds, but drop it or hold it back.
_REORDERING = ("Shuffle", "ShuffleAndRepeat", "Skip", "Shard", "Cache")
# Stages whose input may be rewritten. Others may go on after an error, as `ignore_errors` does,
# need the input's length, or read it out of order.
_OPEN = {
    *(*_COMMUTING, *_REORDERING, *stages.MAPS, *stages.BATCHES),
    *("Filter", "Zip", "Concatenate", "Unbatch", "GroupByWindow", "ParseExample", "FlatMap"),
    *("AssertCardinality", "Model", "Optimize", "MaxIntraOpParallelism", "PrivateThreadPool"),
}


@dataclasses.dataclass(frozen=True)
class _Downstream:
    """What happens later to the elements of a dataset."""

    batch_size: int = 0
    repeats: bool = False
    # Elements that were read ahead are then thrown away, along with the shuffle seeds they used.
    restarts_early: bool = False

    def before(self, op: tf.Operation) -> "_Downstream":
        size = self.batch_size
        if kind(op) in (*stages.BATCHES, "Unbatch", "FlatMap"):
            size = stages.batch_size(op) if kind(op) in stages.BATCHES else 0
        cuts_short = self.repeats and kind(op) in ("Take", "Zip")
        return _Downstream(
            size, self.repeats or "Repeat" in op.type, self.restarts_early or cuts_short
        )


class Planner:
    """Builds a faster pipeline beside the original, whose ops stay as they are.

    Attributes:
        notes: What it has changed.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []

    def rewrite(self, variant: tf.Tensor, later: _Downstream | None = None) -> tf.Tensor:
        """Returns a dataset with the same elements, or this one if nothing can be gained."""
        op, later = variant.op, later or _Downstream()
        if kind(op) not in _OPEN:
            return variant
        earlier = later.before(op)
        if earlier.batch_size >= MIN_BATCH_SIZE:
            chain = _chain(op)
            for start in range(len(chain)):
                # TensorFlow raises ValueError for a shape that a rule cannot have.
                with contextlib.suppress(UnsupportedError, ValueError):
                    return tf.data.experimental.to_variant(self._build(chain[start:], later))
        inputs = [self.rewrite(x, earlier) if kind(x.op) else x for x in op.inputs]
        is_same = all(new is old for new, old in zip(inputs, op.inputs, strict=True))
        return variant if is_same else copy_op(op, inputs)[0]

    def _build(self, chain: Sequence[tf.Operation], later: _Downstream) -> tf.data.Dataset:
        """Rewrites stages that start with slices or a function, and end with a batch or a map."""
        first, last = chain[0], chain[-1]
        for op in reversed(chain):
            later = later.before(op)
        reads_ahead = not later.restarts_early and stages.can_read_ahead(last.outputs[0])
        size = min(later.batch_size, _MAX_CHUNK_SIZE)
        notes = []
        if kind(first) == "TensorSlice":
            rows, chain = _slices(first), chain[1:]
            notes.append("gathered a batch at a time")
        else:
            require(_has_function(first) and _is_stackable(stages.specs(first.inputs[0].op)))
            rows = Rows(stages.as_dataset(self.rewrite(first.inputs[0], later)), Layout())
        if any(map(_has_function, chain)):
            notes = ["parsed a batch at a time"]
        has_gap = False  # Whether a stage has been taken out since the last shuffle.
        for op in chain:
            if kind(op) in stages.MAPS:
                rows = dataclasses.replace(rows, pending=(*rows.pending, op))
                has_gap = has_gap or not _does_nothing(op)
            elif kind(op) == "Prefetch":
                has_gap = has_gap or constant(op.inputs[1]) != 0
            elif kind(op) == "Filter":
                require(reads_ahead)
                rows = chunks.rewrite(rows, size, packs=True, keep=op)
            elif kind(op) not in stages.BATCHES:
                if kind(op) in _REORDERING and rows.pending:
                    require(reads_ahead)
                    rows = chunks.rewrite(rows, size, packs=True)
                has_gap = has_gap and kind(op) != "Shuffle"
                dataset = rows.dataset
                dataset = stages.unfused(dataset) if has_gap and kind(op) == "Repeat" else dataset
                rows = dataclasses.replace(rows, dataset=stages.move_onto(op, dataset))
        if kind(last) in stages.BATCHES:
            dataset = batch_first.rewrite(rows, last, reads_ahead)
        else:
            require(reads_ahead and not all(map(_does_nothing, rows.pending)))
            dataset = chunks.rewrite(rows, size, packs=False).dataset
        self.notes += notes
        return dataset


def _has_function(op: tf.Operation) -> bool:
    return kind(op) in (*stages.MAPS, "Filter")


def _does_nothing(op: tf.Operation) -> bool:
    """Whether a map returns its arguments in order, so that `tf.data` removes it."""
    function = stages.definition(stages.function_name(op))
    nodes = {node.name: node for node in function.node_def}
    sources = []
    for output in function.signature.output_arg:
        name = function.ret[output.name].partition(":")[0]
        while name in nodes and nodes[name].op == "Identity":
            name = nodes[name].input[0].partition(":")[0]
        sources.append(name)
    return sources == [argument.name for argument in function.signature.input_arg]


def _is_stackable(specs: Sequence[tf.TensorSpec]) -> bool:
    return all(
        spec.dtype.is_numpy_compatible
        and spec.shape.is_fully_defined()
        and spec.shape.num_elements() <= vectorize.MAX_ROW_ELEMENTS
        for spec in specs
    )


def _slices(op: tf.Operation) -> Rows:
    require(_is_stackable(stages.specs(op)))
    arrays = list(op.inputs)
    # A placeholder may be fed any number of rows, and the original op checks that they agree.
    numbers = tf.data.Dataset.range(stages.as_dataset(op.outputs[0]).cardinality())
    return Rows(stages.as_dataset(tf.data.experimental.to_variant(numbers)), Indices(arrays))


def _chain(last: tf.Operation) -> list[tf.Operation]:
    """The stages that may be rewritten along with a batch or a map, in order and ending in it."""
    ends_in_batch = kind(last) in stages.BATCHES
    chain, op = list[tf.Operation](), last
    while True:
        if _has_function(op):
            fits = vectorize.is_stateless(op) and (op is last or kind(op) != "MapAndBatch")
            fits = fits and (ends_in_batch or kind(op) != "Filter")
        elif kind(op) == "Cache":  # A cache in a file outlives the run.
            fits = ends_in_batch and tf.get_static_value(op.inputs[1]) == b""
        else:
            fits = ends_in_batch and (op is last or kind(op) in (*_COMMUTING, *_REORDERING))
        if not fits:
            return [op, *chain] if ends_in_batch and chain and kind(op) == "TensorSlice" else chain
        chain, op = [op, *chain], op.inputs[0].op
