"""Once training has ended, the trainers and the evaluator each take a share of the last evaluation.

The chief publishes a plan under the key `sharing`, and sets `shared` once every share is done.
"""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from estrata.lifecycle.cluster import CHIEF, EVALUATOR, WORKER, Role
from estrata.lifecycle.coordination.checkpoints import Checkpoint
from estrata.lifecycle.coordination.ledger import Ending
from estrata.lifecycle.coordination.peers import Peers
from estrata.lifecycle.coordination.presence import Member
from estrata.lifecycle.evaluator.evaluator import Evaluator
from estrata.lifecycle.evaluator.passes import EvaluationCancelledError
from estrata.lifecycle.evaluator.shares import NOT_NEEDED, SharePass, SharingPlan


class _Shareable(Protocol):
    estimator: tf.estimator.Estimator
    spec: tf.estimator.EvalSpec

    def is_shared(self, checkpoint: Checkpoint, /) -> bool: ...


@dataclasses.dataclass(frozen=True)
class Sharing:
    """One role's part in a shared evaluation: the chief calls `lead`, the others `run_share`."""

    evaluations: Sequence[_Shareable]
    peers: Peers
    checkpoint: Checkpoint

    def _shared_specs(self) -> list[int]:
        return [i for i, each in enumerate(self.evaluations) if each.is_shared(self.checkpoint)]

    def supersedes(self, global_step: int) -> bool:
        """Whether a running evaluation is of an old checkpoint, or is about to be shared."""
        cluster = self.peers.cluster
        has_other_roles = len(cluster.trainers) > 1 or cluster.role.type == EVALUATOR
        is_old = global_step != self.checkpoint.global_step
        return is_old or (has_other_roles and bool(self._shared_specs()))

    def plan_in(self, chief_state: dict[str, Any]) -> SharingPlan | None:
        if not chief_state.get("sharing"):
            return None
        name, members, spec_indices = chief_state["sharing"]
        return SharingPlan(self.peers.ledger.path("scratch", name), members, spec_indices)

    def _evaluate_share(self, plan: SharingPlan, share: int) -> None:
        for spec_index in plan.spec_indices:
            is_done = functools.partial(self._is_done, plan, spec_index, share)
            is_known_done = self.peers.timing.throttled(is_done, polls=4)

            def check_cancelled(is_done: Callable[[], bool] = is_known_done) -> None:
                self.peers.report_progress()
                if is_done() or self._is_abandoned(plan):
                    raise EvaluationCancelledError

            with contextlib.suppress(EvaluationCancelledError):
                check_cancelled()
                evaluation = self.evaluations[spec_index]
                one_pass = SharePass(evaluation.spec, check_cancelled, share, len(plan.members))
                record = one_pass.record(evaluation.estimator, self.checkpoint.path)
                check_cancelled(is_done)
                plan.write(spec_index, share, record)

    def _is_done(self, plan: SharingPlan, spec_index: int, share: int) -> bool:
        if plan.is_done(spec_index, share):
            return True
        # The evaluator may have been just finishing this very checkpoint when the plan was made.
        if is_unneeded := not self.evaluations[spec_index].is_shared(self.checkpoint):
            plan.write(spec_index, share, NOT_NEEDED)
        return is_unneeded

    def _is_abandoned(self, plan: SharingPlan) -> bool:
        if self.peers.cluster.role.is_chief:
            return False
        chief = self.peers.live(Role(CHIEF))
        return chief is None or self.plan_in(chief.state) != plan or bool(chief.state.get("shared"))

    def run_share(self, chief: Member) -> None:
        """Does this process's share, if the chief has given it one that is not done."""
        plan = self.plan_in(chief.state)
        if plan and self.peers.presence.id in plan.members:
            self._evaluate_share(plan, plan.members.index(self.peers.presence.id))

    def lead(self) -> SharingPlan | None:
        """Returns once every share is done, by its member or else by this process, the chief."""
        presence = self.peers.presence
        roles = [*self.peers.cluster.roles(WORKER), Role(EVALUATOR)]
        others = {role: member.id for role in roles if (member := self.peers.live(role))}
        spec_indices = self._shared_specs()
        announced = [uuid.uuid4().hex, [presence.id, *others.values()], spec_indices]
        presence.announce(sharing=announced if others and spec_indices else None)
        if plan := self.plan_in(presence.state):
            self._evaluate_share(plan, 0)
            for share, role in enumerate(others, 1):
                self._await_share(plan, share, role)
                self._evaluate_share(plan, share)
        presence.announce(shared=True)
        return plan

    def _await_share(self, plan: SharingPlan, share: int, role: Role) -> None:
        """Returns when a share is done, or its member has died or is stuck."""
        for _ in self.peers.polls(self.peers.timing.wait, lambda: self.peers.progress_of(role)):
            is_done = all(plan.is_done(spec_index, share) for spec_index in plan.spec_indices)
            member = self.peers.live(role)
            if is_done or member is None or member.id != plan.members[share]:
                return


def final_sharing(evaluations: Evaluator, peers: Peers, ending: Ending) -> Sharing:
    return Sharing(evaluations.each, peers, evaluations.final_checkpoint(ending))
