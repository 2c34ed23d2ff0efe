"""`train_and_evaluate` for one process: sets it up for its role, and runs that role."""

import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estrata import storage
from estrata.errors import ClusterError, ModelError
from estrata.lifecycle import handover
from estrata.lifecycle.cluster import CHIEF, EVALUATOR, PS, WORKER, Cluster, Role, read_cluster
from estrata.lifecycle.coordination import calls, paths
from estrata.lifecycle.coordination.ledger import MODEL_DIR_FILE, Ending, Ledger
from estrata.lifecycle.coordination.peers import Peers, Sigterm
from estrata.lifecycle.evaluator.evaluator import Evaluations, FinalResult
from estrata.lifecycle.evaluator.passes import with_input_context
from estrata.lifecycle.roles import chief, followers
from estrata.lifecycle.roles.delegation import Delegation
from estrata.lifecycle.roles.sharing import Sharing
from estrata.lifecycle.training import configs, damage, identity, ring, server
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


def start_server(config: tf.estimator.RunConfig, cluster: Cluster) -> None:
    if not cluster.uses_ps:
        return
    proto = configs.session_config(config, cluster)
    del proto.device_filters[:]
    server.start_server(cluster, proto, config.protocol)


def listen_for_all_reduce(config: tf.estimator.RunConfig, peers: Peers) -> None:
    if peers.cluster.uses_all_reduce:
        peers.presence.set_state(port=ring.listen(peers.cluster, configs.started_a_server(config)))


def _check_strategy(config: tf.estimator.RunConfig, cluster: Cluster) -> None:
    if not configs.started_a_server(config):
        return
    if cluster.uses_ps:
        raise ClusterError(
            "The cluster has a ps, but the RunConfig has a MultiWorkerMirroredStrategy, which is "
            "all-reduce. Drop train_distribute to train with the ps, or drop the ps."
        )
    server.confine_to_loopback(cluster)


def prepare(estimator: tf.estimator.Estimator, cluster: Cluster) -> None:
    """Checks the config and sets up the Estimator's folder, before any call that trains."""
    config = estimator.config
    _check_strategy(config, cluster)
    configs.require_shared_folder(config, cluster)
    # Stock early-stopping hooks and a later `predict` also read this path as a glob pattern.
    estimator._model_dir = paths.literal(config.model_dir)
    if cluster.role.is_chief and (file := os.environ.get(MODEL_DIR_FILE)):
        storage.write_json(file, storage.absolute(config.model_dir))


def peers_in_call(cluster: Cluster, model_dir: str, call: int) -> Peers:
    return Peers(cluster, model_dir, Ledger(model_dir).path("members"), call=call)


@contextlib.contextmanager
def taking_part(peers: Peers, build_inputs: Sequence[Callable[[], Any]]) -> Iterator[Sigterm]:
    """Joins a call: handles SIGTERM, sends heartbeats, and names the file in a `DataLossError`."""
    with (
        Sigterm().installed() as sigterm,
        peers.presence,
        damage.naming_damaged_files(build_inputs),
    ):
        yield sigterm


def _identify_evaluations(evaluations: Evaluations) -> str:
    named = [(each.spec.name or None, each.identity) for each in evaluations.each]
    return identity.short_digest(repr(named).encode())


def _input_builders(
    training_input: TrainingInput, evaluations: Evaluations
) -> list[Callable[[], Any]]:
    of_evaluations = [
        functools.partial(
            each.estimator._call_input_fn, with_input_context(each.spec.input_fn, None), "eval"
        )
        for each in evaluations.each
    ]
    return [training_input.build_whole, *of_evaluations]


def _ending_for_follower(call: calls.Call, peers: Peers) -> Ending | None:
    """This call's ending, for a role other than the chief. A restarted one trusts its chief."""
    if peers.are_in_later_call():
        return call.catch_up() or call.ending()
    if (leader := peers.live(Role(CHIEF))) and leader.state.get("ended"):
        call.accept_ending()
    return call.ending()


def _recorded_result(evaluations: Evaluations, ending: Ending) -> FinalResult:
    """The metrics and exports of a finished call, after later calls have trained further."""
    return evaluations.outcome(ending) or (evaluations.each[0].recorded(ending.global_step), [])


def train_and_evaluate(
    estimator: tf.estimator.Estimator,
    train_spec: tf.estimator.TrainSpec,
    eval_spec: tf.estimator.EvalSpec | Sequence[tf.estimator.EvalSpec],
) -> FinalResult:
    # An EvalSpec is a tuple too.
    eval_specs = list(eval_spec) if type(eval_spec) in (list, tuple) else [eval_spec]
    _check_arguments(estimator, train_spec, eval_specs)
    outcome = _run_role(estimator, train_spec, eval_specs)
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
    start_own_server = functools.partial(start_server, config, cluster)
    scratch = ledger.path("scratch", uuid.uuid4().hex)
    evaluations = Evaluations(
        estimator,
        eval_specs,
        configs.evaluation_config(config, cluster),
        scratch,
        train_spec.max_steps,
    )
    training_input = TrainingInput(
        estimator,
        train_spec,
        configs.role_config(config, cluster),
        cluster,
        functools.partial(_identify_evaluations, evaluations),
    )
    call = calls.Call(ledger, train_spec.max_steps, training_input.identify, role.is_chief)

    # A call that has already finished returns its recorded result.
    ending = call.ending()
    holds_call_open = not ending and cluster.is_distributed
    if role.is_chief and not holds_call_open and ledger.open_call():
        ledger.close_call()
    if ending and role.type in (WORKER, PS):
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
        # The evaluation input has changed, so the chief evaluates again, at a time unknown here.
        if role.type == EVALUATOR:
            return None, []
    elif ending and (outcome := evaluations.outcome(ending)):
        return outcome

    peers = peers_in_call(cluster, config.model_dir, call.number)
    if role.type == PS:
        start_own_server()
    with taking_part(peers, _input_builders(training_input, evaluations)) as sigterm:
        find_ending = functools.partial(_ending_for_follower, call, peers)
        if not ending and peers.are_in_later_call() and (passed := call.catch_up()):
            return (
                (None, []) if role.type in (WORKER, PS) else _recorded_result(evaluations, passed)
            )
        if role.type == PS:
            followers.serve_variables(peers, sigterm, find_ending)
            return None, []
        if role.type == EVALUATOR:
            return followers.evaluate(evaluations, peers, find_ending)
        trainer = Trainer(
            estimator, train_spec, training_input, configs.training_config(config, cluster)
        )
        if role.type == WORKER:
            listen_for_all_reduce(config, peers)
            followers.work(trainer, peers, sigterm, find_ending, start_own_server)
            followers.share(Sharing(evaluations, peers), peers, sigterm, find_ending())
            return None, []
        peers.presence.claim(config.model_dir)
        listen_for_all_reduce(config, peers)
        evaluations.forget_records_of_other_inputs()
        start_own_server()
        delegation = Delegation(evaluations, peers, sigterm)
        with call.held_open() if holds_call_open else contextlib.nullcontext():
            return chief.lead(trainer, delegation, peers, sigterm, call)
