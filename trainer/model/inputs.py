"""The input_fns: encoded blocks of steps for training, and the raw sample for evaluation."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from estrata.training.inputs import ResumePoint
from serving.columns import as_input
from trainer.data import stored
from trainer.data.manifest import WEIGHT, Manifest, Prepared, read_parquet
from trainer.data.schema import Schema
from trainer.kinds.column import LISTS, Bag
from trainer.model.batches import Batches, Share
from trainer.model.encoding import Columns, as_arrays
from trainer.model.plan import Plan

Prepare = Callable[[Columns, tf.Tensor, tf.Tensor, tf.Tensor], Any]


def array_specs(schema: Schema) -> tuple[Any, ...]:
    """Those of what `as_arrays` gives."""
    dtype = stored.record_type(schema)
    bag = Bag(tf.TensorSpec([None], tf.int32), tf.TensorSpec([None], tf.int32))
    return (
        tf.TensorSpec([*dtype["numbers"].shape, None], tf.float64),
        tf.TensorSpec([*dtype["codes"].shape, None], tf.int32),
        tf.TensorSpec([None, *dtype["arrays"].shape], tf.float32),
        tuple(bag for _ in schema.in_form(LISTS)),
        tf.TensorSpec([None, *dtype["labels"].shape], tf.float64),
    )


def validation_arrays(prepared: Prepared, manifest: Manifest) -> tuple[Any, ...]:
    """Those of `as_arrays`, and then the weights."""
    dtype = stored.record_type(manifest.table)
    rows = stored.Stored.read(prepared.shard(-1), dtype, 0, manifest.rows.validation)
    return *as_arrays(rows), stored.weights_of(rows.records)


def _training_weights(records: np.ndarray, plan: Plan) -> np.ndarray:
    """With folds, each row has one for every member."""
    weights = stored.weights_of(records)
    if not plan.has_folds:
        return weights
    return weights[:, None] * ~stored.held_out_of(records, plan.members)


def training_input_fn(
    prepared: Prepared, manifest: Manifest, plan: Plan, finish: Prepare
) -> Callable[..., tf.data.Dataset]:
    """`finish` is given a block's rows, labels and weights, and its [steps, lanes] tickets."""
    weights = tf.TensorSpec([None, plan.members] if plan.has_folds else [None], tf.float32)
    signature = (*array_specs(manifest.table), weights)

    def input_fn(
        config: tf.estimator.RunConfig,
        input_context: tf.distribute.InputContext,
        resume_point: ResumePoint,
    ) -> tf.data.Dataset:
        share = Share(
            input_context.input_pipeline_id,
            input_context.num_input_pipelines,
            not config.num_ps_replicas,
        )
        batches = Batches(prepared, manifest, plan, share)
        if share.synchronous:
            first_step = resume_point.global_step
        elif resume_point.exact:
            first_step = resume_point.batches * plan.steps_per_run
        else:
            first_step = resume_point.global_step // share.trainers

        def blocks() -> Iterator[tuple[Any, ...]]:
            for block in batches.blocks(first_step):
                weights = _training_weights(block.rows.records, plan)
                yield (*as_arrays(block.rows), weights, block.tickets)

        tickets = tf.TensorSpec([None, batches.lanes], tf.uint32)
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        dataset = tf.data.Dataset.from_generator(blocks, output_signature=(*signature, tickets))
        # The encoding has no Python control flow for AutoGraph to convert, slowly.
        encode = tf.autograph.experimental.do_not_convert(
            lambda *parts: finish(Columns(*parts[:-3]), *parts[-3:])
        )
        return dataset.map(encode).prefetch(2).with_options(options)

    # The job folder refuses other data, and converts positions when the settings change.
    vars(input_fn)["estrata_identity"] = "prepared"
    return input_fn


def raw_columns(schema: Schema, rows: pa.Table) -> dict[str, np.ndarray]:
    """The features as a client would send them."""
    return {
        column.name: as_input(column.name, rows.column(column.name), column.served_as, column.shape)
        for column in schema.features
    }


def sample_weights(schema: Schema, sample: pa.Table) -> np.ndarray:
    return np.asarray(sample[WEIGHT].to_numpy() * schema.row_weights(sample))


def sample_input_fn(
    job_dir: str, batch_size: int = 4096, weight_column: str = WEIGHT
) -> Callable[[], tf.data.Dataset]:
    """An input_fn over a prepared job's evaluation sample, for any Estimator.

    Features are the raw columns by name: float64 numbers with NaN for the missing, and otherwise
    strings with "" for the missing. `weight_column` holds the number of evaluation rows that each
    row stands for, times its `data.weight`; metrics that ignore it are biased.
    Labels are [rows, labels]: float64 values,
    or int64 positions in the sorted classes.
    """

    def input_fn() -> tf.data.Dataset:
        prepared = Prepared(job_dir)
        schema = prepared.require_manifest().table
        sample = read_parquet(prepared.sample_path())
        features = raw_columns(schema, sample) | {weight_column: sample_weights(schema, sample)}
        labels = schema.head.truth(sample).astype(schema.head.label_dtypes[1])
        starts = range(0, sample.num_rows, batch_size)
        return tf.data.Dataset.from_generator(
            lambda: (
                tf.nest.map_structure(lambda x, i=i: x[i : i + batch_size], (features, labels))
                for i in starts
            ),
            output_signature=tf.nest.map_structure(
                lambda x: tf.TensorSpec([None, *x.shape[1:]], tf.as_dtype(x.dtype)),
                (features, labels),
            ),
        )

    return input_fn
