"""How a job's step uses a machine's cores.

A small matrix product finishes sooner on one thread than it can be shared out. So a lone trainer of
the built-in model cuts its batch into parts, and each goes forward and back on a thread of its own.
"""

import contextlib
import itertools
import os

import tensorflow as tf

from trainer.data.schema import Schema
from trainer.model.plan import Plan
from trainer.settings import Job

# The parts for so many rows, counting each once for every member.
_PARTS = {8192: 8, 2048: 4, 256: 2}
_FEWEST_ROWS_IN_A_PART, _HEAD_START = 32, 32
_SHARED_MULTIPLICATIONS = 2**24
_THREADED_BATCH = 1024  # Of a user's model_fn.


def is_alone(config: tf.estimator.RunConfig) -> bool:
    return bool(config.is_chief and config.num_worker_replicas == 1 and not config.num_ps_replicas)


def parts_of_batch(plan: Plan, config: tf.estimator.RunConfig) -> tuple[int, ...]:
    """The rows of each, or none for a batch that stays whole.

    It does not depend on the cores, so that a run gives the same weights on any number.
    """
    if not is_alone(config) or tf.config.list_physical_devices("GPU"):
        return ()
    size = plan.batch_size
    count = next((n for least, n in _PARTS.items() if size * plan.members >= least), 1)
    count = min(count, size // _FEWEST_ROWS_IN_A_PART)
    if count < 2:
        return ()
    # The last part stays on the step's own thread, and so starts before the others have woken.
    others = [(size - _HEAD_START // plan.members) // count] * (count - 1)
    return *others, size - sum(others)


def session_config(
    job: Job, plan: Plan, config: tf.estimator.RunConfig
) -> tf.compat.v1.ConfigProto:
    proto = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    proto.graph_options.rewrite_options.meta_optimizer_iterations = 1
    if job.model.model_fn:
        is_threaded = plan.batch_size >= _THREADED_BATCH
    else:
        is_threaded = min(len(parts_of_batch(plan, config)), len(os.sched_getaffinity(0))) > 1
    # A small step in one part is a chain, which runs best on the caller's thread.
    proto.inter_op_parallelism_threads = 0 if is_threaded else -1
    return proto


def keep_small_products_on_one_thread(job: Job, plan: Plan, schema: Schema) -> None:
    """For the whole process: its first op makes the only pool, before any session can ask."""
    widths = [schema.cells_per_row * plan.embedding_size, *plan.hidden_units]
    largest = max((m * n for m, n in itertools.pairwise(widths)), default=0)
    if not job.model.model_fn and min(plan.batch_size, 512) * largest < _SHARED_MULTIPLICATIONS:
        with contextlib.suppress(RuntimeError):  # An engine's worker may have run ops already.
            tf.config.threading.set_intra_op_parallelism_threads(1)
