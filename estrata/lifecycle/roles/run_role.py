"""`train_and_evaluate` for one process: sets it up for its role, and runs that role."""

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estrata import storage
from estrata.errors import ClusterError, ModelError
from estrata.lifecycle import handover
from estrata.lifecycle.cluster import CHIEF, EVALUATOR, PS, WORKER, Cluster, read_cluster
from estrata.lifecycle.coordination import calls, nesting, paths, reports
from estrata.lifecycle.coordination.ledger import Ending, Ledger
from estrata.lifecycle.coordination.peers import Peers
from estrata.lifecycle.evaluator import guards
from estrata.lifecycle.evaluator.evaluator import Evaluator, FinalResult
from estrata.lifecycle.roles import attempts, followers, script
from estrata.lifecycle.roles.delegation import Delegation
from estrata.lifecycle.training import configs, damaged_files, identity, server
from estrata.lifecycle.training.inputs import TrainingInput
from estrata.lifecycle.training.loop import Trainer


def _check_arguments(estimator: object, train_spec: object, eval_specs: list[Any]) -> None:
    for name, value, expected in (
        ("estimator", estimator, tf.compat.v1.estimator.Estimator),
        ("train_spec", train_spec, tf.estimator.TrainSpec),
        *(("eval_spec", spec, tf.estimator.EvalSpec) for spec in eval_specs or [[]]),
    ):
        if not isinstance(value, expected):
            raise TypeError(f"{name} must be a tf.estimator.{expected.__name__}, not {value!r}.")
    exporters = [exporter.name for spec in eval_specs for exporter in spec.exporters]
    for what, names in (
        ("EvalSpec", [s.name or None for s in eval_specs]),
        ("exporter", exporters),
    ):
        if len(set(names)) < len(names):
            raise ModelError(f"Each {what} needs a name of its own, but they are {names}.")


def prepare(estimator: tf.estimator.Estimator, cluster: Cluster) -> None:
    """Checks the config and sets up the Estimator's folder, before any call that trains."""
    config = estimator.config
    if configs.started_a_server(config):
        if cluster.uses_ps:
            raise ClusterError(
                "The cluster has a ps, but the RunConfig has a MultiWorkerMirroredStrategy, which "
                "is all-reduce. Drop train_distribute to train with the ps, or drop the ps."
            )
        server.confine_to_loopback(cluster)
    configs.require_shared_folder(config, cluster)
    # Stock early-stopping hooks and a later `predict` also read this path as a glob pattern.
    estimator._model_dir = paths.literal(config.model_dir)
    if cluster.role.is_chief:
        reports.update(model_dir=storage.absolute(config.model_dir))


@contextlib.contextmanager
def joined_call(
    cluster: Cluster, model_dir: str, call: int, *build_inputs: Callable[[], Any]
) -> Iterator[Peers]:
    """Joins a call: handles SIGTERM, sends heartbeats, and names the file in a `DataLossError`."""
    peers = Peers(cluster, model_dir, Ledger(model_dir).path("members"), call=call)
    with peers.sigterm.installed(), peers.presence, damaged_files.named_in_errors(build_inputs):
        yield peers


def _identify_evaluations(evaluations: Evaluator) -> str:
    named = [(each.spec.name or None, each.identity) for each in evaluations.each]
    return identity.short_digest(repr(named).encode())


def _recorded_result(evaluations: Evaluator, ending: Ending) -> FinalResult:
    """The metrics and exports of a finished call, after later calls have trained further."""
    return evaluations.outcome(ending) or (evaluations.each[0].recorded(ending.global_step), [])


def train_and_evaluate(
    estimator: tf.estimator.Estimator,
    train_spec: tf.estimator.TrainSpec,
    eval_spec: tf.estimator.EvalSpec | Sequence[tf.estimator.EvalSpec],
) -> FinalResult:
    # An EvalSpec is a tuple too.
    eval_specs = list(eval_spec) if type(eval_spec) in (list, tuple) else [eval_spec]
    script.release_idle_roles()
    with nesting.inside(trains=True), guards.training_spec(train_spec) as checked:
        _check_arguments(estimator, checked, eval_specs)
        outcome = _run_role(estimator, checked, eval_specs)
    calls.count_return(estimator.config.model_dir)
    handover.record_call(estimator.config.model_dir, *outcome)
    return outcome


def _run_role(
    estimator: tf.estimator.Estimator,
    train_spec: tf.estimator.TrainSpec,
    eval_specs: list[tf.estimator.EvalSpec],
) -> FinalResult:
    cluster, config = read_cluster(), estimator.config
    role, ledger = cluster.role, Ledger(config.model_dir)
    prepare(estimator, cluster)
    scratch = ledger.path("scratch", uuid.uuid4().hex)
    eval_config = configs.evaluation_config(config, cluster)
    evaluations = Evaluator(estimator, eval_specs, eval_config, scratch, train_spec.max_steps)
    role_config = configs.role_config(config, cluster)
    identify_evaluations = functools.partial(_identify_evaluations, evaluations)
    train_input = TrainingInput(estimator, train_spec, role_config, cluster, identify_evaluations)
    call = calls.Call(ledger, train_spec.max_steps, train_input.identify, role.is_chief)

    # A call that has already finished returns its recorded result.
    ending = call.ending()
    holds_call_open = not ending and cluster.is_distributed
    if role.is_chief and not holds_call_open:
        call.close_if_open()
    has_result = role.type in (CHIEF, EVALUATOR)
    if ending and not has_result:
        return None, []
    if ending and not call.is_reached(ending):
        tf.get_logger().warning(
            "Not training: an earlier run made this call, on the same inputs, and ended at step "
            "%d. To train on, raise max_steps.",
            ending.global_step,
        )
    if ending and ending != ledger.ending():
        return _recorded_result(evaluations, ending)
    if ending and evaluations.has_record_of_other_input(ending.global_step):
        # The evaluation input has changed, so the chief evaluates again, at some later time.
        if role.type == EVALUATOR:
            return None, []
    elif ending and (outcome := evaluations.outcome(ending)):
        return outcome

    if role.type == PS:
        attempts.start_server(config, cluster)
    builders = [train_input.build_full, *(each.build_input for each in evaluations.each)]
    with joined_call(cluster, config.model_dir, call.number, *builders) as peers:
        evaluations.on_batch = peers.report_progress
        find_ending = functools.partial(call.ending_for_follower, peers)
        if not ending and peers.are_in_later_call() and (passed := call.catch_up()):
            return _recorded_result(evaluations, passed) if has_result else (None, [])
        if role.type == PS:
            followers.serve_variables(peers, find_ending)
            return None, []
        if role.type == EVALUATOR:
            return followers.evaluate(evaluations, peers, find_ending)
        train_config = configs.training_config(config, cluster)
        trainer = Trainer(estimator, train_spec, train_input, train_config)
        if role.type == WORKER:
            followers.work(trainer, peers, find_ending)
            followers.share(evaluations, peers, find_ending())
            return None, []
        peers.presence.claim(config.model_dir)
        attempts.listen_for_all_reduce(config, peers)
        evaluations.forget_records_of_other_inputs()
        attempts.start_server(config, cluster)
        with call.held_open() if holds_call_open else contextlib.nullcontext():
            return Delegation(evaluations, peers, train_spec.max_steps).lead(trainer, call)
