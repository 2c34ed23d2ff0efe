"""Divides an evaluation into shares, one for each process, and merges their sums."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.errors import ModelError
from estrata.lifecycle.coordination import reports
from estrata.lifecycle.evaluator import accumulators, passes
from estrata.lifecycle.evaluator.accumulators import CHECKSUM, NUMERATORS, ROW_LOSSES, ROWS, Totals
from estrata.lifecycle.evaluator.passes import EvaluationCancelledError, EvaluationPass
from estrata.lifecycle.training import graphs, inputs

ShareResult = dict[str, Any]
_SEED = 1
# The reason for not sharing when there is nothing to warn of, as with a sample, which is small.
_NO_WARNING = ""
NOT_NEEDED: ShareResult = {"refused": _NO_WARNING}


class UnshareableError(Exception):
    """The shares' sums would differ from one process's result. The message says why."""


class SharingPlan(NamedTuple):
    """How the chief has divided the last evaluations.

    Attributes:
        folder: Where each process writes its sums.
        members: The id of the process that takes each share.
        spec_indices: The indices of the `EvalSpec`s that are shared.
    """

    folder: str
    members: list[str]
    spec_indices: list[int]

    def _path(self, spec_index: int, share: int | str) -> str:
        return os.path.join(self.folder, f"{spec_index}-{share}.json")

    def is_done(self, spec_index: int, share: int) -> bool:
        written = {os.path.join(self.folder, name) for name in storage.list_folder(self.folder)}
        return bool(written & {self._path(spec_index, share), self._path(spec_index, "refused")})

    def write(self, spec_index: int, share: int, record: ShareResult) -> None:
        name = "refused" if "refused" in record else share
        storage.write_json(self._path(spec_index, name), record)

    def read(self, spec_index: int) -> list[ShareResult]:
        """Returns every share's sums, or just a refusal to share. Empty if a share is not done."""
        if refusal := storage.read_json(self._path(spec_index, "refused")):
            return [refusal]
        results = [storage.read_json(self._path(spec_index, n)) for n in range(len(self.members))]
        return results if all(results) else []


class SharePass(EvaluationPass):
    """Evaluates share `index` of `count`: by the input's own sharding, or every nth batch."""

    is_reported = False
    with_checksum = True

    def __init__(
        self,
        spec: tf.estimator.EvalSpec,
        check_cancelled: Callable[[], None],
        index: int,
        count: int,
    ) -> None:
        super().__init__(spec, check_cancelled)
        self._index, self._count = index, count
        # One replica, so that a batch size worked out from the context stays as it is.
        context = tf.distribute.InputContext(count, index, 1)
        self.input_fn = passes.with_input_context(spec.input_fn, context)
        self._shards_itself = self.input_fn is not spec.input_fn
        self._largest_batch = 0.0

    def record(self, estimator: tf.estimator.Estimator, checkpoint_path: str) -> ShareResult:
        """This share's sums, or the reason why the evaluation cannot be shared."""
        try:
            return dict(self.run(estimator, checkpoint_path))
        except EvaluationCancelledError:
            raise
        except UnshareableError as error:
            return {"refused": str(error)}
        except Exception as error:  # The unshared evaluation will raise a user's error again.
            return {"refused": f"a share failed with {type(error).__name__}: {error}"[:500]}

    def call_input_fn(self, original: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with inputs.seeded(_SEED):  # So that every process shuffles the same way.
                batches = super().call_input_fn(original, *arguments)
        except ModelError:  # The unshared evaluation raises it again.
            raise UnshareableError(_NO_WARNING) from None
        if self.sample_reader:
            raise UnshareableError(_NO_WARNING)
        if self._shards_itself:
            return batches
        if not isinstance(batches, tf.data.Dataset):
            raise UnshareableError("its input_fn returns no Dataset, and takes no input_context")
        if self.steps is not None and not passes.has_default_steps(self.spec):
            batches, self.steps = batches.take(self.steps), None
        local = [tf.compat.v1.GraphKeys.LOCAL_VARIABLES]
        # Covers all the batches, to check that every process sees the same input.
        self._input_checksum = tf.compat.v1.Variable(
            np.int64(0), trainable=False, collections=local, use_resource=True
        )

        @tf.autograph.experimental.do_not_convert
        def add_to_checksum(*batch: Any) -> Any:
            self._input_checksum.assign_add(accumulators.checksum(batch))
            return batch if len(batch) > 1 else batch[0]

        share = batches.map(add_to_checksum).shard(self._count, self._index)
        return inputs.in_order(share.prefetch(1))

    def consume(self, monitored: Any) -> None:
        if self.steps is not None:
            raise UnshareableError("`steps` ends it before its input does")
        if self._shards_itself and graphs.has_fixed_rows(self.batch[:2]):
            raise UnshareableError("each share would drop its last, short batch")
        if metrics := self.sums.not_sums:
            raise UnshareableError(f"these metrics are not sums over rows: {', '.join(metrics)}")
        if self._shards_itself and (metrics := self.sums.means_over_batches):
            raise UnshareableError(f"these metrics depend on the batches: {', '.join(metrics)}")
        while not monitored.should_stop():
            self._largest_batch = max(self._largest_batch, self.step(monitored))
            is_long = self.batches * self._count >= passes.MAX_BATCHES_IF_UNKNOWN
            if is_long and self.input_length == "unknown":
                raise UnshareableError("its input may be endless; steps=None says that it is not")
        raise UnshareableError("a hook ends it before its input does")

    def finish(self) -> ShareResult:
        checksum = None if self._shards_itself else int(self.session.run(self._input_checksum))
        return {
            "totals": {name: x.tolist() for name, x in self.sums.totals(self.session).items()},
            "input_checksum": checksum,
            "largest_batch": float(self._largest_batch),
        }


def _merge_totals(records: Sequence[ShareResult]) -> Totals:
    if "refused" in records[0]:
        raise UnshareableError(records[0]["refused"])
    shares = [record["totals"] for record in records]
    if any(share.keys() != shares[0].keys() for share in shares):
        raise UnshareableError("the model_fn builds different metrics in each process")
    totals = {name: np.sum([share[name] for share in shares], 0) for name in shares[0]}
    if not totals[ROWS].item():
        raise UnshareableError("no share has a row")
    if records[0]["input_checksum"] is not None:
        if any(record["input_checksum"] != totals[CHECKSUM].item() for record in records):
            raise UnshareableError("its input comes in another order, or differs, in each process")
        return totals
    checksums = [share[CHECKSUM][0] for share in shares if share[ROWS][0]]
    if len(set(checksums)) < len(checksums):
        raise UnshareableError("its input_fn gives the same rows for different input_contexts")
    if NUMERATORS in totals:
        mean_loss = totals[ROW_LOSSES].item() / totals[ROWS].item()
        if not np.isclose(accumulators.pooled_loss(totals), mean_loss, 1e-6, 0, equal_nan=True):
            raise UnshareableError("its loss is a weighted mean, which depends on the batches")
    # Each share ends in a short batch, where one process would have only one.
    batch_size = max(record["largest_batch"] for record in records)
    return accumulators.rebatched(totals, np.ceil(totals[ROWS] / batch_size))


class _MergePass(EvaluationPass):
    """Turns the shares' sums into metrics. It reads no row, so it runs no hook of the user's."""

    def __init__(self, spec: tf.estimator.EvalSpec, totals: Totals) -> None:
        super().__init__(spec, lambda: None)
        self._totals = totals

    def hooks(self, user_hooks: list[Any]) -> list[Any]:
        return [self]

    def consume(self, monitored: Any) -> None:
        pass

    def finish(self) -> dict[str, Any]:
        return self.sums.values(self.session, self._totals)


def merge_pass(
    spec: tf.estimator.EvalSpec, records: Sequence[ShareResult]
) -> EvaluationPass | None:
    """The pass that merges shares, unless there are none or they would not add up."""
    try:
        return _MergePass(spec, _merge_totals(records)) if records else None
    except UnshareableError as error:
        if str(error) != _NO_WARNING:
            reports.warn_once(f"One process computes the evaluation, because {error}.")
        return None
