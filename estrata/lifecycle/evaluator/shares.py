"""An evaluation in shares, one for each process, whose sums merge into one process's metrics."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.errors import ModelError
from estrata.lifecycle.coordination import reports
from estrata.lifecycle.evaluator.accumulators import (
    CHECKSUM,
    ROW_LOSSES,
    ROWS,
    TOPS,
    Totals,
    checksum,
    pooled_loss,
    rebatched,
)
from estrata.lifecycle.evaluator.eval_steps import MOST_BATCHES_OF_DOUBT, is_default
from estrata.lifecycle.evaluator.passes import EvaluationCancelledError, Pass, with_context
from estrata.lifecycle.training import graphs, inputs

Record = dict[str, Any]
_SEED = 1
# A sample is small, and one process reads it about as soon as the others could start.
_NEEDLESS = ""
NOT_NEEDED: Record = {"refused": _NEEDLESS}


class UnshareableError(Exception):
    """Shares would not add up to what one process finds. The message says why."""


class Plan(NamedTuple):
    """Who takes each share, of which of the last passes, and where they leave their sums."""

    folder: str
    members: list[str]
    places: list[int]

    def _path(self, place: int, share: int | str) -> str:
        return os.path.join(self.folder, f"{place}-{share}.json")

    def is_done(self, place: int, share: int) -> bool:
        found = {os.path.join(self.folder, name) for name in storage.list_folder(self.folder)}
        return bool(found & {self._path(place, share), self._path(place, "refused")})

    def record(self, place: int, share: int, record: Record) -> None:
        storage.write_json(self._path(place, "refused" if "refused" in record else share), record)

    def records(self, place: int) -> list[Record]:
        if refusal := storage.read_json(self._path(place, "refused")):
            return [refusal]
        found = [storage.read_json(self._path(place, n)) for n in range(len(self.members))]
        return found if all(found) else []


class Share(Pass):
    is_reported = False
    with_checksum = True

    def __init__(
        self, spec: tf.estimator.EvalSpec, keep_going: Callable[[], None], index: int, count: int
    ) -> None:
        super().__init__(spec, keep_going)
        self._index, self._count = index, count
        # One replica, so that a batch size worked out from the context stays as it is.
        self.input_fn = with_context(spec.input_fn, tf.distribute.InputContext(count, index, 1))
        self._picks_its_share = self.input_fn is not spec.input_fn
        self._largest_batch = 0.0

    def record(self, estimator: tf.estimator.Estimator, checkpoint_path: str) -> Record:
        """This share's sums, or the reason why the evaluation cannot be shared."""
        try:
            sums: Record = self.run(estimator, checkpoint_path)
        except EvaluationCancelledError:
            raise
        except UnshareableError as error:
            return {"refused": str(error)}
        except Exception as error:  # If it is the user's, the unshared evaluation raises it again.
            return {"refused": f"a share failed with {type(error).__name__}: {error}"[:500]}
        return sums

    def read(self, call_input_fn: Callable[[], Any]) -> Any:
        try:
            with inputs.seeded(_SEED):  # So that every process shuffles alike.
                batches = super().read(call_input_fn)
        except ModelError:  # The one process raises it.
            raise UnshareableError(_NEEDLESS) from None
        if self.reading:
            raise UnshareableError(_NEEDLESS)
        if self._picks_its_share:
            return batches
        if not isinstance(batches, tf.data.Dataset):
            raise UnshareableError("its input_fn returns no Dataset, and takes no input_context")
        if self.steps is not None and not is_default(self.spec):
            batches, self.steps = batches.take(self.steps), None
        local = [tf.compat.v1.GraphKeys.LOCAL_VARIABLES]
        self._whole = tf.compat.v1.Variable(
            np.int64(0), trainable=False, collections=local, use_resource=True
        )

        @tf.autograph.experimental.do_not_convert
        def noted(*batch: Any) -> Any:
            self._whole.assign_add(checksum(batch))
            return batch if len(batch) > 1 else batch[0]

        return inputs.in_order(batches.map(noted).shard(self._count, self._index).prefetch(1))

    def consume(self, monitored: Any) -> None:
        if self.steps is not None:
            raise UnshareableError("`steps` ends it before its input does")
        if self._picks_its_share and graphs.has_fixed_rows(self.batch[:2]):
            raise UnshareableError("each share would drop its last, short batch")
        if metrics := self.sums.not_sums:
            raise UnshareableError(f"these metrics are not sums over rows: {', '.join(metrics)}")
        if self._picks_its_share and (metrics := self.sums.means_over_batches):
            raise UnshareableError(f"these metrics depend on the batches: {', '.join(metrics)}")
        while not monitored.should_stop():
            self._largest_batch = max(self._largest_batch, self.step(monitored))
            if self.extent == "unknown" and self.batches * self._count >= MOST_BATCHES_OF_DOUBT:
                raise UnshareableError("its input may be endless; steps=None says that it is not")
        raise UnshareableError("a hook ends it before its input does")

    def finish(self) -> Record:
        return {
            "totals": {name: x.tolist() for name, x in self.sums.totals(self.session).items()},
            "whole": None if self._picks_its_share else int(self.session.run(self._whole)),
            "batch": float(self._largest_batch),
        }


def _merged(records: Sequence[Record]) -> Totals:
    if "refused" in records[0]:
        raise UnshareableError(records[0]["refused"])
    shares = [record["totals"] for record in records]
    if any(share.keys() != shares[0].keys() for share in shares):
        raise UnshareableError("the model_fn builds other metrics in each process")
    totals = {name: np.sum([share[name] for share in shares], 0) for name in shares[0]}
    if not totals[ROWS].item():
        raise UnshareableError("no share has a row")
    if records[0]["whole"] is not None:
        if any(record["whole"] != totals[CHECKSUM].item() for record in records):
            raise UnshareableError("its input comes in another order, or differs, in each process")
        return totals
    checksums = [share[CHECKSUM][0] for share in shares if share[ROWS][0]]
    if len(set(checksums)) < len(checksums):
        raise UnshareableError("its input_fn gives the same rows for different input_contexts")
    mean_loss = totals[ROW_LOSSES].item() / totals[ROWS].item()
    if TOPS in totals and not np.isclose(pooled_loss(totals), mean_loss, 1e-6, 0, equal_nan=True):
        raise UnshareableError("its loss is a weighted mean, which depends on the batches")
    # Each share ends in a short batch, where one process would have only one.
    return rebatched(totals, np.ceil(totals[ROWS] / max(record["batch"] for record in records)))


class _Merge(Pass):
    """Gives the metrics of the shares' sums. It reads no row, so the user's hooks have no part."""

    def __init__(self, spec: tf.estimator.EvalSpec, totals: Totals) -> None:
        super().__init__(spec, lambda: None)
        self._totals = totals

    def hooks(self, of_the_user: list[Any]) -> list[Any]:
        return [self]

    def consume(self, monitored: Any) -> None:
        pass

    def finish(self) -> dict[str, Any]:
        return self.sums.values(self.session, self._totals)


def merging(spec: tf.estimator.EvalSpec, records: Sequence[Record]) -> Pass | None:
    """The pass that merges shares, unless there are none or they would not add up."""
    try:
        return _Merge(spec, _merged(records)) if records else None
    except UnshareableError as error:
        if str(error) != _NEEDLESS:
            reports.warn_once(f"One process computes the evaluation, because {error}.")
        return None
