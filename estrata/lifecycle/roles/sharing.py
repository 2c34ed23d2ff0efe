"""Once training has ended, the trainers and the evaluator each take a share of the last evaluation.

The chief announces a plan as `sharing`, sees that every share is done, and announces `shared`.
"""

import contextlib
import functools
import itertools
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from estrata.lifecycle.cluster import CHIEF, EVALUATOR, WORKER, Role
from estrata.lifecycle.coordination.checkpoints import Checkpoint
from estrata.lifecycle.coordination.ledger import Ending, Ledger
from estrata.lifecycle.coordination.peers import Peers
from estrata.lifecycle.coordination.presence import Member
from estrata.lifecycle.evaluator.passes import EvaluationCancelledError
from estrata.lifecycle.evaluator.shares import NOT_NEEDED, Plan, Record


class _LastPass(Protocol):
    def is_shared(self, ending: Ending) -> bool: ...

    def share(
        self, checkpoint: Checkpoint, keep_going: Callable[[], None], index: int, count: int
    ) -> Record: ...


class _Evaluations(Protocol):
    """Those of a `train_and_evaluate`, or the one of an `evaluate`."""

    on_batch: Callable[[], None]

    @property
    def each(self) -> Sequence[_LastPass]: ...

    def final_checkpoint(self, ending: Ending) -> Checkpoint: ...


class Sharing:
    def __init__(self, evaluations: _Evaluations, peers: Peers) -> None:
        self._evaluations, self._peers = evaluations, peers
        self._ledger = Ledger(peers.model_dir)
        progress = itertools.count()
        evaluations.on_batch = lambda: peers.presence.set_state(progress=next(progress))

    def _places(self, ending: Ending) -> list[int]:
        passes = enumerate(self._evaluations.each)
        return [place for place, each in passes if each.is_shared(ending)]

    def makes_needless(self, global_step: int, ending: Ending) -> bool:
        """Whether an evaluation that is under way is of no more use."""
        cluster = self._peers.cluster
        has_company = len(cluster.trainers) > 1 or cluster.role.type == EVALUATOR
        return global_step != ending.global_step or bool(has_company and self._places(ending))

    def _planned(self, announced: list[Any] | None) -> Plan | None:
        if not announced:
            return None
        name, members, places = announced
        return Plan(self._ledger.path("scratch", name), members, places)

    def plan_of(self, chief: Member) -> Plan | None:
        return self._planned(chief.state.get("sharing"))

    def _do(self, plan: Plan, share: int, ending: Ending) -> None:
        checkpoint = self._evaluations.final_checkpoint(ending)
        for place in plan.places:
            is_done = functools.partial(self._is_done, plan, place, share, ending)
            is_known_done = self._peers.timing.throttled(is_done, polls=4)

            def keep_going(is_done: Callable[[], bool] = is_known_done) -> None:
                self._evaluations.on_batch()
                if is_done() or self._is_abandoned(plan):
                    raise EvaluationCancelledError

            with contextlib.suppress(EvaluationCancelledError):
                keep_going()
                last_pass = self._evaluations.each[place]
                record = last_pass.share(checkpoint, keep_going, share, len(plan.members))
                keep_going(is_done)
                plan.record(place, share, record)

    def _is_done(self, plan: Plan, place: int, share: int, ending: Ending) -> bool:
        if plan.is_done(place, share):
            return True
        # The evaluator may have been just finishing this very checkpoint when the plan was made.
        if is_needless := not self._evaluations.each[place].is_shared(ending):
            plan.record(place, share, NOT_NEEDED)
        return is_needless

    def _is_abandoned(self, plan: Plan) -> bool:
        if self._peers.cluster.role.is_chief:
            return False
        chief = self._peers.live(Role(CHIEF))
        return chief is None or self.plan_of(chief) != plan or bool(chief.state.get("shared"))

    def take_part(self, chief: Member, ending: Ending) -> None:
        """Does this process's share, if the chief has given it one that is not done."""
        plan = self.plan_of(chief)
        if plan and self._peers.presence.id in plan.members:
            self._do(plan, plan.members.index(self._peers.presence.id), ending)

    def lead(self, ending: Ending) -> Plan | None:
        """Returns once every share is done, by its member or else by this process, the chief."""
        presence = self._peers.presence
        roles = [*self._peers.cluster.roles(WORKER), Role(EVALUATOR)]
        others = {role: member.id for role in roles if (member := self._peers.live(role))}
        places = self._places(ending)
        announced = [uuid.uuid4().hex, [presence.id, *others.values()], places]
        presence.announce(sharing=announced if others and places else None)
        if plan := self._planned(presence.state["sharing"]):
            self._do(plan, 0, ending)
            for share, role in enumerate(others, 1):
                self._await(plan, share, role)
                self._do(plan, share, ending)
        presence.announce(shared=True)
        return plan

    def _await(self, plan: Plan, share: int, role: Role) -> None:
        """Returns when a share is done, or its member has died or is stuck."""
        heard, progress = time.monotonic(), None
        while not all(plan.is_done(place, share) for place in plan.places):
            member = self._peers.live(role)
            if member is None or member.id != plan.members[share]:
                return
            if member.state.get("progress") != progress:
                heard, progress = time.monotonic(), member.state.get("progress")
            if time.monotonic() - heard > self._peers.timing.wait:
                return
            self._peers.presence.await_poll()
