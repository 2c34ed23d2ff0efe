"""A script's own call of `Estimator.train`, run as one job by all roles, with no evaluation."""

import dataclasses
import uuid

import tensorflow as tf

from estrata.errors import ClusterError
from estrata.lifecycle.cluster import EVALUATOR, PS, Cluster
from estrata.lifecycle.coordination import calls, checkpoints, identities, reports
from estrata.lifecycle.coordination.journal import Record
from estrata.lifecycle.coordination.ledger import Ending
from estrata.lifecycle.roles import attempts, chief, followers, run_role, script
from estrata.lifecycle.roles.script import Script, State
from estrata.lifecycle.training import configs, rereading
from estrata.lifecycle.training.inputs import TrainingInput
from estrata.lifecycle.training.loop import MAX_STEPS, Trainer

# A placeholder, for roles that need to know only that the call has ended.
_ENDED = Ending(0, "", "", None)
_containers: dict[str, str] = {}


class TrainCall(chief.ChiefHooks):
    """One call, in one role. `run` is None for a lone process that nothing would restart."""

    def __init__(
        self,
        estimator: tf.estimator.Estimator,
        spec: tf.estimator.TrainSpec,
        steps: int | None,
        cluster: Cluster,
        run: Script | None,
    ) -> None:
        self._spec, self._steps, self.max_steps = spec, steps, spec.max_steps
        self._estimator, self._cluster, self._script = estimator, cluster, run
        self._config, self._model_dir = estimator.config, estimator.config.model_dir
        self._number = calls.count(self._model_dir)
        self._request = [self._model_dir, steps, spec.max_steps]
        config = configs.role_config(self._config, cluster)
        self._input = TrainingInput(estimator, spec, config, cluster, seeds=run is not None)
        self._has_begun = False

    def run(self) -> None:
        if self._script is None:
            self._lead({})
        else:
            self._script.count_training()
            self._train_number, self._key = self._script.trains, f"{self._script.trains}-train"
            if self._cluster.role.type in (PS, EVALUATOR):
                self._wait_idle(self._script)
            else:
                run_share = self._lead_or_skip if self._cluster.role.is_chief else self._work
                with self._script.call(self._key):
                    run_share(self._script)
        calls.count_return(self._model_dir)

    def _record(self, **fields: object) -> None:
        if self._script:
            digest = identities.digest_part(self._input.identify())
            self._script.journal.write(self._key, request=self._request, input=digest, **fields)

    def restarts_input(self, has_ended: bool) -> bool:
        return has_ended or (self._number > 0 and not self._has_begun)

    def container(self, is_new: bool) -> str:
        """Gives a new model a new container, since it may reuse names with different shapes."""
        if is_new or self._model_dir not in _containers:
            _containers[self._model_dir] = uuid.uuid4().hex
        return _containers[self._model_dir]

    def on_start(self, global_step: int) -> None:
        """Records the step at which `steps=N` ends, so that a restart does not train N more."""
        if self._steps and self.max_steps is None:
            self.max_steps = global_step + self._steps
        self._has_begun = True
        self._record(max_steps=self.max_steps)

    def on_end(self, ending: Ending) -> Ending:
        self._record(ended=ending.global_step)
        # Empty inputs keep this from being mistaken for the ending of a train_and_evaluate.
        return dataclasses.replace(ending, inputs=[])

    def _matches(self, earlier: Record) -> bool:
        """Whether an interrupted run's record is of this call, and its checkpoint still exists."""
        newest = checkpoints.latest(self._model_dir)
        is_saved = (newest.global_step if newest else -1) >= earlier.get("ended", -1)
        is_same = is_saved and earlier["request"] == self._request
        return is_same and earlier["input"] == identities.digest_part(self._input.identify())

    def _lead_or_skip(self, run: Script) -> None:
        earlier = run.journal.read(self._key)
        if earlier and not run.is_restart:
            run.await_roles(to_train=False)
            if not self._matches(earlier):
                run.journal.forget_from(self._train_number)
                earlier = {}
        if "ended" not in earlier:
            self._lead(earlier)
        elif not run.is_restart:
            reports.warn_once(
                "Resuming an interrupted run: the calls that it finished return at once."
            )

    def _trainer(self, *extra_hooks: tf.estimator.SessionRunHook) -> Trainer:
        config = configs.training_config(self._config, self._cluster)
        return Trainer(self._estimator, self._spec, self._input, config, extra_hooks)

    def _lead(self, earlier: Record) -> None:
        self._has_begun, self.max_steps = bool(earlier), earlier.get("max_steps", self.max_steps)
        first_batch, build = rereading.FirstBatch(), self._input.build_full
        is_limited = bool(self._steps or self._spec.max_steps)
        if self._script:
            self._script.await_roles(to_train=True)
        with run_role.joined_call(self._cluster, self._model_dir, self._number, build) as peers:
            peers.presence.claim(self._model_dir)
            checkpoints.fall_back_to_intact_checkpoint(self._model_dir)
            newest = checkpoints.latest(self._model_dir)
            if newest and self._spec.max_steps and newest.global_step >= self._spec.max_steps:
                tf.get_logger().info("Not training: %s is at max_steps.", newest.path)
                self._record(ended=newest.global_step)
                return
            attempts.listen_for_all_reduce(self._config, peers)
            attempts.start_server(self._config, self._cluster)
            if self._script:
                self._script.presence.announce(plan=[self._model_dir, self._number])
            trainer = self._trainer(first_batch) if is_limited else self._trainer()
            ending = chief.train(trainer, peers, self)
            peers.presence.remove_dead_members()
        if is_limited and ending.reason == MAX_STEPS:
            batches = first_batch.steps * len(self._cluster.trainers)
            first_batch.warn_if_reread(self._model_dir, self._input.identify(), build, batches)

    def _chief_has_returned(self, state: State | None) -> bool:
        if state is None or state.get("finished"):
            return state is not None
        if state["trains"] == self._train_number:
            return bool(state["call"] != self._key)
        return bool(state["trains"] > self._train_number)

    def _work(self, run: Script) -> None:
        def find_ending() -> Ending | None:
            has_ended = "ended" in run.journal.read(self._key)
            return _ENDED if has_ended or self._chief_has_returned(run.chief()) else None

        for state in run.watch_chief():
            if state.get("finished") and not run.journal.read(self._key):
                raise ClusterError(
                    f"The chief's program has ended without the call that {self._cluster.role} is "
                    "in. Every trainer must make the same calls of train(), in the same order."
                )
            if self._chief_has_returned(state):
                return
            if state["call"] == self._key and state["plan"]:
                model_dir, number = state["plan"]
                break
        build = self._input.build_full
        with run_role.joined_call(self._cluster, model_dir, number, build) as peers:
            followers.work(self._trainer(), peers, find_ending)
            peers.sigterm.exit_if_received()

    def _wait_idle(self, run: Script) -> None:
        """Holds a ps or evaluator here for the rest of the script. A ps serves every later call."""
        is_ps = self._cluster.role.type == PS
        if is_ps:
            attempts.start_server(self._config, self._cluster)
        run.presence.announce(trains=self._train_number)
        for state in run.watch_chief():
            if state.get("finished"):
                script.exit_idle_role()
            if state.get("released", 0) >= self._train_number:
                return
            if is_ps and state["call"] == f"{state['trains']}-train" and state["plan"]:
                self._serve(run, state)

    def _serve(self, run: Script, state: State) -> None:
        def find_ending() -> Ending | None:
            now = run.chief()
            has_passed = now and (now.get("finished") or now["trains"] > state["trains"])
            return _ENDED if has_passed or "ended" in run.journal.read(state["call"]) else None

        if not find_ending():
            with run_role.joined_call(self._cluster, *state["plan"]) as peers:
                followers.serve_variables(peers, find_ending)
                peers.sigterm.exit_if_received()
