"""The cluster and this process's role in it, from `TF_CONFIG` or `CLUSTER_SPEC`."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from estrata.errors import ClusterError

CHIEF, WORKER, PS, EVALUATOR = "chief", "worker", "ps", "evaluator"

_ROLE_TYPES = {
    **{name: name for name in (CHIEF, WORKER, PS, EVALUATOR)},
    "master": CHIEF,
    "workerpool0": CHIEF,
    "workerpool1": WORKER,
    "workerpool2": PS,
    "workerpool3": EVALUATOR,
}


@dataclasses.dataclass(frozen=True)
class Role:
    """One process of a job. `type` is chief, worker, ps or evaluator."""

    type: str
    index: int = 0

    @property
    def is_chief(self) -> bool:
        return self.type == CHIEF

    def __str__(self) -> str:
        return self.type if self.type in (CHIEF, EVALUATOR) else f"{self.type}-{self.index}"


class Cluster(NamedTuple):
    """The addresses of each role type, and this process's role. An evaluator has no address."""

    addresses: Mapping[str, tuple[str, ...]] = {}
    role: Role = Role(CHIEF)
    expects_evaluator: bool = False

    def roles(self, role_type: str) -> list[Role]:
        return [Role(role_type, i) for i in range(len(self.addresses.get(role_type, ())))]

    def address(self, role: Role) -> str:
        return self.addresses[role.type][role.index]

    @property
    def trainers(self) -> list[Role]:
        return [Role(CHIEF), *self.roles(WORKER)]

    @property
    def trainer_index(self) -> int:
        return self.trainers.index(self.role)

    @property
    def uses_ps(self) -> bool:
        return PS in self.addresses

    @property
    def uses_all_reduce(self) -> bool:
        return WORKER in self.addresses and not self.uses_ps

    @property
    def is_distributed(self) -> bool:
        """Whether training involves more than one process. An evaluator does not count."""
        return self.uses_ps or self.uses_all_reduce

    @property
    def fingerprint(self) -> str:
        """A digest of the addresses, to tell this run's roles from a different cluster's."""
        return hashlib.sha256(json.dumps(self.addresses, sort_keys=True).encode()).hexdigest()[:16]

    def tf_config(self) -> dict[str, Any]:
        """This cluster as `TF_CONFIG`, in the one form that `RunConfig` reads correctly."""
        if not self.addresses:
            return {}
        return {
            "cluster": {name: list(addresses) for name, addresses in self.addresses.items()},
            "task": {"type": self.role.type, "index": self.role.index},
            "expects_evaluator": self.expects_evaluator,
        }


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def read_cluster(environ: Mapping[str, str] = os.environ) -> Cluster:
    """Reads the cluster as Vertex AI, AI Platform, TFJob or Ray Train describe it."""
    clusters = [_parse(name, _load(name, environ)) for name in ("TF_CONFIG", "CLUSTER_SPEC")]
    cluster = next((parsed for parsed in clusters if parsed.addresses), Cluster())
    # Vertex AI lists the evaluator in CLUSTER_SPEC only.
    return cluster._replace(expects_evaluator=any(parsed.expects_evaluator for parsed in clusters))


def current_role() -> Role:
    """Returns this process's role, from `TF_CONFIG`. A process with no cluster is the chief.

    Example:
        >>> estrata.current_role()
        Role(type='worker', index=0)
    """
    return read_cluster().role


def is_chief() -> bool:
    """Returns True in exactly one process of a job: the one that should publish its results.

    Example:
        >>> if estrata.is_chief():
        ...     estimator.export_saved_model("export", serving_input_fn)
    """
    return current_role().is_chief


def normalise_tf_config() -> None:
    """Rewrites `TF_CONFIG` so that `RunConfig` accepts it, keeping the platform's other fields.

    Importing estrata does this. Call it again if you set `TF_CONFIG` later than that.

    Example:
        >>> os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "master"}})
        >>> estrata.normalise_tf_config()
        >>> config = tf.estimator.RunConfig()
    """
    cluster = read_cluster()
    if not cluster.addresses:
        return
    original = _load("TF_CONFIG", os.environ) or _load("CLUSTER_SPEC", os.environ)
    normalised = cluster.tf_config()
    normalised["task"] = {**original.get("task", {}), **normalised["task"]}
    if cluster.role.type == EVALUATOR:
        import wrapt

        wrapt.register_post_import_hook(_hide_cluster_from_strategies, "tensorflow")
    os.environ["TF_CONFIG"] = json.dumps({**original, **normalised})


def _hide_cluster_from_strategies(tf: Any) -> None:
    """Hides `TF_CONFIG`'s cluster from an evaluator's strategies, which would join it and crash."""
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver
    resolver.cluster_spec = lambda _: tf.train.ClusterSpec({})


def _load(variable: str, environ: Mapping[str, str]) -> dict[str, Any]:
    text = environ.get(variable, "").strip() or "{}"
    try:
        config = json.loads(text)
    except ValueError as error:
        raise ClusterError(f"{variable} is not valid JSON ({error}): {text}") from None
    if not isinstance(config, dict) or not all(
        isinstance(config.get(part, {}), dict) for part in ("cluster", "task")
    ):
        raise ClusterError(f'{variable} must be an object with "cluster" and "task": {text}')
    return config


def _role_type(variable: str, name: Any) -> str:
    if str(name).lower() not in _ROLE_TYPES:
        raise ClusterError(
            f"{variable} names the unknown role {name!r}. Roles are {', '.join(_ROLE_TYPES)}."
        )
    return _ROLE_TYPES[name.lower()]


def _parse_addresses(variable: str, listed: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    addresses: dict[str, tuple[str, ...]] = {}
    owners: dict[str, str] = {}
    for name, hosts in listed.items():
        role_type = _role_type(variable, name)
        if not isinstance(hosts, list):
            raise ClusterError(f"{variable}: {name} must be a list of host:port, not {hosts!r}.")
        for address in hosts:
            addresses[role_type] = (*addresses.get(role_type, ()), address)
            if role_type == EVALUATOR:
                continue
            host, _, port = str(address).rpartition(":")
            if not host or not port.isdigit() or int(port) > 65535:
                raise ClusterError(f"{variable}: the {name} address {address!r} is not host:port.")
            if address in owners:
                raise ClusterError(f"{variable} gives {address} to {owners[address]} and {name}.")
            owners[address] = name
    for single in (CHIEF, EVALUATOR):
        if len(addresses.get(single, ())) > 1:
            raise ClusterError(
                f"{variable} lists {len(addresses[single])} of the role {single}; a job has one."
            )
    return addresses


def _parse(variable: str, config: Mapping[str, Any]) -> Cluster:
    addresses = _parse_addresses(variable, config.get("cluster", {}))
    task = config.get("task", {})
    if not addresses:
        if task.get("type") and _role_type(variable, task["type"]) in (PS, EVALUATOR):
            raise ClusterError(f"{variable} makes this process {task['type']} of no cluster.")
        return Cluster()
    if "type" not in task or not str(task.get("index", 0)).isdigit():
        raise ClusterError(f'{variable} needs a "task" with a type and an index, not {task!r}.')
    role = Role(_role_type(variable, task["type"]), int(task.get("index", 0)))
    listed = 1 if role.type == EVALUATOR else len(addresses.get(role.type, ()))
    if role.index >= listed:
        raise ClusterError(
            f"{variable} makes this process {role.type} {role.index}, "
            f"but the cluster has room for {listed} of that role."
        )
    expects_evaluator = bool(addresses.pop(EVALUATOR, ()) or config.get("expects_evaluator"))
    if CHIEF not in addresses:
        if WORKER not in addresses:
            raise ClusterError(f"{variable} lists no chief and no worker, so nothing would train.")
        # Worker 0 becomes the chief, as it does under TFJob and Ray Train.
        workers = addresses.pop(WORKER)
        addresses[CHIEF] = workers[:1]
        if workers[1:]:
            addresses[WORKER] = workers[1:]
        if role.type == WORKER:
            role = Role(WORKER, role.index - 1) if role.index else Role(CHIEF)
    return Cluster(addresses, role, expects_evaluator or role.type == EVALUATOR)
