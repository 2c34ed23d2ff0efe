"""Gives each trainer its own share of a user's training input, from where it last stopped."""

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
from estrata.lifecycle.training import configs, graphs, identity, rereading

InputFn = Callable[..., Any]
_UNREADABLE = "unreadable"


class ResumePoint(NamedTuple):
    """Passed as `resume_point` to an `input_fn` that can seek, in place of skipping batches.

    `batches` is how many this trainer had read. If the number of trainers has changed since,
    it is a safe share of what all had read, and `exact` is false.
    """

    global_step: int = 0
    batches: int = 0
    exact: bool = True


def accepts(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def call_with_accepted(function: Callable[..., Any], **offered: Any) -> Any:
    """Passes the arguments that a function names, leaving those that a `partial` has bound."""
    bound = getattr(function, "keywords", {})
    return function(**{k: v for k, v in offered.items() if accepts(function, k) and k not in bound})


def in_order(dataset: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    options.deterministic = True
    return dataset.with_options(options)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds what is built meanwhile, unless the user has seeded the graph or now does."""
    graph = tf.compat.v1.get_default_graph()
    is_unseeded = graph.seed is None
    if is_unseeded:
        graph.seed = seed
    try:
        yield
    finally:
        if is_unseeded and graph.seed == seed:
            graph.seed = None


class Discards:
    """Shards and skips an input that is only tensors, by reading the unwanted batches."""

    def __init__(self, batch: Any, first: int, between: int) -> None:
        self._read = tf.group(graphs.tensors_in(batch))
        self._due = first
        self._between = between

    def before_step(self, session: tf.compat.v1.Session) -> None:
        with contextlib.suppress(tf.errors.OutOfRangeError):  # The step itself will meet the end.
            for _ in range(self._due):
                session.run(self._read)
        self._due = self._between


def _saves_iterator() -> bool:
    saved = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS)
    return any("Iterator" in type(saveable).__name__ for saveable in saved)


class TrainingInput:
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
        # The step at which the input last began at its first row. Each such pass shuffles afresh.
        self.since = 0
        # An input_fn whose data is guarded in some other way may name itself.
        self._identity: str | None = getattr(spec.input_fn, "estrata_identity", None)
        self._names_itself = self._identity is not None
        self._identify_evaluation = identify_evaluation
        saver = tf.data.experimental.CheckpointInputPipelineHook
        self._keeps_own_place = any(isinstance(hook, saver) for hook in spec.hooks)

    def build_whole(self) -> Any:
        """The input as a lone trainer sees it."""
        config = configs.lone_config(self.config)
        lone = TrainingInput(self._estimator, self._spec, config, Cluster())
        return lone._call(tf.distribute.InputContext(), ResumePoint())

    def identify(self) -> str:
        """Of the whole input, so that any role can tell, and of what the call evaluates."""
        try:
            self._identity = self._identity or identity.identify(self.input_fn, self.build_whole)
        except Exception:  # It needs its cluster; any other error comes again in training.
            self._identity = identities.unverifiable(_UNREADABLE)
        if self._names_itself or identities.is_unverifiable(self._identity):
            return self._identity
        return identities.with_evaluation(self._identity, self._evaluation_identity)

    @functools.cached_property
    def _evaluation_identity(self) -> str:
        try:
            return self._identify_evaluation()
        except Exception:  # It comes again in the evaluation.
            return identities.unverifiable(_UNREADABLE)

    def _call(self, context: tf.distribute.InputContext, resume: ResumePoint, salt: int = 0) -> Any:
        # Shares are disjoint, and a restart finds its place, only if all shuffle alike.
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
    ) -> tuple[Any, Discards | None]:
        count = len(self.cluster.trainers)
        index = self.cluster.trainer_index
        # Trainers that may all be reading every row should at least differ in their order.
        salt = index if self.fingerprint == _UNREADABLE else 0
        seeks = accepts(self.input_fn, "resume_point")
        own_context = context or tf.distribute.InputContext(count, index, count)
        call = functools.partial(self._call, own_context, resume, salt)
        if self._identity is None and count == 1 and not (context or seeks):
            # Saves a second call of the input_fn, which may be slow or have effects.
            result, self._identity = identity.call_and_identify(self.input_fn, call)
        else:
            result = call()
        skipped = 0 if seeks or self._keeps_own_place or _saves_iterator() else resume.batches
        stride, offset = (count, index) if shard else (1, 0)
        if not isinstance(result, tf.data.Dataset):
            return result, Discards(result, skipped * stride + offset, stride - 1)
        result = in_order(result.shard(count, index)) if shard else result
        return result.skip(skipped) if skipped else result, None

    def _first_batch(
        self, build: Callable[[], tuple[Any, Discards | None]]
    ) -> list[np.ndarray] | None:
        """Reads in a graph of its own."""
        with tf.Graph().as_default() as graph, identity.random_state_kept():
            graph.seed = self.config.tf_random_seed
            tf.compat.v1.train.create_global_step()
            (batch, discards), start, values = build(), [], None
            if isinstance(batch, tf.data.Dataset):
                iterator = tf.compat.v1.data.make_initializable_iterator(in_order(batch))
                batch, start = iterator.get_next(), [iterator.initializer]
            proto = configs.reading_config(self.config)
            # This session absorbs the error that ends the input.
            with tf.compat.v1.train.SingularMonitoredSession(config=proto) as session:
                session.run(start)
                if discards:
                    discards.before_step(session)
                values = session.run(graphs.tensors_in(batch))
            return values

    def first_batch(self) -> list[np.ndarray] | None:
        """The first batch that a lone trainer would get."""
        return self._first_batch(
            lambda: (self._call(tf.distribute.InputContext(), ResumePoint()), None)
        )

    def ends_at(self, shard: bool, resume: ResumePoint) -> bool:
        with contextlib.suppress(tf.errors.FailedPreconditionError):
            return self._first_batch(lambda: self.build(shard, resume)) is None
        return False

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """Equal on all trainers only if all would read the same rows, and so need sharding.

        An `input_fn` that picks its own share, by whatever means, must not be sharded again.
        """
        if len(self.cluster.trainers) == 1 or accepts(self.input_fn, "input_context"):
            return None
        try:
            batch = self.first_batch()
        except (tf.errors.FailedPreconditionError, tf.errors.InvalidArgumentError):
            return _UNREADABLE  # It needs one of the user's hooks to start it or feed it.
        return None if batch is None else rereading.digest(batch)


def needs_sharding(fingerprints: Sequence[str | None]) -> bool:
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
