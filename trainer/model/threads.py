"""How a job's step uses a machine's cores.

A small matrix product is faster on one thread than split over several. So a single trainer of the
built-in model splits its batch into parts, and runs each part's forward and backward pass on its
own thread.
"""

import contextlib
import itertools
import os

import tensorflow as tf

from trainer.data.schema import Schema
from trainer.model.plan import TrainingPlan
from trainer.settings import Job

# Maps a minimum of batch size * members to the number of parts.
_PARTS = {8192: 8, 2048: 4, 256: 2}
_MIN_PART_ROWS = 32
_HEAD_START = 32  # The last part gets this many more rows, counted over all members.
_SHARED_MULTIPLICATIONS = 2**24  # A smaller matrix product runs on one thread.
_THREADED_BATCH = 1024  # The batch size from which a user's model_fn gets several threads.


def is_single_trainer(config: tf.estimator.RunConfig) -> bool:
    return bool(config.is_chief and config.num_worker_replicas == 1 and not config.num_ps_replicas)


def batch_part_sizes(plan: TrainingPlan, config: tf.estimator.RunConfig) -> tuple[int, ...]:
    """Returns the size of each part, or () if the batch is not split.

    The sizes do not depend on the number of cores, so the trained weights do not either.
    """
    if not is_single_trainer(config) or tf.config.list_physical_devices("GPU"):
        return ()
    size = plan.batch_size
    count = next((n for min_rows, n in _PARTS.items() if size * plan.members >= min_rows), 1)
    count = min(count, size // _MIN_PART_ROWS)
    if count < 2:
        return ()
    # The last part stays on the step's own thread, and so starts before the others have woken.
    others = [(size - _HEAD_START // plan.members) // count] * (count - 1)
    return *others, size - sum(others)


def session_config(
    job: Job, plan: TrainingPlan, config: tf.estimator.RunConfig
) -> tf.compat.v1.ConfigProto:
    proto = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    proto.graph_options.rewrite_options.meta_optimizer_iterations = 1
    if job.model.model_fn:
        is_threaded = plan.batch_size >= _THREADED_BATCH
    else:
        is_threaded = min(len(batch_part_sizes(plan, config)), len(os.sched_getaffinity(0))) > 1
    # A small, unsplit step has no parallel ops, so it runs best on the caller's thread (-1).
    proto.inter_op_parallelism_threads = 0 if is_threaded else -1
    return proto


def keep_small_products_on_one_thread(job: Job, plan: TrainingPlan, schema: Schema) -> None:
    """Sets the intra-op threads of the process. A session cannot: the first op creates the pool."""
    widths = [schema.cells_per_row * plan.embedding_size, *plan.hidden_units]
    largest = max((m * n for m, n in itertools.pairwise(widths)), default=0)
    if not job.model.model_fn and min(plan.batch_size, 512) * largest < _SHARED_MULTIPLICATIONS:
        with contextlib.suppress(RuntimeError):  # An engine's worker may have run ops already.
            tf.config.threading.set_intra_op_parallelism_threads(1)
