"""Gives each trainer its own shard of the training input, starting where it last stopped."""

import contextlib
import copy
import functools
import inspect
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata.errors import ModelError
from estrata.lifecycle.cluster import Cluster
from estrata.lifecycle.coordination import identities
from estrata.lifecycle.training import configs, graphs, identity, input_graph, rereading

_UNREADABLE = "unreadable"


class ResumePoint(NamedTuple):
    """Passed as `resume_point` to an `input_fn` that can seek, so that no batch is skipped.

    `batches` is how many this trainer had read. If the number of trainers has changed since, it is
    a lower bound that loses no row, and `exact` is false.
    """

    global_step: int = 0
    batches: int = 0
    exact: bool = True


def accepts(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def call_with_accepted(function: Callable[..., Any], **offered: Any) -> Any:
    """Calls a function with the arguments that it declares, except those bound by a `partial`."""
    bound = getattr(function, "keywords", {})
    return function(**{k: v for k, v in offered.items() if accepts(function, k) and k not in bound})


def in_order(dataset: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    options.deterministic = True
    return dataset.with_options(options)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Sets the graph's seed within the block, unless the user sets one before it or inside it."""
    graph = tf.compat.v1.get_default_graph()
    is_unseeded = graph.seed is None
    if is_unseeded:
        graph.seed = seed
    try:
        yield
    finally:
        if is_unseeded and graph.seed == seed:
            graph.seed = None


class BatchSkipper:
    """Shards and skips an input that is not a `Dataset`, by reading batches and dropping them."""

    def __init__(self, batch: Any, first: int, between: int) -> None:
        self._read = tf.group(graphs.tensors_in(batch))
        self._next_count = first
        self._between = between

    def before_step(self, session: tf.compat.v1.Session) -> None:
        # At the end of the input, the training step will raise this error again.
        with contextlib.suppress(tf.errors.OutOfRangeError):
            for _ in range(self._next_count):
                session.run(self._read)
        self._next_count = self._between


def _saves_iterator() -> bool:
    saved = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS)
    return any("Iterator" in type(saveable).__name__ for saveable in saved)


class TrainingInput:
    """The `input_fn` of a `TrainSpec`, as one trainer of a cluster calls it."""

    def __init__(
        self,
        estimator: tf.estimator.Estimator,
        spec: tf.estimator.TrainSpec,
        config: tf.estimator.RunConfig,
        cluster: Cluster,
        identify_evaluation: Callable[[], str] = str,
        seeds: bool = True,
    ) -> None:
        self._seeds = seeds
        self.input_fn, self.config, self.cluster = spec.input_fn, config, cluster
        self._estimator, self._spec = estimator, spec
        # The step at which the input last started from its first row. It varies the shuffle.
        self.since = 0
        # An input_fn may supply its own identity, if it checks its data in another way.
        self._identity: str | None = getattr(spec.input_fn, "estrata_identity", None)
        self._has_own_identity = self._identity is not None
        self._identify_evaluation = identify_evaluation
        saver = tf.data.experimental.CheckpointInputPipelineHook
        self._saves_own_position = any(isinstance(hook, saver) for hook in spec.hooks)

    def build_full(self) -> Any:
        """Builds the unsharded input, as a single trainer would see it."""
        config = configs.standalone_config(self.config)
        lone = TrainingInput(self._estimator, self._spec, config, Cluster())
        return lone._call(tf.distribute.InputContext(), ResumePoint())

    def identify(self) -> str:
        """The identity of the unsharded input, the same in every role, and of the evaluations."""
        try:
            self._identity = self._identity or identity.identify(self.input_fn, self.build_full)
        except Exception:  # The input may need its cluster. Other errors recur in training.
            self._identity = identities.unverifiable(_UNREADABLE)
        if self._has_own_identity or identities.is_unverifiable(self._identity):
            return self._identity
        return identities.with_evaluation(self._identity, self._evaluation_identity)

    @functools.cached_property
    def _evaluation_identity(self) -> str:
        try:
            return self._identify_evaluation()
        except Exception:  # The error recurs in the evaluation.
            return identities.unverifiable(_UNREADABLE)

    def _call(self, context: tf.distribute.InputContext, resume: ResumePoint, salt: int = 0) -> Any:
        # Shards are disjoint, and a restart finds its position, only if all use the same seed.
        name = os.path.basename(self.config.model_dir.rstrip("/"))
        name += f"/{self.since}" if self.since else ""

        def with_params(params: Any) -> Any:
            return call_with_accepted(
                self.input_fn,
                mode=tf.estimator.ModeKeys.TRAIN,
                params=params,
                config=copy.deepcopy(self.config),
                input_context=context,
                resume_point=resume,
            )

        with seeded(zlib.crc32(name.encode(), salt)) if self._seeds else contextlib.nullcontext():
            # A TPUEstimator adds to the params here.
            return self._estimator._call_input_fn(with_params, tf.estimator.ModeKeys.TRAIN)

    def build(
        self, shard: bool, resume: ResumePoint, context: tf.distribute.InputContext | None = None
    ) -> tuple[Any, BatchSkipper | None]:
        """Builds this trainer's input. Unless it is a `Dataset`, it comes with a `BatchSkipper`."""
        count = len(self.cluster.trainers)
        index = self.cluster.trainer_index
        # Trainers that may all be reading every row should at least differ in their order.
        salt = index if self.fingerprint == _UNREADABLE else 0
        seeks = accepts(self.input_fn, "resume_point")
        input_context = context or tf.distribute.InputContext(count, index, count)
        call = functools.partial(self._call, input_context, resume, salt)
        if self._identity is None and count == 1 and not (context or seeks):
            # Saves a second call of the input_fn, which may be slow or have effects.
            result, self._identity = identity.call_and_identify(self.input_fn, call)
        else:
            result = call()
        skipped = 0 if seeks or self._saves_own_position or _saves_iterator() else resume.batches
        stride, offset = (count, index) if shard else (1, 0)
        if not isinstance(result, tf.data.Dataset):
            return result, BatchSkipper(result, skipped * stride + offset, stride - 1)
        result = in_order(result.shard(count, index)) if shard else result
        return result.skip(skipped) if skipped else result, None

    def _first_batch(
        self, build: Callable[[], tuple[Any, BatchSkipper | None]]
    ) -> list[np.ndarray] | None:
        """Reads one batch in a separate graph. Returns None if the input is empty."""
        with input_graph.scratch_graph() as graph:
            graph.seed = self.config.tf_random_seed
            (batch, discards), start, values = build(), [], None
            if isinstance(batch, tf.data.Dataset):
                iterator = tf.compat.v1.data.make_initializable_iterator(in_order(batch))
                batch, start = iterator.get_next(), [iterator.initializer]
            # The input may name a GPU that the machine lacks.
            proto = tf.compat.v1.ConfigProto(allow_soft_placement=True)
            if given := self.config.session_config:
                proto.device_count.update(given.device_count)
                proto.gpu_options.CopyFrom(given.gpu_options)
            # This session absorbs the error that ends the input.
            with tf.compat.v1.train.SingularMonitoredSession(config=proto) as session:
                session.run(start)
                if discards:
                    discards.before_step(session)
                values = session.run(graphs.tensors_in(batch))
            return values

    def first_batch(self) -> list[np.ndarray] | None:
        """The first batch that a lone trainer would get."""
        context = tf.distribute.InputContext()
        return self._first_batch(lambda: (self._call(context, ResumePoint()), None))

    def ends_at(self, shard: bool, resume: ResumePoint) -> bool:
        with contextlib.suppress(tf.errors.FailedPreconditionError):
            return self._first_batch(lambda: self.build(shard, resume)) is None
        return False

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """A digest of this trainer's first batch, or None if the input needs no sharding.

        Trainers with equal digests would read the same rows. An `input_fn` that picks its own
        shard, by whatever means, gives different digests, and must not be sharded again.
        """
        if len(self.cluster.trainers) == 1 or accepts(self.input_fn, "input_context"):
            return None
        try:
            batch = self.first_batch()
        except (tf.errors.FailedPreconditionError, tf.errors.InvalidArgumentError):
            return _UNREADABLE  # The input needs one of the user's hooks to start or feed it.
        return None if batch is None else rereading.digest(batch)


def needs_sharding(fingerprints: Sequence[str | None]) -> bool:
    """Whether every trainer would read the same rows, given each one's `fingerprint`."""
    if _UNREADABLE in fingerprints:
        tf.get_logger().warning(
            "The input needs a hook to start, so estrata cannot shard it. Return a "
            "tf.data.Dataset, or take input_context."
        )
        return False
    known = [fingerprint for fingerprint in fingerprints if fingerprint]
    if len(known) == len(fingerprints) and len(set(known)) == 1:
        return True
    if len(set(known)) < len(known):
        raise ModelError(
            "Some trainers would read the same rows, and others not. If the input_fn shards by "
            "TF_CONFIG, have it take input_context instead: the chief is a trainer too."
        )
    return False
