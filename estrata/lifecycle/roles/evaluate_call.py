"""A script's own call of `Estimator.evaluate`, shared among the trainers that make it.

Scripts often evaluate on the chief alone, or in a loop on the evaluator. So a call is known by its
line in the script, and a role evaluates by itself if the chief does not make that call.
"""

import dataclasses
from typing import Any

import tensorflow as tf

from estrata import storage
from estrata.lifecycle.cluster import CHIEF, Role
from estrata.lifecycle.coordination import checkpoints, identities, ledger
from estrata.lifecycle.coordination.checkpoints import Checkpoint
from estrata.lifecycle.evaluator import shares
from estrata.lifecycle.evaluator.passes import EvaluationPass, with_input_context
from estrata.lifecycle.roles.script import ELSEWHERE, Script
from estrata.lifecycle.roles.sharing import Sharing
from estrata.lifecycle.training import damaged_files, identity

Metrics = dict[str, Any]


@dataclasses.dataclass
class EvaluateCall:
    estimator: tf.estimator.Estimator
    spec: tf.estimator.EvalSpec
    path: str | None  # The checkpoint to evaluate. None means the newest.
    _has_run_hooks: bool = False

    def is_shared(self, checkpoint: Checkpoint) -> bool:
        if self.spec.hooks:  # The script may go on to use what they have collected.
            return False
        # With no checkpoint, each role would initialise different weights.
        return bool(checkpoint.path and getattr(self.spec.input_fn, "shared", True))

    def _build_input(self) -> Any:
        return self.estimator._call_input_fn(with_input_context(self.spec.input_fn, None), "eval")

    def run_alone(self, one_pass: EvaluationPass | None = None) -> Metrics:
        with damaged_files.named_in_errors([self._build_input]):
            one_pass = one_pass or EvaluationPass(self.spec, lambda: None)
            metrics: Metrics = one_pass.run(self.estimator, self.path)
        return metrics

    def run(self, roles: Script) -> Metrics:
        arguments = [self.estimator.config.model_dir, self.spec.name, self.spec.steps, self.path]
        call_site, key = roles.count_call("evaluate", arguments)
        with roles.call(key):
            if roles.cluster.role.is_chief:
                return self._lead(roles, key)
            self._follow(roles, key, call_site)
            record = roles.journal.read(key)
        if not record:
            return self.run_alone()
        self._run_hooks()
        return ledger.decode_metrics(record["metrics"])

    def _run_hooks(self) -> None:
        """Runs the script's hooks over every row, in a role that reuses the chief's metrics."""
        if self.spec.hooks and not self._has_run_hooks:
            self._has_run_hooks = True
            one_pass = EvaluationPass(self.spec, lambda: None)
            one_pass.is_reported = False
            self.run_alone(one_pass)

    def _input_digest(self) -> str:
        return identities.digest_part(identity.identify(self.spec.input_fn, self._build_input))

    def _lead(self, roles: Script, key: str) -> Metrics:
        record = roles.journal.read(key)
        if not (record and roles.is_restart):
            roles.await_roles(to_train=False)
        # A call cannot be repeated once training has continued past it, so its record is used.
        is_past = record and roles.journal.read(f"{roles.trains + 1}-train")
        if record and (roles.is_restart or (is_past and record["input"] == self._input_digest())):
            self._run_hooks()
            return ledger.decode_metrics(record["metrics"])
        if not self.path and (newest := checkpoints.latest(self.estimator.config.model_dir)):
            self.path = newest.path
        roles.presence.set_state(plan=self.path)
        plan = Sharing([self], roles.peers, Checkpoint(self.path or "", 0)).lead()
        metrics = self.run_alone(plan and shares.merge_pass(self.spec, plan.read(0)))
        roles.journal.write(key, metrics=ledger.encode_metrics(metrics), input=self._input_digest())
        if plan:
            storage.discard(plan.folder)
        return metrics

    def _follow(self, roles: Script, key: str, call_site: str) -> None:
        for state in roles.watch_chief(needs_chief=False):
            if state.get("finished") or state["trains"] > roles.trains:
                return
            if state["call"] != key:
                has_made = state["counts"].get(call_site, 0) >= roles.counts[call_site]
                if state["call"] == ELSEWHERE or (state["trains"] == roles.trains and has_made):
                    return
                continue
            if (leader := roles.peers.live(Role(CHIEF))) and leader.state["sharing"]:
                Sharing([self], roles.peers, Checkpoint(leader.state["plan"], 0)).run_share(leader)
            if state["shared"]:  # The chief's own pass is under way.
                self._run_hooks()
