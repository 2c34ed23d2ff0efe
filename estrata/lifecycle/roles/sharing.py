"""Once training has ended, the trainers and the evaluator each take a share of the last evaluation.

The chief publishes a plan under the key `sharing`, and sets `shared` once every share is done.
"""

import contextlib
import functools
import itertools
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from estrata.lifecycle.cluster import CHIEF, EVALUATOR, WORKER, Role
from estrata.lifecycle.coordination.checkpoints import Checkpoint
from estrata.lifecycle.coordination.ledger import Ending, Ledger
from estrata.lifecycle.coordination.peers import Peers
from estrata.lifecycle.coordination.presence import Member
from estrata.lifecycle.evaluator.passes import EvaluationCancelledError
from estrata.lifecycle.evaluator.shares import NOT_NEEDED, SharePass, SharingPlan


class _Evaluation(Protocol):
    estimator: tf.estimator.Estimator
    spec: tf.estimator.EvalSpec

    def is_shared(self, ending: Ending) -> bool: ...


class _Evaluations(Protocol):
    """The evaluations of a `train_and_evaluate` call, or the single one of an `evaluate` call."""

    on_batch: Callable[[], None]

    @property
    def each(self) -> Sequence[_Evaluation]: ...

    def final_checkpoint(self, ending: Ending) -> Checkpoint: ...


class Sharing:
    """One role's part in a shared evaluation: the chief calls `lead`, the others `take_part`."""

    def __init__(self, evaluations: _Evaluations, peers: Peers) -> None:
        self._evaluations, self._peers = evaluations, peers
        self._ledger = Ledger(peers.model_dir)
        progress = itertools.count()
        evaluations.on_batch = lambda: peers.presence.set_state(progress=next(progress))

    def _shared_specs(self, ending: Ending) -> list[int]:
        evaluations = enumerate(self._evaluations.each)
        return [spec_index for spec_index, each in evaluations if each.is_shared(ending)]

    def supersedes(self, global_step: int, ending: Ending) -> bool:
        """Whether a running evaluation is of an old checkpoint, or is about to be shared."""
        cluster = self._peers.cluster
        has_other_roles = len(cluster.trainers) > 1 or cluster.role.type == EVALUATOR
        is_old = global_step != ending.global_step
        return is_old or (has_other_roles and bool(self._shared_specs(ending)))

    def _parse_plan(self, announced: list[Any] | None) -> SharingPlan | None:
        if not announced:
            return None
        name, members, spec_indices = announced
        return SharingPlan(self._ledger.path("scratch", name), members, spec_indices)

    def plan_of(self, chief: Member) -> SharingPlan | None:
        return self._parse_plan(chief.state.get("sharing"))

    def _evaluate_share(self, plan: SharingPlan, share: int, ending: Ending) -> None:
        checkpoint = self._evaluations.final_checkpoint(ending)
        for spec_index in plan.spec_indices:
            is_done = functools.partial(self._is_done, plan, spec_index, share, ending)
            is_known_done = self._peers.timing.throttled(is_done, polls=4)

            def check_cancelled(is_done: Callable[[], bool] = is_known_done) -> None:
                self._evaluations.on_batch()
                if is_done() or self._is_abandoned(plan):
                    raise EvaluationCancelledError

            with contextlib.suppress(EvaluationCancelledError):
                check_cancelled()
                evaluation = self._evaluations.each[spec_index]
                one_pass = SharePass(evaluation.spec, check_cancelled, share, len(plan.members))
                record = one_pass.record(evaluation.estimator, checkpoint.path)
                check_cancelled(is_done)
                plan.write(spec_index, share, record)

    def _is_done(self, plan: SharingPlan, spec_index: int, share: int, ending: Ending) -> bool:
        if plan.is_done(spec_index, share):
            return True
        # The evaluator may have been just finishing this very checkpoint when the plan was made.
        if is_unneeded := not self._evaluations.each[spec_index].is_shared(ending):
            plan.write(spec_index, share, NOT_NEEDED)
        return is_unneeded

    def _is_abandoned(self, plan: SharingPlan) -> bool:
        if self._peers.cluster.role.is_chief:
            return False
        chief = self._peers.live(Role(CHIEF))
        return chief is None or self.plan_of(chief) != plan or bool(chief.state.get("shared"))

    def take_part(self, chief: Member, ending: Ending) -> None:
        """Does this process's share, if the chief has given it one that is not done."""
        plan = self.plan_of(chief)
        if plan and self._peers.presence.id in plan.members:
            self._evaluate_share(plan, plan.members.index(self._peers.presence.id), ending)

    def lead(self, ending: Ending) -> SharingPlan | None:
        """Returns once every share is done, by its member or else by this process, the chief."""
        presence = self._peers.presence
        roles = [*self._peers.cluster.roles(WORKER), Role(EVALUATOR)]
        others = {role: member.id for role in roles if (member := self._peers.live(role))}
        spec_indices = self._shared_specs(ending)
        announced = [uuid.uuid4().hex, [presence.id, *others.values()], spec_indices]
        presence.announce(sharing=announced if others and spec_indices else None)
        if plan := self._parse_plan(presence.state["sharing"]):
            self._evaluate_share(plan, 0, ending)
            for share, role in enumerate(others, 1):
                self._await_share(plan, share, role)
                self._evaluate_share(plan, share, ending)
        presence.announce(shared=True)
        return plan

    def _await_share(self, plan: SharingPlan, share: int, role: Role) -> None:
        """Returns when a share is done, or its member has died or is stuck."""
        last_progress_time, progress = time.monotonic(), None
        while not all(plan.is_done(spec_index, share) for spec_index in plan.spec_indices):
            member = self._peers.live(role)
            if member is None or member.id != plan.members[share]:
                return
            if member.state.get("progress") != progress:
                last_progress_time, progress = time.monotonic(), member.state.get("progress")
            if time.monotonic() - last_progress_time > self._peers.timing.wait:
                return
            self._peers.presence.await_poll()
