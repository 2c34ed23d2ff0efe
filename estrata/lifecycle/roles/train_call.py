"""A script's own call of `Estimator.train`: one job for all roles, with no evaluation."""

import contextlib
import dataclasses
import functools
import uuid

import tensorflow as tf

from estrata.errors import ClusterError
from estrata.lifecycle.cluster import EVALUATOR, PS, Cluster
from estrata.lifecycle.coordination import calls, checkpoints, identities, recovery, reports
from estrata.lifecycle.coordination.journal import Record
from estrata.lifecycle.coordination.ledger import Ending, Ledger
from estrata.lifecycle.coordination.peers import Sigterm
from estrata.lifecycle.roles import chief, followers, run_role, script
from estrata.lifecycle.roles.delegation import Duty
from estrata.lifecycle.roles.script import Script, State
from estrata.lifecycle.training import configs, damage, rereading
from estrata.lifecycle.training.inputs import TrainingInput
from estrata.lifecycle.training.loop import MAX_STEPS, Trainer

# For a role that needs to know only that the call is over.
_OVER = Ending(0, "", "", None)
_containers: dict[str, str] = {}


class _Goal(chief.Goal):
    """Notes in the journal where `steps` end, so that a restart does not count them again."""

    def __init__(self, call: "TrainCall", note: Record) -> None:
        super().__init__(call.spec.max_steps)
        self._call, self._has_begun = call, bool(note)
        self.max_steps = note.get("max_steps", self.max_steps)

    def rereads(self, has_ended: bool) -> bool:
        return has_ended or (self._call.number > 0 and not self._has_begun)

    def container(self, is_new: bool) -> str:
        """A new model's variables may have the old one's names, and other shapes."""
        model_dir = self._call.model_dir
        if is_new or model_dir not in _containers:
            _containers[model_dir] = uuid.uuid4().hex
        return _containers[model_dir]

    def begin(self, global_step: int) -> None:
        if self._call.steps and self.max_steps is None:
            self.max_steps = global_step + self._call.steps
        self._has_begun = True
        self._call.note(max_steps=self.max_steps)

    def reach(self, ending: Ending) -> Ending:
        self._call.note(ended=ending.global_step)
        # With no inputs, it is never taken for the ending of a train_and_evaluate.
        return dataclasses.replace(ending, inputs=[])


class TrainCall:
    """`roles` is None for a lone process that nothing would restart."""

    def __init__(
        self,
        estimator: tf.estimator.Estimator,
        spec: tf.estimator.TrainSpec,
        steps: int | None,
        cluster: Cluster,
        roles: Script | None,
    ) -> None:
        self.spec, self.steps = spec, steps
        self._estimator, self._cluster, self._script = estimator, cluster, roles
        self._config, self.model_dir = estimator.config, estimator.config.model_dir
        self.number = calls.count(self.model_dir)
        self._request = [self.model_dir, steps, spec.max_steps]
        config = configs.role_config(self._config, cluster)
        self._rows = TrainingInput(estimator, spec, config, cluster, seeds=roles is not None)
        self._start_server = functools.partial(run_role.start_server, self._config, cluster)

    def run(self) -> None:
        if self._script is None:
            self._lead({})
        else:
            self._script.count_training()
            self._place, self._key = self._script.trains, f"{self._script.trains}-train"
            if self._cluster.role.type in (PS, EVALUATOR):
                self._stand_by(self._script)
            else:
                with self._script.call(self._key):
                    (self._decide if self._cluster.role.is_chief else self._work)(self._script)
        calls.count_return(self.model_dir)

    def note(self, **record: object) -> None:
        if self._script:
            outline = identities.digest_part(self._rows.identify())
            self._script.journal.write(self._key, request=self._request, input=outline, **record)

    def _is_same(self, note: Record) -> bool:
        """Whether a call that an interrupted run made is this one, and is still saved."""
        newest = checkpoints.latest(self.model_dir)
        is_saved = (newest.global_step if newest else -1) >= note.get("ended", -1)
        is_asked = is_saved and note["request"] == self._request
        return is_asked and note["input"] == identities.digest_part(self._rows.identify())

    def _decide(self, roles: Script) -> None:
        note = roles.journal.read(self._key)
        if note and not roles.is_restart:
            roles.await_roles(to_train=False)
            if not self._is_same(note):
                roles.journal.forget_from(self._place)
                note = {}
        if "ended" not in note:
            self._lead(note)
        elif not roles.is_restart:
            reports.warn_once(
                "Resuming an interrupted run: the calls that it finished return at once."
            )

    def _trainer(self, *watchers: tf.estimator.SessionRunHook) -> Trainer:
        config = configs.training_config(self._config, self._cluster)
        return Trainer(self._estimator, self.spec, self._rows, config, watchers)

    def _lead(self, note: Record) -> None:
        goal, first_batch = _Goal(self, note), rereading.FirstBatch()
        is_limited = bool(self.steps or self.spec.max_steps)
        with contextlib.ExitStack() as stack:
            if self._script:
                self._script.await_roles(to_train=True)
            peers = run_role.peers_of(self._cluster, self.model_dir, self.number)
            sigterm = stack.enter_context(Sigterm().installed())
            stack.enter_context(peers.presence).claim(self.model_dir)
            stack.enter_context(damage.naming_damaged_files([self._rows.build_whole]))
            recovery.fall_back_to_whole_checkpoint(self.model_dir)
            newest = checkpoints.latest(self.model_dir)
            if newest and self.spec.max_steps and newest.global_step >= self.spec.max_steps:
                tf.get_logger().info("Not training: %s is at max_steps.", newest.path)
                self.note(ended=newest.global_step)
                return
            run_role.listen(self._config, peers)
            self._start_server()
            if self._script:
                self._script.presence.announce(plan=[self.model_dir, self.number])
            trainer = self._trainer(first_batch) if is_limited else self._trainer()
            ending = chief.train(trainer, peers, sigterm, Ledger(self.model_dir), Duty(), goal)
            peers.presence.remove_dead_members()
        if is_limited and ending.reason == MAX_STEPS:
            batches = first_batch.steps * len(self._cluster.trainers)
            rows = self._rows
            first_batch.warn_if_reread(self.model_dir, rows.identify(), rows.build_whole, batches)

    def _has_passed(self, state: State | None) -> bool:
        """Whether the chief has returned from this call."""
        if state is None or state.get("finished"):
            return state is not None
        place = (state["trains"], state["call"] != self._key)
        return place >= (self._place, True)

    def _work(self, roles: Script) -> None:
        def find_ending() -> Ending | None:
            is_over = "ended" in roles.journal.read(self._key) or self._has_passed(roles.chief())
            return _OVER if is_over else None

        def done(state: State) -> bool:
            if state.get("finished") and not roles.journal.read(self._key):
                raise ClusterError(
                    f"The chief's program has ended without the call that {self._cluster.role} is "
                    "in. Every trainer must make the same calls of train(), in the same order."
                )
            if self._has_passed(state):
                return True
            if state["call"] != self._key or not state["plan"]:
                return False
            model_dir, number = state["plan"]
            peers = run_role.peers_of(self._cluster, model_dir, number)
            naming_damage = damage.naming_damaged_files([self._rows.build_whole])
            with Sigterm().installed() as sigterm, peers.presence, naming_damage:
                run_role.listen(self._config, peers)
                followers.work(self._trainer(), peers, sigterm, find_ending, self._start_server)
                sigterm.exit_if_received()
            return True

        roles.follow(done)

    def _stand_by(self, roles: Script) -> None:
        """A ps serves every call from here. Neither it nor an evaluator runs the script further."""
        is_ps = self._cluster.role.type == PS
        if is_ps:
            self._start_server()
        roles.presence.announce(trains=self._place)

        def done(state: State) -> bool:
            if state.get("finished"):
                script.exit_idle_role()
            if state.get("released", 0) >= self._place:
                return True
            if is_ps and state["call"] == f"{state['trains']}-train" and state["plan"]:
                self._serve(roles, state)
            return False

        roles.follow(done)

    def _serve(self, roles: Script, state: State) -> None:
        def find_ending() -> Ending | None:
            now = roles.chief()
            has_passed = now and (now.get("finished") or now["trains"] > state["trains"])
            return _OVER if has_passed or "ended" in roles.journal.read(state["call"]) else None

        if not find_ending():
            peers = run_role.peers_of(self._cluster, *state["plan"])
            with Sigterm().installed() as sigterm, peers.presence:
                followers.serve_variables(peers, sigterm, find_ending)
                sigterm.exit_if_received()
