"""The input_fns: encoded blocks of steps for training, and the raw sample for evaluation."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import tensorflow as tf

from estrata.columns.arrow import as_input
from estrata.columns.column import LISTS, RaggedIds
from estrata.data.reserved import WEIGHT
from estrata.errors import JobError
from estrata.lifecycle.training.inputs import ResumePoint
from trainer.data import stored
from trainer.data.manifest import Manifest, Prepared
from trainer.data.schema import Schema
from trainer.model.batches import Batches, TrainerSlot
from trainer.model.built_in import BuiltInModel
from trainer.model.encoding import Columns, as_arrays
from trainer.model.network_inputs import CachedInputs
from trainer.model.plan import TrainingPlan
from trainer.model.user import UserModel

# Encoded, a cell takes up to 24 bytes.
_MAX_CACHED_CELLS = 2**22
Model: TypeAlias = BuiltInModel | UserModel


def _arrays(rows: stored.EncodedRows, plan: TrainingPlan) -> tuple[Any, ...]:
    """Returns `as_arrays` and the weights: [rows], or with folds [rows, members], 0 if held out."""
    weights = stored.record_weights(rows.records)
    if plan.has_folds:
        weights = weights[:, None] * ~stored.fold_mask(rows.records, plan.members)
    return *as_arrays(rows), weights


def _array_specs(schema: Schema, plan: TrainingPlan) -> tuple[Any, ...]:
    dtype = stored.record_type(schema)
    bag = RaggedIds(tf.TensorSpec([None], tf.int32), tf.TensorSpec([None], tf.int32))
    return (
        tf.TensorSpec([*dtype["numbers"].shape, None], tf.float64),
        tf.TensorSpec([*dtype["codes"].shape, None], tf.int32),
        tf.TensorSpec([None, *dtype["arrays"].shape], tf.float32),
        tuple(bag for _ in schema.in_form(LISTS)),
        tf.TensorSpec([None, *dtype["labels"].shape], tf.float64),
        tf.TensorSpec([None, plan.members] if plan.has_folds else [None], tf.float32),
    )


def _from_generator(
    generate: Callable[[], Iterator[Any]],
    signature: Any,
    to_batches: Callable[..., tf.data.Dataset],
) -> tf.data.Dataset:
    dataset = tf.data.Dataset.from_generator(generate, output_signature=signature)
    # Skip AutoGraph, which is slow: the encoding has no Python control flow to convert.
    return dataset.flat_map(tf.autograph.experimental.do_not_convert(to_batches))


@dataclasses.dataclass
class _TrainingData:
    """Builds a trainer's dataset. `streamed` and `cached` give the same batches."""

    model: Model
    batches: Batches
    first_step: int

    def __post_init__(self) -> None:
        self._row_specs = _array_specs(self.batches.manifest.table, self.batches.plan)
        self._row_seed_spec = tf.TensorSpec([None, self.batches.lanes], tf.uint32)

    def _encoded(self, rows: Any) -> tuple[Any, tf.Tensor, tf.Tensor]:
        *columns, labels, weights = rows
        return *self.model.encode(Columns(*columns), labels), weights

    def streamed(self) -> tf.data.Dataset:
        """Reads and encodes each block's rows."""

        def blocks() -> Iterator[Any]:
            for block in self.batches.blocks(self.first_step):
                yield _arrays(block.rows, self.batches.plan), block.row_seeds

        def block_to_batches(rows: Any, row_seeds: tf.Tensor) -> tf.data.Dataset:
            return self.model.training_batches(*self._encoded(rows), row_seeds)

        return _from_generator(blocks, (self._row_specs, self._row_seed_spec), block_to_batches)

    def cached(self) -> tf.data.Dataset:
        """Reads and encodes every row once, and gathers each block from memory."""
        batches = dataclasses.replace(self.batches, yields_indices=True)

        def all_rows() -> Iterator[Any]:
            manifest = batches.manifest
            rows = stored.training_rows(batches.prepared, manifest, manifest.gradient_rows)
            yield _arrays(rows, batches.plan)

        def blocks() -> Iterator[Any]:
            for block in batches.blocks(self.first_step):
                yield block.rows.records, block.row_seeds

        def cached_to_batches(*rows: Any) -> tf.data.Dataset:
            inputs, targets, weights = self._encoded(rows)
            if not batches.plan.dropout:  # Dropout changes the inputs of every block.
                inputs = CachedInputs.from_inputs(inputs)

            def block_to_batches(indices: tf.Tensor, row_seeds: tf.Tensor) -> tf.data.Dataset:
                taken = tf.gather(targets, indices), tf.gather(weights, indices)
                return self.model.training_batches(inputs.take(indices), *taken, row_seeds)

            indices = tf.TensorSpec([None], tf.int32)
            return _from_generator(blocks, (indices, self._row_seed_spec), block_to_batches)

        return _from_generator(all_rows, self._row_specs, cached_to_batches)


def training_input_fn(
    prepared: Prepared, manifest: Manifest, plan: TrainingPlan, model: Model
) -> Callable[..., tf.data.Dataset]:
    fits = manifest.rows.train * manifest.table.cells_per_row <= _MAX_CACHED_CELLS
    may_cache = fits and isinstance(model, BuiltInModel)

    def input_fn(
        config: tf.estimator.RunConfig,
        input_context: tf.distribute.InputContext,
        resume_point: ResumePoint,
    ) -> tf.data.Dataset:
        trainer, trainers = input_context.input_pipeline_id, input_context.num_input_pipelines
        slot = TrainerSlot(trainer, trainers, synchronous=not config.num_ps_replicas)
        batches = Batches(prepared, manifest, plan, slot)
        if slot.synchronous or slot.trainers == 1:
            first_step = resume_point.global_step
        elif resume_point.exact:
            first_step = resume_point.batches * plan.steps_per_run
        else:
            first_step = resume_point.global_step // slot.trainers
        data = _TrainingData(model, batches, first_step)
        has_several_epochs = plan.steps >= 2 * plan.steps_per_epoch * slot.trainers
        dataset = data.cached() if may_cache and has_several_epochs else data.streamed()
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        two_blocks = 2 * plan.steps_per_block // plan.steps_per_run
        return dataset.prefetch(two_blocks).with_options(options)

    # A fixed identity is safe: the job folder rejects changed data, and converts read positions.
    vars(input_fn)["estrata_identity"] = "prepared"
    return input_fn


def raw_columns(schema: Schema, rows: pa.Table) -> dict[str, np.ndarray]:
    """Returns the features as a client would send them."""
    return {
        column.name: as_input(column.name, rows.column(column.name), column.served_as, column.shape)
        for column in schema.features
    }


def sample_weights(schema: Schema, sample: pa.Table) -> np.ndarray:
    return np.asarray(sample[WEIGHT].to_numpy() * schema.row_weights(sample))


def _ignores_feature(graph: tf.Graph, names: list[str], name: str) -> bool:
    """Whether the graph uses the labels of an iterator over `names`, but not the feature `name`."""
    for op in graph.get_operations():
        if op.type == "IteratorGetNext" and len(op.outputs) == len(names) + 1:
            feature, labels = op.outputs[sorted(names).index(name)], op.outputs[-1]
            if feature.dtype == tf.float64 and labels.consumers() and not feature.consumers():
                return True
    return False


def _batched_dataset(
    features: dict[str, np.ndarray], labels: np.ndarray, size: int, check: Callable[[], None]
) -> tf.data.Dataset:
    """Batches the arrays. Columns of one type and shape are stacked, which takes fewer ops."""
    groups = collections.defaultdict(list)
    for name, values in features.items():
        groups[values.dtype, values.shape].append(name)
    arrays = *(np.stack([features[n] for n in names], 1) for names in groups.values()), labels

    def unstack_columns(*batch: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        columns = [column for stacked in batch[:-1] for column in tf.unstack(stacked, axis=1)]
        return dict(zip(itertools.chain(*groups.values()), columns, strict=True)), batch[-1]

    def batches() -> Iterator[tuple[np.ndarray, ...]]:
        check()
        for start in range(0, len(labels), size):
            yield tuple(x[start : start + size] for x in arrays)

    specs = tuple(tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in arrays)
    dataset = tf.data.Dataset.from_generator(batches, output_signature=specs)
    return dataset.map(tf.autograph.experimental.do_not_convert(unstack_columns))


def sample_input_fn(
    job_dir: str, batch_size: int = 4096, weight_column: str = WEIGHT
) -> Callable[[], tf.data.Dataset]:
    """Returns an input_fn over a prepared job's evaluation sample, for any Estimator.

    Features are the raw columns by name: float64 numbers with NaN for the missing, and otherwise
    strings with "" for the missing. Labels are [rows, labels]: float64 values, or int64 positions
    in the sorted classes.

    Args:
        job_dir: The folder of a job that `estrata prepare` or `estrata run` has prepared.
        batch_size: The rows in each batch.
        weight_column: The name of an extra feature. It holds the number of evaluation rows that
            each row stands for, times its `data.weight`. Metrics that ignore it would be biased,
            so the input_fn raises an error if the model_fn does not use it.

    Example:
        >>> estimator = tf.estimator.LinearRegressor(columns, weight_column="weight")
        >>> estimator.evaluate(sample_input_fn("run", weight_column="weight"))
    """

    def input_fn() -> tf.data.Dataset:
        prepared = Prepared(job_dir)
        schema = prepared.require_manifest().table
        sample = prepared.read_sample()
        features = raw_columns(schema, sample) | {weight_column: sample_weights(schema, sample)}
        labels = schema.eval_task.truth(sample).astype(schema.head.label_dtypes[1])
        graph = weakref.ref(tf.compat.v1.get_default_graph())

        def check() -> None:  # When the first batch is read, and so after the model_fn has run.
            if not np.ptp(sample[WEIGHT].to_numpy()) or (graph_in_use := graph()) is None:
                return
            if _ignores_feature(graph_in_use, list(features), weight_column):
                raise JobError(
                    f"The model_fn ignores the feature {weight_column!r}, so its metrics on the "
                    "sample would be biased. Pass it as their weights, or as a canned "
                    "Estimator's weight_column."
                )

        return _batched_dataset(features, labels, batch_size, check)

    return input_fn
