"""Sets this process up for its role, and plays it."""

import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estrata import storage
from estrata.errors import ClusterError, ModelError
from estrata.lifecycle import handover
from estrata.lifecycle.cluster import CHIEF, EVALUATOR, PS, WORKER, Cluster, Role, read_cluster
from estrata.lifecycle.coordination import calls, paths
from estrata.lifecycle.coordination.ledger import MODEL_DIR_FILE, Ending, Ledger
from estrata.lifecycle.coordination.peers import Peers, Sigterm
from estrata.lifecycle.coordination.presence import Presence
from estrata.lifecycle.evaluator.evaluator import Evaluations, Outcome
from estrata.lifecycle.evaluator.passes import with_context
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
    exporters = []
    for spec in eval_specs:
        exporters += [exporter.name for exporter in spec.exporters]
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


def listen(config: tf.estimator.RunConfig, peers: Peers) -> None:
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
    """Before any call that trains."""
    config = estimator.config
    _check_strategy(config, cluster)
    configs.require_shared_folder(config, cluster)
    # Stock early-stopping hooks, and a later `predict`, search this folder by pattern too.
    estimator._model_dir = paths.literal(config.model_dir)
    if cluster.role.is_chief and (note := os.environ.get(MODEL_DIR_FILE)):
        storage.write_json(note, storage.absolute(config.model_dir))


def peers_of(cluster: Cluster, model_dir: str, call: int) -> Peers:
    """This process takes part in the call for as long as it holds their `presence` open."""
    presence = Presence(
        Ledger(model_dir).path("members"),
        str(cluster.role),
        watched="" if cluster.role.is_chief else CHIEF,
        cluster=cluster.fingerprint,
        call=call,
        lone=len(cluster.addresses) <= 1,
    )
    return Peers(presence, cluster, model_dir)


def _identify_all(evaluations: Evaluations) -> str:
    named = [(each.spec.name or None, each.identity) for each in evaluations.each]
    return identity.short_digest(repr(named).encode())


def _input_builders(rows: TrainingInput, evaluations: Evaluations) -> list[Callable[[], Any]]:
    of_evaluations = [
        functools.partial(
            each.estimator._call_input_fn, with_context(each.spec.input_fn, None), "eval"
        )
        for each in evaluations.each
    ]
    return [rows.build_whole, *of_evaluations]


def _ending_for_follower(call: calls.Call, peers: Peers) -> Ending | None:
    """A role that was restarted after the ending has only its chief's word for it."""
    if peers.are_in_later_call():
        return call.catch_up() or call.ending()
    if (leader := peers.live(Role(CHIEF))) and leader.state.get("ended"):
        call.accept_ending()
    return call.ending()


def _recorded(evaluations: Evaluations, ending: Ending) -> Outcome:
    """Of a call that later calls have trained on from."""
    return evaluations.outcome(ending) or (evaluations.each[0].recorded(ending.global_step), [])


def train_and_evaluate(
    estimator: tf.estimator.Estimator,
    train_spec: tf.estimator.TrainSpec,
    eval_spec: tf.estimator.EvalSpec | Sequence[tf.estimator.EvalSpec],
) -> Outcome:
    # An EvalSpec is a tuple too.
    eval_specs = list(eval_spec) if type(eval_spec) in (list, tuple) else [eval_spec]
    _check_arguments(estimator, train_spec, eval_specs)
    outcome = _play(estimator, train_spec, eval_specs)
    calls.count_return(estimator.config.model_dir)
    handover.record_call(estimator.config.model_dir, *outcome)
    return outcome


def _play(
    estimator: tf.estimator.Estimator,
    train_spec: tf.estimator.TrainSpec,
    eval_specs: list[tf.estimator.EvalSpec],
) -> Outcome:
    cluster, config = read_cluster(), estimator.config
    role, ledger = cluster.role, Ledger(config.model_dir)
    prepare(estimator, cluster)
    serve = functools.partial(start_server, config, cluster)
    scratch = ledger.path("scratch", uuid.uuid4().hex)
    evaluations = Evaluations(
        estimator,
        eval_specs,
        configs.evaluation_config(config, cluster),
        scratch,
        train_spec.max_steps,
    )
    rows = TrainingInput(
        estimator,
        train_spec,
        configs.role_config(config, cluster),
        cluster,
        functools.partial(_identify_all, evaluations),
    )
    call = calls.Call(ledger, train_spec.max_steps, rows.identify, role.is_chief)

    # A finished job is only read.
    ending = call.ending()
    holds_call_open = not ending and (cluster.uses_ps or cluster.uses_all_reduce)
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
        return _recorded(evaluations, ending)
    if ending and evaluations.has_foreign_record(ending.global_step):
        if role.type == EVALUATOR:  # The chief evaluates again. This role cannot tell when it has.
            return None, []
    elif ending and (outcome := evaluations.outcome(ending)):
        return outcome

    peers = peers_of(cluster, config.model_dir, call.number)
    if role.type == PS:
        serve()
    naming_damage = damage.naming_damaged_files(_input_builders(rows, evaluations))
    with Sigterm().installed() as sigterm, peers.presence, naming_damage:
        find_ending = functools.partial(_ending_for_follower, call, peers)
        if not ending and peers.are_in_later_call() and (passed := call.catch_up()):
            return (None, []) if role.type in (WORKER, PS) else _recorded(evaluations, passed)
        if role.type == PS:
            followers.serve_variables(peers, sigterm, find_ending)
            return None, []
        if role.type == EVALUATOR:
            return followers.evaluate(evaluations, peers, find_ending)
        trainer = Trainer(
            estimator,
            train_spec,
            rows,
            configs.training_config(config, cluster),
        )
        if role.type == WORKER:
            listen(config, peers)
            followers.work(trainer, peers, sigterm, find_ending, serve)
            followers.share(Sharing(evaluations, peers), peers, sigterm, find_ending())
            return None, []
        peers.presence.claim(config.model_dir)
        listen(config, peers)
        evaluations.forget_foreign_records()
        serve()
        delegation = Delegation(evaluations, peers, sigterm)
        with call.held_open() if holds_call_open else contextlib.nullcontext():
            return chief.lead(trainer, delegation, peers, sigterm, call)
