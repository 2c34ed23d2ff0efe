"""Sets this process up for its role, and plays it."""

import functools
import os
import uuid
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estrata import storage
from estrata.cluster import CHIEF, EVALUATOR, PS, WORKER, Cluster, read_cluster
from estrata.coordination import checkpoints, paths
from estrata.coordination.ledger import MODEL_DIR_NOTE, Ledger
from estrata.coordination.peers import Peers, Sigterm
from estrata.coordination.presence import Presence
from estrata.errors import ClusterError, ModelError
from estrata.evaluation.evaluator import Evaluations, Outcome
from estrata.roles import chief, followers
from estrata.roles.delegation import Delegation
from estrata.roles.sharing import Sharing
from estrata.training import configs, server
from estrata.training.inputs import TrainingInput
from estrata.training.loop import Trainer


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


def _start_server(config: tf.estimator.RunConfig, cluster: Cluster) -> None:
    if configs.started_a_server(config) or not (cluster.uses_ps or cluster.uses_all_reduce):
        return
    proto = configs.session_config(config, cluster)
    del proto.device_filters[:]
    server.start_server(cluster, proto, config.protocol)


def _check_strategy(config: tf.estimator.RunConfig, cluster: Cluster) -> None:
    if not configs.started_a_server(config):
        return
    if cluster.uses_ps:
        raise ClusterError(
            "The cluster has a ps, but the RunConfig has a MultiWorkerMirroredStrategy, which is "
            "all-reduce. Drop train_distribute to train with the ps, or drop the ps."
        )
    server.confine_to_loopback(cluster)


def play(
    estimator: tf.estimator.Estimator,
    train_spec: tf.estimator.TrainSpec,
    eval_spec: tf.estimator.EvalSpec | Sequence[tf.estimator.EvalSpec],
) -> Outcome:
    # An EvalSpec is a tuple too.
    eval_specs = list(eval_spec) if type(eval_spec) in (list, tuple) else [eval_spec]
    _check_arguments(estimator, train_spec, eval_specs)
    cluster, config = read_cluster(), estimator.config
    role, ledger = cluster.role, Ledger(config.model_dir)
    _check_strategy(config, cluster)
    # Stock early-stopping hooks, and a later `predict`, search this folder by pattern too.
    estimator._model_dir = paths.literal(config.model_dir)
    if role.is_chief and (note := os.environ.get(MODEL_DIR_NOTE)):
        storage.write_json(note, storage.absolute(config.model_dir))
    find_ending = functools.partial(checkpoints.standing_ending, ledger, train_spec.max_steps)
    start_server = functools.partial(_start_server, config, cluster)
    scratch = ledger.path("scratch", uuid.uuid4().hex)
    evaluations = Evaluations(
        estimator,
        eval_specs,
        configs.evaluation_config(config, cluster),
        scratch,
        train_spec.max_steps,
    )

    # A finished job is only read.
    ending = find_ending()
    if ending and role.type in (WORKER, PS):
        return None, []
    if ending and evaluations.has_foreign_record(ending.global_step):
        if role.type == EVALUATOR:  # The chief evaluates again. This role cannot tell when it has.
            return None, []
    elif ending and (outcome := evaluations.outcome(ending)):
        return outcome

    presence = Presence(
        ledger.path("members"),
        str(role),
        watched="" if role.is_chief else CHIEF,
        cluster=cluster.fingerprint,
        lone=len(cluster.addresses) <= 1,
    )
    if role.type == PS:
        start_server()
    with Sigterm().installed() as sigterm, presence:
        peers = Peers(presence, cluster, config.model_dir)
        if role.type == PS:
            followers.serve_variables(peers, sigterm, find_ending)
            return None, []
        if role.type == EVALUATOR:
            return followers.evaluate(evaluations, peers, find_ending)
        shown_config = configs.role_config(config, cluster)
        trainer = Trainer(
            estimator,
            train_spec,
            TrainingInput(train_spec.input_fn, estimator.params, shown_config, cluster),
            configs.training_config(config, cluster),
            collective_timeout=presence.timing.wait,
        )
        if role.type == WORKER:
            followers.work(trainer, peers, sigterm, find_ending, start_server)
            followers.share(Sharing(evaluations, peers), peers, sigterm, find_ending())
            return None, []
        presence.claim(config.model_dir)
        evaluations.forget_foreign_records()
        start_server()
        return chief.lead(trainer, Delegation(evaluations, peers, sigterm), peers, sigterm)
